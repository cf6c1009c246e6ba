"""What watches a hub: Debian's Prometheus, and Rotel, which is an OpenTelemetry collector."""

import contextlib
import functools
import gzip
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from harness.hub import CHECKOUT, eventually
from harness.installed import debian_program, python_environment
from harness.partner import HTTP, Json
from harness.postgres import free_port
from harness.upstream import Seen, Upstream

MONITORING = CHECKOUT / "deploy/monitoring"
COLLECTOR = """\
opentelemetry-proto==1.46.2
protobuf==7.37.1
rotel==0.0.1a15
typing_extensions==4.16.0
"""
DECODE = """
import json, sys
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
def plain(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}
print(json.dumps([
    {"trace": span.trace_id.hex(), "id": span.span_id.hex(), "parent": span.parent_span_id.hex(),
     "name": span.name, "kind": span.SpanKind.Name(span.kind), "error": span.status.message,
     "nanoseconds": span.end_time_unix_nano - span.start_time_unix_nano,
     **plain(whose.resource.attributes), **plain(span.attributes)}
    for whose in ExportTraceServiceRequest.FromString(sys.stdin.buffer.read()).resource_spans
    for scope in whose.scope_spans for span in scope.spans
]))
"""
Series = tuple[str, dict[str, str], float]


def promtool(*args: object, stdin: str = "") -> str:
    command = [
        str(part) for part in (debian_program("prometheus", "prometheus").with_name("promtool"), *args)
    ]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextlib.contextmanager
def running(command: Sequence[object], log: Path, port: int) -> Iterator[None]:
    """It gets no environment, so that only its arguments say where it listens and sends."""
    with log.open("w") as output:
        process = subprocess.Popen([str(part) for part in command], stdout=output, stderr=output, env={})

    def listens() -> bool:
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listens)
        yield
    finally:
        process.kill()
        process.wait()


class Metrics:
    """A hub's listener for metrics. Put `table` in its configuration."""

    def __init__(self, token: str = "") -> None:
        self.address, self.token = f"127.0.0.1:{free_port()}", token
        self.table = f'\n[metrics]\nlisten = "{self.address}"\n' + ('secret = "scrape"\n' if token else "")

    def get(self, path: str = "/metrics", authorization: str | None = None) -> httpx.Response:
        value = f"Bearer {self.token}" if authorization is None and self.token else authorization
        return HTTP.get(f"http://{self.address}{path}", headers={"authorization": value} if value else {})

    def text(self) -> str:
        reply = self.get()
        assert reply.is_success, reply.text
        return reply.text

    def series(self) -> list[Series]:
        lines = re.findall(r"^lazaret_(\w+)(\{.*\})? (\S+)$", self.text(), re.MULTILINE)
        return [(name, dict(re.findall(r'(\w+)="(.*?)"', rest)), float(value)) for name, rest, value in lines]

    def __call__(self, name: str, /, **labels: str) -> float:
        return total(self.series(), name, labels)

    @contextlib.contextmanager
    def moving(self, steps: dict[str, float]) -> Iterator[None]:
        """Each of these, written as `name label=value…`, must move by exactly so much."""

        def read() -> dict[str, float]:
            series, parts = self.series(), {key: key.split() for key in steps}
            return {
                key: total(series, name, dict(pair.split("=") for pair in pairs))
                for key, (name, *pairs) in parts.items()
            }

        def moved() -> dict[str, float]:
            return {key: value - before[key] for key, value in read().items()}

        before = read()
        yield
        # Some are counted just after the caller has been answered.
        deadline = time.monotonic() + 30
        eventually(lambda: moved() == steps or time.monotonic() > deadline)
        assert moved() == steps, moved()


def total(series: list[Series], name: str, labels: dict[str, str]) -> float:
    return sum(value for one, has, value in series if one == name and labels.items() <= has.items())


class Prometheus:
    def __init__(self) -> None:
        self.port = free_port()

    def api(self, path: str, **params: str) -> Any:
        reply = HTTP.get(f"http://127.0.0.1:{self.port}/api/v1/{path}", params=params)
        assert reply.is_success, (params, reply.text)
        return reply.json()["data"]

    def query(self, expression: str) -> list[Json]:
        return list(self.api("query", query=expression)["result"])


@contextlib.contextmanager
def prometheus(folder: Path, **jobs: Metrics) -> Iterator[Prometheus]:
    """It has the project's rules, and scrapes each of these under its name."""
    scrapes = [
        {"job_name": job, "static_configs": [{"targets": [one.address]}]}
        | ({"authorization": {"credentials": one.token}} if one.token else {})
        for job, one in jobs.items()
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": scrapes,
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    server = Prometheus()
    command = [
        debian_program("prometheus", "prometheus"),
        f"--config.file={folder}/prometheus.yaml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{server.port}",
    ]
    with running(command, folder / "prometheus.log", server.port):
        eventually(lambda: HTTP.get(f"http://127.0.0.1:{server.port}/-/ready").is_success)
        yield server


@functools.cache
def collector_environment() -> Path:
    with tempfile.NamedTemporaryFile("w") as pins:
        print(COLLECTOR, end="", file=pins, flush=True)
        return python_environment("otlp", Path(pins.name))


class Spans(Upstream):
    """The end of a pipeline, which reads OTLP with OpenTelemetry's own definitions.

    It answers with each of `statuses` in turn and then with success. While `open` is clear it hangs.
    """

    def __init__(self) -> None:
        self.python, self.statuses = collector_environment() / "bin/python", list[int]()
        self.all: list[Json] = []
        super().__init__()
        self.open.set()

    def answer(self, request: Seen) -> tuple[int, object]:
        self.open.wait(120)
        if self.statuses:
            return self.statuses.pop(0), b""
        if request.headers["content-encoding"] == "gzip":
            request.body = gzip.decompress(request.body)
        self.all += json.loads(subprocess.check_output([self.python, "-c", DECODE], input=request.body))
        request.reply_headers["content-type"] = "application/x-protobuf"
        return 200, b""

    def handle_error(self, *_: object) -> None:
        """A hub that stops leaves in mid-request."""

    def of(self, trace: str, count: int) -> list[Json]:
        """Waits until a trace has that many."""
        eventually(lambda: sum(span["trace"] == trace for span in self.all) >= count)
        return [span for span in self.all if span["trace"] == trace]

    def chain(self, span: str, root: str) -> list[Json]:
        """Waits for a span and all its ancestors below `root`, and returns the oldest first."""
        if span == root:
            return []
        [found] = eventually(lambda: [one for one in self.all if one["id"] == span])
        assert found["parent"], f"{found} has no parent"
        return [*self.chain(found["parent"], root), found]


@contextlib.contextmanager
def collector(folder: Path, onward: Spans) -> Iterator[str]:
    """Runs Rotel, which passes on what it accepts, and yields its address for OTLP over HTTP."""
    [program] = collector_environment().glob("lib/*/site-packages/rotel/rotel-agent")
    port = free_port()
    command = [
        *(program, "start", "--batch-timeout=20ms"),
        f"--otlp-http-endpoint=127.0.0.1:{port}",
        f"--otlp-grpc-endpoint=127.0.0.1:{free_port()}",
        f"--otlp-exporter-endpoint={onward.url}",
        "--otlp-exporter-protocol=http",
    ]
    with running(command, folder / "collector.log", port):
        yield f"127.0.0.1:{port}"
