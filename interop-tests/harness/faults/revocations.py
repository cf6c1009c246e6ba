"""Revokes partners whom every replica has admitted, and has them go on knocking."""

import queue
import random
import time
from functools import partial

from harness.cluster import PUBLIC_URL
from harness.faults.record import Record
from harness.faults.site import Node, Site
from harness.partner import Caller, envelope

LIMIT = 2.0
REVOKED = ("partner_revoked", "credential_revoked")
# A partner as it signs, and with a token. A replica can check a token without its database.
Guises = tuple[Caller, Caller]


def knock(replica: Node, caller: Caller) -> str:
    """`admitted`, the code of the refusal, or nothing."""
    reply = replica.send(caller.request("/agents/once/", envelope("GetExtendedAgentCard", {})))
    if not reply:
        return ""
    if reply.is_success and "result" in reply.json():
        return "admitted"
    return str(reply.json()["error"]["data"][0]["metadata"]["code"])


class Revocations:
    def __init__(self, site: Site, record: Record, seed: int) -> None:
        self.site, self.record, self.chance = site, record, random.Random(seed)
        # They are admitted ahead, since that takes every replica and a revocation only one.
        self.ready: queue.Queue[Guises] = queue.Queue(12)
        self.revoked: list[Guises] = []
        record.repeat(0.1, self.admit)
        for replica in site.replicas:
            record.repeat(1.5, partial(self.revoke, replica))

    def admit(self) -> None:
        replica = self.chance.choice(self.site.replicas)
        if self.ready.full() or not (signer := replica.admit("once")):
            return
        if (reply := replica.send(signer.request("/token"))) and reply.is_success:
            guises = signer, Caller(PUBLIC_URL, {"authorization": f"Bearer {reply.json()['access_token']}"})
            if all(knock(one, guise) == "admitted" for one in self.site.replicas for guise in guises):
                self.ready.put(guises)

    def revoke(self, replica: Node) -> None:
        try:
            guises = self.ready.get_nowait()
        except queue.Empty:
            return
        reply = replica.operate("/v1/partners/revoke", guises[0].keys[0].did)
        acknowledged = time.monotonic()
        if reply and reply.is_success:
            self.revoked.append(guises)
            self.record.count("revocations")
            for one in self.site.replicas:
                for guise in guises:
                    self.record.spawn(partial(self.probe, one, guise, guises[0].keys[0].did, acknowledged))

    def probe(self, replica: Node, caller: Caller, did: str, acknowledged: float) -> None:
        """Until the replica says that it is revoked, past the limit and through any fault that it is in."""
        while not self.record.over.is_set():
            delay = time.monotonic() - acknowledged
            answer = knock(replica, caller)
            self.record.most(
                "ms after a revocation, the last admitted", int(1000 * delay * (answer == "admitted"))
            )
            if answer == "admitted":
                said = f"{replica.name} admitted {did} {delay:.2f} s after its revocation"
                if not self.record.expect("revocations", delay <= LIMIT, said):
                    return
            elif answer not in REVOKED:
                self.record.count(
                    "revoked callers that met a replica in a fault", delay > LIMIT and bool(answer)
                )
                time.sleep(0.3)
            elif delay > LIMIT:
                return
            else:
                time.sleep(LIMIT - delay)
            time.sleep(0.02)
        self.record.expect("revocations", False, f"{replica.name} never said that {did} is revoked")

    def check(self) -> None:
        for signer, _ in self.revoked:
            for replica in self.site.replicas:
                tries = (knock(replica, signer) for _ in range(5))
                answer = next((one for one in tries if one not in ("", "store_unavailable")), "nothing")
                said = f"in the end {replica.name} says {answer} of {signer.keys[0].did}"
                self.record.expect("revocations", answer in REVOKED, said)
