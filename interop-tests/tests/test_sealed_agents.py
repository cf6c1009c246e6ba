"""A remote agent attests and gets its tasks sealed, on the simulated platform."""

import base64
import contextlib
import hashlib
import json
import os
import time

import base58
import jwt
import pytest
import stock
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from harness.extension import (
    EVIDENCE,
    POLICIES,
    SEALED,
    claims_of,
    connect,
    evidence,
    extension_of,
    frames_of,
    jose,
    serving,
    sign,
    stream_of,
)
from harness.hub import eventually
from harness.partner import HTTP, Key, cause, envelope, message, output, refusal, state
from harness.postgres import free_port

TOKEN = "only-the-server-sees-this"
JSON = "application/json"
P256 = b"\x80\x24"


@pytest.fixture(scope="module")
def server(needs):
    with stock.server(needs, "1.x") as url:
        yield url


class Site:
    """A hub, and what a test puts between it and a server."""

    def __init__(self, hub, stack):
        self.hub, self.enter = hub, stack.enter_context
        self.did = hub.cli("id", "new", "agent.pem").stdout.strip()

    def front(self, server, hub="", port=0):
        flags = "--for-hub", hub or self.hub.did, "--key", "agent.pem", "--attest", "simulated"
        return connect(self.hub, server, *flags, port=port)

    def demand(self, url, more="", policy="snp", top=""):
        agent = f'[agents.far]\ndescription = "Far."\nurl = "{url}"\nmust_attest = "p"\n{more}'
        self.hub.configure(
            f'{top}\nallow_private = ["127.0.0.1"]\n{agent}\n[attestation.p]\n{POLICIES[policy]}'
        )
        self.hub.cli("reload")
        return self.hub.admit("far")

    def relay(self, server, more=""):
        """Ends the hub's connections, as a gateway would. `change` rewrites a streamed task's frames."""
        self.url, self.seen, self.change = self.enter(self.front(server)), [], stream_of

        def forward(path, body):
            reply = HTTP.post(self.url + path, content=body)
            self.seen.append((body, reply.content))
            frames = frames_of(reply.content)
            if len(frames) > 2:
                return self.change(frames)
            return reply.status_code, reply.headers["content-type"], reply.content

        return self.demand(self.enter(serving(forward)), more)


@pytest.fixture
def site(new_hub):
    with contextlib.ExitStack() as stack:
        yield Site(new_hub("").start(), stack)


def refused(caller):
    error = caller.rpc("far", "SendMessage", message=message()).json()["error"]
    assert error["data"][0]["metadata"]["code"] == "agent_not_attested", error
    return error["message"]


def test_a_task_reaches_an_official_server_unread_and_is_logged_as_simulated(site, needs):
    site.hub.cli("secret", "set", "far", stdin=TOKEN)
    server = site.enter(stock.server(needs, "1.x", "--token", TOKEN))
    alice = site.relay(server, f'signer = "{site.did}"\ncredential.secret = "far"')
    text = "confidential " * 20_000
    task = alice.send("far", text)
    assert output(task) == text and task["metadata"]["urn:lazaret:provenance:v1"]["simulated"]
    assert not any(word.encode() in b"".join(pair) for pair in site.seen for word in ("confidential", TOKEN))

    [appraisal], entries = site.hub.log(kind="agent_appraisal"), site.hub.log(task=task["id"])
    assert (appraisal["verdict"], appraisal["subject"], appraisal["simulated"]) == ("accept", site.did, True)
    [dispatch] = [entry for entry in entries if entry["kind"] == "dispatch"]
    assert dispatch["appraisal"] == appraisal["hash"] and dispatch["url"].endswith(SEALED)
    assert all(entry["simulated"] for entry in entries)
    card = HTTP.get(f"{site.hub.url}/agents/far/.well-known/agent-card.json").json()
    assert card["skills"][0]["id"] == "act" and extension_of(card)["params"]["remote"] == "sealed"


@pytest.mark.parametrize("how", [["1.x"], ["1.x", "--binding", "HTTP+JSON", "--no-streaming"], ["0.3"]])
def test_turns_and_cancels_pass_the_seal_in_every_binding(site, needs, how):
    alice = site.demand(site.enter(site.front(site.enter(stock.server(needs, *how)))))
    asked = alice.send("far", "ask which")
    assert state(asked) == "INPUT_REQUIRED"
    assert output(alice.send("far", "spell this", taskId=asked["id"])) == "this"
    held = alice.send("far", "hold on", wait=False)["id"]
    eventually(lambda: output(alice.result("far", "GetTask", id=held)) == "on")
    alice.result("far", "CancelTask", id=held)
    eventually(lambda: "True" in alice.rpc("far", "SendMessage", message=message("canceled on")).text)


