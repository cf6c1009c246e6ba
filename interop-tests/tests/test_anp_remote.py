"""ANP agents elsewhere, which the hub calls as its did:wba."""

import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import anp_world
import pytest
import stock
from anp_world import AGENTS, PYTHON, over_anp, path_of

from harness import puppet
from harness.hub import eventually, lazaret
from harness.partner import Key, cause, message, output, refusal, state


@pytest.fixture(scope="module")
def world(needs, tmp_path_factory):
    with anp_world.world(needs, tmp_path_factory.mktemp("anp")) as made:
        yield made


@pytest.fixture(scope="module")
def hotel(world):
    with stock.running(
        PYTHON, stock.HERE / "agents/anp_hotel.py", SSL_CERT_FILE=str(world.made.ca)
    ) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}/hotel/ad.json"


def remote(url, more="", name="far"):
    return f'[agents.{name}]\ndescription = "Far."\nprotocol = "anp"\nurl = "{url}"\n{more}\n'


@pytest.fixture
def front(world):
    def start(config, *agents):
        hub = world.hub(config)
        return hub, world.partner(hub, *(agents or ["far"]))

    return start


def asking(method, **params):
    return {"parts": [{"data": {"method": method, "params": params}}]}


def refused(caller, agent="far", text="hello", **members):
    return caller.rpc(agent, "SendMessage", message=message(text, **members))


def offering(endpoint, *methods):
    """A description whose one method takes text."""
    methods = [{"name": "echo", "params": [{"name": "text", "schema": {"type": "string"}}]}, *methods]
    content = {"openrpc": "1.3.2", "servers": [{"url": endpoint}], "methods": methods}
    return {"name": "Echo", "interfaces": [{"protocol": "openrpc", "content": content}]}


def echo(request):
    return 200, {"result": json.loads(request.body)["params"]["text"]}


def test_the_sdks_verifier_admits_the_hub_before_and_after_a_rotation(world, front, hotel):
    hub, alice = front(remote(hotel))
    callers = []
    for _ in range(2):
        task = alice.send("far", **asking("search", city="Kyoto", nights=2))
        callers.append(world.wba(hub))
        expected = {"city": "Kyoto", "nights": 2, "caller": callers[-1], "scheme": "http_signatures"}
        assert task["artifacts"][0]["parts"] == [{"data": expected}]
        hub.cli("key", "rotate", "requests")
    assert callers[0] != callers[1]
    assert hub.log(task=task["id"], kind="dispatch")[0]["url"] == hotel.replace("ad.json", "rpc")

    skills = world.get(f"{hub.url}/agents/far/.well-known/agent-card.json")["skills"]
    assert sorted(skill["id"] for skill in skills) == ["fail", "greet", "search"]
    assert hub.cli("run", "far", '{"method": "greet", "params": {"name": "Ada"}}').stdout == "Hello, Ada."
    failed = alice.send("far", **asking("fail"))
    assert cause(failed)[0] == "agent_failed" and "hunter2" not in json.dumps(failed)


def test_a_message_that_is_no_call_is_refused_with_the_cause(front, hotel):
    _, alice = front(remote(hotel) + remote(hotel, 'methods = ["greet"]', "one"), "far", "one")
    assert output(alice.send("one", "Ada")) == "Hello, Ada."
    for agent, members, hint in [
        ("far", {}, "the agent offers `"),
        ("far", asking("search"), "needs `city`"),
        ("far", {"parts": [{"data": {"city": "Kyoto"}}]}, "unknown field `city`"),
        ("one", {"parts": [{"raw": "AA=="}]}, "no file"),
        ("one", asking("search", city="Kyoto"), "no method `search`"),
    ]:
        error = refused(alice, agent, **members).json()["error"]
        assert error["code"] == -32602 and hint in error["message"]


def test_an_agent_on_another_hub_keeps_its_tasks_and_no_caller_can_name_them(world, front):
    far = world.hub(AGENTS + puppet.sandboxed("puppet"))
    pinned = f'signer = "{far.did}"'
    config = (remote(f"{far.url}/agents/{name}/ad.json", pinned, name) for name in ("shell", "puppet"))
    near, alice = front("".join(config), "shell", "puppet")
    assert cause(alice.send("shell", "true"))[0] == "hub_not_admitted"
    far.cli("partner", "admit", world.wba(near), "--agent", "shell", "puppet")

    done = alice.send("shell", "echo a; echo b > /out/b.txt")
    assert output(done) == "a\n" and done["artifacts"][1]["parts"][0]["raw"] == "Ygo="
    running = alice.send("shell", "echo started; sleep 600", wait=False)
    eventually(lambda: output(alice.result("shell", "GetTask", id=running["id"])) == "started\n")
    theirs = far.log(kind="admission")[-1]["task"]
    assert state(alice.send("shell", **asking("cancel", task_id=theirs))) == "COMPLETED"
    assert far.log(kind="outcome", task=theirs) == []
    alice.result("shell", "CancelTask", id=running["id"])
    assert eventually(lambda: far.log(kind="outcome", task=theirs))[0]["code"] == "canceled"

    def send(step, **more):
        return over_anp(alice, "puppet", "send", data={"steps": [step]}, wait=60, **more).json()["result"]

    question = {"state": "INPUT_REQUIRED", "text": "Which?"}
    task = send(question)["task_id"]
    assert send(question, task_id=task)["message"] == "Which?"
    assert send({"state": "COMPLETED", "text": "Done."}, task_id=task)["text"] == "Done."


