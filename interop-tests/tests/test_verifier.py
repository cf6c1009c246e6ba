"""One hub appraises for others, and another takes its word."""

import json
import time

import jwt
import pytest

from harness import peers
from harness.attesting import Exchange
from harness.hub import TRIAL
from harness.partner import HTTP, Key, message, refusal, state

AGENTS = f"""
[agents]
guarded = {{ description = "Echo.", command = ["cat"], attestation = "trial" }}
production = {{ description = "Echo.", command = ["cat"], attestation = "production" }}
other = {{ description = "Echo.", command = ["cat"], attestation = "other" }}
gpu = {{ description = "Echo.", command = ["cat"], attestation = "gpu" }}

[attestation]
production = {{ snp.measurements = ["{"ab" * 48}"] }}
other = {{ roots = ["simulated"], snp.measurements = ["{"ab" * 48}"] }}

[attestation.gpu]
roots = ["simulated"]
snp.measurements = ["{"ab" * 48}"]
gpu = {{ architectures = ["hopper"], modes = ["spt"], min_driver = "580.1", min_vbios = ["96.00.00.00.00"] }}
{TRIAL}
"""


@pytest.fixture(scope="module")
def verifier(module_hub):
    return module_hub(f'appraise_for_others = ["trial"]\n{AGENTS}').start()


def trusting(verifier, keys=""):
    about = HTTP.get(f"{verifier.url}/verifier").json()
    id = about["policies"]["trial"]
    trust = f'issuer = "{about["issuer"]}"\nkeys = "{about["keys"]}"\n'
    trust += f'policies = {{ trial = "{id}", production = "{id}", gpu = "{id}" }}'
    return f'allow_private = ["127.0.0.1:{verifier.port}"]\n[verifiers.acme]\n{trust}\n{keys}\n{AGENTS}'


@pytest.fixture(scope="module")
def hub(module_hub, verifier):
    return module_hub(trusting(verifier)).start()


class Passport:
    """A partner of both hubs, with the verifier's token for the other."""

    def __init__(self, verifier, hub):
        there = verifier.admit("guarded")
        here = hub.admit("guarded", "production", "other", "gpu", again=there)
        exchange = Exchange(verifier, there, path="/verifier")
        exchange.body |= {"policy": "trial", "audience": hub.did}
        self.token, self.tee, self.did = exchange.submit().json()["token"], exchange.tee, here.did
        self.caller = here.changed(keys=[here.key, self.tee])

    def show(self, token=None, agent="guarded", caller=None):
        body = json.dumps({"token": token or self.token}).encode()
        return (caller or self.caller).post(f"/agents/{agent}/attestation/token", body)


def test_an_independent_library_verifies_the_token_and_another_hub_admits_by_it(verifier, hub):
    passport, keys = Passport(verifier, hub), f"{verifier.url}/verifier/jwks.json"
    ear = peers.jose_verify(passport.token, keys, issuer=verifier.did, audience=hub.did, typ="eat+jwt")
    assert (ear["sub"], ear["cnf"], ear["simulated"]) == (passport.did, {"kid": passport.tee.id}, True)
    assert verifier.log(hash=ear["lazaret_entry"])[0]["audience"] == hub.did
    with pytest.raises(peers.PeerError):
        peers.jose_verify(passport.token, f"{verifier.url}/.well-known/jwks.json")

    result = passport.show().json()
    task = passport.caller.changed({"lazaret-attestation": result["token"]}).send("guarded")
    assert state(task) == "COMPLETED" and (result["trusting"], result["simulated"]) == ("verifier:acme", True)
    [appraisal] = hub.log(hash=hub.log(task=task["id"], simulated=True)[0]["appraisal"])
    assert appraisal["trusting"] == "verifier:acme"


def test_a_token_for_another_audience_opens_nothing_at_its_own_verifier(verifier):
    partner = verifier.admit("guarded")
    exchange = Exchange(verifier, partner, path="/verifier")
    exchange.body |= {"policy": "trial", "audience": "https://elsewhere.example"}
    assert refusal(exchange.attested().rpc("guarded", "SendMessage", message=message())) == (
        401,
        "invalid_attestation",
    )


def test_the_verifier_offers_only_its_listed_policies_to_evidence_for_its_nonce(verifier):
    partner = verifier.admit("guarded")
    for policy, bound, code in (
        ("other", {}, "unknown_policy"),
        ("trial", {"nonce": "old"}, "binding_mismatch"),
    ):
        exchange = Exchange(verifier, partner, path="/verifier", **bound)
        exchange.body |= {"policy": policy, "audience": "x"}
        assert refusal(exchange.submit()) == (403, code)


