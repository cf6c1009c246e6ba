"""The mistakes that `[operators]`, `[metrics]` and `[traces]` can hold, and what needs a restart."""

import pytest

from harness.console import signed_in
from harness.hub import lazaret
from harness.upstream import certificates

LOCAL, EXPOSED = 'listen = "127.0.0.1:7421"\n', 'listen = "0.0.0.0:7421"\n'
PUBLIC = 'public_url = "https://console.example"\n'
TLS = 'tls = { certificate = "server.pem", key = "server.key" }\n'


def oidc(issuer="https://login.example", roles='{ admin = ["security"] }'):
    return f'oidc = {{ issuer = "{issuer}", client_id = "lazaret", roles = {roles} }}\n'


MISTAKES = {
    "url-alone": (PUBLIC, "add `listen`"),
    "tls-alone": (TLS, "add `listen`"),
    "proxy-alone": ("behind_proxy = true", "add `listen`"),
    "oidc-alone": (oidc(), "add `listen`"),
    "partners-port": ('listen = "127.0.0.1:7420"', "never served on the partners' listener"),
    "exposed-plain": (EXPOSED + PUBLIC, "plain HTTP is served only on loopback"),
    "exposed-unnamed": (EXPOSED + TLS, "add `public_url`"),
    "proxy-unnamed": (LOCAL + "behind_proxy = true", "add `public_url`"),
    "url-plain": (LOCAL + 'public_url = "http://console.example"', "it must be https://"),
    "url-path": (LOCAL + 'public_url = "https://console.example/ops"', "with no path"),
    "url-user": (LOCAL + 'public_url = "https://ada@console.example"', "it must be https://"),
    "tls-with-http": (LOCAL + TLS + 'public_url = "http://localhost:7421"', "https://"),
    "tls-missing": (LOCAL + TLS.replace("server.pem", "absent.pem"), "absent.pem"),
    "session-long": ('session = "25h"', "from 1s to 24h"),
    "session-short": ('session = "500ms"', "from 1s to 24h"),
    "issuer-plain": (LOCAL + oidc("http://login.example"), "the issuer's https:// URL"),
    "issuer-no-url": (LOCAL + oidc("login"), "the issuer's https:// URL"),
    "issuer-private": (LOCAL + oidc("http://127.0.0.1:7422"), "allow_private"),
    "no-roles": (LOCAL + oidc(roles="{}"), "which values of the claim"),
    "no-values": (LOCAL + oidc(roles="{ admin = [] }"), "which values of the claim"),
    "empty-value": (LOCAL + oidc(roles='{ admin = ["a", ""] }'), "which values of the claim"),
    "unknown-role": (LOCAL + oidc(roles='{ owner = ["a"] }'), "owner"),
    "unknown-key": ("behind_a_proxy = true", "behind_a_proxy"),
    "metrics-partners": ('[metrics]\nlisten = "127.0.0.1:7420"', "never served on the partners' listener"),
    "metrics-exposed": ("[metrics]\n" + EXPOSED, "add `secret"),
    "traces-query": ('[traces]\nendpoint = "https://otel.example/?key=1"', "only a host, a port and a path"),
    "traces-private": ('[traces]\nendpoint = "http://127.0.0.1:4318"', "allow_private"),
    "traces-sample": ('[traces]\nendpoint = "https://otel.example"\nsample = 1.5', "from 0 to 1"),
}
SOUND = {
    "tls": EXPOSED + PUBLIC + TLS + oidc() + 'session = "24h"',
    "proxy": EXPOSED + PUBLIC + "behind_proxy = true",
    "tunnel": LOCAL + 'public_url = "http://localhost:8000"',
    "metrics": f"[metrics]\n{EXPOSED}public = true",
}


def check(folder, table, status):
    """It opens no port and contacts nobody."""
    certificates(folder)
    (folder / "lazaret.toml").write_text(f'listen = "127.0.0.1:7420"\n[operators]\n{table}\n')
    return lazaret("config", "check", cwd=folder, status=status).stderr


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(tmp_path, name):
    table, advice = MISTAKES[name]
    said = check(tmp_path, table, 2)
    assert advice in said.splitlines()[0] and "lazaret.toml, line" in said


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_table_passes(tmp_path, name):
    check(tmp_path, SOUND[name], 0)


def test_where_and_how_it_listens_needs_a_restart(new_hub):
    table = '[operators]\nlisten = "127.0.0.1:0"\npublic_url = "http://localhost:8000"\n'
    hub = new_hub(table).start()
    certificates(hub.folder)
    changes = [table.replace(":0", ":7421"), table.replace("8000", "8001"), table + "behind_proxy = true", ""]
    for changed in (*changes, table + '[metrics]\nlisten = "127.0.0.1:0"'):
        hub.configure(changed)
        assert "needs a restart" in hub.cli("reload", status=2).stderr


def test_tls_cannot_be_switched_on_by_a_reload(new_hub):
    hub = new_hub('[operators]\nlisten = "127.0.0.1:0"\n').start()
    ada = signed_in(hub)
    certificates(hub.folder)
    hub.configure(hub.config + TLS)
    assert "`operators` needs a restart" in ada.ask("POST", "/v1/reload").text
    assert ada.is_signed_in()


def test_a_port_that_is_taken_stops_the_start(new_hub, api):
    hub = new_hub(f'[operators]\nlisten = "{api.address}"')
    assert "change `operators.listen`" in hub.cli("serve", status=1).stderr
