// VC 1.1 credentials and presentations as JWTs.
import { createVerifiableCredentialJwt, createVerifiablePresentationJwt } from "did-jwt-vc";
import { algorithm, jwsSigner } from "./keys.mjs";

const issuer = ({ did, jwk }) => ({ did, alg: algorithm(jwk), signer: async (text) => jwsSigner(jwk)(text) });
const header = ({ kid }) => (kid ? { kid } : {});

export function issue({ signer, credential }) {
  return createVerifiableCredentialJwt(credential, issuer(signer), { header: header(signer) });
}

export function present({ signer, credentials, challenge, domain }) {
  const vp = {
    "@context": ["https://www.w3.org/2018/credentials/v1"],
    type: ["VerifiablePresentation"],
    verifiableCredential: credentials,
  };
  return createVerifiablePresentationJwt({ vp }, issuer(signer), { challenge, domain, header: header(signer) });
}
