"""Partners with every kind of DID and key. Web DIDs are served over HTTPS on loopback."""

import base64
import concurrent.futures
import json

import base58
import jwt
import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from harness.hub import TRIAL, eventually
from harness.partner import HTTP, Caller, Key, envelope, presenting, refusal
from harness.upstream import certificates
from harness.website import Website, attempt

AGENTS = f"""
[agents]
echo = {{ description = "Echo.", command = ["cat"] }}
guarded = {{ description = "Echo.", command = ["cat"], attestation = "trial" }}
{TRIAL}
"""


@pytest.fixture
def site(tmp_path):
    with Website(certificates(tmp_path)) as server:
        yield server


@pytest.fixture
def start(new_hub, site):
    def started(settings='allow_private_untrusted = ["127.0.0.1", "::1"]'):
        return new_hub(f'ca_files = ["{site.ca}"]\n{settings}\n{AGENTS}').start()

    return started


def admit(hub, did):
    return json.loads(hub.cli("partner", "admit", did, "--agent", "echo", "guarded").stdout)


def publish(hub, site, *options):
    """A new partner with a document from `lazaret id document`, and that document."""
    key_file = hub.folder / f"{len(site.pages)}.pem"
    hub.cli("id", "new", key_file)
    made = hub.cli("id", "document", key_file, f"localhost:{site.port}/{len(site.pages)}", *options)
    document = site.pages[made.stderr.split(site.url)[1].split(",")[0]] = json.loads(made.stdout)
    key, credential = Key(key_file), admit(hub, document["id"])
    key.id = f"{document['id']}#key-1"
    partner = Caller(hub.url, presenting(credential), [key])
    partner.flags = ("--key", key_file, "--credential", hub.write("credential.json", json.dumps(credential)))
    return partner, document


@pytest.mark.parametrize("options", [(), ("--wba",)])
def test_a_web_did_calls_attests_and_is_fetched_once(start, site, options):
    hub = start()
    partner, document = publish(hub, site, *options)
    site.open.clear()
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        together = pool.map(attempt, [partner] * 6)
        eventually(lambda: site.seen)
        site.open.set()
        assert set(together) == {"admitted"}
    assert (
        hub.cli("call", f"{hub.url}/agents/guarded/", "hi", *partner.flags, "--attest", "simulated").stdout
        == "hi"
    )
    assert hub.log(kind="admission")[0]["caller"]["subject"] == document["id"] and len(site.seen) == 1


def test_a_new_key_is_found_and_the_old_one_stops(start, site):
    hub = start()
    partner, document = publish(hub, site)
    assert attempt(partner) == "admitted"
    new_file = hub.folder / "new.pem"
    multibase = hub.cli("id", "new", new_file).stdout.strip().removeprefix("did:key:")
    document["authentication"] = [{"id": "#second", "type": "Multikey", "publicKeyMultibase": multibase}]
    call = ("token", hub.url, "--key", new_file, *partner.flags[2:], "--key-id", "second")
    eventually(lambda: hub.cli(*call, status=None).returncode == 0)
    assert attempt(partner) == "invalid_verification_method"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"deactivated": True}, "did_deactivated"),
        ({"deactivated": True, "successorDid": "did:web:next.example"}, "did_superseded"),
        ({"id": "did:web:other.example"}, "invalid_did_document"),
        ({"padding": "x" * 70_000}, "did_unresolvable"),
        (None, "did_unresolvable"),
    ],
)
def test_a_document_that_goes_bad_stops_its_partner_once_the_cache_runs_out(start, site, change, code):
    partner, document = publish(
        start('allow_private_untrusted = ["127.0.0.1", "::1"]\ndid_cache = "1s"'), site
    )
    assert attempt(partner) == "admitted"
    document.update(change) if change else site.pages.clear()
    eventually(lambda: attempt(partner) == code)


def test_a_document_counts_only_at_its_own_url(start, site):
    partner, document = publish(start(), site)
    site.pages = dict.fromkeys(site.pages, "/uploads/did.json") | {"/uploads/did.json": document}
    assert attempt(partner) == "did_unresolvable"


def test_only_a_partner_in_good_standing_makes_the_hub_fetch(start, site):
    hub = start()
    revoked, document = publish(hub, site)
    hub.cli("partner", "revoke", document["id"])
    assert attempt(revoked) == "credential_revoked"
    assert attempt(Caller(hub.url, keys=revoked.keys)) == "credential_revoked"
    assert attempt(hub.admit("echo").changed(keys=revoked.keys)) == "invalid_did"
    assert site.seen == []


def test_resolution_goes_through_the_guard_and_checks_the_certificate(start, new_hub, site):
    private = start('allow_private = ["127.0.0.1", "::1"]')
    unknown_ca = new_hub(f'allow_private_untrusted = ["127.0.0.1", "::1"]\n{AGENTS}').start()
    for hub, cause in (private, "private_address"), (unknown_ca, "certificate_not_trusted"):
        assert cause in publish(hub, site)[0].rpc("echo", "ListTasks").json()["error"]["message"]
    assert site.seen == []


CURVES = {
    "ES256": (ec.SECP256R1(), hashes.SHA256(), b"\x80\x24"),
    "ES384": (ec.SECP384R1(), hashes.SHA384(), b"\x81\x24"),
    "ES256K": (ec.SECP256K1(), hashes.SHA256(), b"\xe7\x01"),
}


@pytest.mark.parametrize("method", ["key", "jwk"])
@pytest.mark.parametrize("algorithm", CURVES)
def test_an_ecdsa_partner_is_admitted_and_cannot_replay_by_flipping_s(hub, method, algorithm):
    curve, digest, multicodec = CURVES[algorithm]
    private, size = ec.generate_private_key(curve), curve.key_size // 8
    point = private.public_key().public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
    )
    name = fragment = "z" + base58.b58encode(multicodec + point).decode()
    if method == "jwk":
        jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(private.public_key())
        name, fragment = base64.urlsafe_b64encode(jwk.encode()).decode().rstrip("="), "0"
    credential = json.loads(hub.cli("partner", "admit", f"did:{method}:{name}", "--agent", "echo").stdout)

    # The library signs with Ed25519, for its headers. The signature is then made again.
    stand_in = Key()
    stand_in.id = f"did:{method}:{name}#{fragment}"
    request = Caller(hub.url, presenting(credential), [stand_in]).request(
        "/agents/echo/", envelope("ListTasks", {}), include_alg=False
    )
    assert refusal(HTTP.send(request))[1] == "invalid_signature"
    label, parameters = request.headers["signature-input"].split("=", 1)
    values = {"@method": "POST", "@target-uri": request.url, **request.headers}
    covered = parameters[1:].split(")")[0].replace('"', "").split()
    base = "".join(f'"{name}": {values[name]}\n' for name in covered) + f'"@signature-params": {parameters}'
    r, s = utils.decode_dss_signature(private.sign(base.encode(), ec.ECDSA(digest)))

    def send(s):
        request.headers["signature"] = (
            f"{label}=:{base64.b64encode(r.to_bytes(size) + s.to_bytes(size)).decode()}:"
        )
        return HTTP.send(request)

    assert "result" in send(s).json()
    assert refusal(send(curve.group_order - s))[1] == "signature_replayed"
