"""Callers that an OpenID issuer vouches for, and the mistakes that a provider's table can hold."""

import json
import time

import jwt
import pytest

from harness import peers
from harness.hub import AGENTS, TRIAL, eventually
from harness.partner import Key, message, output, refusal, state
from harness.providers import ADMITTED, Issuer, TokenKey, attempt, bearer, hold, key_set
from harness.upstream import certificates

INVALID, UNAVAILABLE = (401, "invalid_token"), (503, "provider_unavailable")
EVERYONE = 'subjects = ["*"]\nagents = ["echo", "shell"]'


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as server:
        yield server


@pytest.fixture(scope="module")
def hub(module_hub, issuer):
    hub = module_hub(f"""
allow_private = ["{issuer.address}"]
{AGENTS}
[agents.attested]
description = "Echo."
command = ["cat"]
attestation = "trial"

[providers.corp]
oidc = "{issuer.url}"
subjects = ["robot", "team/*"]
agents = ["echo", "attested"]

[providers.picky]
oidc = "{issuer.url}"
audience = "picky"
claims = {{ scope = "read write", groups = "agents", verified = "true", tenant = "acme" }}
{EVERYONE}

[providers.metered]
oidc = "{issuer.url}"
audience = "metered"
quota = "2/d"
{EVERYONE}

[providers.filed]
oidc = "https://filed.invalid"
keys = "keys.json"
{EVERYONE}

{TRIAL}
""")
    hub.write("keys.json", key_set(issuer.key.listed()))
    return hub.start()


@pytest.fixture(scope="module")
def edited(module_hub):
    """A hub whose one provider, `p`, each test sets as it likes."""
    hub = module_hub().start()

    def set_provider(table, settings='allow_private = ["127.0.0.1"]'):
        hub.configure(f"{settings}\n{AGENTS}\n" + (table and f"[providers.p]\n{table}"))
        hub.cli("reload")
        return hub

    return set_provider


@pytest.mark.parametrize("alg", ["RS256", "PS256", "ES256", "EdDSA"])
def test_a_real_provider_is_discovered_and_its_caller_logged(edited, tmp_path, alg):
    with peers.oidc_provider(certificates(tmp_path), ["call"], alg=alg) as provider:
        hub = edited(
            f'oidc = "{provider.issuer}"\nclaims.scope = "call"\nsubjects = ["partner"]\nagents = ["echo"]',
            f'allow_private = ["127.0.0.1"]\nca_files = ["{provider.ca}"]',
        )
        task = bearer(hub.url, provider.token(hub.url, "call")).send("echo", "hi")
    [entry] = hub.log(kind="admission", task=task["id"])
    assert entry["caller"] == {"kind": "oidc", "authority": provider.issuer, "subject": "partner"}
    assert (output(task), entry["provider"], entry["partner"]) == ("hi", "p", "provider:p")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ADMITTED),
        ({"typ": "application/at+JWT", "nbf": 1.5}, ADMITTED),
        ({"sub": "team/7"}, ADMITTED),
        ({"sub": "robot2"}, (403, "subject_not_allowed")),
        ({"sub": None}, INVALID),
        ({"aud": "https://elsewhere.invalid"}, INVALID),
        ({"aud": None}, INVALID),
        ({"iss": "https://elsewhere.invalid"}, INVALID),
        ({"exp": 1}, (401, "token_expired")),
        ({"exp": None}, INVALID),
        ({"nbf": 2**35}, INVALID),
        ({"typ": "logout+jwt"}, INVALID),
        ({"events": {}}, INVALID),
        ({"cnf": {"kid": "a binding that the hub cannot check"}}, INVALID),
    ],
    ids=str,
)
def test_a_token_must_be_for_this_hub_in_date_and_of_a_listed_subject(hub, issuer, change, expected):
    assert attempt(bearer(hub.url, issuer.token(hub.url, **change))) == expected


