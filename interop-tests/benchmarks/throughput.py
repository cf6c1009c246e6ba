"""Tasks a second with every guard on: to a compiled A2A server beside the JS SDK's own, and in a fresh
sandbox each beside bubblewrap."""

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.first_artifact import time_bwrap
from harness.hub import CHECKOUT, Hub, eventually
from harness.partner import Caller, envelope, message

CONNECTIONS = 32
JS_AGENT = CHECKOUT.parent / "shared/peers/js_agent.mjs"
CONFIG = """
[agents.served]
description = "Repeats the message."
protocol = "a2a"
command = ["/agent/echo"]
files = "compiled"
sandbox_per = "caller"

[agents.fresh]
description = "Repeats the message."
command = ["cat"]
pool = 8
"""


@dataclass
class Run:
    tasks: int
    rate: float
    p99: float


class Load:
    def __init__(self, program: Path) -> None:
        self.program = program

    def send(self, caller: Caller, path: str, count: int, connections: int, seconds: int = 60) -> Run:
        """Requests are made and signed beforehand, so that the sender takes little of the processors."""
        lines = []
        for number in range(count):
            text = f"task {number}"
            request = caller.request(path, envelope("SendMessage", {"message": message(text)}))
            head = b"".join(name + b": " + value + b"\r\n" for name, value in request.headers.raw)
            lines.append(
                json.dumps([f"POST {path} HTTP/1.1\r\n{head.decode()}\r\n{request.content.decode()}", text])
            )
        command = [str(part) for part in (self.program, request.url.port, connections, seconds)]
        done = subprocess.run(command, input="\n".join(lines), stdout=subprocess.PIPE, text=True, check=True)
        took, latencies = json.loads(done.stdout)
        return Run(len(latencies), len(latencies) / took, 1000 * statistics.quantiles(latencies, n=100)[98])


def compiled(name: str, folder: Path) -> Path:
    source = Path(__file__).parent / "go" / name / "main.go"
    subprocess.run(["go", "build", "-o", folder / name, source], check=True)
    return folder / name


@contextlib.contextmanager
def js_server(folder: Path) -> Iterator[Caller]:
    assert JS_AGENT.exists(), f"the baseline needs {JS_AGENT}"
    (folder / "node_modules").symlink_to(CHECKOUT / "interop-tests/node_modules")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with subprocess.Popen(["node", shutil.copy(JS_AGENT, folder), str(port), "task"]) as server:

        def listens() -> bool:
            assert server.poll() is None, "the JS SDK's server did not start"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens)
            yield Caller(f"http://127.0.0.1:{port}")
        finally:
            server.terminate()


def echo_tasks(hub: Hub, load: Load, count: int, rounds: int) -> bool:
    partner = hub.admit("served")
    with js_server(hub.folder) as baseline:
        ways = {
            "the JS SDK, with no guard": (baseline, "/"),
            "bearer tokens": (partner.bearer(), "/agents/served/"),
            "signed requests": (partner, "/agents/served/"),
        }
        # In turns, after one round in which Node compiles and the sandbox starts.
        turns = [[load.send(*way, count, CONNECTIONS) for way in ways.values()] for _ in range(rounds + 1)]
    runs = list(zip(*turns[1:], strict=True))
    rates = [statistics.median(run.rate for run in own) for own in runs]
    tails = [statistics.median(run.p99 for run in own) for own in runs]
    for name, rate, tail in zip(ways, rates, tails, strict=True):
        print(f"{name:28} {rate:6.0f} tasks/s, p99 {tail:5.1f} ms, {rate / rates[0]:.2f} times")
    print("target with bearer tokens: 2 times, and a p99 no worse")
    sent = sum(run.tasks for turn in turns for run in turn[1:])
    assert len(hub.log(kind="outcome")) == sent, "not every task was logged"
    return bool(rates[1] >= 2 * rates[0] and tails[1] <= tails[0])


def fresh_sandboxes(hub: Hub, load: Load, seconds: int) -> bool:
    bwrap = shutil.which("bwrap")
    assert bwrap, "bwrap is not installed"

    def loop(until: float) -> int:
        count = 0
        while time.monotonic() < until:
            time_bwrap(bwrap)
            count += 1
        return count

    with ThreadPoolExecutor(2) as loops:
        theirs = sum(loops.map(loop, [time.monotonic() + seconds] * 2)) / seconds
    ours = load.send(hub.admit("fresh").bearer(), "/agents/fresh/", 1000 * seconds, 4, seconds)
    used = {entry["sandbox"] for entry in hub.log(kind="sandbox")}
    assert len(used) == ours.tasks, "a sandbox was reused"
    print(f"{'two loops of bwrap':28} {theirs:6.0f} a second")
    print(
        f"{'a fresh sandbox each':28} {ours.rate:6.0f} tasks/s, {ours.rate / theirs:.2f} times (target: 0.7)"
    )
    return ours.rate >= 0.7 * theirs


@contextlib.contextmanager
def serving() -> Iterator[tuple[Hub, Load]]:
    # Not /tmp, which is often in memory and would make a durable commit free.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        os.mkdir(folder / "compiled")
        compiled("echo", folder / "compiled")
        hub = Hub(folder, CONFIG).start()
        try:
            yield hub, Load(compiled("load", folder))
        finally:
            hub.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=4000, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=30, help="of fresh sandboxes")
    options = parser.parse_args()
    with serving() as (hub, load):
        reached = echo_tasks(hub, load, options.tasks, options.rounds)
    with serving() as (hub, load):
        reached &= fresh_sandboxes(hub, load, options.seconds)
    raise SystemExit(0 if reached else "a target was missed")


if __name__ == "__main__":
    main()
