"""SPIFFE SVIDs and client certificates, and one partner that calls in every way."""

import dataclasses
import json
import ssl

import grpc
import httpx
import pytest
import stock
from a2a.types import a2a_pb2, a2a_pb2_grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from google.protobuf.json_format import ParseDict

from harness.hub import AGENTS, eventually
from harness.partner import Caller, Key, message, output, refusal, state
from harness.providers import (
    ADMITTED,
    DAY,
    Certificate,
    Issuer,
    TlsCaller,
    TokenKey,
    attempt,
    claims_of,
    hold,
    key_set,
    pem,
)
from harness.upstream import certificates

MESH, PKI, ROOT = Certificate.root(), Certificate.root(), Certificate.root("Root")
SVIDS, X509_ONLY, OIDC = TokenKey(), TokenKey(), TokenKey()
WORKLOAD, HOST = "spiffe://acme.example/agents/one", "one.acme.example"
BAD_CERTIFICATE, BAD_TOKEN = (401, "invalid_certificate"), (401, "invalid_token")
REVOKED, UNLISTED = (401, "certificate_revoked"), (403, "subject_not_allowed")
EXCHANGE = {
    "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
    "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
}
BASE = f"""
tls = {{ certificate = "server.pem", key = "server.key" }}
allow_private = ["127.0.0.1"]
{AGENTS}
"""
PROVIDERS = """
[providers.corp]
oidc = "https://corp.invalid"
keys = "keys.json"
claims.scope = "call"
subjects = ["*"]
agents = ["echo"]
{corp}

[providers.mesh]
spiffe = "acme.example"
keys = "bundle.json"
client_ca = "mesh.pem"
subjects = ["spiffe://acme.example/agents/*"]
agents = ["echo", "shell"]
{mesh}

[providers.pki]
client_ca = "pki.pem"
subjects = ["one.acme.example", "CN=batch", "urn:acme:*"]
agents = ["echo"]
{pki}
"""


def started(make, providers):
    hub = make(BASE + providers)
    certificates(hub.folder)
    hub.write("keys.json", key_set(OIDC.listed()))
    hub.write("bundle.json", key_set(SVIDS.listed("jwt-svid"), X509_ONLY.listed("x509-svid")))
    hub.write("mesh.pem", MESH.chain)
    hub.write("pki.pem", PKI.chain)
    return hub.start()


@pytest.fixture(scope="module")
def hub(module_hub):
    return started(module_hub, PROVIDERS.format(corp="", mesh="", pki=""))


@pytest.fixture(scope="module")
def edited(module_hub):
    """A hub whose providers each test sets as it likes."""
    hub = started(module_hub, "")

    def set_providers(providers):
        hub.configure(BASE + providers)
        hub.cli("reload")
        return hub

    return set_providers


@pytest.fixture
def authority(edited):
    """Gives the hub one provider with these CRLs and roots."""

    def trust(*lists, roots=(ROOT,)):
        hub.write("roots.pem", pem(*(root.own for root in roots)))
        hub.write("lists.pem", pem(*lists))
        table = '[providers.p]\nclient_ca = "roots.pem"\nsubjects = ["*"]\nagents = ["echo", "shell"]\n'
        return edited(table + ('crl = "lists.pem"' if lists else ""))

    hub = edited("")
    return trust


def calling(hub, certificate=None, token="", **headers):
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    return TlsCaller(Caller(hub.url, headers), hub.folder / "ca.pem", certificate)


def svid(hub, id=WORKLOAD, key=SVIDS, **claims):
    return key.sign(**{"sub": id, "aud": [hub.url], **claims})


def oidc(hub, subject="robot", **claims):
    return OIDC.sign(iss="https://corp.invalid", aud=hub.url, sub=subject, scope="call", **claims)


def bought(caller, **form):
    form = form or {"grant_type": "client_credentials", "client_id": "any"}
    return caller.tls.post(f"{caller.url}/token", data=form).json()


def test_a_jwt_svid_an_x509_svid_and_the_hubs_tokens_for_them_are_one_caller(hub):
    certificate = MESH.intermediate().issue(WORKLOAD, HOST)
    task = calling(hub, token=svid(hub)).send("echo", "mine")
    exchanged = bought(calling(hub), **EXCHANGE, subject_token=svid(hub))["access_token"]
    for caller in [
        calling(hub, certificate),
        calling(hub, token=exchanged),
        calling(hub, certificate, bought(calling(hub, certificate))["access_token"]),
    ]:
        assert output(caller.result("echo", "GetTask", id=task["id"])) == "mine"
    assert calling(hub, MESH.issue(f"{WORKLOAD}2")).error("echo", "GetTask", id=task["id"]) == -32001
    [entry] = hub.log(kind="admission", task=task["id"])
    assert entry["caller"] == {"kind": "spiffe", "authority": "acme.example", "subject": WORKLOAD}


