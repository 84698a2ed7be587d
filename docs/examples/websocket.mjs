// Connects over WebSocket with a bearer JWT, and sends itself a message. The connection works the same in a browser.
//
//   npm install @nats-io/nats-core
//   node websocket.mjs URL JWT_FILE SUBJECT

import { readFileSync } from "node:fs";
import { argv, stdout } from "node:process";

import { jwtAuthenticator, wsconnect } from "@nats-io/nats-core";

const [url, file, subject] = argv.slice(2);
const connection = await wsconnect({ servers: url, authenticator: jwtAuthenticator(readFileSync(file, "utf8").trim()) });

const subscription = connection.subscribe(subject, { max: 1, timeout: 10_000 });
connection.publish(subject, "hello");
for await (const message of subscription) {
  stdout.write(`received: ${message.string()}\n`);
}
await connection.close();
