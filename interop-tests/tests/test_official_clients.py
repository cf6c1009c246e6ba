"""Every method of A2A 1.0 through the official clients, unmodified, on each binding that they have."""

import base64
import json
import uuid

import pytest
import stock
from stock import text

from harness.hub import TRIAL, eventually
from harness.partner import HTTP, message, output, state

CLIENTS = [
    ("python", "JSONRPC"),
    ("python", "HTTP+JSON"),
    ("python", "GRPC"),
    ("js", "JSONRPC"),
    ("js", "HTTP+JSON"),
    ("rust", "JSONRPC"),
    ("rust", "HTTP+JSON"),
]
NOT_FOUND, NOT_CANCELABLE, UNSUPPORTED, INVALID = -32001, -32002, -32004, -32602


@pytest.fixture(scope="module")
def hub(module_hub, needs):
    return module_hub(f"""
allow_private_untrusted = ["127.0.0.1"]

[agents.actor]
{stock.sandboxed(needs, "1.x")}

[agents.echo]
description = "Répète le message."
command = ["cat"]

[agents.open]
description = "Repeats the message, for anyone."
command = ["cat"]
public = true

[agents.attested]
description = "Repeats the message, for callers in a TEE."
command = ["cat"]
attestation = "trial"

{TRIAL}
""").start()


@pytest.fixture(scope="module")
def partner(hub):
    return hub.admit("actor", "echo", "attested")


@pytest.fixture(scope="module")
def proxy(hub, partner):
    with stock.connected(hub.url, partner) as url:
        yield url


@pytest.fixture(
    scope="module", params=[(*c, way) for way in ("token", "connect") for c in CLIENTS], ids="-".join
)
def client(request, needs, hub, partner):
    """With a token from `lazaret token`, or with no credential at all through `lazaret connect`."""
    sdk, binding, way = request.param
    if way == "token":
        url, variables = hub.url, stock.credentials(hub, partner)
    else:
        url, variables = request.getfixturevalue("proxy"), {}
    with stock.client(needs, sdk, f"{url}/agents/actor/", binding, **variables) as client:
        yield client


def send(client, words, configuration=None, **members):
    configuration = configuration or {}
    return client.one("SendMessage", message=message(words, **members), configuration=configuration)["task"]


def streamed(events):
    return "".join(text(e["artifactUpdate"]["artifact"]["parts"]) for e in events if "artifactUpdate" in e)


def test_each_kind_of_part_comes_back(client):
    parts = [
        {"text": "é😀"},
        {"raw": base64.b64encode(bytes(range(256))).decode(), "filename": "a.bin", "mediaType": "image/png"},
        {"url": "https://files.invalid/a.txt", "mediaType": "text/plain"},
        {"data": {"count": 3, "ratio": 0.25, "items": [True, None, "x"]}, "metadata": {"weight": 1.5}},
    ]
    task = send(client, "", parts=parts)
    assert (state(task), task["artifacts"][0]["parts"]) == ("COMPLETED", parts)
    assert client.one("GetTask", id=task["id"]) == task
    assert task["history"][0]["parts"] == parts


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
def test_an_agent_can_answer_with_a_message(client, method):
    answer = client.one(method, message=message("say bonjour"))["message"]
    assert (answer["role"], answer["parts"]) == ("ROLE_AGENT", [{"text": "bonjour"}])


def test_a_stream_is_the_task_and_then_its_updates(client):
    first, *rest = client.all("SendStreamingMessage", message=message("spell héllo"))
    assert streamed(rest) == "héllo"
    assert state(rest[-1]["statusUpdate"]) == "COMPLETED"
    assert {update["taskId"] for event in rest for update in event.values()} == {first["task"]["id"]}
    task = client.one("GetTask", id=first["task"]["id"])
    assert (output(task), len(task["artifacts"])) == ("héllo", 1)


@pytest.mark.parametrize(("verb", "waiting"), [("ask", "INPUT_REQUIRED"), ("login", "AUTH_REQUIRED")])
def test_a_task_takes_several_turns(client, verb, waiting):
    asked = send(client, f"{verb} who?")
    assert (state(asked), text(asked["status"]["message"]["parts"])) == (waiting, "who?")
    done = send(client, "Ada", taskId=asked["id"])
    assert (done["id"], done["contextId"]) == (asked["id"], asked["contextId"])
    assert (state(done), output(done)) == ("COMPLETED", "Ada")

    def history(**length):
        return [text(m["parts"]) for m in client.one("GetTask", id=done["id"], **length).get("history", [])]

    assert history() == [f"{verb} who?", "who?", "Ada"]
    assert history(historyLength=1) == ["Ada"]
    assert history(historyLength=0) == []


