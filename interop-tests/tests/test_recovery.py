"""Stopping the hub, kindly and with `kill -9`."""

import contextlib
import random
import signal
import threading

import httpx
import pytest

from harness.hub import eventually, is_running
from harness.partner import message, output, refusal, state


def test_a_killed_hub_loses_nothing_and_leaves_nothing(new_hub):
    hub = new_hub().start()
    alice = hub.admit("echo", "shell")
    bearer, done = alice.bearer(), alice.send("echo", "kept")
    events = alice.stream("shell", message=message("echo up; sleep 600 & sleep 600"))
    running = next(events)["task"]
    next(event for event in events if "artifactUpdate" in event)
    sandboxes, folders = hub.descendants(), set((hub.folder / ".lazaret/sandboxes").glob("*/"))
    assert sandboxes and folders
    hub.kill()
    eventually(lambda: not any(map(is_running, sandboxes)))

    hub.start()
    assert bearer.result("echo", "GetTask", id=done["id"]) == done
    failed = bearer.result("shell", "GetTask", id=running["id"])
    assert state(failed) == "FAILED" and "the hub stopped" in failed["status"]["message"]["parts"][0]["text"]
    assert hub.log(task=running["id"])[-1]["code"] == "interrupted"
    assert not any(folder.exists() for folder in folders)


@pytest.mark.parametrize("kills", [3, pytest.param(60, marks=pytest.mark.long)])
def test_every_acknowledged_task_survives_kills_under_load(new_hub, kills):
    def load(wait):
        with contextlib.suppress(httpx.TransportError):
            for _ in range(500):
                acknowledged.append(bearer.send("echo", "kept", wait=wait))

    hub, acknowledged, chance = new_hub().start(), [], random.Random(9)
    bearer = hub.admit("echo").bearer()
    for _ in range(kills):
        workers = [threading.Thread(target=load, args=(n % 2,)) for n in range(4)]
        target = len(acknowledged) + chance.randrange(1, 40)
        for worker in workers:
            worker.start()
        eventually(lambda target=target: len(acknowledged) >= target)
        hub.kill()
        for worker in workers:
            worker.join()
        hub.start()

    log = hub.log()
    admitted, ended = (
        sorted(e["task"] for e in log if e["kind"] == kind) for kind in ("admission", "outcome")
    )
    assert admitted == ended and {task["id"] for task in acknowledged} <= set(admitted)
    for task in acknowledged:
        now = bearer.result("echo", "GetTask", id=task["id"])
        assert (state(now), output(now)) == ("COMPLETED", "kept") or state(now) == "FAILED"
        assert state(task) != "COMPLETED" or now == task


def test_stopping_lets_running_tasks_finish_and_takes_no_new_ones(new_hub, gated, api):
    hub = new_hub(gated).start()
    alice = hub.admit("gated")
    events = alice.stream("gated", message=message("curl -s $GATE"))
    next(events)
    sandboxes = hub.descendants()
    hub.process.send_signal(signal.SIGTERM)
    hub.once_said("stopping")
    assert refusal(alice.rpc("gated", "SendMessage", message=message())) == (503, "hub_stopping")
    api.open.set()
    assert state(list(events)[-1]["statusUpdate"]) == "COMPLETED"
    assert hub.process.wait(60) == 0
    eventually(lambda: not any(map(is_running, sandboxes)))


def test_one_hub_owns_a_state_folder(hub):
    assert "already serving" in hub.cli("serve", status=1).stderr


def test_a_missing_key_is_refused(new_hub):
    hub = new_hub()
    hub.cli("log", "key")
    key = hub.folder / ".lazaret/keys/log.pem"
    key.rename(hub.folder / "saved")
    assert "restore it" in hub.cli("log", "key", status=2).stderr and not key.exists()
    (hub.folder / "saved").rename(key)
