// Logs in to NATS with a name and password, then sends and receives one message.
//
//   npm install @nats-io/transport-node
//   NATS_URL=nats://127.0.0.1:4222 NATS_SENTINEL=sentinel.creds NATS_USER=alice NATS_PASSWORD=... node password.mjs

import { readFileSync } from "node:fs";
import { env, stdout } from "node:process";

import { connect, credsAuthenticator, usernamePasswordAuthenticator } from "@nats-io/transport-node";

/**
 * @param {string} name
 * @returns {string}
 */
function setting(name) {
  const value = env[name];
  if (!value) throw new Error(`set ${name}`);
  return value;
}

const connection = await connect({
  servers: setting("NATS_URL"),
  // The sentinel only sends the server to claimward. The password decides the account and permissions.
  authenticator: [
    credsAuthenticator(readFileSync(setting("NATS_SENTINEL"))),
    usernamePasswordAuthenticator(setting("NATS_USER"), setting("NATS_PASSWORD")),
  ],
});

const subscription = connection.subscribe("greetings", { max: 1, timeout: 10_000 });
connection.publish("greetings", "hello by password");
for await (const message of subscription) {
  stdout.write(`received: ${message.string()}\n`);
}
await connection.close();