def test_a_stream_ends_at_a_question_and_another_takes_the_answer(client):
    first, *_, last = client.all("SendStreamingMessage", message=message("ask which?"))
    assert state(last["statusUpdate"]) == "INPUT_REQUIRED"
    again, *rest = client.all("SendStreamingMessage", message=message("that", taskId=first["task"]["id"]))
    assert again["task"]["id"] == first["task"]["id"]
    assert (streamed(rest), state(rest[-1]["statusUpdate"])) == ("that", "COMPLETED")


@pytest.mark.parametrize(("verb", "end"), [("reject", "REJECTED"), ("fail", "FAILED")])
def test_an_agent_says_why_it_stopped(client, verb, end):
    task = send(client, f"{verb} not today")
    assert (state(task), text(task["status"]["message"]["parts"])) == (end, "not today")


def test_a_running_task_is_canceled(client):
    id = send(client, "hold on", {"returnImmediately": True})["id"]
    assert state(client.one("CancelTask", id=id)) == "CANCELED"
    assert state(client.one("GetTask", id=id)) == "CANCELED"


def test_a_subscriber_gets_the_task_so_far_and_its_end(client, partner):
    id = send(client, "hold on", {"returnImmediately": True})["id"]
    eventually(lambda: output(client.one("GetTask", id=id)))
    events = client.events("SubscribeToTask", id=id)
    snapshot = next(events)["task"]
    partner.result("actor", "CancelTask", id=id)
    *_, last = events
    assert (snapshot["id"], state(snapshot), output(snapshot)) == (id, "WORKING", "on")
    assert state(last["statusUpdate"]) == "CANCELED"


def test_tasks_are_listed_filtered_and_paged(client):
    context = str(uuid.uuid4())
    one, two, three = (send(client, words, contextId=context)["id"] for words in ("1", "2", "ask 3"))

    def listed(**params):
        page = client.one("ListTasks", contextId=context, **params)
        return [task["id"] for task in page.get("tasks", [])], page

    ids, page = listed(pageSize=2)
    assert (ids, page["totalSize"]) == ([three, two], 3)
    assert not output(page["tasks"][1])
    ids, page = listed(pageSize=2, pageToken=page["nextPageToken"], includeArtifacts=True)
    assert (ids, output(page["tasks"][0]), page.get("nextPageToken", "")) == ([one], "1", "")
    assert listed(status="TASK_STATE_INPUT_REQUIRED")[0] == [three]
    assert listed(statusTimestampAfter="2999-01-01T00:00:00Z")[0] == []


def notified(api, wanted):
    """The request that brought a webhook this state."""

    def reached(request):
        [event] = json.loads(request.body).values()
        return "status" in event and state(event) == wanted

    return eventually(lambda: next(filter(reached, api.seen), None))


def test_push_configurations_are_kept_used_and_deleted(client, api):
    task = send(client, "ask when?")["id"]
    authentication = {"scheme": "Bearer", "credentials": "for-the-webhook"}
    kept = client.one(
        "CreateTaskPushNotificationConfig",
        taskId=task,
        url=f"{api.url}/kept",
        token="mine",
        authentication=authentication,
    )
    dropped = client.one("CreateTaskPushNotificationConfig", taskId=task, id="old", url=f"{api.url}/dropped")
    assert (kept["url"], dropped["id"]) == (f"{api.url}/kept", "old")
    assert client.one("GetTaskPushNotificationConfig", taskId=task, id=kept["id"]) == kept
    listed = client.one("ListTaskPushNotificationConfigs", taskId=task)["configs"]
    assert sorted(config["id"] for config in listed) == sorted([kept["id"], "old"])
    for _ in range(2):
        client.all("DeleteTaskPushNotificationConfig", taskId=task, id="old")
    assert client.one("ListTaskPushNotificationConfigs", taskId=task)["configs"] == [kept]
    assert client.error("GetTaskPushNotificationConfig", taskId=task, id="old") == NOT_FOUND

    send(client, "now", taskId=task)
    headers = notified(api, "COMPLETED").headers
    assert (headers["authorization"], headers["x-a2a-notification-token"]) == (
        "Bearer for-the-webhook",
        "mine",
    )
    assert {request.path for request in api.seen} == {"/kept"}


