"""Agents on the official Python SDKs, unmodified, inside sandboxes and somewhere else."""

import contextlib
import json
import uuid

import jwt
import pytest
import stock
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from stock import text

from harness.hub import eventually
from harness.partner import HTTP, Key, message, output, refusal, state

TOKEN = "only-the-hub-has-this"
KEY, OTHER_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
SANDBOXED = {
    "sandboxed-1": ["1.x"],
    "sandboxed-1-rest": ["1.x", "--binding", "HTTP+JSON"],
    "sandboxed-03": ["0.3"],
}
REMOTE = {
    "remote-1-rest": ["1.x", "--binding", "HTTP+JSON"],
    "remote-1-polled": ["1.x", "--no-streaming"],
    "remote-03": ["0.3"],
}


def jwk(key):
    members = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
    return "{ " + ", ".join(f'{name} = "{value}"' for name, value in members.items()) + " }"


def signing(folder, key, algorithm):
    """The options of a server that signs its card."""
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(key.private_bytes(*form))
    return "--key", folder / "key.pem", "--algorithm", algorithm


def remote(url, *lines):
    return "\n".join(['description = "Plays a part."', f'url = "{url}"', *lines])


@pytest.fixture(scope="module")
def hub(module_hub, needs, tmp_path_factory):
    signs = signing(tmp_path_factory.mktemp("signer"), KEY, "ES256")
    with contextlib.ExitStack() as servers:
        urls = {name: servers.enter_context(stock.server(needs, *how)) for name, how in REMOTE.items()}
        signed = servers.enter_context(stock.server(needs, "1.x", *signs, "--token", TOKEN))
        credential = 'credential = { secret = "actor", header = "Authorization", prefix = "Bearer " }'
        agents = {
            **{name: stock.sandboxed(needs, *how) for name, how in SANDBOXED.items()},
            **{name: remote(url) for name, url in urls.items()},
            "remote-1-signed": remote(signed, f"signer = {jwk(KEY)}", credential),
            "wrong-jwk": remote(signed, f"signer = {jwk(OTHER_KEY)}", credential),
            "unsigned": remote(urls["remote-03"], f"signer = {jwk(KEY)}"),
            "no-credential": remote(signed, f"signer = {jwk(KEY)}"),
        }
        addresses = [url.split("/")[2] for url in (signed, *urls.values())]
        tables = "".join(f"\n[agents.{name}]\n{lines}\n" for name, lines in agents.items())
        hub = module_hub(f"allow_private = {json.dumps(addresses)}\n{tables}")
        hub.cli("secret", "set", "actor", stdin=TOKEN)
        hub.agents = list(agents)
        yield hub.start()


@pytest.fixture(scope="module")
def partner(hub):
    return hub.admit(*hub.agents)


@pytest.fixture(scope="module", params=[*SANDBOXED, *REMOTE, "remote-1-signed"])
def agent(request):
    return request.param


def test_each_kind_of_part_comes_back(partner, agent):
    parts = [
        {"text": "é😀"},
        {"raw": "AP/+", "filename": "a.bin", "mediaType": "image/png"},
        {"url": "https://files.invalid/a.txt", "mediaType": "text/plain"},
        {"data": {"count": 3, "ratio": 0.25, "items": [True, "x"]}},
    ]
    task = partner.send(agent, parts=parts)
    assert state(task) == "COMPLETED", task
    assert task["artifacts"][0]["parts"] == parts


def test_the_hubs_card_has_the_agents_own_skills(hub, partner, agent):
    partner.send(agent)
    card = HTTP.get(f"{hub.url}/agents/{agent}/.well-known/agent-card.json").json()
    assert [(skill["id"], skill["tags"]) for skill in card["skills"]] == [("act", ["theatre"])]
    assert all(f"127.0.0.1:{hub.port}" in interface["url"] for interface in card["supportedInterfaces"])


def test_a_message_is_passed_on(partner, agent):
    answer = partner.result(agent, "SendMessage", message=message("say bonjour"))["message"]
    assert (answer["role"], answer["parts"]) == ("ROLE_AGENT", [{"text": "bonjour"}])


