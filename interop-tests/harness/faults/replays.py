"""Sends each signed request to both replicas at once, and again later. It may be accepted once."""

import random
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import httpx

from harness.faults.record import Record
from harness.faults.site import Node, Site
from harness.partner import Json

# Well within a signature's life, after which a replay is refused anyway.
FRESH = 200


@dataclass
class Signed:
    request: httpx.Request
    made: float = field(default_factory=time.monotonic)
    accepted: list[str] = field(default_factory=list)


class Replays:
    def __init__(self, site: Site, record: Record, seed: int) -> None:
        self.site, self.record, self.chance = site, record, random.Random(seed)
        caller = site.replicas[0].admit("once")
        assert caller
        self.caller = caller
        self.all: list[Signed] = []
        record.repeat(0.25, self.race)
        for replica in site.replicas:
            record.repeat(0.15, partial(self.repeat, replica))

    def present(self, signed: Signed, replica: Node) -> None:
        if not (reply := replica.send(signed.request)):
            return
        if reply.is_success:
            signed.accepted.append(replica.name)
        elif "signature_replayed" in reply.text:
            self.record.count("replays refused")

    def race(self) -> None:
        self.all.append(signed := Signed(self.caller.request("/token")))
        for replica in self.site.replicas:
            self.record.spawn(partial(self.present, signed, replica))

    def repeat(self, replica: Node) -> None:
        """One from about the last round, and so often from before a crash."""
        if self.all:
            self.present(self.chance.choice(self.all[-50:]), replica)

    def last_try(self) -> None:
        for signed in self.all:
            if time.monotonic() < signed.made + FRESH:
                self.present(signed, self.chance.choice(self.site.replicas))

    def check(self, log: list[Json]) -> None:
        for signed in self.all:
            what = signed.request.headers["signature-input"]
            self.record.expect("nonces", len(signed.accepted) <= 1, f"{signed.accepted} accepted {what}")
        accepted = sum(bool(signed.accepted) for signed in self.all)
        self.record.count("nonces accepted", accepted)
        # The log also has those whose answer was lost, each with the digest of its signed headers.
        did = self.caller.keys[0].did
        issued = (one for one in log if one["kind"] == "token_issued" and one["partner"] == did)
        uses = Counter(one["kept"]["request"][0] for one in issued)
        for digest, times in uses.items():
            self.record.expect("nonces", times == 1, f"the log has {times} tokens for the request {digest}")
        said = f"{len(self.all)} were signed and {accepted} accepted, and the log has {len(uses)}"
        self.record.expect("nonces", accepted <= len(uses) <= len(self.all), said)
