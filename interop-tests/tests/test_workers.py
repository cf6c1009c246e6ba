"""`lazaret worker`: joining, placement, draining, and what a lost or revoked worker can no longer do."""

import contextlib
import os
import shutil
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import confidential
from harness.cluster import Through, Worker, ends, listed
from harness.governed import Api, ask, ended, pointed_at, run, settled, shell, start
from harness.hub import eventually
from harness.images import Layout, agent, layer
from harness.keeper import DONE, GVISOR, MICROVM, PROCESS, Sandboxes, said
from harness.partner import cause, output, state
from harness.stored import CONFIG, SECRET, holds

pytestmark = pytest.mark.own_store
AGENTS = CONFIG + shell("again", "retries = 2\npool = 0")


@pytest.fixture
def api():
    with Api() as server:
        yield server
        server.open.set()


@pytest.fixture
def lone(new_cluster, api):
    """Starts one hub, on SQLite, that runs no sandbox itself. Returns it with its cluster and a partner.

    An agent that serves its own card loads only once a worker has joined: one with the settings in `needs`.
    """

    def make(config=AGENTS, settings="", agents=("a", "again"), needs=None):
        cluster = new_cluster(pointed_at(api, config), f"workers = true\n{settings}", database=None)
        hub = cluster.replica()
        with ThreadPoolExecutor(1) as threads:
            starting = threads.submit(hub.start)
            if needs is not None:
                hub.once_said("waiting for a worker")
                cluster.join(needs)
            starting.result()
        hub.cli("secret", "set", "api", stdin=SECRET)
        return cluster, hub, Through(hub.admit(*agents), hub)

    return make


def worker_of(hub, task):
    return [entry["worker"] for entry in hub.log(kind="sandbox", task=task["id"])]


def in_memory(hub, text):
    pid = hub.process.pid
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if " rw" in line]
        for first, last in spans:
            # It may have been unmapped since.
            with contextlib.suppress(OSError):
                if text.encode() in os.pread(memory.fileno(), last - first, first):
                    return True
    return False


def test_a_task_runs_on_a_worker_that_never_has_the_secret(lone, api):
    cluster, hub, alice = lone()
    waiting = start(alice, "a", 'echo hi >/out/f; try /use -H "Authorization: $TOKEN" -d 1')
    worker = cluster.join()
    task = ended(alice, "a", waiting)
    assert output(task).startswith("200") and len(task["artifacts"]) == 2
    assert api.seen[0].headers["authorization"] == SECRET
    assert worker_of(hub, task) == [worker.name] and hub.runs_no_sandbox()
    assert not holds(worker, SECRET) and not (worker.folder / ".lazaret/keys").exists()
    assert in_memory(worker, worker.name) and not in_memory(worker, SECRET)
    assert hub.cli("run", "a", "echo asked").stdout == "asked\n"


def test_a_token_works_once_in_time_and_only_with_its_own_hubs(lone):
    cluster, hub, _ = lone()
    token, brief = cluster.token(), cluster.token("--expires", "1s")
    first = cluster.worker().start(token)

    def refusal(token, worker=None):
        worker = worker or cluster.worker()
        return worker.cli("worker", "--token-file", worker.write("token", token), status=None).stderr

    assert "join_token_required" in cluster.worker().cli("worker", status=2).stderr
    assert "invalid_join_token" in refusal(token)
    time.sleep(1)
    assert "invalid_join_token" in refusal(brief)
    assert "token" in refusal(token[:-9])
    assert [one["name"] for one in ask(hub, "worker", "list")] == [first.name]
    assert token.strip() not in str(hub.log()) and len(hub.log(kind="worker")) == 1
    first.stop()
    assert first.start().name == ask(hub, "worker", "list")[0]["name"]

    other, impostor, _ = lone()
    misled = Worker(cluster.folder / "misled", other.addresses)
    with misled.spawn("worker", "--token-file", misled.write("token", cluster.token())) as process:
        assert "cannot be reached" in process.stderr.readline()
        process.kill()
    assert ask(impostor, "worker", "list") == []
    shutil.copytree(hub.folder / ".lazaret/keys", (beside := cluster.worker()).folder / ".lazaret/keys")
    assert "hub's keys" in refusal(cluster.token(), beside)


def test_the_listener_gives_nothing_to_a_client_without_a_key(lone):
    cluster, *_ = lone()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    host, port = cluster.addresses[0].split(":")
    with pytest.raises(ssl.SSLError), context.wrap_socket(socket.create_connection((host, port), 30)) as tls:
        tls.recv(1)


def test_a_lost_workers_task_fails_or_runs_again_and_it_cannot_finish_either(lone, api):
    cluster, hub, alice = lone(settings='lease = "5s"')
    lost = cluster.join()
    plain = start(alice, "a", "try /plain -d 1; get /gate; try /late -d 1")
    safe = start(alice, "again", "try /safe -d 1; get /gate >/dev/null")
    eventually(lambda: len(api.sent("GET")) == 2)
    spare = cluster.join()
    lost.process.send_signal(signal.SIGSTOP)
    try:
        failed = ended(alice, "a", plain)
        api.open.set()
        assert output(ended(alice, "again", safe)) == "200 1\n"
    finally:
        lost.process.send_signal(signal.SIGCONT)
    assert lost.name in cause(failed)[1] and worker_of(hub, safe) == [lost.name, spare.name]
    eventually(lambda: (listed(hub, lost)["load"] or {}).get("free") == 64)
    assert ended(alice, "a", plain) == failed and sorted(api.sent()) == ["/plain 1", "/safe 1"]


