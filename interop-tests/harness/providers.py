"""Identity providers that issue whatever a test asks for, good or bad, and callers that use them."""

import base64
import datetime
import hashlib
import json
import ssl
import time
import uuid
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import jwt
import rfc8785
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from jwt.algorithms import ECAlgorithm

from harness.partner import Caller, Json, envelope, message, refusal, server_events, state
from harness.upstream import Seen, Upstream

ADMITTED = (200, "admitted")
DAY = datetime.timedelta(days=1)


def digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def claims_of(token: str) -> Json:
    return dict(jwt.decode(token, options={"verify_signature": False}))


def bearer(url: str, token: str) -> Caller:
    return Caller(url, {"authorization": f"Bearer {token}"})


def verdict(response: httpx.Response) -> tuple[int, str]:
    return ADMITTED if "result" in response.json() else refusal(response)


def attempt(caller: Caller, agent: str = "echo") -> tuple[int, str]:
    """What admission says, without the cost of a task."""
    return verdict(caller.rpc(agent, "ListTasks"))


def hold(caller: Caller) -> tuple[str, Generator[Json, None, None]]:
    """Starts a task on `shell` that does not end by itself, and returns its id and stream once it works."""
    events = caller.stream("shell", message=message("sleep 600"))
    task = next(events)["task"]
    if state(task) != "WORKING":
        assert state(next(events)["statusUpdate"]) == "WORKING"
    return task["id"], events


class TokenKey:
    """A P-256 key that signs tokens or DPoP proofs."""

    def __init__(self) -> None:
        self.private = ec.generate_private_key(ec.SECP256R1())
        self.jwk: Json = dict(ECAlgorithm.to_jwk(self.private.public_key(), as_dict=True))
        self.thumbprint = digest(rfc8785.dumps(self.jwk))

    def listed(self, use: str = "sig") -> Json:
        return {**self.jwk, "kid": self.thumbprint, "use": use}

    def sign(self, typ: str = "JWT", kid: str = "", **claims: Any) -> str:
        """It lasts ten minutes, unless `exp` is given. A claim that is `None` is left out."""
        claims = {"exp": int(time.time()) + 600, **claims}
        given = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(given, self.private, "ES256", {"typ": typ, "kid": kid or self.thumbprint})

    def proof(self, url: str, token: str = "", **claims: Any) -> str:
        usual = {"htm": "POST", "htu": url, "iat": int(time.time()), "jti": uuid.uuid4().hex}
        usual |= {"ath": digest(token.encode())} if token else {}
        return jwt.encode(usual | claims, self.private, "ES256", {"typ": "dpop+jwt", "jwk": self.jwk})


class Issuer(Upstream):
    """An OpenID issuer whose `documents` a test can change."""

    def __init__(self) -> None:
        super().__init__()
        self.key = TokenKey()
        self.metadata = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.documents: Json = {"/.well-known/openid-configuration": self.metadata}
        self.publish(self.key)

    def publish(self, *keys: TokenKey) -> None:
        self.documents["/keys"] = {"keys": [key.listed() for key in keys]}

    def answer(self, request: Seen) -> tuple[int, object]:
        return (200, self.documents[request.path]) if request.path in self.documents else (404, {})

    def token(self, audience: str, subject: str = "robot", **claims: Any) -> str:
        return self.key.sign(**{"iss": self.url, "aud": audience, "sub": subject, **claims})


