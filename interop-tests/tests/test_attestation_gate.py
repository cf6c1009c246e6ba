"""Nonce, binding, EAR token and the attested key, on the simulated platform."""

import base64
import re

import jwt
import pytest

from harness.attesting import Exchange
from harness.hub import TRIAL
from harness.partner import Key, message, refusal, state

SNP = re.search(r'snp.measurements = \["(\w+)"', TRIAL)[1]
CONFIG = f"""
[agents]
guarded = {{ description = "Echo.", command = ["cat"], attestation = "trial" }}
production = {{ description = "Echo.", command = ["cat"], attestation = "production" }}
snp = {{ description = "Echo.", command = ["cat"], attestation = "snp" }}
plain = {{ description = "Echo.", command = ["cat"] }}

[attestation]
production = {{ snp.measurements = ["{SNP}"] }}
snp = {{ roots = ["simulated"], snp.measurements = ["{SNP}"] }}
other = {{ roots = ["simulated"], snp.measurements = ["{"ab" * 48}"] }}

{TRIAL}
"""
EVERY_AGENT = ("guarded", "production", "snp", "plain")


@pytest.fixture(scope="module")
def hub(module_hub):
    return module_hub(CONFIG).start()


@pytest.fixture
def alice(hub):
    return hub.admit(*EVERY_AGENT)


@pytest.fixture
def bob(hub):
    return hub.admit(*EVERY_AGENT)


def attempt(caller, agent="guarded"):
    return refusal(caller.rpc(agent, "SendMessage", message=message()))


@pytest.mark.parametrize(("platform", "kind"), [("simulated", "sev-snp"), ("simulated-tdx", "tdx")])
def test_an_attested_task_is_marked_simulated_everywhere(hub, alice, platform, kind):
    exchange = Exchange(hub, alice, platform=platform)
    task = exchange.attested().send("guarded")
    assert state(task) == "COMPLETED" and task["metadata"]["urn:lazaret:provenance:v1"]["simulated"]

    ear_key = Key(hub.folder / ".lazaret/keys/ear.pem").private.public_key()
    ear = jwt.decode(exchange.token, ear_key, ["EdDSA"], audience=hub.did)
    assert (ear["sub"], ear["cnf"], ear["simulated"]) == (alice.did, {"kid": exchange.tee.id}, True)
    assert ear["submods"]["cpu"]["ear_status"] == "warning"

    entries = hub.log(task=task["id"])
    [appraisal] = hub.log(hash=entries[0]["appraisal"])
    assert (appraisal["platform"], appraisal["verdict"]) == (kind, "accept")
    assert all(entry["simulated"] for entry in [appraisal, *entries])

    called = hub.cli("call", f"{hub.url}/agents/guarded/", "hi", *alice.flags, "--attest", platform)
    assert called.stdout == "hi" and "simulated" in called.stderr


@pytest.mark.parametrize("method", ["SendMessage", "GetTask", "ListTasks", "CancelTask", "SubscribeToTask"])
def test_every_operation_needs_the_token_and_the_attested_key(hub, alice, method):
    attested = Exchange(hub, alice).attested()
    params = {"id": attested.send("guarded")["id"], "message": message()}
    for caller, code in [
        (alice, "attestation_required"),
        (alice.bearer(), "attestation_required"),
        (attested.changed(keys=[alice.key]), "attested_key_required"),
        (attested.changed(keys=[alice.key, Key()]), "attested_key_required"),
    ]:
        assert refusal(caller.rpc("guarded", method, **params)) == (401, code)


def test_a_bearer_token_works_with_the_attested_key(hub, alice):
    exchange = Exchange(hub, alice)
    exchange.attested()
    carried = alice.bearer().changed({"lazaret-attestation": exchange.token})
    assert attempt(carried) == (401, "attested_key_required")
    assert state(carried.changed(keys=[exchange.tee]).send("guarded")) == "COMPLETED"


