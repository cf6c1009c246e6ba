"""What admitting a signed request costs beside one signature check, and how soon a revocation bites."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from harness.hub import Hub
from harness.partner import message
from harness.upstream import certificates
from harness.website import LOOPBACK, Member, Website

AGENTS = '[agents.shell]\ndescription = "Runs the message as a script."\ncommand = ["sh"]\n'
RUNS, REQUESTS, STREAMS = 7, 20_000, 20
TARGET = 1.5


def cost(hub: Hub, name: str, holder: Member, at_once: int) -> float:
    requests = REQUESTS if at_once > 1 else REQUESTS // 10
    options = "--requests", requests, "--at-once", at_once
    runs = [
        json.loads(hub.cli("measure-admission", "shell", *holder.flags, *options).stdout) for _ in range(RUNS)
    ]
    assert all(run["checked"] == requests for run in runs)
    ours, check = (statistics.median(run[key] for run in runs) for key in ("admission_us", "signature_us"))
    print(f"{name:34} {at_once:3} at once: {ours:6.1f} µs beside {check:5.1f} µs, ratio {ours / check:.2f}")
    return float(ours / check)


def revocation(hub: Hub, issuer: Member, holder: Member) -> float:
    """From starting the command until the last of the issuer's streams has ended."""
    streams = [holder.stream("shell", message=message("sleep 600")) for _ in range(STREAMS)]
    tasks = {next(events)["task"]["id"] for events in streams}
    start = time.perf_counter()
    hub.cli("issuer", "revoke", issuer.did)
    assert all("issuer_revoked" in json.dumps(list(events)[-1]) for events in streams)
    while not tasks <= {entry["task"] for entry in hub.log(kind="outcome")}:
        assert time.perf_counter() - start < 60, "the tasks never ended"
    elapsed = time.perf_counter() - start
    print(f"revoking an issuer, until {STREAMS} streams and tasks have ended: {1000 * elapsed:.0f} ms")
    return elapsed


def measure(hub: Hub, site: Website) -> bool:
    partner, issuer = Member(hub, site), Member(hub, site, site)
    partner.hold(hub.cli("partner", "admit", partner.did, "--agent", "shell").stdout)
    hub.cli("issuer", "trust", issuer.did, "--agent", "shell")
    holder = issuer.issue(Member(hub, site, site), agents=("shell",))
    hub.stop()
    callers = {"did:key, the hub's credential": partner, "did:web, an issuer's, with status": holder}
    ratios = {count: [cost(hub, *caller, count) for caller in callers.items()] for count in (256, 32, 1)}
    print(f"target: at most {TARGET}, at 256 at once")
    hub.start()
    return revocation(hub, issuer, holder) <= 1 and max(ratios[256]) <= TARGET


def main() -> None:
    # Not /tmp, which is often in memory and would make a durable commit free.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Website(certificates(Path(folder))) as site:
        hub = Hub(Path(folder), f'ca_files = ["{site.ca}"]\n{LOOPBACK}\n{AGENTS}').start()
        try:
            reached = measure(hub, site)
        finally:
            hub.stop()
    raise SystemExit(0 if reached else "a target was missed")


if __name__ == "__main__":
    main()
