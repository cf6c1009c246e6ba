"""Operators who sign in at an OpenID provider: the real oidc-provider, and one that forges."""

import base64
import json
import time
from urllib.parse import parse_qsl, urlencode

import httpx
import jwt
import pytest

from harness.console import NO_AUTHORITIES, Console, fragment, login_provider, signed_in
from harness.governed import ask
from harness.hub import AGENTS
from harness.partner import refusal
from harness.postgres import free_port
from harness.providers import Issuer, TokenKey, digest
from harness.upstream import Upstream

SECRET = "okapi +/:%&=secret"
ROLES = 'roles = { admin = ["security"], auditor = ["audit", "security"], viewer = ["staff"] }'
ACCOUNTS = {
    "ada": {"email": "ada@corp.example", "email_verified": True, "groups": ["security", "chess"]},
    "vic": {"preferred_username": "victor", "groups": "staff", "realm_access": {"roles": ["audit"]}},
    "eve": {"email": "eve@corp.example", "email_verified": True, "groups": ["Security", "security2"]},
}


class Forger(Issuer):
    """Answers any code with an ID token for `ada`, changed by `claims` and signed by `sign`."""

    def __init__(self):
        super().__init__()
        self.metadata |= {"authorization_endpoint": f"{self.url}/auth", "token_endpoint": f"{self.url}/token"}
        self.claims, self.sign, self.asked = {}, self.key.sign, {}

    def answer(self, request):
        if request.path != "/token" or "/token" in self.documents:
            return super().answer(request)
        usual = {"iss": self.url, "aud": "lazaret", "sub": "ada", "groups": ["security"]}
        return 200, {"id_token": self.sign(**usual | {"nonce": self.asked["nonce"]} | self.claims)}

    def exchanges(self):
        return [one for one in self.seen if one.path == "/token"]


@pytest.fixture(scope="module")
def url():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def hub(module_hub, url):
    hub = module_hub(f'[operators]\nlisten = "{url.removeprefix("http://")}"')
    hub.launcher = ["env", "LAZARET_LOG_LEVEL=debug"]
    hub.start().cli("secret", "set", "login", stdin=SECRET)
    yield hub
    assert "okapi" not in hub.stderr() and "eyJ" not in hub.stderr()


@pytest.fixture(scope="module")
def trust(hub, url):
    def configure(issuer, client="lazaret", more=ROLES, agents=AGENTS):
        listener = f'[operators]\nlisten = "{url.removeprefix("http://")}"'
        table = f'[operators.oidc]\nissuer = "{issuer}"\nclient_id = "{client}"\n{more}' if issuer else ""
        hub.configure(f'allow_private = ["127.0.0.1"]\n{agents}\n{listener}\n{table}')
        hub.cli("reload")

    return configure


@pytest.fixture(scope="module")
def real(url):
    with login_provider(f"{url}/oidc/callback", SECRET, ACCOUNTS) as issuer:
        yield issuer


@pytest.fixture(scope="module")
def forging():
    with Forger() as server:
        yield server, dict(server.metadata), dict(server.documents)


@pytest.fixture
def forger(forging, trust):
    server, metadata, documents = forging
    server.metadata.clear()
    server.metadata.update(metadata)
    server.documents, server.claims, server.sign, server.seen = dict(documents), {}, server.key.sign, []
    trust(server.url)
    return server


def visit(browser, account):
    """Goes to the real provider, and returns the path to which that sends the browser back."""
    location = httpx.URL(browser.ask("GET", "/oidc/start").headers["location"])
    location = location.copy_add_param("login_hint", account)
    with httpx.Client(trust_env=False, verify=NO_AUTHORITIES) as client:
        while not str(location).startswith(browser.origin):
            location = location.join(client.get(location).headers["location"])
    return location.raw_path.decode()


def begin(browser, forger, **changed):
    """The same at the forger."""
    forger.asked = dict(httpx.URL(browser.ask("GET", "/oidc/start").headers["location"]).params)
    return "/oidc/callback?" + urlencode({"code": "c", "state": forger.asked["state"], **changed})


def finish(browser, callback):
    """Who is then signed in, or the code that the page is given."""
    link = browser.ask("GET", callback).headers["location"]
    assert link.startswith(f"{browser.origin}/#")
    return fragment(link).get("error") or browser.redeem(link).json()["session"]["operator"]


def through(url, forger, **changed):
    browser = Console(url)
    return finish(browser, begin(browser, forger, **changed))


def login(url, account):
    browser = Console(url)
    return browser, finish(browser, visit(browser, account))


