// oauth4webapi as a stock OAuth client, which reaches loopback only.
import { importJWK } from "jose";
import * as oauth from "oauth4webapi";
import { algorithm, publicHalf } from "./keys.mjs";

const LOOPBACK = {
  [oauth.allowInsecureRequests]: true,
  [oauth.customFetch]: (url, options) => {
    if (!["localhost", "127.0.0.1", "[::1]"].includes(new URL(url).hostname)) {
      throw new Error(`${url} is not on loopback`);
    }
    return fetch(url, { ...options, redirect: "manual" });
  },
};

async function options(jwk) {
  if (!jwk) return LOOPBACK;
  const [privateKey, publicKey] = await Promise.all(
    [jwk, publicHalf(jwk)].map((half) => importJWK(half, algorithm(jwk))),
  );
  return { ...LOOPBACK, DPoP: oauth.DPoP({}, { privateKey, publicKey }) };
}

const reply = async (response) => ({
  status: response.status,
  headers: Object.fromEntries(response.headers),
  text: await response.text(),
});

/** The library throws a well-formed refusal, which to a test is an answer like any other. */
function refusal(error) {
  if (error instanceof oauth.WWWAuthenticateChallengeError) return error.response;
  throw error;
}

export async function discover({ issuer, kind }) {
  const url = new URL(issuer);
  return oauth.processDiscoveryResponse(url, await oauth.discoveryRequest(url, { ...LOOPBACK, algorithm: kind }));
}

export async function token({ issuer, kind, clientId, secret, grant, parameters, dpop }) {
  const [server, client] = [await discover({ issuer, kind }), { client_id: clientId }];
  const authentication = secret ? oauth.ClientSecretBasic(secret) : oauth.None();
  const sent = await options(dpop);
  const response = await oauth.genericTokenEndpointRequest(server, client, authentication, grant, parameters, sent);
  const answer = await reply(response.clone());
  await oauth.processGenericTokenEndpointResponse(server, client, response).catch((error) => {
    if (!(error instanceof oauth.ResponseBodyError)) refusal(error);
  });
  return answer;
}

export async function request({ token, method, url, headers, body, dpop }) {
  const sent = oauth.protectedResourceRequest(token, method, new URL(url), new Headers(headers), body, await options(dpop));
  return reply(await sent.catch(refusal));
}
