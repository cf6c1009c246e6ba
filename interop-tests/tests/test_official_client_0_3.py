"""Every method that the client of a2a-sdk 0.3 has, against an agent that speaks only 1.0."""

import json
import uuid

import pytest
import stock
from stock import text

from harness.hub import eventually
from harness.partner import HTTP, output, state


@pytest.fixture(scope="module")
def hub(module_hub, needs):
    return module_hub(f"""
allow_private_untrusted = ["127.0.0.1"]

[agents.actor]
{stock.sandboxed(needs, "1.x")}

[agents.echo]
description = "Répète le message."
command = ["cat"]
""").start()


@pytest.fixture(scope="module")
def partner(hub):
    return hub.admit("actor", "echo")


@pytest.fixture(scope="module")
def proxy(hub, partner):
    with stock.connected(f"{hub.url}/agents/actor/", partner) as url:
        yield url


@pytest.fixture(scope="module", params=["token", "connect"])
def client(request, needs, hub, partner):
    if request.param == "token":
        url, variables = f"{hub.url}/agents/actor/", stock.credentials(hub, partner)
    else:
        url, variables = request.getfixturevalue("proxy"), {}
    with stock.client(needs, "python-0.3", url, **variables) as client:
        yield client


def message(words="hello", **members):
    parts = [{"kind": "text", "text": words}]
    return {"messageId": str(uuid.uuid4()), "role": "user", "parts": parts, **members}


def send(client, words, configuration=None, **members):
    return client.one("message/send", message=message(words, **members), configuration=configuration)


def test_each_kind_of_part_comes_back(client):
    parts = [
        {"kind": "text", "text": "é😀"},
        {"kind": "file", "file": {"bytes": "AP/+", "name": "a.bin", "mimeType": "image/png"}},
        {"kind": "file", "file": {"uri": "https://files.invalid/a.txt", "mimeType": "text/plain"}},
        {"kind": "data", "data": {"count": 3, "items": [True, "x"]}, "metadata": {"weight": 1.5}},
    ]
    task = send(client, "", parts=parts)
    assert (state(task), task["artifacts"][0]["parts"]) == ("completed", parts)
    assert client.one("tasks/get", id=task["id"]) == task


@pytest.mark.parametrize("method", ["message/send", "message/stream"])
def test_an_agent_can_answer_with_a_message(client, method):
    answer = client.one(method, message=message("say bonjour"))
    assert (answer["kind"], answer["role"], text(answer["parts"])) == ("message", "agent", "bonjour")


def test_only_the_last_event_of_a_stream_is_final(client):
    first, *rest = client.all("message/stream", message=message("spell héllo"))
    assert first["kind"] == "task"
    assert "".join(text(event["artifact"]["parts"]) for event in rest if "artifact" in event) == "héllo"
    assert [event for event in rest if event.get("final")] == rest[-1:]
    assert state(rest[-1]) == "completed"


@pytest.mark.parametrize(("verb", "waiting"), [("ask", "input-required"), ("login", "auth-required")])
def test_a_task_takes_several_turns(client, verb, waiting):
    asked = send(client, f"{verb} who?")
    assert (state(asked), text(asked["status"]["message"]["parts"])) == (waiting, "who?")
    done = send(client, "Ada", taskId=asked["id"], contextId=asked["contextId"])
    assert (done["id"], state(done), output(done)) == (asked["id"], "completed", "Ada")
    [last] = client.one("tasks/get", id=done["id"], historyLength=1)["history"]
    assert (last["role"], text(last["parts"])) == ("user", "Ada")


def test_a_question_is_the_final_event_of_its_stream(client):
    *_, last = client.all("message/stream", message=message("ask which?"))
    assert (state(last), last["final"]) == ("input-required", True)


def test_a_running_task_is_canceled(client):
    id = send(client, "hold on", {"blocking": False})["id"]
    assert state(client.one("tasks/cancel", id=id)) == "canceled"


def test_a_subscriber_gets_the_task_so_far_and_its_end(client, partner):
    id = send(client, "hold on", {"blocking": False})["id"]
    eventually(lambda: output(client.one("tasks/get", id=id)))
    events = client.events("tasks/resubscribe", id=id)
    snapshot = next(events)
    partner.result("actor", "CancelTask", id=id)
    *_, last = events
    assert (state(snapshot), output(snapshot)) == ("working", "on")
    assert (state(last), last["final"]) == ("canceled", True)


def test_a_webhook_is_kept_and_gets_the_task_in_the_old_form(client, api):
    id = send(client, "ask when?")["id"]
    authentication = {"schemes": ["Bearer"], "credentials": "for-the-webhook"}
    webhook = {"id": "hook", "url": f"{api.url}/hook", "token": "mine", "authentication": authentication}
    kept = client.one("tasks/pushNotificationConfig/set", taskId=id, pushNotificationConfig=webhook)
    assert (kept["taskId"], kept["pushNotificationConfig"]["url"]) == (id, webhook["url"])
    assert client.one("tasks/pushNotificationConfig/get", id=id, pushNotificationConfigId="hook") == kept
    assert client.one("tasks/pushNotificationConfig/get", id=id) == kept

    send(client, "now", taskId=id)
    request = eventually(lambda: next((r for r in api.seen if b"completed" in r.body.lower()), None))
    task = json.loads(request.body)
    assert (task.get("kind"), task.get("id")) == ("task", id)
    assert state(task) == "completed"
    assert request.headers["authorization"] == "Bearer for-the-webhook"
    assert request.headers["x-a2a-notification-token"] == "mine"


def test_the_extended_card_names_the_caller(client, partner):
    card = client.one("agent/getAuthenticatedExtendedCard")
    assert [skill["id"] for skill in card["skills"]] == ["act"]
    assert partner.did in json.dumps(card)


def test_errors_arrive_as_the_sdks_own(client):
    ended = send(client, "hello")["id"]
    for method in "tasks/get", "tasks/cancel", "tasks/resubscribe":
        assert client.error(method, id="unknown") == -32001
    for method in "message/send", "message/stream":
        assert client.error(method, message=message(taskId="unknown")) == -32001
    assert client.error("tasks/cancel", id=ended) == -32002
    assert client.error("message/send", message=message(taskId=ended)) == -32004
    assert client.error("message/send", message=message(parts=[])) == -32602


def test_without_a_token_the_answer_is_401(needs, hub):
    with (
        stock.client(needs, "python-0.3", f"{hub.url}/agents/echo/") as client,
        pytest.raises(stock.Raised, match="401"),
    ):
        client.all("message/send", message=message())


@pytest.mark.parametrize("agent", ["actor", "echo"])
def test_the_card_verifies_and_a_changed_one_does_not(needs, hub, partner, agent):
    url = f"{hub.url}/agents/{agent}/"
    card = HTTP.get(f"{url}.well-known/agent-card.json").json()
    with stock.client(needs, "python-0.3", url, **stock.credentials(hub, partner)) as client:
        client.all("VerifyCard", **card)
        with pytest.raises(stock.Raised, match="No valid signature"):
            client.all("VerifyCard", **card | {"url": "https://elsewhere.invalid/"})
