"""A partner that submits agents: through the CLI, or as `docs/submissions.md` says, on PyJWT."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import httpx
import jwt

from harness.hub import Hub
from harness.images import digest, layer
from harness.partner import HTTP, Caller, Json, Partner, new_key, output, refusal

PROFILES = """
[profiles.guest]
limits = { timeout = "10m", memory = "200MiB" }
"""
TYP = "lazaret-submission+jwt"
MANIFEST = {"name": "tool", "description": "A partner's.", "command": ["sh", "/agent/main.sh"]}
# The agent runs each message as a script.
SHELL = "exec sh\n"
Done = subprocess.CompletedProcess[str]


class Owner(Partner):
    """It may call `tool`, and submit under any name."""

    def __init__(self, hub: Hub, *options: str) -> None:
        self.hub, self.folder = hub, hub.folder / os.urandom(6).hex()
        key = self.folder.with_suffix(".pem")
        self.did = new_key(key)
        self.key_file = key
        self.admit("--submit", "tool", "*", *options)

    def admit(self, *options: str) -> None:
        credential = self.hub.cli("partner", "admit", self.did, "--agent", "tool", *options).stdout
        super().__init__(self.hub.url, self.key_file, self.hub.write(f"{self.folder.name}.json", credential))

    def agent(self, verb: str, *args: object, status: int = 0) -> Done:
        return self.hub.cli("agent", verb, self.hub.url, *args, *self.flags, status=status)

    def offer(self, code: object, *options: str, status: int = 0, **manifest: Any) -> Done:
        members = {key: value for key, value in (MANIFEST | manifest).items() if value is not None}
        path = self.hub.write(f"{self.folder.name}-manifest.json", json.dumps(members))
        return self.agent("submit", code, "--manifest", path, *options, status=status)

    def write(self, script: str = SHELL) -> Path:
        return self.hub.write(f"{self.folder.name}/main.sh", script).parent

    def submit(self, script: str = SHELL, *options: str, **manifest: Any) -> str:
        """Returns the digest."""
        return self.offer(self.write(script), *options, **manifest).stdout.strip()

    def listed(self, name: str = "tool") -> Json:
        agents: list[Json] = json.loads(self.agent("list", "--json").stdout)
        return next(one for one in agents if one["name"] == name)

    def logs(self, name: str = "tool") -> str:
        return self.agent("logs", name).stdout

    def statement(self, code: bytes, typ: str = TYP, by: Partner | None = None, **claims: Any) -> str:
        usual = {"v": 1, "iss": self.did, "aud": self.hub.did, "exp": int(time.time()) + 600, "revision": 1}
        payload = usual | {"files": digest(code) if code else None, "manifest": MANIFEST} | claims
        return jwt.encode(payload, (by or self).key.private, "EdDSA", {"typ": typ, "kid": self.key.id})

    def parcel(self, code: bytes | None = None, **claims: Any) -> bytes:
        code = layer({"main.sh": SHELL}) if code is None else code
        return self.statement(code, **claims).encode() + b"\n" + code

    def upload(self, code: bytes | None = None, **claims: Any) -> httpx.Response:
        return self.post("/submissions", self.parcel(code, **claims))


def approve(hub: Hub, version: str, *options: str, name: str = "tool", status: int = 0) -> Done:
    return hub.cli("agent", "approve", name, version, "--profile", "guest", *options, status=status)


def shown(hub: Hub, name: str = "tool") -> Json:
    return dict(json.loads(hub.cli("agent", "show", name, "--json").stdout))


def answer(caller: Caller, text: str = "echo ran", name: str = "tool") -> str:
    """What the agent says, or the code of the refusal."""
    response = caller.rpc(
        name,
        "SendMessage",
        message={"messageId": os.urandom(8).hex(), "role": "ROLE_USER", "parts": [{"text": text}]},
    )
    return (
        refusal(response)[1]
        if "error" in response.json()
        else output(response.json()["result"]["task"]).strip()
    )


def card(hub: Hub, name: str = "tool") -> httpx.Response:
    return HTTP.get(f"{hub.url}/agents/{name}/.well-known/agent-card.json", headers={"a2a-version": "1.0"})


def shelved(hub: Hub, version: str) -> Path:
    return hub.folder / ".lazaret/submissions/v1" / version.removeprefix("sha256:")


def flip(path: Path) -> None:
    """Changes a file's last byte."""
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
