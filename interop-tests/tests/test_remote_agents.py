"""Agents elsewhere, which see every caller as the hub."""

import json

import jwt
import pytest
import rfc8785
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from harness import puppet
from harness.hub import eventually
from harness.partner import HTTP, Key, cause, message, output, refusal, state
from harness.puppet import DONE, ECHO, echoed, steps


@pytest.fixture
def remote():
    with puppet.remote() as agent:
        yield agent


@pytest.fixture
def front(new_hub):
    def start(url, more=""):
        hub = new_hub(
            f'allow_private = ["127.0.0.1"]\n[agents.far]\ndescription = "Far."\nurl = "{url}"\n{more}'
        )
        return hub.start(), hub.admit("far")

    return start


def sends(agent):
    return [call for call in agent.calls if call["method"].startswith("Send")]


def test_the_agent_gets_the_hubs_credential_and_never_the_callers(front, remote):
    hub, alice = front(remote.url, 'credential = { secret = "far" }')
    assert refusal(alice.rpc("far", "SendMessage", message=message())) == (503, "agent_unreachable")
    hub.once_said("lazaret secret set far")
    hub.cli("secret", "set", "far", stdin="s3cret")
    task = eventually(
        lambda: alice.bearer().rpc("far", "SendMessage", message=message()).json().get("result")
    )["task"]
    headers = sends(remote)[0]["headers"]
    assert headers["authorization"] == "Bearer s3cret" and not any(
        "lazaret" in name or "signature" in name for name in headers
    )
    [dispatch] = hub.log(task=task["id"], kind="dispatch")
    assert (dispatch["url"], dispatch["secret"], dispatch["card_verified"]) == (
        f"{remote.url}rpc",
        "far",
        False,
    )


def test_one_caller_cannot_reach_anothers_ids_at_the_agent(front, remote):
    hub, alice = front(remote.url)
    bob = hub.admit("far")
    first = alice.send("far", messageId="same", contextId="mine")
    [(their_task, their_context)] = [(task["id"], task["contextId"]) for task in remote.tasks.values()]
    assert their_task not in json.dumps(first["status"]) and first["contextId"] == "mine"

    again = echoed(alice.send("far", contextId="mine", referenceTaskIds=[first["id"]]))["params"]["message"]
    assert (again["contextId"], again["referenceTaskIds"]) == (their_context, [their_task])
    for context, id in ("mine", "same"), (their_context, "other"):
        task = bob.send("far", messageId=id, contextId=context, referenceTaskIds=[first["id"], their_task])
        seen = echoed(task)["params"]["message"]
        assert "contextId" not in seen and "referenceTaskIds" not in seen
    assert len({call["params"]["message"]["messageId"] for call in sends(remote)}) == 4


@pytest.mark.parametrize("polled", [True, False])
def test_an_agent_that_says_only_submitted_or_drops_its_stream_is_polled(front, api, polled):
    with puppet.remote(polled) as agent:
        _, alice = front(agent.url)
        events = alice.stream(
            "far", message=message(**steps({"detach": 1}, ECHO, {"fetch": f"{api.url}/gate"}, DONE))
        )
        next(event for event in events if "artifactUpdate" in event)
        api.open.set()
        assert [state(event["statusUpdate"]) for event in events] == ["COMPLETED"]


@pytest.mark.parametrize("how", ["cancel", "revoke", "timeout"])
def test_ending_a_task_is_passed_on(front, remote, how):
    hub, alice = front(remote.url, 'limits.timeout = "4s"' if how == "timeout" else "")
    task = alice.send("far", wait=False, **steps({"detach": 1}))
    eventually(lambda: any(call["method"] == "GetTask" for call in remote.calls))
    if how == "cancel":
        assert state(alice.result("far", "CancelTask", id=task["id"])) == "CANCELED"
    if how == "revoke":
        hub.cli("partner", "revoke", alice.did)
    eventually(lambda: [state(theirs) for theirs in remote.tasks.values()] == ["CANCELED"])


KEYS = {
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "ES384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "PS256": lambda: rsa.generate_private_key(65537, 2048),
}


