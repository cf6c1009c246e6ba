"""Push notifications: delivery, signatures, retries and the address guard."""

import json

import base58
import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from http_message_signatures import HTTPMessageVerifier, HTTPSignatureKeyResolver, algorithms

from harness.hub import TRIAL, eventually, files_in
from harness.partner import HTTP, Caller, message, refusal, state
from harness.stored import sql
from harness.upstream import Upstream

SHELL = '[agents.shell]\ndescription = "Shell."\ncommand = ["sh"]\npublic = true\n'


class Receiver(Upstream):
    status = 200

    def answer(self, request):
        request.status = self.status
        return request.status, {}

    def delivered(self):
        return [json.loads(request.body) for request in self.seen if getattr(request, "status", 0) == 200]

    def until_completed(self):
        eventually(lambda: "COMPLETED" in json.dumps(self.delivered()))
        return self.delivered()


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture
def hub(new_hub, receiver):
    return new_hub(f'allow_private_untrusted = ["{receiver.address}"]\n{SHELL}').start()


@pytest.fixture
def alice(hub):
    return hub.admit("shell")


def send(caller, script="echo hi", **webhook):
    return caller.rpc(
        "shell", "SendMessage", message=message(script), configuration={"taskPushNotificationConfig": webhook}
    )


def test_a_unary_send_is_notified_in_order_and_signed(hub, alice, receiver):
    secrets = {"token": "tok-93b1", "authentication": {"scheme": "Bearer", "credentials": "cred-5e7a"}}
    task = send(alice, url=f"{receiver.url}/hooks/path-77c2", **secrets).json()["result"]["task"]
    working, artifact, done = receiver.until_completed()
    assert (state(working["statusUpdate"]), done["statusUpdate"]["taskId"]) == ("WORKING", task["id"])
    assert artifact["artifactUpdate"]["artifact"] == task["artifacts"][0]

    statement = HTTP.get(f"{hub.url}/.well-known/lazaret.json").json()["keys"]
    [did] = jwt.decode(statement, public_key(hub.did), ["EdDSA"])["keys"]["requests"]

    class Vouched(HTTPSignatureKeyResolver):
        def resolve_public_key(self, key_id):
            assert key_id.startswith(did)
            return public_key(did)

    last = receiver.seen[-1]
    assert (last.headers["authorization"], last.headers["x-a2a-notification-token"]) == (
        "Bearer cred-5e7a",
        "tok-93b1",
    )
    request = httpx.Request("POST", receiver.url + last.path, headers=dict(last.headers), content=last.body)
    verifier = HTTPMessageVerifier(signature_algorithm=algorithms.ED25519, key_resolver=Vouched())
    assert '"content-digest"' in verifier.verify(request, body=last.body)[0].covered_components

    assert [entry["origin"] for entry in hub.log(kind="push")] == [receiver.url] * 3
    stored = b"".join(files_in(hub.folder))
    assert not any(secret in stored for secret in (b"tok-93b1", b"cred-5e7a", b"path-77c2"))
    [config] = alice.result("shell", "ListTaskPushNotificationConfigs", taskId=task["id"])["configs"]
    assert secrets.items() <= config.items() and config["taskId"] == task["id"]


def public_key(did):
    return Ed25519PublicKey.from_public_bytes(base58.b58decode(did.removeprefix("did:key:z"))[2:])


def test_a_notification_is_retried_even_across_a_crash(hub, alice, receiver):
    receiver.status = 503
    send(alice, url=receiver.url)
    eventually(lambda: sum(hasattr(request, "status") for request in receiver.seen) >= 2)
    hub.kill()
    receiver.status = 200
    hub.start()
    assert [next(iter(event)) for event in receiver.until_completed()] == [
        "statusUpdate",
        "artifactUpdate",
        "statusUpdate",
    ]


