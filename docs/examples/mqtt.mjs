// Connects with MQTT.js and a bearer JWT or a token as the password, and sends itself a message.
//
//   npm install mqtt
//   node mqtt.mjs URL PASSWORD [USER]

import { argv, stdout } from "node:process";

import { connectAsync } from "mqtt";

const username = argv[4] ?? "device";
const client = await connectAsync(argv[2], { username, password: argv[3], reconnectPeriod: 0 }, false);
/** @type {Promise<string>} */
const received = new Promise((resolve) => client.on("message", (_, payload) => resolve(payload.toString())));
await client.subscribeAsync("sensors/heat");
await client.publishAsync("sensors/heat", "21");
stdout.write(`received: ${await received}\n`);
await client.endAsync();
