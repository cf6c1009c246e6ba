"""A2A servers inside sandboxes: turns, sharing, and what happens when they misbehave."""

import base64
import json
import random

import pytest

from harness import bindings
from harness.hub import eventually
from harness.keeper import Sandboxes
from harness.partner import HTTP, Caller, cause, envelope, message, refusal, state
from harness.puppet import DONE, ECHO, echoed, sandboxed, steps

ASK = {"state": "INPUT_REQUIRED", "text": "Which one?"}
EXTENSIONS = [
    {"uri": "urn:x:needed", "required": True},
    {"uri": "urn:x:optional"},
    {"uri": "urn:lazaret:admission:v1"},
]
AGENTS = {
    "context": "",
    "task": 'sandbox_per = "task"',
    "caller": 'sandbox_per = "caller"\npublic = true',
    "polled": 'env.POLLED = "1"',
    "repeating": "deduplicate = false",
    "extended": f"env.EXTENSIONS = '{json.dumps(EXTENSIONS)}'",
    "tight": 'limits.output = "64KiB"',
    "brief": 'limits.timeout = "5s"',
}


@pytest.fixture(scope="module")
def hub(module_hub):
    return module_hub("".join(sandboxed(name, more) for name, more in AGENTS.items())).start()


@pytest.fixture
def alice(hub):
    return hub.admit(*AGENTS)


@pytest.fixture
def bob(hub):
    return hub.admit(*AGENTS)


def texts(task):
    return [said["parts"][0]["text"] for said in task.get("history", [])]


def test_the_card_has_the_agents_skills_and_the_hubs_addresses(hub, alice, bob):
    card = HTTP.get(f"{hub.url}/agents/context/.well-known/agent-card.json").json()
    assert ([skill["id"] for skill in card["skills"]], card["version"]) == (["mimic"], "7")
    assert all(f"127.0.0.1:{hub.port}" in interface["url"] for interface in card["supportedInterfaces"])
    for partner in alice, bob:
        extended = partner.result("context", "GetExtendedAgentCard")
        assert [skill["id"] for skill in extended["skills"]] == ["mimic", "hidden"] and extended["signatures"]
        assert extended["capabilities"]["extensions"][0]["params"]["caller"]["subject"] == partner.did
    assert refusal(Caller(hub.url).rpc("caller", "GetExtendedAgentCard")) == (401, "credential_required")


@pytest.mark.parametrize("agent", ["context", "task", "polled"])
@pytest.mark.parametrize("waits", ["INPUT_REQUIRED", "AUTH_REQUIRED"])
def test_a_task_takes_several_turns(hub, alice, agent, waits):
    first = alice.send(agent, "one", **steps(ECHO, ASK | {"state": waits}))
    assert (state(first), first["status"]["message"]["taskId"]) == (waits, first["id"])
    assert alice.error(agent, "SendMessage", message=message(taskId=first["id"], contextId="other")) == -32602
    events = list(
        alice.stream(agent, message=message("two", taskId=first["id"], **steps(ASK | {"state": waits})))
    )
    assert (state(events[0]["task"]), state(events[-1]["statusUpdate"])) == ("WORKING", waits)

    last = alice.send(agent, "three", taskId=first["id"])
    assert (state(last), texts(last)) == ("COMPLETED", ["one", "Which one?", "two", "Which one?", "three"])
    assert echoed(last)["instance"] == echoed(first)["instance"]
    assert echoed(last)["params"]["message"]["taskId"] != first["id"]
    assert alice.result(agent, "GetTask", id=first["id"]) == last
    assert texts(alice.result(agent, "GetTask", id=first["id"], historyLength=2)) == ["Which one?", "three"]
    assert alice.error(agent, "SendMessage", message=message(taskId=first["id"])) == -32004
    assert [entry["kind"] for entry in hub.log(task=first["id"])].count("admission") == 3


def test_an_agent_that_waits_for_authorization_can_go_on_by_itself(new_hub, api):
    hub = new_hub(
        f'allow_private = ["{api.address}"]' + sandboxed("a", f'egress = ["GET {api.url}/gate"]')
    ).start()
    events = hub.admit("a").stream(
        "a", message=message(**steps({"state": "AUTH_REQUIRED"}, {"fetch": f"{api.url}/gate"}, DONE))
    )
    next(event for event in events if "AUTH_REQUIRED" in json.dumps(event.get("statusUpdate")))
    api.open.set()
    assert state(list(events)[-1]["statusUpdate"]) == "COMPLETED"


@pytest.mark.parametrize("ends", ["FAILED", "REJECTED", "CANCELED"])
def test_the_agents_own_ending_passes_and_cannot_pose_as_the_hubs(alice, ends):
    forged = {"urn:lazaret:provenance:v1": {"code": "memory_limit"}, "theirs": 1}
    task = alice.send("context", **steps({"state": ends, "text": "No.", "metadata": forged}))
    assert (state(task), task["status"]["message"]["metadata"]) == (ends, {"theirs": 1})