def test_a_description_is_checked_against_its_signer(world, front):
    (identity, document), (_, other) = world.identity(), world.identity()
    plain, site = offering("/signed/rpc"), world.site
    signed = world.sdk.one("prove", identity=identity, document=plain)
    site.pages |= {"/signed/rpc": echo, "/good": signed, "/plain": plain, "/changed": signed | {"name": "E"}}
    own_key = f"did:key:{document['verificationMethod'][0]['publicKeyMultibase']}"
    cases = {
        "by-did": ("good", document["id"]),
        "by-key": ("good", own_key),
        "other-did": ("good", other["id"]),
        "other-key": ("good", Key().did),
        "unresolved": ("good", f"did:web:localhost%3A{site.port}:nobody"),
        "plain": ("plain", document["id"]),
        "changed": ("changed", own_key),
    }
    config = (remote(f"{site.url}/{page}", f'signer = "{did}"', name) for name, (page, did) in cases.items())
    hub, alice = front("".join(config), *cases)
    for name in list(cases)[2:]:
        assert refusal(refused(alice, name))[1] == "untrusted_agent_card", name
    assert not any(request.path == "/signed/rpc" for request in site.seen)
    for name in "by-did", "by-key":
        assert hub.log(task=alice.send(name)["id"], kind="dispatch")[0]["card_verified"]
    resolving = [request for request in site.seen if request.path == path_of(document["id"])]
    assert resolving and not any("signature" in request.headers for request in resolving)


def test_nothing_goes_to_an_origin_that_the_operator_did_not_write(world, front, api):
    site, linked = world.site, {"name": "L", "interfaces": [{"protocol": "openrpc", "url": api.url}]}
    site.pages |= {"/away": offering(api.url), "/linked": linked, "/away/rpc": echo}
    site.pages |= {"/moving": offering("/moved"), "/moved": lambda _: (302, "/away/rpc")}
    config = [remote(f"{site.url}/{name}", "", name) for name in ("away", "linked", "moving")]
    config.append(remote(f"{site.url}/away", f'endpoint = "{site.url}/away/rpc"'))
    _, alice = front("".join(config), "away", "linked", "moving", "far")
    assert refusal(refused(alice, "away"))[1] == "untrusted_agent_card"
    assert refusal(refused(alice, "linked"))[1] == "invalid_agent_response"
    assert cause(alice.send("moving"))[0] == "invalid_agent_response"
    assert output(alice.send("far", "here")) == "here" and api.seen == []


def test_interfaces_that_add_up_to_too_large_a_card_are_refused_unless_narrowed(world, front):
    site, links = world.site, []
    for name in "/a", "/b":
        wordy = offering("/many/rpc", {"name": name, "description": "x" * 200_000})
        site.pages[name] = wordy["interfaces"][0]["content"]
        links.append({"protocol": "openrpc", "url": name})
    site.pages["/many"] = {"name": "M", "interfaces": links}
    site.pages["/many/rpc"] = echo
    url = f"{site.url}/many"
    _, alice = front(remote(url) + remote(url, 'methods = ["echo"]', "one"), "far", "one")
    assert "set `methods`" in refused(alice).json()["error"]["message"]
    assert output(alice.send("one", "hi")) == "hi"


@pytest.mark.parametrize("satisfied", [True, False])
def test_a_servers_nonce_is_signed_once_and_so_is_the_credential(front, satisfied):
    inputs = []

    class Demanding(BaseHTTPRequestHandler):
        def reply(self, status, document):
            self.send_response(status)
            self.send_header("www-authenticate", 'DIDWba error="invalid_nonce", nonce="theirs"')
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        def do_GET(self):
            self.reply(200, offering("/rpc"))

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            inputs.append(self.headers["signature-input"])
            self.reply(200 if satisfied and 'nonce="theirs"' in inputs[-1] else 401, {"result": "in"})

    with socketserver.TCPServer(("127.0.0.1", 0), Demanding) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}/ad.json"
        hub, alice = front(remote(url, 'credential = { secret = "far", header = "x-key" }'))
        hub.cli("secret", "set", "far", stdin="s3cret")
        task = alice.send("far")
        server.shutdown()
    assert output(task) == "in" if satisfied else cause(task)[0] == "hub_not_admitted"
    assert len(inputs) == 2 and all('"x-key"' in covered for covered in inputs)


FAR = remote("https://localhost:9/ad.json")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (FAR, "needs a `public_url`"),
        (FAR + "methods = []", "at least one"),
        (FAR.replace("anp", "a2a") + 'methods = ["a"]', "does not apply"),
        (FAR.replace("anp", "a2a") + 'signer = "did:web:a.example"', "pin a key"),
        ('[agents.a]\ndescription = "A."\nprotocol = "anp"\ncommand = ["cat"]', "is remote"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(tmp_path, text, hint):
    (tmp_path / "lazaret.toml").write_text(f'listen = "127.0.0.1:0"\n{text}')
    assert hint in lazaret("serve", cwd=tmp_path, status=2).stderr
