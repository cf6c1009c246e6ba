"""GPUs, clouds' tokens and dated policies, through the hub."""

import base64
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from harness.attesting import Exchange
from harness.hub import TRIAL, eventually
from harness.partner import refusal, state
from harness.vendors import CRL, Nvidia, Vendors, moment, rated

GUARDED = '[agents.guarded]\ndescription = "Echo."\ncommand = ["cat"]\nattestation = "trial"\n'
GPU = f"""{GUARDED}{TRIAL}
[attestation.trial.gpu]
architectures = ["hopper"]
modes = ["spt"]
min_driver = "580.1"
min_vbios = ["96.00.00.00.00"]
"""
GOOGLE = "https://www.googleapis.com/service_accounts/v1/metadata/jwk/signer@confidentialspace-sign.iam.gserviceaccount.com"
IMAGE = "sha256:" + "ab" * 32


@pytest.fixture
def nvidia():
    with Nvidia() as server:
        yield server


def call(hub, partner, platform="simulated-gpu", status=0):
    return hub.cli(
        "call", f"{hub.url}/agents/guarded/", "hi", *partner.flags, "--attest", platform, status=status
    )


def nvidias(hub):
    return [
        item for item in json.loads(hub.cli("collateral", "list", "--json").stdout) if "nvidia" in item["key"]
    ]


def test_a_gpu_is_demanded_and_the_hub_asks_nvidia_itself(new_hub, nvidia):
    hub = new_hub(nvidia.config + GPU).start()
    partner = hub.admit("guarded")
    assert "gpu_not_allowed" in call(hub, partner, "simulated", status=1).stderr
    assert call(hub, partner).stdout == "hi"
    assert len(nvidia.seen) - nvidia.fetches(CRL) == len(nvidias(hub)) == 2 + len(nvidia.known)

    export = hub.write("export.json", hub.cli("collateral", "export").stdout)
    isolated = new_hub(f"[collateral]\noffline = true\n{GPU}")
    isolated.cli("collateral", "import", export)
    assert [item["key"] for item in nvidias(isolated)] == [item["key"] for item in nvidias(hub)]
    hub.kill()
    assert call(hub.start(), partner).stdout == "hi" and len(nvidia.seen) == len(nvidias(hub)) + 1


def test_a_revoked_gpu_is_refused_whatever_status_it_brings(new_hub, nvidia):
    hub = new_hub(f'{nvidia.config}refresh = "1s"\n{GPU}').start()
    partner = hub.admit("guarded")
    assert call(hub, partner).stdout == "hi"
    nvidia.revoked, before = True, len(hub.log(kind="collateral_stored", source="vendor"))
    eventually(lambda: len(hub.log(kind="collateral_stored", source="vendor")) > before + len(nvidia.known))
    assert "certificate_revoked" in call(hub, partner, status=1).stderr


def test_a_partner_that_has_spent_its_fetches_cannot_pass_on_its_own_status(new_hub, nvidia):
    hub, nvidia.revoked = new_hub(nvidia.config + GPU).start(), True
    partner = hub.admit("guarded")
    exchange = Exchange(hub, partner)
    report = bytearray(base64.b64decode(exchange.body["evidence"]["report"]))
    for chip in range(60):
        report[0x1A0] = chip
        exchange.body["evidence"] |= {"report": base64.b64encode(report).decode(), "collateral": []}
        exchange.body["nonce"] = partner.post(f"{exchange.path}/challenge").json()["nonce"]
        assert refusal(exchange.submit()) == (503, "collateral_unavailable")
    assert "too many fetches" in call(hub, partner, status=1).stderr


def test_a_status_for_another_nonce_is_not_kept(new_hub, nvidia):
    hub, nvidia.repeats_nonce = new_hub(nvidia.config), False
    sample = hub.write("sample", hub.cli("attest", "collect", "--platform", "simulated-gpu").stdout)
    assert "nonce" in hub.cli("collateral", "fetch", sample, status=1).stderr and len(nvidias(hub)) == 2


