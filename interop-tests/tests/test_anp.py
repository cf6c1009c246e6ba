"""The hub as an ANP server. The official SDK does the talking wherever it can."""

import base64
import concurrent.futures
import datetime
import json
import re

import anp_world
import pytest
from anp_world import AGENTS, over_anp, path_of, rpc
from stock import Raised

from harness import puppet
from harness.hub import TRIAL, eventually
from harness.partner import HTTP, Caller, refusal

MORE = f"""
[agents.guarded]
description = "Echo."
command = ["cat"]
attestation = "trial"
{TRIAL}
"""


@pytest.fixture(scope="module")
def world(needs, tmp_path_factory):
    with anp_world.world(needs, tmp_path_factory.mktemp("anp")) as made:
        yield made


@pytest.fixture(scope="module")
def named(world):
    return world.hub(AGENTS + MORE)


@pytest.fixture
def call(world, named):
    identity, _ = world.identity(named, "echo", "shell")

    def through_the_sdk(agent, name, **arguments):
        url = f"{named.url}/agents/{agent}/ad.json"
        return world.sdk.one("call", identity=identity, url=url, name=name, arguments=arguments)

    return through_the_sdk


def challenge(response):
    """The status, and the error in ANP's challenge."""
    header = response.headers["www-authenticate"]
    assert response.headers["cache-control"] == "no-store"
    assert ("accept-signature" in response.headers) == (response.status_code == 401)
    found = re.fullmatch(r'DIDWba realm="[^"]+", error="(\w+)", error_description="[^"]+"', header)
    return response.status_code, found[1]


def test_the_sdk_discovers_authenticates_and_calls_a_sandboxed_agent(world, named):
    identity, document = world.identity(named, "echo")
    listing = f"{named.url}/.well-known/agent-descriptions"
    [page] = world.sdk.one("fetch", identity=identity, url=listing, bodies=[None])
    urls = {item["name"]: item["@id"] for item in json.loads(page["text"])["items"]}
    assert list(urls) == ["echo", "open"]

    agent = world.sdk.one("discover", identity=identity, url=urls["echo"])
    assert agent["description"] == "Répète le message."
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in agent["tools"]}
    assert list(tools) == ["send", "submit", "poll", "cancel", "anp_get_capabilities"]
    assert "base64" in tools["send"]["properties"]["files"]["items"]["properties"]

    arguments = {"text": "héllo", "wait": 9}
    task = world.sdk.one("call", identity=identity, url=urls["echo"], name="send", arguments=arguments)
    assert (task["state"], task["text"]) == ("completed", "héllo")
    [admission] = named.log(kind="admission", task=task["task_id"])
    assert admission["caller"]["subject"] == document["id"]
    assert admission["hash"] == task["provenance"]["entry"]
    assert named.log(kind="sandbox", task=task["task_id"])


def test_a_long_task_is_submitted_polled_and_canceled(call):
    task = call("shell", "submit", text="echo started; sleep 600")
    assert task["state"] in ("submitted", "working")
    eventually(lambda: call("shell", "poll", task_id=task["task_id"])["text"] == "started\n")
    assert call("shell", "poll", task_id=task["task_id"], wait=1)["state"] == "working"
    assert call("shell", "cancel", task_id=task["task_id"])["state"] == "canceled"
    assert call("shell", "poll", task_id=task["task_id"], wait=9)["code"] == "canceled"
    assert call("shell", "send", text="sleep 600", wait=1)["state"] in ("submitted", "working")


def test_a_revocation_ends_a_wait_with_no_output(hub, alice):
    before = len(hub.log(kind="sandbox"))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(over_anp, alice, "shell", "send", text="echo secret; sleep 600", wait=50)
        eventually(lambda: len(hub.log(kind="sandbox")) > before)
        hub.cli("partner", "revoke", alice.did)
        assert refusal(waiting.result()) == (401, "credential_revoked")


def test_the_sdk_raises_the_hubs_errors(call):
    with pytest.raises(Raised) as raised:
        call("shell", "poll", task_id="none")
    assert raised.value.code == -32001
    with pytest.raises(Raised, match="403"):
        call("guarded", "send", text="hi")


