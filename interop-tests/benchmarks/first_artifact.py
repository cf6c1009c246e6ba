"""From a signed request to the first artifact in a fresh sandbox, beside bubblewrap alone."""

import argparse
import os
import shutil
import socket
import statistics
import tempfile
import time
from pathlib import Path

from harness.hub import Hub
from harness.partner import Partner, envelope, message, server_events, state

BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]
CONFIG = '[agents.echo]\ndescription = "Repeats the message."\ncommand = ["cat"]\n'
# Long enough for the pool to refill, and for the kernel to take the last sandbox down.
PAUSE = 0.05
WARM_UP = 10


def time_task(connection: socket.socket, partner: Partner, text: str) -> float:
    request = partner.request("/agents/echo/", envelope("SendStreamingMessage", {"message": message(text)}))
    head = b"".join(name + b": " + value + b"\r\n" for name, value in request.headers.raw)
    wire = b"POST /agents/echo/ HTTP/1.1\r\n" + head + b"\r\n" + request.content

    def read_until(mark: bytes, received: bytes) -> bytes:
        while mark not in received:
            more = connection.recv(65536)
            assert more and b'"error"' not in more, received + more
            received += more
        return received

    start = time.perf_counter()
    connection.sendall(wire)
    received = read_until(b'"artifactUpdate"', b"")
    elapsed = time.perf_counter() - start

    results = [
        event["result"]
        for event in server_events(read_until(b"\r\n0\r\n\r\n", received).decode().splitlines())
    ]
    assert results[2]["artifactUpdate"]["artifact"]["parts"] == [{"text": text}], results
    assert state(results[-1]["statusUpdate"]) == "COMPLETED", results
    return elapsed


def time_bwrap(program: str) -> float:
    start = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(program, BWRAP, {"PATH": os.defpath}), 0)
    elapsed = time.perf_counter() - start
    assert status == 0, "bwrap failed"
    return elapsed


def mebibytes(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def report(name: str, seconds: list[float]) -> float:
    cuts = [1000 * cut for cut in statistics.quantiles(seconds, n=100)]
    print(f"{name:42} median {cuts[49]:5.2f} ms   p90 {cuts[89]:5.2f} ms   p99 {cuts[98]:5.2f} ms")
    return cuts[49]


def measure(hub: Hub, rounds: int) -> bool:
    bwrap, partner = shutil.which("bwrap"), hub.admit("echo")
    assert bwrap and hub.process, "bwrap is not installed"
    time.sleep(1)
    idle = mebibytes(hub.process.pid, "Rss")
    ours, theirs = [], []
    with socket.create_connection(("127.0.0.1", hub.port), timeout=30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for number in range(WARM_UP + rounds):
            time.sleep(PAUSE)
            ours.append(time_task(connection, partner, f"task {number}"))
            time.sleep(PAUSE)
            theirs.append(time_bwrap(bwrap))
    time.sleep(1)
    after = mebibytes(hub.process.pid, "Rss")
    assert len({entry["sandbox"] for entry in hub.log(kind="sandbox")}) == len(ours), "a sandbox was reused"

    ratio = report("signed request to first artifact", ours[WARM_UP:]) / report(
        " ".join(BWRAP), theirs[WARM_UP:]
    )
    print(f"ratio of the medians, {rounds} rounds: {ratio:.2f} (target: at most 1)")
    print(f"idle hub, RSS: {idle:.1f} MiB at the start, {after:.1f} MiB after the run (target: under 40)")
    return ratio <= 1 and max(idle, after) < 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    # Not /tmp, which is often in memory and would make a durable commit free.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        hub = Hub(Path(folder), CONFIG).start()
        try:
            reached = measure(hub, rounds)
        finally:
            hub.stop()
    raise SystemExit(0 if reached else "a target was missed")


if __name__ == "__main__":
    main()