def test_an_ear_token_is_checked_on_each_use(hub, alice, bob):
    exchange = Exchange(hub, alice)
    attested = exchange.attested()
    stolen = bob.changed({"lazaret-attestation": exchange.token}, [bob.key, exchange.tee])
    assert attempt(stolen) == (401, "attestation_wrong_caller")
    assert attempt(attested, "snp") == (401, "attestation_wrong_policy")
    assert attempt(attested.changed({"lazaret-attestation": alice.token()})) == (401, "invalid_attestation")
    assert attempt(alice.bearer(exchange.token), "plain") == (401, "invalid_token")

    key, claims = (
        Key(hub.folder / ".lazaret/keys/ear.pem"),
        jwt.decode(exchange.token, options={"verify_signature": False}),
    )
    for change, code in (
        ({"exp": claims["iat"]}, "attestation_expired"),
        ({"aud": bob.did}, "invalid_attestation"),
    ):
        token = jwt.encode(claims | change, key.private, "EdDSA", {"kid": key.id, "typ": "eat+jwt"})
        assert attempt(attested.changed({"lazaret-attestation": token})) == (401, code)


def test_a_nonce_works_once_and_only_for_its_caller(hub, alice, bob):
    exchange = Exchange(hub, alice)
    assert refusal(exchange.submit(bob.changed(keys=[bob.key, exchange.tee]))) == (401, "invalid_nonce")
    assert exchange.submit().status_code == 200
    assert refusal(exchange.submit()) == (401, "invalid_nonce")


def test_evidence_must_be_signed_by_both_keys(hub, alice):
    exchange = Exchange(hub, alice)
    for caller in alice, alice.bearer().changed(keys=[exchange.tee]):
        assert refusal(exchange.submit(caller)) == (401, "attested_key_required")
    own = Exchange(hub, alice, key=alice.did)
    own.body["key"] = alice.did
    assert refusal(own.submit(alice)) == (401, "attested_key_required")


@pytest.mark.parametrize("field", ["label", "hub_did", "nonce", "subject", "key"])
def test_evidence_made_for_anything_else_is_rejected(hub, alice, field):
    other = "lazaret/attestation/v1/guest" if field == "label" else Key().did
    exchange = Exchange(hub, alice, **{field: other})
    assert refusal(exchange.submit()) == (403, "binding_mismatch")
    assert hub.log(kind="appraisal", key=exchange.tee.did, verdict="reject", reasons=["binding_mismatch"])


def test_the_policy_decides(hub, alice):
    assert refusal(Exchange(hub, alice, "production").submit()) == (403, "simulated_root")
    assert refusal(Exchange(hub, alice, "snp", "simulated-tdx").submit()) == (403, "platform_not_allowed")


def test_a_partners_own_policy_narrows_every_agent(hub):
    partner = hub.admit(*EVERY_AGENT)
    earlier = Exchange(hub, partner).attested()
    hub.admit(*EVERY_AGENT, options=("--attestation", "other"), again=partner)
    assert refusal(Exchange(hub, partner).submit()) == (403, "measurement_mismatch")
    assert attempt(earlier) == (401, "attestation_wrong_policy")
    assert attempt(partner, "plain") == (401, "attestation_required")
    assert attempt(hub.admit("plain", again=partner), "plain") == (401, "attestation_required")
    assert (
        state(hub.admit("plain", options=("--no-attestation",), again=partner).send("plain")) == "COMPLETED"
    )


def test_damaged_evidence_is_refused_with_its_cause(hub, alice):
    exchange = Exchange(hub, alice)
    report = base64.b64decode(exchange.body["evidence"]["report"])
    exchange.body["evidence"]["report"] = base64.b64encode(report[:700]).decode()
    assert refusal(exchange.submit()) == (403, "evidence_malformed")
    exchange.body = {"nonce": "n"}
    assert refusal(exchange.submit()) == (400, "invalid_evidence")


def test_a_stream_ends_with_its_proof_and_the_cli_attests_again(new_hub, gated, api):
    hub = new_hub(f'attestation_lifetime = "6s"\n{gated}attestation = "trial"\n{TRIAL}').start()
    alice = hub.admit("gated")
    script = "echo before; curl -s $GATE >/dev/null; echo after"
    *_, last = Exchange(hub, alice, "gated").attested().stream("gated", message=message(script))
    assert last["error"]["data"][0]["metadata"]["code"] == "attestation_expired"

    call = hub.spawn("call", f"{hub.url}/agents/gated/", script, *alice.flags, "--attest", "simulated")
    assert ["attested" in call.stderr.readline() for _ in range(2)] == [True, True]
    api.open.set()
    assert call.communicate()[0] == "before\nafter\n" and call.returncode == 0
