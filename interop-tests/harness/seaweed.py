"""A real S3-compatible server, SeaweedFS, on loopback."""

import contextlib
import json
import subprocess
import uuid
from pathlib import Path

import httpx

from harness.hub import eventually
from harness.installed import CACHE
from harness.partner import HTTP
from harness.postgres import free_port

PROGRAM = CACHE / "seaweedfs/bin/weed"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "hub", "AWS_SECRET_ACCESS_KEY": "for-tests-only"}


class Seaweed:
    """The hub comes by S3, with `CREDENTIALS`. The tests come by its own file API."""

    def __init__(self, folder: Path) -> None:
        key = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values(), strict=True))
        identity = {"name": "hub", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{grpc}": free_port() for part in parts for grpc in ("", ".grpc")}
        self.s3, self.files = (f"http://127.0.0.1:{ports[f'{part}.port']}" for part in ("s3", "filer"))
        settings = {
            **ports,
            **dict.fromkeys(("ip", "ip.bind"), "127.0.0.1"),
            "dir": folder,
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.minFreeSpace": "16MiB",
            "volume.max": 16,
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        command = [str(PROGRAM), "server", *(f"-{name}={value}" for name, value in settings.items())]
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env={"HOME": str(folder)}, stdout=log, stderr=log
            )

    def __enter__(self) -> "Seaweed":
        def is_up() -> bool:
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return self.put("ready", bytes(4096)) and HTTP.get(self.s3).status_code == 403
            return False

        with contextlib.ExitStack() as stack:
            stack.push(self)
            eventually(is_up)
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def new_prefix(self) -> tuple[str, str]:
        """A prefix that holds nothing, and the `[objects]` table for it."""
        prefix = uuid.uuid4().hex
        return prefix, f'\n[objects]\nurl = "s3://hub/{prefix}"\nendpoint = "{self.s3}"\nregion = "here"\n'

    def put(self, name: str, content: bytes) -> bool:
        return HTTP.put(f"{self.files}/buckets/hub/{name}", content=content).is_success

    def names(self, folder: str) -> list[str]:
        listing = HTTP.get(f"{self.files}/buckets/hub/{folder}/", headers={"accept": "application/json"})
        entries = listing.json()["Entries"] if listing.is_success else None
        return [entry["FullPath"].removeprefix("/buckets/hub/") for entry in entries or []]
