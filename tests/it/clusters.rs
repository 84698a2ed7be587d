//! Several clusters in one process, and the guard on removing one.

use std::cell::Cell;

use crate::rig::*;

on!(each_cluster_has_its_own_operator_path_and_accounts: one_url);
async fn each_cluster_has_its_own_operator_path_and_accounts(setup: Setup) {
    let (rig, edge) = with_edge(Rig::prepare(setup)).await;
    let (at_home, mut away) = (rig.account("at home").await, Account::named("away"));

    rig.api.push_with(&rig.sign(&away), "?cluster=edge").await.problem(422, "untrusted_issuer");
    rig.api.push_with(&edge.operator.sign(&away), "?cluster=edge").await.delivered();
    let created = Tenant::of(&rig.api.create(json!({"name": "created", "cluster": "edge", "user": {}})).await);

    for user in [away.user(), created.user] {
        edge.assert_admits(&user).await;
        rig.nats.assert_refuses(&user).await;
    }
    edge.assert_refuses(&at_home.user()).await;
    rig.ward.lookup(&away.id).await.has_status(404);
    rig.ward.lookup_in("edge", &at_home.id).await.has_status(404);
    assert_eq!(rig.ward.resolver.get("/clusters/edge/jwt/v1/operator").await.text, edge.operator.jwt());
    assert_eq!(rig.api.accounts("cluster=edge").await.len(), 3);

    assert_eq!(rig.api.push(&edge.operator.sign(away.revise())).await.delivered()["cluster"], "edge");
    let stored = edge.operator.sign(&away);
    rig.api.push_with(&rig.sign(away.revise()), "?cluster=main").await.problem(409, "bound_elsewhere");
    assert_eq!(rig.ward.lookup_in("edge", &away.id).await.text, stored);
    rig.ward.lookup(&away.id).await.has_status(404);
}

#[tokio::test]
async fn two_clusters_can_share_an_operator_and_its_system_account() {
    let mut rig = Rig::prepare(Setup::plain());
    let mut edge = rig.add_cluster("edge", Setup::plain());
    edge.operator = rig.nats.operator.clone();
    edge.write_files();
    rig.up().await;
    edge.start().await;
    rig.settle_as("edge", &edge).await;
    let account = Account::named("away");

    rig.api.push_with(&rig.sign(&account), "?cluster=edge").await.delivered();

    edge.assert_admits(&account.user()).await;
    rig.nats.assert_refuses(&account.user()).await;
}

#[tokio::test]
async fn a_cluster_that_is_down_does_not_hold_up_another() {
    let (rig, edge) = with_edge(Rig::prepare(Setup::plain())).await;
    let (stuck, answered) = (Account::named("stuck"), Cell::new(false));
    edge[0].freeze();

    let on_edge = async {
        rig.api.push_with(&edge.operator.sign(&stuck), "?cluster=edge").await;
        answered.set(true);
    };
    tokio::join!(on_edge, async {
        rig.api.get_when(&format!("/v1/accounts/{}", stuck.id), |_| true).await;
        for _ in 0..10 {
            rig.nats.assert_admits(&rig.account("unhindered").await.user()).await;
        }
        assert!(!answered.get(), "the writes to main waited for the one to edge");
        edge[0].wake();
    });
}

#[tokio::test]
async fn a_cluster_added_by_reload_is_unwritable_alone_until_its_servers_start() {
    let mut rig = Rig::start(Setup::plain()).await;
    let mut edge = rig.add_cluster("edge", Setup::plain());

    rig.ward.reload();

    rig.api.cluster_when("edge", |status| status["state"] == "unavailable").await;
    let writes = rig.ward.ops.get("/readyz/writes").await;
    assert!(writes.status == 503 && writes.text.contains("edge"), "{writes}");
    rig.account("unhindered").await;
    edge.start().await;
    eventually("every cluster is writable", async || rig.ward.ops.answers("/readyz/writes").await).await;
}

