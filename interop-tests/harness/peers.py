"""Other people's credential and OAuth libraries, each call run in Node by `js/peers/`.

    issuer, holder = Signer.new(), Signer.new("P-256", "jwk")
    unsigned = credential(issuer.did, holder.did, hub_did, ["echo"])
    signed = bazaar_issue(issuer, unsigned, "eddsa-rdfc-2022")
    shown = bazaar_present(holder, [signed], challenge, hub_did, "ecdsa-rdfc-2019")

Nothing is fetched but from loopback. A library that throws raises `PeerError`.
"""

import base64
import contextlib
import datetime
import json
import os
import secrets
import subprocess
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import base58
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from harness.upstream import Certificates

Json = dict[str, Any]
Curve = Literal["Ed25519", "P-256", "P-384", "secp256k1"]
Suite = Literal["eddsa-jcs-2022", "eddsa-rdfc-2022", "ecdsa-rdfc-2019"]

SCRIPTS = Path(__file__).parent.parent / "js" / "peers"
TYPE = "LazaretPartnerCredential"
ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"
CURVES = {"P-256": ec.SECP256R1(), "P-384": ec.SECP384R1(), "secp256k1": ec.SECP256K1()}
MULTICODECS = {"Ed25519": b"\xed\x01", "P-256": b"\x80\x24", "P-384": b"\x81\x24", "secp256k1": b"\xe7\x01"}


class PeerError(Exception):
    """What a library threw."""


def _base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


@dataclass(frozen=True)
class Signer:
    """A private JWK, and the DID and key id that it signs as. With `kid=""`, a JWT names no key."""

    jwk: dict[str, str]
    did: str
    kid: str
    multibase: str

    @staticmethod
    def new(curve: Curve = "Ed25519", method: Literal["key", "jwk"] = "key") -> "Signer":
        """A new key as a did:key or a did:jwk."""
        private = (
            Ed25519PrivateKey.generate() if curve == "Ed25519" else ec.generate_private_key(CURVES[curve])
        )
        signer = Signer.of(private)
        if method == "key":
            return signer
        return signer.known_as(f"did:jwk:{_base64url(json.dumps(signer.public_jwk).encode())}#0")

    @staticmethod
    def of(private: Ed25519PrivateKey | ec.EllipticCurvePrivateKey) -> "Signer":
        """The did:key of a key, such as `partner.Key().private`."""
        if isinstance(private, Ed25519PrivateKey):
            kind, curve, point = "OKP", "Ed25519", private.public_key().public_bytes_raw()
            parts = {"x": point, "d": private.private_bytes_raw()}
        else:
            kind, curve = "EC", next(name for name, c in CURVES.items() if c.name == private.curve.name)
            form = serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
            point, public = private.public_key().public_bytes(*form), private.public_key().public_numbers()
            numbers = {"x": public.x, "y": public.y, "d": private.private_numbers().private_value}
            parts = {name: number.to_bytes(len(point) - 1) for name, number in numbers.items()}
        jwk = {"kty": kind, "crv": curve, **{name: _base64url(part) for name, part in parts.items()}}
        multibase = "z" + base58.b58encode(MULTICODECS[curve] + point).decode()
        return Signer(jwk, f"did:key:{multibase}", f"did:key:{multibase}#{multibase}", multibase)

    def known_as(self, kid: str) -> "Signer":
        """The same key under another DID, as in `did:web:localhost%3A8443#key-1`."""
        return replace(self, did=kid.partition("#")[0], kid=kid)

    @property
    def public_jwk(self) -> dict[str, str]:
        return {name: value for name, value in self.jwk.items() if name != "d"}

    @property
    def document(self) -> Json:
        """A DID document that lists the key for authentication and assertions."""
        return _document(self.kid, self.multibase)


def _document(kid: str, multibase: str) -> Json:
    did = kid.partition("#")[0]
    return {
        "@context": ["https://www.w3.org/ns/did/v1", "https://w3id.org/security/multikey/v1"],
        "id": did,
        "verificationMethod": [
            {"id": kid, "type": "Multikey", "controller": did, "publicKeyMultibase": multibase}
        ],
        "authentication": [kid],
        "assertionMethod": [kid],
    }


def _call(module: str, function: str, ca: Path | None = None, **request: Any) -> Any:
    done = subprocess.run(
        ["node", SCRIPTS / "run.mjs", module, function],
        input=json.dumps(request, default=asdict),
        env={"PATH": os.environ["PATH"], **({"NODE_EXTRA_CA_CERTS": str(ca)} if ca else {})},
        capture_output=True,
        text=True,
        timeout=120,
    )
    if done.returncode:
        raise PeerError(done.stderr)
    return json.loads(done.stdout)