def test_a_task_that_a_crash_ended_is_notified(hub, alice, receiver):
    task = alice.send("shell", "sleep 600", wait=False)
    alice.result("shell", "CreateTaskPushNotificationConfig", taskId=task["id"], url=receiver.url)
    hub.kill()
    hub.start()
    eventually(lambda: "interrupted" in json.dumps(receiver.delivered()))


def test_a_webhook_set_after_the_end_hears_of_it_and_can_be_deleted_twice(alice, receiver):
    ids = {"taskId": alice.send("shell", "true")["id"], "id": "late"}
    config = alice.result("shell", "CreateTaskPushNotificationConfig", url=receiver.url, **ids)
    assert receiver.until_completed()[0]["task"]["id"] == ids["taskId"]
    assert alice.result("shell", "GetTaskPushNotificationConfig", **ids) == config
    assert [alice.result("shell", "DeleteTaskPushNotificationConfig", **ids) for _ in range(2)] == [{}, {}]
    assert alice.error("shell", "GetTaskPushNotificationConfig", **ids) == -32001


def test_a_revoked_partner_is_told_nothing_more(hub, alice, receiver):
    receiver.status = 503
    send(alice, url=receiver.url)
    eventually(lambda: receiver.seen)
    hub.cli("partner", "revoke", alice.did)
    hub.once_said("given up")
    assert not any(b"artifactUpdate" in request.body for request in receiver.seen)


def test_only_the_list_for_callers_opens_a_private_address(new_hub, receiver):
    hub = new_hub(f'allow_private = ["{receiver.address}"]\n{SHELL}').start()
    alice = hub.admit("shell")
    assert refusal(send(alice, url=receiver.url))[1] == "invalid_webhook"
    assert alice.result("shell", "ListTasks")["totalSize"] == 0
    send(alice, url=f"http://localhost:{receiver.port}/")
    hub.once_said("private_address")
    assert receiver.seen == []


def test_bad_webhooks_are_refused(hub, alice, receiver):
    for webhook in (
        {"url": "nowhere"},
        {"url": "file:///etc/passwd"},
        {"url": receiver.url, "token": "a\r\nb: c"},
    ):
        assert refusal(send(alice, **webhook))[1] == "invalid_webhook"
    assert refusal(send(Caller(hub.url), url=receiver.url))[1] == "anonymous_push"
    id = alice.send("shell", "sleep 600", wait=False)["id"]
    replies = [
        alice.rpc("shell", "CreateTaskPushNotificationConfig", taskId=id, url=receiver.url) for _ in range(11)
    ]
    assert "result" in replies[9].json() and refusal(replies[10])[1] == "too_many_webhooks"
    first = alice.result("shell", "ListTaskPushNotificationConfigs", taskId=id, pageSize=6)
    rest = alice.result(
        "shell", "ListTaskPushNotificationConfigs", taskId=id, pageSize=6, pageToken=first["nextPageToken"]
    )
    assert len({config["id"] for config in first["configs"] + rest["configs"]}) == 10
    assert (len(first["configs"]), len(rest["configs"]), rest["nextPageToken"]) == (6, 4, "")


def test_a_webhook_gets_no_content_once_attestation_is_demanded(new_hub, gated, api, receiver):
    hub = new_hub(f'allow_private_untrusted = ["{receiver.address}"]\n{gated}\n{TRIAL}').start()
    alice = hub.admit("gated")
    configuration = {"taskPushNotificationConfig": {"url": receiver.url}, "returnImmediately": True}
    alice.result(
        "gated", "SendMessage", message=message("curl -s $GATE; echo private"), configuration=configuration
    )
    hub.admit("gated", again=alice, options=("--attestation", "trial"))
    api.open.set()
    assert "private" not in json.dumps(receiver.until_completed())


def test_setting_a_webhook_again_queues_nothing_more(hub, alice, receiver):
    receiver.status, id = 503, alice.send("shell", "true")["id"]
    for name in ["same"] * 5 + ["last"]:
        alice.result("shell", "CreateTaskPushNotificationConfig", taskId=id, id=name, url=receiver.url)
    assert sql(hub, "SELECT count(*) FROM outbox") == "2"
