// Creates a tenant with one user, and prints the user's creds file. It needs Node.js 24, or tsc.
//
//   CLAIMWARD_URL=... CLAIMWARD_API_TOKEN_FILE=... node provision.ts CUSTOMER KEY
//
// KEY is the job's idempotency key. After a failure, run it again with the same one.

import { readFileSync } from "node:fs";
import { argv, env, stderr, stdout } from "node:process";
import { setTimeout as sleep } from "node:timers/promises";

const TRIES = 30;

type Tenant = { account: string; user?: { creds: string } };
type Answer = { status: number; body: string; pause: number };

async function post(url: URL, request: RequestInit): Promise<Answer> {
  try {
    const response = await fetch(url, { ...request, method: "POST", signal: AbortSignal.timeout(70_000) });
    return { status: response.status, body: await response.text(), pause: Number(response.headers.get("Retry-After") ?? 2) };
  } catch (error) {
    // The tenant may exist by now. The same key gets its credentials.
    return { status: 0, body: String(error), pause: 2 };
  }
}

async function provision(customer: string, key: string): Promise<string> {
  const token = readFileSync(env.CLAIMWARD_API_TOKEN_FILE ?? "", "utf8").trim();
  const url = new URL("/v1/accounts", env.CLAIMWARD_URL);
  const request = {
    headers: { Authorization: `Bearer ${token}`, "Idempotency-Key": key },
    body: JSON.stringify({ name: customer, external_id: customer, user: {} }),
  };
  for (let tries = 0; tries < TRIES; tries++) {
    const { status, body, pause } = await post(url, request);
    if (status === 200 || status === 201) {
      const tenant = JSON.parse(body) as Tenant;
      if (!tenant.user) throw new Error(`${customer} exists already, as ${tenant.account}`);
      return tenant.user.creds;
    }
    if (status !== 0 && status < 500) throw new Error(`refused: ${status} ${body}`);
    stderr.write(`not confirmed: ${status} ${body}\n`);
    await sleep(pause * 1000);
  }
  throw new Error("gave up; run it again with the same key");
}

stdout.write(await provision(argv[2], argv[3]));
