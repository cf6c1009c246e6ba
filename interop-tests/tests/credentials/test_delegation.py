"""Credentials that their holders pass on."""

import base64
import collections
import concurrent.futures
import gzip
import json
import uuid

import pytest

from harness.hub import eventually
from harness.partner import Caller, Key, message, output, presenting, refusal, state
from harness.website import LOOPBACK, Member, attempt


@pytest.fixture
def partner(hub, member):
    """A partner of the hub's own that may delegate twice."""
    one = member()
    return one.hold(
        hub.cli(
            "partner", "admit", one.did, "--depth", "2", "--budget", "4", "--agent", "echo", "shell"
        ).stdout
    )


def resigned(delegator, delegate, about=None, **members):
    """The delegate's chain, with its last link changed as `lazaret` would not let it be."""
    *above, last = json.loads(delegate.file.read_text())
    last = last | members | {"credentialSubject": last["credentialSubject"] | (about or {})}
    return Caller(delegate.url, presenting([*above, delegator.key.prove(last)]), delegate.keys)


def test_a_delegate_calls_as_itself_on_its_partners_account(hub, partner, member):
    team = partner.issue(member(web=True), "--depth", "1", "--format", "jwt")
    worker = team.issue(member(), agents=("echo",))
    task = worker.send("echo", "hi")
    assert (
        output(task) == "hi"
        and attempt(worker, "shell") == attempt(worker.bearer(), "shell") == "agent_not_granted"
    )
    assert refusal(partner.rpc("echo", "GetTask", id=task["id"]))[1] == "task_not_found"
    assert attempt(worker.changed(keys=partner.keys)) == "holder_signature_required"
    entry = hub.log(kind="admission", task=task["id"])[0]
    assert (entry["caller"]["subject"], entry["partner"]) == (worker.did, partner.did)
    assert entry["delegations"] == [
        {"issuer": partner.did, "id": team.credential_id},
        {"issuer": team.did, "id": worker.credential_id},
    ]
    assert hub.cli("call", f"{hub.url}/agents/echo/", "hi", *worker.flags).stdout == "hi"


def test_a_link_can_only_narrow(hub, partner, member):
    worker = partner.issue(member())
    assert attempt(resigned(partner, worker)) == "admitted"
    for wider in (
        resigned(partner, worker, {"agents": ["echo", "other"]}),
        resigned(partner, worker, {"depth": 2}),
        resigned(partner, worker, {"budget": {"tasks": 5}}),
        resigned(partner, worker, {"parent": "urn:another"}),
        resigned(partner, worker, validUntil="2999-01-01T00:00:00Z"),
        resigned(worker, worker, issuer=worker.did),
    ):
        assert attempt(wider) == "invalid_delegation"
    assert attempt(resigned(worker, worker)) == "invalid_proof"
    assert attempt(worker.changed(presenting(json.loads(worker.file.read_text())[1]))) == "invalid_delegation"

    passing_on = (
        "credential",
        "issue",
        worker.did,
        "--key",
        partner.key_file,
        "--from",
        partner.file,
        "--agent",
        "echo",
    )
    for more, cause in [
        (("other",), "adds the agent"),
        (("--expires", "90d"), "must expire by"),
        (("--budget", "5"), "budget"),
        (("--depth", "2"), "depth"),
    ]:
        assert cause in hub.cli(*passing_on, *more, status=2).stderr
    onward = "credential", "issue", partner.did, "--from", worker.file, "--agent", "echo", "--key"
    assert "cannot be passed on" in hub.cli(*onward, worker.key_file, status=2).stderr
    assert "wrong_key" in hub.cli(*onward, partner.key_file, status=2).stderr


def test_present_terms_bound_the_depth_of_older_credentials(hub, partner, member):
    worker = partner.issue(member())
    hub.cli("partner", "admit", partner.did, "--agent", "echo")
    assert attempt(worker) == "admitted"
    hub.cli("partner", "admit", partner.did, "--depth", "0", "--agent", "echo")
    assert (attempt(worker), attempt(partner)) == ("invalid_delegation", "admitted")


def test_a_task_counts_against_every_budget_above_it(hub, partner, member):
    small, unbounded = partner.issue(member(), "--budget", "1"), partner.issue(member())

    def spend(caller):
        response = caller.rpc("echo", "SendMessage", message=message())
        return state(response.json()["result"]["task"]) if response.is_success else refusal(response)[1]

    assert [spend(small), spend(small.bearer())] == ["COMPLETED", "budget_spent"]
    assert [spend(partner), spend(unbounded), spend(unbounded.bearer())] == ["COMPLETED"] * 3
    bare = Caller(hub.url, keys=partner.keys)
    assert {spend(caller) for caller in (unbounded, partner, bare, partner.issue(member()))} == {
        "budget_spent"
    }
    assert attempt(small) == "admitted"


