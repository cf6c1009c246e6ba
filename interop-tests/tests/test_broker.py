"""Unmodified HTTP clients inside real sandboxes, with a secret that they never see."""

import json
import sys

import pytest

from harness.hub import files_in
from harness.partner import Caller, output, state
from harness.stored import holds
from harness.upstream import Upstream, certificates

SECRET = "sk-live-4f9a1c77e0b2"
STRICT = "import ssl; context = ssl.create_default_context(); context.verify_flags |= ssl.VERIFY_X509_STRICT"
CLIENTS = {
    "curl": 'curl -sS -H "Authorization: Bearer $TOKEN" "$URL"',
    "curl-direct": 'curl -sS --noproxy "*" -H "Authorization: Bearer $TOKEN" "$URL"',
    "httpx": f"""{sys.executable} -c '{STRICT}
import httpx, os
headers = {{"Authorization": "Bearer " + os.environ["TOKEN"]}}
print(httpx.get(os.environ["URL"], headers=headers, verify=context).text)'""",
    "aiohttp": f"""{sys.executable} -c 'import aiohttp, asyncio, os
async def main():
    async with aiohttp.ClientSession(headers={{"Authorization": "Bearer " + os.environ["TOKEN"]}}) as session:
        print(await (await session.get(os.environ["URL"])).text())
asyncio.run(main())'""",
    "node": """node -e 'fetch(process.env.URL, {headers: {Authorization: `Bearer ${process.env.TOKEN}`}})
        .then((reply) => reply.text()).then(console.log)'""",
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    trusted, unknown = (certificates(tmp_path_factory.mktemp("ca")) for _ in range(2))
    with (
        Upstream() as http,
        Upstream(trusted) as https,
        Upstream(trusted) as other,
        Upstream(unknown) as forged,
    ):
        yield trusted.ca, {"http": http, "https": https, "other": other, "forged": forged}


@pytest.fixture(scope="module")
def hub(module_hub, servers):
    ca, by_name = servers
    private = [f"{host}:{server.port}" for server in by_name.values() for host in ("127.0.0.1", "[::1]")]
    hosts = [by_name["http"].url, f"localhost:{by_name['https'].port}", f"localhost:{by_name['forged'].port}"]
    hub = module_hub(f"""
        allow_private = {json.dumps(private)}
        ca_files = ["{ca}"]

        [agents.shell]
        description = "Runs the message as a script."
        command = ["sh"]
        public = true
        mounts = {json.dumps(sorted({sys.prefix, sys.base_prefix} - {"/usr"}))}
        egress = {json.dumps([f"GET {server.url}/allowed/*" for server in by_name.values()])}
        secrets.TOKEN = {{ secret = "api", hosts = {json.dumps(hosts)} }}
    """)
    hub.cli("secret", "set", "api", stdin=f"{SECRET}\n")
    return hub.start()


def fetch(hub, client, url):
    task = Caller(hub.url).send("shell", f"export URL='{url}'\n{CLIENTS[client]}")
    assert state(task) == "COMPLETED", hub.stderr()
    return json.loads(output(task)), hub.log(task=task["id"], kind="egress")


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", CLIENTS)
def test_the_secret_is_swapped_in_and_scrubbed_out(hub, servers, client, scheme):
    server = servers[1][scheme]
    reply, [entry] = fetch(hub, client, f"{server.url}/allowed/{client}?private=1")
    assert server.seen[-1].path == f"/allowed/{client}?private=1"
    assert server.seen[-1].headers["authorization"] == f"Bearer {SECRET}"
    assert reply == {"authorization": "Bearer " + "*" * len(SECRET)}
    assert (entry["url"], entry["verdict"], entry["secrets"]) == (
        f"{server.url}/allowed/{client}",
        "allow",
        ["api"],
    )


@pytest.mark.parametrize("client", CLIENTS)
def test_everything_else_is_denied_with_the_rule_that_is_missing(hub, servers, client):
    server = servers[1]["https"]
    before = len(server.seen)
    reply, [entry] = fetch(hub, client, f"{server.url}/admin")
    assert (reply["code"], reply["suggestion"]) == ("no_rule", f'egress = ["GET {server.url}/admin"]')
    assert (entry["verdict"], len(server.seen)) == ("deny", before)


@pytest.mark.parametrize(
    ("name", "code"), [("other", "secret_wrong_host"), ("forged", "certificate_not_trusted")]
)
def test_the_secret_goes_only_to_its_own_verified_host(hub, servers, name, code):
    server = servers[1][name]
    assert fetch(hub, "curl", f"{server.url}/allowed/x")[0]["code"] == code
    assert server.seen == []


def test_the_secret_is_nowhere_in_clear(hub):
    inside = output(Caller(hub.url).send("shell", "env; cat /proc/*/environ /proc/*/cmdline | tr '\\0' ' '"))
    assert "TOKEN=" in inside and SECRET not in inside
    assert holds(hub, "TOKEN=") and not holds(hub, SECRET)
    assert not any(SECRET.encode() in content for content in files_in(hub.folder))


def test_run_prints_the_line_that_allows_a_denied_request(new_hub, api):
    agent = f'[agents.a]\ndescription = "A."\ncommand = ["curl", "-sf", "{api.url}/x"]\n'
    hub = new_hub(f'allow_private = ["{api.address}"]\n{agent}egress = ["POST {api.url}/x"]').start()
    line = hub.cli("run", "a", "", status=1).stderr.split("to allow it: ")[1].splitlines()[0]
    hub.configure(f'allow_private = ["{api.address}"]\n{agent}{line}')
    assert json.loads(hub.cli("run", "a", "").stdout) == {"authorization": None}
    hub.configure(agent + line)
    assert f'allow_private = ["{api.address}"]' in hub.cli("run", "a", "", status=1).stderr
