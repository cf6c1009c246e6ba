"""Credentials, signatures, tokens and revocation."""

import copy
import datetime
import json
import time

import httpx
import jwt
import pytest

from harness.hub import eventually
from harness.partner import HTTP, Caller, Key, envelope, message, output, presenting, refusal, state

SEND = envelope("SendMessage", {"message": message()})


def hub_key(hub, purpose):
    return Key(hub.folder / f".lazaret/keys/{purpose}.pem")


def attempt(caller, agent="echo"):
    return refusal(caller.rpc(agent, "SendMessage", message=message()))


def test_a_signed_request_and_a_token_are_the_same_caller(hub, alice):
    task = alice.send("echo", "signed")
    token = hub.cli("token", hub.url, *alice.flags).stdout.strip()
    assert output(alice.bearer(token).result("echo", "GetTask", id=task["id"])) == "signed"


def test_a_stranger_is_refused_with_a_challenge_and_logged(hub):
    response = Caller(hub.url).rpc("echo", "SendMessage", message=message())
    assert refusal(response) == (401, "credential_required")
    assert response.headers["www-authenticate"].startswith("Bearer")
    assert response.json()["id"] == 7
    assert hub.log(kind="refusal", code="credential_required", agent="echo", caller=None)


def test_a_credential_opens_only_the_agents_that_it_names(hub):
    partner = hub.admit("echo")
    assert attempt(partner, "shell") == attempt(partner.bearer(), "shell") == (403, "agent_not_granted")
    assert hub.log(code="agent_not_granted")[-1]["caller"]["subject"] == partner.did


def test_a_credential_is_worth_nothing_without_its_holders_key(alice, bob):
    for keys in [], [bob.key]:
        assert attempt(alice.changed(keys=keys)) == (401, "holder_signature_required")


@pytest.mark.parametrize(
    ("path", "value", "signer", "code"),
    [
        (["credentialSubject", "agents"], ["echo", "open"], None, "invalid_proof"),
        (["validUntil"], "2099-01-01T00:00:00Z", "holder", "invalid_proof"),
        (["validUntil"], "2099-01-01T00:00:00Z", "tokens", "invalid_proof"),
        (["issuer"], "holder", "holder", "untrusted_issuer"),
        (["validUntil"], "2020-01-01T00:00:00Z", "credentials", "credential_expired"),
        (["validFrom"], "2099-01-01T00:00:00Z", "credentials", "credential_not_yet_valid"),
        (["credentialSubject", "hub"], "holder", "credentials", "wrong_hub"),
        (["id"], "urn:uuid:never-issued", "credentials", "unknown_credential"),
    ],
)
def test_a_bad_credential_is_refused_with_its_cause(hub, alice, path, value, signer, code):
    credential = place = copy.deepcopy(alice.credential)
    for name in path[:-1]:
        place = place[name]
    place[path[-1]] = alice.did if value == "holder" else value
    if signer:
        credential = (alice.key if signer == "holder" else hub_key(hub, signer)).prove(credential)
    assert attempt(alice.changed(presenting(credential))) == (401, code)


def test_an_independent_implementation_makes_the_same_proof(hub, alice):
    assert hub_key(hub, "credentials").prove(alice.credential) == alice.credential


@pytest.mark.parametrize("garbage", ["", "!", "e30", "bnVsbA", "A" * 30_000])
def test_a_malformed_credential_is_refused(alice, garbage):
    assert attempt(alice.changed({"lazaret-credential": garbage})) == (401, "invalid_credential")


def test_two_identities_in_one_request_are_refused(alice, bob):
    assert attempt(alice.changed(bob.bearer().headers)) == (401, "ambiguous_identity")
    doubled = [*alice.bearer().headers.items(), *bob.bearer().headers.items()]
    assert refusal(HTTP.post(f"{alice.url}/agents/echo/", headers=doubled)) == (401, "ambiguous_identity")


def test_a_signature_binds_the_body_the_address_and_the_time(hub, alice):
    def resent(request, url=None, body=SEND):
        headers = {name: value for name, value in request.headers.items() if name != "content-length"}
        return refusal(HTTP.post(url or request.url, headers=headers, content=body))

    path = "/agents/echo/"
    assert resent(alice.request(path, SEND), body=SEND + b" ") == (401, "invalid_content_digest")
    assert resent(alice.request(path, SEND), url=f"{hub.url}/agents/shell/") == (401, "invalid_signature")
    elsewhere = Caller("http://other.example", alice.headers, alice.keys).request(path, SEND)
    assert resent(elsewhere, url=hub.url + path) == (401, "invalid_signature")
    old = datetime.datetime.now() - datetime.timedelta(minutes=6)
    assert resent(alice.request(path, SEND, created=old)) == (401, "signature_stale")
    assert resent(alice.request(path, SEND, without="lazaret-credential")) == (401, "signature_incomplete")


