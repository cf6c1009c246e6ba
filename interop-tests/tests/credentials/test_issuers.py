"""A partner's own issuer, with `lazaret` as its only tool: terms, revocation and status lists."""

import concurrent.futures
import json

import pytest

from harness.hub import eventually
from harness.partner import Caller, message, output, refusal, state
from harness.upstream import Upstream
from harness.website import LOOPBACK, Member, attempt


class Receiver(Upstream):
    status = 503

    def answer(self, request):
        return self.status, None


def running(caller):
    """A task that runs on, and its open stream."""
    events = caller.stream("shell", message=message("sleep 600"))
    return next(events)["task"]["id"], events


def outcome(hub, task):
    return eventually(lambda: hub.log(kind="outcome", task=task))[0]


def test_an_issuers_agents_come_and_go_within_its_terms(hub, acme, member):
    ada, grace = (
        acme.issue(member(web=True), agents=("echo", "other")),
        acme.issue(member(), "--format", "jwt"),
    )
    task = ada.send("echo", "hi")
    assert output(task) == "hi" and attempt(grace) == "admitted"
    assert attempt(ada, "other") == attempt(ada, "shell") == "agent_not_granted"
    assert refusal(grace.rpc("echo", "GetTask", id=task["id"]))[1] == "task_not_found"
    entry = hub.log(kind="admission", task=task["id"])[0]
    assert (entry["caller"]["subject"], entry["partner"], entry["credential"]) == (
        ada.did,
        acme.did,
        ada.credential_id,
    )

    token = grace.bearer()
    hub.cli("issuer", "trust", acme.did, "--agent", "shell", "--name", "Acme")
    assert (attempt(token), attempt(token, "shell")) == ("agent_not_granted", "admitted")
    row = next(line.split() for line in hub.cli("issuer", "list").stdout.splitlines() if acme.did in line)
    assert (row[1:3], row[-1]) == (["Acme", "trusted"], "shell")


def test_being_a_partner_makes_no_issuer_and_being_an_issuer_no_partner(hub, acme, member):
    assert attempt(acme) == "credential_required"
    partner = member()
    hub.cli("partner", "admit", partner.did, "--agent", "echo", "shell")
    assert attempt(partner) == "admitted" and attempt(partner.issue(member())) == "untrusted_issuer"


def test_a_stranger_makes_the_hub_fetch_nothing_that_it_names(hub, site, acme, member):
    stranger, holder = member(web=True), member(web=True)
    assert attempt(stranger.issue(holder)) == "untrusted_issuer"
    forged = holder.file.read_text().replace(stranger.did, acme.did)
    assert {attempt(holder.hold(forged)) for _ in range(5)} == {"invalid_proof"}
    named = stranger.document_path, stranger.list_path, holder.document_path
    assert [site.fetches(path) for path in named] == [0, 0, 0] and site.fetches(acme.document_path) <= 2


def test_a_credential_for_another_hub_or_past_its_issuers_time_is_refused(hub, acme, member):
    ada = member()
    elsewhere = "--issuer", acme.did, "--hub", "did:web:other.example", "--agent", "echo"
    assert (
        attempt(ada.hold(hub.cli("credential", "issue", ada.did, "--key", acme.key_file, *elsewhere).stdout))
        == "wrong_hub"
    )
    assert attempt(acme.issue(ada)) == "admitted"
    hub.cli("issuer", "trust", acme.did, "--agent", "echo", "--expires", "1s")
    eventually(lambda: attempt(ada) == "credential_expired")


def test_an_issuers_policy_holds_for_its_holders_and_another_issuer_is_no_way_around_it(hub, acme, member):
    hub.cli("issuer", "trust", acme.did, "--agent", "echo", "--attestation", "trial")
    ada, lax = acme.issue(member()), member()
    assert attempt(ada) == "attestation_required"
    called = hub.cli("call", f"{hub.url}/agents/echo/", "secret", *ada.flags, "--attest", "simulated")
    assert called.stdout == "secret"
    hub.cli("issuer", "trust", lax.did, "--agent", "echo")
    assert lax.issue(ada).result("echo", "ListTasks")["totalSize"] == 0


