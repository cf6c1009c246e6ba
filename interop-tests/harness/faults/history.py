"""Keeps every checkpoint that a replica shows, and holds the final log to them all."""

import base64
import hashlib
from functools import partial

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from harness.cluster import PUBLIC_URL
from harness.faults.record import Record
from harness.faults.site import Node, Site
from harness.partner import Caller, Json


def roots(log: list[Json]) -> list[bytes]:
    """The RFC 6962 root at each size, from `docs/log.md` and with none of the hub's code."""
    found, peaks = [hashlib.sha256().digest()], []
    for size, entry in enumerate(log, 1):
        peaks.append(hashlib.sha256(b"\0\1" + bytes.fromhex(entry["hash"])).digest())
        while len(peaks) > size.bit_count():
            peaks[-2:] = [hashlib.sha256(b"\1" + peaks[-2] + peaks[-1]).digest()]
        root = peaks[-1]
        for peak in reversed(peaks[:-1]):
            root = hashlib.sha256(b"\1" + peak + root).digest()
        found.append(root)
    return found


class History:
    def __init__(self, site: Site, record: Record) -> None:
        self.site, self.record = site, record
        self.checkpoints: set[str] = set()
        for replica in site.replicas:
            record.repeat(0.3, partial(self.look, replica))

    def look(self, replica: Node) -> None:
        reply = replica.send(Caller(PUBLIC_URL).request("/log/checkpoint", method="GET"))
        if reply and reply.is_success:
            self.checkpoints.add(reply.text)

    def check(self) -> list[Json]:
        """Returns the log, which each replica has exported and which has passed `verify --deep`."""
        log, later = (replica.hub.log() for replica in self.site.replicas)
        # Counts of skipped refusals are the only entries that come with no request.
        is_same = later[: len(log)] == log and all(
            one["kind"] == "refusals_skipped" for one in later[len(log) :]
        )
        self.record.expect(
            "log", is_same, f"the replicas' logs differ, at {len(log)} and {len(later)} entries"
        )
        origin, _, key = self.site.replicas[0].hub.cli("log", "key").stdout.strip().split("+", 2)
        verifier, tree = Ed25519PublicKey.from_public_bytes(base64.b64decode(key)[1:]), roots(log)
        for checkpoint in self.checkpoints:
            body, signatures = checkpoint.split("\n\n")
            verifier.verify(base64.b64decode(signatures.split()[2])[4:], f"{body}\n".encode())
            name, size, root = body.split("\n")
            extends = name == origin and tree[int(size) : int(size) + 1] == [base64.b64decode(root)]
            self.record.expect("log", extends, f"the log does not extend {body!r}")
        self.record.count("log entries", len(log))
        self.record.count("checkpoints", len(self.checkpoints))
        return log
