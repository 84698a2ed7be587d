// Reads or writes one key of a KV bucket. `put` creates the bucket if it is missing.
//
//   npm install @nats-io/transport-node @nats-io/kv
//   node kv.mjs CREDS INBOX_PREFIX BUCKET get KEY
//   node kv.mjs CREDS INBOX_PREFIX BUCKET put KEY VALUE

import { readFileSync } from "node:fs";
import { argv, env, exit, stderr, stdout } from "node:process";

import { Kvm } from "@nats-io/kv";
import { connect, credsAuthenticator } from "@nats-io/transport-node";

const [creds, inboxPrefix, name, action, key, value] = argv.slice(2);
const connection = await connect({
  servers: env.NATS_URL ?? "nats://127.0.0.1:4222",
  authenticator: credsAuthenticator(readFileSync(creds)),
  // A user with grants hears replies only under its own prefix.
  inboxPrefix,
});

const buckets = new Kvm(connection);
try {
  if (action === "put") {
    await (await buckets.create(name)).put(key, value);
  } else {
    // A grant with `keys` works only through direct gets.
    const entry = await (await buckets.open(name, { allow_direct: true })).get(key);
    stdout.write(`${key}: ${entry?.string()}\n`);
  }
} catch (error) {
  stderr.write(`failed: ${error instanceof Error ? error.message : error}\n`);
  exit(1);
}
await connection.close();
