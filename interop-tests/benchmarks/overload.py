"""One partner sends ten times the tasks that the hub can finish, while another sends a few."""

import argparse
import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.first_artifact import on_the_wire, serving
from benchmarks.memory import mebibytes
from benchmarks.throughput import Load, compiled
from harness.hub import Hub
from harness.partner import Caller, message

PATH = "/agents/echo/"
# Twice the agent's `concurrency`, so that no place waits for the sender.
CONNECTIONS = 64
QUIET_RATE = 10
MOST_MEBIBYTES = 256


@dataclass
class Paced:
    seconds: float
    served: list[float]
    refused: list[float]


def pace(program: Path, caller: Caller, rate: float, seconds: float) -> Paced:
    blank = "#" * 24
    wire = on_the_wire(caller, "echo", "SendMessage", message=message(blank, messageId=blank))
    command = [str(program), caller.url.rsplit(":")[-1], str(rate), str(seconds)]
    return Paced(*json.loads(subprocess.run(command, input=wire, stdout=subprocess.PIPE, check=True).stdout))


def median(seconds: list[float]) -> float:
    return 1000 * statistics.median(seconds) if seconds else float("inf")


def measure(hub: Hub, options: argparse.Namespace) -> bool:
    assert hub.process
    load, sender = Load(compiled("load", hub.folder)), compiled("pace", hub.folder)
    flooder, quiet = hub.admit("echo").bearer(), hub.admit("echo").bearer()
    seconds, spell = options.seconds, max(1, options.seconds // 4)
    load.send(flooder, PATH, CONNECTIONS, CONNECTIONS)
    before = load.send(flooder, PATH, 1500 * spell, CONNECTIONS, spell)
    usual = pace(sender, quiet, QUIET_RATE, spell)

    with ThreadPoolExecutor() as pool:
        flooding = pool.submit(pace, sender, flooder, options.times * before.rate, seconds + 1)
        # The flood has a second in which to fill the hub.
        time.sleep(1)
        asking, memory = pool.submit(pace, sender, quiet, QUIET_RATE, seconds), []
        for _ in range(4 * seconds):
            memory.append(mebibytes(hub.process.pid, "Rss"))
            time.sleep(0.25)
        flood, during = flooding.result(), asking.result()
    after = load.send(flooder, PATH, 1500 * spell, CONNECTIONS, spell)
    stored = flooder.result("echo", "ListTasks", pageSize=1)["totalSize"]
    assert stored == CONNECTIONS + before.tasks + len(flood.served) + after.tasks, "a refusal left a task"

    offered = (len(flood.served) + len(flood.refused)) / flood.seconds
    slowdown = median(during.served) / median(usual.served)
    early, late = max(memory[: len(memory) // 2]), max(memory[len(memory) // 2 :])
    findings = {
        f"capacity {before.rate:.0f} tasks/s; offered {offered:.0f}/s, {offered / before.rate:.1f} times"
        f" (target: {options.times:g})": offered >= 0.95 * options.times * before.rate,
        f"{len(flood.served)} served, {len(flood.refused)} refused with Retry-After"
        f" in {median(flood.refused):.2f} ms at the median": bool(flood.refused),
        f"RSS at most {early:.0f} MiB in the first half, {late:.0f} MiB in the second"
        f" (target: a quarter more at most, and under {MOST_MEBIBYTES})": late
        <= min(1.25 * early, MOST_MEBIBYTES),
        f"the quiet partner: {median(usual.served):.1f} ms, then {median(during.served):.1f} ms,"
        f" {slowdown:.2f} times (target: 2)": slowdown <= 2,
        f"{len(during.refused)} of its tasks refused (target: none)": not during.refused,
        f"afterwards {after.rate:.0f} tasks/s with no refusal, {after.rate / before.rate:.2f} times"
        " (target: 0.8)": after.rate >= 0.8 * before.rate,
    }
    for finding, is_reached in findings.items():
        print(f"  {finding}{'' if is_reached else '   MISSED'}")
    return all(findings.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=12, help="of each flood")
    parser.add_argument("--times", type=float, default=10, help="the capacity")
    parser.add_argument(
        "--waits", type=float, nargs="+", default=[0.25, 0], help="the seconds that each run's agent sleeps"
    )
    options, reached = parser.parse_args(), True
    for wait in options.waits:
        print(f"an agent that waits {wait} s" if wait else "an agent that only uses the processors")
        command = json.dumps(["sh", "-c", f"sleep {wait}; exec cat"] if wait else ["cat"])
        with serving(f'[agents.echo]\ndescription = "Echo."\ncommand = {command}') as hub:
            reached &= measure(hub, options)
    raise SystemExit(0 if reached else "a target was missed")


if __name__ == "__main__":
    main()
