"""Hubs that the kernel holds to a cap on memory, with small limits so that each is soon reached."""

import contextlib
import resource

import pytest
from bare_http import Wire

from harness.hub import AGENTS, TRIAL
from harness.partner import output
from harness.upstream import certificates
from harness.website import LOOPBACK, Website

SMALL = 'limits = { request = "2MiB", buffers = "8MiB", connections = 32 }'
GUARDED = f'[agents.guarded]\ndescription = "Echo."\ncommand = ["cat"]\nattestation = "trial"\n{TRIAL}'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Website(certificates(tmp_path_factory.mktemp("site"))) as server:
        yield server


@pytest.fixture(scope="module")
def capped(module_hub, site):
    def start(limits, mebibytes=512):
        hub = module_hub(f'{limits}\n{LOOPBACK}\nca_files = ["{site.ca}"]\n{AGENTS}{GUARDED}')
        # Each thread's stack counts against the cap, so their number must not follow the machine's.
        hub.launcher = ["env", "TOKIO_WORKER_THREADS=2", "prlimit", f"--data={mebibytes << 20}"]
        quiet = hub.start().admit("echo")

        def serves(text="hello"):
            return output(quiet.send("echo", text)) == text

        hub.serves = serves
        return hub

    return start


@pytest.fixture(scope="module")
def hub(capped):
    return capped(SMALL)


@pytest.fixture
def connect():
    """Opens connections to a hub that last for one test."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        yield lambda hub, sent=b"": stack.enter_context(contextlib.closing(Wire(hub.port, sent)))