def test_one_key_has_one_connection(lone):
    cluster, *_ = lone()
    first, copy = cluster.join(), cluster.worker()
    copy.write(".lazaret/worker.json", (first.folder / ".lazaret/worker.json").read_text())
    assert copy.start().name == first.name
    first.once_said("its connection has closed")


def test_a_revoked_worker_is_cut_off_for_good(lone, api):
    cluster, hub, alice = lone(settings='wait = "4s"')
    worker = cluster.join()
    task = start(alice, "a", "get /gate")
    eventually(lambda: api.seen)
    hub.cli("worker", "revoke", worker.name)
    assert cause(ended(alice, "a", task))[0] == "sandbox_failed"
    assert ends(worker.process) != 0 and "worker_revoked" in worker.stderr()
    again = worker.cli("worker", "--token-file", worker.write("token", cluster.token()), status=None)
    assert "worker_revoked" in again.stderr
    assert "unknown_worker" in hub.cli("worker", "resume", worker.name, status=None).stderr
    assert cause(run(alice, "a", "true"))[0] == "no_worker" and hub.runs_no_sandbox()


def test_draining_lets_work_finish_and_moves_a_contexts_files(lone, api):
    keeper = PROCESS.keeper("keeper", 'limits.suspend = "1h"')
    cluster, hub, alice = lone(AGENTS + keeper, agents=("a", "keeper"), needs="")
    [old] = cluster.workers
    talk, busy = alice.send("keeper", "echo kept > /tmp/f"), start(alice, "a", "get /gate")
    eventually(lambda: api.seen)
    new, sandbox = cluster.join(), Sandboxes(hub)
    assert said(alice.send("keeper", "true", taskId=talk["id"]))["heard"][1:] == ["true"]
    hub.cli("worker", "drain", "worker0")
    assert worker_of(hub, run(alice, "a", "true")) == [new.name]
    eventually(lambda: sandbox.state(sandbox.of(talk)) != "running")
    later = alice.send("keeper", "cat /tmp/f", contextId=talk["contextId"], **DONE)
    assert (said(later)["out"], worker_of(hub, later)) == ("kept\n", [new.name])
    assert "draining" in hub.cli("worker", "list").stdout

    hub.cli("worker", "resume", old.name)
    old.process.terminate()
    eventually(lambda: listed(hub, old)["load"]["is_stopping"])
    assert worker_of(hub, run(alice, "a", "true")) == [new.name]
    api.open.set()
    assert (state(ended(alice, "a", busy)), ends(old.process)) == ("COMPLETED", 0)


def test_a_place_goes_to_the_partner_that_has_fewest_over_all_replicas(new_cluster, api):
    cluster = new_cluster(pointed_at(api, shell("a", "pool = 0")), "workers = true")
    one, two = cluster.replica().start(), cluster.replica().start()
    worker = cluster.join("sandboxes = 2")
    greedy, modest = Through(one.admit("a"), one), Through(one.admit("a"), two)
    holding = [start(greedy, "a", "get /gate") for _ in range(2)]
    eventually(lambda: len(api.seen) == 2)
    queued = [start(greedy, "a", "try /greedy -d 1") for _ in range(4)]
    eventually(lambda: listed(one, worker)["load"]["waiting"] == 4)
    start(modest, "a", "try /modest -d 1")
    eventually(lambda: listed(one, worker)["load"]["waiting"] == 5)
    greedy.result("a", "CancelTask", id=holding[0]["id"])
    assert {state(ended(greedy, "a", task)) for task in queued} == {"COMPLETED"}
    assert api.sent()[0] == "/modest 1"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("tier", [GVISOR, MICROVM], ids=lambda tier: tier.name)
def test_a_sandbox_goes_to_a_worker_with_its_tier_and_comes_back_from_a_pause(lone, needs, tier):
    needs(shutil.which({"gvisor": "runsc", "microvm": "qemu-system-x86_64"}[tier.name]), tier.name)
    config, able = tier.keeper(more='limits.suspend = "1h"'), tier.config(f'tiers = ["{tier.name}"]')
    cluster, hub, alice = lone(tier.config(config), agents=["a"], needs=able)
    able = [cluster.workers[0].name, cluster.join(able).name]
    cluster.join()
    task, sandbox = alice.send("a", "echo kept > /tmp/f", wait=False), Sandboxes(hub)
    settled(alice, task)
    sandbox("pause", sandbox.of(task))
    assert sandbox("resume", sandbox.of(task))["restored"] == ("memory" if tier.saves_memory else "workspace")
    last = said(alice.send("a", "cat /tmp/f", taskId=task["id"], **DONE))
    assert (last["out"], len(last["heard"])) == ("kept\n", 2 if tier.saves_memory else 1)
    assert set(worker_of(hub, task)) <= set(able) and hub.runs_no_sandbox()


@pytest.mark.timeout(900)
def test_for_a_confidential_vm_the_worker_relays_only_ciphertext(lone, needs, tmp_path):
    needs(confidential.qemu().exists(), "the QEMU that interop-tests/run unpacks")
    layout, platform = Layout(tmp_path), confidential.PLATFORMS[0]
    layout.image(layer({"file": "in the image"}))
    small = 'command = ["sh"]\ntier = "confidential"\npool = 0\nlimits = { memory = "64MiB", timeout = "3m" }'
    cluster, hub, alice = lone(agent(layout.folder, small) + confidential.table(platform), agents=["a"])
    worker = cluster.join(f'tiers = ["confidential"]\n{confidential.table(platform)}')
    words = os.urandom(16).hex()
    task = settled(alice, alice.send("a", f"echo {words}", wait=False))
    assert output(task) == f"{words}\n", hub.stderr() + worker.stderr()
    assert [entry["verdict"] for entry in hub.log(kind="guest_appraisal")][-1] == "accept"
    assert in_memory(hub, words) and not in_memory(worker, words)
