//! Logins, whichever replica makes, answers or ends them.

use std::time::Duration;

use super::pods::*;

async fn token_login(pods: &Pods, n: usize, name: &str, account: &str) -> Credential {
    let made =
        pods.apis[n].send("PUT", &format!("/v1/logins/{name}"), json!({"account": account, "token": true})).await;
    pods.token(text(&made.delivered()["token"]))
}

on!(a_login_of_one_replica_works_and_ends_through_the_others: three_url, three_config);
async fn a_login_of_one_replica_works_and_ends_through_the_others(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    pods.wait_for_responders().await;
    let tenant = pods.account(0, "orders").await;
    let (ended, kept) =
        (token_login(&pods, 0, "ended", &tenant.id).await, token_login(&pods, 1, "kept", &tenant.id).await);
    let mut guests = Vec::new();
    eventually("each replica has admitted it", async || {
        guests.extend(pods.enter_everywhere(&ended).await);
        let mut all = true;
        for ward in &pods.wards {
            all &= ward.metric("claimward_callouts_total", &["outcome=allowed"]).await > 0.0;
        }
        all
    })
    .await;
    let mut others = pods.enter_everywhere(&kept).await;

    pods.apis[2].delete("/v1/logins/ended").await.delivered();
    for guest in &mut guests {
        assert!(!guest.is_open().await);
    }
    for _ in 0..10 {
        assert!(!pods.admits(&ended).await);
    }
    for guest in &mut others {
        guest.assert_open().await;
    }

    // Without a quorum nothing can change, so logins go on.
    (1..3).for_each(|n| pods.kill_pod(n));
    pods.status_when(0, |status| status["writable"] == false && status["absent"] == json!(["main-1", "main-2"])).await;
    eventually("the last replica answers", async || pods.admits(&kept).await).await;
    assert!(!pods.admits(&ended).await);
}

on!(a_deletion_is_a_503_beside_a_frozen_server_and_is_finished_when_that_wakes: three_config);
async fn a_deletion_is_a_503_beside_a_frozen_server_and_is_finished_when_that_wakes(setup: Setup) {
    let pods = Pods::start(setup.impatient()).await;
    pods.wait_for_responders().await;
    let body = json!({"account": "orders", "token": true});
    let made = insist(async || pods.apis[0].send("PUT", "/v1/logins/app", body.clone()).await).await.delivered();
    let login = pods.token(text(&made["token"]));
    let mut guests = pods.enter_everywhere(&login).await;
    pods.nats[2].freeze();

    // The log may have to elect a leader first.
    eventually("the deletion is stored", async || {
        let reply = pods.apis[0].delete("/v1/logins/app").await;
        reply.has_status(503)["stored"] == true && reply.text.contains("main-2")
    })
    .await;

    pods.nats[2].wake();
    insist(async || pods.apis[1].delete("/v1/logins/app").await).await.delivered();
    assert_all_gone(&mut guests).await;
    for server in pods.nats.running() {
        assert!(login.attempt(server).await.is_err());
    }
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn another_replica_finishes_the_deletion_that_a_stopped_one_began() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest)).await;
    pods.wait_for_responders().await;
    let login = token_login(&pods, 0, "ended", &pods.apis[0].tenant("orders").await.id).await;
    let mut guest = pods.enter_everywhere(&login).await.remove(2);
    pods.nats[2].freeze();
    pods.status_when(0, |status| status["absent"] == json!(["main-2"])).await;
    let is_stored = async || pods.apis[0].delete("/v1/logins/ended").await.json["stored"] == true;
    eventually("the deletion is stored", is_stored).await;
    pods.stop_pod(0).await;

    pods.nats[2].wake();

    eventually("its client is closed", async || !guest.is_open().await).await;
}

on!(an_approval_on_its_way_from_another_replica_is_ended_too: three_url);
async fn an_approval_on_its_way_from_another_replica_is_ended_too(setup: Setup) {
    let mut pods = Pods::prepare(setup);
    let proxy = Proxy::to(pods.wards[0].resolver_port.address());
    pods.nats[0].resolver_url = Some(format!("http://{}/jwt/v1/accounts/", proxy.address()));
    pods.up().await;
    pods.wait_for_responders().await;
    let tenant = pods.apis[0].tenant("orders").await;
    let login = token_login(&pods, 0, "app", &tenant.id).await;

    // The server has the approval, and is still fetching the account.
    proxy.hold_answer(&tenant.id, Duration::from_millis(1500));
    let delete = async {
        proxy.wait_until_holding().await;
        let approved = pods.wards[0].metric("claimward_callouts_total", &["outcome=allowed"]).await > 0.0;
        pods.apis[usize::from(approved)].delete("/v1/logins/app").await.delivered();
    };
    if let (Ok(mut guest), ()) = tokio::join!(login.attempt(&pods.nats[0]), delete) {
        assert!(!guest.is_open().await);
    }
}

#[tokio::test]
async fn a_frozen_replica_without_a_server_is_cut_off_before_a_login_counts_as_ended() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest).impatient()).await;
    let login = json!({"account": pods.insist_on_account(0, "orders").await.id, "token": true});
    insist(async || pods.apis[0].send("PUT", "/v1/logins/app", login.clone()).await).await.delivered();
    pods.nats.stop_server(2).await;
    pods.settle().await;
    let responders = async |pods: &Pods| {
        let mut count = 0;
        for server in pods.nats.running() {
            count += server.monitor("/connz?subs=1").await.to_string().matches("$SYS.REQ.USER.AUTH").count();
        }
        count
    };
    // One slow answer from the log makes a replica without a server step back for a moment.
    let is_steady = async || !happens(A_FEW_POLLS, async || responders(&pods).await != 3).await;
    eventually("all three keep answering logins", is_steady).await;
    pods.wards[2].process.signal(rustix::process::Signal::STOP);
    insist(async || pods.apis[0].delete("/v1/logins/app").await).await.delivered();
    assert_eq!(responders(&pods).await, 2);
}