def test_every_claim_of_a_verifiers_token_is_checked(verifier, hub):
    passport, key = Passport(verifier, hub), Key(verifier.folder / ".lazaret/keys/ear.pem")
    claims = jwt.decode(passport.token, options={"verify_signature": False})
    cpu = claims["submods"]["cpu"]

    def outcome(change, signer=key, agent="guarded"):
        response = passport.show(jwt.encode(claims | change, signer.private, "EdDSA", {"kid": key.id}), agent)
        return "admitted" if response.is_success else refusal(response)[1]

    hardware = {"simulated": False, "submods": {"cpu": cpu | {"ear_status": "affirming"}}}
    dotted = {
        "cpu": {"ear.status": "affirming", "ear.appraisal-policy-id": cpu["ear_appraisal_policy_ids"][0]}
    }
    assert (
        outcome({})
        == outcome(hardware, agent="production")
        == outcome({"submods": dotted, "aud": [hub.url]})
        == "admitted"
    )
    assert outcome({}, Key()) == "invalid_attestation"
    assert outcome({}, agent="production") == "simulated_root"
    assert outcome({}, agent="other") == "attestation_wrong_policy"
    for change, code in [
        ({"iss": Key().did}, "untrusted_verifier"),
        ({"aud": verifier.did}, "attestation_wrong_audience"),
        ({"sub": Key().did}, "attestation_wrong_caller"),
        ({"cnf": {"kid": Key().id}}, "attested_key_required"),
        ({"cnf": {"kid": passport.caller.keys[0].id}}, "attested_key_required"),
        ({"exp": claims["iat"]}, "attestation_expired"),
        ({"iat": claims["iat"] - 3600}, "attestation_expired"),
        ({"eat_profile": "another"}, "invalid_attestation"),
        ({"simulated": False}, "evidence_rejected"),
        ({"submods": {"cpu": cpu, "gpu": {"ear_status": "contraindicated"}}}, "evidence_rejected"),
        ({"submods": {"cpu": cpu | {"ear_appraisal_policy_ids": ["laxer"]}}}, "attestation_wrong_policy"),
        ({"submods": {}}, "attestation_wrong_policy"),
        ({"measured": "firmware"}, "measured_too_little"),
        ({"measured": "something"}, "measured_too_little"),
    ]:
        assert outcome(change) == code, change

    soon = int(time.time()) + 100
    brief = passport.show(jwt.encode(claims | {"exp": soon}, key.private, "EdDSA", {"kid": key.id})).json()
    assert jwt.decode(brief["token"], options={"verify_signature": False})["exp"] == soon


def test_only_the_named_submodules_vouch_for_the_cpu_and_for_gpus(verifier, hub, new_hub):
    key = Key(verifier.folder / ".lazaret/keys/ear.pem")

    def outcome(agent, **submods):
        token = jwt.encode(claims | {"submods": submods}, key.private, "EdDSA", {"kid": key.id})
        response = passport.show(token, agent)
        return "admitted" if response.is_success else refusal(response)[1]

    passport = Passport(verifier, hub)
    claims = jwt.decode(passport.token, options={"verify_signature": False})
    good = claims["submods"]["cpu"]
    assert outcome("guarded", gpu0=good) == "attestation_wrong_policy"
    assert outcome("gpu", cpu=good) == outcome("gpu", cpu=good, gpu0=good) == "gpu_not_allowed"
    assert outcome("gpu", cpu=good | {"ear_attester_claims": {"gpus": [{}]}}) == "admitted"

    named = new_hub(trusting(verifier, 'cpu_submodule = "cpu0"\ngpu_submodules = ["gpu0"]')).start()
    passport = Passport(verifier, named)
    claims = jwt.decode(passport.token, options={"verify_signature": False})
    laxer = good | {"ear_appraisal_policy_ids": ["laxer"]}
    assert outcome("guarded", cpu0=good) == outcome("gpu", cpu0=good, gpu0=good) == "admitted"
    assert outcome("gpu", cpu0=good) == outcome("gpu", cpu0=good, gpu0=laxer) == "gpu_not_allowed"
    assert outcome("gpu", cpu0=laxer, gpu0=good) == "attestation_wrong_policy"
    both = new_hub(trusting(verifier, 'gpu_submodules = ["cpu"]'))
    assert "cannot vouch for a GPU" in both.cli("serve", status=2).stderr
