"""`lazaret sandbox`: what an operator can do to sandboxes, on tiers that save files and that save memory."""

import hashlib
import itertools
import json
import os
import shutil
import socket
import subprocess

import pytest

from harness.hub import BINARY, eventually
from harness.keeper import DONE, GVISOR, MICROVM, PROCESS, Sandboxes, said
from harness.partner import cause, state

SHELL = '\n[agents.shell]\ndescription = "Runs a script."\ncommand = ["sh"]\npool = 0\n'
REMOTE = '\n[agents.far]\ndescription = "Elsewhere."\nurl = "https://agent.invalid/"\n'


@pytest.fixture(params=[PROCESS, GVISOR, MICROVM], ids=lambda tier: tier.name)
def tier(request, needs):
    if program := {"gvisor": "runsc", "microvm": "qemu-system-x86_64"}.get(request.param.name):
        needs(shutil.which(program), program)
    return request.param


@pytest.fixture(scope="module")
def hub(module_hub):
    small = PROCESS.keeper("small", 'limits = { checkpoints = 2, disk = "4MiB", timeout = "5s" }')
    return module_hub(PROCESS.keeper() + small + SHELL + REMOTE).start()


@pytest.fixture
def sandbox(hub):
    return Sandboxes(hub)


@pytest.fixture
def alice(hub):
    return hub.admit("a", "shell")


@pytest.mark.timeout(600)
def test_files_survive_five_pauses_and_memory_does_where_it_is_saved(new_hub, tier):
    hub = new_hub(tier.config(tier.keeper(more='limits.suspend = "1h"'))).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    task = alice.send("a", "echo 0 > /tmp/rounds")
    name = sandbox.of(task)
    files_only = not tier.saves_memory
    for round in range(1, 6):
        paused = sandbox("pause", name)
        assert paused["sandbox"]["state"] == "paused"
        eventually(hub.runs_no_sandbox)
        resumed = sandbox("resume", name)
        assert resumed["restored"] == ("memory" if tier.saves_memory else "workspace")
        assert ["workspace" in (done["note"] or "") for done in (paused, resumed)] == [files_only] * 2
        sandbox.sh(name, f"echo {round} >> /tmp/rounds; echo {round} > /out/{round}")
    last = said(alice.send("a", "cat /tmp/rounds /out/*", taskId=task["id"], **DONE))
    assert last["out"].split() == list("01234512345")
    assert len(last["heard"]) == (2 if tier.saves_memory else 1)
    bound = hub.log(kind="sandbox")
    assert {entry["sandbox"] for entry in bound} == {name}
    assert ("QEMU" in bound[0].get("hypervisor", ""), "no_boundary" in bound[0]) == (tier.saves_memory,) * 2


