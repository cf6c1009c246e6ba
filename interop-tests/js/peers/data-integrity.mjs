// Digital Bazaar's libraries. Contexts come from packages and all else from the request, so nothing
// is fetched.
import { contexts as credentials } from "@digitalbazaar/credentials-context";
import { DataIntegrityProof } from "@digitalbazaar/data-integrity";
import integrity from "@digitalbazaar/data-integrity-context";
import * as Ecdsa from "@digitalbazaar/ecdsa-multikey";
import { cryptosuite as ecdsaRdfc } from "@digitalbazaar/ecdsa-rdfc-2019-cryptosuite";
import * as Ed25519 from "@digitalbazaar/ed25519-multikey";
import * as eddsaJcs from "@digitalbazaar/eddsa-jcs-2022-cryptosuite";
import { cryptosuite as eddsaRdfc } from "@digitalbazaar/eddsa-rdfc-2022-cryptosuite";
import multikey from "@digitalbazaar/multikey-context";
import * as vc from "@digitalbazaar/vc";
import * as bitstring from "@digitalbazaar/vc-bitstring-status-list";
import * as status from "@digitalbazaar/vc-bitstring-status-list-context";

const CONTEXTS = [...credentials, ...integrity.contexts, ...multikey.contexts, ...status.contexts];

/** Serves the contexts, each document under its `id`, and each key of a DID document. */
function loader(documents = []) {
  const keys = documents.flatMap((document) => document.verificationMethod ?? []);
  const known = new Map([
    ...CONTEXTS,
    ...documents.map((document) => [document.id, document]),
    ...keys.map((key) => [key.id, { "@context": multikey.CONTEXT_URL, ...key }]),
  ]);
  return async (url) => {
    if (!known.has(url)) throw new Error(`${url} was not given, and nothing is fetched`);
    return { contextUrl: null, documentUrl: url, document: known.get(url) };
  };
}

async function signing({ jwk, did, kid }, name) {
  const library = jwk.crv === "Ed25519" ? Ed25519 : Ecdsa;
  // Without `key_ops`, an ECDSA key is imported for key agreement.
  const options = { jwk: { ...jwk, key_ops: ["sign"] }, secretKey: true, id: kid, controller: did };
  const key = await library.fromJwk(options);
  const cryptosuite = [eddsaJcs.createSignCryptosuite(), eddsaRdfc, ecdsaRdfc].find((s) => s.name === name);
  return { suite: new DataIntegrityProof({ signer: key.signer(), cryptosuite }), documentLoader: loader() };
}

export async function issue({ signer, suite, credential }) {
  return vc.issue({ credential, ...(await signing(signer, suite)) });
}

export async function statusList({ signer, suite, url, indices, purpose, members }) {
  const list = await bitstring.createList({ length: 131072 });
  for (const index of indices) list.setStatus(index, true);
  const credential = await bitstring.createCredential({ id: url, list, statusPurpose: purpose });
  return issue({ signer, suite, credential: { ...credential, issuer: signer.did, ...members } });
}

export async function present({ signer, suite, credentials, challenge, domain }) {
  const presentation = vc.createPresentation({ verifiableCredential: credentials, holder: signer.did });
  return vc.signPresentation({ presentation, challenge, domain, ...(await signing(signer, suite)) });
}

export async function verify({ credential, documents }) {
  const suites = [eddsaJcs.createVerifyCryptosuite(), eddsaRdfc, ecdsaRdfc];
  const { verified, error, statusResult } = await vc.verifyCredential({
    credential,
    suite: suites.map((cryptosuite) => new DataIntegrityProof({ cryptosuite })),
    documentLoader: loader(documents),
    checkStatus: bitstring.checkStatus,
  });
  const cause = error ?? statusResult?.error;
  return {
    verified,
    // The library calls a credential verified once it could read the list, whatever the list says.
    flagged: statusResult?.results?.some((result) => result.status) ?? false,
    errors: cause ? (cause.errors ?? [cause]).map((each) => each.message) : [],
  };
}
