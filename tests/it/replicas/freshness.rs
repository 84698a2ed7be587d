//! A replica that may have missed a change admits no tenant's user.

use super::pods::*;

/// The third pod reaches the others only through proxies: its server by the routes, and its replica by the one returned.
async fn severable_pods(setup: Setup) -> (Pods, Proxy) {
    let mut pods = Pods::prepare(Setup { severable: true, ..setup.impatient() });
    let way = Proxy::to(pods.nats[0].port.address());
    // The log remembers one URL for all, and the third server cannot be reached through it.
    pods.confine_to(&format!("nats://{}", way.address()));
    pods.up().await;
    (pods, way)
}

on!(a_pod_that_starts_cut_off_admits_no_tenants_user: three_url);
async fn a_pod_that_starts_cut_off_admits_no_tenants_user(setup: Setup) {
    let (mut pods, _way) = severable_pods(setup).await;
    let account = pods.insist_on_account(0, "orders").await;
    let (revoked, kept) = (account.user(), account.user());
    pods.stop_pod(2).await;
    pods.settle().await;
    insist(async || pods.apis[0].revoke(&account.id, &revoked.id).await).await.delivered();

    pods.nats.route_proxies.iter().for_each(Proxy::cut);
    let config = pods.wards[2].config.clone();
    // Its replica hears nothing in the log's account.
    pods.folder.write("mute.creds", pods.log_account.user_deaf_to(&[">"]).creds());
    pods.wards[2].config["replication"]["creds_file"] = json!("mute.creds");
    pods.start_pod(2).await;

    assert!(!pods.nats[2].admits(&revoked).await);
    assert!(!pods.nats[2].admits(&kept).await);
    assert_mentions(&pods.apis[2].cluster("main").await["warnings"], "has not shown that it is current");
    pods.wards[2].config = config;
    pods.wards[2].reload();
    pods.nats.route_proxies.iter().for_each(Proxy::mend);
    eventually("the account is let in", async || pods.nats[2].admits(&kept).await).await;
    pods.nats.assert_refuses(&revoked).await;
    assert_eq!(pods.apis[0].account(&account.id).await["state"], "active");
}

on!(long a_server_that_starts_without_its_routes_counts_again: three_url);
async fn a_server_that_starts_without_its_routes_counts_again(setup: Setup) {
    let (mut pods, _way) = severable_pods(setup).await;
    let account = pods.insist_on_account(0, "orders").await;
    let user = account.user();
    pods.nats.stop_server(2).await;
    pods.settle().await;

    // Its replica follows the log all along, so the server has every account and no way to hear of a change.
    pods.nats.route_proxies.iter().for_each(Proxy::cut);
    pods.nats.launch(2).await;
    eventually("it admits the user", async || pods.nats[2].admits(&user).await).await;
    let mut client = pods.nats[2].connect(&user).await;

    let problem = pods.apis[0].revoke(&account.id, &user.id).await.problem(503, "undelivered");
    assert_mentions(&problem["detail"], "main-2");
    pods.nats.route_proxies.iter().for_each(Proxy::mend);
    client.assert_dropped().await;
    insist(async || pods.apis[0].revoke(&account.id, &user.id).await).await.delivered();
}

on!(without_a_log_a_majority_of_replicas_shows_that_one_is_current: three_url);
async fn without_a_log_a_majority_of_replicas_shows_that_one_is_current(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    let tenant = pods.apis[0].tenant("orders").await;
    let revoked = pods.apis[0].new_user(&tenant.id).await;
    pods.apis[0].revoke(&tenant.id, &revoked.id).await.delivered();
    pods.wait_until_equal().await;
    pods.log_client().await.delete_stream(STREAM).await;
    (0..3).for_each(|n| pods.kill_pod(n));

    pods.launch_replica(2).await;
    pods.nats.launch(2).await;
    assert!(!pods.nats[2].admits(&tenant.user).await);
    pods.launch_replica(1).await;
    pods.nats.launch(1).await;

    pods.wait_until_admitted(&tenant.user).await;
    pods.nats.assert_refuses(&revoked).await;
}

on!(long replicas_follow_the_log_under_a_small_max_request_batch: three_url);
async fn replicas_follow_the_log_under_a_small_max_request_batch(setup: Setup) {
    let mut pods = Pods::prepare(setup);
    pods.nats.jetstream_config = "limits { max_request_batch: 2 }".into();
    pods.up().await;

    let tenant = pods.apis[0].tenant("orders").await;

    pods.apis[2].revoke(&tenant.id, &tenant.user.id).await.delivered();
    pods.nats.assert_refuses(&tenant.user).await;
}
