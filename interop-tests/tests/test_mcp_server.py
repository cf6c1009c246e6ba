"""The hub's agents as MCP tools, through the official client and on the wire."""

import base64
import contextlib
import json

import pytest
import stock

from harness import mcp, puppet
from harness.hub import AGENTS, TRIAL, eventually
from harness.partner import HTTP, Caller, refusal, server_events, state

PYTHON = stock.CACHE / "mcp/bin/python"
METADATA = "/.well-known/oauth-protected-resource"
GUARDED = f'[agents.guarded]\ndescription = "Repeats."\ncommand = ["cat"]\nattestation = "trial"\n{TRIAL}'


@pytest.fixture(scope="module")
def hub(module_hub):
    return module_hub(AGENTS + puppet.sandboxed("puppet") + GUARDED).start()


@pytest.fixture(scope="module")
def alice(hub):
    return hub.admit("echo", "shell", "puppet")


@contextlib.contextmanager
def official(needs, url, mode="auto", **variables):
    stock.installed(needs, PYTHON)
    with stock.running(PYTHON, stock.HERE / "clients/mcp_client.py", url, mode, **variables) as process:
        yield stock.Client(process)


@pytest.fixture(scope="module", params=[("auto", mcp.CURRENT), ("legacy", mcp.EARLIER)], ids=lambda p: p[1])
def sdk(needs, hub, alice, request):
    mode, revision = request.param
    with official(needs, f"{hub.url}/mcp", mode, TOKEN=alice.token()) as client:
        assert client.one("version") == revision
        yield client


def call(sdk, name, **arguments):
    return sdk.all("call", name=name, arguments=arguments)[-1]


def follow(*script):
    return {"steps": list(script)}


@contextlib.contextmanager
def waiting(caller, revision=mcp.CURRENT, path="/mcp"):
    """An open call that will not end by itself: its task's id, and its later messages."""
    params = {"name": "shell", "arguments": {"text": "sleep 600"}, "_meta": {"progressToken": 1}}
    response = HTTP.send(mcp.request(caller, path, "tools/call", params, revision), stream=True)
    with contextlib.closing(response):
        messages = server_events(response.iter_lines())
        yield mcp.task(next(messages)["params"])["task_id"], messages


def test_the_client_lists_and_calls_with_a_bearer_token(sdk, hub, alice):
    tools = {tool["name"]: tool for tool in sdk.one("list")}
    assert list(tools) == ["echo", "open", "puppet", "shell"]
    assert tools["echo"]["description"] == "Répète le message."

    result = call(sdk, "echo", text="héllo")
    assert (mcp.texts(result), result["isError"]) == (["héllo"], False)
    task = alice.result("echo", "GetTask", id=mcp.task(result)["task_id"])
    assert result["_meta"]["lazaret/provenance"] == task["metadata"]["urn:lazaret:provenance:v1"]
    assert hub.log(task=task["id"], kind="admission")[0]["partner"] == alice.did
    assert sdk.error("call", name="absent") == -32602
    with pytest.raises(stock.Raised, match="does not allow `guarded`"):
        call(sdk, "guarded")


def test_files_and_data_go_in_and_every_kind_of_content_comes_out(sdk):
    script = """cd /out; cp /in/in.bin a.png; cp /in/in.bin b.wav; cp /in/in.bin c.bin
        cp /in/in.txt 'd é.csv'; cp /in/message.json result.json; printf done"""
    binary, data = base64.b64encode(b"\xff\0\1").decode(), {"ratio": 0.1, "big": 2**70}
    files = [{"name": "in.bin", "base64": binary}, {"name": "in.txt", "text": "a,é"}]
    result = call(sdk, "shell", text=script, data=data, files=files)

    assert mcp.texts(result) == ["done"]
    media = {
        block["type"]: (block["mimeType"], block["data"]) for block in result["content"] if "data" in block
    }
    assert media == {"image": ("image/png", binary), "audio": ("audio/wav", binary)}
    embedded = [block["resource"] for block in result["content"] if block["type"] == "resource"]
    by_name = {resource["uri"].rsplit("/")[-1]: resource for resource in embedded}
    assert (by_name["c.bin"]["blob"], by_name["d%20%C3%A9.csv"]["text"]) == (binary, "a,é")
    assert result["structuredContent"]["parts"][1]["data"] == data