@pytest.mark.parametrize(
    ("revoke", "code"),
    [
        (lambda acme, ada: acme.hub.cli("issuer", "revoke", acme.did), "issuer_revoked"),
        (
            lambda acme, ada: acme.hub.cli("credential", "revoke", ada.credential_id, "--issuer", acme.did),
            "credential_revoked",
        ),
        (lambda acme, ada: acme.revoke(ada.file), "credential_revoked"),
        (lambda acme, ada: acme.revoke(ada.did), "credential_revoked"),
        (lambda acme, ada: acme.lists.pages.update({acme.list_path: 500}), "status_unavailable"),
    ],
)
def test_revocation_ends_credential_token_stream_and_task(hub, acme, member, revoke, code):
    ada, grace = acme.issue(member()), acme.issue(member())
    token = ada.bearer()
    task, events = running(token)
    revoke(acme, ada)
    assert code in json.dumps(list(events)[-1])
    assert outcome(hub, task)["state"] == "TASK_STATE_CANCELED"
    assert attempt(ada) == attempt(token) == code
    assert attempt(grace) == ("admitted" if code == "credential_revoked" else code)


def test_the_operators_revocation_does_not_wait_for_a_slow_list(hub, site, acme, member):
    _, events = running(acme.issue(member()))
    before = site.fetches(acme.list_path)
    site.open.clear()
    try:
        eventually(lambda: site.fetches(acme.list_path) > before)
        hub.cli("issuer", "revoke", acme.did)
        assert "issuer_revoked" in json.dumps(list(events)[-1])
    finally:
        site.open.set()


def test_trusting_an_issuer_again_revives_none_of_its_old_credentials(hub, acme, member):
    ada = acme.issue(member())
    hub.cli("issuer", "revoke", acme.did)
    hub.cli("issuer", "trust", acme.did, "--agent", "echo")
    assert attempt(ada) == "credential_revoked"
    eventually(lambda: attempt(acme.issue(member())) == "admitted")


def test_one_of_a_partners_credentials_can_be_revoked_and_stays_so_after_a_restart(new_hub):
    hub = new_hub().start()
    old = hub.admit("echo")
    new = hub.admit("echo", again=old)
    hub.cli("credential", "revoke", old.credential["id"])
    hub.kill()
    hub.start()
    assert (attempt(old), attempt(new)) == ("credential_revoked", "admitted")
    assert [line.split()[1] for line in hub.cli("credential", "list").stdout.splitlines()] == [
        "STATUS",
        "revoked",
        "valid",
    ]
    assert "unknown_credential" in hub.cli("credential", "revoke", "urn:nothing", status=1).stderr
    assert "unknown_issuer" in hub.cli("issuer", "revoke", old.did, status=1).stderr


def test_a_list_counts_only_from_its_issuer_for_its_url(hub, site, acme, member):
    other = member(web=True)
    other.issue(member())
    elsewhere = hub.folder / "elsewhere.list"
    hub.cli(
        "status-list",
        "new",
        elsewhere,
        "--url",
        f"{site.url}/x",
        "--key",
        acme.key_file,
        "--issuer",
        acme.did,
    )
    ada = acme.issue(member())
    for page, code in (
        (other.list_file, "invalid_status_list"),
        (404, "status_unavailable"),
        (elsewhere, "invalid_status_list"),
        (acme.list_file, "admitted"),
    ):
        site.pages[acme.list_path] = page
        eventually(lambda code=code: attempt(ada) == code)


def test_a_list_is_fetched_once_for_all_its_holders_and_only_through_the_guard(start, site):
    for settings, expected, fetches in (LOOPBACK, "admitted", 1), ("", "status_unavailable", 0):
        hub = start(settings)
        issuer = Member(hub, site)
        hub.cli("issuer", "trust", issuer.did, "--agent", "echo")
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert set(pool.map(attempt, [issuer.issue(Member(hub, site)) for _ in range(4)])) == {expected}
        assert site.fetches(issuer.list_path) == fetches


