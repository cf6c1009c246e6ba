"""A hub that can reach a partner's web site, and an issuer that it trusts."""

import pytest

from harness.hub import TRIAL
from harness.upstream import certificates
from harness.website import LOOPBACK, Member, Website

AGENTS = f"""
[agents]
echo = {{ description = "Echo.", command = ["cat"] }}
shell = {{ description = "Runs a script.", command = ["sh"] }}
other = {{ description = "Echo.", command = ["cat"] }}
{TRIAL}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Website(certificates(tmp_path_factory.mktemp("site"))) as server:
        yield server


@pytest.fixture(scope="module")
def start(module_hub, site):
    return lambda settings: module_hub(f'ca_files = ["{site.ca}"]\n{settings}\n{AGENTS}').start()


@pytest.fixture(scope="module")
def hub(start):
    return start(f'{LOOPBACK}\nstatus_cache = "1s"')


@pytest.fixture
def member(hub, site):
    return lambda web=False: Member(hub, site, site if web else None)


@pytest.fixture
def acme(hub, member):
    issuer = member(web=True)
    hub.cli("issuer", "trust", issuer.did, "--agent", "echo", "shell")
    return issuer