def test_a_message_can_bring_its_webhook(client, api):
    task = send(client, "hello", {"taskPushNotificationConfig": {"url": f"{api.url}/hook"}})
    assert task["id"].encode() in notified(api, "COMPLETED").body


def test_the_extended_card_names_the_caller(client, partner):
    card = client.one("GetExtendedAgentCard")
    assert [skill["id"] for skill in card["skills"]] == ["act"]
    assert partner.did in json.dumps(card)


def test_errors_arrive_as_the_sdks_own(client):
    ended = send(client, "hello")["id"]
    for method in "GetTask", "CancelTask", "SubscribeToTask":
        assert client.error(method, id="unknown") == NOT_FOUND
    for method in "SendMessage", "SendStreamingMessage":
        assert client.error(method, message=message(taskId="unknown")) == NOT_FOUND
        assert client.error(method, message=message(taskId=ended)) == UNSUPPORTED
    assert client.error("ListTaskPushNotificationConfigs", taskId="unknown") == NOT_FOUND
    assert client.error("CancelTask", id=ended) == NOT_CANCELABLE
    assert client.error("SubscribeToTask", id=ended) == UNSUPPORTED
    assert client.error("SendMessage", message=message(parts=[])) == INVALID
    assert client.error("ListTasks", pageSize=101) == INVALID


@pytest.mark.parametrize(("sdk", "binding"), CLIENTS)
def test_without_a_token_only_a_public_agent_answers(needs, hub, sdk, binding):
    with stock.client(needs, sdk, f"{hub.url}/agents/open/", binding) as client:
        events = client.all("SendStreamingMessage", message=message("é\n"))
        assert (streamed(events), state(events[-1]["statusUpdate"])) == ("é\n", "COMPLETED")
    with stock.client(needs, sdk, f"{hub.url}/agents/echo/", binding) as client:
        for method in "SendMessage", "SendStreamingMessage":
            with pytest.raises(stock.Raised, match=r"(?i)401|credential"):
                client.all(method, message=message())


@pytest.mark.parametrize(("sdk", "binding"), CLIENTS)
def test_connect_attests_for_a_client_and_serves_one_agent_at_its_root(needs, hub, partner, sdk, binding):
    assert partner.rpc("attested", "SendMessage", message=message()).is_client_error
    with (
        stock.connected(f"{hub.url}/agents/attested/", partner, "--attest", "simulated") as url,
        stock.client(needs, sdk, f"{url}/", binding) as client,
    ):
        first, *rest = client.all("SendStreamingMessage", message=message("inside"))
        assert streamed(rest) == output(client.one("GetTask", id=first["task"]["id"])) == "inside"


@pytest.mark.parametrize("sdk", ["python", "js"])
def test_every_card_verifies_and_a_changed_one_does_not(needs, hub, partner, sdk):
    cards = [partner.result("actor", "GetExtendedAgentCard")] + [
        HTTP.get(f"{hub.url}{path}/.well-known/agent-card.json", headers=headers).json()
        for path in ("", "/agents/actor", "/agents/echo", "/agents/open", "/agents/attested")
        for headers in ({"a2a-version": "1.0"}, {})
    ]
    with stock.client(needs, sdk, f"{hub.url}/agents/echo/", **stock.credentials(hub, partner)) as client:
        for card in cards:
            client.all("VerifyCard", **card)
            with pytest.raises(stock.Raised, match="No valid signature"):
                client.all("VerifyCard", **card | {"description": "changed"})


def test_a_card_says_where_its_key_is_and_can_be_cached(hub):
    url = f"{hub.url}/agents/echo/.well-known/agent-card.json"
    first = HTTP.get(url)
    for signature in first.json()["signatures"]:
        header = json.loads(base64.urlsafe_b64decode(signature["protected"] + "=="))
        assert header["jku"] == f"{hub.url}/.well-known/jwks.json"
    assert "max-age" in first.headers["cache-control"]
    assert HTTP.get(url, headers={"if-none-match": first.headers["etag"]}).status_code == 304
