"""Replicas and workers, each in a folder of its own."""

import functools
import json
import subprocess
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx

from harness.governed import ask
from harness.hub import Hub, eventually
from harness.partner import HTTP, Caller, Json
from harness.postgres import free_port

PUBLIC_URL = "https://hub.example"


class Through(Caller):
    """A caller whom the cluster's load balancer sends to one replica."""

    def __init__(self, caller: Caller, replica: Hub) -> None:
        super().__init__(PUBLIC_URL, caller.headers, caller.keys)
        self.replica = replica

    def request(self, path: str, body: bytes = b"", method: str = "POST", **signing: Any) -> httpx.Request:
        return to(self.replica, super().request(path, body, method, **signing))

    def status(self, path: str) -> int:
        return HTTP.send(self.request(path, method="GET")).status_code


def to(replica: Hub, request: httpx.Request) -> httpx.Request:
    url = request.url.copy_with(scheme="http", host=replica.host, port=replica.port)
    return httpx.Request(request.method, url, headers=request.headers, content=request.content)


class Worker(Hub):
    """`more` goes on after its `[worker]` table's first lines."""

    def __init__(self, folder: Path, hubs: Sequence[str], more: str = "") -> None:
        self.name = ""
        super().__init__(folder, f'[worker]\nname = "{folder.name}"\nhubs = {json.dumps(hubs)}\n{more}')

    def configure(self, config: str) -> None:
        self.config = textwrap.dedent(config)
        self.write("lazaret.toml", self.config)

    def start(self, token: str = "") -> "Worker":
        joining = ["--token-file", str(self.write("token", token))] if token else []
        self.name = self.launch("worker", *joining)["worker"]
        return self


class Cluster:
    """`settings` go in `[cluster]`. Without a database there can be only one hub."""

    def __init__(self, folder: Path, config: str, database: str | None, settings: str = "") -> None:
        self.folder, self.config, self.database = folder, textwrap.dedent(config), database
        self.settings = settings
        self.replicas: list[Hub] = []
        self.workers: list[Worker] = []
        self.addresses: list[str] = []

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            for one in (*self.replicas, *self.workers):
                one.stop()
        finally:
            for one in (*self.replicas, *self.workers):
                if one.process:
                    one.kill()

    def replica(self, host: str = "127.0.0.1") -> Hub:
        """One more, not yet started, that shares the first one's keys."""
        self.addresses.append(f"{host}:{free_port()}")
        top = f'behind_proxy = true\npublic_url = "{PUBLIC_URL}"'
        table = f'[cluster]\nlisten = "{self.addresses[-1]}"\n{self.settings}'
        hub = Hub(
            self.folder / f"replica{len(self.replicas)}",
            f"{top}\n{self.config}\n{table}",
            self.database,
            host,
        )
        hub.port = free_port()
        hub.configure(hub.config)
        if self.replicas:
            (hub.folder / ".lazaret").mkdir(0o700)
            (hub.folder / ".lazaret/keys").symlink_to(self.replicas[0].folder / ".lazaret/keys")
        self.replicas.append(hub)
        return hub

    def worker(self, more: str = "") -> Worker:
        """One more, which has not yet joined."""
        self.workers.append(Worker(self.folder / f"worker{len(self.workers)}", self.addresses, more))
        return self.workers[-1]

    def token(self, *options: object) -> str:
        return self.replicas[0].cli("worker", "token", *options).stdout

    def join(self, more: str = "") -> Worker:
        """A new worker, once every replica that serves has it."""
        worker = self.worker(more).start(self.token())
        for replica in self.replicas:
            eventually(functools.partial(is_connected, replica, worker))
        return worker


def listed(hub: Hub, worker: Worker) -> Json:
    return dict(next(one for one in ask(hub, "worker", "list") if one["name"] == worker.name))


def is_connected(hub: Hub, worker: Worker) -> bool:
    return bool((listed(hub, worker)["load"] or {}).get("free"))


def ends(process: subprocess.Popen[str] | None) -> int:
    assert process
    return process.wait(60)