#[tokio::test]
async fn a_token_limited_to_a_cluster_reaches_no_other() {
    let mut rig = Rig::prepare(Setup::plain());
    let limited = rig.ward.add_token("limited", &["admin"]);
    rig.ward.tokens()[1]["clusters"] = json!(["edge"]);
    let (rig, edge) = with_edge(rig).await;
    let mut account = rig.account("at home").await;
    let (id, user) = (account.id.clone(), account.user());

    for reply in [
        limited.push(&rig.sign(account.revise())).await,
        limited.push(&rig.sign(&Account::named("new"))).await,
        limited.create(json!({"name": "new"})).await,
        limited.get(&format!("/v1/accounts/{id}")).await,
        limited.get(&format!("/v1/accounts/{id}/users")).await,
        limited.get(&format!("/jwt/v1/accounts/{id}")).await,
        limited.get("/v1/clusters/main").await,
        limited.issue(&id, json!({})).await,
        limited.post("/v1/revocations", json!({"jwt": user.jwt})).await,
        limited.suspend(&id).await,
        limited.delete_account(&id).await,
    ] {
        reply.problem(403, "forbidden");
    }

    let away = Account::named("away");
    limited.push_with(&edge.operator.sign(&away), "?cluster=edge").await.delivered();
    for path in ["/v1/accounts", "/v1/audit"] {
        let listed = limited.get(path).await.ok().to_string();
        assert!(listed.contains(&away.id) && !listed.contains(&rig.nats.operator.system.id), "{listed}");
    }
    let trail = limited.get("/v1/audit").await.ok();
    assert!(list(&trail["entries"]).iter().all(|entry| entry["actor"] != "admin"), "{trail}");
    assert!(!limited.get("/v1/clusters").await.ok().to_string().contains("main-0"));
}

#[tokio::test]
async fn changing_the_default_cluster_breaks_no_lookup() {
    for change in [Change::ByReload, Change::WhileDown] {
        let (mut rig, edge) = with_edge(Rig::prepare(Setup::plain())).await;
        let mut old = rig.account("old").await;

        let new = make_edge_the_default(&mut rig, &edge, change).await;

        rig.down().await;
        rig.up().await;
        rig.nats.assert_admits(&old.user()).await;
        edge.assert_admits(&new.user()).await;
        rig.ward.lookup(&new.id).await.has_status(404);
        assert_eq!(rig.ward.resolver.get("/jwt/v1/operator").await.text, rig.nats.operator.jwt());
        assert_eq!(rig.push(old.revise()).await.delivered()["cluster"], "main");
    }
}

#[tokio::test]
async fn a_cluster_cannot_be_removed_while_accounts_name_it() {
    let (rig, edge) = with_edge(Rig::prepare(Setup::plain())).await;
    let account = Account::named("named");
    rig.api.push_with(&edge.operator.sign(&account), "?cluster=edge").await.delivered();

    assert_removal_waits_for(account, rig, edge).await;
}

#[tokio::test]
async fn a_cluster_cannot_be_removed_while_accounts_have_it_by_default() {
    let (mut rig, edge) = with_edge(Rig::prepare(Setup::plain())).await;
    let account = make_edge_the_default(&mut rig, &edge, Change::ByReload).await;
    rig.ward.config["default_cluster"] = json!("main");

    assert_removal_waits_for(account, rig, edge).await;
}

async fn assert_removal_waits_for(mut account: Account, mut rig: Rig, edge: Cluster) {
    let remove = |rig: &mut Rig| rig.ward.unset("/clusters", "edge");

    Change::ByReload.apply(&mut rig, remove).await;
    let status = rig.api.cluster_when("edge", |status| status["reload_error"].is_string()).await;
    assert_mentions(&status["reload_error"], "edge");
    assert!(text(&status["reload_error"]).split(|c: char| !c.is_alphanumeric()).any(|word| word == "1"), "{status}");
    rig.api.push(&edge.operator.sign(account.revise())).await.delivered();

    rig.restart_ward().await;
    assert_eq!(rig.api.cluster("edge").await["state"], "removal_blocked");
    edge.assert_admits(&account.user()).await;
    rig.api.push(&edge.operator.sign(account.revise())).await.problem(503, "removal_blocked");
    rig.account("unhindered").await;

    Change::ByReload.apply(&mut rig, |rig| rig.ward.config["clusters"]["edge"] = edge.config()).await;
    rig.settle_as("edge", &edge).await;
    rig.api.delete_account(&account.id).await.delivered();
    Change::ByReload.apply(&mut rig, remove).await;
    eventually("the cluster is gone", async || rig.api.get("/v1/clusters/edge").await.status == 404).await;
    rig.restart_ward().await;
    rig.api.get("/v1/clusters/edge").await.problem(404, "unknown_cluster");
}

/// Returns an account that went there by default.
async fn make_edge_the_default(rig: &mut Rig, edge: &Cluster, change: Change) -> Account {
    change.apply(rig, |rig| rig.ward.config["default_cluster"] = json!("edge")).await;
    let account = Account::named("new");
    let jwt = edge.operator.sign(&account);
    eventually("new accounts go to edge", async || rig.api.push(&jwt).await.status == 200).await;
    let shown = rig.api.account(&account.id).await;
    assert_eq!([&shown["cluster"], &shown["cluster_source"]], ["edge", "default"]);
    account
}

async fn with_edge(mut rig: Rig) -> (Rig, Cluster) {
    let mut edge = rig.add_cluster("edge", rig.nats.setup);
    rig.up().await;
    edge.start().await;
    rig.settle_as("edge", &edge).await;
    (rig, edge)
}