def test_files_and_data_pass_both_ways_and_a_retry_runs_nothing_twice(alice):
    script = "tr a-z A-Z < /in/a.txt > /out/b.txt; cat /in/message.json"
    files = [{"name": "a.txt", "base64": base64.b64encode(b"abc").decode()}]
    body = json.dumps(rpc("send", text=script, files=files, data="DATA", message_id="once", wait=60))
    body = body.replace('"DATA"', "[1.50, 9007199254740993]").encode()
    first, again = (alice.post("/agents/shell/anp", body).json()["result"] for _ in range(2))
    assert first == again and "[1.50,9007199254740993]" in first["text"]
    assert first["files"] == [{"name": "b.txt", "media_type": "text/plain", "base64": "QUJD"}]
    assert alice.result("shell", "GetTask", id=first["task_id"])["contextId"] == first["context_id"]

    failed = over_anp(alice, "shell", "send", text="exit 3", wait=60).json()["result"]
    assert (failed["state"], failed["code"]) == ("failed", "agent_failed") and "3" in failed["message"]


def test_an_a2a_agent_asks_for_input_and_answers_without_a_task(new_hub):
    hub = new_hub(puppet.sandboxed("puppet")).start()
    alice = hub.admit("puppet")

    def send(*steps, **more):
        return over_anp(alice, "puppet", "send", data={"steps": steps}, wait=60, **more).json()["result"]

    asking = send({"state": "INPUT_REQUIRED", "text": "Which?"})
    assert (asking["state"], asking["message"]) == ("input_required", "Which?")
    done = send({"state": "COMPLETED", "text": "That one."}, task_id=asking["task_id"])
    assert (done["task_id"], done["state"], done["text"]) == (asking["task_id"], "completed", "That one.")
    assert send({"reply": "At once."}).items() >= {"state": "completed", "text": "At once."}.items()


@pytest.mark.parametrize(
    ("method", "params", "number", "hint"),
    [
        ("send", {}, -32602, "`text`, `data` or `files`"),
        ("send", {"txet": "a"}, -32602, "unknown field `txet`"),
        ("send", {"text": "a", "wait": 301}, -32602, "0 to 300"),
        ("send", {"files": [{"name": "a"}]}, -32602, "either `base64` or `url`"),
        ("send", {"files": [{"base64": "!"}]}, -32602, "base64"),
        ("poll", {}, -32602, "task_id"),
        ("SendMessage", {}, -32601, "openrpc.json"),
    ],
)
def test_a_bad_call_is_told_why_and_only_once_admitted(hub, alice, method, params, number, hint):
    error = over_anp(alice, "echo", method, **params).json()["error"]
    assert error["code"] == number and hint in error["message"]
    assert challenge(over_anp(Caller(hub.url), "echo", method, **params)) == (401, "invalid_request")


def test_a_web_page_cannot_call_a_public_agent(hub):
    page = Caller(hub.url, {"content-type": "text/plain"})
    assert refusal(over_anp(page, "open", "send", text="true"))[1] == "unsupported_content_type"
    assert over_anp(Caller(hub.url), "open", "send", text="echo a", wait=60).json()["result"]["text"] == "a\n"


def test_the_sdk_takes_the_token_and_signs_no_more(world, named):
    identity, document = world.identity(named, "echo")
    bodies = [rpc("submit", text="hi")] * 3
    replies = world.sdk.one("fetch", identity=identity, url=f"{named.url}/agents/echo/anp", bodies=bodies)
    assert all("result" in json.loads(reply["text"]) for reply in replies)
    issued = [entry["caller"]["subject"] for entry in named.log(kind="token_issued")]
    assert issued.count(document["id"]) == 1


def test_a_token_is_given_only_for_a_signature(hub, alice):
    info = over_anp(alice, "echo", "submit", text="hi").headers["authentication-info"]
    token = re.fullmatch(r'access_token="([^"]+)", token_type="Bearer", expires_in=900', info)[1]
    for caller, agent in (alice.bearer(token), "echo"), (Caller(hub.url), "open"):
        response = over_anp(caller, agent, "submit", text="true")
        assert "result" in response.json() and "authentication-info" not in response.headers


