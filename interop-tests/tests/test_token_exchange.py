"""The token endpoint as OAuth clients meet it: RFC 8693's exchange, DPoP, errors and metadata."""

import time
import urllib.parse

import pytest

from harness import peers
from harness.hub import AGENTS
from harness.partner import HTTP, Caller, envelope, message, output
from harness.providers import ADMITTED, TokenKey, attempt, bearer, claims_of, key_set
from harness.upstream import certificates

EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
ISSUER, BAD_PROOF, NOT_GRANTED = TokenKey(), (401, "invalid_dpop_proof"), (403, "agent_not_granted")


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with peers.oidc_provider(certificates(tmp_path_factory.mktemp("tls"))) as running:
        yield running


@pytest.fixture(scope="module")
def hub(module_hub, provider):
    hub = module_hub(f"""
allow_private = ["127.0.0.1"]
ca_files = ["{provider.ca}"]
{AGENTS}
[providers.corp]
oidc = "https://corp.invalid"
keys = "keys.json"
subjects = ["*"]
agents = ["echo", "shell"]

[providers.down]
oidc = "{provider.issuer}/absent"
subjects = ["*"]
agents = ["echo"]

[providers.real]
oidc = "{provider.issuer}"
bound_tokens = true
subjects = ["partner"]
agents = ["echo", "shell"]
""")
    hub.write("keys.json", key_set(ISSUER.listed()))
    return hub.start()


def issued(hub, **claims):
    return ISSUER.sign(**{"iss": "https://corp.invalid", "aud": hub.url, "sub": "robot", **claims})


def exchange(hub, token, proof="", **form):
    usual = {"grant_type": EXCHANGE, "subject_token": token, "subject_token_type": peers.ACCESS_TOKEN}
    return HTTP.post(f"{hub.url}/token", data=usual | form, headers={"dpop": proof} if proof else {})


def failure(response):
    body = response.json()
    assert body["error_description"].isascii() and response.headers["cache-control"] == "no-store"
    return response.status_code, body["error"]


def proving(hub, token, proof):
    return Caller(hub.url, {"authorization": f"DPoP {token}", **({"dpop": proof} if proof else {})})


def test_a_stock_client_discovers_the_hub_exchanges_and_calls(hub):
    assert EXCHANGE in peers.oauth_discover(hub.url)["grant_types_supported"]
    reply = peers.oauth_exchange(hub.url, issued(hub), scope="echo")
    answer = reply.json()
    assert (answer["issued_token_type"], answer["token_type"]) == (peers.ACCESS_TOKEN, "Bearer")
    assert (answer["scope"], reply.headers["cache-control"]) == ("echo", "no-store")
    task = bearer(hub.url, answer["access_token"]).send("echo", "mine")
    assert output(bearer(hub.url, issued(hub)).result("echo", "GetTask", id=task["id"])) == "mine"
    assert peers.oauth_exchange(hub.url, issued(hub), scope="other").json()["error"] == "invalid_scope"


def test_a_stock_client_uses_dpop_with_a_real_providers_token_and_the_hubs(hub, provider):
    key, url = peers.Signer.new("P-256"), f"{hub.url}/agents/echo/"
    body = envelope("SendMessage", {"message": message("bound")}).decode()
    headers = {"content-type": "application/json", "a2a-version": "1.0"}
    theirs = provider.token(hub.url, dpop=key)
    ours = peers.oauth_exchange(hub.url, theirs, dpop=key).json()
    assert ours["token_type"] == "DPoP"
    for token in theirs, ours["access_token"]:
        reply = peers.oauth_request(token, "POST", url, body, headers, dpop=key)
        assert output(reply.json()["result"]["task"]) == "bound"
    stolen = peers.oauth_request(theirs, "POST", url, body, headers, dpop=peers.Signer.new())
    assert stolen.status == 401 and 'DPoP error="invalid_dpop_proof"' in stolen.headers["www-authenticate"]


