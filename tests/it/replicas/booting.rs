//! Servers need their sidecars in order to start, and sidecars need the servers in order to catch up.

use std::{fs, time::Duration};

use tokio::time::{Instant, sleep};

use super::pods::*;

on!(long a_replica_has_caught_up_when_it_says_ready: three_url);
async fn a_replica_has_caught_up_when_it_says_ready(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    let account = pods.account(0, "orders").await;
    pods.apis[0].send("PUT", "/v1/logins/app", json!({"account": account.id, "token": true})).await.delivered();
    for is_emptied in [false, true] {
        pods.stop_pod(2).await;
        if is_emptied {
            fs::remove_dir_all(pods.data(2)).unwrap();
        }
        pods.settle().await;
        let (revoked, new) = (account.user(), pods.account(1, "new").await);
        pods.apis[0].revoke(&account.id, &revoked.id).await.delivered();
        pods.apis[1].delete("/v1/logins/app").await.delivered();

        pods.wards[2].start().await;
        assert_eq!(pods.wards[2].served(&account.id).await, pods.apis[0].account(&account.id).await["jwt"]);
        pods.apis[2].get("/v1/logins/app").await.has_status(404);
        pods.nats.launch(2).await;
        assert!(!pods.nats[2].admits(&revoked).await);
        assert!(pods.nats[2].admits(&new.user()).await);
        pods.settle().await;
        pods.wait_until_equal().await;
    }
}

on!(pods_that_start_together_come_up: three_url);
async fn pods_that_start_together_come_up(setup: Setup) {
    pods_come_up_by_themselves(setup, Duration::ZERO).await;
}

on!(long pods_that_start_apart_come_up: three_url);
async fn pods_that_start_apart_come_up(setup: Setup) {
    pods_come_up_by_themselves(setup, Duration::from_secs(15)).await;
}

async fn pods_come_up_by_themselves(setup: Setup, apart: Duration) {
    let mut pods = Pods::prepare(setup);
    boot(&mut pods, apart).await;
    pods.settle().await;
    let storage = json!({"nats": {"limits": {"disk_storage": MIB, "streams": -1, "consumer": -1}}});
    let tenant = Tenant::of(&pods.apis[1].create(json!({"name": "orders", "claims": storage, "user": {}})).await);
    let revoked = pods.apis[2].new_user(&tenant.id).await;
    pods.apis[0].revoke(&tenant.id, &revoked.id).await.delivered();
    let mut client = pods.nats[0].connect(&tenant.user).await;
    client.create_stream("ORDERS", "orders", 3).await;
    client.store("orders", "the first").await;

    (0..3).for_each(|n| pods.kill_pod(n));
    boot(&mut pods, apart).await;
    pods.settle().await;
    pods.wait_until_admitted(&tenant.user).await;
    for server in pods.nats.running() {
        server.wait_until_healthy().await;
        server.connect(&tenant.user).await.assert_first_stored("ORDERS", "the first").await;
    }
    pods.nats.assert_refuses(&revoked).await;
    let mut client = pods.nats[2].connect(&tenant.user).await;
    let last = client.store("orders", "the second").await;
    assert!(last >= 2);
    for server in pods.nats.running() {
        eventually("every server has its copy of the stream", async || {
            let copies = server.monitor(&format!("/jsz?acc={}&streams=true", tenant.id)).await;
            copies["account_details"][0]["stream_detail"][0]["state"]["messages"] == last
        })
        .await;
    }
    // The oldest version can keep a copy up to date while its leader does not hear of it.
    if matches!(setup.version, Version::Newest) {
        eventually("the leader counts both other copies as current", async || {
            let peers = client.request("$JS.API.STREAM.INFO.ORDERS", "").await["cluster"]["replicas"].take();
            peers.as_array().is_some_and(|peers| peers.len() == 2 && peers.iter().all(|peer| peer["current"] == true))
        })
        .await;
    }
    insist(async || pods.apis[2].revoke(&tenant.id, &tenant.user.id).await).await.delivered();
}

