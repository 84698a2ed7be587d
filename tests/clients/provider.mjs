// An OIDC provider on loopback. Once it listens, it writes a token for alice to alice.token.
//
//   node provider.mjs PORT

import { Buffer } from "node:buffer";
import { generateKeyPairSync, sign } from "node:crypto";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { argv } from "node:process";

const issuer = `http://127.0.0.1:${argv[2]}`;
const { publicKey, privateKey } = generateKeyPairSync("ed25519");
const claims = { iss: issuer, aud: "nats", sub: "alice", groups: ["engineering"], exp: Math.floor(Date.now() / 1000) + 3600 };
const signed = [{ alg: "EdDSA" }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url")).join(".");

createServer((request, response) => {
  const keys = [publicKey.export({ format: "jwk" })];
  response.end(JSON.stringify(request.url === "/keys" ? { keys } : { issuer, jwks_uri: `${issuer}/keys` }));
}).listen(Number(argv[2]), "127.0.0.1", () => {
  writeFileSync("alice.token", `${signed}.${sign(null, Buffer.from(signed), privateKey).toString("base64url")}`);
});
