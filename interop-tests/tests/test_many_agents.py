"""A hub with many agents serves again before it has prepared them all."""

import pytest

from harness.governed import Api, ask, pointed_at, run, shell
from harness.hub import eventually
from harness.partner import cause, output, state

FIRST = "".join(shell(f"a{number}", "pool = 0") for number in range(16))


@pytest.fixture
def api():
    with Api() as server:
        yield server


@pytest.fixture
def hub(new_hub, api, tmp_path):
    """One that has started before. Its last agent's program is in a mount, and so can be taken away."""
    (tmp_path / "sh").symlink_to("/usr/bin/sh")
    tmp_path.chmod(0o755)
    last = shell("last", f'mounts = ["{tmp_path}"]').replace('["sh"]', f'["{tmp_path}/sh"]')
    hub = new_hub(pointed_at(api, FIRST + last)).start()
    hub.stop()
    return hub


def test_an_agent_that_waited_gets_its_pool_and_its_broker(hub):
    hub.start()
    eventually(lambda: {"agent": "last", "ready": 2, "size": 2} in ask(hub, "status")["pools"])
    assert output(run(hub.admit("last"), "last", "try /x")).split() == ["200"]


def test_one_that_no_longer_starts_fails_its_tasks_and_then_the_next_start(hub, tmp_path):
    (tmp_path / "sh").unlink()
    alice = hub.start().admit("a0", "last")
    hub.once_said("agent `last` does not start")
    code, words = cause(alice.send("last", "true"))
    assert code == "internal" and str(tmp_path) not in words
    (tmp_path / "sh").symlink_to("/usr/bin/sh")
    assert [state(alice.send(agent, "true")) for agent in ("a0", "last")] == ["COMPLETED"] * 2
    hub.stop()
    (tmp_path / "sh").unlink()
    assert "agent `last`" in hub.cli("serve", status=2).stderr


def test_one_that_has_changed_is_proved_before_the_hub_serves(hub):
    hub.configure(hub.config.replace('/sh"]', '/absent"]'))
    assert "agent `last`" in hub.cli("serve", status=2).stderr
