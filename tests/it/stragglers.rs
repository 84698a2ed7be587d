//! Older JWTs, keys and answers that come back after a later change.

use crate::rig::*;

on!(a_push_that_is_stuck_in_an_abandoned_connection_lifts_no_revocation: one_url);
async fn a_push_that_is_stuck_in_an_abandoned_connection_lifts_no_revocation(setup: Setup) {
    let mut rig = Rig::prepare(setup.impatient());
    let link = Proxy::to(rig.nats[0].port.address());
    rig.set("url", &format!("nats://{}", link.address()));
    rig.up().await;
    let account = rig.account("orders").await;
    let user = account.user();
    let mut client = rig.nats[0].connect(&user).await;
    let ours = async || {
        let connections = rig.nats[0].monitor("/connz").await;
        list(&connections["connections"]).iter().filter(|connection| connection["name"] == "claimward").count()
    };
    link.stall();
    // Its first push stays in the proxy, and it is delivered over a new connection.
    rig.push(&account).await;
    eventually("it is revoked", async || rig.api.revoke(&account.id, &user.id).await.status == 200).await;
    client.assert_dropped().await;

    assert_eq!(ours().await, 1, "the abandoned connection is still open");
    link.release();
    throughout(A_FEW_POLLS, "the user stays out", async || !rig.nats[0].admits(&user).await).await;
}

#[tokio::test]
async fn an_earlier_served_jwt_cannot_undo_a_later_edit() {
    let rig = Rig::start(Setup::plain()).await;
    let account = rig.account("orders").await;
    // Each is signed a second later than the last, so the served JWT's `iat` runs ahead of the clock.
    for _ in 0..30 {
        rig.api.revoke(&account.id, &Key::user().public()).await.delivered();
    }
    let earlier = rig.stored(&account.id).await;
    rig.api.patch(&account.id, json!({"nats": {"signing_keys": []}})).await.delivered();

    rig.api.push(&earlier).await.problem(409, "stale");

    rig.nats.assert_refuses(&account.user()).await;
}

#[tokio::test]
async fn a_change_signed_with_a_key_that_never_came_is_signed_again_when_the_rotation_is_called_off() {
    let mut rig = Rig::start(Setup::plain()).await;
    let account = rig.account("orders").await;
    let (user, before) = (account.user(), rig.nats.operator.clone());
    rig.ward.stop().await;
    rig.nats.operator.rotate();
    rig.nats.write_files();
    rig.ward.start().await;
    rig.settle().await;
    rig.api.revoke(&account.id, &user.id).await.problem(503, "signing_key_untrusted");

    rig.nats.operator.signer = before.signer;
    rig.nats.write_files();

    rig.api.wait_until_delivered(&account.id).await;
    rig.nats.assert_refuses(&user).await;
    rig.nats.assert_admits(&account.user()).await;
}

#[tokio::test]
async fn a_replay_does_not_vouch_for_credentials_that_no_longer_work() {
    let rig = Rig::start(Setup::plain()).await;
    let create = async || Reply::to(rig.api.creation("once", &json!({"name": "orders", "user": {}}))).await;
    let tenant = Tenant::of(&create().await);

    rig.api.suspend(&tenant.id).await.delivered();
    create().await.problem(409, "suspended");
    rig.api.resume(&tenant.id).await.delivered();
    create().await.created();
    rig.api.revoke(&tenant.id, &tenant.user.id).await.delivered();
    assert_mentions(&create().await.problem(422, "invalid_claims")["detail"], "revoked");
}

on!(a_replay_waits_for_a_change_that_a_server_lacks: three_url);
async fn a_replay_waits_for_a_change_that_a_server_lacks(setup: Setup) {
    let mut rig = Rig::prepare(setup.impatient());
    // Keeps claimward's own connection off the server that will freeze.
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let create = async || Reply::to(rig.api.creation("once", &json!({"name": "orders", "user": {}}))).await;
    let tenant = Tenant::of(&create().await);
    rig.api.suspend(&tenant.id).await.delivered();
    rig.nats[2].freeze();
    rig.api.resume(&tenant.id).await.problem(503, "undelivered");

    let problem = create().await.problem(503, "undelivered");

    assert_mentions(&problem["detail"], "main-2");
    assert_eq!(problem["user"], Value::Null);
    rig.nats[2].wake();
    rig.api.wait_until_delivered(&tenant.id).await;
    let replayed = Tenant::of(&create().await);
    assert_eq!([&replayed.id, &replayed.user.id], [&tenant.id, &tenant.user.id]);
    rig.nats.assert_admits(&replayed.user).await;
}

#[tokio::test]
async fn no_user_is_issued_that_a_server_would_turn_away() {
    let rig = Rig::start(Setup::plain()).await;
    let tenant = rig.api.tenant("orders").await;
    let allowing = |count| json!({"permissions": {"pub": {"allow": (0..count).map(|n| format!("orders.region-{n:04}.created")).collect::<Vec<_>>()}}});

    rig.api.issue(&tenant.id, allowing(100)).await.problem(413, "too_large");
    rig.api.create(json!({"name": "long", "user": allowing(100)})).await.problem(413, "too_large");
    rig.api
        .create(json!({"name": "none", "claims": {"nats": {"limits": {"conn": -2}}}, "user": {}}))
        .await
        .problem(422, "invalid_claims");
    rig.nats.assert_admits(&User::issued(&rig.api.issue(&tenant.id, allowing(70)).await.created())).await;
}

#[tokio::test]
async fn lookups_of_a_missing_exporter_do_not_hold_up_its_importer() {
    let rig = Rig::start(Setup::plain()).await;
    let (mut account, missing) = (Account::named("orders"), Key::account().public());
    account.claims["nats"]["imports"] = json!([{"subject": "prices", "type": "stream", "account": missing}]);
    rig.push(&account).await.delivered();
    let user = account.user();
    let mut client = rig.nats[0].connect(&user).await;

    tokio::select! {
        () = eventually("never", async || rig.ward.lookup(&missing).await.status != 404) => unreachable!(),
        reply = rig.api.revoke(&account.id, &user.id) => drop(reply.delivered()),
    }

    client.assert_dropped().await;
}

#[tokio::test]
async fn the_payload_limit_is_remembered_while_the_servers_are_away() {
    let mut rig = Rig::start(Setup { max_payload: 4096, ..Setup::plain().impatient() }).await;
    let mut account = rig.account("orders").await;
    rig.nats.servers[0].kill();
    rig.ward.restart().await;

    account.revise().claims["nats"]["description"] = json!("x".repeat(4000));

    rig.push(&account).await.problem(413, "too_large");
}

#[tokio::test]
async fn a_cluster_is_not_removed_before_its_deletions_are_delivered() {
    let mut rig = Rig::prepare(Setup::plain());
    let mut other = rig.add_cluster("other", Setup::one_full(Version::Newest).impatient());
    rig.up().await;
    other.start().await;
    rig.settle_as("other", &other).await;
    let account = Account::named("orders");
    rig.api.push_with(&other.operator.sign(&account), "?cluster=other").await.delivered();
    other.stop().await;
    rig.api.delete_account(&account.id).await.problem(503, "cluster_unavailable");

    rig.ward.unset("/clusters", "other");
    rig.ward.reload();

    rig.status_when(|status| status["reload_error"].as_str().is_some_and(|error| error.contains("1 deletions"))).await;
    other.start().await;
    eventually("the cluster is removed", async || rig.api.get("/v1/clusters/other").await.status == 404).await;
    other.assert_refuses(&account.user()).await;
}