@pytest.mark.parametrize("client, secret", [("confidential", 'secret = "login"'), ("public", "")])
def test_a_real_provider_signs_operators_in_with_the_roles_of_their_groups(
    hub, url, trust, real, client, secret
):
    trust(real, client, f"{secret}\n{ROLES}")
    assert Console(url).get("/session") == {"session": None, "oidc": True}
    (ada, her), (vic, him) = login(url, "ada"), login(url, "vic")
    named = {"name": "ada@corp.example", "roles": ["auditor", "admin"], "issuer": real, "subject": "ada"}
    assert named.items() <= her.items() and (him["name"], him["roles"]) == ("victor", ["viewer"])
    assert [name.endswith("-flow") for name in ada.cookies] == [False]
    ada.post("/v1/reload")
    assert refusal(vic.ask("POST", "/v1/reload")) == (403, "role_forbids")
    assert [one["operator"] for one in hub.log(kind="operator") if "operator" in one][-2] == named
    assert [one["issuer"] for one in ask(hub, "console", "sessions")] == [real, real]


def test_whoever_has_no_role_or_declines_gets_no_session(hub, url, trust, real):
    trust(real, "public")
    eve, said = login(url, "eve")
    assert (said, eve.cookies) == ("no_role", {})
    assert hub.log(kind="sign_in", verdict="deny")[-1]["operator"]["subject"] == "eve"
    assert login(url, "nobody")[1] == "provider_refused"


def test_a_claim_can_be_nested(url, trust, real):
    trust(real, "public", f'claim = "realm_access.roles"\n{ROLES}')
    assert login(url, "vic")[1]["roles"] == ["auditor"] and login(url, "ada")[1] == "no_role"


def test_a_wrong_or_missing_client_secret_signs_nobody_in(hub, url, trust, real):
    hub.cli("secret", "set", "wrong", stdin="okapi-wrong")
    for name, cause in (("wrong", "invalid_client"), ("unset", "lazaret secret set unset")):
        trust(real, "confidential", f'secret = "{name}"\n{ROLES}')
        assert login(url, "ada")[1] == "provider_unavailable"
        assert "okapi" not in hub.once_said(cause)


def test_a_code_is_good_once_and_only_for_the_browser_that_asked(url, trust, real):
    trust(real, "public")
    ada, thief = Console(url), Console(url)
    hers, his = visit(ada, "ada"), visit(thief, "eve")
    # With his own state and cookie, only PKCE is in his way.
    stolen = httpx.URL(his).copy_set_param("code", httpx.URL(hers).params["code"])
    assert finish(thief, str(stolen)) == "provider_unavailable"
    hers, flow = visit(ada, "ada"), dict(ada.cookies)
    assert finish(ada, hers)["subject"] == "ada"
    thief.cookies = flow
    assert finish(thief, hers) == "provider_unavailable"


def test_changing_the_table_ends_what_it_has_given(hub, url, trust, forger):
    ada, slow, linked = Console(url), Console(url), signed_in(hub)
    finish(ada, begin(ada, forger))
    unused = slow.ask("GET", begin(slow, forger)).headers["location"]
    task = hub.admit("shell").send("shell", "sleep 600", wait=False)
    events = ada.events(f"/v1/tasks/{task['id']}/events")
    trust(forger.url, agents=AGENTS.replace("Répète", "Redit"))
    assert ada.is_signed_in()

    trust(forger.url, more='roles.viewer = ["security"]')
    assert not ada.is_signed_in() and linked.is_signed_in()
    with pytest.raises(httpx.RemoteProtocolError):
        list(events)
    trust(forger.url)
    assert not ada.is_signed_in() and refusal(slow.redeem(unused)) == (401, "invalid_link")

    finish(ada, begin(ada, forger))
    trust(None)
    assert not ada.is_signed_in() and finish(ada, "/oidc/start") == "no_provider"


def test_a_token_that_is_wrong_in_one_way_is_refused(url, forger):
    hour_ago = int(time.time()) - 3600
    assert through(url, forger)["roles"] == ["auditor", "admin"]
    for claims in (
        {"nonce": forger.asked["nonce"]},  # An earlier sign-in's.
        {"nonce": None},
        {"iss": f"{forger.url}/"},
        {"iss": None},
        {"aud": "another"},
        {"aud": "another", "azp": "lazaret"},
        {"aud": None},
        {"aud": ["lazaret", "another"]},
        {"azp": "another"},
        {"exp": hour_ago},
        {"exp": None},
        {"nbf": hour_ago + 7200},
        {"sub": None},
        {"sub": ""},
        {"sub": "a" * 257},
    ):
        forger.claims = claims
        assert through(url, forger) == "invalid_token", claims
    forger.claims = {"aud": ["lazaret", "another"], "azp": "lazaret"}
    assert through(url, forger)["subject"] == "ada"
    assert through(url, forger, iss="https://another.example") == "invalid_token"