@pytest.mark.timeout(600)
def test_a_fork_a_roll_back_and_an_archive_keep_state_and_repeat_no_effect(new_hub, api, tier):
    agent = tier.keeper(more=f'egress = ["POST {api.url}/*"]\nlimits.suspend = "1h"')
    hub = new_hub(f'allow_private = ["{api.address}"]' + tier.config(agent)).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    pay = f"curl -s -m 20 -o /dev/null -w '%{{http_code}}' -d x {api.url}/pay"
    task = alice.send("a", first := f"echo one > /tmp/f; {pay}")
    name = sandbox.of(task)
    one = sandbox("checkpoint", name)["checkpoint"]
    assert (sandbox("checkpoint", name)["skipped"], said(task)["out"]) == (True, "200")
    alice.send("a", second := f"echo two > /tmp/f; {pay}", taskId=task["id"])
    # Where only files are saved, the hub has done that at the end of the turn.
    assert sandbox("checkpoint", name)["skipped"] != tier.saves_memory

    # The parent has a working task, and so a way out, while its fork tries the same request.
    fork = sandbox("fork", name)["sandbox"]
    assert (fork["kind"], fork["tasks"], fork["partner"]) == ("operator", [], None)
    alice.send(
        "a", "touch /tmp/here; until [ -e /tmp/go ]; do sleep 0.1; done", taskId=task["id"], wait=False
    )
    eventually(lambda: "here" in sandbox.sh(name, "echo /tmp/*"))
    assert sandbox.sh(fork["name"], f"cat /tmp/f; {pay}; echo forked > /tmp/f").split() == ["two", "000"]
    assert sandbox.heard(fork["name"]) == ([first, second] if tier.saves_memory else [])
    assert [sandbox.refusal(verb, name) for verb in ("pause", "checkpoint", "fork", "rollback")] == [
        "sandbox_busy"
    ] * 4
    assert sandbox.sh(name, "cat /tmp/f; touch /tmp/go") == "two\n"
    eventually(lambda: state(alice.result("a", "GetTask", id=task["id"])) == "INPUT_REQUIRED")
    sandbox("delete", fork["name"])

    assert sandbox("rollback", name, "--checkpoint", one)["sandbox"]["name"] == name
    assert sandbox.sh(name, f"cat /tmp/f; {pay}").split() == ["one", "403"]
    archived = sandbox("archive", name)["sandbox"]
    assert (archived["state"], sandbox.on_disk()) == ("archived", [f"{name}/archive.tar.zst"])
    last = said(alice.send("a", "cat /tmp/f", taskId=task["id"], **DONE))
    assert (last["out"], last["heard"][:-1]) == ("one\n", [first] if tier.saves_memory else [])
    assert [request.path for request in api.seen] == ["/pay"] * 2


def test_exec_streams_and_passes_input_and_the_exit_code(hub, sandbox):
    name = sandbox.spawn("shell")
    data = os.urandom(300_000)
    command = [BINARY, "sandbox", "exec", name[:6], "--", "sh", "-c", "cat; id -u >&2; exit 7"]
    done = subprocess.run(command, cwd=hub.folder, input=data, capture_output=True, timeout=60)
    assert (done.stdout, done.stderr, done.returncode) == (data, b"1000\n", 7)
    killed = hub.cli("sandbox", "exec", "--json", name, "--", "sh", "-c", "echo a; kill -9 $$", status=137)
    assert json.loads(killed.stdout).items() >= {"exit_code": 137, "stdout": "a\n"}.items()

    command[-1] = "echo early; until [ -e /tmp/go ]; do sleep 0.05; done; echo late"
    with subprocess.Popen(command, cwd=hub.folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as slow:
        assert slow.stdout and slow.stdout.readline() == b"early\n"
        assert sandbox.refusal("pause", name) == "sandbox_busy"
        sandbox.sh(name, "touch /tmp/go")
        assert (slow.stdout.read(), slow.wait()) == (b"late\n", 0)
    assert sandbox("kill", name)["sandbox"]["state"] == "gone"


def test_copy_goes_both_ways_and_never_through_a_link(hub, sandbox, tmp_path):
    name, tree, back = sandbox.spawn(), tmp_path / "tree", tmp_path / "back"
    (tree / "deep/empty").mkdir(parents=True)
    (tree / "deep/é x").write_bytes(data := os.urandom(2_000_000))
    (tree / "run").write_text("#!/bin/sh\necho ran")
    (tree / "run").chmod(0o755)
    (outside := tmp_path / "outside").mkdir()
    (tree / "link").symlink_to(outside)
    assert sandbox("copy", tree, f"{name}:/tmp")["copied"] == f"{name}:/tmp/tree"
    sandbox("copy", tree / "run", f"{name}:/in")
    assert sandbox.sh(name, "/tmp/tree/run; cat /in/run | wc -l") == "ran\n1\n"
    sandbox("copy", f"{name}:/tmp/tree", back)
    sandbox("copy", f"{name}:/in/run", back)
    assert (back / "tree/deep/é x").read_bytes() == data and (back / "tree/deep/empty").is_dir()
    assert (back / "tree/link").readlink() == outside and os.access(back / "run", os.X_OK)

    # The agent turns the link that the first copy left here into a folder.
    sandbox.sh(name, "rm /tmp/tree/link; mkdir /tmp/tree/link; echo x > /tmp/tree/link/planted")
    assert "where a folder must be" in hub.cli("sandbox", "copy", f"{name}:/tmp/tree", back, status=2).stderr
    assert list(outside.iterdir()) == []
    assert sandbox.refusal("copy", f"{name}:/tmp/nothing", back) == "sandbox_files"
    assert sandbox.refusal("copy", tree, f"{name}:/usr") == "sandbox_files"
    assert sandbox.refusal("copy", tree, back, status=2) == "invalid_copy"


def test_a_refusal_reaches_a_client_that_reads_only_once_it_has_sent_everything(hub, sandbox):
    name, size = sandbox.spawn("small"), 20 << 20
    for target, code in (name, b'"too_large"'), ("0" * len(name), b'"unknown_sandbox"'):
        head = f"PUT /v1/sandboxes/{target}/files/%2Ftmp HTTP/1.1\r\nhost: hub\r\nconnection: close\r\n"
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(hub.folder / ".lazaret/operator.sock"))
            connection.sendall(f"{head}content-length: {size}\r\n\r\n".encode() + bytes(size))
            assert code in connection.makefile("rb").read()
    hub.cli("sandbox", "kill", name)