def test_only_the_issuers_key_signs_its_tokens(hub, issuer):
    claims = {"iss": issuer.url, "aud": ["other", hub.url], "sub": "robot", "exp": int(time.time()) + 600}
    header = {"kid": issuer.key.thumbprint}
    assert attempt(bearer(hub.url, issuer.key.sign(**claims))) == ADMITTED
    for forged in [
        TokenKey().sign(**header, **claims),
        jwt.encode(claims, None, "none", header),
        jwt.encode(claims, issuer.key.jwk["x"], "HS256", header),
    ]:
        assert attempt(bearer(hub.url, forged)) == INVALID


def test_a_provider_opens_only_its_agents_and_none_that_demands_attestation(hub, issuer):
    caller = bearer(hub.url, issuer.token(hub.url))
    assert attempt(caller, "shell") == (403, "agent_not_granted")
    response = caller.rpc("attested", "ListTasks")
    assert response.is_client_error and "attestation" in response.json()["error"]["message"]


def test_every_claim_must_match(hub, issuer):
    def tried(**change):
        claims = {"scope": "write more read", "groups": ["a", "agents"], "verified": True, "tenant": "acme"}
        return attempt(bearer(hub.url, issuer.token("picky", **claims | change)))

    assert tried() == tried(scope=["read", "write"]) == ADMITTED
    for change in [
        {"scope": "read writer"},
        {"scope": None},
        {"groups": ["agents2"]},
        {"verified": False},
        {"tenant": "acme corp"},
    ]:
        assert tried(**change) == (403, "claim_not_allowed")


def test_one_name_from_two_providers_is_two_callers(hub, issuer):
    task = bearer(hub.url, issuer.token(hub.url)).send("echo")["id"]
    assert bearer(hub.url, issuer.token(hub.url, jti="2")).result("echo", "GetTask", id=task)["id"] == task
    for token in issuer.token(hub.url, iss="https://filed.invalid"), issuer.token(hub.url, "team/1"):
        assert bearer(hub.url, token).error("echo", "GetTask", id=task) == -32001


def test_a_subject_named_like_a_partner_is_not_that_partner(hub, issuer, alice):
    namesake = bearer(hub.url, issuer.token(hub.url, alice.did, iss="https://filed.invalid"))
    assert namesake.error("echo", "GetTask", id=alice.send("echo")["id"]) == -32001


def test_a_providers_subjects_share_its_quota(hub, issuer):
    one, two, three = (bearer(hub.url, issuer.token("metered", name)) for name in "abc")
    assert state(one.send("echo")) == state(two.send("echo")) == "COMPLETED"
    assert refusal(three.rpc("echo", "SendMessage", message=message())) == (429, "quota_exceeded")


def test_an_issuers_new_key_is_fetched_and_its_old_one_dropped(edited):
    with Issuer() as issuer:
        hub = edited(f'oidc = "{issuer.url}"\n{EVERYONE}')
        old = bearer(hub.url, issuer.token(hub.url))
        assert attempt(old) == attempt(old) == ADMITTED
        issuer.key = TokenKey()
        issuer.publish(issuer.key)
        eventually(lambda: attempt(bearer(hub.url, issuer.token(hub.url))) == ADMITTED)
        assert {attempt(old) for _ in range(50)} == {INVALID}
        # An unknown key is something that anyone can name, so it cannot always cause a fetch.
        assert len([request for request in issuer.seen if request.path == "/keys"]) < 50


def test_keys_that_cannot_be_renewed_stop_counting(edited):
    with Issuer() as issuer:
        table = f'oidc = "https://a.invalid"\nkeys = "{issuer.url}/keys"\n{EVERYONE}'
        hub = edited(table, 'allow_private = ["127.0.0.1"]\ndid_cache = "1s"')
        caller = bearer(hub.url, issuer.token(hub.url, iss="https://a.invalid"))
        assert attempt(caller) == ADMITTED
    eventually(lambda: attempt(caller) == UNAVAILABLE)


