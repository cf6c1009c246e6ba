"""A partner written from `docs/admission.md`, on independent libraries for each standard."""

import base64
import hashlib
import json
import uuid
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import base58
import httpx
import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from http_message_signatures import HTTPMessageSigner, HTTPSignatureKeyResolver, algorithms

Json = dict[str, Any]
PROTECTED = (
    "authorization",
    *(f"lazaret-{it}" for it in ("credential", "attestation", "speaker", "on-behalf-of")),
)
HTTP = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


class Key(HTTPSignatureKeyResolver):
    def __init__(self, path: Path | None = None) -> None:
        private = load_pem_private_key(path.read_bytes(), None) if path else Ed25519PrivateKey.generate()
        assert isinstance(private, Ed25519PrivateKey)
        self.private = private
        multibase = "z" + base58.b58encode(b"\xed\x01" + private.public_key().public_bytes_raw()).decode()
        self.did = f"did:key:{multibase}"
        self.id = f"{self.did}#{multibase}"

    def resolve_private_key(self, key_id: str) -> Ed25519PrivateKey:
        return self.private

    def sign(self, request: httpx.Request, without: str = "", **options: Any) -> httpx.Request:
        """Adds an RFC 9421 signature."""
        covered = ["@method", "@target-uri", *(name for name in PROTECTED if name in request.headers)]
        HTTPMessageSigner(signature_algorithm=algorithms.ED25519, key_resolver=self).sign(
            request,
            key_id=self.id,
            nonce=uuid.uuid4().hex,
            label=f"s{uuid.uuid4().hex[:8]}",
            covered_component_ids=[name for name in covered if name != without],
            append_if_signature_exists=True,
            body=request.content,
            use_existing_digest=True,
            **options,
        )
        return request

    def prove(self, document: Json) -> Json:
        """Replaces a document's eddsa-jcs-2022 proof with one by this key."""
        unsigned = {name: value for name, value in document.items() if name != "proof"}
        proof = {**document["proof"], "verificationMethod": self.id}
        del proof["proofValue"]
        hashes = b"".join(hashlib.sha256(rfc8785.dumps(part)).digest() for part in (proof, unsigned))
        value = "z" + base58.b58encode(self.private.sign(hashes)).decode()
        return {**unsigned, "proof": {**proof, "proofValue": value}}


def new_key(path: Path) -> str:
    """Saves a key as `lazaret id new` does, and returns its DID."""
    key = Key()
    path.touch(0o600, exist_ok=False)
    path.write_bytes(key.private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return key.did


def message(text: str = "hello", **members: Any) -> Json:
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}], **members}


def envelope(method: str, params: Json) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).encode()


def refusal(response: httpx.Response) -> tuple[int, str]:
    """The HTTP status and the hub's stable code."""
    error = response.json()["error"]
    return response.status_code, (error.get("data") or error["details"])[0]["metadata"]["code"]


def output(task: Json) -> str:
    return "".join(part.get("text", "") for item in task.get("artifacts", []) for part in item["parts"])


def state(task: Json) -> str:
    return str(task["status"]["state"]).removeprefix("TASK_STATE_")


def cause(task: Json) -> tuple[str, str]:
    """The code and the words with which the hub ended a task."""
    said = task["status"]["message"]
    return said["metadata"]["urn:lazaret:provenance:v1"]["code"], said["parts"][0]["text"]


def server_events(lines: Iterable[str]) -> Generator[Json, None, None]:
    return (json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:"))


class Caller:
    """Sends `headers` with each request, and signs it with each of `keys`."""

    def __init__(self, url: str, headers: dict[str, str] | None = None, keys: Sequence[Key] = ()) -> None:
        self.url, self.headers, self.keys = url, headers or {}, keys

    def changed(self, headers: dict[str, str] | None = None, keys: Sequence[Key] | None = None) -> "Caller":
        return Caller(self.url, {**self.headers, **(headers or {})}, self.keys if keys is None else keys)

    def request(self, path: str, body: bytes = b"", method: str = "POST", **signing: Any) -> httpx.Request:
        headers = {"content-type": "application/json", "a2a-version": "1.0", **self.headers}
        request = HTTP.build_request(method, self.url + path, content=body, headers=headers)
        for key in self.keys:
            key.sign(request, **signing)
        return request

    def post(self, path: str, body: bytes = b"") -> httpx.Response:
        return HTTP.send(self.request(path, body))

    def rpc(self, agent: str, method: str, **params: Any) -> httpx.Response:
        return self.post(f"/agents/{agent}/", envelope(method, params))

    def result(self, agent: str, method: str, **params: Any) -> Json:
        reply = self.rpc(agent, method, **params).json()
        assert "result" in reply, reply
        return dict(reply["result"])

    def error(self, agent: str, method: str, **params: Any) -> int:
        return int(self.rpc(agent, method, **params).json()["error"]["code"])

    def send(self, agent: str, text: str = "hello", wait: bool = True, **members: Any) -> Json:
        configuration = {"returnImmediately": not wait}
        sent = self.result(
            agent, "SendMessage", message=message(text, **members), configuration=configuration
        )
        return dict(sent["task"])

    def stream(
        self, agent: str, method: str = "SendStreamingMessage", **params: Any
    ) -> Generator[Json, None, None]:
        """Each event's result, or `{"error": …}`."""
        response = HTTP.send(self.request(f"/agents/{agent}/", envelope(method, params)), stream=True)
        try:
            assert response.headers["content-type"] == "text/event-stream", response.read()
            for reply in server_events(response.iter_lines()):
                yield reply.get("result", reply)
        finally:
            response.close()


def presenting(credential: object) -> dict[str, str]:
    return {"lazaret-credential": base64.urlsafe_b64encode(json.dumps(credential).encode()).decode()}


class Partner(Caller):
    def __init__(self, url: str, key_file: Path, credential_file: Path) -> None:
        self.key_file, self.key = key_file, Key(key_file)
        self.did, self.credential = self.key.did, json.loads(credential_file.read_text())
        self.flags = ("--key", str(key_file), "--credential", str(credential_file))
        super().__init__(url, presenting(self.credential), [self.key])

    def token(self) -> str:
        return str(self.post("/token").json()["access_token"])

    def bearer(self, token: str = "") -> Caller:
        return Caller(self.url, {"authorization": f"Bearer {token or self.token()}"})
