//! Bans, limits, edits and denials of one person whose logins all three replicas answer.

use std::cell::Cell;

use futures_util::future::join_all;

use super::pods::*;

async fn with_issuer(setup: Setup) -> (Pods, Provider, String) {
    let (pods, provider) = (Pods::start(setup).await, Provider::start(None).await);
    pods.wait_for_responders().await;
    let account = pods.account(0, "orders").await.id;
    pods.apis[1].send("PUT", "/v1/issuers/corp", provider.issuer_for_ops(&account)).await.delivered();
    (pods, provider, account)
}

/// Until each replica has answered it.
async fn enter_through_all(pods: &Pods, credential: &Credential) -> Vec<Guest> {
    let counts = async || {
        join_all(pods.wards.iter().map(|ward| ward.metric("claimward_callouts_total", &["outcome=allowed"]))).await
    };
    let (before, mut guests) = (counts().await, Vec::new());
    eventually("each replica has admitted it", async || {
        guests.extend(pods.enter_everywhere(credential).await);
        counts().await.iter().zip(&before).all(|(now, before)| now > before)
    })
    .await;
    guests
}

on!(one_of_two_people_is_banned_while_logging_in_and_the_other_never_notices: three_url, three_config);
async fn one_of_two_people_is_banned_while_logging_in_and_the_other_never_notices(setup: Setup) {
    let (mut pods, provider, account) = with_issuer(setup).await;
    let [alice, bob] = ["alice", "bob"].map(|sub| pods.bearing(&provider, colleague(sub)));
    let (mut banned, mut others) = (enter_through_all(&pods, &alice).await, enter_through_all(&pods, &bob).await);
    let (is_confirmed, logins) = (Cell::new(false), Cell::new(0));
    let keep_logging_in = async |server: &Server| {
        let (mut own, mut others) = (Vec::new(), Vec::new());
        while !is_confirmed.get() {
            own.extend(alice.attempt(server).await);
            others.push(bob.enter(server).await);
            logins.set(logins.get() + 1);
        }
        (own, others)
    };
    let ban = async {
        eventually("they are logging in", async || logins.get() > 12).await;
        pods.apis[2].send("PUT", "/v1/bans/dismissed", json!({"issuer": "corp", "subject": "alice"})).await.delivered();
        is_confirmed.set(true);
    };

    let (entered, ()) =
        tokio::join!(join_all(pods.nats.running().chain(pods.nats.running()).map(keep_logging_in)), ban);

    for (own, theirs) in entered {
        banned.extend(own);
        others.extend(theirs);
    }
    assert_all_gone(&mut banned).await;
    for server in pods.nats.servers.iter().cycle().take(30) {
        assert!(alice.clone().at_address(7).attempt(server).await.is_err());
    }
    let denials = pods.apis[0].get("/v1/denials?identity=issuer/corp/alice&limit=30").await.ok();
    assert_eq!(
        (column(&denials["denials"], "reason"), column(&denials["denials"], "address")),
        (vec!["banned"; 30], vec!["127.0.0.8"; 30])
    );

    // Each replica knows the claims of only those that it has admitted.
    let mut demoted = enter_through_all(&pods, &pods.bearing(&provider, colleague("carol"))).await;
    let rules = json!([{"match": {"sub": "carol"}, "account": account, "grants": []}, {"match": {"team": "ops"}, "account": account}]);
    pods.apis[0].send("PUT", "/v1/issuers/corp", provider.issuer_with(rules)).await.delivered();
    assert_all_gone(&mut demoted).await;
    assert_all_open(&mut others).await;

    pods.wards[1].kill();
    assert_eq!(pods.apis[0].get("/v1/denials").await.ok()["unanswered"], json!(["main-1"]));
}

on!(twenty_logins_at_once_leave_exactly_three_connected: three_url, three_config);
async fn twenty_logins_at_once_leave_exactly_three_connected(setup: Setup) {
    let (mut pods, _, account) = with_issuer(setup).await;
    let body = json!({"account": account, "token": true, "max_connections": 3});
    let app = pods.token(text(&pods.apis[0].send("PUT", "/v1/logins/app", body).await.delivered()["token"]));
    let connected = async |pods: &Pods, n: usize| {
        list(&pods.apis[n].get("/v1/connections?identity=app").await.ok()["connections"]).len()
    };
    // A server can refuse logins that arrive together while it loads their account.
    let body = json!({"account": account, "token": true});
    let first = pods.token(text(&pods.apis[0].send("PUT", "/v1/logins/first", body).await.delivered()["token"]));
    for server in &pods.nats.servers {
        assert!(first.attempt(server).await.is_ok());
    }

    for _ in 0..3 {
        let attempts = join_all(pods.nats.servers.iter().cycle().take(20).map(|server| app.attempt(server))).await;
        let mut guests: Vec<Guest> = attempts.into_iter().flatten().collect();
        assert_eq!((guests.len(), connected(&pods, 0).await), (3, 3));
        assert_all_open(&mut guests).await;
        drop(guests);
        eventually("they are closed", async || connected(&pods, 0).await == 0).await;
    }

    // The lease holder dies with the server that has two of the three.
    let dead = pods.holder().await;
    let alive = (dead + 1) % 3;
    let mut guests = vec![app.enter(&pods.nats[alive]).await];
    let _lost = [app.enter(&pods.nats[dead]).await, app.enter(&pods.nats[dead]).await];
    pods.kill_pod(dead);
    eventually("its slots are free", async || {
        guests.extend(app.attempt(&pods.nats[alive]).await);
        guests.len() == 3
    })
    .await;
    assert!(app.attempt(&pods.nats[alive]).await.is_err());
    assert_all_open(&mut guests).await;
}
