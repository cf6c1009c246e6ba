"""Stock programs in real sandboxes, against loopback servers with a private CA."""

import contextlib
import hashlib
import json
import socketserver
import subprocess
import sys
import threading

import pytest

from harness.hub import eventually
from harness.installed import debian_program
from harness.mirror import Mirror
from harness.partner import Caller, output, state
from harness.postgres import free_port
from harness.upstream import Upstream, certificates

SECRET = "sk-live-90d1c3aa57e4"
STARS = "*" * len(SECRET)
CURL = 'curl -sS -H "Authorization: Bearer $TOKEN"'
ONLY_HTTP2 = """
const [key, cert] = process.argv.slice(1).map((path) => require("fs").readFileSync(path));
const server = require("http2").createSecureServer({ key, cert }, (request, reply) => {
  reply.write(`HTTP/${request.httpVersion} ${request.headers.authorization} `);
  request.pipe(reply);
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
"""
TALK = """
def talk(connection):
    lines = connection.makefile()
    print(lines.readline(), end="")
    connection.sendall(b"select\\n")
    print(lines.read(), end="")
"""
TUNNELS = {
    "direct": "import os, socket\ntalk(socket.create_connection(('localhost', int(os.environ['DB']))))",
    "connect": """
import os, socket, urllib.parse
proxy = urllib.parse.urlsplit(os.environ['HTTPS_PROXY'])
connection = socket.create_connection((proxy.hostname, proxy.port))
connection.sendall(f"CONNECT localhost:{os.environ['DB']} HTTP/1.1\\r\\n\\r\\n".encode())
head = b''
while not head.endswith(b'\\r\\n\\r\\n'):
    head += connection.recv(1)
talk(connection)""",
}


class Database(socketserver.StreamRequestHandler):
    """Speaks first, as MySQL and SMTP do."""

    def handle(self):
        self.wfile.write(b"ready\n")
        self.wfile.write(self.rfile.readline().upper())


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certificates(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="module")
def mirror(tls, tmp_path_factory):
    with contextlib.closing(Mirror(tls, SECRET, tmp_path_factory.mktemp("git"))) as server:
        yield server


@pytest.fixture(scope="module")
def http2(tls):
    with running("node", "-e", ONLY_HTTP2, tls.key, tls.certificate, stdout=subprocess.PIPE) as node:
        yield int(node.stdout.readline())


@pytest.fixture(scope="module")
def database():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Database) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.fixture(scope="module")
def config(tls, mirror, http2, database):
    hosts = [f"localhost:{port}" for port in (mirror.port, http2)]

    def write(more="", egress=()):
        rules = [*(f"* https://{host}/*" for host in hosts), f"tcp://localhost:{database}", *egress]
        return f"""
            allow_private = ["127.0.0.1", "::1"]
            ca_files = ["{tls.ca}"]
            {more}

            [agents.shell]
            description = "Runs the message as a script."
            command = ["sh", "-e"]
            public = true
            limits.timeout = "150s"
            mounts = {json.dumps(sorted({sys.prefix, sys.base_prefix} - {"/usr"}))}
            env = {{ URL = "{mirror.url}", H2 = "https://localhost:{http2}", DB = "{database}" }}
            egress = {json.dumps(rules)}
            secrets.TOKEN = {{ secret = "api", hosts = {json.dumps(hosts)} }}
        """

    return write


def started(hub):
    hub.cli("secret", "set", "api", stdin=SECRET)
    return hub.start()


@pytest.fixture(scope="module")
def hub(module_hub, config):
    return started(module_hub(config()))


def shell(hub, script):
    task = Caller(hub.url).send("shell", f"cd /tmp\n{script}")
    assert state(task) == "COMPLETED", hub.stderr()
    return output(task)


def python(hub, program):
    return shell(hub, f"{sys.executable} - <<'END'\n{program}\nEND")


def test_pip_installs_from_a_private_index(hub, mirror):
    index = f"https://agent:$TOKEN@localhost:{mirror.port}/simple"
    pip = f"{sys.executable} -m pip -q --disable-pip-version-check --no-cache-dir"
    script = f"{pip} install --target lib --index-url {index} greeting\npython3 lib/greeting.py"
    assert shell(hub, script) == "hello from pip\n"


def test_npm_installs_a_scoped_package(hub, mirror):
    script = f"""
        echo "//localhost:{mirror.port}/:_authToken=$TOKEN" >.npmrc
        echo {{}} >package.json
        npm install --registry $URL/npm/ --no-audit --no-update-notifier --cache cache @acme/greeting >&2
        node -r @acme/greeting -e 0"""
    assert shell(hub, script) == "hello from npm\n"


def test_git_pushes_and_clones(hub, mirror):
    # Above a mebibyte, git sends its pack in chunks.
    script = f"""
        remote=https://agent:$TOKEN@localhost:{mirror.port}/git/repo.git
        git init -q -b main one && cd one
        head -c 1500000 /dev/urandom >noise && git add noise
        git -c user.name=A -c user.email=a@example.com commit -qm Noise
        git push -q $remote main
        git clone -q $remote ../two && cmp noise ../two/noise && git rev-parse HEAD"""
    assert shell(hub, script) == (mirror.repository / "refs/heads/main").read_text()


