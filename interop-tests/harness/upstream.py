"""Loopback servers for agents to call, and a certificate authority for them."""

import datetime
import ipaddress
import json
import ssl
import threading
from dataclasses import dataclass, field
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


@dataclass
class Certificates:
    ca: Path
    certificate: Path
    key: Path


def certificates(folder: Path) -> Certificates:
    """A new CA, and its certificate for localhost and 127.0.0.1."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def issue(name: str, holder: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={cn}") for cn in ("Test CA", name))
        builder = x509.CertificateBuilder(
            issuer, subject, holder.public_key(), x509.random_serial_number(), now - day, now + day
        )
        signed = builder.add_extension(extension, critical=True).sign(ca_key, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    names = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    folder.mkdir(parents=True, exist_ok=True)
    made = Certificates(folder / "ca.pem", folder / "server.pem", folder / "server.key")
    made.ca.write_bytes(issue("Test CA", ca_key, x509.BasicConstraints(ca=True, path_length=None)))
    made.certificate.write_bytes(issue("localhost", key, x509.SubjectAlternativeName(names)))
    made.key.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    return made


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes
    reply_headers: dict[str, str] = field(default_factory=dict)


class Upstream(ThreadingHTTPServer):
    """Records each request and repeats its Authorization header. `/gate` waits for `open`."""

    # Past the usual five, a connection would wait a second for its next try.
    request_queue_size = 128

    def __init__(self, tls: Certificates | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.port = self.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"https://localhost:{self.port}" if tls else f"http://{self.address}"
        self.seen: list[Seen] = []
        self.open = threading.Event()
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.certificate, tls.key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, request: Seen) -> tuple[int, object]:
        if request.path == "/gate":
            self.open.wait(120)
        return 200, {"authorization": request.headers["authorization"]}

    def __exit__(self, *_: object) -> None:
        self.open.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Upstream

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        request = Seen(self.command, self.path, self.headers, body)
        self.server.seen.append(request)
        status, answer = self.server.answer(request)
        reply = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        if status == HTTPStatus.FOUND:
            self.send_header("location", str(answer))
        for name, value in {"content-type": "application/json", **request.reply_headers}.items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass
