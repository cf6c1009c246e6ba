"""The hub's connections to a server in a sandbox, which its requests share."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.hub import CHECKOUT, eventually
from harness.partner import cause, message


@pytest.fixture(scope="module")
def hub(module_hub, tmp_path_factory):
    files = tmp_path_factory.mktemp("agent")
    shutil.copy(CHECKOUT / "interop-tests/agents/keep_alive.py", files)
    config = f"""
        [agents.a]
        description = "Keeps connections open."
        protocol = "a2a"
        command = ["python3", "-S", "/agent/keep_alive.py"]
        files = "{files}"
        sandbox_per = "caller"
    """
    return module_hub(config).start()


def ask(caller, text="hello"):
    return caller.result("a", "SendMessage", message=message(text))["message"]["parts"][0]["data"]


def test_tasks_share_a_connection_but_not_for_long(hub):
    alice = hub.admit("a")
    eventually(lambda: ask(alice)["port"] == ask(alice)["port"])
    first = ask(alice)["port"]
    eventually(lambda: ask(alice)["port"] != first)


def test_an_idle_connection_does_not_keep_a_server_from_its_others(hub):
    alice = hub.admit("a")
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda text: ask(alice, text)["heard"][-1], "abc"))
    assert answers == list("abc")


def test_a_message_that_may_have_arrived_is_not_sent_again(hub):
    alice = hub.admit("a")
    ask(alice)
    assert cause(alice.send("a", "drop once"))[0] == "agent_unreachable"
