//! What an account costs by its size. It measures CPU time, so it is a command and not part of the suite.

use super::harness::*;
use crate::callout::harness::{Provider, Site};

/// Ten times the size may cost this many times as much. Comparing every pair would cost a hundred.
const MAX_RATIO: f64 = 20.0;

/// Each step is repeated until it has used this much, since the kernel counts in hundredths of a second.
const CPU_SECONDS: f64 = 0.5;

const STEPS: [&str; 6] = ["push", "read", "revoke", "issue", "suspend, resume", "patch out, push"];

#[tokio::test]
#[ignore = "a measurement"]
async fn an_account_costs_time_in_proportion_to_its_size() {
    let mut rig = Rig::prepare(Setup::plain());
    let ward = Watched::up(&mut rig).await;
    let mut steep = Vec::new();

    println!("{:30}{:>12}{:>12}{:>8}", "ms of CPU", "a tenth", "full size", "ratio");
    for (field, size) in [("revocations", 10_000), ("imports", 5_000), ("exports", 5_000), ("mappings", 10_000)] {
        for step in STEPS {
            let small = cost(&rig, &ward, step, field, size / 10).await;
            let large = cost(&rig, &ward, step, field, size).await;
            let name = format!("{field}: {step}");
            println!("{name:30}{:12.1}{:12.1}{:8.1}", small * 1000.0, large * 1000.0, large / small);
            steep.extend((large / small > MAX_RATIO).then_some(name));
        }
    }

    assert!(steep.is_empty(), "these grow faster than the account: {steep:?}");
}

#[tokio::test]
#[ignore = "a measurement"]
async fn one_more_costs_little_more_beside_ten_times_as_many() {
    let mut site = Site::prepare(Setup::plain());
    let ward = Watched::up(&mut site).await;
    site.wait_for_responder().await;
    let (provider, mut steep) = (Provider::start(None).await, Vec::new());
    let issuer = |id: &str, rules: usize| {
        provider.issuer_with((0..rules).map(|n| json!({"match": {"team": n.to_string()}, "account": id})).collect())
    };

    println!("{:30}{:>12}{:>12}{:>8}", "ms of CPU", "a tenth", "full size", "ratio");
    // The last three are part of one record, which each change writes whole.
    for (kind, size, allowed) in [
        ("users", 5_000, 2.0),
        ("logins", 5_000, 2.0),
        ("bans", 5_000, 2.0),
        ("roles", 200, MAX_RATIO),
        ("shares", 200, MAX_RATIO),
        ("rules", 1_000, MAX_RATIO),
    ] {
        let (id, other) = (site.api.tenant(kind).await.id, site.api.tenant("other").await.id);
        site.put_issuer("corp", issuer(&id, 1)).await.delivered();
        let mut changes = 0;
        let mut put = async |n: usize| {
            changes += 1;
            let (name, subject) = (format!("n{n}"), format!("s.{n}.{changes}"));
            match kind {
                "users" => site.api.issue(&id, json!({})).await.created(),
                "logins" => site.put_login(&name, &id, json!({"token": true})).await.delivered(),
                "bans" => site.ban(&name, json!({"issuer": "corp", "subject": subject})).await.delivered(),
                "roles" => site
                    .api
                    .put_role(&id, &name, json!({"permissions": {"pub": {"allow": [subject]}}}))
                    .await
                    .delivered(),
                "shares" => {
                    site.api.share(&name, &id, &other, json!({"kind": "stream", "subject": subject})).await.delivered()
                }
                _ => site.put_issuer("corp", issuer(&id, n - changes % 2)).await.delivered(),
            }
        };
        let mut costs = Vec::new();
        for (from, to) in [(0, size / 10), (size / 10, size)] {
            for n in (from..to).filter(|_| kind != "rules") {
                put(n).await;
            }
            let (before, mut rounds) = (ward.cpu_seconds(), 0.0);
            while rounds < 3.0 || ward.cpu_seconds() - before < CPU_SECONDS {
                put(to).await;
                rounds += 1.0;
            }
            costs.push((ward.cpu_seconds() - before) / rounds * 1000.0);
        }
        let ratio = costs[1] / costs[0];
        println!(
            "{:30}{:12.1}{:12.1}{ratio:8.1}, peak {}",
            format!("{size} {kind}"),
            costs[0],
            costs[1],
            ward.peak_memory()
        );
        steep.extend((ratio > allowed).then_some(kind));
    }

    assert!(steep.is_empty(), "these grow faster than the work: {steep:?}");
}

async fn cost(rig: &Rig, ward: &Watched, step: &str, field: &str, size: usize) -> f64 {
    let (api, mut account) = (&rig.api, Account::named("large"));
    let (id, entries) = (account.id.clone(), entries(field, size));
    let removal = match &entries {
        Value::Object(members) => members.keys().map(|name| (name.clone(), Value::Null)).collect(),
        _ => Value::Null,
    };
    account.claims["nats"][field] = entries;
    rig.push(&account).await.delivered();

    let (before, mut rounds) = (ward.cpu_seconds(), 0.0);
    while rounds < 3.0 || ward.cpu_seconds() - before < CPU_SECONDS {
        match step {
            "push" => rig.push(account.revise()).await.delivered(),
            "read" => json!([api.account(&id).await, api.revocations(&id).await]),
            "revoke" => api.revoke(&id, &Key::user().public()).await.delivered(),
            "issue" => api.issue(&id, json!({})).await.created(),
            "suspend, resume" => json!([api.suspend(&id).await.delivered(), api.resume(&id).await.delivered()]),
            _ => {
                api.patch(&id, json!({"nats": {field: removal}})).await.delivered();
                api.push_with(&rig.sign(account.revise()), "?force=true").await.delivered()
            }
        };
        rounds += 1.0;
    }
    (ward.cpu_seconds() - before) / rounds
}

fn entries(field: &str, size: usize) -> Value {
    let numbers = 0..size;
    match field {
        "revocations" => numbers.map(|_| (Key::user().public(), json!(now()))).collect(),
        "mappings" => numbers.map(|n| (format!("from.{n}"), json!([{"subject": format!("to.{n}")}]))).collect(),
        "exports" => numbers.map(|n| json!({"subject": format!("api.*.{n}.>"), "type": "service"})).collect(),
        _ => numbers
            .map(|n| json!({"subject": format!("api.*.{n}"), "type": "service", "account": Key::account().public()}))
            .collect(),
    }
}