def test_a_provider_can_be_held_to_bound_tokens(hub, provider):
    response = bearer(hub.url, provider.token(hub.url)).rpc("echo", "ListTasks")
    assert response.status_code == 401 and "must be bound" in response.text


def test_the_metadata_claims_no_certificates_where_none_are_taken(hub):
    metadata = HTTP.get(f"{hub.url}/.well-known/oauth-authorization-server").json()
    assert (metadata["issuer"], metadata["token_endpoint"]) == (hub.url, f"{hub.url}/token")
    assert metadata["token_endpoint_auth_methods_supported"] == ["none"]
    assert not metadata["tls_client_certificate_bound_access_tokens"]


@pytest.mark.parametrize("by", ["scope", "resource", "audience"])
def test_an_exchange_narrows_and_never_widens(hub, alice, by):
    def naming(agent):
        return {by: agent if by == "scope" else f"{hub.url}/agents/{agent}/"}

    for wide in issued(hub), alice.token():
        narrow = exchange(hub, wide, **naming("echo")).json()["access_token"]
        again = exchange(hub, narrow, resource=hub.url, audience=hub.did).json()["access_token"]
        for token in narrow, again:
            caller = bearer(hub.url, token)
            assert (attempt(caller), attempt(caller, "shell")) == (ADMITTED, NOT_GRANTED)
        error = "invalid_scope" if by == "scope" else "invalid_target"
        assert failure(exchange(hub, narrow, **naming("shell"))) == (400, error)


def test_an_exchange_never_lengthens(hub):
    ends = int(time.time()) + 100
    first = exchange(hub, issued(hub, exp=ends)).json()["access_token"]
    second = exchange(hub, first).json()["access_token"]
    assert claims_of(first)["exp"] == claims_of(second)["exp"] == ends
    assert exchange(hub, issued(hub, exp=ends + 10**6)).json()["expires_in"] == 900


def test_the_hubs_own_token_cannot_renew_itself(hub):
    token = exchange(hub, issued(hub, exp=int(time.time()) + 10**6)).json()["access_token"]
    ends = claims_of(token)["exp"]
    hub.configure('token_lifetime = "1h"\n' + hub.config)
    hub.cli("reload")
    try:
        assert claims_of(exchange(hub, token).json()["access_token"])["exp"] == ends
    finally:
        hub.configure(hub.config.split("\n", 1)[1])
        hub.cli("reload")
    headers = {"authorization": f"Bearer {token}"}
    response = HTTP.post(f"{hub.url}/token", data={"grant_type": "client_credentials"}, headers=headers)
    assert failure(response) == (401, "invalid_client") and "www-authenticate" in response.headers


def test_an_exchanged_token_ends_with_its_partner(hub, alice):
    token = exchange(hub, alice.token()).json()["access_token"]
    hub.cli("partner", "revoke", alice.did)
    assert attempt(bearer(hub.url, token)) == (401, "credential_revoked")
    assert exchange(hub, token).json()["code"] == "credential_revoked"


@pytest.mark.parametrize(
    ("form", "error", "hint"),
    [
        ({"grant_type": ""}, "invalid_request", "`grant_type` is missing"),
        ({"grant_type": "password"}, "unsupported_grant_type", "client_credentials"),
        ({"grant_type": "client_credentials"}, "invalid_client", "credential"),
        ({"subject_token": ""}, "invalid_request", "`subject_token` is missing"),
        ({"subject_token": "a.b.c"}, "invalid_request", "token"),
        ({"subject_token_type": "saml2"}, "invalid_request", "`subject_token_type` must be"),
        ({"requested_token_type": "refresh_token"}, "invalid_request", "only access tokens"),
        ({"actor_token": "a"}, "invalid_request", "`actor_token`"),
        ({"scope": ["echo", "shell"]}, "invalid_request", "given twice"),
        ({"scope": 'é"'}, "invalid_scope", "does not allow"),
        ({"resource": "https://elsewhere.invalid/agents/echo"}, "invalid_target", "nor one of its agents"),
    ],
    ids=str,
)
def test_a_bad_request_gets_oauths_error(hub, form, error, hint):
    response = exchange(hub, issued(hub), **form)
    assert failure(response) == (400, error) and hint in response.json()["error_description"]


