"""`lazaret.toml`: mistakes are named with their line, and ordinary files work."""

import ssl
from pathlib import Path

import httpx
import pytest

from harness.hub import lazaret
from harness.partner import HTTP, Caller, envelope
from harness.upstream import certificates

AGENT = '[agents.a]\ndescription = "A."\ncommand = ["cat"]\n'
REMOTE = 'listen = "127.0.0.1:0"\n[agents.a]\ndescription = "A."\nurl = "http://127.0.0.1:9/"\n'
POLICY = f'[attestation.partners]\nsnp.measurements = ["{"ab" * 48}"]\n'


@pytest.mark.parametrize(
    ("text", "line", "hint"),
    [
        ('lisen = "127.0.0.1:0"', 1, "the nearest is `listen`"),
        ('listen = "nowhere"', 1, "address"),
        ('listen = "0.0.0.0:0"', 1, "only on loopback"),
        ("behind_proxy = true\nlisten = '127.0.0.1:0'", 2, "public_url"),
        ('public_url = "http://hub.example"', 1, "https://"),
        ('allow_private = ["intranet"]', 1, "intranet"),
        ('token_lifetime = "9d"', 1, "24h"),
        ('\nca_files = ["missing.pem"]', 2, "missing.pem"),
        (AGENT + "egres = []", 4, "the nearest is `egress`"),
        (AGENT + 'tier = "proces"', 4, "the nearest is `process`"),
        (AGENT + 'limits = { memroy = "1GiB" }', 4, "the nearest is `memory`"),
        (AGENT + "limits.timeout = 60", 4, '"60s"'),
        (AGENT + 'egress = ["api.github.com"]', 4, "GET"),
        (AGENT + 'secrets.T = { secret = "t", host = [] }', 4, "the nearest is `hosts`"),
        (AGENT + 'attestation = "partner"\n' + POLICY, 4, "the nearest is `partners`"),
        (AGENT + 'public = true\nattestation = "partners"\n' + POLICY, 4, "needs a DID"),
        (AGENT + '[attestation.p]\nroots = ["amd"]', 4, "measurement"),
        (AGENT + 'command = ["sh"]', 4, "duplicate"),
        ("listen = '127.0.0.1:0'\n" + AGENT + 'tier = "microvm"', 2, "need an `image`"),
        ("listen = '127.0.0.1:0'\n" + AGENT + 'files = "missing"', 2, "missing"),
        ("listen = '127.0.0.1:0'\n" + AGENT.replace("cat", "no-such-program"), 2, "no-such-program"),
        ('[agents.a]\ndescription = "A."', 1, "command"),
        (AGENT + 'sandbox_per = "caller"', 4, "a2a"),
        (AGENT + 'limits.idle = "1m"', 4, "does not apply to a command"),
        (AGENT + 'url = "https://agent.example/"', 3, "does not apply to a remote agent"),
        (REMOTE + 'signer = "alice"', 5, "not a DID"),
        (REMOTE + 'signer = { kty = "EC", crv = "P-256", x = "AA", y = "AA" }', 5, "32 bytes"),
        (REMOTE, 2, "allow_private"),
        (AGENT.replace("agents.a", 'agents."a/b"'), 1, "cannot name an agent"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, line, hint):
    (tmp_path / "lazaret.toml").write_text(text)
    stderr = lazaret("serve", cwd=tmp_path, status=2).stderr
    assert f"line {line}:" in stderr and hint in stderr, stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_work_as_windows_saves_them(new_hub, encoding):
    def resave(path):
        path.write_bytes(path.read_text().strip().replace("\n", "\r\n").encode(encoding))

    hub = new_hub().start()
    alice = hub.admit("echo")
    for name in alice.flags[1], alice.flags[3], "lazaret.toml":
        resave(hub.folder / name)
    assert hub.cli("call", f"{hub.url}/agents/echo/", "é", *alice.flags).stdout == "é"
    assert hub.cli("run", "echo", "é").stdout == "é"


@pytest.mark.parametrize("end", ["", "\n", "\r\n", "\n\n"])
def test_files_work_with_any_end_and_any_name(hub, alice, tmp_path, end):
    folder = tmp_path / "clés d'été"
    folder.mkdir()
    key, credential, config = (folder / f"à moi.{kind}" for kind in ("pem", "json", "toml"))
    key.write_text(alice.key_file.read_text().strip() + end)
    credential.write_text(Path(alice.flags[3]).read_text().strip() + end)
    config.write_text(f'{AGENT}files = "../{folder.name}"{end}')
    call = ("call", f"{hub.url}/agents/echo/", "é", "--key", key, "--credential", credential)
    assert lazaret(*call).stdout == lazaret("run", "a", "é", "--config", config).stdout == "é"


@pytest.mark.parametrize(("size", "bytes_"), [("2KB", 2000), ("2KiB", 2048), ("2 kb", 2000), ("0.5KiB", 512)])
def test_a_size_is_decimal_or_binary_as_it_is_written(tmp_path, size, bytes_):
    limits = f'limits = {{ output = "{size}", memory = "512MB", disk = "512MiB" }}'
    (tmp_path / "lazaret.toml").write_text(AGENT + limits)
    lazaret("run", "a", "x" * bytes_, cwd=tmp_path)
    assert "output" in lazaret("run", "a", "x" * (bytes_ + 1), cwd=tmp_path, status=1).stderr


def test_a_deep_folder_with_spaces_and_accents_works(tmp_path):
    folder = tmp_path / ("mes agents à moi " * 8)
    lazaret("init", folder)
    assert "2 be" in lazaret("run", "words", "to be or not to be", "--config", folder / "lazaret.toml").stdout


def test_a_partner_can_be_revoked_while_the_file_is_broken(new_hub):
    hub = new_hub().start()
    alice = hub.admit("echo")
    hub.write("lazaret.toml", "[[[")
    hub.cli("partner", "revoke", alice.did)
    assert alice.post("/token").status_code == 401


def test_tls(new_hub, tmp_path):
    made = certificates(tmp_path)
    hub = new_hub(f'tls = {{ certificate = "{made.certificate}", key = "{made.key}" }}\n{AGENT}').start()
    call = ("call", f"{hub.url}/agents/a/", "hi", *hub.admit("a").flags)
    assert hub.url.startswith("https://") and hub.cli(*call, "--ca", made.ca).stdout == "hi"
    assert "--ca" in hub.cli(*call, status=1).stderr
    assert (
        httpx.get(
            f"{hub.url}/healthz", verify=ssl.create_default_context(cafile=made.ca), trust_env=False
        ).text
        == "ok\n"
    )


@pytest.mark.parametrize("kept", ["", "/lazaret"])
@pytest.mark.own_store
def test_behind_a_proxy_the_public_url_counts(new_hub, kept):
    hub = new_hub(f'behind_proxy = true\npublic_url = "https://hub.example/lazaret/"\n{AGENT}').start()
    alice, inside = hub.admit("a"), f"http://127.0.0.1:{hub.port}{kept}"
    card = HTTP.get(f"{inside}/agents/a/.well-known/agent-card.json").json()
    assert card["supportedInterfaces"][0]["url"] == "https://hub.example/lazaret/agents/a/"
    signed = alice.request("/agents/a/", envelope("ListTasks", {}))
    assert "result" in HTTP.post(f"{inside}/agents/a/", headers=signed.headers, content=signed.content).json()
    assert Caller(inside, alice.headers, alice.keys).rpc("a", "ListTasks").status_code == 401
