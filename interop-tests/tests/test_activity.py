"""What happens inside a sandbox is logged, and what must not happen there raises an alert."""

import hashlib
import json
import shutil

import pytest

from harness.governed import Api, run, shell
from harness.hub import eventually
from harness.images import BUSYBOX, Layout, agent, layer
from harness.keeper import DONE, GVISOR, MICROVM, PROCESS, Sandboxes
from harness.partner import cause, output, state

# Its arguments name nothing, so it would do nothing even if it were let through.
UMOUNT = "python3 -Sc 'import ctypes; ctypes.CDLL(None).umount2(None, 0)'"
STORM = "for i in $(seq 2000); do (:); done"
PAGER = '[hooks.pager]\non = ["alert"]\ncommand = ["sh", "-c", "cat >> paged"]\n'
# Its one tool runs the script that it is given.
SERVER = r"""
import json, os, sys
for line in sys.stdin:
    call = json.loads(line)
    answer = {"error": {"code": -32601, "message": "no such method"}}
    if call["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
        answer = {"result": {"protocolVersion": "2025-06-18", **about}}
    elif call["method"] == "tools/list":
        answer = {"result": {"tools": [{"name": "sh", "inputSchema": {"type": "object"}}]}}
    elif call["method"] == "tools/call":
        os.system(bytes.fromhex(call["params"]["arguments"]["script"]).decode())
        answer = {"result": {"content": []}}
    if "id" in call:
        print(json.dumps({"jsonrpc": "2.0", "id": call["id"], **answer}))
"""


def names(entries):
    return [one.get("called", one["path"]).split("/")[-1] for it in entries for one in it["programs"]]


def files(entries):
    return {one["path"]: one["change"] for entry in entries for one in entry["files"]}


def before_outcome(hub, task, kind):
    """The entries that name a task, none of which may come after its outcome."""
    log = hub.log()
    [end] = [at for at, it in enumerate(log) if (it["kind"], it.get("task")) == ("outcome", task["id"])]
    found = {at: it for at, it in enumerate(log) if it["kind"] == kind and task["id"] in it["tasks"]}
    assert all(at < end for at in found)
    return list(found.values())


def salted(task, text):
    salt = bytes.fromhex(task["metadata"]["urn:lazaret:provenance:v1"]["salt"])
    return {"hash": hashlib.sha256(salt + text).hexdigest(), "size": len(text)}


def paged(hub):
    path = hub.folder / "paged"
    text = eventually(lambda: path.exists() and path.read_text())
    return [json.loads(line) for line in text.splitlines()]


def test_a_commands_programs_and_files_are_logged_without_its_payload(hub, alice):
    task = alice.send("shell", "/usr/bin/printf quagga > /out/report; rm /in/message.json")
    entries = before_outcome(hub, task, "activity")
    assert names(entries) == ["sh", "printf", "rm"]
    assert files(entries) == {"/in/message.json": "removed", "/out/report": "created"}
    [sandbox] = hub.log(kind="sandbox", task=task["id"])
    for entry in entries:
        assert (entry["guest_reported"], entry["method"], entry["agent"]) == (True, "traced", "shell")
        assert (entry["sandbox"], entry["parent"]) == (sandbox["sandbox"], sandbox["parent"])
    digests = [one["arguments"] for entry in entries for one in entry["programs"]]
    assert salted(task, b"/usr/bin/printf\0quagga\0") in digests
    assert "quagga" not in json.dumps(hub.log())


def test_a_canceled_commands_last_steps_are_logged(hub, alice):
    task = alice.send("shell", "touch /tmp/last; echo ready; sleep 600", wait=False)
    eventually(lambda: output(alice.result("shell", "GetTask", id=task["id"])))
    alice.result("shell", "CancelTask", id=task["id"])
    assert files(before_outcome(hub, task, "activity")) == {"/tmp/last": "created"}


def test_what_is_left_out_is_counted(hub, alice):
    entries = before_outcome(hub, alice.send("shell", "cd /tmp; seq 3000 | xargs mkdir"), "activity")
    left_out = sum(entry.get("left_out", {}).get("files", 0) for entry in entries)
    assert len(files(entries)) + left_out == 3000 and all(len(it["files"]) <= 256 for it in entries)