def test_the_proof_is_renewed_under_a_stream_that_goes_on(site, server):
    alice = site.demand(site.enter(site.front(server)), top='attestation_lifetime = "6s"')
    held = alice.send("far", "hold on", wait=False)["id"]
    eventually(lambda: len(site.hub.log(kind="agent_appraisal", verdict="accept")) > 3)
    assert state(alice.result("far", "GetTask", id=held)) == "WORKING"


def test_a_restarted_front_attests_again_and_a_changed_policy_applies_at_once(site, server):
    with site.front(server, port=(port := free_port())) as url:
        alice = site.demand(url)
        alice.send("far")
    with site.front(server, port=port):
        assert output(alice.send("far", "again")) == "again"
        assert len({entry["key"] for entry in site.hub.log(kind="agent_appraisal")}) == 2
        assert "measurement" in refused(site.demand(url, policy="other"))


def test_an_agent_that_does_not_pass_gets_no_work(site, server):
    url = site.enter(site.front(server))
    assert "rejected" in refused(site.demand(url, policy="production"))
    [entry] = site.hub.log(kind="agent_appraisal")
    assert entry["verdict"] == "reject" and "root" in entry["reasons"][0]
    assert "`signer`" in refused(site.demand(url, f'signer = "{Key().did}"'))
    assert "404" in refused(site.demand(server))
    assert "403" in refused(site.demand(site.enter(site.front(server, hub=Key().did))))
    assert not site.hub.log(kind="admission")


def flip(frame):
    return frame[:-30] + ("B" if frame[-30] == "A" else "A") + frame[-29:]


def test_no_reply_is_believed_unless_it_is_sealed_whole_and_in_order(site, server):
    alice = site.relay(server)
    assert output(alice.send("far", "spell abc")) == "abc"
    earlier = frames_of(site.seen[-1][1])
    status = {"state": "TASK_STATE_COMPLETED"}
    forged = json.dumps({"result": {"task": {"id": "t", "contextId": "c", "status": status}}})
    for change, words in (
        (lambda _: (200, JSON, forged.encode()), "not sealed"),
        (lambda frames: stream_of([frames[0], forged.replace(" ", "")]), "not a compact JWE"),
        (lambda frames: stream_of([frames[0], flip(frames[1]), *frames[2:]]), "was changed"),
        (lambda _: stream_of(earlier), "another key"),
        (lambda frames: stream_of([frames[0], *frames]), "out of order"),
        (lambda frames: stream_of([frames[0], *frames[:0:-1]]), "out of order"),
        (lambda frames: stream_of(frames[:1]), "cannot be reached"),
    ):
        site.change = change
        task = alice.send("far", "spell abc")
        assert state(task) == "FAILED" and words in cause(task)[1] and not output(task)
    site.hub.once_said("a sealed reply was cut short")


def test_the_front_passes_on_nothing_unsealed_or_replayed(site, server):
    site.relay(server).send("far")
    assert refusal(HTTP.post(site.url + SEALED, content=site.seen[-1][0])) == (403, "request_replayed")
    call = envelope("SendMessage", {"message": message()})
    assert refusal(HTTP.post(site.url, content=call)) == (403, "sealing_required")
    assert refusal(HTTP.post(site.url + SEALED, content=call)) == (400, "invalid_seal")
    assert refusal(HTTP.post(site.url + EVIDENCE, json={"nonce": "n" * 64})) == (403, "wrong_hub")
    extension = extension_of(HTTP.get(f"{site.url}/.well-known/agent-card.json").json())
    assert extension["required"] and extension["params"]["agent"] == {
        "did": site.did,
        "platform": "simulated",
        "evidenceUrl": site.url + EVIDENCE,
        "sealedUrl": site.url + SEALED,
    }