def test_what_cannot_fit_is_refused_and_leaves_nothing_on_the_host(hub, sandbox, tmp_path):
    name = sandbox.spawn("small")
    (tmp_path / "big").write_bytes(bytes(20 << 20))
    assert sandbox.refusal("copy", tmp_path / "big", f"{name}:/tmp") == "too_large"
    assert not list((hub.folder / ".lazaret/saved").glob(".*")) and sandbox.sh(name, "ls /tmp") == ""


def test_the_log_has_each_operation_and_only_salted_hashes_of_commands_and_files(hub, sandbox, tmp_path):
    name = sandbox.spawn()
    (tmp_path / "zebra").write_text("okapi")
    logged = sandbox("exec", name, "--", "echo", "quagga")["logged"]
    sandbox("copy", tmp_path / "zebra", f"{name}:/tmp")
    sandbox("copy", f"{name}:/tmp/zebra", tmp_path / "back")
    verbs = ["diff", "pause", "resume", "fork", "rollback", "pause", "archive", "resume", "kill", "delete"]
    for verb in "checkpoint", *verbs:
        sandbox(verb, name)
    entries = sandbox.logged(name)
    operations = (entry["operation"] for entry in entries if entry["operation"] != "checkpoint")
    assert [one for one, _ in itertools.groupby(operations)] == [
        *("spawn", "exec", "copy_in", "copy_out", "copied_out"),
        *verbs,
    ]
    salted = hashlib.sha256(bytes.fromhex(logged["salt"]) + b'["echo","quagga"]').hexdigest()
    assert (entries[1]["hash"], entries[1]["command"]["hash"]) == (logged["entry"], salted)
    assert not any(word in json.dumps(hub.log()) for word in ("quagga", "zebra", "okapi", logged["salt"]))