def test_localhost_is_the_same_hub(hub, alice):
    url = f"http://localhost:{hub.port}/agents/echo"
    assert hub.cli("call", url, "hi", *alice.flags).stdout == "hi"


def test_a_replay_is_refused_even_after_a_crash(new_hub):
    hub = new_hub().start()
    alice = hub.admit("echo")
    request = alice.request("/agents/echo/", SEND)
    assert "result" in HTTP.send(request).json()
    assert refusal(HTTP.send(request)) == (401, "signature_replayed")
    hub.kill()
    hub.start()
    assert refusal(HTTP.send(request)) == (401, "signature_replayed")
    assert alice.result("echo", "ListTasks")["totalSize"] == 1


def test_a_token_is_short_lived_and_bound_to_its_hub_key_and_type(hub, alice):
    key = hub_key(hub, "tokens")
    claims = jwt.decode(alice.token(), key.private.public_key(), ["EdDSA"], audience=hub.did)
    assert (claims["sub"], claims["exp"] - claims["iat"]) == (alice.did, 900)

    def minted(signer=key, typ="at+jwt", **changes):
        headers = {"kid": signer.id, "typ": typ}
        return alice.bearer(jwt.encode({**claims, **changes}, signer.private, "EdDSA", headers))

    assert state(minted().send("echo")) == "COMPLETED"
    assert attempt(minted(exp=claims["iat"])) == (401, "token_expired")
    # One that the hub has seen to be good expires too.
    brief = minted(exp=int(time.time()) + 3)
    eventually(lambda: brief.rpc("echo", "ListTasks").status_code == 401)
    assert attempt(brief) == (401, "token_expired")
    for forged in (
        minted(aud=alice.did),
        minted(typ="eat+jwt"),
        minted(hub_key(hub, "ear")),
        alice.bearer("x"),
    ):
        assert attempt(forged) == (401, "invalid_token")


def test_a_token_cannot_buy_another_or_outlive_its_credential(hub, alice):
    assert refusal(alice.bearer().post("/token")) == (401, "holder_signature_required")
    brief = hub.admit("echo", options=("--expires", "100s"))
    assert brief.post("/token").json()["expires_in"] <= 100


def test_revocation_ends_credential_token_stream_and_task(hub, alice, bob):
    bearer = alice.bearer()
    events = bearer.stream("shell", message=message("sleep 600"))
    task = next(events)["task"]
    hub.cli("partner", "revoke", alice.did)
    assert attempt(alice) == attempt(bearer) == refusal(alice.post("/token")) == (401, "credential_revoked")
    assert "revoked" in json.dumps(list(events)[-1])
    assert state(bob.send("echo")) == "COMPLETED"
    listed = {partner["did"]: partner for partner in json.loads(hub.cli("partner", "list", "--json").stdout)}
    assert listed[alice.did]["revoked"] and not listed[bob.did]["revoked"]

    readmitted = hub.admit("echo", "shell", again=alice)
    assert attempt(alice) == attempt(bearer) == (401, "credential_revoked")
    eventually(lambda: state(readmitted.result("shell", "GetTask", id=task["id"])) == "CANCELED")


def test_new_terms_narrow_old_credentials_and_tokens(hub, alice):
    bearer = alice.bearer()
    hub.admit("echo", again=alice)
    assert state(alice.send("echo")) == "COMPLETED"
    assert attempt(alice, "shell") == attempt(bearer, "shell") == (403, "agent_not_granted")


def test_shorter_terms_end_an_open_stream(hub, alice):
    events = alice.stream("shell", message=message("sleep 600"))
    next(events)
    hub.admit("shell", again=alice, options=("--expires", "1h"))
    assert list(events)[-1]["error"]["data"][0]["metadata"]["code"] == "terms_changed"


def test_a_public_agent_still_refuses_a_bad_token(hub, alice):
    assert state(Caller(hub.url).send("open", "true")) == "COMPLETED"
    assert attempt(alice.bearer("x"), "open") == (401, "invalid_token")


def test_administration_is_not_on_the_partners_listener(hub, alice):
    assert HTTP.send(alice.request("/v1/partners", method="GET")).status_code == 404
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(hub.folder / ".lazaret/operator.sock"))) as door:
        assert door.get("http://operator/v1/partners").status_code == 200
    assert (hub.folder / ".lazaret").stat().st_mode & 0o777 == 0o700
