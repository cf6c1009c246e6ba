"""From a signed request to the first artifact in a fresh sandbox, beside bubblewrap alone."""

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.hub import Hub
from harness.partner import Caller, Json, envelope, message, server_events, state

BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/"]
CONFIG = '[agents.echo]\ndescription = "Repeats the message."\ncommand = ["cat"]\n'
PYTHON = [
    "/usr/bin/python3",
    "-c",
    "import asyncio, json, ssl, sys, urllib.request; print(sys.stdin.read(), end='', flush=True)",
]
PRESTARTED = f'[agents.echo]\ndescription = "Repeats it."\ncommand = {json.dumps(PYTHON)}\nprestart = true\n'
# Long enough for the pool to refill, and for the kernel to take the last sandbox down.
PAUSE = 0.05
# And for the new sandbox's imports to end, so that they do not slow the baseline.
PYTHON_PAUSE = 0.3
WARM_UP = 10


def on_the_wire(caller: Caller, agent: str, method: str, **params: object) -> bytes:
    request = caller.request(f"/agents/{agent}/", envelope(method, params))
    head = b"".join(name + b": " + value + b"\r\n" for name, value in request.headers.raw)
    return f"POST /agents/{agent}/ HTTP/1.1\r\n".encode() + head + b"\r\n" + request.content


def read_until(connection: socket.socket, mark: bytes, received: bytes = b"") -> bytes:
    while mark not in received:
        more = connection.recv(65536)
        assert more and b'"error"' not in more, received + more
        received += more
    return received


def read_stream(connection: socket.socket, received: bytes) -> list[Json]:
    """Each result of a stream that has begun with these bytes."""
    lines = read_until(connection, b"\r\n0\r\n\r\n", received).decode().splitlines()
    return [event["result"] for event in server_events(lines)]


def time_task(connection: socket.socket, caller: Caller, text: str) -> float:
    wire = on_the_wire(caller, "echo", "SendStreamingMessage", message=message(text))
    start = time.perf_counter()
    connection.sendall(wire)
    received = read_until(connection, b'"artifactUpdate"')
    elapsed = time.perf_counter() - start

    results = read_stream(connection, received)
    assert results[2]["artifactUpdate"]["artifact"]["parts"] == [{"text": text}], results
    assert state(results[-1]["statusUpdate"]) == "COMPLETED", results
    return elapsed


def time_bwrap(program: str) -> float:
    start = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(program, [*BWRAP, "true"], {"PATH": os.defpath}), 0)
    elapsed = time.perf_counter() - start
    assert status == 0, "bwrap failed"
    return elapsed


def time_python(bwrap: str, text: str) -> float:
    """Until its output, as for the hub, and not until it has exited."""
    start, pipe = time.perf_counter(), subprocess.PIPE
    command = [bwrap, *BWRAP[1:], *PYTHON]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env={"PATH": os.defpath}) as process:
        assert process.stdin and process.stdout
        process.stdin.write(text.encode())
        process.stdin.close()
        printed = process.stdout.read(len(text))
        elapsed = time.perf_counter() - start
    assert (process.returncode, printed) == (0, text.encode()), "Python failed under bwrap"
    return elapsed


def report(name: str, seconds: list[float]) -> float:
    cuts = [1000 * cut for cut in statistics.quantiles(seconds, n=100)]
    print(f"{name:42} median {cuts[49]:6.2f} ms   p90 {cuts[89]:6.2f} ms   p99 {cuts[98]:6.2f} ms")
    return cuts[49]


@contextlib.contextmanager
def serving(config: str) -> Iterator[Hub]:
    # Not /tmp, which is often in memory and would make a durable commit free.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        hub = Hub(Path(folder), config).start()
        try:
            yield hub
        finally:
            hub.stop()


def measure(
    config: str, rounds: int, refill: float, baseline: Callable[[str], float]
) -> tuple[list[float], list[float]]:
    ours, theirs = [], []
    with serving(config) as hub, socket.create_connection(("127.0.0.1", hub.port), timeout=30) as connection:
        partner = hub.admit("echo")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for number in range(WARM_UP + rounds):
            time.sleep(PAUSE)
            ours.append(time_task(connection, partner, f"task {number}"))
            time.sleep(refill)
            theirs.append(baseline(f"task {number}"))
        used = {entry["sandbox"] for entry in hub.log(kind="sandbox")}
        assert len(used) == len(ours), "a sandbox was reused"
    return ours[WARM_UP:], theirs[WARM_UP:]


def compare(names: tuple[str, str], times: tuple[list[float], list[float]], target: float) -> bool:
    ours, theirs = map(report, names, times)
    print(f"ratio of the medians, {len(times[0])} rounds: {ours / theirs:.2f} (target: at most {target})")
    return ours <= target * theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300, help="of `cat`; Python has a third as many")
    rounds, bwrap = parser.parse_args().rounds, shutil.which("bwrap")
    assert bwrap, "bwrap is not installed"
    times = measure(CONFIG, rounds, PAUSE, lambda _: time_bwrap(bwrap))
    reached = compare(("signed request to first artifact", " ".join([*BWRAP, "true"])), times, 0.5)
    times = measure(PRESTARTED, rounds // 3, PYTHON_PAUSE, lambda text: time_python(bwrap, text))
    reached &= compare(("the same for Python, with prestart", "that program under bwrap"), times, 0.1)
    raise SystemExit(0 if reached else "a target was missed")


if __name__ == "__main__":
    main()