def sign(card, key, algorithm):
    protected, _, signature = jwt.api_jws.encode(rfc8785.dumps(card), key, algorithm, {"typ": "JOSE"}).split(
        "."
    )
    return card | {"signatures": [{"protected": protected, "signature": signature}]}


@pytest.mark.parametrize("algorithm", KEYS)
def test_a_card_is_checked_against_the_pinned_key(front, remote, algorithm):
    key, plain = KEYS[algorithm](), remote.card
    jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
    signer = "\n".join(f"signer.{name} = {json.dumps(value)}" for name, value in jwk.items())
    for remote.card in (
        plain,
        sign(plain, KEYS[algorithm](), algorithm),
        sign(plain, key, algorithm) | {"version": "8"},
    ):
        _, alice = front(remote.url, signer)
        assert refusal(alice.rpc("far", "SendMessage", message=message()))[1] == "untrusted_agent_card"
    assert remote.calls == []
    remote.card = sign(plain, key, algorithm)
    hub, alice = front(remote.url, signer)
    assert hub.log(task=alice.send("far")["id"], kind="dispatch")[0]["card_verified"]
    assert [skill["id"] for skill in alice.result("far", "GetExtendedAgentCard")["skills"]] == ["mimic"]


def test_an_agent_on_another_hub_is_pinned_by_that_hubs_did(front, hub, alice):
    url, credential = f"{hub.url}/agents/echo/", 'credential = { secret = "token" }'
    for did, expected in (hub.did, 200), (Key().did, 500):
        near, caller = front(url, f'signer = "{did}"\n{credential}')
        near.cli("secret", "set", "token", stdin=alice.token())
        assert HTTP.get(f"{near.url}/agents/far/.well-known/agent-card.json").status_code == expected
        assert expected != 200 or output(caller.send("far", "through two hubs")) == "through two hubs"


def test_a_card_cannot_send_tasks_to_another_origin(front, remote, api):
    remote.card["supportedInterfaces"][0]["url"] = api.url
    _, alice = front(remote.url)
    assert refusal(alice.rpc("far", "SendMessage", message=message()))[1] == "untrusted_agent_card"
    _, alice = front(remote.url, f'endpoint = "{remote.url}rpc"')
    assert state(alice.send("far")) == "COMPLETED" and api.seen == []


def test_an_outage_fails_tasks_and_not_the_hub(front):
    with puppet.remote() as agent:
        _, alice = front(agent.url)
        assert state(alice.send("far")) == "COMPLETED"
    assert cause(alice.send("far"))[0] == "agent_unreachable"
    hub, _ = front(agent.url)
    assert refusal(HTTP.get(f"{hub.url}/agents/far/.well-known/agent-card.json")) == (
        503,
        "agent_unreachable",
    )


def test_an_artifact_that_grows_between_polls_is_passed_on_once(front):
    with puppet.remote(polled=True) as agent:
        _, alice = front(agent.url, 'limits.output = "50kB"')
        events = alice.stream("far", message=message(**steps({"sleep": 0})))
        next(events)
        [theirs] = agent.tasks.values()
        for parts, more in (["a"], "a"), (["ab"], "b"), (["ab", "c"], "c"), (["ab", "cd"], "d"):
            grown = [{"text": "".join(letter * 10_000 for letter in part)} for part in parts]
            theirs["artifacts"] = [{"artifactId": "a", "parts": grown}]
            update = next(event for event in events if "artifactUpdate" in event)["artifactUpdate"]
            assert update["artifact"]["parts"] == [{"text": more * 10_000}]
        assert alice.result("far", "GetTask", id=update["taskId"])["artifacts"] == theirs["artifacts"]


def test_a_cancel_before_the_agents_first_word_still_reaches_it(front, remote, api):
    _, alice = front(remote.url)
    task = alice.send("far", wait=False, **steps({"first": f"{api.url}/gate"}))
    eventually(lambda: api.seen)
    assert state(alice.result("far", "CancelTask", id=task["id"])) == "CANCELED"
    api.open.set()
    eventually(lambda: [state(theirs) for theirs in remote.tasks.values()] == ["CANCELED"])