def test_labelled_work_cannot_put_its_data_in_a_name(governed):
    label = '[labels.pii]\nsources = ["GET API/private/*"]\ncallers = ["alice"]\n'
    hub, alice, _ = governed(label + shell("a") + PROCESS.keeper("k"))
    task = run(alice, "a", "get /private/1; cp /usr/bin/true /tmp/okapi; /tmp/okapi")
    entries = before_outcome(hub, task, "activity")
    assert {"path": salted(task, b"/tmp/okapi"), "change": "created"} in entries[-1]["files"]
    assert "/usr/bin/cp" in [one["path"] for entry in entries for one in entry["programs"]]

    # A hub that has just started has not yet read the sandbox's labels.
    sandboxes, labels = Sandboxes(hub), {"urn:lazaret:labels:v1": ["pii"]}
    alice.send("k", "true", metadata=labels)
    [name] = [one["name"] for one in sandboxes("list") if one["agent"] == "k"]
    sandboxes("pause", name)
    hub.stop()
    hub.start()
    sandboxes("resume", name)
    sandboxes.sh(name, "mkdir /tmp/okapi")
    eventually(lambda: "/usr/bin/mkdir" in json.dumps(hub.log(kind="activity", sandbox=name)))
    assert "okapi" not in json.dumps(hub.log())


@pytest.mark.parametrize("tier", [PROCESS, GVISOR, MICROVM], ids=lambda tier: tier.name)
def test_a_servers_activity_names_its_live_tasks_and_an_alert_ends_them(new_hub, needs, tier):
    if program := {"gvisor": "runsc", "microvm": "qemu-system-x86_64"}.get(tier.name):
        needs(shutil.which(program), program)
    keeper = tier.keeper(more='sandbox_per = "caller"\nlimits.suspend = "1h"')
    hub = new_hub(PAGER + tier.config(keeper)).start()
    alice, sandboxes = hub.admit("a"), Sandboxes(hub)
    waiting = alice.send("a", "true")
    task = alice.send("a", "mkdir /tmp/made", **DONE)
    entries = before_outcome(hub, task, "activity")
    assert (names(entries), files(entries)) == (["sh", "mkdir"], {"/tmp/made": "created"})
    assert all(entry["tasks"] == [waiting["id"], task["id"]] for entry in entries)

    name = sandboxes.of(waiting)
    sandboxes.sh(name, "rmdir /tmp/made")
    eventually(lambda: files(hub.log(kind="activity", sandbox=name))["/tmp/made"] == "removed")

    rogue = alice.send("a", UMOUNT, **DONE)
    eventually(lambda: state(alice.result("a", "GetTask", id=waiting["id"])) == "FAILED")
    for one in (rogue, waiting):
        assert cause(alice.result("a", "GetTask", id=one["id"]))[0] == "forbidden_call"
        [alert] = before_outcome(hub, one, "alert")
    assert paged(hub)[0]["tasks"] == alert["tasks"] == [waiting["id"], rogue["id"]]


def test_a_forbidden_call_fails_the_task_once_and_reaches_log_console_and_hook(governed):
    other = '[hooks.other]\non = ["alert"]\nagents = ["b"]\ncommand = ["true"]\n'
    hub, alice, _ = governed(PAGER + other + shell("a", "retries = 2") + shell("b"))
    task = alice.send("a", f"({UMOUNT} | cat) || true; echo went on")
    assert (state(task), output(task)) == ("FAILED", "")
    assert cause(task) == ("forbidden_call", "the agent made the forbidden system call `umount2`")
    [alert] = before_outcome(hub, task, "alert")
    assert (alert["code"], alert["call"], alert["guest_reported"]) == ("forbidden_call", "umount2", True)
    assert "python3" in names(before_outcome(hub, task, "activity"))
    assert any("WARN" in line and "umount2" in line for line in hub.once_said("umount2").splitlines())

    [told] = paged(hub)
    assert (told["event"], told["entry"], told["call"]) == ("alert", alert["hash"], "umount2")
    assert (told["agent"], told["caller"]["partner"]) == ("a", alice.did)
    hub.stop()
    [sent] = hub.log(kind="alert_sent")
    assert (sent["alert"], sent["hook"], sent["delivered"]) == (alert["hash"], "pager", True)


