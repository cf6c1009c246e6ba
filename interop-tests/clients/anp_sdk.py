"""The official ANP SDK as a client and as a verifier. It talks as `tests/stock.py` describes."""

import asyncio
import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

from anp.anp_crawler.anp_client import ANPClient
from anp.authentication import (
    DIDWbaAuthHeader,
    create_did_wba_document,
    resolve_current_did,
    resolve_did_document,
)
from anp.authentication.did_resolver import build_did_resolution_url
from anp.authentication.did_wba import _extract_public_key, _find_verification_method
from anp.openanp import RemoteAgent
from anp.openanp.client.agent import HttpError, RpcError
from anp.proof import generate_w3c_proof, verify_w3c_proof
from cryptography.hazmat.primitives.serialization import load_pem_private_key

Json = dict[str, Any]


def files(identity: str) -> tuple[str, str]:
    return f"{identity}.json", f"{identity}.pem"


async def create(identity: str, port: int) -> Json:
    document, keys = create_did_wba_document("localhost", port, ["agents", Path(identity).name])
    Path(files(identity)[0]).write_text(json.dumps(document))
    Path(files(identity)[1]).write_bytes(keys["key-1"][0])
    return dict(document)


async def discover(identity: str, url: str) -> Json:
    agent = await RemoteAgent.discover(url, DIDWbaAuthHeader(*files(identity)))
    return {"name": agent.name, "description": agent.description, "tools": agent.tools}


async def call(identity: str, url: str, name: str, arguments: Json) -> Any:
    agent = await RemoteAgent.discover(url, DIDWbaAuthHeader(*files(identity)))
    return await agent.call(name, **arguments)


async def fetch(identity: str, url: str, bodies: list[Json | None], mode: str = "http_signatures") -> Any:
    """One client makes all of these requests, so it can reuse a token."""
    client = ANPClient(*files(identity))
    client.auth_client = DIDWbaAuthHeader(*files(identity), auth_mode=mode)
    return [await client.fetch_url(url, "POST" if body else "GET", body=body) for body in bodies]


async def headers(identity: str, url: str, body: str, mode: str = "http_signatures") -> Any:
    return DIDWbaAuthHeader(*files(identity), mode).get_auth_header(url, method="POST", body=body.encode())


async def prove(identity: str, document: Json, domain: str | None = None) -> Any:
    own, key = (Path(path).read_bytes() for path in files(identity))
    method, private = f"{json.loads(own)['id']}#key-1", load_pem_private_key(key, None)
    suite = {"proof_type": "DataIntegrityProof", "cryptosuite": "eddsa-jcs-2022"}
    return generate_w3c_proof(document, private, method, domain=domain, **suite)


async def resolve(did: str) -> Any:
    return await resolve_did_document(did, verify_proof=True)


async def verify(description: Json) -> bool:
    method = description["proof"]["verificationMethod"]
    document = await resolve(description["did"])
    key = _extract_public_key(_find_verification_method(document, method))
    return method in document["assertionMethod"] and bool(verify_w3c_proof(description, key))


async def follow(did: str) -> Json:
    found = resolve_current_did(
        did, lambda did: json.load(urllib.request.urlopen(build_did_resolution_url(did)))
    )
    return {"current": found.current_did, "hops": [hop.assurance.value for hop in found.hops]}


async def main() -> None:
    while line := await asyncio.to_thread(sys.stdin.readline):
        asked, end = json.loads(line), {}
        try:
            print(json.dumps({"result": await globals()[asked["method"]](**asked["params"])}))
        except (RpcError, HttpError) as error:
            end = {"error": getattr(error, "code", None), "message": str(error)}
        print(json.dumps(end), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
