// What the libraries need of a private JWK.
import { createPrivateKey, sign } from "node:crypto";

export const algorithm = (jwk) =>
  ({ Ed25519: "EdDSA", "P-256": "ES256", "P-384": "ES384", secp256k1: "ES256K" })[jwk.crv];

export const publicHalf = ({ kty, crv, x, y }) => ({ kty, crv, x, y });

/** Signs text as a JWS does, and gives the signature in base64url. */
export function jwsSigner(jwk) {
  const key = createPrivateKey({ key: jwk, format: "jwk" });
  const hash = { Ed25519: null, "P-256": "sha256", "P-384": "sha384", secp256k1: "sha256" }[jwk.crv];
  return (text) => sign(hash, Buffer.from(text), { key, dsaEncoding: "ieee-p1363" }).toString("base64url");
}
