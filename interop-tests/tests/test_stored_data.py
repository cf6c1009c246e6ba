"""Stored data lasts: through later formats, a backup, a move to PostgreSQL and a full disk."""

import hashlib
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.governed import Api, ask, ended, pending, pointed_at, run, start
from harness.hub import CHECKOUT, eventually
from harness.partner import HTTP, Partner, envelope, message, output, refusal, state
from harness.postgres import client, psql
from harness.stored import CONFIG, FIXTURES, SECRET, fill, sql

pytestmark = pytest.mark.own_store
DATABASES = ["sqlite", "postgres"]
FORMATS = sorted(path.stem for path in (CHECKOUT / "hub/src/store/schema").iterdir())


@pytest.fixture
def api():
    with Api() as server:
        yield server


@pytest.fixture
def hub_on(new_hub, api, request):
    def make(database):
        hub = new_hub(pointed_at(api, CONFIG))
        if database == "postgres":
            hub.database = request.getfixturevalue("postgres").new_database()
            hub.configure(hub.config)
        return hub

    return make


def partner_of(hub, known):
    return Partner(
        hub.url, hub.write("key", known["key"]), hub.write("credential", json.dumps(known["credential"]))
    )


def finds_again(hub, api, known, has_actions=True):
    """A serving hub has all that `fill` made, and goes on from it."""
    alice = partner_of(hub, known)
    assert [alice.result("a", "GetTask", id=task["id"]) for task in known["tasks"]] == known["tasks"]
    assert ask(hub, "partner", "list") == known["partners"]
    if has_actions:
        assert ask(hub, "approval", "list", "--all")[-1:] == known["approvals"]
        assert ask(hub, "task", "effects", known["tasks"][1]["id"]) == known["effects"]
    assert output(run(alice, "a", 'try /use -H "Authorization: $TOKEN" -d 1')).split() == ["200"]
    assert api.seen[-1].headers["authorization"] == SECRET
    done = sql(hub, f"SELECT id FROM tasks WHERE partner = '{alice.did}' AND state LIKE '%COMPLETED'").split()
    assert alice.result("a", "ListTasks", status="TASK_STATE_COMPLETED")["totalSize"] == len(done) > 2


def starts_with_the_log(hub, known):
    return [entry["hash"] for entry in hub.log()][: len(known["log"])] == known["log"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_store_of_each_format_opens_whole(hub_on, api, name):
    """The fixtures before format 4 are that one's rows in the tables of their own time."""
    database, number = name.split("-")
    hub = hub_on(database)
    shutil.copytree(FIXTURES / "keys", hub.folder / ".lazaret/keys")
    if hub.database:
        psql(hub.database, (FIXTURES / f"{name}.sql").read_text())
    else:
        shutil.copy(FIXTURES / f"{name}.db", hub.folder / ".lazaret/lazaret.db")
    known = json.loads((FIXTURES / f"{database}-{max(int(number), 4)}.json").read_text())
    # Its partner's terms and credential have long run out.
    fresh = hub.start().admit("a", again=partner_of(hub, known))
    partners = ask(hub, "partner", "list")
    revoked = [{one["name"]: one["revoked"] for one in listed} for listed in (partners, known["partners"])]
    assert revoked[0] == revoked[1]
    finds_again(hub, api, known | {"credential": fresh.credential, "partners": partners}, number != "1")
    bundle = hub.write("bundle", hub.cli("log", "export").stdout)
    hub.cli("log", "verify", bundle, "--hub", hub.did)
    assert all(hash in bundle.read_text() for hash in known["log"])


@pytest.mark.parametrize("database", DATABASES)
def test_listings_have_each_task_once_whether_or_not_it_has_ended(hub_on, api, database):
    def listed(**filters):
        page = alice.result("a", "ListTasks", **filters)
        assert page["totalSize"] == len(page["tasks"])
        return [task["id"] for task in page["tasks"]]

    def by_state():
        return [listed(status=f"TASK_STATE_{name}") for name in ("WORKING", "COMPLETED", "FAILED")]

    def for_the_operator(*options):
        return [one["id"] for one in ask(hub, "task", "list", *options)]

    hub = hub_on(database).start()
    alice, bob, carol = (hub.admit("a") for _ in range(3))
    done, failed, bobs = (run(*it)["id"] for it in ((alice, "a", ""), (alice, "a", "false"), (bob, "a", "")))
    live, carols = (start(caller, "a", "get /gate") for caller in (alice, carol))
    eventually(lambda: len(api.seen) == 2)
    assert (listed(), by_state()) == ([live["id"], failed, done], [[live["id"]], [done], [failed]])
    assert for_the_operator("--partner", alice.did) == listed()
    assert for_the_operator("--partner", carol.did) == [carols["id"]]
    assert for_the_operator("--agent", "a") == [carols["id"], live["id"], bobs, failed, done]
    api.open.set()
    ended(alice, "a", live)
    assert (listed(), by_state()) == ([live["id"], failed, done], [[], [live["id"], done], [failed]])


@pytest.mark.parametrize("database", DATABASES)
def test_a_newer_store_is_refused_untouched(hub_on, database):
    def contents():
        if hub.database:
            return client("pg_dump", hub.database, "--restrict-key=same")
        return hashlib.sha256((hub.folder / ".lazaret/lazaret.db").read_bytes()).digest()

    hub = hub_on(database)
    hub.cli("log", "key")
    sql(hub, "UPDATE format SET number = 999" if hub.database else "PRAGMA user_version = 999")
    before = contents()
    for command in (["serve"], ["partner", "list"], ["backup", "copy"]):
        told = hub.cli(*command, status=None)
        assert told.returncode and "format 999 needs a newer Lazaret" in told.stderr
    assert contents() == before


@pytest.mark.parametrize("source", DATABASES)
@pytest.mark.parametrize("target", DATABASES)
def test_a_backup_of_a_serving_hub_is_restored_under_a_new_origin(hub_on, api, source, target):
    old = hub_on(source).start()
    known = fill(old)
    alice = partner_of(old, known)
    token, held = alice.token(), start(alice, "a", "try /pay -d 6")
    [approval] = pending(old, held)
    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit(lambda: [run(alice, "a", "true") for _ in range(10)])
        old.cli("backup", backup := old.folder / "backup.tar.zst")
        busy.result()
    HTTP.send(used := alice.request("/agents/a/", envelope("ListTasks", {}))).raise_for_status()
    later, origin = run(alice, "a", "true"), old.cli("log", "checkpoint").stdout.split("\n")[0]
    old.stop()

    new = hub_on(target)
    new.port = old.port
    assert "keys_missing" in new.cli("restore", backup, status=2).stderr
    shutil.copytree(old.folder / ".lazaret/keys", new.folder / ".lazaret/keys", dirs_exist_ok=True)
    warned = new.cli("restore", backup).stderr
    assert "Revocations" in warned and "Effects" in warned
    assert "store_not_empty" in new.cli("restore", backup, status=1).stderr

    assert new.start().did == old.did
    assert alice.bearer(token).rpc("a", "ListTasks").status_code == 401
    assert refusal(HTTP.send(used)) == (401, "signature_replayed")
    assert (
        state(ended(alice, "a", held)) == "FAILED" and alice.error("a", "GetTask", id=later["id"]) == -32001
    )
    new.cli("approval", "approve", approval["id"], status=1)
    finds_again(new, api, known)
    [restored] = new.log(kind="restored")
    assert (
        restored["checkpoint"].split("\n")[0] == origin != new.cli("log", "checkpoint").stdout.split("\n")[0]
    )
    assert starts_with_the_log(new, known) and "/pay 6" not in api.sent()


def test_a_backup_has_keys_only_if_asked_and_a_damaged_one_changes_nothing(hub_on, api):
    old = hub_on("sqlite").start()
    known = fill(old)
    old.stop()
    old.cli("backup", "plain")
    old.cli("backup", "whole", "--with-keys")
    assert "exists already" in old.cli("backup", "plain", status=2).stderr
    assert (old.folder / "whole").stat().st_mode & 0o077 == 0

    new, whole = hub_on("sqlite"), (old.folder / "whole").read_bytes()
    assert "keys_missing" in new.cli("restore", old.folder / "plain", status=2).stderr
    middle = len(whole) // 2
    for damaged in (
        b"",
        b"text",
        whole[:-1],
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
    ):
        (new.folder / "damaged").write_bytes(damaged)
        assert "invalid_backup" in new.cli("restore", "damaged", status=2).stderr
    # What a store that crashed and was then deleted has left.
    crashed = hub_on("sqlite").start()
    crashed.admit("a")
    crashed.kill()
    shutil.copy(crashed.folder / ".lazaret/lazaret.db-wal", new.folder / ".lazaret")
    new.cli("restore", old.folder / "whole")
    finds_again(new.start(), api, known)


def test_a_move_to_postgres_keeps_the_very_log(hub_on, postgres, api):
    hub = hub_on("sqlite").start()
    known = fill(hub)
    alice = partner_of(hub, known)
    large, token = run(alice, "a", "seq 60000"), alice.token()
    HTTP.send(used := alice.request("/agents/a/", envelope("ListTasks", {}))).raise_for_status()
    key, kept = hub.cli("log", "key").stdout, hub.write("kept", hub.cli("log", "checkpoint").stdout)
    assert "hub_is_serving" in hub.cli("migrate", status=1).stderr
    hub.stop()
    assert "nothing_to_migrate" in hub.cli("migrate", status=2).stderr
    hub.database = postgres.new_database()
    hub.configure(hub.config)
    assert "lazaret migrate" in hub.cli("serve", status=2).stderr
    hub.cli("migrate")

    finds_again(hub.start(), api, known | {"tasks": [*known["tasks"], large]})
    assert alice.bearer(token).rpc("a", "ListTasks").status_code == 200
    assert refusal(HTTP.send(used)) == (401, "signature_replayed")
    bundle = hub.write("bundle", hub.cli("log", "export", "--deep").stdout)
    hub.cli("log", "verify", bundle, "--key", key, "--checkpoint", kept, "--deep")
    hub.stop()
    hub.database = None
    hub.configure(hub.config)
    assert "put that back" in hub.cli("serve", status=2).stderr


@pytest.fixture
def small_disk(needs, tmp_path):
    needs(os.geteuid() == 0, "root")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m,mode=700", "none", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_refuses_work_loses_nothing_and_is_recovered_from(small_disk, hub_on, api):
    hub = hub_on("sqlite")
    (hub.folder / ".lazaret").symlink_to(small_disk)
    hub.start().cli("secret", "set", "api", stdin=SECRET)
    alice, acknowledged = hub.admit("a").bearer(), []
    subprocess.run(
        ["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=4k"], capture_output=True, check=False
    )

    def is_refused():
        script = f"curl -s $API/write -d {len(acknowledged)}"
        reply = alice.rpc(
            "a", "SendMessage", message=message(script), configuration={"returnImmediately": True}
        )
        if "result" in reply.json():
            return acknowledged.append(reply.json()["result"]["task"])
        assert refusal(reply) == (503, "store_unavailable")
        return True

    eventually(is_refused)
    (small_disk / "filler").unlink()
    eventually(lambda: not is_refused())
    tasks = [ended(alice, "a", task) for task in acknowledged]
    assert state(tasks[-1]) == "COMPLETED"
    assert alice.result("a", "ListTasks")["totalSize"] == len(tasks)
    logged = [entry for entry in hub.log(kind="egress") if entry["verdict"] == "allow"]
    assert len(set(api.sent())) == len(api.sent()) <= len(logged)
