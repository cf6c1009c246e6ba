"""A real Vault server on loopback, over TLS, with its storage in memory."""

import contextlib
import json
import os
import ssl
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from harness.hub import eventually
from harness.partner import Json
from harness.postgres import free_port
from harness.upstream import certificates

PROGRAM = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lazaret/vault/bin/vault"


class Vault:
    """It has KV 2 at `secret`, KV 1 at `old/kv`, `transit` and `approle`."""

    def __init__(self, port: int, ca: Path) -> None:
        self.port, self.ca, self.url = port, ca, f"https://127.0.0.1:{port}"
        trust = ssl.create_default_context(cafile=ca)
        trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self.http = httpx.Client(base_url=f"{self.url}/v1/", verify=trust, trust_env=False, timeout=60)

    def is_in(self, status: int) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("sys/health").status_code == status
        return False

    def post(self, path: str, **body: Any) -> Json:
        response = self.http.post(path, json=body)
        assert response.is_success, response.text
        return dict(response.json()) if response.content else {}

    def prepare(self) -> None:
        made = self.post("sys/init", secret_shares=1, secret_threshold=1)
        self.key, self.http.headers["x-vault-token"] = made["keys"][0], made["root_token"]
        self.unseal()
        self.post("sys/mounts/secret", type="kv", options={"version": "2"})
        self.post("sys/mounts/old/kv", type="kv", options={"version": "1"})
        self.post("sys/mounts/transit", type="transit")
        self.post("sys/auth/approle", type="approle")
        eventually(lambda: self.http.get("secret/config").is_success)

    def unseal(self) -> None:
        self.post("sys/unseal", key=self.key)
        eventually(lambda: self.is_in(200))

    @contextlib.contextmanager
    def sealed(self) -> Iterator[None]:
        self.post("sys/seal")
        try:
            yield
        finally:
            self.unseal()

    def policy(self, rights: dict[str, str]) -> str:
        """A new policy, which gives one capability on each path."""
        name, paths = uuid.uuid4().hex, {path: {"capabilities": [right]} for path, right in rights.items()}
        self.post(f"sys/policies/acl/{name}", policy=json.dumps({"path": paths}))
        return name

    def token(self, rights: dict[str, str]) -> str:
        return str(self.post("auth/token/create", policies=[self.policy(rights)])["auth"]["client_token"])

    def accessors(self) -> set[str]:
        return set(self.http.request("LIST", "auth/token/accessors").json()["data"]["keys"])


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Vault]:
    tls = certificates(folder)
    port = free_port()
    listener = {
        "address": f"127.0.0.1:{port}",
        "tls_cert_file": str(tls.certificate),
        "tls_key_file": str(tls.key),
    }
    settings = {
        "storage": {"inmem": {}},
        "listener": {"tcp": listener},
        "api_addr": f"https://127.0.0.1:{port}",
        "disable_clustering": True,
        "disable_mlock": True,
    }
    (folder / "vault.json").write_text(json.dumps(settings))
    command, log = [str(PROGRAM), "server", "-config", "vault.json"], folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, cwd=folder, env={"HOME": str(folder)}, stdout=output, stderr=output
        ) as server,
    ):
        try:
            vault = Vault(port, tls.ca)
            eventually(lambda: server.poll() is not None or vault.is_in(501))
            assert server.poll() is None, log.read_text()
            vault.prepare()
            yield vault
        finally:
            server.kill()
