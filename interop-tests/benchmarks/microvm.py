"""A microVM's cold boot beside its restore from a snapshot, and what clones take in memory."""

import argparse
import hashlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Generator
from pathlib import Path

from benchmarks.memory import mebibytes
from harness.hub import CHECKOUT, Hub, eventually
from harness.partner import Json, Partner, message, state

# Real work: it fills, encodes, sorts and hashes a table before it answers.
AGENT = """
import hashlib, json, sys, time
text = sys.stdin.read()
rows = json.loads(json.dumps([{"row": n, "text": text} for n in range(2000)]))
print(hashlib.sha256(repr(sorted(rows, key=lambda row: -row["row"])[0]).encode()).hexdigest(), end="")
time.sleep(3600 * (text == "stay"))
"""
CLONES, FASTER, LARGER = 10, 5, 3


def configuration(fixtures: Path, options: argparse.Namespace) -> str:
    text = f"""
        [microvm]
        hypervisor = "{options.hypervisor}"
        kernel = "{fixtures}/kernel"
        {"emulation = true" if options.emulation else ""}
        {"seccomp = false" if options.no_seccomp else ""}
    """
    for name, snapshot in (("booted", "false"), ("restored", "true")):
        text += f"""
        [agents.{name}]
        description = "Works on a table."
        image = "{fixtures}/image"
        tier = "microvm"
        command = ["python3", "/agent/main.py"]
        files = "agent"
        prestart = true
        pool = 0
        snapshot = {snapshot}
        limits = {{ memory = "128MiB", timeout = "1h" }}
        """
    return text


def answer(partner: Partner, agent: str, text: str) -> tuple[float, str, Generator[Json, None, None]]:
    """The time until the first artifact, the task's id, and its further events."""
    start = time.perf_counter()
    events = partner.stream(agent, message=message(text))
    task = next(events)["task"]["id"]
    first = next(event for event in events if "artifactUpdate" in event)
    elapsed = time.perf_counter() - start
    expected = hashlib.sha256(repr({"row": 1999, "text": text}).encode()).hexdigest()
    assert first["artifactUpdate"]["artifact"]["parts"] == [{"text": expected}], first
    return elapsed, task, events


def hypervisors(hub: Hub) -> list[int]:
    def name(pid: int) -> str:
        try:
            return Path(f"/proc/{pid}/comm").read_text()
        except OSError:
            return ""

    return [pid for pid in hub.descendants() if name(pid).startswith(("firecracker", "qemu"))]


def first_artifact(hub: Hub, partner: Partner, agent: str, rounds: int) -> float:
    times = []
    for number in range(rounds):
        eventually(lambda: not hypervisors(hub))
        elapsed, _, events = answer(partner, agent, f"task {number}")
        assert state(list(events)[-1]["statusUpdate"]) == "COMPLETED"
        times.append(1000 * elapsed)
    median = statistics.median(times)
    print(f"{agent:8} to first artifact: median {median:7.1f} ms, from {min(times):.1f} to {max(times):.1f}")
    return median


def memory(hub: Hub, partner: Partner, agent: str, count: int) -> float:
    eventually(lambda: not hypervisors(hub))
    tasks = [answer(partner, agent, "stay") for _ in range(count)]
    machines = hypervisors(hub)
    assert len(machines) == count, machines
    total = sum(mebibytes(pid, "Pss") for pid in machines)
    for _, task, events in tasks:
        partner.result(agent, "CancelTask", id=task)
        events.close()
    print(f"{count:2} {agent:8} after their work: {total:6.1f} MiB PSS")
    return total


def measure(hub: Hub, rounds: int) -> bool:
    partner = hub.admit("booted", "restored")
    booted, restored = (first_artifact(hub, partner, agent, rounds) for agent in ("booted", "restored"))
    one, clone = memory(hub, partner, "booted", 1), memory(hub, partner, "restored", 1)
    clones = memory(hub, partner, "restored", CLONES)
    print(f"on {hub.log(kind='sandbox')[0]['hypervisor']}, {rounds} rounds")
    print(f"a restore is {booted / restored:.1f} times as fast as a boot (target: at least {FASTER})")
    print(
        f"{CLONES} clones take {clones / one:.2f} times a booted machine (target: at most {LARGER})", end=""
    )
    print(f", and {clones / clone:.2f} times one clone")
    return booted / restored >= FASTER and clones / one <= LARGER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hypervisor", choices=["firecracker", "qemu"], default="firecracker")
    parser.add_argument("--emulation", action="store_true", help="QEMU without KVM")
    parser.add_argument("--no-seccomp", action="store_true", help="a Firecracker that has no filter")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    fixtures = subprocess.check_output([CHECKOUT / "interop-tests/tiers/prepare"], text=True).strip()
    emulated = options.emulation or "QEMU TCG" in Path("/proc/cpuinfo").read_text()
    if emulated:
        print("The processor is emulated: these times mean something only as ratios.")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        hub = Hub(Path(folder), configuration(Path(fixtures), options))
        hub.write("agent/main.py", AGENT)
        try:
            reached = measure(hub.start(), options.rounds)
        finally:
            hub.stop()
    raise SystemExit(0 if reached else "a target was missed")


if __name__ == "__main__":
    main()