def test_each_refusal_has_anps_name(world, named):
    identity, document = world.identity(named, "echo", "guarded")
    body = json.dumps(rpc("submit", text="hi"))

    def signed(agent="echo", who=identity):
        return world.sdk.one("headers", identity=who, url=f"{named.url}/agents/{agent}/anp", body=body)

    def send(headers, agent="echo", content=body):
        headers = {"content-type": "application/json", **headers}
        return world.http.post(f"{named.url}/agents/{agent}/anp", headers=headers, content=content)

    good = signed()
    assert "result" in send(good).json()
    renamed = {name: value.replace("#key-1", "#key-9") for name, value in signed().items()}
    for response, expected in [
        (send(good), (401, "invalid_nonce")),
        (send(signed(), content=body + " "), (401, "invalid_content_digest")),
        (send(signed("shell")), (401, "invalid_signature")),
        (send(renamed), (401, "invalid_verification_method")),
        (send({"authorization": "Bearer stale"}), (401, "invalid_access_token")),
        (send(signed(who=world.identity()[0])), (401, "invalid_did")),
        (send(signed("shell"), "shell"), (403, "forbidden_did")),
    ]:
        assert challenge(response) == expected
    unattested = send(signed("guarded"), "guarded")
    assert (challenge(unattested)[1], unattested.headers["lazaret-attest-for"]) == (
        "forbidden_did",
        "guarded",
    )

    old = world.partner(named, "echo").request(
        "/agents/echo/anp", body.encode(), created=datetime.datetime.now() - datetime.timedelta(hours=1)
    )
    assert challenge(world.http.send(old)) == (401, "invalid_timestamp")
    named.cli("partner", "revoke", document["id"])
    assert challenge(send(signed())) == (401, "forbidden_did")


def test_a_superseded_did_is_told_its_successor(world, named):
    (identity, document), (_, successor) = world.identity(named, "echo"), world.identity()
    document.update(deactivated=True, successorDid=successor["id"])
    url, bodies = f"{named.url}/agents/echo/anp", [rpc("submit", text="hi")]
    [reply] = world.sdk.one("fetch", identity=identity, url=url, bodies=bodies)
    expected = {
        "code": "did_superseded",
        "requestedDid": document["id"],
        "currentDid": successor["id"],
        "stableSubjectId": document["id"].removeprefix("did:wba:").rsplit(":", 1)[0],
    }
    assert reply["status_code"] == 409 and json.loads(reply["text"]).items() >= expected.items()


def test_the_legacy_header_is_refused_unless_it_is_turned_on(world, named):
    def attempt(hub):
        identity, _ = world.identity(hub, "echo")
        url, bodies = f"{hub.url}/agents/echo/anp", [rpc("send", text="hi")] * 2
        replies = world.sdk.one("fetch", identity=identity, url=url, bodies=bodies, mode="legacy_didwba")
        return [json.loads(reply["text"]) for reply in replies]

    assert attempt(named)[0]["error"]["data"][0]["metadata"]["code"] == "legacy_header_disabled"
    lenient = world.hub("anp_legacy_header = true" + AGENTS)
    assert [reply["result"]["text"] for reply in attempt(lenient)] == ["hi", "hi"]

    identity, _ = world.identity(lenient, "echo")
    url, body = f"{lenient.url}/agents/echo/anp", rpc("submit", text="hi")
    once, foreign = (
        world.sdk.one("headers", identity=identity, url=to, body="", mode="legacy_didwba")
        for to in (url, "https://other.example/")
    )
    assert "result" in world.http.post(url, json=body, headers=once).json()
    assert challenge(world.http.post(url, json=body, headers=once)) == (401, "invalid_nonce")
    assert challenge(world.http.post(url, json=body, headers=foreign)) == (401, "invalid_signature")


def test_anyone_may_ask_for_capabilities(world, named, call):
    asked = rpc("anp.get_capabilities", meta={"profile": "anp.core.binding.v1"}, body={})
    result = world.http.post(f"{named.url}/agents/echo/anp", json=asked).json()["result"]
    assert result == call("echo", "anp.get_capabilities")
    assert result["service_did"] == world.get(f"{named.url}/agents/echo/ad.json")["did"]
    assert result["limits"] == {"max_request_bytes": str(16 << 20)}