def test_diff_names_what_changed_and_an_unchanged_checkpoint_is_skipped(hub, sandbox):
    name = sandbox.spawn()
    sandbox.sh(name, "cd /tmp; echo 1 > same; echo 1 > edited; echo 1 > removed")
    assert "workspace only" in hub.cli("sandbox", "checkpoint", name).stderr
    sandbox.sh(name, "cat /tmp/same")
    assert hub.cli("sandbox", "checkpoint", name).stdout.startswith("skipped: nothing has changed")
    sandbox.sh(name, "cd /tmp; echo 2 > edited; rm removed; echo 1 > $(printf 'new\\033[2J')")
    changes = {"/tmp/edited": "changed", "/tmp/removed": "removed", "/tmp/new\\u{1b}[2J": "added"}
    assert {one["path"]: one["kind"] for one in sandbox("diff", name)} == changes
    assert "\x1b" not in hub.cli("sandbox", "diff", name).stdout
    assert (sandbox("checkpoint", name)["checkpoint"], sandbox("diff", name)) == (2, [])
    assert len(sandbox("diff", name, "--from", 1, "--to", 2)) == 3
    old = sandbox("fork", name, "--checkpoint", 1)["sandbox"]["name"]
    assert sandbox.sh(old, "cat /tmp/edited /tmp/removed") == "1\n1\n"


def test_checkpoints_are_bounded_and_none_of_the_operators_is_dropped_unasked(sandbox, alice):
    name = sandbox.spawn("small")
    for round in range(2):
        sandbox.sh(name, f"echo {round} > /tmp/f")
        sandbox("checkpoint", name)
    assert sandbox("checkpoint", name)["skipped"]
    sandbox.sh(name, "echo more > /tmp/f")
    assert sandbox.refusal("checkpoint", name) == "too_many_checkpoints"
    sandbox("delete", name, "--checkpoint", 1)
    sandbox("pause", name)
    assert sandbox.refusal("delete", name, "--checkpoint", 3) == "checkpoint_in_use"
    assert [one["number"] for one in sandbox("checkpoints", name)] == [2, 3]

    task = alice.send("a", "true")
    for round in range(7):
        alice.send("a", f"echo {round} > /tmp/f", taskId=task["id"])
    mine = [path for path in sandbox.on_disk() if path.startswith(sandbox.of(task))]
    assert [path.split("/")[1] for path in mine] == ["5", "6", "7", "8"]


def test_kill_fails_the_tasks_and_the_context_starts_anew(hub, sandbox, alice):
    waiting = alice.send("a", "touch /tmp/f", contextId="c")
    command = alice.send("shell", "sleep 600", wait=False)
    eventually(lambda: state(alice.result("shell", "GetTask", id=command["id"])) == "WORKING")
    assert sandbox.refusal("pause", sandbox.of(command)) == "sandbox_runs_command"
    assert sandbox.of(command)[:12] in hub.cli("sandbox", "list").stdout
    for agent, task in ("a", waiting), ("shell", command):
        sandbox("kill", name := sandbox.of(task))
        eventually(lambda: state(alice.result(agent, "GetTask", id=task["id"])) == "FAILED")  # noqa: B023
        assert (cause(alice.result(agent, "GetTask", id=task["id"]))[0], sandbox.state(name)) == (
            "killed",
            "gone",
        )
        assert not any(path.startswith(name) for path in sandbox.on_disk())
    assert said(alice.send("a", "ls /tmp", contextId="c", **DONE))["out"] == ""


def test_wrong_calls_say_what_is_wrong(sandbox):
    name = sandbox.spawn()
    assert sandbox.refusal("spawn", "nobody") == "unknown_agent"
    assert sandbox.refusal("spawn", "far", status=2) == "remote_agent"
    assert sandbox.refusal("pause", "f" * 32) == sandbox.refusal("pause", name[:2]) == "unknown_sandbox"
    assert sandbox.refusal("rollback", name) == "unknown_checkpoint"
    assert sandbox.refusal("fork", name, "--checkpoint", 9) == "unknown_checkpoint"
    sandbox("pause", name)
    assert sandbox.refusal("exec", name, "--", "true") == "sandbox_not_running"
    assert sandbox("kill", name)["sandbox"]["state"] == "stopped"
    assert sandbox.refusal("resume", name) == "sandbox_stopped"
    assert sandbox("rollback", name)["sandbox"]["state"] == "running"