def test_metadata_of_another_issuer_is_refused_and_only_the_operator_told_why(edited):
    with Issuer() as issuer:
        issuer.metadata["issuer"] = "https://other.invalid"
        hub = edited(f'oidc = "{issuer.url}"\n{EVERYONE}')
        response = bearer(hub.url, issuer.token(hub.url)).rpc("echo", "ListTasks")
    assert refusal(response) == UNAVAILABLE and issuer.address not in response.text
    hub.once_said("it is for the issuer `https://other.invalid`")


def test_an_issuer_cannot_send_the_hub_to_a_private_address(edited, api):
    with Issuer() as issuer:
        issuer.metadata["jwks_uri"] = f"{api.url}/keys"
        hub = edited(f'oidc = "{issuer.url}"\n{EVERYONE}')
        assert attempt(bearer(hub.url, issuer.token(hub.url))) == UNAVAILABLE
    hub.once_said("allow_private_untrusted")
    assert not api.seen


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        (None, None, "provider_changed"),
        ('["*"]', '["other"]', "provider_changed"),
        ("subjects", 'claims.tenant = "acme"\nsubjects', "provider_changed"),
        ("subjects", 'audience = "other"\nsubjects', "provider_changed"),
        ("subjects", f'partners.robot = "{Key().did}"\nsubjects', "provider_changed"),
        (', "shell"', "", "agent_not_granted"),
    ],
    ids=["removed", "subjects", "claims", "audience", "partners", "agents"],
)
def test_removing_or_narrowing_a_provider_ends_its_streams_and_tasks(edited, issuer, old, new, code):
    table = f'oidc = "{issuer.url}"\n{EVERYONE}'
    hub = edited(table)
    caller = bearer(hub.url, issuer.token(hub.url))
    task, events = hold(caller)
    edited(table.replace(old, new) if old else "")
    assert code in json.dumps(list(events)[-1])
    assert eventually(lambda: hub.log(task=task, kind="outcome"))[0]["code"] == code
    assert attempt(caller, "shell") != ADMITTED


def test_a_hubs_token_for_a_providers_caller_outlasts_a_restart_and_not_the_provider(edited, issuer):
    hub = edited(f'oidc = "{issuer.url}"\n{EVERYONE}')
    caller = bearer(hub.url, peers.oauth_exchange(hub.url, issuer.token(hub.url)).json()["access_token"])
    hub.stop()
    hub.start()
    assert attempt(caller) == ADMITTED
    edited("")
    assert attempt(caller) == (401, "provider_changed")


def test_widening_a_provider_disturbs_nothing(edited, issuer):
    hub = edited(f'oidc = "{issuer.url}"\nsubjects = ["robot"]\nagents = ["shell"]')
    caller = bearer(hub.url, issuer.token(hub.url))
    task, events = hold(caller)
    edited(f'oidc = "{issuer.url}"\nquota = "9/d"\n{EVERYONE}')
    assert state(caller.send("echo")) == "COMPLETED"
    assert state(caller.result("shell", "GetTask", id=task)) == "WORKING"
    caller.result("shell", "CancelTask", id=task)
    assert state(list(events)[-1]["statusUpdate"]) == "CANCELED"


def test_a_stream_ends_with_its_token_and_its_task_goes_on(edited, issuer):
    hub = edited(f'oidc = "{issuer.url}"\n{EVERYONE}')
    caller = bearer(hub.url, issuer.token(hub.url))
    task, _ = hold(caller)

    def watched():
        brief = bearer(hub.url, issuer.token(hub.url, exp=time.time() + 1))
        return brief.rpc("shell", "SubscribeToTask", id=task).text

    eventually(lambda: "credential_expired" in watched())
    assert state(caller.result("shell", "GetTask", id=task)) == "WORKING"


