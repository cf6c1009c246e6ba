"""Callers whose tasks each make one write outside, and who follow them to their end at any replica."""

import contextlib
import itertools
import random
import re
import socketserver
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import httpx

from harness.faults.record import Record
from harness.faults.site import Node, Site
from harness.governed import Api, shell
from harness.partner import Caller, Json, cause, envelope, message, output, server_events, state
from harness.upstream import Seen

# The pauses give a fault time to fall before the write, and after it.
SCRIPT = """set -e; echo begun; sleep {0:.2f}; echo writing
curl -sf -o /dev/null -d {name} "$API/write"; echo written; sleep {1:.2f}; echo {name}"""
UNFINISHED = ("SUBMITTED", "WORKING")
ALREADY_ENDED = -32004
# The last is for a nonce whose commit went unheard, which the hub then finds spent.
TRY_AGAIN = ("store_unavailable", "replica_away", "hub_stopping", "signature_replayed")


class Outside(Api):
    """It is slow to answer, so that some faults leave a write's outcome unknown."""

    def __init__(self, host: str) -> None:
        self.host = host
        super().__init__()
        self.address = f"{host}:{self.port}"
        self.url = f"http://{self.address}"

    def server_bind(self) -> None:
        self.server_address = (self.host, 0)
        socketserver.TCPServer.server_bind(self)

    def answer(self, request: Seen) -> tuple[int, object]:
        time.sleep(0.15)
        return super().answer(request)

    def config(self) -> str:
        agents = shell("retried", "retries = 3") + shell("once")
        return f'allow_private = ["{self.address}"]' + re.sub('API(?=[/"])', self.url, agents)


@dataclass
class Job:
    name: str
    agent: str
    message: Json
    # If it is streamed, its caller moves to the other replica in the middle of the output.
    hangs_up: bool
    # Of every task that a replica has acknowledged for it.
    ids: set[str] = field(default_factory=set)
    # As its caller was told that it ended.
    ending: Json | None = None
    is_streamed: bool = False

    def __str__(self) -> str:
        return f"{self.name} ({self.agent} {' '.join(self.ids)})"

    @property
    def id(self) -> str:
        return min(self.ids)

    def hear(self, task: Json) -> None:
        self.ids.add(task["id"])
        if state(task) not in UNFINISHED:
            self.ending = task


def outcome(task: Json) -> tuple[str, str]:
    """With the output or the reason. What a task printed before it failed need not last."""
    return state(task), output(task) if state(task) == "COMPLETED" else cause(task)[0]