@pytest.mark.parametrize(
    ("id", "expected"),
    [
        ("spiffe://acme.example/other", UNLISTED),
        ("spiffe://acme.example", None),
        ("spiffe://acme.example.invalid/agents/one", None),
        ("spiffe://other.example/agents/one", None),
        ("spiffe://acme.example/agents/../admin", None),
        ("spiffe://acme.example/agents/one?a", None),
    ],
)
def test_an_svid_must_name_a_listed_workload_of_its_own_trust_domain(hub, id, expected):
    assert attempt(calling(hub, token=svid(hub, id))) == (expected or BAD_TOKEN)
    assert attempt(calling(hub, MESH.issue(id))) == (expected or BAD_CERTIFICATE)


def test_a_jwt_svid_needs_a_jwt_key_of_the_bundle_an_audience_and_an_expiry(hub):
    for change in {"key": X509_ONLY}, {"key": OIDC}, {"aud": ["other"]}, {"exp": None}, {"typ": "at+jwt"}:
        assert attempt(calling(hub, token=svid(hub, **change))) == BAD_TOKEN


def test_an_x509_svid_is_a_leaf_with_one_uri(hub):
    signing = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
    for certificate in [
        MESH.issue(WORKLOAD, f"{WORKLOAD}2"),
        MESH.issue(HOST),
        MESH.issue(WORKLOAD, extensions=[x509.BasicConstraints(True, None)]),
        MESH.issue(WORKLOAD, extensions=[signing]),
    ]:
        assert attempt(calling(hub, certificate)) == BAD_CERTIFICATE


def test_a_bundle_is_fetched_as_often_as_it_asks(edited):
    with Issuer() as endpoint:
        endpoint.documents["/bundle"] = bundle = {
            "keys": [SVIDS.listed("jwt-svid")],
            "spiffe_refresh_hint": 1,
        }
        table = (
            f'spiffe = "acme.example"\nkeys = "{endpoint.url}/bundle"\nsubjects = ["*"]\nagents = ["echo"]'
        )
        hub = edited(f"[providers.p]\n{table}")
        caller = calling(hub, token=svid(hub))
        assert attempt(caller) == ADMITTED
        bundle["keys"] = [TokenKey().listed("jwt-svid")]
        eventually(lambda: attempt(caller) == BAD_TOKEN)


def test_a_certificate_is_known_by_its_uris_and_hosts_or_else_its_common_name(hub):
    uri = x509.UniformResourceIdentifier
    for certificate, expected in [
        (PKI.issue("other.example", HOST.upper()), ADMITTED),
        (PKI.issue(uri("urn:acme:7")), ADMITTED),
        (PKI.issue(common="batch"), ADMITTED),
        (PKI.issue("other.example", common="batch"), UNLISTED),
        (PKI.issue(common=HOST), UNLISTED),
        (PKI.issue(WORKLOAD), UNLISTED),
        (PKI.issue(uri(HOST)), BAD_CERTIFICATE),
        (PKI.issue(x509.DNSName("urn:acme:7")), BAD_CERTIFICATE),
    ]:
        assert attempt(calling(hub, certificate)) == expected


def test_a_bad_certificate_is_refused_with_its_cause(hub):
    serving = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
    namesake = Certificate.root(PKI.own.subject.rfc4514_string().removeprefix("CN="))
    leaf = PKI.issue("other.example")
    for certificate, cause in [
        (Certificate.root().issue(HOST), "not one that the hub trusts"),
        (namesake.issue(HOST), "not one that the hub trusts"),
        (PKI.issue(HOST, lasts=-DAY), "has expired"),
        (PKI.issue(HOST, extensions=[serving]), "client authentication"),
        (leaf.issue(HOST), "not valid"),
    ]:
        response = calling(hub, certificate).rpc("echo", "ListTasks")
        assert refusal(response) == BAD_CERTIFICATE and cause in response.text
    assert attempt(calling(hub)) == (401, "credential_required")


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def test_a_certificate_is_worth_nothing_without_its_key(hub, version):
    certificate = PKI.issue(HOST)
    copied = dataclasses.replace(certificate, key=TokenKey().private)
    owner, thief = calling(hub, certificate), calling(hub, copied)
    owner.context.maximum_version = thief.context.maximum_version = version
    assert attempt(owner) == ADMITTED
    with pytest.raises(httpx.TransportError):
        attempt(thief)


