"""One run. It tells its story on standard output, and leaves what it found in `record.json`."""

import sys
import time
from functools import partial
from pathlib import Path

from harness.faults import network
from harness.faults.faults import catalogue
from harness.faults.history import History
from harness.faults.plan import Step, rounds
from harness.faults.record import PATIENCE, Record, say, within
from harness.faults.replays import Replays
from harness.faults.revocations import Revocations
from harness.faults.site import Site
from harness.faults.work import Outside, Work


def inflict(step: Step, record: Record) -> None:
    time.sleep(step.after)
    say(str(step))
    if step.fault.inflict(step.lasts):
        record.count("faults")
        record.count(f"faults: {step.fault.kind}")
    else:
        say(f"{step.fault.kind} found nothing to hit")


def recovers(site: Site, work: Work, record: Record) -> bool:
    """The next round waits for this, or its restarts could free what this one left stuck."""
    healed, open = time.monotonic(), work.unfinished()
    say("healed")
    site.postgres.start()
    if not record.expect("processes", within(PATIENCE, site.is_whole), "the cluster is not whole again"):
        return False
    within(PATIENCE, lambda: all(job.ending for job in open))
    record.most("ms to recover, the longest", int(1000 * (time.monotonic() - healed)))
    stuck = [str(job) for job in open if not job.ending]
    return record.expect("tasks", not stuck, f"these are stuck: {stuck}")


def run(site: Site, outside: Outside, record: Record, seed: int, least: int) -> None:
    pair = site.workers[0].machine, site.workers[1].machine
    network.cut(*pair)
    assert network.is_silent(*pair), "a partition lets packets through"
    network.join(*pair)
    assert within(PATIENCE, site.is_whole) and not network.is_silent(*pair)

    work, history = Work(site, outside, record, seed), History(site, record)
    replays, revocations = Replays(site, record, seed), Revocations(site, record, seed)
    assert within(PATIENCE, lambda: revocations.revoked and any(job.ending for job in work.jobs))
    # A fault that finds nothing to hit does not count, so the plan has some to spare.
    planned = rounds(catalogue(site), seed, least + 50)
    while planned and record.figures["faults"] < least:
        steps = planned.pop(0)
        for thread in [record.spawn(partial(inflict, step, record)) for step in steps]:
            thread.join()
        if not recovers(site, work, record):
            break
        # If that was for the other faults of its round, it can hit alone.
        if len(steps) > 1:
            planned[:0] = ([step] for step in steps if not record.figures[f"faults: {step.fault.kind}"])
    record.close()

    say("checking")
    replays.last_try()
    revocations.check()
    log = history.check()
    work.check(log)
    replays.check(log)


def main(folder: Path, seed: int, least: int) -> None:
    record, wires = Record(), network.Network()
    with Outside(wires.outside.address) as outside:
        assert isinstance(outside, Outside)
        site = Site(folder, wires, outside.config(), record)
        try:
            run(site, outside, record, seed, least)
        finally:
            record.closing.set()
            site.stop()
            record.save(folder / "record.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