class Work:
    def __init__(self, site: Site, outside: Outside, record: Record, seed: int) -> None:
        self.site, self.outside, self.record = site, outside, record
        caller = site.replicas[0].admit("retried", "once")
        assert caller
        self.caller: Caller = caller
        self.jobs: list[Job] = []
        self.numbers = itertools.count()
        for number, follow in enumerate([self.poll, self.stream] * 4):
            chance = random.Random(f"{seed} {number}")
            record.repeat(0.05, lambda follow=follow, chance=chance: follow(*self.begin(chance)))  # type: ignore[misc]

    def begin(self, chance: random.Random) -> tuple[Job, Iterator[Node]]:
        """A job, and the replicas to try it at: each in turn, until it has ended."""
        name = f"job{next(self.numbers)}"
        script = SCRIPT.format(chance.uniform(0, 0.3), chance.uniform(0.4, 1.4), name=name)
        job = Job(
            name, chance.choice(["retried", "retried", "once"]), message(script), chance.random() < 0.25
        )
        self.jobs.append(job)
        order = itertools.cycle(chance.sample(self.site.replicas, 2))

        def turns() -> Iterator[Node]:
            yield next(order)
            while not job.ending and not self.record.over.wait(0.25):
                yield next(order)

        return job, turns()

    def request(self, job: Job, method: str, **params: object) -> httpx.Request:
        return self.caller.request(f"/agents/{job.agent}/", envelope(method, params))

    def result(self, job: Job, status: int, reply: Json) -> Json | None:
        """`None` if the caller is to try again, which is the only refusal that a fault may cause."""
        if "result" in reply:
            return dict(reply["result"])
        code = reply["error"]["data"][0]["metadata"]["code"]
        self.record.count(f"callers told {code}")
        self.record.expect("tasks", code in TRY_AGAIN, f"{job} was answered {status} {reply}")
        return None

    def call(self, replica: Node, job: Job, method: str, **params: object) -> Json | None:
        reply = replica.send(self.request(job, method, **params))
        return self.result(job, reply.status_code, reply.json()) if reply else None

    def poll(self, job: Job, replicas: Iterator[Node]) -> None:
        """Until it is acknowledged, the same message is sent again."""
        at_once = {"returnImmediately": True}
        for replica in replicas:
            if job.ids:
                if task := self.call(replica, job, "GetTask", id=job.id):
                    job.hear(task)
            elif sent := self.call(replica, job, "SendMessage", message=job.message, configuration=at_once):
                job.hear(sent["task"])

    def stream(self, job: Job, replicas: Iterator[Node]) -> None:
        job.is_streamed = True
        for replica in replicas:
            is_resuming = bool(job.ids)
            if is_resuming:
                request = self.request(job, "SubscribeToTask", id=job.id)
            else:
                request = self.request(job, "SendStreamingMessage", message=job.message)
            task: Json = {}
            for status, reply in events(replica, request):
                if reply.get("error", {}).get("code") == ALREADY_ENDED:
                    self.fetch_ending(replica, job)
                elif event := self.result(job, status, reply):
                    self.record.count("streams resumed live", is_resuming and not task)
                    job.hear(task := apply(task, event))
                    if job.hangs_up and not is_resuming and output(task):
                        break
            else:
                self.record.count("streams broken by a fault", bool(task) and not job.ending)

    def fetch_ending(self, replica: Node, job: Job) -> None:
        if task := self.call(replica, job, "GetTask", id=job.id):
            job.hear(task)
            self.record.expect("streams", job.ending, f"{job} was said to have ended, and has not")
            self.record.count("streams resumed after the task's end")

    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs if not job.ending]

    def check(self, log: list[Json]) -> None:
        writes = Counter(seen.body.decode() for seen in self.outside.seen)
        for name, times in writes.items():
            self.record.expect("effects", times <= 1, f"the write of {name} happened {times} times")
        self.record.count("effects", len(writes))
        endings: dict[str, list[Json]] = {one["task"]: [] for one in log if one["kind"] == "admission"}
        for entry in log:
            if entry["kind"] == "outcome":
                endings.setdefault(entry["task"], []).append(entry)
        for id, entries in endings.items():
            self.record.expect("tasks", len(entries) == 1, f"the log has {len(entries)} endings for {id}")
        # Each message was sent until it was acknowledged, so any other task is one message's second.
        strays = endings.keys() - {id for job in self.jobs for id in job.ids}
        self.record.expect("tasks", not strays, f"no caller was told of {strays}")
        for job in self.jobs:
            self.check_one(job, writes[job.name], endings)
        attempts = Counter(one["task"] for one in log if one["kind"] == "sandbox")
        for job in self.jobs:
            if job.ids and attempts[job.id] > 1:
                self.record.expect("effects", job.agent == "retried", f"{job} ran again")
                self.record.count("tasks run again")
        held_back = [one["code"] for one in log if one["kind"] == "egress"]
        self.record.count(
            "effects not repeated", held_back.count("replayed") + held_back.count("outcome_unknown")
        )

    def check_one(self, job: Job, writes: int, endings: dict[str, list[Json]]) -> None:
        promise = "streams" if job.is_streamed else "tasks"
        if not job.ending:
            self.record.expect(promise, False, f"{job} never ended for its caller")
            return
        self.record.expect("tasks", len(job.ids) == 1, f"{job} became several tasks")
        ended, detail = told = outcome(job.ending)
        self.record.count("tasks")
        self.record.count("streams", job.is_streamed)
        self.record.count(
            "tasks completed" if ended == "COMPLETED" else f"tasks of `{job.agent}` failed: {detail}"
        )
        if ended == "COMPLETED":
            self.record.expect("effects", writes == 1, f"{job} completed with {writes} writes")
            whole = f"begun\nwriting\nwritten\n{job.name}\n"
            self.record.expect(promise, detail == whole, f"{job} completed with the output {detail!r}")
        logged = [one["state"].removeprefix("TASK_STATE_") for one in endings.get(job.id, [])]
        self.record.expect("tasks", logged == [ended], f"{job} was {told}, and the log has {logged}")
        for replica in self.site.replicas:
            tries = (self.call(replica, job, "GetTask", id=job.id) for _ in range(5))
            task = next(filter(None, tries), None)
            now = task and (state(task) if state(task) in UNFINISHED else outcome(task))
            self.record.expect("tasks", now == told, f"{job} was {told}, and {replica.name} has {now}")


def events(replica: Node, request: httpx.Request) -> Iterator[tuple[int, Json]]:
    """Each reply with its HTTP status, until the stream ends or breaks."""
    if response := replica.send(request, stream=True):
        with contextlib.closing(response), contextlib.suppress(httpx.TransportError):
            if response.headers["content-type"] == "text/event-stream":
                yield from ((200, reply) for reply in server_events(response.iter_lines()))
            else:
                response.read()
                yield response.status_code, response.json()


def apply(task: Json, event: Json) -> Json:
    """The task as a reader of its stream has it after this event."""
    if "task" in event:
        return dict(event["task"])
    if "statusUpdate" in event:
        return {**task, "status": event["statusUpdate"]["status"]}
    update = event["artifactUpdate"]
    new, artifacts = update["artifact"], {one["artifactId"]: one for one in task.get("artifacts", [])}
    earlier = artifacts[new["artifactId"]]["parts"] if update.get("append") else []
    artifacts[new["artifactId"]] = {**new, "parts": earlier + new["parts"]}
    return {**task, "artifacts": list(artifacts.values())}
