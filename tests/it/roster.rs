//! Servers that leave, die and return.

use crate::rig::*;

on!(a_server_that_stops_or_restarts_does_not_fail_the_next_write: three_url);
async fn a_server_that_stops_or_restarts_does_not_fail_the_next_write(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;

    // One of these is the server that claimward is connected to.
    for n in 0..3 {
        rig.nats.restart_server(n).await;
        rig.push(account.revise()).await.delivered();
    }
    rig.settle().await;
    rig.nats.stop_server(2).await;
    let receipt = rig.push(account.revise()).await.delivered();

    assert_eq!(list(&receipt["servers"]).len(), 2);
    assert_eq!(receipt["absent"], json!([]));
}

on!(a_server_that_leaves_by_lame_duck_does_not_fail_the_next_write: three_url);
async fn a_server_that_leaves_by_lame_duck_does_not_fail_the_next_write(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let mut account = rig.account("orders").await;

    // First a peer, then the server that claimward is connected to.
    for (n, remaining) in [(2, 2), (0, 1)] {
        // Without a client it would exit at once, perhaps before a busy peer has read its announcement.
        let _client = rig.nats[n].connect(&account.user()).await;
        rig.nats[n].leave_by_lame_duck().await;
        let receipt = rig.push(account.revise()).await.delivered();
        assert_eq!(list(&receipt["servers"]).len(), remaining);
        assert_eq!(receipt["absent"], json!([]));
    }
}

on!(claimward_reconnects_after_many_restarts: one_url);
async fn claimward_reconnects_after_many_restarts(setup: Setup) {
    let mut rig = Rig::start(setup).await;

    for round in 0..12 {
        if round % 3 == 0 {
            rig.nats[0].kill();
        } else {
            rig.nats[0].stop().await;
        }
        rig.nats.start().await;
        let account = rig.account("after a restart").await;
        rig.nats.assert_admits(&account.user()).await;
    }
}

on!(a_killed_server_fails_updates_but_not_new_accounts_until_it_returns: three_url, three_full, three_cache);
async fn a_killed_server_fails_updates_but_not_new_accounts_until_it_returns(setup: Setup) {
    let setup = setup.impatient();
    let mut rig = Rig::start(setup).await;
    let mut old = rig.account("old").await;
    let user = old.user();
    rig.nats.assert_admits(&user).await;
    rig.nats[2].kill();
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;

    let new = Account::named("new");
    assert_eq!(rig.push(&new).await.delivered()["absent"], json!(["main-2"]));
    let problem = rig.push(old.revise_revoking(&user)).await.unavailable("undelivered", setup.deadline);

    assert_mentions(&problem["detail"], "main-2");
    assert_eq!(problem["absent"], json!(["main-2"]));
    rig.nats.assert_refuses(&user).await;
    assert_eq!(rig.ward.metric("claimward_servers", &["state=absent"]).await, 1.0);
    assert_eq!(rig.ward.metric("claimward_servers", &["state=present"]).await, 2.0);

    rig.nats.start_server(2).await;
    rig.api.wait_until_delivered(&old.id).await;
    rig.nats.assert_refuses(&user).await;
    eventually("the server has the new account", async || rig.nats[2].admits(&new.user()).await).await;
    rig.push(&old).await.delivered();
}

on!(an_absent_server_is_remembered_across_restarts_until_it_is_forgotten: three_url);
async fn an_absent_server_is_remembered_across_restarts_until_it_is_forgotten(setup: Setup) {
    let setup = setup.impatient();
    let mut rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    rig.ward.stop().await;
    rig.nats[2].kill();
    rig.ward.start().await;
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;
    rig.push(account.revise()).await.unavailable("undelivered", setup.deadline);

    rig.api.delete("/v1/clusters/main/servers/main-1").await.problem(409, "server_present");
    rig.api.delete("/v1/clusters/main/servers/unknown").await.problem(404, "not_found");
    let status = rig.api.delete("/v1/clusters/main/servers/main-2").await.ok();

    assert_eq!(status["absent"], json!([]));
    rig.api.wait_until_delivered(&account.id).await;
    rig.push(account.revise()).await.delivered();
    assert_mentions(&rig.api.get("/v1/audit?actor=admin").await.ok(), "forget_server");
}

#[tokio::test]
async fn an_absent_server_is_forgotten_after_the_configured_time() {
    let mut rig = Rig::prepare(Setup::three_url(Version::Newest).impatient());
    rig.set("forget_after", "8s");
    rig.up().await;
    let mut account = rig.account("orders").await;

    rig.nats[2].kill();
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;
    rig.status_when(|status| status["absent"] == json!([])).await;

    assert_eq!(list(&rig.push(account.revise()).await.delivered()["servers"]).len(), 2);
}