def credential(
    issuer: str,
    subject: str,
    hub: str,
    agents: Sequence[str],
    *,
    version: Literal["2.0", "1.1"] = "2.0",
    seconds: int = 3600,
    status: tuple[str, int] | None = None,
    **about: Any,
) -> Json:
    """An unsigned partner credential that lasts `seconds`.

    `status` is a revocation list's URL and an index in it. `about` adds to the subject: `depth=1`,
    `budget={"tasks": 3}`, `parent=ID`.
    """
    now = datetime.datetime.now(datetime.UTC)
    start, end = (f"{now + datetime.timedelta(seconds=s):%Y-%m-%dT%H:%M:%SZ}" for s in (0, seconds))
    if version == "2.0":
        contexts = ["https://www.w3.org/ns/credentials/v2"]
        dates = {"validFrom": start, "validUntil": end}
    else:
        contexts = [
            "https://www.w3.org/2018/credentials/v1",
            "https://w3id.org/security/data-integrity/v2",
            "https://www.w3.org/ns/credentials/status/v1",
        ]
        dates = {"issuanceDate": start, "expirationDate": end}
    made: Json = {
        "@context": [*contexts, "https://www.w3.org/ns/credentials/undefined-terms/v2"],
        "id": uuid.uuid4().urn,
        "type": ["VerifiableCredential", TYPE],
        "issuer": issuer,
        **dates,
        "credentialSubject": {"id": subject, "hub": hub, "agents": list(agents), **about},
    }
    if status:
        made["credentialStatus"] = {
            "id": f"{status[0]}#{status[1]}",
            "type": "BitstringStatusListEntry",
            "statusPurpose": "revocation",
            "statusListIndex": str(status[1]),
            "statusListCredential": status[0],
        }
    return made


def bazaar_issue(issuer: Signer, unsigned: Json, suite: Suite = "eddsa-jcs-2022") -> Json:
    """@digitalbazaar/vc signs a VC 2.0 or 1.1. The ECDSA suite takes P-256 and P-384."""
    return dict(_call("data-integrity", "issue", signer=issuer, suite=suite, credential=unsigned))


def bazaar_status_list(
    issuer: Signer,
    url: str,
    indices: Sequence[int] = (),
    suite: Suite = "eddsa-jcs-2022",
    purpose: str = "revocation",
    **members: Any,
) -> Json:
    """A signed Bitstring Status List with `indices` set. `members` are such as `validUntil`."""
    request = {"url": url, "indices": list(indices), "purpose": purpose, "members": members}
    return dict(_call("data-integrity", "statusList", None, signer=issuer, suite=suite, **request))


def bazaar_present(
    holder: Signer, credentials: Sequence[Json], challenge: str, domain: str, suite: Suite = "eddsa-jcs-2022"
) -> Json:
    """A signed presentation of `credentials`, in their order."""
    request = {"credentials": list(credentials), "challenge": challenge, "domain": domain}
    return dict(_call("data-integrity", "present", None, signer=holder, suite=suite, **request))


@dataclass(frozen=True)
class Verdict:
    verified: bool
    """The proof and dates hold, and any status list is the issuer's. It may still be revoked."""
    flagged: bool
    """Its bit is set in a status list."""
    errors: list[str]


def bazaar_verify(signed: Json, *documents: Json) -> Verdict:
    """@digitalbazaar/vc checks a credential.

    `documents` are its status list and its issuer's DID document, which a did:key does without.
    """
    kid = signed["proof"]["verificationMethod"]
    implied = [_document(kid, kid.partition("#")[2])] if kid.startswith("did:key:") else []
    return Verdict(**_call("data-integrity", "verify", credential=signed, documents=[*implied, *documents]))


def jwt_vc_issue(issuer: Signer, unsigned: Json) -> str:
    """did-jwt-vc signs a `credential(version="1.1")` as a JWT: EdDSA, ES256 or ES256K."""
    return str(_call("did-jwt-vc", "issue", signer=issuer, credential=unsigned))


def jwt_vc_present(holder: Signer, credentials: Sequence[str], nonce: str, audience: str) -> str:
    """did-jwt-vc signs a presentation as a JWT."""
    request = {"credentials": list(credentials), "challenge": nonce, "domain": audience}
    return str(_call("did-jwt-vc", "present", None, signer=holder, **request))


def jose_sign(signer: Signer, claims: Json, typ: str = "vc+jwt") -> str:
    """jose signs any JWT, by default a `credential()` as VC-JOSE. It has no secp256k1."""
    return str(_call("jose", "sign", signer=signer, claims=claims, typ=typ))


def jose_verify(token: str, keys: str, **expected: str) -> Json:
    """jose checks a JWT by the JWK Set at a URL. `expected` are such as `issuer` and `audience`."""
    return dict(_call("jose", "verify", None, token=token, keys=keys, **expected))


def sd_jwt_issue(
    issuer: Signer,
    holder: Signer,
    hub: str,
    agents: Sequence[str],
    *,
    disclosable: Json | None = None,
    seconds: int = 3600,
    status: tuple[str, int] | None = None,
    **more: Any,
) -> str:
    """@sd-jwt/sd-jwt-vc issues a partner credential whose `cnf` is the holder's public JWK.

    `disclosable` is the library's frame: `{"_sd": ["team"], "agents": {"_sd": [0, 1]}}`. `status` is
    a Token Status List's URL and an index. `more` adds or replaces claims; a did:web holder needs
    `cnf={"kid": holder.kid}`.
    """
    now = int(time.time())
    claims: Json = {"vct": TYPE, "iss": issuer.did, "sub": holder.did, "jti": uuid.uuid4().urn}
    claims |= {"iat": now, "exp": now + seconds, "cnf": {"jwk": holder.public_jwk}}
    claims |= {"hub": hub, "agents": list(agents)}
    if status:
        claims["status"] = {"status_list": {"uri": status[0], "idx": status[1]}}
    return str(_call("sd-jwt", "issue", signer=issuer, claims=claims | more, frame=disclosable or {}))


