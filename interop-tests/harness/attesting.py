"""A partner's side of the attestation exchange, on the simulated platform."""

import hashlib
import json

import httpx

from harness.hub import Hub, lazaret
from harness.partner import Caller, Json, Key, Partner


class Exchange:
    """Gets a nonce and makes evidence. `bound` replaces fields of the binding."""

    def __init__(
        self,
        hub: Hub,
        partner: Partner,
        agent: str = "guarded",
        platform: str = "simulated",
        path: str = "",
        **bound: str,
    ) -> None:
        self.partner, self.tee, self.path = partner, Key(), path or f"/agents/{agent}/attestation"
        nonce = partner.post(f"{self.path}/challenge").json()["nonce"]
        label = "lazaret/attestation/v1/caller"
        fields = dict(
            label=label, hub_did=hub.did, nonce=nonce, subject=partner.did, key=self.tee.did, gpu=""
        )
        binding = b"".join(len(field).to_bytes(8) + field.encode() for field in (fields | bound).values())
        data = hashlib.sha512(binding).hexdigest()
        evidence = json.loads(
            lazaret("attest", "collect", "--platform", platform, "--report-data", data).stdout
        )
        self.body: Json = {"nonce": nonce, "key": self.tee.did, "evidence": evidence}

    def submit(self, caller: Caller | None = None) -> httpx.Response:
        caller = caller or self.partner.changed(keys=[self.partner.key, self.tee])
        return caller.post(f"{self.path}/evidence", json.dumps(self.body).encode())

    def attested(self) -> Caller:
        self.token = self.submit().json()["token"]
        return self.partner.changed({"lazaret-attestation": self.token}, [self.partner.key, self.tee])
