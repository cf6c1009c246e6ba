// SD-JWT VCs, and the Token Status Lists that revoke them.
import { createHash, randomBytes } from "node:crypto";
import { createHeaderAndPayload, StatusList } from "@sd-jwt/jwt-status-list";
import { SDJwtVcInstance } from "@sd-jwt/sd-jwt-vc";
import { sign } from "./jose.mjs";
import { algorithm, jwsSigner } from "./keys.mjs";

const instance = ({ jwk }) =>
  new SDJwtVcInstance({
    hasher: (data, name) => createHash(name.replace("-", "")).update(Buffer.from(data)).digest(),
    saltGenerator: () => randomBytes(16).toString("base64url"),
    signer: jwsSigner(jwk),
    signAlg: algorithm(jwk),
    kbSigner: jwsSigner(jwk),
    kbSignAlg: algorithm(jwk),
  });
const now = () => Math.floor(Date.now() / 1000);

export function issue({ signer, claims, frame }) {
  return instance(signer).issue(claims, frame, { header: signer.kid ? { kid: signer.kid } : {} });
}

export function present({ signer, credential, frame, challenge, domain }) {
  const kb = challenge === null ? undefined : { payload: { iat: now(), aud: domain, nonce: challenge } };
  return instance(signer).present(credential, frame, { kb });
}

export function statusList({ signer, url, statuses, bits, members }) {
  const list = new StatusList(new Array(1024).fill(0), bits);
  for (const [index, status] of Object.entries(statuses)) list.setStatus(Number(index), status);
  const claims = { iss: signer.did, sub: url, iat: now(), ...members };
  const { header, payload } = createHeaderAndPayload(list, claims, { alg: algorithm(signer.jwk) });
  return sign({ signer, typ: header.typ, claims: payload });
}