def sd_jwt_present(
    holder: Signer, issued: str, disclosed: Json, nonce: str | None = None, audience: str | None = None
) -> str:
    """Keeps the disclosures in a frame, `{"agents": {"0": True}}`. A nonce adds a key binding JWT."""
    request = {"credential": issued, "frame": disclosed, "challenge": nonce, "domain": audience}
    return str(_call("sd-jwt", "present", None, signer=holder, **request))


def token_status_list(
    issuer: Signer, url: str, statuses: Mapping[int, int], bits: int = 2, **claims: Any
) -> str:
    """A Token Status List of 1,024 entries, in which 1 is revoked and 2 suspended."""
    request = {"url": url, "statuses": dict(statuses), "bits": bits, "members": claims}
    return str(_call("sd-jwt", "statusList", None, signer=issuer, **request))


@dataclass(frozen=True)
class Reply:
    """An HTTP response that oauth4webapi took for a success or for a well-formed refusal."""

    status: int
    headers: dict[str, str]
    text: str

    def json(self) -> Json:
        return dict(json.loads(self.text))


def oauth_discover(issuer: str, ca: Path | None = None) -> Json:
    """RFC 8414 metadata, whose `issuer` the library requires to be this URL."""
    return dict(_call("oauth-client", "discover", ca, issuer=issuer, kind="oauth2"))


def oauth_exchange(
    issuer: str,
    subject_token: str,
    subject_token_type: str = ACCESS_TOKEN,
    *,
    dpop: Signer | None = None,
    ca: Path | None = None,
    **parameters: str,
) -> Reply:
    """Discovers `issuer` and makes an RFC 8693 exchange there, as the public client `stock`.

    `parameters` are such as `scope` and `resource`. A DPoP key cannot be on secp256k1.
    """
    parameters |= {"subject_token": subject_token, "subject_token_type": subject_token_type}
    grant = "urn:ietf:params:oauth:grant-type:token-exchange"
    request = {"issuer": issuer, "kind": "oauth2", "clientId": "stock", "grant": grant}
    return Reply(
        **_call("oauth-client", "token", ca, parameters=parameters, dpop=dpop and dpop.jwk, **request)
    )


def oauth_request(
    token: str,
    method: str,
    url: str,
    body: str | None = None,
    headers: Mapping[str, str] | None = None,
    *,
    dpop: Signer | None = None,
    ca: Path | None = None,
) -> Reply:
    """A request with `Authorization: Bearer` or, given a key, `Authorization: DPoP` and a proof."""
    request = {"token": token, "method": method, "url": url, "body": body, "headers": dict(headers or {})}
    return Reply(**_call("oauth-client", "request", ca, dpop=dpop and dpop.jwk, **request))


@dataclass(frozen=True)
class Provider:
    """A running oidc-provider. It serves OpenID discovery under `issuer`, and its keys at `/jwks`."""

    issuer: str
    ca: Path
    secret: str

    def token(
        self, audience: str, scope: str = "", client: str = "partner", dpop: Signer | None = None
    ) -> str:
        """An `at+jwt` whose `sub` and `client_id` are `client`. `audience` is an absolute URI.

        With `dpop`, its `cnf.jkt` names that key.
        """
        request = {"issuer": self.issuer, "kind": "oidc", "clientId": client, "secret": self.secret}
        parameters = {"resource": audience, **({"scope": scope} if scope else {})}
        sent = {"grant": "client_credentials", "parameters": parameters, "dpop": dpop and dpop.jwk}
        reply = Reply(**_call("oauth-client", "token", self.ca, **request, **sent))
        if reply.status != 200:
            raise PeerError(reply.text)
        return str(reply.json()["access_token"])


@contextlib.contextmanager
def oidc_provider(
    tls: Certificates,
    scopes: Sequence[str] = (),
    clients: Sequence[str] = ("partner",),
    alg: Literal["RS256", "PS256", "ES256", "EdDSA"] = "RS256",
    seconds: int = 600,
) -> Iterator[Provider]:
    """Serves `https://localhost:PORT` with a new key. A token holds only scopes from `scopes`."""
    secret = secrets.token_hex()
    settings = {"certificate": str(tls.certificate), "key": str(tls.key), "secret": secret, "alg": alg}
    line = json.dumps({**settings, "scopes": list(scopes), "clients": list(clients), "lifetime": seconds})
    command = ["node", str(SCRIPTS / "provider.mjs")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        assert node.stdin and node.stdout
        print(line, file=node.stdin, flush=True)
        port = node.stdout.readline().strip()
        if not port:
            raise PeerError("the provider did not start")
        yield Provider(f"https://localhost:{port}", tls.ca, secret)
