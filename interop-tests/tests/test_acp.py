"""ACP, through the official SDK's client."""

import base64
import json
import uuid
from datetime import datetime

import pytest
import stock
from anp_world import AGENTS, PYTHON

from harness import puppet
from harness.hub import eventually
from harness.partner import HTTP, Caller, server_events


@pytest.fixture(scope="module")
def hub(module_hub):
    dotted = '[agents."echo.v2"]\ndescription = "Echo."\ncommand = ["cat"]\n'
    return module_hub(AGENTS + dotted + puppet.sandboxed("puppet")).start()


@pytest.fixture(scope="module")
def sdk(needs, hub):
    stock.installed(needs, PYTHON)
    with stock.running(PYTHON, stock.HERE / "clients/acp_client.py", f"{hub.url}/acp") as process:
        yield stock.Client(process)


@pytest.fixture(scope="module")
def me(hub):
    return {"token": hub.admit("echo", "echo.v2", "shell", "puppet").token()}


def text(run):
    return "".join(part["content"] for message in run["output"] for part in message["parts"])


def script(*steps):
    return {"parts": [{"content_type": "application/json", "content": json.dumps({"steps": steps})}]}


def test_the_client_lists_the_agents_that_it_may_use(hub, sdk):
    assert sdk.one("ping", token=None) is None
    assert [agent["name"] for agent in sdk.all("agents", token=None)] == ["open"]
    listed = sdk.all("agents", token=hub.admit("puppet").token())
    assert [agent["name"] for agent in listed] == ["open", "puppet"]
    assert listed[1] == sdk.one("agent", name="puppet", token=None)
    assert listed[1]["metadata"]["capabilities"] == [{"name": "Mimic", "description": "Does as it is told."}]
    assert HTTP.get(f"{hub.url}/acp/agents?offset=1&limit=5").json() == {"agents": []}


@pytest.mark.parametrize("agent", ["echo", "echo.v2"])
def test_a_synchronous_run_is_a_task_in_the_log(hub, sdk, me, agent):
    run = sdk.one("run_sync", input="héllo", agent=agent, **me)
    assert (run["status"], run["agent_name"], text(run)) == ("completed", agent, "héllo")
    assert datetime.fromisoformat(run["created_at"]) <= datetime.fromisoformat(run["finished_at"])
    assert sdk.one("run_status", run_id=run["run_id"], **me) == run
    assert hub.log(kind="admission", task=run["run_id"])[0]["agent"] == agent
    kinds = [event["type"] for event in sdk.all("run_events", run_id=run["run_id"], **me)]
    assert kinds == [
        *("run.created", "run.in-progress"),
        *("message.created", "message.part", "message.completed", "run.completed"),
    ]


def test_an_asynchronous_run_is_polled_and_cancelled(sdk, me):
    run = sdk.one("run_async", input="echo started; sleep 600", agent="shell", **me)
    assert run["status"] in ("created", "in-progress") and run["finished_at"] is None
    eventually(lambda: text(sdk.one("run_status", run_id=run["run_id"], **me)) == "started\n")
    assert sdk.one("run_cancel", run_id=run["run_id"], **me)["status"] == "cancelled"


def test_a_stream_gives_output_before_the_run_ends(needs, new_hub, gated, api):
    stock.installed(needs, PYTHON)
    hub = new_hub(gated).start()
    with stock.running(PYTHON, stock.HERE / "clients/acp_client.py", f"{hub.url}/acp") as process:
        task, seen = "echo one; curl -so /dev/null $GATE; echo two", []
        token = hub.admit("gated").token()
        for event in stock.Client(process).events("run_stream", input=task, agent="gated", token=token):
            seen.append(event["part"]["content"] if event["type"] == "message.part" else event["type"])
            if seen[-1] == "one\n":
                api.open.set()
    assert seen == [
        *("run.created", "run.in-progress", "message.created"),
        *("one\n", "two\n", "message.completed", "run.completed"),
    ]
    assert text(event["run"]) == "one\ntwo\n"


def test_a_revocation_ends_a_stream_with_an_error(hub, sdk):
    partner = hub.admit("shell")
    with pytest.raises(stock.Raised) as raised:
        for event in sdk.events("run_stream", input="sleep 600", agent="shell", token=partner.token()):
            if event["type"] == "run.in-progress":
                hub.cli("partner", "revoke", partner.did)
    assert raised.value.code == ["server_error", "credential_revoked"]


def test_files_pass_both_ways_and_a_failure_has_its_cause(sdk, me):
    binary = {"name": "b.bin", "content": base64.b64encode(b"\0\xff").decode(), "content_encoding": "base64"}
    parts = [{"content": "cat /in/a.txt /in/b.bin > /out/c.bin"}, {"name": "a.txt", "content": "a"}, binary]
    [part] = sdk.one("run_sync", input=[{"parts": parts}], agent="shell", **me)["output"][0]["parts"]
    assert (part["name"], base64.b64decode(part["content"])) == ("c.bin", b"a\0\xff")

    failed = sdk.all("run_stream", input="exit 3", agent="shell", **me)[-1]
    assert (failed["type"], failed["run"]["error"]["data"]) == ("run.failed", {"code": "agent_failed"})


