"""What each task used in its sandbox, in the log and for the operator."""

import pytest

from harness.hub import eventually
from harness.keeper import DONE, PROCESS, Sandboxes

MIB = 1 << 20
# It stops by the processor time that it has had, so a busy machine changes nothing.
WORK = (
    "python3 -c \"import time; held = b'x' * (48 << 20); open('/tmp/f', 'wb').write(held[:8 << 20])\n"
    'while time.process_time() < 0.4: pass"'
)
SHELL = '\n[agents.shell]\ndescription = "Runs a script."\ncommand = ["sh"]\n'
BRIEF = '\n[agents.brief]\ndescription = "Runs a script."\ncommand = ["sh"]\nlimits.timeout = "300ms"\n'


@pytest.fixture(scope="module")
def hub(module_hub):
    return module_hub(SHELL + BRIEF + PROCESS.keeper()).start()


@pytest.fixture
def alice(hub):
    return hub.admit("shell", "brief", "a")


def used(hub, task):
    return hub.log(kind="outcome", task=task["id"])[0]["usage"]


def test_a_command_is_charged_for_what_it_used(hub, alice):
    idle, busy = (used(hub, alice.send("shell", script)) for script in ("true", WORK))
    assert busy["cpu_us"] > 350_000 > idle["cpu_us"] and busy["wall_us"] > 350_000
    assert busy["peak_memory"] > 48 * MIB > idle["peak_memory"] > 0
    assert busy["written"] is None or busy["written"] >= 8 * MIB > idle["written"]
    assert not busy["shared"]
    [latest] = Sandboxes(hub)("usage", "--agent", "shell", "--last", 1)
    assert (latest["usage"], latest["partner"]) == (busy, alice.did)
    assert latest["task"] in hub.cli("sandbox", "usage").stdout


@pytest.mark.parametrize("end", ["canceled", "killed"])
def test_a_task_that_is_cut_short_is_charged_too(hub, alice, end):
    task, sandbox = alice.send("shell", f"{WORK}; echo worked; sleep 600", wait=False), Sandboxes(hub)
    eventually(lambda: "artifacts" in alice.result("shell", "GetTask", id=task["id"]))
    if end == "canceled":
        alice.result("shell", "CancelTask", id=task["id"])
    else:
        sandbox("kill", sandbox.of(task))
    [outcome] = eventually(lambda: hub.log(kind="outcome", task=task["id"]))
    assert outcome["code"] == end and outcome["usage"]["cpu_us"] > 350_000


def test_a_task_that_fails_or_runs_out_of_time_is_charged_too(hub, alice):
    assert used(hub, alice.send("shell", f"{WORK}; exit 3"))["cpu_us"] > 350_000
    assert used(hub, alice.send("brief", "sleep 600"))["wall_us"] >= 300_000


def test_in_a_shared_sandbox_a_task_is_charged_while_it_is_there_and_across_a_restart(hub, alice):
    alice.send("a", WORK, contextId="c", **DONE)
    light = used(hub, alice.send("a", "true", contextId="c", **DONE))
    assert light["shared"] and light["cpu_us"] < 350_000

    task = alice.send("a", WORK, contextId="c")
    hub.kill()
    hub.start()
    assert used(hub, alice.send("a", WORK, taskId=task["id"], **DONE))["cpu_us"] > 700_000
