"""Each example under `deploy/examples`, as its comment says to run it."""

import json
import shutil
from pathlib import Path

import pytest
import stock

from harness.hub import CHECKOUT
from harness.partner import HTTP, output, state
from harness.upstream import Upstream

EXAMPLES = CHECKOUT / "deploy/examples"
KEY = "sk-model-91d0c3b7a5e2"


def example(new_hub, name, replacements=None):
    config = (EXAMPLES / name / "lazaret.toml").read_text()
    for old, new in (replacements or {}).items():
        config = config.replace(old, new)
    hub = new_hub(config)
    shutil.copytree(
        EXAMPLES / name / "agent", hub.folder / "agent", ignore=shutil.ignore_patterns("node_modules")
    )
    return hub


def skills(hub, agent):
    card = HTTP.get(f"{hub.url}/agents/{agent}/.well-known/agent-card.json").json()
    return [skill["id"] for skill in card["skills"]]


def test_the_shell_agent_adds_up_text_and_files(new_hub):
    hub = example(new_hub, "shell")
    done = hub.cli("run", "totals", "-", "--output", "results", stdin="pears,3\nfigs,2\npears,4\n")
    assert done.stdout == (hub.folder / "results/totals.csv").read_text() == "figs,2\npears,7\n"
    more = hub.write("more.csv", "figs,0.5\r\n")
    assert hub.cli("run", "totals", "figs,2", "--file", more).stdout == "figs,2.5\n"
    assert "Not NAME,AMOUNT: figs" in hub.cli("run", "totals", "figs", status=1).stderr


def test_the_javascript_agent_keeps_conversations_apart(new_hub, needs):
    hub = example(new_hub, "javascript")
    packages = stock.HERE / "node_modules"
    stock.installed(needs, packages)
    for name, version in json.loads((hub.folder / "agent/package.json").read_text())["dependencies"].items():
        assert json.loads((packages / name / "package.json").read_text())["version"] == version
    shutil.copytree(packages, hub.folder / "agent/node_modules", symlinks=True)
    assert hub.cli("run", "notes", "buy figs").stdout == "1. buy figs\n"

    alice, bob = hub.start().admit("notes"), hub.admit("notes")
    context = alice.send("notes", "figs")["contextId"]
    assert output(alice.send("notes", "pears", contextId=context)) == "1. figs\n2. pears\n"
    assert output(alice.send("notes", "plums")) == "1. plums\n"
    assert output(bob.send("notes", "limes", contextId=context)) == "1. limes\n"
    assert skills(hub, "notes") == ["note"]


class Model(Upstream):
    """Asks for the first tool, then answers with the tool's result and the key that it was sent."""

    def answer(self, request):
        authorization, body = request.headers["authorization"], json.loads(request.body)
        if authorization != f"Bearer {KEY}":
            return 401, {"error": {"message": "wrong key"}}
        last = body["messages"][-1]
        if last["role"] == "tool":
            reply, reason = {"content": f"{last['content']} days, for {authorization}"}, "stop"
        else:
            start, end = last["content"].split(" to ")
            arguments = json.dumps({"start": start, "end": end})
            function = {"name": body["tools"][0]["function"]["name"], "arguments": arguments}
            call = {"id": f"call-{len(self.seen)}", "type": "function", "function": function}
            reply, reason = {"content": None, "tool_calls": [call]}, "tool_calls"
        choice = {"index": 0, "message": {"role": "assistant", **reply}, "finish_reason": reason}
        return 200, {"id": "1", "object": "chat.completion", "model": body["model"], "choices": [choice]}


@pytest.mark.long
def test_the_langgraph_agent_calls_a_model_with_a_key_that_it_never_sees(new_hub, needs):
    environment = stock.CACHE / "langgraph"
    needs(environment.exists(), f"{environment}, which interop-tests/run --long makes")
    with Model() as model:
        hub = example(
            new_hub, "langgraph", {"/opt/assistant": str(environment), "127.0.0.1:8000": model.address}
        )
        hub.cli("secret", "set", "model", stdin=KEY)
        assert hub.cli("run", "assistant", "2024-01-01 to 2025-01-01").stdout.startswith("366 days")
        alice = hub.start().admit("assistant")
        first = alice.send("assistant", "2024-02-01 to 2024-03-01")
        assert state(first) == "COMPLETED", hub.stderr()
        assert output(first) == f"29 days, for Bearer {'*' * len(KEY)}"
        second = alice.send("assistant", "2025-02-01 to 2025-03-01", contextId=first["contextId"])
        assert output(second).startswith("28 days")
        assert [len(json.loads(request.body)["messages"]) for request in model.seen] == [1, 3, 1, 3, 5, 7]

    assert skills(hub, "assistant") == ["days"]
    calls = [(entry["url"], entry["verdict"], entry["secrets"]) for entry in hub.log(kind="egress")]
    assert calls == [(f"{model.url}/v1/chat/completions", "allow", ["model"])] * 6
    agents = [
        (process / "environ").read_bytes()
        for process in (Path(f"/proc/{pid}") for pid in hub.descendants())
        if b"assistant.py" in (process / "cmdline").read_bytes()
    ]
    assert agents
    assert all(b"OPENAI_API_KEY=" in variables and KEY.encode() not in variables for variables in agents)
