// Any JWT, VC-JOSE's among them.
import { createRemoteJWKSet, importJWK, jwtVerify, SignJWT } from "jose";
import { algorithm } from "./keys.mjs";

export async function sign({ signer: { jwk, kid }, typ, claims }) {
  const alg = algorithm(jwk);
  return new SignJWT(claims).setProtectedHeader({ alg, typ, ...(kid && { kid }) }).sign(await importJWK(jwk, alg));
}

export async function verify({ token, keys, ...expected }) {
  return (await jwtVerify(token, createRemoteJWKSet(new URL(keys)), expected)).payload;
}