def test_the_list_is_paged_and_shows_only_what_the_caller_may_use(new_hub):
    names = [f"a{number:03}" for number in range(101)]
    agent = '{{ description = "Far.", url = "https://localhost:9/", public = {} }}'
    lines = (f"{name} = {agent.format(str(name != 'a070').lower())}" for name in names)
    hub = new_hub("[agents]\n" + "\n".join(lines)).start()

    def pages(caller, path="/.well-known/agent-descriptions"):
        page = HTTP.send(caller.request(path, method="GET")).json()
        assert (page["@type"], page["url"]) == ("CollectionPage", hub.url + path)
        later = pages(caller, page["next"].removeprefix(hub.url)) if "next" in page else []
        return [[item["name"] for item in page["items"]], *later]

    assert pages(Caller(hub.url)) == [names[:50], names[50:70] + names[71:]]
    assert pages(hub.admit("a070")) == [names[:50], names[50:100], names[100:]]


def test_the_sdk_verifies_a_description_by_the_agents_did(world, named):
    description = world.get(f"{named.url}/agents/echo/ad.json")
    assert description["proof"]["proofValue"].startswith("z")
    assert world.sdk.one("verify", description=description)
    interface = description["interfaces"][0]
    assert world.get(interface["url"]) == interface["content"]
    interface["content"]["servers"][0]["url"] = "https://elsewhere.example/"
    assert not world.sdk.one("verify", description=description)

    document = world.sdk.one("resolve", did=description["did"])
    web = world.get(f"{named.url}/agents/echo/did.json")
    assert (document["alsoKnownAs"], web["alsoKnownAs"]) == ([web["id"]], [document["id"]])
    assert web["id"] == f"did:web:localhost%3A{named.port}:agents:echo"
    for own in document, web:
        assert own["service"][0]["serviceEndpoint"] == description["url"]
        assert "#credentials" not in json.dumps(own)


def fragments(document, purpose):
    return [id.split("#")[1] for id in document[purpose]]


def test_rotation_leaves_a_chain_that_the_sdk_follows(world):
    hub = world.hub(AGENTS)
    description, dids = world.get(f"{hub.url}/agents/echo/ad.json"), [world.wba(hub)]
    for _ in range(2):
        keys = json.loads(hub.cli("key", "rotate", "requests", "cards", "--json").stdout)
        dids.append(world.wba(hub))
    renewed = world.get(f"{hub.url}/agents/echo/ad.json")
    assert world.sdk.one("verify", description=renewed)
    for first, last in (dids[0], dids[2]), (description["did"], renewed["did"]):
        assert world.sdk.one("follow", did=first) == {"current": last, "hops": ["verified"] * 2}
    assert world.get(hub.url + path_of(dids[0]))["authentication"] == []

    for purpose in "requests", "cards":
        hub.cli("key", "withdraw", [key["key"] for key in keys if key["purpose"] == purpose][1])
    assert world.sdk.one("follow", did=dids[0])["hops"] == ["verified", "provider_asserted"]
    web = world.get(f"{hub.url}/.well-known/did.json")
    assert fragments(web, "authentication") == ["requests-3", "requests-1"]
    assert fragments(web, "assertionMethod") == ["cards-3", "cards-1", "credentials-1"]
    assert web["alsoKnownAs"] == [dids[2], hub.did]


def test_a_document_is_served_only_where_its_did_leads(world, named, hub):
    below = world.hub(AGENTS, "/hub")
    assert world.get(f"{below.url}/did.json")["id"] == f"did:web:localhost%3A{below.port}:hub"
    assert world.sdk.one("verify", description=world.get(f"{below.url}/agents/echo/ad.json"))
    for url, code in [
        (f"{below.url}/.well-known/did.json", "unknown_did"),
        (f"{named.url}/did.json", "unknown_did"),
        (f"{named.url}/anp/e1_{'A' * 43}/did.json", "unknown_did"),
        (f"{named.url}/agents/nobody/did.json", "unknown_agent"),
        (f"{hub.url}/.well-known/did.json", "no_web_did"),
    ]:
        assert refusal(world.http.get(url)) == (404, code)
