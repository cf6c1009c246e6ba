"""What can go wrong. Each fault lasts for the time that it is given, and then heals itself."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.faults import network
from harness.faults.network import Machine
from harness.faults.record import PATIENCE, within
from harness.faults.site import Node, Site


@dataclass(frozen=True)
class Fault:
    kind: str
    # The processes or links that it takes. Faults that share none can overlap.
    takes: frozenset[str]
    # False if it found nothing to hit.
    inflict: Callable[[float], bool]
    # Nothing is learnt from having it outlast a lease.
    is_sudden: bool = False

    @property
    def is_at_workers(self) -> bool:
        return self.kind.endswith(("worker", "agent", "sandbox", "janitor"))


def end(node: Node, how: signal.Signals, seconds: float) -> bool:
    with node.held:
        was_running = node.process.poll() is None
        node.process.send_signal(how)
        node.process.wait(PATIENCE)
        time.sleep(seconds)
        node.start()
    return was_running


def freeze(node: Node, seconds: float) -> bool:
    with node.held:
        was_running = node.process.poll() is None
        node.process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        node.process.send_signal(signal.SIGCONT)
    return was_running


def kill_below(workers: Sequence[Node], word: bytes, _: float, parent: bool = False) -> bool:
    """Kills a process below a worker whose name or first argument is this, or else its parent."""

    def hit() -> bool:
        for pid in (pid for worker in workers for pid in sorted(worker.hub.descendants())):
            with contextlib.suppress(OSError):
                if word in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:2]:
                    above = int(Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[1])
                    os.kill(above if parent else pid, signal.SIGKILL)
                    return True
        return False

    return within(10, hit)


def restart_database(site: Site, how: signal.Signals, seconds: float) -> bool:
    site.postgres.stop(how)
    time.sleep(seconds)
    site.postgres.start()
    return True


def kill_backend(site: Site, _: float) -> bool:
    """The server then ends every other, and recovers as after a crash."""
    latest = "SELECT pid FROM pg_stat_activity WHERE application_name = 'lazaret' ORDER BY query_start DESC"
    for pid in site.postgres.sql(latest).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
            return True
    return False


def partition(kind: str, one: Machine, others: Sequence[Machine]) -> Fault:
    def inflict(seconds: float) -> bool:
        for other in others:
            network.cut(one, other)
        time.sleep(seconds)
        for other in others:
            network.join(one, other)
        return True

    links = ("-".join(sorted((one.name, other.name))) for other in others)
    return Fault(kind, frozenset(links), inflict)


def catalogue(site: Site) -> list[Fault]:
    faults = []

    def add(kind: str, takes: str, inflict: Callable[[float], bool], is_sudden: bool = True) -> None:
        faults.append(Fault(kind, frozenset([takes]), inflict, is_sudden))

    def isolate(role: str, one: Machine) -> None:
        others = [other for other in site.network.machines if other != one]
        faults.append(partition(f"isolate {role}", one, others))

    for role, nodes in (("replica", site.replicas), ("worker", site.workers)):
        for node in nodes:
            add(f"kill -9 {role}", node.name, partial(end, node, signal.SIGKILL), is_sudden=role == "worker")
            add(f"SIGTERM {role}", node.name, partial(end, node, signal.SIGTERM))
            add(f"SIGSTOP {role}", node.name, partial(freeze, node), is_sudden=False)
            isolate(role, node.machine)
    add("kill -9 agent", "sandbox", partial(kill_below, site.workers, b"sh"))
    add("kill -9 sandbox", "sandbox", partial(kill_below, site.workers, b"sh", parent=True))
    add("kill -9 janitor", "janitor", partial(kill_below, site.workers, b"janitor"))
    add("kill -9 postmaster", "database", partial(restart_database, site, signal.SIGKILL))
    add("kill -9 backend", "database", partial(kill_backend, site))
    add("restart database", "database", partial(restart_database, site, signal.SIGINT))
    isolate("database", site.database)
    first, second = (replica.machine for replica in site.replicas)
    faults.append(partition("cut replica-replica", first, [second]))
    for replica in (first, second):
        faults.append(partition("cut replica-database", replica, [site.database]))
        faults += [partition("cut replica-worker", replica, [worker.machine]) for worker in site.workers]
    return faults