@pytest.mark.parametrize("mode", ["sync", "stream"])
def test_a_run_that_awaits_is_resumed(sdk, me, mode):
    def last(results):
        return results[-1].get("run", results[-1])

    question = script({"echo": True}, {"state": "INPUT_REQUIRED", "text": "Which?"})
    run = last(sdk.all(f"run_{mode}", input=[question], agent="puppet", **me))
    assert (run["status"], run["await_request"]["message"]["parts"][0]["content"]) == ("awaiting", "Which?")
    answer = {"message": script({"state": "COMPLETED", "text": "That one."})}
    results = sdk.all(f"run_resume_{mode}", await_resume=answer, run_id=run["run_id"], **me)
    assert (last(results)["status"], text(last(results))) == ("completed", text(run) + "That one.")
    if mode == "stream":
        assert [event["part"]["content"] for event in results if "part" in event] == ["That one."]


def test_an_answer_without_a_task_is_still_a_run(sdk, me):
    run = sdk.one("run_async", input=[script({"reply": "At once."})], agent="puppet", **me)
    assert eventually(lambda: text(sdk.one("run_status", run_id=run["run_id"], **me))) == "At once."


def test_a_session_is_a_context_and_keeps_its_sandbox(sdk, me):
    ours, other = str(uuid.uuid4()), str(uuid.uuid4())
    runs = [sdk.one("run_sync", input="hi", agent="puppet", session=id, **me) for id in (ours, ours, other)]
    first, second, third = (json.loads(text(run))["instance"] for run in runs)
    assert runs[0]["session_id"] == ours and first == second != third


def test_the_client_raises_refusals(sdk, me):
    ended = sdk.one("run_sync", input="hi", agent="echo", **me)["run_id"]
    for method, params, expected in [
        (
            "run_sync",
            {"input": "hi", "agent": "echo", "token": None},
            ["server_error", "credential_required"],
        ),
        ("run_stream", {"input": "hi", "agent": "nobody"}, ["not_found", "unknown_agent"]),
        ("run_status", {"run_id": str(uuid.uuid4())}, ["not_found", "task_not_found"]),
        ("run_cancel", {"run_id": ended}, ["invalid_input", "task_ended"]),
        ("run_sync", {"input": [], "agent": "echo"}, ["invalid_input", "invalid_params"]),
    ]:
        assert sdk.error(method, **me | params) == expected


@pytest.mark.parametrize(
    ("members", "hint"),
    [
        ({"mode": "soon"}, "`sync`"),
        ({"session_id": "mine"}, "UUID"),
        ({"session_id": str(uuid.UUID(int=1)), "session": {"id": str(uuid.UUID(int=2))}}, "is not the id"),
        ({"session": {"id": str(uuid.UUID(int=1)), "history": ["https://a.example/"]}}, "fetches no"),
        ({"input": [{"parts": [{"content": "!", "content_encoding": "base64"}]}]}, "not base64"),
        ({"input": [{"parts": [{"content": "{", "content_type": "application/json"}]}]}, "not JSON"),
    ],
)
def test_bad_input_is_told_why(hub, members, hint):
    body = {"agent_name": "open", "input": [{"parts": [{"content": "true"}]}], **members}
    response = HTTP.post(f"{hub.url}/acp/runs", json=body)
    assert response.status_code == 400 and hint in response.json()["message"]


def test_a_web_page_cannot_start_a_run(hub):
    body = json.dumps({"agent_name": "open", "input": [{"parts": [{"content": "true"}]}]})
    for headers, status in (
        ({"origin": "https://a.example"}, 400),
        ({"content-type": "text/plain"}, 400),
        ({}, 200),
    ):
        assert HTTP.post(f"{hub.url}/acp/runs", content=body, headers=headers).status_code == status


def test_a_signed_run_is_found_after_a_restart_and_over_a2a(new_hub):
    hub = new_hub().start()
    alice = hub.admit("echo")
    body = {"agent_name": "echo", "input": [{"parts": [{"content": "hi"}]}], "mode": "stream"}
    response = alice.post("/acp/runs", json.dumps(body).encode())
    run = list(server_events(response.iter_lines()))[-1]["run"]
    hub.stop()
    hub.start()
    path = f"/acp/runs/{response.headers['run-id']}"
    assert HTTP.send(alice.request(path, method="GET")).json() == run
    assert alice.result("echo", "GetTask", id=run["run_id"])["contextId"] == run["session_id"]
    assert HTTP.send(Caller(hub.url).request(path, method="GET")).status_code == 401
