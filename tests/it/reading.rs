//! What claimward tells about itself: accounts, status, the audit trail, metrics, logs and its API.

use std::collections::BTreeSet;
use std::fs;

use futures_util::future::join_all;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::rig::*;

#[tokio::test]
async fn an_account_shows_its_binding_state_and_claims() {
    let rig = Rig::start(Setup::plain()).await;
    let (by_default, named) = (rig.account("by default").await, Account::named("named"));
    rig.api.push_with(&rig.sign(&named), "?cluster=main").await.delivered();

    for (account, source) in [(by_default, "default"), (named, "explicit")] {
        let jwt = rig.sign(&account);
        let expected = json!({
            "account": account.id, "name": account.claims["name"], "cluster": "main", "cluster_source": source,
            "state": "active", "generation": 1, "observed_generation": 1, "delivery_error": null,
            "issuer": rig.nats.operator.signer.public(), "jwt": jwt, "claims": claims_of(&jwt),
        });
        let shown = rig.api.account(&account.id).await;
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(shown.get(field), Some(value), "{field}");
        }
    }
    rig.api.get(&format!("/v1/accounts/{}", Key::account().public())).await.problem(404, "not_found");
    rig.api.get("/v1/nothing").await.problem(404, "not_found");
}

#[tokio::test]
async fn the_list_pages_through_every_account_once_and_filters() {
    let rig = Rig::start(Setup::plain()).await;
    let accounts = join_all((0..11).map(|n| rig.account(if n < 3 { "red" } else { "blue" }))).await;
    rig.api.suspend(&accounts[0].id).await.delivered();
    rig.api.delete_account(&accounts[10].id).await.delivered();

    let pages = rig.api.pages("/v1/accounts?limit=5", "accounts").await;

    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [5, 5, 2]);
    let listed: BTreeSet<_> = pages.iter().flatten().map(|account| text(&account["account"])).collect();
    let all = accounts.iter().chain([&rig.nats.operator.system]);
    assert_eq!(listed, all.map(|account| account.id.as_str()).collect());
    for (filter, count) in [
        ("name=red", 3),
        ("name=green", 0),
        ("state=suspended", 1),
        ("state=deleted", 1),
        ("name=red&state=active", 2),
        ("cluster=main", 12),
    ] {
        assert_eq!(rig.api.accounts(filter).await.len(), count, "{filter}");
    }
    assert_eq!(rig.api.pages("/v1/accounts?name=red&limit=1", "accounts").await.concat().len(), 3);
    for query in ["state=asleep", "limit=many"] {
        rig.api.get(&format!("/v1/accounts?{query}")).await.problem(400, "malformed");
    }
}

on!(status_names_the_servers_and_keys: three_url);
async fn status_names_the_servers_and_keys(setup: Setup) {
    let rig = Rig::start(setup).await;
    rig.account("orders").await;

    let status = rig.status_when(|status| status["accounts"] == 2).await;

    assert_eq!(status["state"], "ready");
    assert_eq!(status["signing_key"], rig.nats.operator.signer.public());
    assert_eq!(status["system_account"], rig.nats.operator.system.id);
    for field in ["reason", "rotation", "move", "reload_error"] {
        assert_eq!(status.get(field), Some(&Value::Null), "{field}");
    }
    for server in &rig.nats.servers {
        let shown = list(&status["servers"]).iter().find(|shown| shown["name"] == server.name).unwrap();
        assert_eq!(shown["version"], server.monitor("/varz").await["version"]);
        assert_eq!(shown["trusts_signing_key"], true);
    }
    assert_mentions(&rig.api.get("/v1/clusters").await.ok(), "main-2");
    rig.api.get("/v1/clusters/nowhere").await.problem(404, "unknown_cluster");
}

