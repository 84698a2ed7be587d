//! What is promised while pods stop, die, freeze or are cut off.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use rustix::process::Signal;

use super::pods::*;

on!(long writes_go_on_as_far_as_the_pods_allow: three_url);
async fn writes_go_on_as_far_as_the_pods_allow(setup: Setup) {
    let mut pods = Pods::start(setup.impatient()).await;
    let account = pods.insist_on_account(0, "orders").await;
    let [first, second, third, kept] = [(); 4].map(|()| account.user());

    pods.stop_pod(0).await;
    pods.settle().await;
    let receipt = insist(async || pods.apis[1].revoke(&account.id, &first.id).await).await.delivered();
    assert_eq!(receipt["absent"], json!([]));
    pods.start_pod(0).await;
    pods.nats.assert_refuses(&first).await;
    pods.settle().await;

    let mut connected = pods.nats[0].connect(&second).await;
    pods.kill_pod(2);
    pods.settle().await;
    let new = pods.insist_on_account(1, "new").await;
    pods.nats.assert_admits(&new.user()).await;
    let problem = pods.apis[1].revoke(&account.id, &second.id).await.unavailable("undelivered", setup.deadline);
    assert_eq!((&problem["stored"], &problem["absent"]), (&json!(true), &json!(["main-2"])));
    connected.assert_dropped().await;
    let status = pods.status_when(0, |status| replica(status, "main-2")["in_touch"] == false).await;
    assert!(replica(&status, "main-2")["lag"].as_i64() > Some(0), "{status}");
    assert!(pods.wards[0].metric("claimward_replica_lag", &["replica=main-2"]).await > 0.0);
    assert_eq!(pods.wards[0].metric("claimward_replica_in_touch", &[]).await, 2.0);

    pods.start_pod(2).await;
    pods.nats.assert_refuses(&second).await;
    pods.settle().await;
    insist(async || pods.apis[0].revoke(&account.id, &second.id).await).await.delivered();

    // A replica that has never seen the dead server knows of it through the log, and of its being forgotten.
    pods.kill_pod(2);
    pods.wards[1].stop().await;
    std::fs::remove_dir_all(pods.data(1)).unwrap();
    pods.wards[1].start().await;
    pods.settle().await;
    pods.status_when(1, |status| status["absent"] == json!(["main-2"])).await;
    pods.apis[1].revoke(&account.id, &third.id).await.unavailable("undelivered", setup.deadline);
    pods.apis[0].delete("/v1/clusters/main/servers/main-2").await.ok();
    insist(async || pods.apis[1].revoke(&account.id, &third.id).await).await.delivered();

    pods.kill_pod(1);
    pods.apis[0].revoke(&account.id, &kept.id).await.unavailable("no_quorum", setup.deadline);
    pods.apis[0].create(json!({"name": "none"})).await.unavailable("no_quorum", setup.deadline);
    pods.status_when(0, |status| status["writable"] == false).await;
    pods.wards[0].served(&new.id).await;
    pods.wards[0].ops.get("/readyz").await.ok();
    pods.nats.assert_admits(&kept).await;
    pods.nats.assert_refuses(&third).await;

    // The refusals reach the trail once there is a quorum again.
    pods.start_pod(1).await;
    pods.settle().await;
    let contents = pods.wait_until_equal().await;
    let creations = list(&contents["audit"]).iter().filter(|entry| entry["action"] == "create");
    assert_eq!(creations.map(|entry| text(&entry["outcome"])).collect::<Vec<_>>(), ["no_quorum"]);
    pods.nats.assert_admits(&kept).await;
}

on!(long a_silent_replica_beside_a_present_server_is_a_503: three_url);
async fn a_silent_replica_beside_a_present_server_is_a_503(setup: Setup) {
    let pods = Pods::start(setup.impatient()).await;
    let account = pods.insist_on_account(0, "orders").await;
    let user = account.user();
    pods.wards[2].process.signal(Signal::STOP);
    for _ in 0..2 {
        let problem = pods.apis[0].revoke(&account.id, &user.id).await.unavailable("undelivered", setup.deadline);
        assert_mentions(&problem["detail"], "replica main-2");
    }
    pods.apis[1].push(&pods.sign(&Account::named("new"))).await.unavailable("undelivered", setup.deadline);
    assert_mentions(&pods.apis[0].cluster("main").await["reason"], "replica main-2");

    // The replica that made the write has no more to do than the others.
    pods.wards[2].process.signal(Signal::CONT);
    pods.apis[1].wait_until_delivered(&account.id).await;
    pods.nats.assert_refuses(&user).await;
}