def test_a_hub_written_on_jose_is_served_and_a_stranger_is_not(site, server):
    root, speaker, body = Key(), Key(), envelope("SendMessage", {"message": message("say hi")}).decode()
    url = site.enter(site.front(server, hub=root.did))
    keys = sign(root, "lazaret-keys+jwt", {"iss": root.did, "keys": {"requests": [speaker.did]}})

    def signed(typ, claims, by=speaker):
        token = sign(by, typ, {"iss": root.did, "exp": int(time.time()) + 300} | claims)
        return json.dumps({"keys": keys, "token": token})

    challenge = signed("lazaret-agent-challenge+jwt", {"nonce": "n" * 32})
    key = claims_of(HTTP.post(url + EVIDENCE, content=challenge).json()["statement"])["key"]
    point = base58.b58decode(key.removeprefix("did:key:z")).removeprefix(P256)
    public = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
    reply_key = base64.urlsafe_b64encode(os.urandom(32)).decode().rstrip("=")
    request = {
        "aud": key,
        "method": "POST",
        "path": "/",
        "headers": {"content-type": JSON, "a2a-version": "1.0"},
        "body_sha256": hashlib.sha256(body.encode()).hexdigest(),
        "reply_key": reply_key,
    }

    def send(changed, by=speaker):
        line = signed("lazaret-sealed-request+jwt", request | changed, by)
        jwk = jwt.algorithms.ECAlgorithm.to_jwk(public, as_dict=True)
        return HTTP.post(url + SEALED, content=jose("seal", jwk, [[{}, f"{line}\n{body}"]])[0])

    assert refusal(send({}, Key()))[1] == refusal(send({"iss": speaker.did}))[1] == "wrong_hub"
    assert (
        refusal(send({"aud": root.did}))[1] == refusal(send({"body_sha256": "0" * 64}))[1] == "invalid_seal"
    )
    assert refusal(send({"exp": 1}))[1] == "request_expired"
    headers, texts = zip(
        *jose("open", {"kty": "oct", "k": reply_key}, frames_of(send({}).content)), strict=True
    )
    assert [header["seq"] for header in headers] == list(range(len(texts))) and texts[-1] == ""
    assert json.loads(texts[0])["status"] == 200
    assert json.loads("".join(texts[1:]))["result"]["message"]["parts"] == [{"text": "hi"}]


@contextlib.contextmanager
def agent_on_jose(server, bound=(), stated=(), signer=None):
    """The agent's side, from the specification. The other arguments make it lie."""
    identity, private = Key(), ec.generate_private_key(ec.SECP256R1())
    point = private.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
    key = "did:key:z" + base58.b58encode(P256 + point).decode()

    def answer(path, body):
        if path == EVIDENCE:
            asked = claims_of(json.loads(body)["token"])
            said = {"nonce": asked["nonce"], "key": key}
            right = said | {"role": "remote-agent", "hub": asked["iss"], "subject": identity.did}
            statement = sign(signer or identity, "lazaret-agent-key+jwt", said | dict(stated))
            proof = {
                "agent": identity.did,
                "statement": statement,
                "evidence": evidence(**right | dict(bound)),
            }
            return 200, JSON, json.dumps(proof).encode()
        [[_, text]] = jose("open", jwt.algorithms.ECAlgorithm.to_jwk(private, as_dict=True), [body.decode()])
        line, _, content = text.partition("\n")
        call, texts = claims_of(json.loads(line)["token"]), ['{"status": 204, "headers": {}}', ""]
        if call["path"] != "*":
            reply = HTTP.request(
                call["method"], server + call["path"][1:], headers=call["headers"], content=content
            )
            head = {"status": reply.status_code, "headers": {"content-type": reply.headers["content-type"]}}
            texts = [json.dumps(head), reply.text, ""]
        numbered = [[{"seq": seq}, text] for seq, text in enumerate(texts)]
        return stream_of(jose("seal", {"kty": "oct", "k": call["reply_key"]}, numbered))

    with serving(answer) as url:
        yield url


def test_an_agent_written_on_jose_gets_work(site, server):
    assert output(site.demand(site.enter(agent_on_jose(server))).send("far", "spell é😀")) == "é😀"


def test_evidence_counts_only_for_this_role_hub_nonce_agent_and_key(site, server):
    other = Key().did
    for wrong in {"role": "hub"}, {"hub": other}, {"nonce": "0" * 64}, {"subject": other}, {"key": other}:
        with agent_on_jose(server, wrong) as url:
            assert "binding_mismatch" in refused(site.demand(url))
    for lie, words in ({"stated": {"nonce": "0" * 64}}, "another nonce"), ({"signer": Key()}, "did not sign"):
        with agent_on_jose(server, **lie) as url:
            assert words in refused(site.demand(url))


@pytest.mark.parametrize(
    "lines, words",
    [
        ('command = ["cat"]\nmust_attest = "p"', "does not apply"),
        ('url = "https://localhost/"\nmust_attest = "q"', "no table under [attestation]"),
        ('url = "https://localhost/"\nmust_attest = "p"\nprotocol = "anp"', "does not apply"),
        ('url = "https://localhost/"\nmust_attest = "p"\nendpoint = "https://localhost/a"', "sealed calls"),
    ],
)
def test_a_demand_that_could_not_hold_is_a_mistake(new_hub, lines, words):
    hub = new_hub(f'[agents.far]\ndescription = "Far."\n{lines}\n[attestation.p]\n{POLICIES["snp"]}')
    assert words in hub.cli("serve", status=2).stderr