def test_a_streamed_reply_arrives_as_it_is_written(hub):
    script = f"""{CURL} -N $URL/events | {{ read first; echo "$first"; {CURL} $URL/events/read; cat; }}"""
    assert shell(hub, script) == f"data: one\n\ndata: {STARS}\n\n"


@pytest.mark.parametrize("by_proxy", [False, True])
def test_a_websocket_is_scrubbed_and_never_compressed(hub, by_proxy):
    program = f"""
import aiohttp, asyncio, os
async def main():
    headers = {{"Authorization": "Bearer " + os.environ["TOKEN"]}}
    async with aiohttp.ClientSession(headers=headers, trust_env={by_proxy}) as session:
        async with session.ws_connect(os.environ["URL"] + "/socket", compress=15) as socket:
            print(await socket.receive_str(), socket.compress)
            await socket.send_bytes(sent := os.urandom(600_000))
            print(await socket.receive_bytes() == sent)
    print(socket.close_code)
asyncio.run(main())"""
    assert python(hub, program) == f"welcome {STARS} 0\nTrue\n1000\n"


def test_http2_works_on_either_side(hub):
    node = """node -e 'const session = require("http2").connect(process.env.H2);
        session.request({ ":method": "POST", authorization: `Bearer ${process.env.TOKEN}` })
            .end("body").on("end", () => session.close()).pipe(process.stdout)'"""
    assert shell(hub, f"{CURL} -d body $H2/; {node}") == f"HTTP/2.0 Bearer {STARS} body" * 2


@pytest.mark.parametrize("mebibytes", [20, pytest.param(100, marks=pytest.mark.long)])
def test_large_bodies_pass_both_ways(hub, mebibytes):
    script = f"{CURL} $URL/zeros/{mebibytes} | {CURL} -T - $URL/upload"
    assert shell(hub, script) == hashlib.sha256(bytes(mebibytes << 20)).hexdigest()


@pytest.mark.parametrize("way", TUNNELS)
def test_a_tunnel_carries_a_protocol_whose_server_speaks_first(hub, database, way):
    assert python(hub, TALK + TUNNELS[way]) == "ready\nSELECT\n"
    assert hub.log(kind="egress", method="CONNECT")[-1]["url"] == f"tcp://localhost:{database}"


@pytest.fixture
def tinyproxy(tmp_path):
    """Its port, and its log."""
    port = free_port()
    settings, log = tmp_path / "tinyproxy.conf", tmp_path / "tinyproxy.log"
    settings.write_text(f'Listen 127.0.0.1\nPort {port}\nTimeout 60\nBasicAuth hub hush\nLogFile "{log}"\n')
    with running(debian_program("tinyproxy", "tinyproxy-bin"), "-d", "-c", settings):
        eventually(lambda: log.exists() and "Accepting connections" in log.read_text())
        yield port, log


def test_everything_but_the_exceptions_goes_through_a_company_proxy(
    new_hub, config, tinyproxy, http2, database
):
    port, log = tinyproxy
    login = 'user = "hub", password_file = "proxy-password"'
    setting = f'proxy = {{ url = "http://127.0.0.1:{port}", except = ["127.0.0.1"], {login} }}'
    with Upstream() as plain:
        proxied = f"http://localhost:{plain.port}/proxied"
        hub = new_hub(config(setting, [f"GET {proxied}", f"GET {plain.url}/excepted"]))
        hub.write("proxy-password", "hush\n")
        started(hub)
        assert shell(hub, f"{CURL} -d body $H2/") == f"HTTP/2.0 Bearer {STARS} body"
        assert python(hub, TALK + TUNNELS["direct"]) == "ready\nSELECT\n"
        shell(hub, f"curl -fsS {proxied} {plain.url}/excepted")
        assert [seen.headers["proxy-authorization"] for seen in plain.seen] == [None, None]
    for request in f"CONNECT localhost:{http2} ", f"CONNECT localhost:{database} ", f"GET {proxied} ":
        assert request in log.read_text()
    assert "/excepted" not in log.read_text()

    hub.stop()
    hub.write("proxy-password", "wrong\n")
    assert json.loads(shell(hub.start(), f"{CURL} $H2/"))["code"] == "connect_failed"


def test_neither_the_proxys_password_nor_vaults_token_goes_astray(new_hub):
    proxy = 'proxy = { url = "http://127.0.0.1:9", user = "u", password_file = "agent/password" }\n'
    hub = new_hub(f'{proxy}[agents.a]\ndescription = "Looks."\ncommand = ["sh"]\nfiles = "agent"')
    hub.write("agent/password", "hunter2")
    assert "hunter2" not in hub.cli("run", "a", "cat /agent/password", status=None).stdout
    hub.configure(f'{proxy}vault = {{ url = "http://127.0.0.1:8200", token.env = "T" }}')
    assert "proxy.except" in hub.cli("serve", status=2).stderr
