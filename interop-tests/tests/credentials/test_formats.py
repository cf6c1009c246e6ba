"""Credentials and presentations from other people's libraries, and the hub's own checked by them."""

import base64
import json
import time

import pytest

from harness import peers
from harness.hub import eventually
from harness.partner import HTTP, Caller, Key, output, presenting
from harness.peers import Signer
from harness.website import attempt

PRESENTATION = "urn:lazaret:token-type:presentation"


@pytest.fixture
def trusted(hub, site):
    def make(curve="Ed25519", method="web"):
        issuer = Signer.new(curve, "key" if method == "web" else method)
        if method == "web":
            did, path = site.new_did()
            issuer = issuer.known_as(f"{did}#signing")
            site.pages[path] = issuer.document
        hub.cli("issuer", "trust", issuer.did, "--agent", "echo", "shell")
        return issuer

    return make


def holding(hub, key, credential):
    return Caller(hub.url, presenting(credential), [key])


def integrity(suite, version="2.0"):
    return lambda issuer, holder, hub: peers.bazaar_issue(
        issuer, peers.credential(issuer.did, holder.did, hub, ["echo"], version=version), suite
    )


def jwt_vc(issuer, holder, hub):
    return peers.jwt_vc_issue(issuer, peers.credential(issuer.did, holder.did, hub, ["echo"], version="1.1"))


def vc_jose(issuer, holder, hub):
    unsigned = peers.credential(issuer.did, holder.did, hub, ["echo"])
    return peers.jose_sign(issuer, unsigned | {"nbf": time.time() - 0.5})


def sd_jwt(issuer, holder, hub):
    issued = peers.sd_jwt_issue(
        issuer, holder, hub, ["echo", "shell"], disclosable={"agents": {"_sd": [0, 1]}}
    )
    return peers.sd_jwt_present(holder, issued, {"agents": {"0": True}})


def widened(credential):
    """The same signature, over a grant of `shell`."""
    if isinstance(credential, dict):
        return json.loads(json.dumps(credential).replace('"echo"', '"shell"'))
    separator = "~" if "~" in credential else "."
    parts = credential.split(separator)
    changed = base64.urlsafe_b64decode(parts[1] + "==").replace(b'"echo"', b'"shell"')
    parts[1] = base64.urlsafe_b64encode(changed).decode().rstrip("=")
    return separator.join(parts)


@pytest.mark.parametrize(
    ("issue", "curve", "method", "name"),
    [
        (integrity("eddsa-jcs-2022"), "Ed25519", "web", "eddsa-jcs-2022"),
        (integrity("eddsa-jcs-2022", "1.1"), "Ed25519", "key", "eddsa-jcs-2022"),
        (integrity("eddsa-rdfc-2022"), "Ed25519", "key", "eddsa-rdfc-2022"),
        (integrity("eddsa-rdfc-2022", "1.1"), "Ed25519", "web", "eddsa-rdfc-2022"),
        (integrity("ecdsa-rdfc-2019"), "P-256", "web", "ecdsa-rdfc-2019"),
        (integrity("ecdsa-rdfc-2019"), "P-384", "key", "ecdsa-rdfc-2019"),
        (jwt_vc, "Ed25519", "key", "jwt"),
        (jwt_vc, "secp256k1", "web", "jwt"),
        (jwt_vc, "P-256", "jwk", "jwt"),
        (vc_jose, "P-384", "web", "vc+jwt"),
        (sd_jwt, "P-256", "web", "dc+sd-jwt"),
        (sd_jwt, "Ed25519", "jwk", "dc+sd-jwt"),
    ],
)
def test_a_credential_from_a_stock_library_is_admitted_for_what_it_signed(
    hub, site, trusted, issue, curve, method, name
):
    issuer, key_file = trusted(curve, method), hub.folder / f"{time.monotonic_ns()}.pem"
    hub.cli("id", "new", key_file)
    key = Key(key_file)
    credential = issue(issuer, Signer.of(key.private), hub.did)
    assert output(holding(hub, key, credential).send("echo", "hi")) == "hi"
    assert attempt(holding(hub, key, credential), "shell") == "agent_not_granted"
    assert attempt(holding(hub, Key(), credential)) == "holder_signature_required"
    assert attempt(holding(hub, key, widened(credential)), "shell") in ("invalid_proof", "invalid_credential")

    file = hub.write("held", credential if isinstance(credential, str) else json.dumps(credential, indent=4))
    assert (
        hub.cli("call", f"{hub.url}/agents/echo/", "hi", "--key", key_file, "--credential", file).stdout
        == "hi"
    )
    report = hub.cli(
        "credential",
        "verify",
        file,
        "--ca",
        site.ca,
        "--allow-private",
        "127.0.0.1",
        "--allow-private",
        "::1",
        "--json",
    )
    assert [(link["claims"]["format"], link["verdict"]) for link in json.loads(report.stdout)["links"]] == [
        (name, "good")
    ]


