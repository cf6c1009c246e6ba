"""Tasks that wait for input: on disk, across restarts of the hub, and never from an old save."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import puppet
from harness.governed import settled
from harness.hub import eventually
from harness.keeper import DONE, MICROVM, PROCESS, Sandboxes, said
from harness.partner import Caller, cause, message, refusal, state
from harness.upstream import Upstream, certificates

WAITS = "INPUT_REQUIRED"


def restart(hub, how="stop"):
    getattr(hub, how)()
    hub.start()


def get(caller, task):
    return caller.result("a", "GetTask", id=task["id"])


def ending(caller, task):
    eventually(lambda: state(get(caller, task)) != WAITS)
    return cause(get(caller, task))[0]


@pytest.mark.timeout(600)
def test_memory_goes_to_disk_and_comes_back_after_any_restart(new_hub, needs, tmp_path):
    needs(shutil.which("qemu-system-x86_64"), "QEMU")
    tls = certificates(tmp_path)
    with Upstream(tls) as api:

        def config(more):
            secret = f'secrets.TOKEN = {{ secret = "s", hosts = ["localhost:{api.port}"] }}'
            agent = MICROVM.keeper(more=f'egress = ["GET {api.url}/*"]\n{secret}\n{more}')
            return f'allow_private = ["{api.address}"]\nca_files = ["{tls.ca}"]' + MICROVM.config(agent)

        hub = new_hub(config('limits.suspend = "200ms"')).start()
        hub.cli("secret", "set", "s", stdin="hunter2")
        sandbox, alice = Sandboxes(hub), hub.admit("a")
        task = alice.send("a", "echo 1 > /tmp/f")
        name = sandbox.of(task)

        def turn(text):
            return said(alice.send("a", text, taskId=task["id"]))

        eventually(lambda: sandbox.state(name) == "paused" and hub.runs_no_sandbox())
        assert len(turn(": two")["heard"]) == 2
        eventually(lambda: sandbox.state(name) == "paused")
        hub.kill()
        hub.configure(config('limits.suspend = "1h"'))
        hub.start()
        third = turn(f'curl -s -H "Authorization: $TOKEN" {api.url}/')
        assert (len(third["heard"]), third["task"]) == (3, said(task)["task"])
        assert [request.headers["authorization"] for request in api.seen] == ["hunter2"]

        restart(hub)
        assert len(turn(": four")["heard"]) == 4 and len(sandbox.on_disk()) == 1

        hub.stop()
        hub.configure(config('limits.suspend = "1h"\nenv.CHANGED = "1"'))
        hub.start()
        # An emulated machine can take longer to boot than a request may last.
        alice.send("a", "cat /tmp/f", taskId=task["id"], wait=False)
        afresh = said(settled(alice, task))
        assert (len(afresh["heard"]), afresh["out"]) == (1, "1\n")
        assert sandbox.logged(name)[-1]["operation"] == "stale_memory"
        assert hub.log(kind="sandbox")[-1]["restored"] == "stale_memory"

        # That turn is in no save.
        restart(hub, "kill")
        assert ending(alice, task) == "interrupted"
        eventually(lambda: sandbox.on_disk() == [])


@pytest.mark.timeout(600)
def test_only_so_many_are_suspended_and_each_frees_its_place(new_hub, needs):
    needs(shutil.which("qemu-system-x86_64"), "QEMU")
    limits = 'sandbox_per = "task"\nlimits.suspend = "1ms"\nlimits.suspended = 1\nlimits.sandboxes = 1'
    hub = new_hub(MICROVM.config(MICROVM.keeper(more=limits))).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    first, second = (alice.send("a", "true") for _ in range(2))
    names = [sandbox.of(task) for task in (first, second)]
    assert [sandbox.state(name) for name in names] == ["paused", "running"]
    alice.result("a", "CancelTask", id=first["id"])
    eventually(lambda: [sandbox.state(name) for name in names] == ["gone", "paused"])
    log = [
        (entry.get("sandbox"), entry.get("code"))
        for entry in hub.log()
        if "operation" in entry or "code" in entry
    ]
    assert log.index((None, "canceled")) < log.index((names[1], None))


@pytest.mark.parametrize("how", ["stop", "kill"])
@pytest.mark.parametrize("remembers", [True, False])
def test_a_waiting_task_goes_on_with_its_workspace_after_a_restart(new_hub, how, remembers):
    hub = new_hub(PROCESS.keeper(more='env.TASKS = "/tmp/tasks"' * remembers)).start()
    alice, bob = hub.admit("a"), hub.admit("a")
    task = alice.send("a", "echo 1 > /tmp/f")
    for round in "23":
        restart(hub, how)
        assert get(alice, task) == task and bob.error("a", "GetTask", id=task["id"]) == -32001
        assert bob.error("a", "SendMessage", message=message(taskId=task["id"])) == -32001
        before, task = said(task), alice.send("a", f"echo {round} >> /tmp/f; cat /tmp/f", taskId=task["id"])
        assert (state(task), len(said(task)["heard"])) == (WAITS, 1)
        assert (said(task)["task"] == before["task"], said(task)["context"]) == (remembers, before["context"])
    assert said(task)["out"] == "1\n2\n3\n"
    bound = hub.log(kind="sandbox", task=task["id"])
    assert [(entry.get("restored"), "forgotten" in entry) for entry in bound] == [
        (None, False),
        *[("workspace", not remembers)] * 2,
    ]
    assert len(hub.log(kind="admission", task=task["id"])) == 3
    other = alice.send("a", "cat /tmp/f", contextId=task["contextId"], **DONE)
    assert said(other)["out"] == "1\n2\n3\n"


def test_a_turn_that_changes_nothing_writes_nothing_and_still_survives(new_hub):
    hub = new_hub(PROCESS.keeper()).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    task = alice.send("a", "echo 1 > /tmp/f")
    alice.send("a", "cat /tmp/f", taskId=task["id"])
    name = sandbox.of(task)
    assert [entry["skipped"] for entry in sandbox.logged(name)] == [False, True]
    assert sandbox.on_disk() == [f"{name}/1"]
    restart(hub, "kill")
    assert said(alice.send("a", "cat /tmp/f", taskId=task["id"]))["out"] == "1\n"


def test_tasks_that_never_wait_for_input_save_nothing_even_if_they_queue(new_hub):
    hub = new_hub(PROCESS.keeper(more="concurrency = 1")).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    first = alice.send("a", "until [ -e /tmp/go ]; do sleep 0.05; done", wait=False, **DONE)
    queued = alice.send("a", "true", wait=False, **DONE)
    eventually(lambda: [len(one["tasks"]) for one in sandbox("list")] == [1, 1])
    sandbox.sh(sandbox.of(first), "touch /tmp/go")
    eventually(lambda: state(get(alice, queued)) == "COMPLETED")
    assert [entry["operation"] for entry in hub.log(kind="lifecycle")] == ["exec"]


def test_after_a_restart_a_task_can_be_followed_and_canceled_and_times_out(new_hub):
    hub = new_hub(PROCESS.keeper(more='public = true\nsandbox_per = "task"')).start()
    sandbox, alice, nobody = Sandboxes(hub), hub.admit("a"), Caller(hub.url)
    followed, canceled, late = (alice.send("a", "true") for _ in range(3))
    strangers = nobody.send("a", "echo mine > /tmp/f")
    restart(hub, "kill")
    events = alice.stream("a", "SubscribeToTask", id=followed["id"])
    assert state(next(events)["task"]) == WAITS
    alice.send("a", "true", taskId=followed["id"], **DONE)
    assert state(list(events)[-1]["statusUpdate"]) == "COMPLETED"
    assert state(alice.result("a", "CancelTask", id=canceled["id"])) == "CANCELED"
    assert said(nobody.send("a", "cat /tmp/f", taskId=strangers["id"], **DONE))["out"] == "mine\n"

    hub.stop()
    hub.configure(hub.config + 'limits.input = "100ms"')
    hub.start()
    assert ending(alice, late) == "input_timeout"
    eventually(lambda: sandbox("list") == sandbox.on_disk() == [])


def test_no_task_resumes_from_a_save_that_is_older_than_a_turn(new_hub, api):
    agent = PROCESS.keeper(more=f'egress = ["GET {api.url}/*"]')
    hub = new_hub(f'allow_private = ["{api.address}"]{agent}').start()
    alice = hub.admit("a")
    waiting, working = (alice.send("a", "touch /tmp/f", contextId="c") for _ in range(2))
    alice.send("a", f"curl -s {api.url}/gate", taskId=working["id"], wait=False)
    eventually(lambda: api.seen)
    restart(hub, "kill")
    assert [cause(get(alice, task))[0] for task in (waiting, working)] == ["interrupted"] * 2
    assert said(alice.send("a", "ls /tmp", contextId="c", **DONE))["out"] == "" and len(api.seen) == 1


def test_a_waiting_task_is_saved_again_when_its_neighbour_ends(new_hub):
    hub = new_hub(PROCESS.keeper()).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    waiting = alice.send("a", "true", contextId="c")
    alice.send("a", "echo later > /tmp/f", contextId="c", **DONE)
    eventually(lambda: len(sandbox("checkpoints", sandbox.of(waiting))) == 2)
    restart(hub, "kill")
    assert said(alice.send("a", "cat /tmp/f", taskId=waiting["id"]))["out"] == "later\n"


def test_a_message_that_waits_for_its_turn_opens_no_way_out(new_hub, api):
    agent = PROCESS.keeper(more=f'egress = ["GET {api.url}/*"]\nconcurrency = 1')
    hub = new_hub(f'allow_private = ["{api.address}"]{agent}').start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    task = alice.send("a", "true")
    alice.send("a", f"curl -s {api.url}/gate", wait=False, **DONE)
    eventually(lambda: api.seen)
    with ThreadPoolExecutor() as threads:
        queued = threads.submit(alice.send, "a", "echo at last", taskId=task["id"])
        eventually(lambda: state(get(alice, task)) == "WORKING")
        answer = sandbox.sh(sandbox.of(task), f"curl -s {api.url}/early")
        api.open.set()
        assert "task_waiting" in answer and said(queued.result())["out"] == "at last\n"


def test_connections_are_cut_when_the_last_task_waits(new_hub, api):
    agent = PROCESS.keeper(more=f'egress = ["GET {api.url}/*"]')
    hub = new_hub(f'allow_private = ["{api.address}"]{agent}').start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    hang = f"(curl -s {api.url}/gate; echo $? >/tmp/ended) >/dev/null &"
    task = alice.send("a", f"{hang} until [ -e /tmp/go ]; do sleep 0.05; done", wait=False)
    eventually(lambda: api.seen)
    sandbox.sh(name := sandbox.of(task), "touch /tmp/go")
    assert int(eventually(lambda: sandbox.sh(name, "cat /tmp/ended 2>/dev/null || :"))) != 0
    # The way out closes before the new state is stored.
    eventually(lambda: state(get(alice, task)) == WAITS)


def test_a_task_goes_on_waiting_if_there_is_no_room_to_wake_it(new_hub):
    hub = new_hub(PROCESS.keeper(more='limits.sandboxes = 1\nlimits.timeout = "4s"')).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    task = alice.send("a", "echo 1 > /tmp/f")
    sandbox("pause", name := sandbox.of(task))
    other = sandbox.spawn()
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(alice.rpc, "a", "SendMessage", message=message("true", taskId=task["id"]))
        eventually(lambda: sent.done() or state(get(alice, task)) == "WORKING")
        assert sandbox("diff", name) == []
        assert refusal(sent.result()) == (503, "no_sandbox")
    assert state(get(alice, task)) == WAITS and len(get(alice, task)["history"]) == len(task["history"])
    sandbox("delete", other)
    restart(hub, "kill")
    assert said(alice.send("a", "cat /tmp/f", taskId=task["id"]))["out"] == "1\n"


def test_a_turn_that_is_cut_short_is_not_saved_while_its_agent_is_silent(new_hub):
    hub = new_hub(PROCESS.keeper()).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a")
    name = sandbox.of(alice.send("a", "true", contextId="c"))
    freeze = "until [ -e /tmp/go ]; do sleep 0.05; done; kill -STOP $PPID; touch /tmp/frozen"
    working = alice.send("a", freeze, contextId="c", wait=False)
    sandbox.sh(name, "touch /tmp/go; until [ -e /tmp/frozen ]; do sleep 0.05; done")
    alice.result("a", "CancelTask", id=working["id"])
    assert sandbox.refusal("checkpoint", name) == "sandbox_busy"


def test_large_messages_still_count_after_a_restart(new_hub):
    hub = new_hub(PROCESS.keeper()).start()
    alice, heavy = hub.admit("a"), [{"text": "true"}, {"data": [{"": 0}] * 140_000}]
    for _ in range(2):
        alice.send("a", parts=heavy)
    restart(hub)
    assert refusal(alice.rpc("a", "SendMessage", message=message(parts=heavy))) == (503, "too_much_in_memory")


def test_while_the_hub_drains_a_waiting_task_is_not_said_to_have_ended(new_hub, api, gated):
    hub = new_hub(gated + PROCESS.keeper()).start()
    alice = hub.admit("a", "gated")
    task = alice.send("a", "true")
    alice.send("gated", "curl -s $GATE", wait=False)
    eventually(lambda: api.seen)
    events = alice.stream("a", "SubscribeToTask", id=task["id"])
    next(events)
    hub.process.send_signal(signal.SIGTERM)
    assert list(events) == []
    for method, params in ("CancelTask", {"id": task["id"]}), ("SendMessage", {}):
        response = alice.rpc("a", method, **params or {"message": message(taskId=task["id"])})
        assert response.status_code == 503
    api.open.set()
    assert hub.process.wait(60) == 0
    assert state(get(alice, task) if hub.start() else task) == WAITS


@pytest.mark.parametrize("serving", [True, False])
def test_revoking_a_partner_ends_its_waiting_tasks_and_removes_what_is_saved(new_hub, serving):
    hub = new_hub(PROCESS.keeper()).start()
    sandbox, alice, bob = Sandboxes(hub), hub.admit("a"), hub.admit("a")
    task, bobs = (partner.send("a", "touch /tmp/f", contextId="c") for partner in (alice, bob))
    sandbox("archive", name := sandbox.of(task))
    hub.stop()
    if serving:
        hub.start()
    hub.cli("partner", "revoke", alice.did)
    alice = hub.admit("a", again=alice)
    if not serving:
        hub.start()
    assert ending(alice, task) == "credential_revoked"
    eventually(lambda: sandbox.on_disk() == [f"{sandbox.of(bobs)}/1"])
    assert sandbox.logged(name)[-1]["by"] == "revocation"
    assert said(alice.send("a", "ls /tmp", contextId="c"))["out"] == "" and state(get(bob, bobs)) == WAITS


def test_a_program_that_hangs_as_it_starts_afresh_is_not_taken_to_have_forgotten(new_hub):
    hanging = '"sh", "-c", "[ -e /tmp/hang ] && sleep 600; exec python3 -S /agent/keeper.py"'
    agent = PROCESS.keeper(more='limits.timeout = "5s"')
    hub = new_hub(agent.replace('"python3", "-SB", "/agent/keeper.py"', hanging)).start()
    alice = hub.admit("a")
    task = alice.send("a", "touch /tmp/hang")
    restart(hub)
    assert cause(alice.send("a", "true", taskId=task["id"]))[0] == "time_limit"
    assert len(hub.log(kind="sandbox")) == 1


def test_a_task_fails_cleanly_if_its_agent_or_its_save_is_gone(new_hub):
    hub = new_hub(PROCESS.keeper() + PROCESS.keeper("b")).start()
    sandbox, alice = Sandboxes(hub), hub.admit("a", "b")
    removed, damaged, orphan = alice.send("a", "true"), alice.send("a", "true"), alice.send("b", "true")
    saved = [hub.folder / ".lazaret/saved" / sandbox.of(task) for task in (removed, damaged)]
    hub.stop()
    shutil.rmtree(saved[0])
    (saved[1] / "1/saved.json").write_text("{")
    hub.configure(PROCESS.keeper())
    hub.start()
    [outcome] = hub.once_logged(kind="outcome", task=orphan["id"])
    assert ending(alice, removed) == outcome["code"] == "interrupted"
    code, words = cause(alice.send("a", "true", taskId=damaged["id"]))
    assert code == "sandbox_failed" and ".lazaret" not in words
    assert state(alice.send("a", "true", contextId=damaged["contextId"])) == WAITS


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_remote_agents_waiting_task_survives_too(new_hub, how):
    with puppet.remote() as far:
        address = far.url.split("/")[2]
        hub = new_hub(f'allow_private = ["{address}"]\n[agents.a]\ndescription = "A."\nurl = "{far.url}"')
        alice = hub.start().admit("a")
        answered, canceled = (alice.send("a", **puppet.steps({"state": WAITS})) for _ in range(2))
        restart(hub, how)
        assert state(alice.send("a", taskId=answered["id"])) == "COMPLETED"
        alice.result("a", "CancelTask", id=canceled["id"])
        eventually(lambda: [state(task) for task in far.tasks.values()] == ["COMPLETED", "CANCELED"])


def test_an_agents_handles_and_ca_are_its_own_and_outlast_the_hub(new_hub):
    table = (
        '[agents.{}]\ndescription = "A."\ncommand = ["sh"]\nsecrets.T = {{ secret = "s", hosts = ["h"] }}\n'
    )
    hub = new_hub(table.format("a") + table.format("b"))

    def shown(agent):
        return [hub.cli("run", agent, script).stdout for script in ("echo $T", "cat $SSL_CERT_FILE")]

    (handle, ca), others = shown("a"), shown("b")
    assert "lazaret-handle-" in handle and "BEGIN CERTIFICATE" in ca
    assert handle != others[0] and ca != others[1]
    hub.start()
    assert shown("a") == [handle, ca]
    assert b"PRIVATE KEY" not in b"".join(path.read_bytes() for path in hub.folder.glob(".lazaret/*.db*"))
