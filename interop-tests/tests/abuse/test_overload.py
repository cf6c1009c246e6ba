"""A partner that asks for more than there is: how each binding tells it, and who else is served."""

import json

import pytest
from a2a.types import a2a_pb2
from bare_http import head
from google.protobuf import json_format

from harness.bindings import SERVICE
from harness.faults.record import within
from harness.hub import eventually
from harness.partner import envelope, message, output, refusal, state


def over_each_binding(caller):
    """Sends a message in each, and gives its status, `Retry-After` and all that it says."""
    sent = {"message": message()}
    proto = json_format.ParseDict(sent, a2a_pb2.SendMessageRequest()).SerializeToString()
    legacy = {"messageId": "m", "kind": "message", "role": "user", "parts": [{"kind": "text", "text": ""}]}
    run = {"agent_name": "echo", "input": [{"role": "user", "parts": [{"content": "hello"}]}]}
    requests = {
        "jsonrpc": ({}, "/agents/echo/", envelope("SendMessage", sent)),
        "stream": ({}, "/agents/echo/", envelope("SendStreamingMessage", sent)),
        "0.3": ({"a2a-version": "0.3"}, "/agents/echo/", envelope("message/stream", {"message": legacy})),
        "rest": ({}, "/agents/echo/message:send", json.dumps(sent).encode()),
        "anp": ({}, "/agents/echo/anp", envelope("send", {"text": "hello"})),
        "acp": ({}, "/acp/runs", json.dumps(run).encode()),
        "mcp": ({}, "/mcp", envelope("tools/call", {"name": "echo", "arguments": {"text": "hello"}})),
        "grpc": (
            {"content-type": "application/grpc"},
            f"/agents/echo/{SERVICE}/SendMessage",
            b"\0" + len(proto).to_bytes(4) + proto,
        ),
    }
    return {name: caller.changed(more).post(path, body) for name, (more, path, body) in requests.items()}


def told_to_wait(replies, status, code):
    """The seconds that each names, once it is known to be this refusal."""
    grpc = replies.pop("grpc").headers
    assert grpc["grpc-status"] == {429: "8", 503: "14"}[status]
    assert int(grpc["grpc-retry-pushback-ms"]) == 1000 * int(grpc["retry-after"])
    for name, reply in replies.items():
        assert reply.status_code == status and f'"code":"{code}"' in reply.text, (name, reply.text)
    return {int(headers["retry-after"]) for headers in [grpc, *(it.headers for it in replies.values())]}


def test_open_streams_are_shared_among_partners_and_come_free_again(hub, connect):
    def follow_until_refused(caller):
        task = caller.send("shell", "sleep 60", wait=False)
        asking = caller.request("/agents/shell/", envelope("SubscribeToTask", {"id": task["id"]}))
        wires = []
        while (reply := (wire := connect(hub, head(asking) + asking.content)).reply()).status_code == 200:
            wires.append(wire)
            assert len(wires) <= 32
        assert refusal(reply) == (429, "too_many_requests")
        return wires

    first, second = (hub.admit("echo", "shell").bearer() for _ in range(2))
    wires = follow_until_refused(first)
    assert len(wires) == 24 and told_to_wait(over_each_binding(first), 429, "too_many_requests") == {1}
    assert len(follow_until_refused(second)) == 6 and hub.serves()
    for wire in wires:
        wire.close()
    eventually(lambda: first.rpc("echo", "ListTasks").status_code == 200)


def test_floods_of_tasks_leave_room_until_the_hub_is_full_and_then_it_recovers(capped):
    hub, held = capped("limits.tasks = 16"), []

    def flood():
        caller, count = hub.admit("echo", "shell").bearer(), len(held)
        asking = {"configuration": {"returnImmediately": True}}
        while (reply := caller.rpc("shell", "SendMessage", message=message("sleep 60"), **asking)).is_success:
            held.append((caller, reply.json()["result"]["task"]["id"]))
        replies = over_each_binding(caller)
        # MCP tells the model that called, in the tool's result.
        del replies["mcp"]
        assert told_to_wait(replies, reply.status_code, "too_many_tasks") == {1}
        return len(held) - count, reply.status_code

    assert [flood(), flood(), flood()] == [(12, 429), (3, 429), (1, 503)]
    for caller, task in held:
        assert state(caller.result("shell", "CancelTask", id=task)) == "CANCELED"
    assert hub.serves() and output(held[0][0].send("echo", "again")) == "again"


def test_a_flood_leaves_one_of_an_agents_places_to_others(capped):
    few = '{ description = "Few.", command = ["sh"], concurrency = 4, limits.timeout = "10m" }'
    hub, held = capped(f"limits.tasks = 16\nagents.few = {few}"), []
    flooder, quiet = (hub.admit("few").bearer() for _ in range(2))

    def flood():
        asking = {"configuration": {"returnImmediately": True}}
        while (reply := flooder.rpc("few", "SendMessage", message=message("sleep 600"), **asking)).is_success:
            held.append(reply.json()["result"]["task"]["id"])
        assert refusal(reply) == (429, "too_many_tasks")

    def working():
        listed = flooder.result("few", "ListTasks", status="TASK_STATE_WORKING")
        return [task["id"] for task in listed.get("tasks", [])]

    def leaves_one():
        """One that waits is replaced just after a refusal. The place of one that works then stays free."""
        flood()
        flooder.result("few", "CancelTask", id=held.pop())
        flood()
        flooder.result("few", "CancelTask", id=eventually(working)[0])
        # It would be next in any case, so it must come after the flood has had its chance.
        flood()
        task = quiet.send("few", "echo served", wait=False)
        ended = within(5, lambda: state(quiet.result("few", "GetTask", id=task["id"])) == "COMPLETED")
        quiet.rpc("few", "CancelTask", id=task["id"])
        return ended

    flood()
    eventually(lambda: len(working()) >= 3)
    eventually(leaves_one)
    hub.stop()


@pytest.mark.parametrize("code", ["rate_limited", "quota_exceeded"])
def test_a_rate_or_a_quota_says_when_it_starts_again(capped, code):
    by_rate = code == "rate_limited"
    hub = capped('budgets.partner.requests = "1/h"' if by_rate else "")
    flooder = hub.admit("echo", options=() if by_rate else ("--quota", "1/1h")).bearer()
    flooder.send("echo")
    replies = over_each_binding(flooder)
    if not by_rate:
        del replies["mcp"]
    assert all(3400 < seconds <= 3601 for seconds in told_to_wait(replies, 429, code))
    assert hub.serves()