def test_a_jwt_may_be_sent_as_it_is(hub, trusted):
    key = Key()
    assert (
        attempt(Caller(hub.url, {"lazaret-credential": jwt_vc(trusted(), key, hub.did)}, [key])) == "admitted"
    )


def test_digital_bazaar_verifies_the_hubs_credential_and_sees_it_revoked(hub):
    partner, other = hub.admit("echo"), hub.admit("echo")

    def verdict(credential):
        return peers.bazaar_verify(
            credential, HTTP.get(credential["credentialStatus"]["statusListCredential"]).json()
        )

    assert verdict(partner.credential) == peers.Verdict(True, False, [])
    assert not verdict(widened(partner.credential)).verified
    hub.cli("partner", "revoke", partner.did)
    assert verdict(partner.credential).flagged and not verdict(other.credential).flagged
    assert [HTTP.get(f"{hub.url}/status/{name}").status_code for name in ("1-1", "2-0", "x")] == [404] * 3


def test_the_issuer_must_control_the_key_and_list_it_for_assertions(hub, site, trusted):
    issuer, key, stranger = trusted(), Key(), Signer.new()
    unsigned = peers.credential(issuer.did, key.did, hub.did, ["echo"])
    assert attempt(holding(hub, key, peers.jose_sign(stranger, unsigned))) == "invalid_proof"
    assert (
        attempt(holding(hub, key, peers.jose_sign(stranger.known_as(issuer.kid), unsigned)))
        == "invalid_proof"
    )

    login_only = trusted()
    site.pages[f"/{login_only.did.rsplit(':')[-1]}/did.json"]["assertionMethod"] = []
    signed = peers.jose_sign(login_only, unsigned | {"issuer": login_only.did})
    assert attempt(holding(hub, key, signed)) == "invalid_verification_method"


def test_with_two_keys_a_jwt_must_say_which(hub, site, trusted):
    key, verdicts = Key(), []
    for more in [], [{"id": "#second", "type": "Multikey", "publicKeyMultibase": Signer.new().multibase}]:
        issuer = trusted()
        site.pages[f"/{issuer.did.rsplit(':')[-1]}/did.json"]["assertionMethod"] += more
        unnamed = Signer(issuer.jwk, issuer.did, "", issuer.multibase)
        verdicts.append(attempt(holding(hub, key, vc_jose(unnamed, key, hub.did))))
    assert verdicts == ["admitted", "invalid_verification_method"]


def test_no_context_is_fetched_and_a_repeated_key_is_refused(hub, site, trusted):
    issuer, key = trusted(method="key"), Key()
    credential = integrity("eddsa-rdfc-2022")(issuer, key, hub.did)
    site.pages["/context"] = {"@context": {}}
    remote = credential | {"@context": [*credential["@context"], f"{site.url}/context"]}
    assert attempt(holding(hub, key, remote)) == "invalid_proof" and site.fetches("/context") == 0

    twice = json.dumps(credential).replace('"agents":', '"agents": ["shell"], "agents":')
    caller = Caller(hub.url, {"lazaret-credential": base64.urlsafe_b64encode(twice.encode()).decode()}, [key])
    assert "appears twice" in caller.rpc("echo", "ListTasks").json()["error"]["message"]