def test_a_key_that_the_issuer_drops_stops_its_cached_credentials(start, site):
    hub = start(f'{LOOPBACK}\ndid_cache = "1s"')
    issuer = Member(hub, site, site)
    hub.cli("issuer", "trust", issuer.did, "--agent", "echo")
    ada = issuer.issue(Member(hub, site))
    assert attempt(ada) == "admitted"
    issuer.document["assertionMethod"] = []
    eventually(lambda: attempt(ada) == "invalid_verification_method")


def test_a_webhook_hears_nothing_once_the_issuer_has_revoked(hub, acme, member):
    ada = acme.issue(member())
    with Receiver() as receiver:
        ada.rpc(
            "echo",
            "SendMessage",
            message=message(),
            configuration={"taskPushNotificationConfig": {"url": receiver.url}},
        )
        eventually(lambda: receiver.seen)
        acme.revoke(ada.credential_id)
        hub.once_said("given up")


def test_a_quota_is_shared_survives_a_renewal_and_starts_again(hub, acme, member):
    hub.cli("issuer", "trust", acme.did, "--agent", "echo", "--quota", "3/d")
    holders = [acme.issue(member()) for _ in range(2)]
    first = holders[0].send("echo", messageId="first")
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda one: one.rpc("echo", "SendMessage", message=message()), holders * 3))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 429, 429, 429, 429]
    hub.cli("issuer", "trust", acme.did, "--agent", "echo")
    assert refusal(holders[1].rpc("echo", "SendMessage", message=message())) == (429, "quota_exceeded")
    assert holders[0].send("echo", messageId="first")["id"] == first["id"]
    assert len(hub.log(kind="admission", partner=acme.did)) == 3

    hub.cli("issuer", "trust", acme.did, "--agent", "echo", "--quota", "1/s")
    for _ in range(2):
        eventually(lambda: holders[0].rpc("echo", "SendMessage", message=message()).status_code == 200)
    hub.cli("issuer", "trust", acme.did, "--agent", "echo", "--no-quota")
    assert [state(holders[0].send("echo")) for _ in range(3)] == ["COMPLETED"] * 3


def test_a_lodged_credential_admits_a_bare_signature_until_it_is_revoked(hub, acme, member):
    ada = acme.issue(member(web=True), agents=("echo",))
    bare = Caller(hub.url, keys=ada.keys)
    assert attempt(bare) == "credential_required"
    assert ada.did in hub.cli("credential", "lodge", hub.url, *ada.flags).stdout
    assert (attempt(bare), attempt(bare, "shell")) == ("admitted", "agent_not_granted")
    impostor = member().key
    impostor.id = ada.key.id
    assert attempt(bare.changed(keys=[impostor])) == "invalid_signature"
    acme.revoke(ada.did)
    eventually(lambda: attempt(bare) == "credential_revoked")


def test_verify_says_why_a_credential_fails(hub, site, acme, member):
    ada = acme.issue(member())
    reach = "--ca", site.ca, "--allow-private", "127.0.0.1", "--allow-private", "::1"

    def why(text, *options):
        return hub.cli("credential", "verify", hub.write("checked", text), *options, status=1).stderr

    good = ada.file.read_text()
    assert (
        "good"
        in hub.cli("credential", "verify", ada.file, *reach, "--issuer", acme.did, "--hub", hub.did).stdout
    )
    assert "--allow-private" in why(good, "--ca", site.ca)
    assert "untrusted_issuer" in why(good, *reach, "--issuer", ada.did)
    assert "wrong_hub" in why(good, *reach, "--hub", ada.did)
    assert "does not match" in why(good.replace('"shell"', '"other"'), *reach)
    assert "`hub`" in why(good.replace('"hub"', '"hob"'), *reach)
    assert "line" in why(good[:-30], *reach)
    acme.revoke(ada.file)
    assert f"{acme.did} has revoked" in why(good, *reach)
    brief = acme.issue(member(), "--expires", "1s")
    eventually(lambda: "expired at" in hub.cli("credential", "verify", brief.file, status=1).stderr)