#[tokio::test]
async fn every_write_that_waits_for_a_refusing_replica_gets_its_reason() {
    let setup = Setup { deadline: Duration::from_secs(10), ..Setup::three_url(Version::Newest) };
    let pods = Pods::start(setup).await;
    let (holder, mut stand_in) = (pods.holder().await, pods.log_client().await);
    let frozen = (holder + 1) % 3;
    let refusal = json!({"replica": pods.nats[frozen].name, "outcome": {"Err": "it has a reason"}}).to_string();
    stand_in.subscribe("claimward.replicas.ask").await;
    pods.wards[frozen].process.signal(Signal::STOP);

    let refuse = async {
        loop {
            let question = stand_in.receive("claimward.replicas.ask").await;
            stand_in.publish(&question.reply, &refusal).await;
        }
    };
    let pushes = (0..8).map(async |n| pods.apis[holder].push(&pods.sign(&Account::named(&format!("new {n}")))).await);
    let replies = tokio::select! { replies = join_all(pushes) => replies, never = refuse => never };

    for reply in replies {
        assert_mentions(&reply.unavailable("undelivered", setup.deadline)["detail"], "it has a reason");
    }
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn the_others_finish_what_a_dead_replica_has_stored() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest).impatient()).await;
    let account = pods.insist_on_account(0, "orders").await;
    let user = account.user();
    pods.nats.assert_admits(&user).await;
    pods.nats[2].freeze();
    pods.status_when(0, |status| status["absent"] == json!(["main-2"])).await;
    let stored = async || pods.apis[0].revoke(&account.id, &user.id).await.json["stored"] == true;
    eventually("the revocation is stored", stored).await;
    pods.stop_pod(0).await;

    pods.nats[2].wake();
    pods.apis[1].wait_until_delivered(&account.id).await;
    pods.nats.assert_refuses(&user).await;
}

on!(long a_server_that_is_cut_off_takes_no_replica_with_it: three_url);
async fn a_server_that_is_cut_off_takes_no_replica_with_it(setup: Setup) {
    let mut pods = Pods::prepare(Setup { severable: true, ..setup.impatient() });
    // Until the others can be reached, every replica connects to the server that will be cut off.
    let ways: Vec<_> = (0..2).map(|n| Proxy::to(pods.nats[n].port.address())).collect();
    ways.iter().for_each(Proxy::cut);
    let url = format!("{},{},{}", pods.nats[2].url(), ways[0].address(), ways[1].address());
    pods.confine_to(&url);
    pods.up().await;
    ways.iter().for_each(Proxy::mend);
    let account = pods.insist_on_account(2, "orders").await;
    let user = account.user();
    let mut beyond = pods.nats[2].connect(&user).await;

    pods.nats.route_proxies.iter().for_each(Proxy::cut);
    for n in 0..3 {
        pods.status_when(n, |status| status["writable"] == true && status["absent"] == json!(["main-2"])).await;
    }
    let problem = pods.apis[2].revoke(&account.id, &user.id).await.unavailable("undelivered", setup.deadline);
    assert_eq!(problem["absent"], json!(["main-2"]));
    assert!(!pods.nats[0].admits(&user).await);
    beyond.assert_open().await;

    pods.nats.route_proxies.iter().for_each(Proxy::mend);
    beyond.assert_dropped().await;
    insist(async || pods.apis[0].revoke(&account.id, &user.id).await).await.delivered();
}

#[tokio::test]
async fn two_replicas_with_one_name_confirm_nothing() {
    const TWINS: &str = "two replicas are named main-1";
    let mut pods = Pods::start(Setup::three_url(Version::Newest).impatient()).await;
    let account = pods.insist_on_account(0, "orders").await;
    pods.wards[2].config["replication"]["server_name"] = json!("main-1");
    pods.wards[2].restart().await;
    let names_twins = |status: &Value| status["reason"].as_str().is_some_and(|reason| reason.contains(TWINS));
    pods.status_when(1, names_twins).await;
    // Neither the newcomer nor a bystander may be slower to know it.
    for n in [0, 2, 1] {
        let problem = pods.apis[n].revoke(&account.id, "*").await.problem(503, "undelivered");
        assert_mentions(&problem["detail"], TWINS);
    }
    pods.status_when(0, names_twins).await;

    pods.wards[2].config["replication"]["server_name"] = json!("main-2");
    pods.wards[2].restart().await;
    pods.settle().await;
    insist(async || pods.apis[0].revoke(&account.id, "*").await).await.delivered();
}

/// Closing a connection can take a shared subscription's routes away from all who have it, the server included.
#[tokio::test]
async fn only_work_that_is_divided_shares_a_subscription() {
    let pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let mut holders = BTreeMap::<_, usize>::new();
    for server in pods.nats.running() {
        let connz = server.monitor("/connz?subs=detail").await;
        let subscriptions = |connection: &Value| connection["subscriptions_list_detail"].as_array().cloned();
        for subscription in list(&connz["connections"]).iter().filter_map(subscriptions).flatten() {
            let (subject, group) = (text(&subscription["subject"]), subscription["qgroup"].as_str());
            assert!(group.is_some() || subject.starts_with("_INBOX.claimward."), "{subject} is in no group");
            *holders.entry((subject.to_owned(), group.map(str::to_owned))).or_default() += 1;
        }
    }
    assert_eq!(holders.keys().filter(|(subject, _)| subject == "$SYS.SERVER.*.SHUTDOWN").count(), 3);
    for ((subject, _), count) in &holders {
        let is_divided = ["CLAIMS.PACK", "*.CONNECT", "*.DISCONNECT", "CLIENT.AUTH.ERR", "USER.AUTH"]
            .iter()
            .any(|end| subject.ends_with(end));
        assert!(*count == 1 || is_divided, "{count} connections share {subject}");
    }
}