def test_a_direct_reply_stays_a_message(alice):
    sent = message(**steps({"reply": "Hello."}))
    reply = alice.result("context", "SendMessage", message=sent)
    assert reply["message"]["parts"] == [{"text": "Hello."}] and "taskId" not in reply["message"]
    assert alice.result("context", "SendMessage", message=sent) == reply
    assert list(alice.stream("context", message=sent)) == [reply]
    assert list(next(alice.stream("context", message=message(**steps({"reply": "Again."}))))) == ["message"]


def test_a_refused_message_leaves_nothing(alice):
    refused = message(**steps({"error": -32005}))
    assert [
        alice.error("context", method, message=refused) for method in ("SendMessage", "SendStreamingMessage")
    ] == [-32005] * 2
    assert alice.result("context", "ListTasks")["totalSize"] == 0

    task = alice.send("context", "one", messageId=refused["messageId"], **steps(ASK))
    wrong = message("two", taskId=task["id"], **steps({"error": -32602}))
    assert alice.error("context", "SendMessage", message=wrong) == -32602
    waiting = alice.result("context", "GetTask", id=task["id"])
    assert (state(waiting), texts(waiting)) == ("INPUT_REQUIRED", ["one"])
    alice.send("context", "three", taskId=task["id"], messageId=wrong["messageId"])
    assert texts(alice.result("context", "GetTask", id=task["id"])) == ["one", "Which one?", "three"]


def test_a_retried_turn_runs_once(alice):
    task = alice.send("context", **steps(ASK))
    turn = message(taskId=task["id"], **steps(ECHO, ASK))
    once, twice = (alice.result("context", "SendMessage", message=turn)["task"] for _ in range(2))
    assert once == twice and len(once["artifacts"]) == 1
    assert len({alice.send("repeating", messageId="same")["id"] for _ in range(2)}) == 2


def test_a_sandbox_is_shared_as_configured_and_never_between_callers(hub, alice, bob):
    def instances(agent, *calls):
        return len({echoed(caller.send(agent, contextId=context))["instance"] for caller, context in calls})

    nobody = Caller(hub.url)
    assert [instances(agent, (alice, "a"), (alice, "a")) for agent in ("task", "context", "caller")] == [
        2,
        1,
        1,
    ]
    assert [instances(agent, (alice, "a"), (alice, "b")) for agent in ("context", "caller")] == [2, 1]
    assert [instances(agent, (alice, "a"), (bob, "a")) for agent in ("context", "caller")] == [2, 2]
    assert instances("caller", (nobody, "a"), (nobody, "a")) == 2


@pytest.mark.parametrize("limit", ['idle = "300ms"', 'age = "1s"'])
def test_a_sandbox_is_reclaimed(new_hub, limit):
    hub = new_hub(sandboxed("a", f'pool = 0\nsandbox_per = "caller"\nlimits.{limit}')).start()
    alice = hub.admit("a")
    first = echoed(alice.send("a"))["instance"]
    eventually(hub.runs_no_sandbox)
    assert echoed(alice.send("a"))["instance"] != first


@pytest.mark.parametrize(
    ("limit", "code"), [('input = "200ms"', "input_timeout"), ('age = "2s"', "sandbox_expired")]
)
def test_a_task_does_not_wait_for_ever(new_hub, limit, code):
    alice = new_hub(sandboxed("a", f"limits.{limit}")).start().admit("a")
    id = alice.send("a", **steps(ASK))["id"]
    eventually(lambda: state(alice.result("a", "GetTask", id=id)) == "FAILED")
    assert cause(alice.result("a", "GetTask", id=id))[0] == code


def test_the_idlest_sandbox_makes_room_and_a_busy_one_does_not(new_hub):
    alice = new_hub(sandboxed("a", 'limits = { sandboxes = 2, timeout = "5s" }')).start().admit("a")
    a, b, _, b_again, a_again = (
        echoed(alice.send("a", contextId=context))["instance"] for context in "abcba"
    )
    assert b == b_again and a != a_again
    waiting = [alice.send("a", contextId=context, **steps(ASK)) for context in "ab"]
    assert cause(alice.send("a", contextId="c"))[0] == "no_sandbox"
    assert [state(alice.send("a", taskId=task["id"])) for task in waiting] == ["COMPLETED"] * 2