@pytest.mark.parametrize("suite", ["eddsa-jcs-2022", "eddsa-rdfc-2022"])
def test_digital_bazaars_status_list_revokes_by_its_first_bit(hub, site, trusted, suite):
    issuer, key, path = trusted(), Key(), f"/{suite}"
    first, eighth = (
        holding(
            hub,
            key,
            peers.bazaar_issue(
                issuer,
                peers.credential(issuer.did, key.did, hub.did, ["echo"], status=(site.url + path, index)),
            ),
        )
        for index in (0, 7)
    )
    site.pages[path] = peers.bazaar_status_list(issuer, site.url + path, [0], suite)
    assert (attempt(first), attempt(eighth)) == ("credential_revoked", "admitted")


def test_a_token_status_list_suspends_and_restores_an_sd_jwt(hub, site, trusted):
    issuer, key, url = trusted(), Key(), f"{site.url}/tokens"
    caller = holding(
        hub, key, peers.sd_jwt_issue(issuer, Signer.of(key.private), hub.did, ["echo"], status=(url, 5))
    )
    for status, expected in (2, "credential_suspended"), (0, "admitted"), (1, "credential_revoked"):
        site.pages["/tokens"] = peers.token_status_list(issuer, url, {5: status}).encode()
        eventually(lambda expected=expected: attempt(caller) == expected)


def redeem(hub, presentation):
    text = presentation if isinstance(presentation, str) else json.dumps(presentation)
    form = {"grant_type": "urn:ietf:params:oauth:grant-type:token-exchange", "subject_token": text}
    answer = HTTP.post(f"{hub.url}/token", data=form | {"subject_token_type": PRESENTATION}).json()
    return answer.get("code") or attempt(
        Caller(hub.url, {"authorization": f"Bearer {answer['access_token']}"})
    )


def present_integrity(issuer, holder, hub):
    credential = integrity("eddsa-rdfc-2022")(issuer, holder, hub)
    return lambda signer, *audience: peers.bazaar_present(signer, [credential], *audience, "ecdsa-rdfc-2019")


def present_jwt(issuer, holder, hub):
    credential = jwt_vc(issuer, holder, hub)
    return lambda signer, *audience: peers.jwt_vc_present(signer, [credential], *audience)


def present_sd_jwt(issuer, holder, hub):
    issued = peers.sd_jwt_issue(issuer, holder, hub, ["echo"])
    return lambda signer, *audience: peers.sd_jwt_present(signer, issued, {}, *audience)


@pytest.mark.parametrize("prepare", [present_integrity, present_jwt, present_sd_jwt])
def test_a_presentation_counts_once_from_its_holder_for_this_hub(hub, new_hub, trusted, prepare):
    holder = Signer.new("P-256")
    present = prepare(trusted(), holder, hub.did)
    asked, foreign = (HTTP.post(f"{one.url}/challenge").json() for one in (hub, new_hub().start()))
    challenge, domain = asked["challenge"], asked["domain"]
    assert (
        redeem(hub, present(Signer.new("P-256").known_as(holder.kid), challenge, domain))
        == "invalid_presentation"
    )
    assert redeem(hub, present(holder, challenge, foreign["domain"])) == "invalid_presentation"
    assert redeem(hub, present(holder, foreign["challenge"], domain)) == "invalid_challenge"
    assert redeem(hub, present(holder, challenge, domain)) == "admitted"
    assert redeem(hub, present(holder, challenge, hub.did)) == "signature_replayed"


def test_a_presentation_is_worth_no_more_than_its_credential(hub, trusted):
    holder, issuer = Signer.new(), trusted()
    for signer, code in (
        (Signer.new(), "untrusted_issuer"),
        (Signer.new().known_as(issuer.kid), "invalid_proof"),
    ):
        challenge = HTTP.post(f"{hub.url}/challenge").json()["challenge"]
        assert redeem(hub, present_jwt(signer, holder, hub.did)(holder, challenge, hub.url)) == code