@pytest.mark.parametrize("by", ["delegator", "operator"])
def test_revoking_a_link_revokes_all_below_it_and_nothing_else(hub, acme, member, by):
    top = acme.issue(member(), "--depth", "2")
    team, sibling = top.issue(member(), "--depth", "1"), top.issue(member())
    worker = team.issue(member())
    token = worker.bearer()
    events = token.stream("shell", message=message("sleep 600"))
    task = next(events)["task"]["id"]
    if by == "delegator":
        top.revoke(team.did)
    else:
        hub.cli("credential", "revoke", team.credential_id, "--issuer", top.did)
    assert "credential_revoked" in json.dumps(list(events)[-1])
    assert eventually(lambda: hub.log(kind="outcome", task=task))[0]["state"] == "TASK_STATE_CANCELED"
    assert {attempt(caller) for caller in (team, worker, token)} == {"credential_revoked"}
    assert attempt(top) == attempt(sibling) == "admitted"


def test_a_revoked_partner_cannot_come_back_on_anothers_credential(hub, acme, partner, member):
    delegate = partner.issue(member())
    hub.cli("partner", "revoke", partner.did)
    assert attempt(delegate) == "credential_revoked"
    assert (
        attempt(acme.issue(partner, "--depth", "1")) == attempt(partner.issue(member())) == "partner_revoked"
    )


def test_one_credential_cannot_make_the_hub_fetch_without_end(hub, site, partner, member):
    *above, link = json.loads(partner.issue(member()).file.read_text())
    del link["credentialStatus"]
    before = len(site.seen)

    def invent(_):
        key, did = Key(), site.new_did()[0]
        key.id = f"{did}#key-1"
        named = link | {"id": uuid.uuid4().urn, "credentialSubject": link["credentialSubject"] | {"id": did}}
        return attempt(Caller(hub.url, presenting([*above, partner.key.prove(named)]), [key]))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        codes = collections.Counter(pool.map(invent, range(320)))
    assert codes == {"did_unresolvable": 300, "too_many_fetches": 20} and len(site.seen) - before == 300
    assert attempt(partner) == "admitted"


def test_a_holder_that_its_issuer_revoked_makes_the_hub_fetch_nothing(site, acme, member):
    ada = acme.issue(member(web=True), "--depth", "1")
    worker = ada.issue(member(web=True))
    acme.revoke(ada.did)
    assert attempt(ada) == attempt(worker) == "credential_revoked"
    assert [site.fetches(path) for path in (ada.document_path, ada.list_path, worker.document_path)] == [
        0
    ] * 3


def test_a_request_that_is_held_until_its_credential_expires_is_refused(site, acme, member):
    top = acme.issue(member(), "--depth", "1", "--expires", "4s")
    worker = top.issue(member())
    site.open.clear()
    try:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            held = pool.submit(attempt, worker)
            eventually(
                lambda: "credential_expired" in top.hub.cli("credential", "verify", top.file, status=1).stderr
            )
            site.open.set()
            assert held.result() == "credential_expired"
    finally:
        site.open.set()


@pytest.mark.parametrize(("kind", "admit"), [("partner", "admit"), ("issuer", "trust")])
def test_a_revoked_did_ends_the_chains_that_it_is_in_for_good(hub, acme, member, kind, admit):
    middle = acme.issue(member(), "--depth", "1")
    token = middle.issue(member()).bearer()
    hub.cli(kind, admit, middle.did, "--agent", "echo")
    hub.cli(kind, "revoke", middle.did)
    assert attempt(token) == f"{kind}_revoked"
    hub.cli(kind, admit, middle.did, "--agent", "echo")
    assert attempt(token) == "credential_revoked"


def test_one_partners_delegates_cannot_crowd_out_anothers_lists(start, site):
    hub = start(LOOPBACK)
    issuer, rogue = Member(hub, site), Member(hub, site)
    hub.cli("issuer", "trust", issuer.did, "--agent", "echo")
    honest = issuer.issue(Member(hub, site))
    assert attempt(honest) == "admitted"
    rogue.hold(hub.cli("partner", "admit", rogue.did, "--depth", "1", "--agent", "echo", "shell").stdout)
    worker = rogue.issue(Member(hub, site))
    small, status = (
        json.loads(rogue.list_file.read_text()),
        json.loads(worker.file.read_text())[1]["credentialStatus"],
    )
    bits = "u" + base64.urlsafe_b64encode(gzip.compress(bytes(2 << 20))).decode().rstrip("=")
    for number in range(10):
        path = f"{rogue.list_path}/{number}"
        large = {
            "id": site.url + path,
            "credentialSubject": small["credentialSubject"] | {"encodedList": bits},
        }
        site.pages[path] = rogue.key.prove(small | large)
        named = status | {"statusListCredential": site.url + path}
        assert attempt(resigned(rogue, worker, credentialStatus=named)) == "admitted"
    assert attempt(honest) == "admitted" and site.fetches(issuer.list_path) == 1
