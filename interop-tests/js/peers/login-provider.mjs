// An OpenID provider on loopback for the authorization code flow, which insists on PKCE. Whoever
// `login_hint` names is signed in and consents, and with no such account the user declines. It reads
// one line of settings, prints its issuer, and serves until its standard input closes.
import { once } from "node:events";
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import { exportJWK, generateKeyPair } from "jose";

// Standard output is for the issuer alone.
console.info = console.error;
const { default: Provider } = await import("oidc-provider");

const input = createInterface({ input: process.stdin }).on("close", () => process.exit());
const { callback, secret, accounts } = JSON.parse(await once(input, "line"));

const server = createServer();
await once(server.listen(0, "127.0.0.1"), "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
const { privateKey } = await generateKeyPair("RS256", { extractable: true });

const provider = new Provider(issuer, {
  jwks: { keys: [await exportJWK(privateKey)] },
  clients: [
    { client_id: "confidential", client_secret: secret, redirect_uris: [callback] },
    { client_id: "public", token_endpoint_auth_method: "none", redirect_uris: [callback] },
  ],
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"], profile: ["preferred_username", "groups", "realm_access"] },
  // The claims of the scopes go in the ID token, as they do at most companies' providers.
  conformIdTokenClaims: false,
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts[sub] }) }),
  features: { devInteractions: { enabled: false } },
});

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  const accountId = params.login_hint;
  if (!(accountId in accounts)) {
    return provider.interactionFinished(request, response, { error: "access_denied" });
  }
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

const serve = provider.callback();
server.on("request", (request, response) =>
  (request.url.startsWith("/interaction/") ? interact : serve)(request, response),
);
console.log(issuer);