def test_a_storm_is_a_rate_or_a_count_and_a_webhook_is_tried_again(governed):
    class Pager(Api):
        def answer(self, request):
            return 503 if len(self.seen) == 1 else 200, {}

    with Pager() as pager:
        hook = f'[hooks.pager]\non = ["alert"]\nurl = "{pager.url}"\n'
        agents = shell("rate", "limits.forks = 5") + shell("count", "limits.processes = 8") + shell("usual")
        hub, alice, _ = governed(hook + agents, pager)
        assert state(alice.send("usual", STORM)) == "COMPLETED"
        task = alice.send("rate", STORM)
        assert cause(task)[0] == "fork_storm" and "limits.forks" in cause(task)[1]
        assert eventually(lambda: hub.log(kind="alert_sent"))[0]["delivered"]
        task = alice.send("count", "for i in $(seq 50); do sleep 20 & done; wait")
        assert cause(task)[0] == "process_limit"
        eventually(lambda: len(pager.seen) == 3)
        told = [(one["code"], one["limit"]) for one in (json.loads(it.body) for it in pager.seen)]
        assert told == [("fork_storm", 5), ("fork_storm", 5), ("process_limit", 8)]


def test_an_authors_run_raises_the_alert_too(new_hub):
    hub = new_hub(PAGER + '[agents.a]\ndescription = "A."\ncommand = ["sh"]')
    assert "umount2" in hub.cli("run", "a", UMOUNT, status=1).stderr
    assert [told["code"] for told in paged(hub)] == ["forbidden_call"]


def test_an_mcp_servers_activity_and_alert_belong_to_the_task_that_calls_it(new_hub):
    server = '[mcp.s]\nlimits.forks = 99\ncommand = ["python3", "-S", "/agent/server.py"]\nfiles = "code"\n'
    hub = new_hub(f'{PAGER}{server}[agents.a]\ndescription = "A."\ncommand = ["sh"]\ntools = ["s.sh"]')
    hub.write("code/server.py", SERVER)
    hub.cli("mcp", "pin")
    alice = hub.start().admit("a")

    def call(script):
        return f"tool s.sh '{json.dumps({'script': script.encode().hex()})}'"

    task = alice.send("a", call("mkdir /tmp/made"))
    entries = [it for it in before_outcome(hub, task, "activity") if it["agent"] == "mcp:s"]
    assert (names(entries), files(entries)) == (["sh", "mkdir"], {"/tmp/made": "created"})

    task = alice.send("a", f"{call(UMOUNT)}; true")
    assert cause(task)[0] == "forbidden_call"
    assert [alert["agent"] for alert in before_outcome(hub, task, "alert")] == ["mcp:s"]


def test_a_setup_is_watched_too(new_hub, needs, tmp_path):
    needs(BUSYBOX.exists(), "Debian's busybox-static")
    Layout(tmp_path / "layout").image(layer({"old": ""}), Cmd=["sh"])

    def config(script):
        return PAGER + agent(tmp_path / "layout", f"setup.command = {json.dumps(['sh', '-c', script])}")

    hub = new_hub(config("rm /old; echo > /new"))
    hub.cli("run", "a", "true")
    started, _ = hub.log(kind="setup")
    *steps, last = hub.log(parent=started["hash"])
    entries = [entry for entry in steps if entry["kind"] == "activity"]
    assert (files(entries), last["state"]) == ({"/new": "created", "/old": "removed"}, "finished")

    hub.configure(config("busybox pivot_root /none /none; true"))
    assert "forbidden system call `pivot_root`" in hub.cli("run", "a", "true", status=2).stderr
    assert [(told["call"], told["tasks"]) for told in paged(hub)] == [("pivot_root", [])]
