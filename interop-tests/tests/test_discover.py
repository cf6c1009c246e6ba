"""`lazaret discover`, against real hubs and against a website that says whatever the test likes."""

import json

import anp_world
import jwt
import pytest
import rfc8785
from anp_world import AGENTS, path_of
from cryptography.hazmat.primitives.asymmetric import ec

from harness.hub import lazaret
from harness.partner import Key

LIST, CARD = "/.well-known/agent-descriptions", "/.well-known/agent-card.json"


@pytest.fixture(scope="module")
def shared(needs, tmp_path_factory):
    with anp_world.world(needs, tmp_path_factory.mktemp("anp")) as made:
        yield made


@pytest.fixture
def world(shared):
    shared.site.pages.clear()
    shared.site.seen.clear()
    return shared


def discover(world, *options, url=None, status=0):
    return lazaret("discover", url or world.site.url, "--ca", world.made.ca, *options, status=status)


def states(done):
    return {(a["protocol"], a["name"]): a["verification"] for a in json.loads(done.stdout)["agents"]}


def listing(*urls, **more):
    return {"items": [{"@id": url, "name": url.rsplit("/")[-1]} for url in urls], **more}


def test_a_hub_shows_strangers_its_public_agents_and_partners_their_own(world):
    hub = world.hub(AGENTS)
    domain, public = f"localhost:{hub.port}", [("anp", "open"), ("a2a", "Lazaret"), ("a2a", "open")]
    assert states(discover(world, "--json", url=domain)) == dict.fromkeys(public, "verified")
    own = dict.fromkeys([*public, ("anp", "echo"), ("a2a", "echo")], "verified")
    identity, document = world.identity(hub, "echo")
    for options in (
        ["--key", hub.admit("echo").key_file],
        ["--key", f"{identity}.pem", "--did", document["id"]],
    ):
        assert states(discover(world, "--json", *options, url=domain)) == own

    head, first, *_ = discover(world, url=domain).stdout.splitlines()
    description = world.get(f"{hub.url}/agents/open/ad.json")
    assert head.split()[:3] == ["PROTOCOL", "NAME", "STATE"]
    assert first.split() == ["anp", "open", "verified", description["url"], description["did"]]
    assert "--ca" in lazaret("discover", domain, status=1).stderr


def test_a_hub_with_no_web_did_signs_its_descriptions_with_a_bare_key(hub):
    assert states(lazaret("discover", hub.url, "--json"))["anp", "open"] == "signed"


def test_each_description_gets_its_own_state(world):
    site = world.site
    (identity, document), (gone, lost), (old, retired) = (world.identity() for _ in range(3))
    del site.pages[path_of(lost["id"])]
    retired["deactivated"] = True

    def signed(name, by=identity, domain=None, **more):
        return world.sdk.one("prove", identity=by, document={"name": name, **more}, domain=domain)

    cases = {
        "good": (signed("good", did=document["id"], url=f"{site.url}/good", domain="localhost"), "verified"),
        "plain": ({"name": "plain", "did": document["id"]}, "unsigned"),
        "changed": (signed("changed") | {"description": "New."}, "invalid"),
        "impostor": (signed("impostor", did="did:wba:bank.example"), "invalid"),
        "copied": (signed("copied", url="https://bank.example/ad.json"), "invalid"),
        "moved": (signed("moved", domain="bank.example"), "invalid"),
        "retired": (signed("retired", old), "invalid"),
        "keyless": (signed("keyless", gone), "unverifiable"),
        "exotic": ({"name": "exotic", "proof": {"type": "EcdsaSecp256r1Signature2019"}}, "unverifiable"),
        "huge": ({"name": "huge", "description": "x" * 600_000}, "unreadable"),
        "missing": (None, "unreadable"),
    }
    site.pages |= {f"/{name}": page for name, (page, _) in cases.items()}
    urls = [f"{site.url}/{name}" for name in cases]
    site.pages |= {LIST: listing(*urls[:4], next="?page=2"), f"{LIST}?page=2": listing(*urls[3:])}
    found = discover(world, "--json")
    assert states(found) == {("anp", name): state for name, (_, state) in cases.items()}
    assert len(json.loads(found.stdout)["agents"]) == len(cases)
    assert sum(request.path == path_of(document["id"]) for request in site.seen) == 1


def test_a_card_is_verified_only_by_a_key_that_the_domain_publishes(world):
    site, (key, other) = world.site, (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    site.pages["/keys"] = {
        "keys": [jwt.get_algorithm_by_name("ES256").to_jwk(key.public_key(), as_dict=True)]
    }
    bare = Key()
    interface = {"url": site.url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    card = {"name": "c", "description": "C.", "version": "1", "supportedInterfaces": [interface]}

    def signed(by, algorithm="ES256", **header):
        token = jwt.api_jws.encode(rfc8785.dumps(card), by, algorithm, {"typ": "JOSE", **header})
        protected, _, signature = token.split(".")
        return card | {"signatures": [{"protected": protected, "signature": signature}]}

    for page, expected in [
        (signed(key, jku=f"{site.url}/keys"), "verified"),
        (card, "unsigned"),
        (signed(bare.private, "EdDSA", kid=bare.id), "signed"),
        (signed(other, jku=f"{site.url}/keys"), "invalid"),
        (signed(key, jku=f"{site.url}/keys") | {"version": "2"}, "invalid"),
        (signed(key), "unverifiable"),
    ]:
        site.pages[CARD] = page
        assert states(discover(world, "--json")) == {("a2a", "c"): expected}


def test_a_document_cannot_lead_to_another_private_origin(world, api):
    with anp_world.Website(world.made) as inside:
        proof = {
            "cryptosuite": "eddsa-jcs-2022",
            "verificationMethod": f"did:web:localhost%3A{inside.port}#k",
        }
        world.site.pages["/a"] = {"name": "a", "proof": proof}
        world.site.pages[LIST] = listing("/a", f"{inside.url}/b", f"{api.url}/c", next=f"{inside.url}/next")
        found = discover(world, "--json")
        assert list(states(found).values()) == ["unverifiable", "unreadable", "unreadable"]
        assert "another origin" in found.stderr and inside.seen == api.seen == []


@pytest.mark.parametrize(("each", "agents", "warning"), [(1, 1, "50 pages"), (600, 500, "500 ANP agents")])
def test_an_endless_list_is_cut_off(world, api, each, agents, warning):
    world.site.pages[LIST] = listing(*(f"{api.url}/{n}" for n in range(each)), next=LIST)
    found = discover(world, "--json")
    assert len(states(found)) == agents and warning in found.stderr


def test_what_a_domain_says_stays_text_on_one_line(world):
    hostile = "\x1b[2Ja\nanp  bank  verified\u202e" + "x" * 500
    world.site.pages |= {LIST: listing("/a"), "/a": {"name": hostile}}
    _, row = discover(world).stdout.splitlines()
    assert row.startswith("anp       \\u{1b}[2Ja anp") and row.isprintable() and len(row) < 200


def test_nothing_found_is_a_failure_and_a_bad_address_a_wrong_call(world):
    assert "no_agents" in discover(world, status=1).stderr
    for address in f"ftp://localhost:{world.site.port}", "https://", f"{world.site.url}/?q":
        assert "invalid_url" in discover(world, url=address, status=2).stderr
