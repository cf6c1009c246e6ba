"""Payloads are erased from the disk, and the log and its receipts still verify."""

import json

from harness import puppet
from harness.delegating import PROVENANCE, delegator, receipt, through, verify
from harness.governed import ask, ended, shell
from harness.hub import AGENTS, eventually
from harness.partner import message, output, state
from harness.stored import holds


def on_disk(hub, *texts):
    return [text for text in texts if holds(hub, text)]


def still_verifies(hub, kept):
    bundle = hub.write("deep", hub.cli("log", "export", "--deep").stdout)
    hub.cli("log", "verify", bundle, "--hub", hub.did, "--deep", "--checkpoint", hub.write("kept", kept))


def test_one_partners_payloads_are_erased_and_no_others(governed):
    leaf = delegator("leaf", more="record = true", egress='{ rule = "POST API/pay", ask = true }')
    hub, alice, _ = governed(delegator("lead", "leaf") + leaf + puppet.sandboxed("server"))
    bob, script = (
        hub.admit("lead", "leaf"),
        "print(api('/pay', 'Alices' + 'Iban'), 'Alices' + 'Answer') # AlicesWords",
    )
    task = alice.send("lead", through("leaf", last=script), wait=False)
    hub.cli("approval", "approve", eventually(lambda: ask(hub, "approval", "list"))[0]["id"])
    task, bobs = ended(alice, "lead", task), bob.send("lead", through("leaf", last="print('BobsAnswer')"))
    alice.send("server", "AlicesChat", **puppet.steps({"state": "FAILED", "text": "AlicesStatus"}))
    before, kept = receipt(alice, task), hub.cli("log", "checkpoint").stdout
    child = before["calls"][0]
    salt = task["metadata"][PROVENANCE]["salt"]
    texts = ["AlicesAnswer", "AlicesWords", "AlicesChat", "AlicesStatus", salt, "BobsAnswer"]
    assert on_disk(hub, *texts) == texts

    assert ask(hub, "partner", "erase", "alice") == {"tasks": 3, "sandboxes": 1, "unfinished": 0}
    assert on_disk(hub, *texts) == ["BobsAnswer"] and output(ended(bob, "lead", bobs)) == "BobsAnswer\n"
    left = alice.result("lead", "GetTask", id=task["id"])
    assert (state(left), output(left), left["metadata"][PROVENANCE]["erased"]) == ("COMPLETED", "", True)
    recorded = json.loads(child["entries"][0]["entry"])["task"]
    assert "no_recording" in hub.cli("task", "replay", recorded, status=None).stderr

    still_verifies(hub, kept)
    answer = hub.write("answer", output(task))
    assert verify([hub], before, "--file", answer)["verdict"] == "accept"
    assert verify([hub], receipt(alice, task))["hops"] == 2
    assert verify([hub], receipt(alice, task), "--file", answer)["reasons"] == ["no_salt"]
    assert len(hub.log(kind="erased", by="operator")[0]["tasks"]) == 3


def test_a_task_that_has_not_ended_is_left_and_the_operator_is_told(hub, alice):
    done, running = alice.send("echo", "FirstWords"), alice.send("shell", "sleep 600", wait=False)
    assert "1 of its tasks have not ended" in hub.cli("partner", "erase", alice.did, status=1).stderr
    assert "task_not_ended" in hub.cli("task", "erase", running["id"], status=1).stderr
    assert output(ended(alice, "echo", done)) == ""
    assert state(alice.result("shell", "CancelTask", id=running["id"])) == "CANCELED"
    assert ask(hub, "task", "erase", running["id"])["tasks"] == 1


def test_a_late_retry_does_not_run_an_erased_task_again(hub, alice):
    sent = message("once")
    hub.cli("task", "erase", alice.result("echo", "SendMessage", message=sent)["task"]["id"])
    assert "error" in alice.rpc("echo", "SendMessage", message=sent).json()
    assert len(hub.log(kind="admission", partner=alice.did)) == 1


def test_payloads_expire_once_their_task_has_ended(new_hub):
    hub = new_hub(AGENTS + '[retention]\npayloads = "1s"').start()
    alice, kept = hub.admit("echo", "shell"), hub.cli("log", "checkpoint").stdout
    alice.send("shell", "sleep 600 # StillRunning", wait=False)
    task = alice.send("echo", "LongGone" * 9000)
    [entry] = eventually(lambda: hub.log(kind="erased"))
    assert (entry["by"], entry["tasks"]) == ("expiry", [task["id"]])
    eventually(lambda: on_disk(hub, "LongGone", "StillRunning") == ["StillRunning"])
    still_verifies(hub, kept)


def test_the_copy_that_an_interrupted_replay_leaves_is_erased_too(governed):
    hub, alice, _ = governed(shell("a", "record = true"))
    task = alice.send("a", "sleep 600 # AlicesWords", wait=False)
    eventually(lambda: hub.log(kind="sandbox"))
    alice.result("a", "CancelTask", id=task["id"])
    with hub.spawn("task", "replay", task["id"]):
        eventually(lambda: len(hub.log(kind="sandbox")) == 2)
        hub.kill()
    hub.cli("partner", "erase", "alice")
    assert on_disk(hub, "AlicesWords") == []
