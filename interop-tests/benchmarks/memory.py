"""The memory of an idle hub, of a guest, and of a hub with 10,000 open streams."""

import argparse
import contextlib
import resource
import socket
import time
from pathlib import Path

from benchmarks.first_artifact import CONFIG, on_the_wire, read_stream, read_until, serving
from harness.hub import Hub
from harness.partner import message, output, state
from harness.puppet import sandboxed, steps

PARTNERS, STREAMS_A_TASK, TASKS_BEFORE_IDLE = 10, 100, 300
SHELL = '[agents.shell]\ndescription = "Runs the message."\ncommand = ["sh"]\npool = 0\n'


def mebibytes(pid: int, field: str, file: str = "smaps_rollup") -> float:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def row(name: str, used: float, target: int) -> bool:
    print(f"{name:52} {used:6.1f} MiB (target: under {target})")
    return used < target


def idle() -> bool:
    with serving(CONFIG) as hub:
        assert hub.process
        partner = hub.admit("echo")
        time.sleep(1)
        reached = row("idle hub at the start, resident", mebibytes(hub.process.pid, "Rss"), 40)
        for number in range(TASKS_BEFORE_IDLE):
            assert output(partner.send("echo", f"task {number}")) == f"task {number}"
        time.sleep(1)
        used = mebibytes(hub.process.pid, "Rss")
        return row(f"idle hub after {TASKS_BEFORE_IDLE} tasks, resident", used, 40) and reached


def guests(hub: Hub) -> list[int]:
    """The first process of each sandbox."""
    statuses = {pid: Path(f"/proc/{pid}/status").read_text() for pid in hub.descendants()}
    return [pid for pid, text in statuses.items() if text.split("NSpid:")[1].split("\n")[0].endswith("\t1")]


def guest() -> bool:
    """With no pool, so that no other guest shares its pages."""
    with serving(SHELL) as hub:
        events = hub.admit("shell").stream("shell", message=message("echo begun; sleep 60"))
        assert any("artifactUpdate" in event for event in events)
        (pid,) = guests(hub)
        return row("the only guest, during its task, PSS", mebibytes(pid, "Pss"), 2)


def streams(count: int) -> bool:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    config = sandboxed("waiter", 'sandbox_per = "caller"')
    with serving(config) as hub, contextlib.ExitStack() as stack:
        assert hub.process
        partners = [hub.admit("waiter") for _ in range(PARTNERS)]
        owners = [partners[number % PARTNERS] for number in range(count // STREAMS_A_TASK)]
        asking = steps({"state": "INPUT_REQUIRED"})
        tasks = [(owner, owner.send("waiter", **asking)["id"]) for owner in owners]
        before, opened = mebibytes(hub.process.pid, "Rss"), []
        for owner, task in tasks * STREAMS_A_TASK:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", hub.port), timeout=60))
            connection.sendall(on_the_wire(owner, "waiter", "SubscribeToTask", id=task))
            opened.append((connection, task, read_until(connection, b"INPUT_REQUIRED")))
        used = mebibytes(hub.process.pid, "Rss")
        for owner, task in tasks:
            assert state(owner.send("waiter", taskId=task)) == "COMPLETED"
        for connection, task, begun in opened:
            last = read_stream(connection, begun)[-1]["statusUpdate"]
            assert (last["taskId"], state(last)) == (task, "COMPLETED"), last
        peak = mebibytes(hub.process.pid, "VmHWM", "status")
    each = 1024 * (used - before) / len(opened)
    print(f"{len(tasks):,} waiting tasks take the hub to {before:.1f} MiB, and a stream adds {each:.1f} KiB")
    row(f"{len(opened):,} open streams, resident", used, 300)
    return row("the most, until each had delivered its last event", peak, 300)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=10_000)
    count = parser.parse_args().streams
    raise SystemExit(0 if all([idle(), guest(), streams(count)]) else "a target was missed")


if __name__ == "__main__":
    main()
