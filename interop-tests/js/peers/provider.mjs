// An OpenID provider on loopback, which issues JWT access tokens by client credentials. It reads
// one line of settings, prints its port, and serves until its standard input closes.
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { createInterface } from "node:readline";
import { exportJWK, generateKeyPair } from "jose";

// Standard output is for the port alone.
console.info = console.error;
const { default: Provider } = await import("oidc-provider");

const input = createInterface({ input: process.stdin }).on("close", () => process.exit());
const { certificate, key, clients, secret, scopes, alg, lifetime } = JSON.parse(await once(input, "line"));

const server = createServer({ cert: readFileSync(certificate), key: readFileSync(key) });
await once(server.listen(0, "127.0.0.1"), "listening");
const { port } = server.address();
const { privateKey } = await generateKeyPair(alg, { extractable: true });

const provider = new Provider(`https://localhost:${port}`, {
  jwks: { keys: [await exportJWK(privateKey)] },
  clients: clients.map((id) => ({
    client_id: id,
    client_secret: secret,
    grant_types: ["client_credentials"],
    response_types: [],
    redirect_uris: [],
    id_token_signed_response_alg: alg,
  })),
  ttl: { ClientCredentials: lifetime },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    dPoP: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, audience) => ({
        audience,
        scope: scopes.join(" "),
        accessTokenFormat: "jwt",
        jwt: { sign: { alg } },
      }),
    },
  },
});
server.on("request", provider.callback());
console.log(port);