def test_a_scope_outside_the_resources_is_refused(hub):
    response = exchange(hub, issued(hub), scope="shell", resource=f"{hub.url}/agents/echo")
    assert failure(response) == (400, "invalid_scope")


def test_an_issuer_that_is_down_is_not_the_clients_fault(hub, provider):
    response = exchange(hub, issued(hub, iss=f"{provider.issuer}/absent"))
    assert failure(response) == (503, "temporarily_unavailable")


def test_a_signed_request_narrows_by_a_form_and_no_other_body_is_passed_over(alice):
    form = alice.changed({"content-type": "application/x-www-form-urlencoded"})
    body = urllib.parse.urlencode({"grant_type": "client_credentials", "scope": "echo"}).encode()
    assert form.post("/token", body).json()["scope"] == "echo"
    assert failure(alice.post("/token", b'{"scope": "echo"}')) == (400, "invalid_request")


@pytest.fixture(params=["the provider's", "exchanged", "bought"])
def bound(request, hub):
    """A token, and the key that it is bound to."""
    key = TokenKey()
    proof = key.proof(f"{hub.url}/token")
    if request.param == "the provider's":
        return issued(hub, cnf={"jkt": key.thumbprint}), key
    if request.param == "exchanged":
        return exchange(hub, issued(hub), proof).json()["access_token"], key
    return hub.admit("echo").changed({"dpop": proof}).post("/token").json()["access_token"], key


def test_a_dpop_token_needs_a_fresh_proof_by_its_key_for_this_request(hub, bound):
    (token, key), url = bound, f"{hub.url}/agents/echo/"
    assert attempt(bearer(hub.url, token)) == BAD_PROOF
    for proof in [
        "",
        TokenKey().proof(url, token),
        key.proof(f"{hub.url}/agents/shell/", token),
        key.proof("https://elsewhere.invalid/agents/echo/", token),
        key.proof(url, token, htm="GET"),
        key.proof(url, token, iat=int(time.time()) - 3600),
        key.proof(url, "another token"),
        key.proof(url),
    ]:
        assert attempt(proving(hub, token, proof)) == BAD_PROOF
    caller = proving(hub, token, key.proof(url, token))
    assert (attempt(caller), attempt(caller)[0]) == (ADMITTED, 401)


def test_an_exchange_cannot_take_a_binding_off_or_move_it(hub, bound):
    (token, key), url = bound, f"{hub.url}/token"
    for proof in "", TokenKey().proof(url), key.proof(f"{hub.url}/agents/echo/", token):
        assert failure(exchange(hub, token, proof)) == (400, "invalid_dpop_proof")
    proof = key.proof(url)
    assert claims_of(exchange(hub, token, proof).json()["access_token"])["cnf"] == {"jkt": key.thumbprint}
    assert failure(exchange(hub, token, proof)) == (400, "invalid_dpop_proof")


def test_an_unbound_token_does_not_pass_as_a_bound_one(hub):
    token = issued(hub)
    proof = TokenKey().proof(f"{hub.url}/agents/echo/", token)
    assert attempt(proving(hub, token, proof)) == (401, "invalid_token")


def test_the_metadata_of_a_hub_below_a_path_is_where_rfc_8414_puts_it(new_hub):
    hub = new_hub('public_url = "https://hub.example/a/b"').start()
    local = f"http://127.0.0.1:{hub.port}"
    assert HTTP.get(f"{local}/.well-known/oauth-authorization-server/a/b").json()["issuer"] == hub.url
    refused = HTTP.get(f"{local}/agents", headers={"authorization": "Bearer x"})
    assert 'error="invalid_token"' in refused.headers["www-authenticate"]
