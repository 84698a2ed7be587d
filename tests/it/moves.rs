//! A changed URL moves nothing until an administrator confirms it.

use crate::rig::*;

on!(a_second_cluster_gets_nothing_until_the_move_is_confirmed: one_full, one_cache);
async fn a_second_cluster_gets_nothing_until_the_move_is_confirmed(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let second = second_cluster(&rig).await;
    let (by_default, named) = (rig.account("by default").await, Account::named("named"));
    rig.api.push_with(&rig.sign(&named), "?cluster=main").await.delivered();
    let (users, revoked) = ([by_default.user(), named.user()], named.user());
    let mut pushes = second.watch_pushes().await;

    let code = propose(&mut rig, Change::ByReload, &second.url(), "different_cluster").await;
    rig.api.revoke(&named.id, &revoked.id).await.delivered();
    rig.nats.assert_refuses(&revoked).await;
    rig.restart_ward().await;
    let meanwhile = rig.account("meanwhile").await;
    rig.nats.assert_admits(&meanwhile.user()).await;
    confirm(&rig, "not the code", "lock_out").await.problem(409, "wrong_code");

    throughout(A_FEW_POLLS, "nothing is sent", async || pushes.drain().await.is_empty()).await;
    second.assert_refuses(&users[0]).await;
    assert_eq!(rig.api.cluster("main").await["move"]["code"], code);
    rig.ward.wait_for_metric("claimward_move_pending", &[], 1.0).await;
    let mut on_old = rig.nats[0].connect(&users[0]).await;

    confirm(&rig, &code, "lock_out").await.ok();

    rig.settle_as("main", &second).await;
    for user in users.iter().chain([&meanwhile.user()]) {
        eventually("the user works on the new cluster", async || second[0].admits(user).await).await;
        rig.nats.assert_refuses(user).await;
    }
    on_old.assert_dropped().await;
    second.assert_refuses(&revoked).await;
    rig.ward.wait_for_metric("claimward_move_pending", &[], 0.0).await;
    assert_mentions(&rig.api.get("/v1/audit?actor=admin").await.ok(), "\"move\"");

    rig.ward.restart().await;
    rig.nats.restart().await;
    rig.settle_as("main", &second).await;
    assert!(rig.api.cluster("main").await["move"].is_null());
    rig.nats.assert_refuses(&users[0]).await;
    second.assert_admits(&users[0]).await;
}

on!(leaving_the_old_cluster_lets_credentials_work_on_both: one_full);
async fn leaving_the_old_cluster_lets_credentials_work_on_both(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let second = second_cluster(&rig).await;
    let user = rig.account("orders").await.user();
    let code = propose(&mut rig, Change::WhileDown, &second.url(), "different_cluster").await;
    second.assert_refuses(&user).await;

    confirm(&rig, &code, "leave").await.ok();

    eventually("the user works on the new cluster", async || second[0].admits(&user).await).await;
    rig.nats.assert_admits(&user).await;
    rig.settle_as("main", &second).await;
    let later = rig.account("later").await;
    second.assert_admits(&later.user()).await;
    rig.nats.assert_refuses(&later.user()).await;
}

#[tokio::test]
async fn an_outdated_code_is_refused_and_the_old_url_cancels_the_move() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let second = second_cluster(&rig).await;
    let alias = Proxy::to(second[0].port.address());
    let user = rig.account("orders").await.user();
    let outdated = propose(&mut rig, Change::ByReload, &second.url(), "different_cluster").await;

    let code = propose(&mut rig, Change::ByReload, &format!("nats://{}", alias.address()), "different_cluster").await;
    confirm(&rig, &outdated, "leave").await.problem(409, "wrong_code");

    Change::ByReload.apply(&mut rig, |rig| rig.set("url", &rig.nats.url())).await;
    rig.status_when(|status| status["move"].is_null() && status["state"] == "ready").await;
    confirm(&rig, &code, "leave").await.problem(409, "wrong_code");
    rig.nats.assert_admits(&user).await;
    second.assert_refuses(&user).await;
}

on!(another_name_for_the_same_cluster_still_needs_confirming: one_full);
async fn another_name_for_the_same_cluster_still_needs_confirming(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let alias = Proxy::to(rig.nats[0].port.address());
    let user = rig.account("orders").await.user();
    let mut client = rig.nats[0].connect(&user).await;

    let code = propose(&mut rig, Change::ByReload, &format!("nats://{}", alias.address()), "same_cluster").await;
    confirm(&rig, &code, "lock_out").await.problem(409, "same_cluster");
    assert_eq!(rig.api.cluster("main").await["state"], "move_pending");
    confirm(&rig, &code, "leave").await.ok();

    let status = rig.status_when(|status| status["state"] == "ready").await;
    assert_mentions(&status["url"], &alias.address());
    rig.account("later").await;
    client.assert_open().await;
}

#[tokio::test]
async fn an_old_cluster_that_cannot_be_reached_cannot_be_locked_out() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest).impatient()).await;
    let second = second_cluster(&rig).await;
    let user = rig.account("orders").await.user();
    rig.nats.stop().await;

    let code = propose(&mut rig, Change::WhileDown, &second.url(), "unknown").await;

    confirm(&rig, &code, "lock_out").await.problem(409, "cannot_lock_out");
    second.assert_refuses(&user).await;
    confirm(&rig, &code, "leave").await.ok();
    eventually("the user works on the new cluster", async || second[0].admits(&user).await).await;
}

#[tokio::test]
async fn an_old_cluster_that_looks_accounts_up_here_cannot_be_locked_out() {
    let mut rig = Rig::start(Setup::plain()).await;
    let second = second_cluster(&rig).await;
    let user = rig.account("orders").await.user();

    let code = propose(&mut rig, Change::ByReload, &second.url(), "different_cluster").await;

    confirm(&rig, &code, "lock_out").await.problem(409, "cannot_lock_out");
    rig.nats.assert_admits(&user).await;
}

#[tokio::test]
async fn the_order_and_case_of_urls_are_no_move() {
    let mut rig = Rig::start(Setup::three_url(Version::Newest)).await;
    rig.account("orders").await;
    let reversed: Vec<_> = rig.nats.servers.iter().rev().map(Server::url).collect();

    Change::WhileDown.apply(&mut rig, |rig| rig.set("url", &reversed.join(",").to_uppercase())).await;

    rig.settle().await;
    let status = rig.api.cluster("main").await;
    assert!(status["move"].is_null() && status["state"] == "ready", "{status}");
}

/// Another running cluster of the same operator, which claimward's configuration does not name.
async fn second_cluster(rig: &Rig) -> Cluster {
    let setup = Setup { resolver: Resolver::Full, ..rig.nats.setup };
    let mut cluster = Cluster::new(&rig.folder, "second", setup, rig.nats.operator.clone(), String::new());
    cluster.start().await;
    cluster
}

/// Configures the URL, waits for the pending move and its evidence, and returns its code.
async fn propose(rig: &mut Rig, change: Change, url: &str, evidence: &str) -> String {
    change.apply(rig, |rig| rig.set("url", url)).await;
    let pending = |status: &Value| status["move"]["to"] == url && status["move"]["evidence"] == evidence;
    let status = rig.status_when(|status| pending(status) && status["state"] == "move_pending").await;
    assert_eq!(status["move"]["from"], rig.nats.url());
    text(&status["move"]["code"]).to_owned()
}

async fn confirm(rig: &Rig, code: &str, old_cluster: &str) -> Reply {
    rig.api.post("/v1/clusters/main/move", json!({"code": code, "old_cluster": old_cluster})).await
}