OIDC, WHO = 'oidc = "https://a.invalid"; ', '; subjects = ["*"]; agents = ["echo"]'
SPIFFE, CA = 'spiffe = "a.org"; keys = "keys.json"', 'client_ca = "ca.pem"'
MAPPED = f'partners.a = "{Key().did}"'
MISTAKES = [
    (WHO, "give `oidc`, `spiffe` or `client_ca`"),
    (OIDC + SPIFFE + WHO, "write two providers"),
    (OIDC + CA + WHO, "write two providers"),
    ('oidc = "http://a.invalid"' + WHO, "the issuer's https:// URL"),
    ('oidc = "https://a.invalid?b"' + WHO, "the issuer's https:// URL"),
    ('spiffe = "spiffe://a.org"' + WHO, "the trust domain alone"),
    ('spiffe = "a.org"' + WHO, "add `keys` for JWT-SVIDs"),
    (CA + '; keys = "keys.json"' + WHO, "it needs `oidc` or `spiffe`"),
    (OIDC + 'keys = "http://a.invalid"' + WHO, "a file or an https:// URL"),
    (OIDC + 'keys = "ftp://localhost"' + WHO, "a file or an https:// URL"),
    (OIDC + 'keys = "absent.json"' + WHO, "absent.json"),
    (OIDC + 'keys = "ca.pem"' + WHO, "not a JWK Set"),
    (OIDC + 'keys = "encrypting.json"' + WHO, "no usable public signing key"),
    (OIDC + 'audience = ""' + WHO, "it cannot be empty"),
    (OIDC + 'claims.scope = ""' + WHO, "a value cannot be empty"),
    (OIDC + 'audiences = "a"' + WHO, "the nearest is `audience`"),
    (OIDC + 'crl = "ca.pem"' + WHO, "it needs `client_ca`"),
    (CA + "; bound_tokens = true" + WHO, "are for tokens"),
    (f'{SPIFFE}; {CA}; claims.a = "b"' + WHO, "a certificate has no claims"),
    ('client_ca = "absent.pem"' + WHO, "absent.pem"),
    ('client_ca = "keys.json"' + WHO, "whole PEM certificates"),
    (CA + '; crl = "absent.crl"' + WHO, "absent.crl"),
    (CA + '; crl = "ca.pem"' + WHO, "must hold CRLs"),
    (CA + '; crl = "keys.json"' + WHO, "must hold CRLs"),
    (OIDC, "say who may call"),
    (OIDC + 'subjects = ["*.a.org"]; agents = ["echo"]', "`*` only at its end"),
    (OIDC + 'subjects = ["*"]', "go together"),
    (OIDC + 'subjects = ["*"]; agents = ["ecko"]', "the nearest is `echo`"),
    (SPIFFE + '; subjects = ["spiffe://a.org*"]; agents = ["echo"]', "the trust domain and a slash"),
    (f"{SPIFFE}; {MAPPED}", "the trust domain and a slash"),
    (OIDC + 'partners.a = "acme"', "DID"),
    (OIDC + MAPPED + '; quota = "1/d"', "a partner has its own"),
]
TLS = 'tls = { certificate = "server.pem", key = "server.key" }'


@pytest.fixture(scope="module")
def complaint(module_hub):
    hub = module_hub(f"{TLS}\n{AGENTS}")
    certificates(hub.folder)
    hub.write("keys.json", key_set(TokenKey().listed()))
    hub.write("encrypting.json", key_set(TokenKey().listed("enc")))

    def serve(table, settings=TLS, name="p"):
        hub.configure(f"{settings}\n{AGENTS}\n[providers.{name}]\n" + table.replace("; ", "\n"))
        said = hub.cli("serve", status=2).stderr
        assert "lazaret.toml, line" in said
        return said

    return serve


@pytest.mark.parametrize(("table", "hint"), MISTAKES, ids=[hint for _, hint in MISTAKES])
def test_a_mistake_in_a_provider_is_named_with_its_line(complaint, table, hint):
    assert hint in complaint(table)


def test_a_providers_name_must_be_plain(complaint):
    assert "letters" in complaint(OIDC + WHO, name='"a b"')


@pytest.mark.own_store
def test_client_certificates_need_the_hub_to_end_tls_itself(complaint):
    assert "add `tls`" in complaint(CA + WHO, "")
    proxied = f'{TLS}\nbehind_proxy = true\npublic_url = "https://hub.invalid"'
    assert "the proxy's certificate" in complaint(CA + WHO, proxied)