#[tokio::test]
async fn the_audit_trail_says_who_did_what_and_how_it_ended() {
    let mut rig = Rig::prepare(Setup::plain());
    let pusher = rig.ward.add_token("pusher", &["push"]);
    rig.up().await;
    let (account, started) = (Account::named("orders"), now());
    pusher.push(&rig.sign(&account)).await.delivered();
    pusher.push(&Key::operator().sign_jwt(&account.claims)).await.problem(422, "untrusted_issuer");
    rig.api.suspend(&account.id).await.delivered();
    rig.account("another").await;
    rig.ward.restart().await;

    let expected = ["push stored", "push delivered", "push untrusted_issuer", "suspend stored", "suspend delivered"];
    assert_eq!(rig.api.trail(&account.id).await, expected);
    let pages = rig.api.pages("/v1/audit?actor=pusher&limit=2", "entries").await;
    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [2, 1]);
    let entry = &pages[0][0];
    assert!(entry["account"] == account.id && entry["cluster"] == "main" && entry["actor"] == "pusher", "{entry}");
    let time = OffsetDateTime::parse(text(&entry["time"]), &Rfc3339).unwrap();
    assert!((started..=now()).contains(&time.unix_timestamp()));
    for (since, count) in [(started.to_string(), 3), ("2200-01-01T00:00:00Z".to_owned(), 0)] {
        let found = rig.api.get(&format!("/v1/audit?actor=pusher&since={since}")).await.ok();
        assert_eq!(list(&found["entries"]).len(), count, "since {since}");
    }
}

#[tokio::test]
async fn metrics_count_what_happened_and_name_no_account() {
    let rig = Rig::start(Setup::plain()).await;
    rig.api.wait_until_delivered(&rig.nats.operator.system.id).await;
    let counted: [(&str, &[&str]); 8] = [
        ("claimward_pushes_total", &["cluster=main", "outcome=delivered"]),
        ("claimward_pushes_total", &["cluster=main", "outcome=rejected"]),
        ("claimward_acks_total", &["cluster=main", "outcome=confirmed"]),
        ("claimward_delivery_seconds_count", &["cluster=main"]),
        ("claimward_lookups_total", &["cluster=main", "via=http", "outcome=hit"]),
        ("claimward_lookups_total", &["cluster=main", "via=http", "outcome=miss"]),
        ("claimward_revocations_total", &["cluster=main"]),
        ("claimward_resigned_total", &["cluster=main"]),
    ];
    let before = join_all(counted.map(|(family, labels)| rig.ward.metric(family, labels))).await;

    let account = rig.account("orders").await;
    let user = account.user();
    rig.api.revoke(&account.id, &user.id).await.delivered();
    rig.api.suspend(&account.id).await.delivered();
    rig.api.push(&Key::operator().sign_jwt(&account.claims)).await.has_status(422);
    rig.ward.served(&account.id).await;
    rig.ward.lookup(&Key::account().public()).await.has_status(404);

    for ((family, labels), before) in counted.into_iter().zip(before) {
        assert!(rig.ward.metric(family, labels).await > before, "{family} {labels:?} did not rise");
    }
    rig.ward.wait_for_metric("claimward_accounts", &["state=suspended"], 1.0).await;
    rig.ward.wait_for_metric("claimward_accounts", &["state=active"], 1.0).await;
    rig.ward.wait_for_metric("claimward_cluster_writable", &["cluster=main"], 1.0).await;
    let metrics = rig.ward.ops.get("/metrics").await.text;
    assert!(!metrics.contains(&account.id) && !metrics.contains(&user.id));
}

#[tokio::test]
async fn json_logs_are_one_object_a_line() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.flags = vec!["--log-format", "json", "--log-level", "debug"];
    rig.up().await;
    let account = rig.account("orders").await;
    rig.ward.stop().await;

    let log = rig.ward.process.log();

    assert!(log.contains(&account.id));
    for line in log.lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok_and(|entry| entry["level"].is_string()), "{line}");
    }
}

#[tokio::test]
async fn the_committed_openapi_document_matches_the_routes() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.start().await;
    let path = in_repository("docs/openapi.json");

    let served = rig.api.anonymous().get("/openapi.json").await.ok();

    assert!(served["paths"]["/v1/accounts/{key}"]["put"].is_object());
    if std::env::var("UPDATE_DOCS").is_ok_and(|value| value == "1") {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, format!("{served:#}\n")).unwrap();
    }
    let committed: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert!(served == committed, "docs/openapi.json is stale: run this test with UPDATE_DOCS=1");
}