def test_an_agents_data_links_and_direct_replies_come_out(sdk):
    parts = [{"text": "a"}, {"text": "b"}, {"data": [1.5]}, {"url": "https://files.example/x"}, {"url": "x"}]
    update = f'{{"artifactUpdate": {{IDS, "artifact": {json.dumps({"artifactId": "a", "parts": parts})}}}}}'
    result = call(sdk, "puppet", data=follow({"raw": update}, puppet.DONE))
    assert (mcp.texts(result), result["structuredContent"]) == (["ab", "[1.5]", "x"], {"data": [[1.5]]})
    assert result["content"][2]["uri"] == "https://files.example/x"
    assert mcp.texts(call(sdk, "puppet", data=follow({"reply": "at once"}))) == ["at once"]


def test_a_failed_task_is_an_error_that_says_why(sdk):
    result = call(sdk, "shell", text="echo half; exit 3")
    cause, printed = mcp.texts(result)
    assert result["isError"] and "3" in cause and printed == "half\n"
    assert mcp.task(result)["state"] == "failed" and mcp.task(result)["code"]


def test_a_task_that_asks_is_answered_awaited_or_canceled(sdk):
    asked = call(sdk, "puppet", data=follow({"state": "INPUT_REQUIRED", "text": "Which?"}), context_id="c")
    id = mcp.task(asked)["task_id"]
    question, advice = mcp.texts(asked)
    assert (question, asked["isError"], mcp.task(asked)["state"]) == ("Which?", False, "input_required")
    assert id in advice

    result = call(sdk, "puppet", data=follow({"state": "COMPLETED", "text": "Done"}), task_id=id)
    assert mcp.texts(result) == mcp.texts(call(sdk, "puppet", task_id=id)) == ["Done"]
    assert mcp.task(result) == {"task_id": id, "context_id": "c", "state": "completed", "code": None}

    asked = call(sdk, "puppet", data=follow({"state": "INPUT_REQUIRED"}))
    canceled = call(sdk, "puppet", task_id=mcp.task(asked)["task_id"], cancel=True)
    assert (mcp.task(canceled)["state"], canceled["isError"]) == ("canceled", False)


def test_a_working_task_that_says_something_keeps_the_call_open(sdk, hub, alice):
    script = follow({"state": "WORKING", "text": "Waiting for approval"}, {"sleep": 600})
    context = f"open-{sdk.process.pid}"
    events = sdk.events("call", name="puppet", arguments={"data": script, "context_id": context})
    for count, progress in enumerate(events, 1):
        assert progress["progress"] == count
        if progress["message"] == "Waiting for approval":
            break
    [task] = alice.result("puppet", "ListTasks", contextId=context)["tasks"]
    alice.result("puppet", "CancelTask", id=task["id"])
    result = list(events)[-1]
    assert result["isError"] and mcp.task(result)["state"] == "canceled"


def test_canceling_the_call_cancels_the_task(sdk, alice):
    arguments = {"text": "while echo tick; do sleep 0.1; done", "context_id": f"cancel-{sdk.process.pid}"}
    assert sdk.all("call", name="shell", arguments=arguments, cancel_at="tick")[-1] is None
    listing = {"contextId": arguments["context_id"]}
    eventually(lambda: state(alice.result("shell", "ListTasks", **listing)["tasks"][0]) == "CANCELED")


def test_an_earlier_client_cancels_only_by_saying_so_and_only_its_own_call(hub, alice, bob):
    session = {"mcp-session-id": "one"}
    with waiting(alice.changed(session), mcp.EARLIER) as (id, _):
        pass

    def after_cancel_by(caller, request=7):
        notice = mcp.send(caller, "/mcp", "notifications/cancelled", {"requestId": request}, mcp.EARLIER)
        assert notice.status_code == 202
        return state(alice.result("shell", "GetTask", id=id))

    for caller in alice, alice.changed({"mcp-session-id": "two"}), bob.changed(session):
        assert after_cancel_by(caller) != "CANCELED"
    assert after_cancel_by(alice.changed(session), "7") != "CANCELED"
    assert after_cancel_by(alice.changed(session)) == "CANCELED"


def test_a_silent_call_has_its_head_at_once_and_hanging_up_cancels_it(hub, bob):
    params = {"name": "shell", "arguments": {"text": "sleep 600"}}
    with contextlib.closing(
        HTTP.send(mcp.request(bob, "/mcp", "tools/call", params), stream=True)
    ) as response:
        assert response.headers["content-type"] == "text/event-stream"
        [task] = eventually(lambda: bob.result("shell", "ListTasks")["tasks"])
    eventually(lambda: state(bob.result("shell", "GetTask", id=task["id"])) == "CANCELED")


