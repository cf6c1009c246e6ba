"""A hub with 1,000,000 stored tasks, 1,000 agents and 10,000 partners, beside one a tenth of its size."""

import argparse
import contextlib
import http.client
import json
import os
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.crowd import Originals, fill
from benchmarks.first_artifact import PAUSE, on_the_wire
from harness.hub import Hub, eventually
from harness.partner import Caller, message, output, state
from harness.stored import sql

MOST_GROWTH, STARTS, PAGE, STORED = 1.5, 7, 50, "stored"
AGENT = (
    '[agents.{0}]\ndescription = "Repeats the message."\ncommand = ["cat"]\nenv.NAME = "{0}"\npool = {1}\n'
)
Figures = dict[str, float]


def exchange(connection: socket.socket, wire: bytes) -> tuple[float, Any]:
    start = time.perf_counter()
    connection.sendall(wire)
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        body = response.read()
    elapsed = time.perf_counter() - start
    assert response.status == 200, body
    return elapsed, json.loads(body)


class Size:
    def __init__(self, hub: Hub, scale: float) -> None:
        self.hub, self.tasks, self.partners = hub, round(1_000_000 * scale), round(10_000 * scale)
        self.agents = [f"agent-{number:04}" for number in range(round(1000 * scale))]
        # The last to be loaded, and the only one that keeps sandboxes ready.
        self.agent = self.agents[-1]
        hub.configure("".join(AGENT.format(name, 2 * (name == self.agent)) for name in self.agents))
        start = time.perf_counter()
        hub.start()
        self.first_start = time.perf_counter() - start
        self.typical, self.large = (
            hub.admit(self.agent, options=("--name", it)) for it in ("typical", "large")
        )
        task = self.typical.bearer().send(self.agent, STORED)
        hub.stop()
        real = Originals(self.typical.did, self.large.did, self.agent, task)
        fill(hub, real, self.tasks, self.partners, self.agents)
        assert int(sql(hub, "SELECT count(*) FROM tasks")) == self.tasks
        theirs = f"SELECT id FROM tasks WHERE owner LIKE '%{{}}%' AND agent = '{self.agent}'"
        self.ids = {one: sql(hub, theirs.format(one.did)).split() for one in (self.typical, self.large)}
        self.sent = 0

    def call(self, caller: Caller, method: str, **params: object) -> tuple[float, Any]:
        with socket.create_connection(("127.0.0.1", self.hub.port), timeout=60) as connection:
            elapsed, reply = exchange(connection, on_the_wire(caller, self.agent, method, **params))
        return elapsed, reply["result"]

    def ask(self, path: str) -> tuple[float, Any]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.hub.folder / ".lazaret/operator.sock"))
            return exchange(connection, f"GET /v1/{path} HTTP/1.1\r\nhost: hub\r\n\r\n".encode())

    def send(self) -> float:
        self.sent += 1
        elapsed, result = self.call(self.large, "SendMessage", message=message(f"task {self.sent}"))
        assert (state(result["task"]), output(result["task"])) == ("COMPLETED", f"task {self.sent}")
        return elapsed

    def restart(self) -> Figures:
        start = time.perf_counter()
        self.hub.start()
        figures = {"start-up, until a task is done": time.perf_counter() - start + self.send()}
        self.hub.stop()
        return figures

    def serve(self) -> float:
        """Until the last agent has a folder for its sandboxes."""
        start, folder = time.perf_counter(), self.hub.folder / ".lazaret"
        self.hub.start()
        (own,) = (folder / "sandboxes").iterdir()
        eventually(lambda: sum(entry.is_dir() for entry in os.scandir(own)) >= len(self.agents))
        return time.perf_counter() - start

    def as_partners(self) -> Figures:
        figures, wanted = {"send": self.send()}, random.choice(self.ids[self.large])
        time.sleep(PAUSE)
        figures["get"], task = self.call(self.large, "GetTask", id=wanted)
        assert (task["id"], output(task)) == (wanted, STORED)
        for name, caller, more in (
            ("list, for a typical partner", self.typical, {}),
            ("list, for one with a fifth of all tasks", self.large, {}),
            ("the same, by state", self.large, {"status": "TASK_STATE_COMPLETED"}),
        ):
            figures[name], page = self.call(caller, "ListTasks", pageSize=PAGE, **more)
            total = len(self.ids[caller]) + (self.sent if caller is self.large else 0)
            assert (len(page["tasks"]), page["totalSize"]) == (PAGE, total), name
        return figures

    def as_the_operator(self) -> Figures:
        figures = {}
        for name, query, wanted in (
            ("task list", "", {}),
            ("task list, of a typical partner", "&partner=typical", {"partner": self.typical.did}),
            ("task list, of the large one", "&partner=large", {"partner": self.large.did}),
            ("task list, of an agent", f"&agent={self.agents[0]}", {"agent": self.agents[0]}),
        ):
            figures[name], rows = self.ask(f"tasks?limit={PAGE}{query}")
            assert len(rows) == PAGE and all(wanted.items() <= row.items() for row in rows), name
        figures["partner show"], standing = self.ask("partners/typical/standing")
        assert [one["partner"] for one in standing["credentials"]] == [self.typical.did]
        return figures

    def over_all_partners(self) -> Figures:
        (listing, everyone), (counting, status) = self.ask("partners"), self.ask("status")
        assert len(everyone) == status["stored"]["partners"] == self.partners
        return {"partner list, which has them all": listing, "status": counting}


def compare(sizes: list[Size], measure: Callable[[Size], Figures], rounds: int) -> list[str]:
    """Prints the medians of rounds that are taken in turns, and returns the names of those that grew."""
    small, large = zip(*([measure(size) for size in sizes] for _ in range(rounds)), strict=True)
    grown = []
    for name in small[0]:
        less, more = (1000 * statistics.median(run[name] for run in runs) for runs in (small, large))
        print(f"{name:44} {less:9.2f} ms {more:9.2f} ms {more / less:6.2f} times", flush=True)
        grown += [name] if more > MOST_GROWTH * less else []
    return grown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of both hubs; at least 0.02")
    parser.add_argument("--rounds", type=int, default=101)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        sizes = []
        for scale in options.scale / 10, options.scale:
            hub = Hub(Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))), "")
            stack.callback(hub.stop)
            sizes.append(Size(hub, scale))
        for name, counts in {
            "stored tasks": [size.tasks for size in sizes],
            "agents": [len(size.agents) for size in sizes],
            "partners": [size.partners for size in sizes],
        }.items():
            print(f"{name:44} {counts[0]:12,} {counts[1]:12,}")
        missed = compare(sizes, Size.restart, STARTS)
        ready = {size: size.serve() for size in sizes}
        missed += compare(sizes, Size.as_partners, options.rounds)
        missed += compare(sizes, Size.as_the_operator, options.rounds)
        print(f"target: {MOST_GROWTH} times at most. These cover every agent or partner, and have none:")
        compare(sizes, lambda size: {"the very first start": size.first_start}, 1)
        compare(sizes, lambda size: {"start-up, until every agent is prepared": ready[size]}, 1)
        compare(sizes, Size.over_all_partners, STARTS)
    raise SystemExit(f"missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
