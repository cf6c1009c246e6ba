// Compact JWE. A key is a JWK, and plaintexts are text.
import { CompactEncrypt, compactDecrypt, importJWK } from "jose";

export async function seal({ jwk, alg, messages }) {
  const key = await importJWK(jwk, alg);
  return Promise.all(
    messages.map(([header, text]) => {
      const message = new CompactEncrypt(Buffer.from(text)).setProtectedHeader({ alg, enc: "A256GCM", ...header });
      if (alg !== "dir") message.setKeyManagementParameters({ apu: Buffer.from("hub"), apv: Buffer.from("agent") });
      return message.encrypt(key);
    }),
  );
}

export async function open({ jwk, alg, messages }) {
  const key = await importJWK(jwk, alg);
  const opened = await Promise.all(messages.map((message) => compactDecrypt(message, key)));
  return opened.map(({ protectedHeader, plaintext }) => [protectedHeader, Buffer.from(plaintext).toString()]);
}
