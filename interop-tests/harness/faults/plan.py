"""Which faults a seed stands for, in rounds. The cluster must recover after each."""

import itertools
import random
from dataclasses import dataclass

from harness.faults.faults import Fault
from harness.faults.site import LEASE


@dataclass(frozen=True)
class Step:
    fault: Fault
    after: float
    lasts: float

    def __str__(self) -> str:
        return f"{self.fault.kind} ({', '.join(sorted(self.fault.takes))}) for {self.lasts:.1f} s"


def rounds(faults: list[Fault], seed: int, least: int) -> list[list[Step]]:
    """Every kind once, and then up to four at a time until there are `least` in all."""
    chance = random.Random(seed)
    kinds = {fault.kind: fault for fault in faults}
    planned: list[list[Step]] = []

    def place(kind: str, is_long: bool) -> None:
        fault = chance.choice([one for one in faults if one.kind == kind])
        # A replica is given up only by one that has itself been steady for a lease.
        lasts = LEASE * (chance.uniform(1.5, 2.2) if is_long else chance.uniform(0.05, 0.8))
        # One that clashes with its round begins the next.
        if any(step.fault.takes & fault.takes for step in planned[-1]):
            planned.append([])
        planned[-1].append(Step(fault, chance.uniform(0, 1.5), lasts))

    def shuffled(at_workers: bool) -> list[str]:
        """Those that must outlast a lease come first, and so share their rounds."""
        some = [kind for kind, fault in kinds.items() if fault.is_at_workers == at_workers]
        return sorted(chance.sample(some, len(some)), key=lambda kind: kinds[kind].is_sudden)

    # At first a round has one fault among the replicas and their database, so that none hides another.
    for pair in itertools.zip_longest(shuffled(False), shuffled(True)):
        planned.append([])
        for kind in filter(None, pair):
            place(kind, not kinds[kind].is_sudden)
    while sum(map(len, planned)) < least:
        planned.append([])
        while len(planned[-1]) < 4:
            place(chance.choice(list(kinds)), chance.random() < 0.4)
    return planned
