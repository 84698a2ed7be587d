//! Generated claims go to claimward and to a server of their own. claimward accepts those that the server loads.

use std::collections::BTreeMap;
use std::fs;

use super::generator::{Generator, sign};
use super::harness::*;

on!(claimward_accepts_the_claims_that_a_server_loads: one_url);
async fn claimward_accepts_the_claims_that_a_server_loads(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut generator = Generator::new(rig.nats.operator.signer.clone());
    let mut judge = Judge::start(&rig).await;
    for exporter in &generator.exporters {
        judge.keep(&exporter.id, &rig.sign(exporter));
    }
    let (first, cases) = (knob("DIFFERENTIAL_SEED", 0), knob("DIFFERENTIAL_CASES", 600));
    let (mut counts, mut differences) = (BTreeMap::<&str, u64>::new(), Vec::new());

    for seed in first..first + cases {
        let account = generator.account(seed);
        let jwt = sign(&rig.nats.operator.signer, &account.claims);
        let (reply, loaded) = tokio::join!(rig.api.push(&jwt), judge.loads(&account.id, &jwt));
        let verdict = match (reply.status, loaded) {
            (200, true) => Some("both accept"),
            (400..500, false) => Some("both refuse"),
            (400..500, true) => deliberate(text(&reply.json["detail"]), &account.claims, setup.version),
            _ => None,
        };
        match verdict {
            Some(verdict) => *counts.entry(verdict).or_default() += 1,
            None => differences
                .push(format!("seed {seed}: loaded: {loaded}; {reply:.300}\n{:.3000}", account.claims.to_string())),
        }
    }

    println!("{counts:#?}\nthe server crashed on {}", judge.crashes);
    assert!(differences.is_empty(), "{} differences:\n{}", differences.len(), differences.join("\n"));
    let is_common = |verdict| counts.get(verdict).copied().unwrap_or(0) >= cases / 8;
    assert!(is_common("both accept") && is_common("both refuse"), "the cases are one-sided");
}

#[tokio::test]
async fn no_user_is_issued_under_a_limit_that_overflows_on_a_server() {
    let rig = Rig::start(Setup::one_url(Version::Oldest)).await;
    let mut account = Account::named("orders");
    account.claims["nats"]["limits"]["conn"] = json!(1_i64 << 32);

    assert_mentions(&rig.push(&account).await.delivered()["warnings"], "nats.limits.conn");
    rig.api.issue(&account.id, json!({})).await.problem(422, "invalid_claims");

    let said = Credential::of(json!({"jwt": account.bearer().jwt})).attempt(&rig.nats[0]).await.err();
    assert_mentions(&json!(said), "maximum account active connections");
}

/// Why claimward refuses claims that this server loads, if it means to. docs/reference/limits.md has the list.
fn deliberate(refusal: &str, claims: &Value, version: Version) -> Option<&'static str> {
    let says = |parts: &[&str]| parts.iter().any(|part| refusal.contains(part));
    let is_at = |places: &[&str]| places.iter().any(|place| refusal.starts_with(place));
    let not_in_version_1 = [
        "nats.default_permissions",
        "nats.mappings",
        "nats.authorization",
        "nats.trace",
        "nats.cluster_traffic",
        "nats.limits.tiered_limits",
        "nats.limits.disk_storage",
        "nats.description",
        "nats.info_url",
        "nats: description",
        "nats: info_url",
    ];
    let is_skipped_key = |key: &Value| !key.is_string() && !key.is_object();
    let keys = claims["nats"]["signing_keys"].as_array().map_or(&[][..], Vec::as_slice);
    if says(&["must be spelled"]) {
        Some("a name in another case")
    } else if claims["type"] == "account" && is_at(&not_in_version_1) {
        Some("a bad value that servers ignore in version 1")
    } else if (is_at(&["nats.signing_keys"]) && says(&["must be an object"]) && keys.iter().any(is_skipped_key))
        || (is_at(&["nats.signing_keys"]) && says(&["whole number"]) && json!(keys).to_string().contains(":2.0"))
        || is_at(&["tags", "issuer_account"])
    {
        Some("a value of the wrong type that servers pass over")
    } else if is_at(&["nats.mappings"]) && says(&["servers would not apply it"]) {
        Some("a mapping that servers drop, which has a comparison of its own")
    } else if matches!(version, Version::Oldest) && says(&["weight"]) {
        Some("weights that later servers refuse")
    } else if says(&["info_url"]) && ["[a]", ":1:2"].iter().any(|host| claims.to_string().contains(host)) {
        Some("a URL's host that Go is ceasing to take")
    } else {
        None
    }
}

/// A server that claimward does not know of. It finds JWTs in its directory, so that it first sees them on loading.
struct Judge {
    nats: Cluster,
    monitor: Http,
    crashes: usize,
}

impl Judge {
    async fn start(rig: &Rig) -> Self {
        let setup = Setup::one_full(rig.nats.setup.version);
        let mut nats = Cluster::new(&rig.folder, "judge", setup, rig.nats.operator.clone(), String::new());
        nats.start().await;
        Self { monitor: Http::at(&nats[0].monitor_port), nats, crashes: 0 }
    }

    fn keep(&self, id: &str, jwt: &str) {
        fs::write(self.nats[0].jwt_file(id), jwt).unwrap();
    }

    async fn loads(&mut self, id: &str, jwt: &str) -> bool {
        self.keep(id, jwt);
        // Asking for an account's connections makes the server load it.
        let answered = Reply::attempt(self.monitor.request("GET", &format!("/connz?acc={id}"))).await.is_ok();
        fs::remove_file(self.nats[0].jwt_file(id)).unwrap();
        if !answered {
            self.crashes += 1;
            self.nats[0].kill();
            self.nats.start().await;
            return false;
        }
        !self.monitor.get(&format!("/accountz?acc={id}")).await.text.contains("does not exist")
    }
}
