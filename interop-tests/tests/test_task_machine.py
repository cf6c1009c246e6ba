"""Seeded sequences of operations on tasks, each answer compared with a model of the state machine."""

import dataclasses
import random

import pytest

from harness import puppet
from harness.hub import eventually
from harness.partner import message, refusal, state
from harness.puppet import DONE, steps

WAITING = ("INPUT_REQUIRED", "AUTH_REQUIRED")
ENDED = ("COMPLETED", "FAILED", "REJECTED", "CANCELED")
# Where a turn leaves its task. Most go on, so that histories grow long.
GOALS = ("WORKING", "WORKING", "INPUT_REQUIRED", "INPUT_REQUIRED", *WAITING, *ENDED[:3])
AT_ONCE = {"returnImmediately": True}


@dataclasses.dataclass
class Task:
    id: str
    state: str = "SUBMITTED"
    messages: list = dataclasses.field(default_factory=list)
    # Each open stream, with the state that it began in and those that it must show since.
    streams: list = dataclasses.field(default_factory=list)
    # Canceled as it started, so the agent may never have heard of it.
    raced: bool = False
    final: dict | None = None

    def become(self, new):
        self.state = new
        for _, states in self.streams:
            states.append(new)

    def phase(self):
        return "ended" if self.state in ENDED else "waiting" if self.state in WAITING else "working"


def changes(states):
    return [now for before, now in zip([None, *states], states, strict=False) if now != before]


class Walk:
    """Each operation returns once the hub is at rest, so that the model never depends on timing."""

    def __init__(self, hub, seed):
        self.hub, self.caller, self.random = hub, hub.admit("far").bearer(), random.Random(seed)
        self.tasks = []

    def rpc(self, method, **params):
        return self.caller.rpc("far", method, **params)

    def get(self, task):
        return self.caller.result("far", "GetTask", id=task.id)

    def compare(self, task, seen):
        assert (seen["id"], state(seen)) == (task.id, task.state)
        said = [it["messageId"] for it in seen["history"] if it["role"] == "ROLE_USER"]
        assert said == [it["messageId"] for it in task.messages]
        if task.state in ENDED:
            task.final = task.final or seen
            assert seen == task.final
            while task.streams:
                events, states = task.streams.pop()
                shown = [state(it["statusUpdate"]) for it in events if "statusUpdate" in it]
                assert changes([states[0], *shown]) == changes(states)

    def send(self, task=None):
        goal = self.random.choice(GOALS)
        last = {"sleep": 120} if goal == "WORKING" else {"state": goal}
        sent = message(**steps({"state": "WORKING", "text": "begun"}, last))
        sent |= {"taskId": task.id} if task else {}
        reply = self.rpc("SendMessage", message=sent, configuration=AT_ONCE if goal == "WORKING" else {})
        if task and task.state not in WAITING:
            assert refusal(reply)[1] == ("task_ended" if task.state in ENDED else "task_not_waiting")
            return
        seen = reply.json()["result"]["task"]
        if not task:
            self.tasks.append(task := Task(seen["id"]))
        task.messages.append(sent)
        task.become("WORKING")
        task.become(goal)
        if goal == "WORKING":
            seen = eventually(lambda: "begun" in str((now := self.get(task))["status"]) and now)
        self.compare(task, seen)

    def race(self):
        """A cancel that meets the task's own end may win or lose, and its answer is what holds."""
        sent = message(**steps({"sleep": self.random.random() / 100}, DONE))
        seen = self.rpc("SendMessage", message=sent, configuration=AT_ONCE).json()["result"]["task"]
        won = "result" in self.rpc("CancelTask", id=seen["id"]).json()
        self.tasks.append(task := Task(seen["id"], "CANCELED" if won else "COMPLETED", [sent], raced=won))
        self.compare(task, self.get(task))

    def cancel(self, task):
        reply = self.rpc("CancelTask", id=task.id).json()
        if task.state in ENDED[:3]:
            assert reply["error"]["code"] == -32002
        else:
            task.become("CANCELED")
            self.compare(task, reply["result"])

    def subscribe(self, task):
        if task.state in ENDED:
            assert self.caller.error("far", "SubscribeToTask", id=task.id) == -32004
        else:
            events = self.caller.stream("far", "SubscribeToTask", id=task.id)
            self.compare(task, next(events)["task"])
            task.streams.append((events, [task.state]))

    def retry(self, task):
        sent = self.random.choice(task.messages)
        self.compare(
            task, self.rpc("SendMessage", message=sent, configuration=AT_ONCE).json()["result"]["task"]
        )
        changed = sent | {"parts": [{"text": "other"}]}
        assert refusal(self.rpc("SendMessage", message=changed))[1] == "message_id_reused"

    def restart(self):
        self.random.choice([self.hub.kill, self.hub.stop])()
        self.hub.start()
        for task in self.tasks:
            while task.streams:
                task.streams.pop()[0].close()
            if task.state in ("WORKING", "AUTH_REQUIRED"):
                task.become("FAILED")
            self.compare(task, self.get(task))

    def step(self):
        """Returns the operation and the phase that it met, if it was on a task."""
        live = [task for task in self.tasks if task.state not in ENDED]
        if len(live) < 3:
            return self.race() if self.random.random() < 0.2 else self.send()
        task = self.random.choice(live if self.random.random() < 0.75 else self.tasks)
        operation = self.random.choice([self.send, self.send, self.cancel, self.subscribe, self.retry])
        met = operation.__name__, task.phase()
        operation(task)
        self.compare(task, self.get(task))
        return met


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(it, marks=pytest.mark.long) for it in range(3, 23))])
def test_every_answer_is_the_models(new_hub, seed):
    with puppet.remote() as agent:
        far = f'[agents.far]\ndescription = "Far."\nurl = "{agent.url}"'
        walk, met = Walk(new_hub(f'allow_private = ["127.0.0.1"]\n{far}').start(), seed), set()
        for _ in range(3):
            met |= {walk.step() for _ in range(60)}
            walk.restart()
    assert len(met - {None}) >= 11, "too few of the 12 pairs of operation and phase were tried"

    heard = [call["params"]["message"] for call in agent.calls if call["method"].startswith("Send")]
    most = sum(len(task.messages) for task in walk.tasks)
    assert most - sum(task.raced for task in walk.tasks) <= len(heard) <= most
    log = walk.hub.log()
    for task in walk.tasks:
        kinds = [entry["kind"] for entry in log if entry.get("task") == task.id]
        assert (kinds.count("admission"), kinds.count("outcome")) == (len(task.messages), task.state in ENDED)
