"""Registries on loopback: the real one, a token service for it, and one that misbehaves."""

import base64
import json
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import jwt

from harness.hub import eventually
from harness.images import Layout
from harness.upstream import Certificates, Handler, Seen, Upstream

USER, PASSWORD = "ada", "open: sesame"
BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def settings(address: str, more: str = "plain_http = true", also: tuple[str, ...] = ()) -> str:
    """The start of a configuration that can reach a registry."""
    return f'allow_private = {json.dumps([address, *also])}\n[registries."{address}"]\n{more}\n'


class Registry:
    """Debian's `docker-registry`. Several can serve one `storage`."""

    def __init__(self, folder: Path, storage: Path, tls: Certificates | None = None, **auth: object) -> None:
        http: dict[str, object] = {"addr": "127.0.0.1:0"}
        if tls:
            http["tls"] = {"certificate": str(tls.certificate), "key": str(tls.key)}
        config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(storage)}}, "http": http}
        (folder / "registry.yml").write_text(json.dumps(config | ({"auth": auth} if auth else {})))
        self.storage, self.log = storage, folder / "registry.log"
        with self.log.open("w") as log:
            command = ["docker-registry", "serve", str(folder / "registry.yml")]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        self.address = eventually(self.listening)

    def listening(self) -> str:
        assert self.process.poll() is None, self.log.read_text()
        found = re.search(r"listening on (127\.0\.0\.1:\d+)", self.log.read_text())
        return found[1] if found else ""

    def push(self, layout: Layout, name: str, *options: str) -> str:
        layout.copy(f"docker://{self.address}/{name}", "--all", *options)
        return f"{self.address}/{name}"

    def __enter__(self) -> "Registry":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


def htpasswd(folder: Path) -> dict[str, str]:
    subprocess.run(["htpasswd", "-Bbc", folder / "htpasswd", USER, PASSWORD], check=True, capture_output=True)
    return {"realm": "test", "path": str(folder / "htpasswd")}


class TokenService(Upstream):
    """Lets anyone pull from `public/`, and the one user from anywhere."""

    def __init__(self, signer: Certificates) -> None:
        super().__init__()
        self.signer = signer
        self.auth = {
            "realm": f"{self.url}/token",
            "service": "registry",
            "issuer": "test",
            "rootcertbundle": str(signer.ca),
        }

    def answer(self, request: Seen) -> tuple[int, object]:
        if request.headers["authorization"] not in (None, BASIC):
            return 401, {}
        query = parse_qs(urlsplit(request.path).query)
        kind, name, action = query["scope"][0].split(":")
        allowed = name.startswith("public/") or request.headers["authorization"]
        claims = {
            "iss": "test",
            "aud": query["service"][0],
            "exp": int(time.time()) + 600,
            "access": [{"type": kind, "name": name, "actions": [action] if allowed else []}],
        }
        chain = ["".join(self.signer.certificate.read_text().splitlines()[1:-1])]
        return 200, {"token": jwt.encode(claims, self.signer.key.read_text(), "ES256", {"x5c": chain})}


class Boasting(Handler):
    """Lets a reply state a length of its own, and so break off."""

    def send_header(self, keyword: str, value: str) -> None:
        if keyword == "claimed-length":
            self.claimed = value
        else:
            super().send_header(
                keyword, getattr(self, "claimed", value) if keyword == "content-length" else value
            )


class Mirror(Upstream):
    """Serves a layout under any name, except for the requests that `meddle` answers."""

    def __init__(self, layout: Layout, tls: Certificates | None = None) -> None:
        super().__init__(tls)
        self.layout, self.RequestHandlerClass = layout, Boasting
        self.meddle: Callable[[Seen], tuple[int, object] | None] = lambda _: None

    def content(self, request: Seen) -> bytes:
        name = request.path.rsplit("/", 1)[1]
        return self.layout.path(name if ":" in name else self.layout.top["digest"]).read_bytes()

    def answer(self, request: Seen) -> tuple[int, object]:
        return self.meddle(request) or (200, self.content(request))