def test_revoking_the_partner_ends_its_call(hub, bob):
    with waiting(bob) as (_, messages):
        hub.cli("partner", "revoke", bob.did)
        result = list(messages)[-1]["result"]
    assert result["isError"] and "revoked" in mcp.task(result)["code"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"txet": "x"}, "unknown field `txet`"),
        ({"text": 1}, "expected a string"),
        ({"files": [{"name": "x"}]}, "one of `text`, `base64` and `url`"),
        ({"files": [{"base64": "*"}]}, "`base64` is not"),
        ({"cancel": True}, "needs a `task_id`"),
        ({"context_id": "x" * 300}, "1 to 256 bytes"),
    ],
)
def test_wrong_arguments_are_explained_to_the_model(alice, arguments, cause):
    result = mcp.call(alice, "echo", **arguments)
    assert result["isError"] and cause in mcp.texts(result)[0]


def test_json_that_two_parsers_could_read_differently_is_refused(alice):
    request = mcp.request(alice, "/mcp", "tools/call", {"name": "echo"})
    twice = request.content.replace(b'"name": "echo"', b'"name": "echo", "name": "guarded"')
    response = alice.post("/mcp", twice)
    assert (response.status_code, response.json()["error"]["code"]) == (400, -32700)
    assert refusal(mcp.send(alice, "/mcp", "tools/list", id=1.5)) == (400, "invalid_request")


def test_web_pages_are_refused(hub):
    def status(**headers):
        return mcp.send(Caller(hub.url, headers), "/mcp", "tools/call", {"name": "open"}).status_code

    assert status(origin=hub.url) == status(origin=f"http://localhost:{hub.port}") == 200
    for origin in "https://page.example", "null", "http://127.0.0.1:1", f"https://127.0.0.1:{hub.port}":
        assert status(origin=origin) == 403
    assert status(host=f"page.example:{hub.port}") == 403


@pytest.mark.parametrize("prefix", ["", "/hub"])
def test_a_refusal_leads_to_a_token(new_hub, prefix):
    hub = new_hub('[agents.echo]\ndescription = "Echo."\ncommand = ["cat"]').start()
    url = f"http://localhost:{hub.port}{prefix}"
    if prefix:
        hub.configure(f'public_url = "{url}"\n{hub.config}')
        hub.cli("reload")
    partner = hub.admit("echo")
    for path in "/mcp", "/agents/echo/mcp":
        refused = mcp.send(Caller(url), path, "server/discover")
        assert refusal(refused) == (401, "credential_required")
        assert refused.headers["www-authenticate"].endswith(f', resource_metadata="{url}{METADATA}{path}"')
        document = HTTP.get(url + METADATA + path).json()
        assert document == HTTP.get(f"http://localhost:{hub.port}{METADATA}{prefix}{path}").json()
        assert document["resource"] == url + path

        [issuer] = document["authorization_servers"]
        endpoint = HTTP.get(f"{issuer}/.well-known/oauth-authorization-server").json()["token_endpoint"]
        asking = Caller(
            endpoint, partner.headers | {"content-type": "application/x-www-form-urlencoded"}, partner.keys
        )
        token = asking.post("", f"grant_type=client_credentials&resource={url}{path}".encode()).json()
        bearer = Caller(url, {"authorization": f"Bearer {token['access_token']}"})
        assert mcp.texts(mcp.call(bearer, "echo", path, text="hi")) == ["hi"]
    stale = mcp.send(Caller(url, {"authorization": "Bearer x"}), "/mcp", "tools/list")
    assert 'error="invalid_token"' in stale.headers["www-authenticate"]


@pytest.mark.parametrize(("path", "mode"), [("", "auto"), ("/agents/guarded", "legacy")])
def test_connect_signs_and_attests_for_a_stock_client(needs, hub, path, mode):
    partner = hub.admit("guarded")
    assert refusal(mcp.send(partner, "/mcp", "tools/call", {"name": "guarded"}))[1] == "attestation_required"
    with (
        stock.connected(hub.url + path, partner, "--attest", "simulated") as url,
        official(needs, f"{url}/mcp", mode) as client,
    ):
        assert client.one("list")[0]["name"] == "guarded"
        for _ in range(2):
            assert mcp.texts(call(client, "guarded", text="inside")) == ["inside"]
    assert len([entry for entry in hub.log(kind="refusal") if partner.did in json.dumps(entry)]) <= 2