def test_a_status_list_loses_nothing_to_a_mistake(hub, site, acme, member):
    ada, stranger = acme.issue(member()), member()
    acme.list_file.chmod(0o640)
    acme.revoke(ada.file)
    before = acme.list_file.read_bytes()
    signing = "--key", acme.key_file
    assert (
        "already exists"
        in hub.cli("status-list", "new", acme.list_file, "--url", site.url, *signing, status=2).stderr
    )
    assert (
        "nothing was revoked"
        in hub.cli("status-list", "revoke", acme.list_file, ada.did, "urn:x", *signing, status=1).stderr
    )
    foreign = "--key", stranger.key_file, "--hub", hub.did, "--status-list", acme.list_file, "--agent", "echo"
    assert acme.did in hub.cli("credential", "issue", ada.did, *foreign, status=2).stderr
    assert acme.list_file.read_bytes() == before and acme.list_file.stat().st_mode & 0o777 == 0o640

    acme.document["assertionMethod"].append(
        {"id": "#next", "type": "Multikey", "publicKeyMultibase": stranger.did[8:]}
    )
    hub.cli("status-list", "sign", acme.list_file, "--key", stranger.key_file, "--key-id", "next")
    assert b"#next" in acme.list_file.read_bytes() and attempt(ada) == "credential_revoked"


def test_a_list_that_was_changed_or_has_lost_its_register_is_not_signed(hub, acme, member):
    ada, grace = acme.issue(member()), acme.issue(member())
    clean = json.loads(acme.list_file.read_text())
    link = hub.folder / f"link-{acme.name}"
    link.symlink_to(acme.list_file)
    hub.cli("status-list", "revoke", link, ada.did, "--key", acme.key_file)
    assert link.is_symlink() and attempt(ada) == "credential_revoked"

    def refused(key_file):
        return hub.cli("status-list", "revoke", acme.list_file, grace.did, "--key", key_file, status=2).stderr

    assert "did not sign" in refused(ada.key_file)
    cleared = json.loads(acme.list_file.read_text()) | {"credentialSubject": clean["credentialSubject"]}
    acme.list_file.write_text(json.dumps(cleared))
    assert "did not sign" in refused(acme.key_file)
    acme.list_file.with_name(f".{acme.list_file.name}.issued").unlink()
    assert "keep it with the list" in refused(acme.key_file)
    # A refused attempt at a new list leaves no empty register, which would hide what was issued.
    anew = ("status-list", "new", acme.list_file, "--url", "https://example.com/l", "--key", acme.key_file)
    assert "already exists" in hub.cli(*anew, status=2).stderr
    assert not acme.list_file.with_name(f".{acme.list_file.name}.issued").exists()


def test_a_did_that_is_partner_and_issuer_is_two_callers(hub, acme):
    hub.cli("partner", "admit", acme.did, "--agent", "echo")
    acme.send("echo")
    assert acme.issue(acme).result("echo", "ListTasks")["totalSize"] == 0


def test_a_webhook_waits_out_an_outage_of_the_issuer(start, site):
    hub = start(f'{LOOPBACK}\nstatus_cache = "1s"\ndid_cache = "1s"')
    issuer = Member(hub, site, site)
    hub.cli("issuer", "trust", issuer.did, "--agent", "echo")
    ada = issuer.issue(Member(hub, site))
    token = ada.bearer()
    with Receiver() as receiver:
        token.rpc(
            "echo",
            "SendMessage",
            message=message(),
            configuration={"taskPushNotificationConfig": {"url": receiver.url}},
        )
        site.pages[issuer.document_path] = 503
        eventually(lambda: attempt(token) == "status_unavailable")
        before = site.fetches(issuer.list_path)
        eventually(lambda: site.fetches(issuer.list_path) > before)
        site.pages[issuer.document_path], receiver.status = issuer.document, 200
        eventually(lambda: any(b"TASK_STATE_COMPLETED" in request.body for request in receiver.seen))