CHUNK = '{"artifactUpdate": {IDS, "append": true, "artifact": {"artifactId": "a", "parts": [{"text": "x"}]}}}'
MISDEEDS = {
    "crashes": ({"exit": 9}, "agent_failed"),
    "hangs": ({"sleep": 600}, "time_limit"),
    "is not JSON": ({"raw": "{{{"}, "invalid_agent_response"),
    "is not A2A": ({"raw": '{"hello": 1}'}, "invalid_agent_response"),
    "invents a state": ({"state": "DREAMING"}, "invalid_agent_response"),
    "speaks for another task": (
        {"raw": CHUNK.replace("IDS", '"taskId": "x", "contextId": "y"')},
        "invalid_agent_response",
    ),
    "floods": ({"raw": CHUNK, "times": 2000}, "output_limit"),
    "fails": ({"error": -32603}, "agent_failed"),
}


@pytest.mark.parametrize("misdeed", MISDEEDS)
def test_a_misbehaving_agent_fails_its_own_task_only(alice, bob, misdeed):
    (step, code), agent = MISDEEDS[misdeed], "brief" if misdeed == "hangs" else "tight"
    others = [
        (caller, caller.send(agent, contextId=context, **steps(ASK)))
        for caller, context in ((alice, "b"), (bob, "a"))
    ]
    failed = alice.send(agent, contextId="a", **steps(step))
    assert (state(failed), cause(failed)[0]) == ("FAILED", code)
    assert state(alice.send(agent, contextId="a")) == "COMPLETED"
    assert [state(caller.send(agent, taskId=task["id"])) for caller, task in others] == ["COMPLETED"] * 2


def test_a_server_that_does_not_start_is_named_with_its_last_words(new_hub):
    hub = new_hub(
        '[agents.a]\ndescription = "A."\nprotocol = "a2a"\ncommand = ["python3", "-c", "import nothing"]'
    )
    stderr = hub.cli("serve", status=2).stderr
    assert "exited with code 1" in stderr and "No module named 'nothing'" in stderr


def test_egress_names_every_live_task_and_closes_with_the_last(new_hub, api):
    agent = sandboxed("a", f'sandbox_per = "caller"\negress = ["GET {api.url}/*"]')
    hub = new_hub(f'allow_private = ["{api.address}"]{agent}').start()
    alice = hub.admit("a")
    waiting = alice.send("a", **steps(ASK))
    fetching = alice.send("a", **steps({"fetch": f"{api.url}/shared"}, DONE))
    assert hub.log(kind="egress")[0]["tasks"] == [waiting["id"], fetching["id"]]
    name = Sandboxes(hub).of(waiting)
    alice.send("a", taskId=waiting["id"], **steps(DONE, {"until": "/tmp/go"}, {"fetch": f"{api.url}/late"}))
    Sandboxes(hub).sh(name, "touch /tmp/go")
    eventually(lambda: "Traceback" in hub.stderr() or len(api.seen) > 1)
    assert [request.path for request in api.seen] == ["/shared"]


def test_extensions_are_required_passed_on_and_echoed(hub, alice):
    assert alice.error("extended", "SendMessage", message=message()) == -32008
    asking = alice.changed({"a2a-extensions": "urn:x:unknown, urn:x:needed"})
    response = asking.rpc("extended", "SendMessage", message=message())
    assert (
        response.headers["a2a-extensions"]
        == echoed(response.json()["result"]["task"])["extensions"]
        == "urn:x:needed"
    )
    card = HTTP.get(f"{hub.url}/agents/extended/.well-known/agent-card.json").json()
    assert [extension["uri"] for extension in card["capabilities"]["extensions"]] == [
        "urn:lazaret:admission:v1",
        "urn:lazaret:attestation:v1",
        "urn:lazaret:receipt:v1",
        "urn:x:needed",
        "urn:x:optional",
    ]


NUMBERS = "[3,1.50,1e-07,9007199254740993]"


@pytest.mark.parametrize("binding", ["jsonrpc", "legacy", "rest"])
def test_numbers_stay_exact_both_ways(alice, binding):
    artifact = f'{{"artifactId": "n", "parts": [{{"data": {NUMBERS}}}]}}'
    answer = {"raw": f'{{"artifactUpdate": {{IDS, "artifact": {artifact}}}}}'}
    sent = message(parts=[{"data": {"n": "NUMBERS"}}], **steps(answer, ECHO, DONE))
    path, body, caller = "/agents/context/", envelope("SendMessage", {"message": sent}), alice
    if binding == "rest":
        path, body = path + "message:send", json.dumps({"message": sent}).encode()
    if binding == "legacy":
        body, caller = (
            envelope("message/send", {"message": sent | {"role": "user"}}),
            alice.changed({"a2a-version": ""}),
        )
    reply = caller.post(path, body.replace(b'"NUMBERS"', NUMBERS.encode())).text
    [stored] = alice.result("context", "ListTasks", includeArtifacts=True)["tasks"]
    assert f'{{"n":{NUMBERS}}}' in echoed(stored)["body"]
    for text in reply, alice.rpc("context", "GetTask", id=stored["id"]).text:
        assert f'"n":{NUMBERS}' in text and (f'"data":{NUMBERS}' in text or f'"value":{NUMBERS}' in text)