/// Each server starts as soon as its own sidecar is ready, whatever the other pods do.
async fn boot(pods: &mut Pods, apart: Duration) {
    let started = Instant::now();
    while pods.nats.running().count() < 3 {
        assert!(started.elapsed() < apart * 2 + PATIENCE, "a sidecar does not get ready");
        for n in 0..3 {
            if !pods.wards[n].process.is_started() && started.elapsed() >= apart * n as u32 {
                pods.launch_replica(n).await;
            } else if !pods.nats[n].process.is_started() && pods.wards[n].ops.answers("/readyz").await {
                pods.nats.launch(n).await;
            }
        }
        sleep(Duration::from_millis(20)).await;
    }
    if matches!(pods.nats.setup.version, Version::Oldest) {
        // That version's own fault.
        pods.nats.wait_for_meta_group().await;
    }
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_replica_that_cannot_read_the_log_keeps_trying_while_the_others_can() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let account = pods.account(0, "orders").await;
    let revoked = account.user();
    pods.stop_pod(2).await;
    pods.settle().await;
    pods.apis[0].revoke(&account.id, &revoked.id).await.delivered();
    // It hears the other replicas, and no answer from JetStream.
    pods.folder.write("deaf.creds", pods.log_account.user_deaf_to(&["_INBOX.claimward.>"]).creds());
    pods.wards[2].config["replication"]["creds_file"] = json!("deaf.creds");

    pods.launch_replica(2).await;

    let is_unready = async || !pods.wards[2].ops.answers("/readyz").await;
    throughout(Duration::from_secs(12), "it does not let its server start on old accounts", is_unready).await;
    pods.wards[2].config["replication"]["creds_file"] = json!("log.creds");
    pods.wards[2].restart().await;
    pods.nats.launch(2).await;
    pods.nats.assert_refuses(&revoked).await;
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_replica_that_was_ready_without_the_log_names_the_streams_that_it_left_dead() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let account = pods.account(0, "orders").await;
    let (revoked, streaming) = (account.user(), Account::named("streaming").with_storage(MIB));
    pods.stop_pod(2).await;
    copy_folder(&pods.data(2), &pods.folder.path("old"));
    pods.start_pod(2).await;
    pods.settle().await;
    pods.apis[0].revoke(&account.id, &revoked.id).await.delivered();
    pods.apis[0].push(&pods.sign(&streaming)).await.delivered();
    pods.nats[2].connect(&streaming.user()).await.create_stream("ORDERS", "orders", 3).await;
    let copy = pods.nats[2].path(&format!("store/jetstream/{}/streams/ORDERS/meta.sum", streaming.id));
    eventually("the server has its copy", async || copy.exists()).await;

    (0..3).for_each(|n| pods.kill_pod(n));
    fs::remove_dir_all(pods.data(2)).unwrap();
    copy_folder(&pods.folder.path("old"), &pods.data(2));
    pods.launch_replica(2).await;
    pods.wards[2].ops.get("/readyz").await.has_status(503);
    pods.wards[2].lookup(&streaming.id).await.has_status(503);
    eventually("it gives up waiting", async || pods.wards[2].ops.answers("/readyz").await).await;
    pods.nats.launch(2).await;
    assert!(!pods.nats[2].admits(&revoked).await);

    for n in 0..2 {
        pods.launch_replica(n).await;
        pods.nats.launch(n).await;
    }
    eventually("the account is let in", async || pods.nats[2].admits(&account.user()).await).await;
    assert!(!pods.nats[2].admits(&revoked).await);
    pods.wards[2].wait_for_metric("claimward_server_restart_needed", &[], 1.0).await;
    assert_mentions(&pods.apis[2].cluster("main").await["warnings"], "main-2 started before");
    pods.nats.restart_server(2).await;
    pods.wards[2].wait_for_metric("claimward_server_restart_needed", &[], 0.0).await;
    pods.nats[2].wait_until_healthy().await;
}
