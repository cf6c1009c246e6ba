"""Small OCI images around a static BusyBox, and the larger one that has Python."""

import functools
import gzip
import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.hub import CHECKOUT

Json = dict[str, Any]
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
BUSYBOX = Path(shutil.which("busybox") or "/bin/busybox")
OCI = "application/vnd.oci.image."


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def layer(files: Mapping[str, bytes | str | Path]) -> bytes:
    """A tar of executable files, in which a Path stands for a symbolic link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, value in files.items():
            entry, content = tarfile.TarInfo(name), b""
            if isinstance(value, Path):
                entry.type, entry.linkname = tarfile.SYMTYPE, str(value)
            else:
                content = value.encode() if isinstance(value, str) else value
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        # With Python's padding, skopeo's zstd:chunked would write a layer that fails its own digest.
        return buffer.getvalue() + bytes(1024)


@functools.cache
def shell() -> bytes:
    names = ["sh", "cat", "echo", "env", "ln", "ls", "mkdir", "od", "rm", "sleep", "wget"]
    return layer({"bin/busybox": BUSYBOX.read_bytes()} | {f"bin/{name}": Path("busybox") for name in names})


class Layout:
    """An OCI layout, whose one entry is tagged `latest`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion":"1.0.0"}')
        self.top: Json = {}

    def path(self, name: str) -> Path:
        return self.folder / "blobs" / name.replace(":", "/")

    def read(self, descriptor: Json) -> Json:
        return dict(json.loads(self.path(descriptor["digest"]).read_bytes()))

    def blob(self, kind: str, content: bytes) -> Json:
        self.path(digest(content)).write_bytes(content)
        return {"mediaType": OCI + kind, "digest": digest(content), "size": len(content)}

    def document(self, kind: str, **members: object) -> Json:
        self.top = self.blob(
            kind, json.dumps({"schemaVersion": 2, "mediaType": OCI + kind, **members}).encode()
        )
        entry = {**self.top, "annotations": {"org.opencontainers.image.ref.name": "latest"}}
        (self.folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
        return self.top

    def image(self, *layers: bytes, architecture: str = ARCHITECTURE, **settings: object) -> Json:
        """An image of the shell and these layers. `settings` are such as `Cmd` and `Env`."""
        target, tars = {"os": "linux", "architecture": architecture}, [shell(), *layers]
        rootfs = {"type": "layers", "diff_ids": [digest(tar) for tar in tars]}
        config = self.blob(
            "config.v1+json", json.dumps({**target, "config": settings, "rootfs": rootfs}).encode()
        )
        blobs = [self.blob("layer.v1.tar+gzip", gzip.compress(tar, 1, mtime=0)) for tar in tars]
        return {**self.document("manifest.v1+json", config=config, layers=blobs), "platform": target}

    def saying(self, word: str, architecture: str = ARCHITECTURE) -> Json:
        """An image whose own command prints this word."""
        return self.image(layer({"word": word}), architecture=architecture, Cmd=["cat", "/word"])

    def index(self, *images: Json) -> Json:
        return self.document("index.v1+json", manifests=images)

    def copy(self, destination: str, *options: str) -> None:
        """Has skopeo push or convert it."""
        command = ["skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false", *options]
        subprocess.run([*command, f"oci:{self.folder}:latest", destination], check=True, timeout=120)


def agent(image: object, more: str = "", name: str = "a") -> str:
    return f'\n[agents.{name}]\ndescription = "Runs in an image."\nimage = "{image}"\n{more}\n'


def python_image() -> Path:
    """The layout that `interop-tests/tiers/prepare` makes."""
    image = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "lazaret/tiers/image")
    if not image.exists():
        subprocess.run([CHECKOUT / "interop-tests/tiers/prepare"], check=True, stdout=subprocess.DEVNULL)
    return image