def test_a_web_page_cannot_use_a_browsers_certificate(hub):
    assert attempt(calling(hub, PKI.issue(HOST), origin="https://page.invalid")) == (
        401,
        "credential_required",
    )


def test_a_token_that_is_bound_to_a_certificate_is_worthless_without_it(hub):
    own, other = PKI.issue(HOST), PKI.issue(HOST)
    hubs = bought(calling(hub, own))["access_token"]
    providers = oidc(hub, cnf={"x5t#S256": own.thumbprint})
    exchanged = bought(calling(hub, own), **EXCHANGE, subject_token=providers)["access_token"]
    for token in hubs, providers, exchanged:
        assert claims_of(token)["cnf"] == {"x5t#S256": own.thumbprint}
        assert attempt(calling(hub, own, token)) == ADMITTED
        for thief in None, other:
            assert attempt(calling(hub, thief, token)) == BAD_TOKEN
            assert bought(calling(hub, thief), **EXCHANGE, subject_token=token)["error"] == "invalid_request"
    metadata = calling(hub).tls.get(f"{hub.url}/.well-known/oauth-authorization-server").json()
    assert metadata["tls_client_certificate_bound_access_tokens"]
    assert "tls_client_auth" in metadata["token_endpoint_auth_methods_supported"]


def test_grpc_takes_a_client_certificate(hub):
    def send(*identity):
        credentials = grpc.ssl_channel_credentials((hub.folder / "ca.pem").read_bytes(), *identity)
        request = ParseDict({"tenant": "echo", "message": message("hi")}, a2a_pb2.SendMessageRequest())
        with grpc.secure_channel(f"127.0.0.1:{hub.port}", credentials, [("grpc.enable_http_proxy", 0)]) as c:
            return a2a_pb2_grpc.A2AServiceStub(c).SendMessage(request, 60, [("a2a-version", "1.0")]).task

    certificate = MESH.issue(WORKLOAD)
    task = send(certificate.private, certificate.chain.encode())
    assert output(calling(hub, token=svid(hub)).result("echo", "GetTask", id=task.id)) == "hi"
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        send()


def test_a_partner_is_one_caller_in_every_way_and_revoking_it_ends_them_all(edited):
    hub = edited("")
    partner = hub.admit("echo", "shell")
    names = {"corp": "acme", "mesh": WORKLOAD, "pki": "partner.acme.example"}
    edited(PROVIDERS.format(**{key: f'partners."{name}" = "{partner.did}"' for key, name in names.items()}))
    ways = [
        TlsCaller(partner, hub.folder / "ca.pem"),
        calling(hub, token=oidc(hub, "acme")),
        calling(hub, token=svid(hub)),
        calling(hub, MESH.issue(WORKLOAD)),
        # Its first name is one that the provider admits on its own terms.
        calling(hub, PKI.issue(HOST, names["pki"])),
    ]
    held = dict(map(hold, ways))
    for caller in ways:
        assert {task["id"] for task in caller.result("shell", "ListTasks")["tasks"]} == set(held)

    hub.cli("partner", "revoke", partner.did)
    assert {attempt(caller) for caller in ways} == {(401, "credential_revoked")}
    for task, events in held.items():
        assert "revoked" in json.dumps(list(events)[-1])
        assert (
            eventually(lambda task=task: hub.log(task=task, kind="outcome"))[0]["code"]
            == "credential_revoked"
        )


def test_a_mapped_subject_has_only_its_partners_terms(edited):
    hub = edited("")
    mapped = f'partners = {{ narrow = "{hub.admit("shell").did}", nobody = "{Key().did}" }}'
    edited(PROVIDERS.format(corp=mapped, mesh="", pki=""))
    assert attempt(calling(hub, token=oidc(hub, "narrow"))) == (403, "agent_not_granted")
    assert attempt(calling(hub, token=oidc(hub, "nobody"))) == (403, "unknown_partner")