def test_grpc_carries_doubles_and_no_key_that_json_would_misread(alice):
    def send(data):
        return bindings.over_grpc(
            alice, "", "SendMessage", {"tenant": "context", "message": message(parts=[{"data": data}])}
        )

    assert '"data":[3,1.5,1e-7]' in echoed(send([3, 1.5, 1e-07])["task"])["body"]
    assert send({"$serde_json::private::Number": "1"}) == "invalid_params"


def test_every_kind_of_part_and_an_8_mb_file_arrive_unchanged(alice):
    raw = base64.b64encode(random.Random(8).randbytes(8_000_000)).decode()
    parts = [
        {"text": "é😀", "mediaType": "text/markdown", "metadata": {"k": None}},
        {"raw": raw, "filename": "big.bin"},
        {"url": "https://example.invalid/f?x=1"},
        {"data": None},
    ]
    *_, artifact, _ = alice.stream("context", message=message(parts=parts), metadata={"m": 1})
    seen = echoed({"artifacts": [artifact["artifactUpdate"]["artifact"]]})["params"]
    assert seen["message"]["parts"] == parts and seen["metadata"] == {"m": 1}


def test_the_cli_answers_a_waiting_task(hub, alice):
    id = alice.send("context", **steps(ASK))["id"]
    assert (
        '"instance"'
        in hub.cli("call", f"{hub.url}/agents/context/", "this", "--task", id, *alice.flags).stdout
    )
    assert '"instance"' in hub.cli("run", "task", "hello").stdout


def test_a_task_that_waits_for_input_has_no_egress(new_hub, api):
    agent = sandboxed("a", f'egress = ["GET {api.url}/*"]')
    hub = new_hub(f'allow_private = ["{api.address}"]{agent}').start()
    task = hub.admit("a").send("a", **steps(ASK, {"until": "/tmp/go"}, {"fetch": f"{api.url}/meanwhile"}))
    Sandboxes(hub).sh(Sandboxes(hub).of(task), "touch /tmp/go")
    assert eventually(lambda: hub.log(kind="egress"))[0]["code"] == "task_waiting" and api.seen == []


def test_strangers_cannot_take_every_sandbox_nor_newcomers_every_turn(new_hub):
    hub = new_hub(sandboxed("a", "public = true\nconcurrency = 1\nlimits.sandboxes = 2")).start()
    nobody, alice = Caller(hub.url), hub.admit("a")
    waiting = nobody.send("a", **steps(ASK))
    queued = nobody.send("a", wait=False, **steps(ASK))
    assert (state(queued), state(alice.send("a"))) == ("SUBMITTED", "COMPLETED")
    assert state(nobody.send("a", taskId=waiting["id"])) == "COMPLETED"
    eventually(lambda: state(nobody.result("a", "GetTask", id=queued["id"])) == "INPUT_REQUIRED")


def test_messages_that_are_large_once_parsed_share_a_budget(new_hub):
    alice = new_hub().start().admit("shell").bearer()
    heavy = [{"text": "sleep 600"}, {"data": [{"": 0}] * 140_000}]
    first, _ = (alice.send("shell", parts=heavy, wait=False) for _ in range(2))
    assert refusal(alice.rpc("shell", "SendMessage", message=message(parts=heavy))) == (
        503,
        "too_much_in_memory",
    )
    assert state(alice.send("shell", "true")) == "COMPLETED"
    alice.result("shell", "CancelTask", id=first["id"])
    eventually(
        lambda: alice.rpc("shell", "SendMessage", message=message(parts=[{"text": ""}, heavy[1]])).is_success
    )


def test_the_last_status_keeps_its_metadata_after_megabytes_of_comments(alice):
    last = '{"statusUpdate": {IDS, "status": {"state": "TASK_STATE_COMPLETED"}, "metadata": {"usage": 7}}}'
    *_, event = alice.stream(
        "context", message=message(**steps({"bytes": ":\r", "times": 1_500_000}, {"raw": last}))
    )
    assert event["statusUpdate"]["metadata"] == {"usage": 7}


def test_a_message_that_starts_no_task_never_enters_the_sandbox(new_hub):
    hub = new_hub(sandboxed("a", 'sandbox_per = "caller"\nlimits.idle = "1s"')).start()
    alice = hub.admit("a")
    first = alice.send("a", messageId="once")
    # If each retry came in, the sandbox would never be idle.
    eventually(
        lambda: alice.send("a", messageId="once")["id"] == first["id"] and Sandboxes(hub)("list") == []
    )