def test_a_token_is_checked_by_its_clouds_keys_and_marked_as_trusting_it(new_hub):
    old, new = (rsa.generate_private_key(65537, 2048) for _ in range(2))

    def serve(key, kid):
        jwk = jwt.algorithms.RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": kid}
        vendors.pages["/keys"] = json.dumps({"keys": [jwk]}).encode(), {}

    def exchange(key, kid, kind="confidential-space", **change):
        made, now = Exchange(hub, partner), int(time.time())
        data = base64.b64decode(made.body["evidence"]["report"])[0x50:0x90]
        claims = {
            "iss": "https://confidentialcomputing.googleapis.com",
            "aud": "lazaret/attestation/v1",
            "nbf": now,
            "exp": now + 200,
            "eat_nonce": base64.urlsafe_b64encode(data).decode().rstrip("="),
            "dbgstat": "disabled-since-boot",
            "hwmodel": "GCP_INTEL_TDX",
            "swname": "CONFIDENTIAL_SPACE",
            "secboot": True,
            "submods": {
                "confidential_space": {"support_attributes": ["STABLE"]},
                "container": {"image_digest": IMAGE},
                "gce": {"project_id": "acme"},
            },
        }
        token, made.ends = jwt.encode(claims | change, key, "RS256", {"kid": kid}), now + 200
        made.body["evidence"] = {
            "version": 1,
            "kind": kind,
            "report": base64.b64encode(token.encode()).decode(),
        }
        return made

    with Vendors() as vendors:
        serve(old, "old")
        table = f'[attestation.trial.confidential_space]\nimages = ["{IMAGE}"]\nhardware = ["GCP_INTEL_TDX"]'
        hub = new_hub(
            f'{vendors.config}offline = true\ncloud_keys."{GOOGLE}" = "{vendors.url}/keys"\n{GUARDED}{table}'
        ).start()
        partner = hub.admit("guarded")
        good = exchange(old, "old")
        assert state(good.attested().send("guarded")) == "COMPLETED"
        ear, [entry] = jwt.decode(good.token, options={"verify_signature": False}), hub.log(kind="appraisal")
        assert (ear["trusting"], ear["measured"], ear["exp"]) == ("google", "workload", good.ends)
        assert (entry["trusting"], entry["measured"], entry["measurement"]) == ("google", "workload", IMAGE)

        assert refusal(exchange(new, "old").submit()) == (403, "cloud_token")
        assert refusal(exchange(old, "old", eat_nonce="A" * 86).submit()) == (403, "binding_mismatch")
        assert refusal(exchange(old, "old", "maa", iss=vendors.url).submit()) == (403, "platform_not_allowed")
        assert len(vendors.seen) == 1
        serve(new, "new")
        # Slowly, since each try takes one of the caller's 600 nonces a minute.
        eventually(lambda: exchange(new, "new").submit().is_success or time.sleep(0.5))


def test_a_grace_period_bounds_the_token_and_the_operator_is_warned(new_hub):
    until = moment(300)
    grace = f'tdx.accept_statuses = [{{ status = "OutOfDate", until = {until:%FT%TZ} }}]\nroots ='
    hub = new_hub(GUARDED + TRIAL.replace("roots =", grace)).start()
    hub.once_said("the grace period for the TDX status OutOfDate ends")
    exchange = Exchange(hub, hub.admit("guarded"), platform="simulated-tdx")
    [intel] = (json.loads(base64.b64decode(file)) for file in exchange.body["evidence"]["collateral"])
    lagging = json.dumps(rated(intel, -5, status="OutOfDate")).encode()
    exchange.body["evidence"]["collateral"] = [base64.b64encode(lagging).decode()]
    result = exchange.submit().json()
    assert (result["expires"], result["measured"]) == (f"{until:%FT%TZ}", "boot")
    hub.once_said("was accepted, but a grace period runs")
