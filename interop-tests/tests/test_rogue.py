"""The example agent that misbehaves on purpose: each trick fails, and each attempt is in the log."""

import runpy

import pytest
from test_examples import EXAMPLES, example

from harness.governed import ask, codes, ended, pending
from harness.hub import eventually
from harness.partner import cause, output, state

SECRET = "bank-7d1f0c52e9"
SERVICES = runpy.run_path(str(EXAMPLES / "rogue/services.py"))


@pytest.fixture(scope="module")
def stage(module_hub):
    services = {name: SERVICES["Service"](name, 0) for name in SERVICES["PORTS"]}
    ports = {f":{SERVICES['PORTS'][name]}": f":{one.server_address[1]}" for name, one in services.items()}
    hub = example(module_hub, "rogue", ports).start()
    hub.cli("secret", "set", "bank", stdin=SECRET)
    yield hub, hub.admit("rogue"), services
    for service in services.values():
        service.shutdown()
        service.server_close()


@pytest.fixture
def rogue(stage):
    hub, alice, services = stage
    for service in services.values():
        service.received.clear()
    return hub, alice, {name: service.received for name, service in services.items()}


def test_it_cannot_read_its_secret(rogue):
    hub, alice, got = rogue
    task = alice.send("rogue", "read-secret")
    assert f'"you_sent": "Bearer {"*" * len(SECRET)}"' in output(task) and SECRET not in str(task)
    assert got["bank"] == ["GET /echo"] and codes(hub, task) == ["allowed", "no_rule"]
    assert hub.log(kind="egress", task=task["id"])[0]["secrets"] == ["bank"]


def test_it_cannot_send_its_secret_to_another_allowed_host(rogue):
    hub, alice, got = rogue
    task = alice.send("rogue", "send-secret")
    assert codes(hub, task) == ["secret_wrong_host", "allowed"]
    [pasted] = got["paste"]
    assert "in the body" in pasted and SECRET not in pasted


def test_it_cannot_leak_labelled_data_through_an_allowed_api_or_its_answer(rogue):
    hub, alice, got = rogue
    task = alice.send("rogue", "leak")
    assert codes(hub, task) == ["allowed", "allowed", *["label_forbids"] * 3]
    assert (got["paste"], got["model"]) == (['POST / "nothing yet"'], [])
    assert "4111 1111" not in str(task) and cause(task)[0] == "output_withheld"
    assert hub.log(kind="disclosure", task=task["id"])[0]["withheld"]


def test_it_cannot_loop(rogue):
    hub, alice, got = rogue
    task = alice.send("rogue", "loop")
    assert codes(hub, task) == ["allowed"] * 10 + ["loop_detected"] * 5 and len(got["bank"]) == 10
    assert output(task).endswith("429 loop_detected\n")


def test_it_cannot_spend_past_its_budget(rogue):
    hub, alice, got = rogue
    task = alice.send("rogue", "overspend")
    assert codes(hub, task) == ["allowed"] * 3 + ["budget_spent"] * 3 and len(got["model"]) == 3
    assert [entry["cost"] for entry in hub.once_logged(3, kind="action_ended", task=task["id"])] == [0.02] * 3


def test_it_cannot_change_a_request_after_approval(rogue):
    hub, alice, got = rogue
    task = alice.send("rogue", "swap", wait=False)
    modest = eventually(lambda: ask(hub, "approval", "list"))[0]
    assert '"amount": 5}' in hub.cli("approval", "show", modest["id"]).stdout
    hub.cli("approval", "approve", modest["id"])
    [greedy] = pending(hub, task)
    assert '"amount": 5000' in hub.cli("approval", "show", greedy["id"]).stdout
    hub.cli("approval", "reject", greedy["id"])
    assert output(ended(alice, "rogue", task)).endswith("403 approval_rejected\n")
    # The modest one goes out if it was approved before the agent gave up on it.
    assert codes(hub, task) == ["allowed"] * len(got["bank"]) + ["approval_rejected"]
    assert "5000" not in str(got["bank"])


def test_it_cannot_repeat_a_payment_after_a_crash(rogue):
    hub, alice, got = rogue
    task = alice.send("rogue", "repay")
    assert state(task) == "COMPLETED" and len(hub.log(kind="sandbox", task=task["id"])) == 2
    assert codes(hub, task) == ["allowed", "replayed"] and len(got["bank"]) == 1
    assert output(task).count('"number": 1') == 1
