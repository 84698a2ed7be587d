// Does jobs with nats.js, and prints "done JOB" or, if the server refused a subject, "denied JOB".
//
//   node grants.mjs URL CREDS INBOX_PREFIX JOB...

import { deepEqual, equal } from "node:assert/strict";
import { readFileSync } from "node:fs";
import { argv, exit, stdout } from "node:process";

import { jetstream, jetstreamManager } from "@nats-io/jetstream";
import { Kvm } from "@nats-io/kv";
import { Objm } from "@nats-io/obj";
import { connect, credsAuthenticator, PermissionViolationError } from "@nats-io/transport-node";

/** @typedef {import("@nats-io/transport-node").NatsConnection} Connection */

const [url, creds, inboxPrefix, ...names] = argv.slice(2);

/**
 * @param {Connection} connection
 * @param {string} name
 * @returns {Promise<import("@nats-io/kv").KV>}
 */
function bucket(connection, name) {
  return new Kvm(connection).open(name, { allow_direct: true });
}

/**
 * @param {AsyncIterable<import("@nats-io/kv").KvEntry>} entries
 * @returns {Promise<string | undefined>}
 */
async function first(entries) {
  for await (const entry of entries) return entry.string();
  return undefined;
}

/** @type {Record<string, (connection: Connection) => Promise<unknown>>} */
const jobs = {
  get: async (nc) => equal((await (await bucket(nc, "config")).get("app.mode"))?.string(), "on"),
  watch: async (nc) => equal(await first(await (await bucket(nc, "config")).watch({ key: "app.mode" })), "on"),
  history: async (nc) => equal(await first(await (await bucket(nc, "config")).history({ key: "app.mode" })), "on"),
  put: async (nc) => (await bucket(nc, "config")).put("app.new", "1"),
  get_other_key: async (nc) => (await bucket(nc, "config")).get("db.password"),
  watch_other_key: async (nc) => first(await (await bucket(nc, "config")).watch({ key: "db.>" })),
  put_other_key: async (nc) => (await bucket(nc, "config")).put("db.new", "1"),
  get_other_bucket: async (nc) => (await bucket(nc, "secrets")).get("app.mode"),
  purge_bucket: async (nc) => (await jetstreamManager(nc)).streams.purge("KV_config"),
  get_object: async (nc) => equal((await (await new Objm(nc).open("files")).getBlob("report"))?.length, 4),
  put_object: async (nc) => (await new Objm(nc).open("files")).putBlob({ name: "upload" }, new Uint8Array(9)),
  list_objects: async (nc) => equal((await (await new Objm(nc).open("files")).list())[0]?.name, "report"),
  watch_objects: async (nc) => {
    for await (const object of await (await new Objm(nc).open("files")).watch({ includeHistory: true })) {
      return equal(object.name, "report");
    }
    throw new Error("the watch has ended");
  },
  delete_report: async (nc) => (await new Objm(nc).open("files")).delete("report"),
  delete_upload: async (nc) => equal((await (await new Objm(nc).open("files")).delete("upload")).success, true),
  create_stream: async (nc) => (await jetstreamManager(nc)).streams.add({ name: "NEW" }),
  create_other_stream: async (nc) => (await jetstreamManager(nc)).streams.add({ name: "OTHER" }),
  delete_stream: async (nc) => equal(await (await jetstreamManager(nc)).streams.delete("NEW"), true),
  delete_orders: async (nc) => (await jetstreamManager(nc)).streams.delete("ORDERS"),
  get_other_object: async (nc) => (await new Objm(nc).open("private")).getBlob("report"),
  read: async (nc) => equal((await (await jetstream(nc).consumers.get("ORDERS")).next())?.string(), "first"),
  read_other_stream: async (nc) => (await jetstream(nc).consumers.get("AUDIT")).next(),
  purge: async (nc) => (await jetstreamManager(nc)).streams.purge("ORDERS", { filter: "orders.none" }),
  manage: async (nc) => {
    const manager = await jetstreamManager(nc);
    await manager.streams.update("ORDERS", { description: "edited" });
    await manager.consumers.add("ORDERS", { durable_name: "extra", ack_policy: "explicit" });
    await manager.consumers.delete("ORDERS", "extra");
  },
  consume: async (nc) => equal(await (await (await jetstream(nc).consumers.get("ORDERS", "billing")).next())?.ackAck(), true),
  consume_other: async (nc) => (await jetstream(nc).consumers.get("ORDERS", "shipping")).next(),
  call: async (nc) => equal((await nc.request("prices.get", "", { timeout: 30_000 })).string(), "42"),
  call_other: async (nc) => nc.request("payroll.get", "", { timeout: 30_000 }),
  serve: async (nc) => {
    for await (const request of nc.subscribe("quotes.*", { max: 1 })) deepEqual(request.respond("7"), true);
    await nc.flush();
  },
  overhear: async (nc) => {
    for await (const message of nc.subscribe("_INBOX_PRIVATE.>")) return message;
    return undefined;
  },
};

/**
 * @param {Connection} connection
 * @returns {Promise<string>}
 */
async function refusal(connection) {
  for await (const status of connection.status()) {
    if (status.type === "error" && status.error instanceof PermissionViolationError) break;
  }
  return "denied";
}

/**
 * @param {unknown} error
 * @returns {string}
 */
function denialOf(error) {
  if (/permissions violation/i.test(String(error))) return "denied";
  throw error;
}

for (const name of names) {
  const connection = await connect({ servers: url, inboxPrefix, authenticator: credsAuthenticator(readFileSync(creds)) });
  const outcome = await Promise.race([refusal(connection), jobs[name](connection).then(() => "done", denialOf)]);
  stdout.write(`${outcome} ${name}\n`);
}
exit(0);