def test_what_is_saved_outlives_the_hub_and_what_was_half_made_is_swept(new_hub):
    hub = new_hub(PROCESS.keeper()).start()
    sandbox, saved = Sandboxes(hub), hub.folder / ".lazaret/saved"
    graceful = sandbox.spawn()
    sandbox.sh(graceful, "echo kept > /tmp/f")
    hub.stop()
    assert (sandbox.state(graceful), sandbox.refusal("resume", graceful)) == ("paused", "not_serving")
    sandbox("archive", graceful)

    hub.start()
    unsaved, stale = sandbox.spawn(), sandbox.spawn()
    sandbox("checkpoint", stale)
    sandbox.sh(stale, "touch /tmp/since")
    hub.kill()
    for orphan in f"{'0' * 32}/1", f"{stale}/2":
        (saved / orphan).mkdir(parents=True)
    hub.start()
    assert [sandbox.state(name) for name in (graceful, unsaved, stale)] == ["archived", "gone", "stopped"]
    assert sandbox.on_disk() == sorted([f"{graceful}/archive.tar.zst", f"{stale}/1"])
    assert all(path.stat().st_mode & 0o077 == 0 for path in [saved, *saved.glob("*"), *saved.glob("*/*")])

    archive = saved / graceful / "archive.tar.zst"
    whole = archive.read_bytes()
    archive.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert (sandbox.refusal("resume", graceful, status=2), sandbox.state(graceful)) == (
        "unusable_file",
        "archived",
    )
    archive.write_bytes(whole)
    sandbox("resume", graceful)
    assert sandbox.sh(graceful, "cat /tmp/f") == "kept\n"


def test_what_is_saved_expires_and_an_archive_does_not(new_hub):
    sandbox = Sandboxes(new_hub(PROCESS.keeper(more='limits.saved = "300ms"')).start())
    archived, paused = sandbox.spawn(), sandbox.spawn()
    sandbox("archive", archived)
    sandbox("pause", paused)
    eventually(
        lambda: sandbox.on_disk() == [f"{archived}/archive.tar.zst"] and sandbox.state(paused) == "gone"
    )
    assert sandbox.logged(paused)[-1]["by"] == "expiry"


def test_a_sandbox_that_cannot_be_saved_still_ends_at_its_age(new_hub):
    hub = new_hub(PROCESS.keeper(more='limits.age = "2s"')).start()
    sandbox, saved = Sandboxes(hub), hub.folder / ".lazaret/saved"
    saved.rmdir()
    saved.touch()
    name = sandbox.spawn()
    eventually(lambda: sandbox.state(name) == "gone")
    assert [entry["operation"] for entry in sandbox.logged(name)] == ["spawn", *["checkpoint"] * 3, "unsaved"]


def test_a_fork_never_evicts_what_it_copies(new_hub):
    hub = new_hub(PROCESS.keeper(more="limits.sandboxes = 2")).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    for context in "older", "newer":
        alice.send("a", f"echo {context} > /tmp/f", contextId=context, **DONE)
    fork = sandbox("fork", sandbox("list")[0]["name"])["sandbox"]["name"]
    assert ([one["context"] for one in sandbox("list")], sandbox.sh(fork, "cat /tmp/f")) == (
        ["older", None],
        "older\n",
    )


def test_a_context_that_the_operator_has_saved_is_paused_when_its_place_is_needed(new_hub):
    hub = new_hub(PROCESS.keeper(more="limits.sandboxes = 1")).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    alice.send("a", "echo 1 > /tmp/f", contextId="kept", **DONE)
    sandbox("checkpoint", name := sandbox("list")[0]["name"])
    alice.send("a", "echo 2 >> /tmp/f", contextId="kept", **DONE)
    alice.send("a", "true", contextId="other", **DONE)
    assert sandbox.state(name) == "paused"
    assert said(alice.send("a", "cat /tmp/f", contextId="kept", **DONE))["out"] == "1\n2\n"
    assert said(hub.admit("a").send("a", "ls /tmp", contextId="kept", **DONE))["out"] == ""
