"""What the broker adds to an HTTPS GET on a kept-alive connection, beside mitmproxy and a durable commit."""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import socket
import sqlite3
import ssl
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.hub import CHECKOUT, Hub, eventually
from harness.installed import python_environment
from harness.partner import Caller, output, state
from harness.upstream import Certificates, certificates

# The same interpreter runs the same client on the host and in the sandbox.
PYTHON = "/usr/bin/python3"
WRITE_AHEAD_PAGES = 1000
SECRET = "sk-live-2b7e151628aed2a6"
BODY = json.dumps({"items": [{"id": number, "title": "An issue"} for number in range(32)]}).encode()
CLIENT = """
import http.client, json, os, time, urllib.parse

port, count = int(os.environ["PORT"]), int(os.environ["COUNT"])
if "HTTPS_PROXY" in os.environ:
    connection = http.client.HTTPSConnection(urllib.parse.urlsplit(os.environ["HTTPS_PROXY"]).netloc)
    connection.set_tunnel("localhost", port)
else:
    connection = http.client.HTTPSConnection("localhost", port)
connection.connect()
kept, times = connection.sock, []
for number in range(-20, count):
    start = time.perf_counter()
    connection.request("GET", f"/items/{number}", headers={"Authorization": "Bearer " + os.environ["TOKEN"]})
    reply = connection.getresponse()
    body = reply.read()
    times.append(time.perf_counter() - start)
    assert reply.status == 200 and connection.sock is kept, body
print(json.dumps(times[-count:]))
"""


def serve(listener: socket.socket, tls: Certificates) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while SECRET.encode() in await reader.readuntil(b"\r\n\r\n"):
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY))

    async def listen() -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.certificate, tls.key)
        await (await asyncio.start_server(answer, sock=listener, ssl=context)).serve_forever()

    asyncio.run(listen())


@contextlib.contextmanager
def upstream(tls: Certificates) -> Iterator[int]:
    """In a process of its own, so that it never waits for this one's interpreter."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.Process(target=serve, args=(listener, tls))
        server.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.kill()


@contextlib.contextmanager
def mitmproxy(folder: Path, tls: Certificates) -> Iterator[dict[str, str]]:
    """With no add-on and no output. Yields the variables that lead a client through it."""
    program = (
        python_environment("mitmproxy", CHECKOUT / "interop-tests/requirements-mitm.txt") / "bin/mitmdump"
    )
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    settings = f"confdir={folder}", f"ssl_verify_upstream_trusted_ca={tls.ca}", "listen_host=127.0.0.1"
    with subprocess.Popen([program, "--quiet", f"-p{port}", *(f"--set={s}" for s in settings)]) as process:

        def listens() -> bool:
            assert process.poll() is None, "mitmproxy did not start"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens)
            yield {
                "HTTPS_PROXY": f"http://127.0.0.1:{port}",
                "SSL_CERT_FILE": f"{folder}/mitmproxy-ca-cert.pem",
            }
        finally:
            process.terminate()


def on_host(variables: dict[str, str]) -> list[float]:
    done = subprocess.run([PYTHON, "-c", CLIENT], env=variables, stdout=subprocess.PIPE, check=True)
    return list(json.loads(done.stdout))


def in_sandbox(hub: Hub) -> list[float]:
    task = Caller(hub.url).send("client", CLIENT)
    assert state(task) == "COMPLETED", hub.stderr()
    return list(json.loads(output(task)))


def commits(database: sqlite3.Connection, count: int) -> list[float]:
    """One row about as long as a log entry, with the settings of the hub's store, and about as often."""
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE IF NOT EXISTS log (entry)"
    )
    times = []
    for _ in range(count):
        time.sleep(0.0004)
        entry, start = os.urandom(512), time.perf_counter()
        database.execute("INSERT INTO log VALUES (?)", (entry,))
        times.append(time.perf_counter() - start)
    return times


def report(ways: dict[str, Callable[[], list[float]]], rounds: int) -> bool:
    samples: dict[str, list[float]] = {name: [] for name in ways}
    # In turns, so that a change in the machine's load falls on all alike.
    for _ in range(rounds):
        for name, measure in ways.items():
            samples[name] += [1e6 * seconds for seconds in measure()]
    median = {name: statistics.median(times) for name, times in samples.items()}
    for name, times in samples.items():
        print(
            f"{name:10} median {median[name]:7.0f} µs, p99 {statistics.quantiles(times, n=100)[98]:7.0f} µs"
        )
    ours, theirs = (median[name] - median["direct"] for name in ("lazaret", "mitmproxy"))
    target = theirs / 5 + median["commit"]
    print(f"added: lazaret {ours:.0f} µs, mitmproxy {theirs:.0f} µs")
    print(f"target: at most {target:.0f} µs, a fifth of mitmproxy's and one commit")
    return ours <= target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=400, help="in each round")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        # Not /tmp, which is often in memory and would make a durable commit free.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        tls = certificates(folder)
        port = stack.enter_context(upstream(tls))
        proxied = stack.enter_context(mitmproxy(folder / "mitmproxy", tls))
        config = f"""
            allow_private = ["127.0.0.1:{port}"]
            ca_files = ["{tls.ca}"]

            [agents.client]
            description = "Runs the message as a program."
            command = ["{PYTHON}"]
            public = true
            env = {{ PORT = "{port}", COUNT = "{options.requests}" }}
            egress = ["GET https://localhost:{port}/items/*"]
            secrets.TOKEN = {{ secret = "api", hosts = ["localhost:{port}"] }}
        """
        hub = Hub(folder, config)
        hub.cli("secret", "set", "api", stdin=SECRET)
        stack.callback(hub.start().stop)
        variables = {"PORT": str(port), "COUNT": str(options.requests), "TOKEN": SECRET}
        database = sqlite3.connect(folder / "baseline.db", isolation_level=None)
        stack.callback(database.close)
        ways = {
            "direct": lambda: on_host(variables | {"SSL_CERT_FILE": str(tls.ca)}),
            "mitmproxy": lambda: on_host(variables | proxied),
            "lazaret": lambda: in_sandbox(hub),
            "commit": lambda: commits(database, options.requests),
        }
        # A commit that lengthens the write-ahead file costs far more, so both have theirs grown first.
        for _ in range(0, WRITE_AHEAD_PAGES, options.requests):
            ways["lazaret"]()
            ways["commit"]()
        reached = report(ways, options.rounds)
        logged = hub.log(kind="egress", verdict="allow")
        assert len(logged) >= options.rounds * options.requests, "not every request was logged"
    raise SystemExit(0 if reached else "the target was missed")


if __name__ == "__main__":
    main()