@dataclass
class Certificate:
    """A certificate, its key, and the issuers that a client sends after it."""

    own: x509.Certificate
    key: ec.EllipticCurvePrivateKey
    above: Sequence["Certificate"] = ()

    @staticmethod
    def root(name: str = "") -> "Certificate":
        return _issue(None, name or uuid.uuid4().hex, [x509.BasicConstraints(True, None)], DAY)

    def intermediate(self) -> "Certificate":
        return _issue(self, uuid.uuid4().hex, [x509.BasicConstraints(True, None)], DAY)

    def issue(
        self,
        *names: str | x509.GeneralName,
        common: str = "client",
        lasts: datetime.timedelta = DAY,
        extensions: Sequence[x509.ExtensionType] = (),
    ) -> "Certificate":
        """A name with `://` is a URI, and any other a DNS name."""

        def typed(name: str | x509.GeneralName) -> x509.GeneralName:
            if not isinstance(name, str):
                return name
            return x509.UniformResourceIdentifier(name) if "://" in name else x509.DNSName(name)

        alternatives = [x509.SubjectAlternativeName(map(typed, names))] if names else []
        return _issue(self, common, [*alternatives, *extensions], lasts)

    def crl(self, *revoked: "Certificate", lasts: datetime.timedelta = DAY) -> x509.CertificateRevocationList:
        now = datetime.datetime.now(datetime.UTC)
        entries = [
            x509.RevokedCertificateBuilder(one.own.serial_number, now - DAY).build() for one in revoked
        ]
        builder = x509.CertificateRevocationListBuilder(
            self.own.subject, now - 2 * DAY, now + lasts, [], entries
        )
        return builder.add_extension(x509.CRLNumber(1), critical=False).sign(self.key, hashes.SHA256())

    @property
    def chain(self) -> str:
        return pem(self.own, *(issuer.own for issuer in self.above))

    @property
    def private(self) -> bytes:
        """The key's file. It names the certificate's public key even if `key` is another, since
        OpenSSL would not load the pair otherwise."""
        public = self.own.public_key()
        assert isinstance(public, ec.EllipticCurvePublicKey)
        form = Encoding.X962, serialization.PublicFormat.UncompressedPoint
        der = self.key.private_bytes(
            Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        der = der.replace(self.key.public_key().public_bytes(*form), public.public_bytes(*form))
        return ssl.DER_cert_to_PEM_cert(der).replace("CERTIFICATE", "PRIVATE KEY").encode()

    @property
    def thumbprint(self) -> str:
        return digest(self.own.public_bytes(Encoding.DER))


def pem(*items: x509.Certificate | x509.CertificateRevocationList) -> str:
    return "".join(item.public_bytes(Encoding.PEM).decode() for item in items)


def _issue(
    issuer: Certificate | None, name: str, extensions: Sequence[x509.ExtensionType], lasts: datetime.timedelta
) -> Certificate:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    by, signer = (issuer.own.subject, issuer.key) if issuer else (subject, key)
    builder = x509.CertificateBuilder(
        by, subject, key.public_key(), x509.random_serial_number(), now - 2 * DAY, now + lasts
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    above = [issuer, *issuer.above] if issuer and issuer.own.issuer != by else []
    return Certificate(builder.sign(signer, hashes.SHA256()), key, above)


class TlsCaller(Caller):
    """The same caller over TLS that trusts `ca`, showing a client certificate if it is given one."""

    def __init__(self, caller: Caller, ca: Path, certificate: Certificate | None = None) -> None:
        super().__init__(caller.url, caller.headers, caller.keys)
        self.context = context = ssl.create_default_context(cafile=ca)
        if certificate:
            file = ca.with_name(f"{uuid.uuid4().hex}.pem")
            file.write_bytes(certificate.private + certificate.chain.encode())
            context.load_cert_chain(file)
        limits = httpx.Limits(max_keepalive_connections=0)
        self.tls = httpx.Client(verify=context, trust_env=False, timeout=60, limits=limits)

    def post(self, path: str, body: bytes = b"") -> httpx.Response:
        return self.tls.send(self.request(path, body))

    def stream(
        self, agent: str, method: str = "SendStreamingMessage", **params: Any
    ) -> Generator[Json, None, None]:
        response = self.tls.send(self.request(f"/agents/{agent}/", envelope(method, params)), stream=True)
        try:
            for reply in server_events(response.iter_lines()):
                yield reply.get("result", reply)
        finally:
            response.close()


def key_set(*keys: Json) -> str:
    return json.dumps({"keys": keys})
