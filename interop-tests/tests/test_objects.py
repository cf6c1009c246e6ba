"""Large artifacts and archived sandboxes: in a folder, and in a real S3-compatible server."""

import shutil

import pytest

from harness.cluster import Through
from harness.governed import ask, ended, now
from harness.hub import AGENTS, eventually
from harness.keeper import PROCESS, Sandboxes
from harness.partner import output, refusal, state
from harness.seaweed import CREDENTIALS, PROGRAM, Seaweed
from harness.stored import holds, sql

pytestmark = pytest.mark.own_store
LARGE = "".join(f"{number}\n" for number in range(1, 60001))


@pytest.fixture(scope="module")
def server(needs, tmp_path_factory):
    needs(PROGRAM.exists(), "SeaweedFS, which interop-tests/run installs")
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture(autouse=True)
def credentials(monkeypatch):
    """Without them the hub would ask the machine's metadata service for some."""
    for name, value in CREDENTIALS.items():
        monkeypatch.setenv(name, value)


def test_by_default_a_large_artifact_is_a_file_that_erasure_removes(new_hub):
    hub = new_hub().start()
    alice = hub.admit("shell")
    small, large = alice.send("shell", "seq 10"), alice.send("shell", "seq 60000")
    assert len(list(hub.folder.glob(".lazaret/objects/v1/artifacts/*"))) >= 1
    assert int(sql(hub, "SELECT max(length(body)) FROM task_items")) < 1 << 18
    hub.kill()
    hub.start()
    assert [output(alice.result("shell", "GetTask", id=one["id"])) for one in (small, large)] == [
        LARGE[:21],
        LARGE,
    ]
    assert holds(hub, "59999")
    hub.cli("partner", "erase", alice.did)
    assert not holds(hub, "59998\\n59999")


def test_replicas_share_artifacts_and_believe_no_changed_one(new_cluster, server):
    prefix, table = server.new_prefix()
    cluster = new_cluster(AGENTS + table)
    one, two = cluster.replica().start(), cluster.replica().start()
    alice = one.admit("shell")
    task, there = Through(alice, one).send("shell", "seq 60000"), Through(alice, two)
    assert output(there.result("shell", "GetTask", id=task["id"])) == LARGE and not holds(
        one, "59998\\n59999"
    )
    name = f"{prefix}/{sql(one, 'SELECT object FROM task_items WHERE object IS NOT NULL')}"
    assert name in server.names(f"{prefix}/v1/artifacts")
    assert server.put(name, b'{"artifactId": "a", "parts": [{"text": "forged"}]}')
    assert refusal(there.rpc("shell", "GetTask", id=task["id"]))[1] == "object_damaged"
    two.cli("partner", "erase", alice.did)
    assert server.names(f"{prefix}/v1/artifacts") == []


def test_an_archived_sandbox_outlives_its_replica_and_its_bucket(new_cluster, new_hub, server):
    prefix, table = server.new_prefix()
    cluster = new_cluster(AGENTS + PROCESS.keeper() + table, 'lease = "5s"')
    one, two = cluster.replica().start(), cluster.replica().start()
    name = Sandboxes(two).spawn()
    Sandboxes(two).sh(name, "echo kept > /tmp/f")
    Sandboxes(two)("archive", name)
    assert len(server.names(f"{prefix}/v1/sandboxes")) == 1 and Sandboxes(two).on_disk() == []
    alice = one.admit("shell")
    task = Through(alice, two).send("shell", "seq 60000")
    one.cli("backup", "backup", "--with-keys")
    two.kill()
    shutil.rmtree(two.folder / ".lazaret/saved")
    eventually(lambda: len(ask(one, "replica", "list")) == 1)

    alone = new_hub(AGENTS + PROCESS.keeper())
    alone.cli("restore", one.folder / "backup")
    for hub in (one, alone.start()):
        Sandboxes(hub)("resume", name)
        assert Sandboxes(hub).sh(name, "cat /tmp/f") == "kept\n"
    assert output(alone.admit("shell", again=alice).result("shell", "GetTask", id=task["id"])) == LARGE


def test_a_task_is_complete_only_once_its_artifact_can_be_stored(new_hub):
    hub = new_hub().start()
    alice, obstacle = hub.admit("shell"), hub.write(".lazaret/objects/v1", "not a folder")
    task = alice.send("shell", "seq 60000", wait=False)
    hub.once_said("the object store failed")
    assert state(alice.send("shell", "true")) == "COMPLETED"
    assert state(now(alice, "shell", task)) == "WORKING"
    obstacle.unlink()
    assert output(ended(alice, "shell", task)) == LARGE
