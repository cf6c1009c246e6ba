"""Pieces of `docs/attestation-extension.md`, on independent libraries."""

import contextlib
import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import jwt

from harness.hub import TRIAL, Hub, lazaret
from harness.partner import Json, Key
from harness.peers import _call

EXTENSION = "urn:lazaret:attestation:v1"
EVIDENCE, SEALED = "/.well-known/lazaret/evidence", "/.well-known/lazaret/sealed"
STREAM = "text/event-stream"
SNP = re.findall(r'snp.measurements = \["(\w+)"', TRIAL)[0]
POLICIES = {
    "snp": f'roots = ["simulated"]\nsnp.measurements = ["{SNP}"]\n',
    "other": f'roots = ["simulated"]\nsnp.measurements = ["{"ab" * 48}"]\n',
    "production": f'snp.measurements = ["{SNP}"]\n',
}
# A status, a media type and a body.
Answer = tuple[int, str, bytes]


def evidence(role: str, hub: str, nonce: str, subject: str, key: str) -> Any:
    fields = f"lazaret/attestation/v1/{role}", hub, nonce, subject, key, ""
    data = hashlib.sha512(b"".join(len(field).to_bytes(8) + field.encode() for field in fields)).hexdigest()
    return json.loads(lazaret("attest", "collect", "--platform", "simulated", "--report-data", data).stdout)


def sign(key: Key, typ: str, claims: Json) -> str:
    return jwt.encode(claims, key.private, "EdDSA", {"kid": key.id, "typ": typ})


def claims_of(token: str) -> Json:
    return dict(jwt.decode(token, options={"verify_signature": False}))


def jose(action: str, jwk: Json, messages: list[Any]) -> Any:
    """Has the `jose` package `seal` pairs of a header and a text, or `open` messages to such pairs."""
    return _call("jwe", action, jwk=jwk, alg="dir" if jwk["kty"] == "oct" else "ECDH-ES", messages=messages)


def frames_of(body: bytes) -> list[str]:
    return re.findall(r"data: (\S+)", body.decode())


def stream_of(frames: list[str]) -> Answer:
    return 200, STREAM, "".join(f"data: {frame}\n\n" for frame in frames).encode()


def extension_of(card: Json) -> Json:
    return dict(next(each for each in card["capabilities"]["extensions"] if each["uri"] == EXTENSION))


@contextlib.contextmanager
def connect(hub: Hub, *args: object, port: int = 0) -> Iterator[str]:
    """The URL of a running `lazaret connect`."""
    with hub.spawn("connect", *args, "--listen", f"127.0.0.1:{port}", "--json") as process:
        assert process.stdout and process.stderr
        try:
            yield json.loads(process.stdout.readline() or json.dumps(process.stderr.read()))["url"]
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(answer: Callable[[str, bytes], Answer]) -> Iterator[str]:
    """The URL of a server that answers each POST from its path and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            status, kind, body = answer(self.path, self.rfile.read(int(self.headers["content-length"])))
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