def test_a_token_needs_the_providers_own_signature(url, trust, forger):
    trust(forger.url, more=f'secret = "login"\n{ROLES}')
    kid, later = {"kid": forger.key.thumbprint}, {"exp": int(time.time()) + 600}
    for sign in (
        lambda **claims: TokenKey().sign(**kid, **claims),
        lambda **claims: jwt.encode(claims | later, None, "none", kid),
        lambda **claims: jwt.encode(claims | later, json.dumps(forger.key.listed())[1:], "HS256", kid),
        lambda **_: None,
    ):
        forger.sign = sign
        assert through(url, forger) == "invalid_token"


def test_an_address_that_is_not_verified_gives_neither_a_role_nor_a_name(url, trust, forger):
    forger.claims = {"email": "boss@corp.example", "email_verified": False}
    assert through(url, forger)["name"] == "ada"
    trust(forger.url, more='claim = "email"\nroles.admin = ["boss@corp.example"]')
    for verified in (False, None, "false"):
        forger.claims["email_verified"] = verified
        assert through(url, forger) == "no_role"
    forger.claims["email_verified"] = True
    assert through(url, forger)["name"] == "boss@corp.example"


def test_a_state_from_another_browser_is_refused_before_the_provider_is_asked(url, forger):
    ada, eve = Console(url), Console(url)
    begin(ada, forger)
    planted = begin(eve, forger)
    assert finish(ada, planted) == finish(Console(url), planted) == "sign_in_expired"
    # Its time is part of what the state vouches for.
    eve.cookies = {name: f"9{seed}" for name, seed in eve.cookies.items()}
    assert finish(eve, planted) == through(url, forger, state="") == "sign_in_expired"
    assert forger.exchanges() == []
    rules = ada.ask("GET", "/oidc/start").headers["set-cookie"]
    assert "HttpOnly" in rules and "SameSite=Lax" in rules


def test_nothing_that_the_provider_says_reaches_the_browser_or_the_terminal(hub, url, forger):
    browser = Console(url)
    callback = begin(browser, forger, error="<b>\x1b[2J\nforged line").replace("code=c&", "")
    assert browser.ask("GET", callback).headers["location"] == f"{url}/#error=provider_refused"
    said = hub.once_said("forged line")
    assert "\x1b" not in said and "\nforged line" not in said


def test_metadata_cannot_send_the_hub_or_the_browser_elsewhere(url, trust, forger):
    trust(forger.url, more=f'secret = "login"\n{ROLES}')
    honest = dict(forger.metadata)
    for changed in (
        {"issuer": "https://another.example"},
        {"authorization_endpoint": "http://login.example/auth"},
        {"authorization_endpoint": "javascript://localhost/%0aalert(1)"},
    ):
        forger.metadata.update(honest | changed)
        assert finish(Console(url), "/oidc/start") == "provider_unavailable"
    # `allow_private` covers it, but the operator did not write it.
    with Upstream() as private:
        for name in ("token_endpoint", "jwks_uri"):
            forger.metadata.update(honest | {name: private.url})
            assert through(url, forger) == "provider_unavailable" and private.seen == []


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_the_exchange_proves_the_client_and_the_verifier(url, trust, forger, method):
    trust(forger.url, more=f'secret = "login"\nscopes = ["groups"]\n{ROLES}')
    forger.metadata["token_endpoint_auth_methods_supported"] = [method]
    assert through(url, forger)["subject"] == "ada"
    [exchange], asked = forger.exchanges(), forger.asked
    form = dict(parse_qsl(exchange.body.decode()))
    assert (asked["scope"], asked["code_challenge_method"]) == ("openid groups", "S256")
    assert digest(form["code_verifier"].encode()) == asked["code_challenge"]
    assert form["code_verifier"] not in asked.values() and asked["state"] != asked["nonce"]
    if method == "client_secret_post":
        assert (form["client_secret"], exchange.headers["authorization"]) == (SECRET, None)
    else:
        pair = base64.b64decode(exchange.headers["authorization"].removeprefix("Basic ")).decode()
        assert parse_qsl(pair.replace(":", "=")) == [("lazaret", SECRET)] and "client_secret" not in form