def test_chunks_make_one_artifact(partner, agent):
    first, *rest = partner.stream(agent, message=message("spell héllo"))
    chunks = [event["artifactUpdate"]["artifact"]["parts"] for event in rest if "artifactUpdate" in event]
    assert ("".join(map(text, chunks)), state(rest[-1]["statusUpdate"])) == ("héllo", "COMPLETED")
    task = partner.result(agent, "GetTask", id=first["task"]["id"])
    assert (output(task), len(task["artifacts"])) == ("héllo", 1)


@pytest.mark.parametrize(("verb", "waiting"), [("ask", "INPUT_REQUIRED"), ("login", "AUTH_REQUIRED")])
def test_a_task_takes_several_turns(partner, agent, verb, waiting):
    asked = partner.send(agent, f"{verb} who?")
    assert (state(asked), text(asked["status"]["message"]["parts"])) == (waiting, "who?")
    again = partner.send(agent, "ask really?", taskId=asked["id"])
    assert (state(again), text(again["status"]["message"]["parts"])) == ("INPUT_REQUIRED", "really?")
    done = partner.send(agent, "Ada", taskId=asked["id"])
    assert (done["id"], state(done), output(done)) == (asked["id"], "COMPLETED", "Ada")
    said = [text(turn["parts"]) for turn in done["history"]]
    assert said == [f"{verb} who?", "who?", "ask really?", "really?", "Ada"]


@pytest.mark.parametrize(("verb", "end"), [("reject", "REJECTED"), ("fail", "FAILED")])
def test_an_agent_says_why_it_stopped(partner, agent, verb, end):
    task = partner.send(agent, f"{verb} not today")
    assert (state(task), text(task["status"]["message"]["parts"])) == (end, "not today")


def test_a_cancellation_reaches_the_agent(partner, agent):
    name = str(uuid.uuid4())
    id = partner.send(agent, f"hold {name}", wait=False)["id"]
    eventually(lambda: output(partner.result(agent, "GetTask", id=id)))
    assert state(partner.result(agent, "CancelTask", id=id)) == "CANCELED"

    def heard():
        answer = partner.result(agent, "SendMessage", message=message(f"canceled {name}"))
        return text(answer["message"]["parts"]) == "True"

    eventually(heard)


def test_a_signer_can_be_a_did(needs, new_hub, tmp_path):
    key, other = Key(), Key()
    with stock.server(needs, "1.x", *signing(tmp_path, key.private, "EdDSA")) as url:
        hub = new_hub(f"""
allow_private = ["{url.split("/")[2]}"]
[agents.right]
{remote(url, f"signer = {key.did!r}")}
[agents.wrong]
{remote(url, f"signer = {other.did!r}")}
""")
        partner = hub.start().admit("right", "wrong")
        assert output(partner.send("right", "hello")) == "hello"
        assert refusal(partner.rpc("wrong", "SendMessage", message=message()))[1] == "untrusted_agent_card"


@pytest.mark.parametrize("name", ["wrong-jwk", "unsigned"])
def test_no_task_is_made_without_the_pinned_signature(partner, name):
    assert refusal(partner.rpc(name, "SendMessage", message=message()))[1] == "untrusted_agent_card"
    assert partner.result(name, "ListTasks")["totalSize"] == 0


def test_a_task_fails_when_the_agent_refuses_the_hub(partner):
    task = partner.send("no-credential", "hello")
    assert (state(task), output(task)) == ("FAILED", "")
    assert "401" in text(task["status"]["message"]["parts"])


def test_a_server_with_only_the_rest_binding_of_0_3_is_refused_at_the_start(needs, new_hub):
    hub = new_hub(f"[agents.old]{stock.sandboxed(needs, '0.3', '--binding', 'HTTP+JSON')}")
    done = hub.cli("run", "old", "hello", status=None)
    assert done.returncode != 0
    assert "neither JSON-RPC (1.0 or 0.3) nor HTTP+JSON (1.0)" in done.stderr