@pytest.mark.parametrize("what", ["certificate", "intermediate", "root"])
def test_a_reload_that_takes_trust_away_ends_tokens_streams_and_tasks(authority, what):
    middle, other = ROOT.intermediate(), Certificate.root()
    certificate, roots = middle.issue(HOST), (other, ROOT)
    hub = authority(ROOT.crl(), middle.crl(), other.crl(), roots=roots)
    caller, spared = calling(hub, certificate), calling(hub, other.issue("spared.example"))
    with_token = calling(hub, certificate, bought(caller)["access_token"])
    (task, events), (kept, _) = hold(caller), hold(spared)

    if what == "root":
        authority(other.crl(), roots=[other])
    else:
        revoked = certificate if what == "certificate" else middle
        authority(ROOT.crl(revoked), middle.crl(revoked), other.crl(), roots=roots)
    expected = BAD_CERTIFICATE if what == "root" else REVOKED
    assert attempt(caller) == attempt(with_token) == expected
    assert expected[1] in json.dumps(list(events)[-1])
    assert eventually(lambda: hub.log(task=task, kind="outcome"))[0]["code"] == expected[1]
    assert state(spared.result("shell", "GetTask", id=kept)) == "WORKING"


def test_padding_cannot_hide_an_intermediate_from_a_later_crl(authority):
    middle = ROOT.intermediate()
    padded = dataclasses.replace(middle.issue(HOST), above=[*(Certificate.root() for _ in range(8)), middle])
    assert attempt(calling(authority(), padded)) == BAD_CERTIFICATE


def test_a_crl_that_is_stale_missing_or_forged_admits_nobody(authority):
    middle = ROOT.intermediate()
    for lists, cause in [
        ([ROOT.crl(lasts=-DAY), middle.crl()], "out of date"),
        ([ROOT.crl()], "no CRL"),
        ([Certificate.root("Root").crl(), middle.crl()], "not valid"),
    ]:
        response = calling(authority(*lists), middle.issue(HOST)).rpc("echo", "ListTasks")
        assert refusal(response) == BAD_CERTIFICATE and cause in response.text


def test_a_crl_may_be_in_der(authority):
    hub, certificate = authority(ROOT.crl()), ROOT.issue(HOST)
    (hub.folder / "lists.pem").write_bytes(ROOT.crl(certificate).public_bytes(Encoding.DER))
    hub.cli("reload")
    assert (attempt(calling(hub, certificate)), attempt(calling(hub, ROOT.issue(HOST)))) == (
        REVOKED,
        ADMITTED,
    )


def card(hub, agent, **headers):
    return (
        calling(hub).tls.get(f"{hub.url}/agents/{agent}/.well-known/agent-card.json", headers=headers).json()
    )


def test_a_card_advertises_the_providers_that_reach_its_agent(hub):
    echo, shell = card(hub, "echo"), card(hub, "shell")
    assert {name: scheme["type"] for name, scheme in echo["securitySchemes"].items()} == {
        "lazaret": "http",
        "lazaret-dpop": "http",
        "oidc-corp": "openIdConnect",
        "spiffe-mesh": "http",
        "mtls-mesh": "mutualTLS",
        "mtls-pki": "mutualTLS",
    }
    discovery = echo["securitySchemes"]["oidc-corp"]["openIdConnectUrl"]
    assert discovery == "https://corp.invalid/.well-known/openid-configuration"
    assert {"oidc-corp": ["call"]} in echo["security"] and len(echo["security"]) == 6
    assert set(shell["securitySchemes"]) == {"lazaret", "lazaret-dpop", "spiffe-mesh", "mtls-mesh"}
    assert "securitySchemes" not in card(hub, "open")


@pytest.mark.parametrize("sdk", ["python", "python-0.3", "js"])
def test_the_official_sdks_verify_such_a_card_and_call_with_a_providers_token(needs, hub, sdk):
    ca, old = str(hub.folder / "ca.pem"), sdk == "python-0.3"
    variables = {"JWKS": calling(hub).tls.get(f"{hub.url}/.well-known/jwks.json").text, "TOKEN": oidc(hub)}
    variables |= {"SSL_CERT_FILE": ca, "NODE_EXTRA_CA_CERTS": ca}
    task = calling(hub, token=variables["TOKEN"]).send("echo")["id"]
    with stock.client(needs, sdk, f"{hub.url}/agents/echo/", **variables) as client:
        assert client.one("tasks/get" if old else "GetTask", id=task)["id"] == task
        for headers in [{}] if old else [{}, {"a2a-version": "1.0"}]:
            signed = card(hub, "echo", **headers)
            client.all("VerifyCard", **signed)
            with pytest.raises(stock.Raised, match="No valid signature"):
                client.all(
                    "VerifyCard", **json.loads(json.dumps(signed).replace("corp.invalid", "b.invalid"))
                )
