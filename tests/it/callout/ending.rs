//! What ends a connection that came in through the callout.

use std::cell::Cell;

use futures_util::future::join_all;

use super::harness::*;

on!(deleting_a_login_closes_its_connections_everywhere_and_no_others: three_url, three_full, three_cache);
async fn deleting_a_login_closes_its_connections_everywhere_and_no_others(setup: Setup) {
    let mut site = Site::start(setup).await;
    let account = site.account("orders").await;
    let (robot, other) = (site.token_login("robot", &account.id).await, site.token_login("robot2", &account.id).await);
    let mut doomed = site.enter_everywhere(&robot).await;
    // What a client types as its name is not who it is.
    let mut others = site.enter_everywhere(&other.with("name", "robot")).await;
    let mut members = site.nats.connect_everywhere(&account.user()).await;
    site.restart_ward().await;
    site.wait_for_responder().await;
    doomed.extend(site.enter_everywhere(&robot).await);
    assert_all_open(&mut doomed).await;

    site.api.delete("/v1/logins/robot").await.ok();

    assert_all_gone(&mut doomed).await;
    assert_all_open(&mut others).await;
    for member in &mut members {
        member.assert_open().await;
    }
    site.assert_denied(&robot, "unknown_login").await;
    site.api.get("/v1/logins/robot").await.problem(404, "not_found");
    site.api.delete("/v1/logins/robot").await.ok();
    site.api.delete("/v1/logins/never").await.problem(404, "not_found");
}

on!(changing_a_login_ends_its_connections_and_repeating_it_does_not: one_url);
async fn changing_a_login_ends_its_connections_and_repeating_it_does_not(setup: Setup) {
    let site = Site::start(setup).await;
    let (first, second) = (site.account("first").await.id, site.account("second").await.id);
    let old = site.password_login("alice", &first).await;
    let mut guest = site.enter(&old).await;

    site.password_login("alice", &first).await;
    guest.assert_open().await;

    let (new, body) = (site.password("alice", "another-password"), json!({"password": "another-password"}));
    let narrowed = merged(body.clone(), json!({"permissions": {"pub": {"deny": ["orders"]}}}));
    for (account, body, may_publish) in
        [(&first, body, true), (&first, narrowed.clone(), false), (&second, narrowed, false)]
    {
        site.put_login("alice", account, body).await.delivered();
        assert_all_gone(&mut [guest]).await;
        guest = site.enter(&new).await;
        assert_eq!(&site.identity(&guest).await[0], account);
        assert_eq!(guest.may_publish("orders").await, may_publish);
    }
    site.assert_denied(&old, "wrong_secret").await;
}

on!(changing_or_deleting_an_issuer_ends_its_connections_and_no_others: three_url);
async fn changing_or_deleting_an_issuer_ends_its_connections_and_no_others(setup: Setup) {
    let (site, provider, other) = (Site::start(setup).await, Provider::start(None).await, Provider::start(None).await);
    let (first, second) = (site.account("first").await.id, site.account("second").await.id);
    let alice = site.oidc_login("corp", &provider, &first).await;
    let mut guests = site.enter_everywhere(&alice).await;
    let mut others = site.enter_everywhere(&site.oidc_login("partner", &other, &first).await).await;
    others.push(site.enter(&site.token_login("corp", &first).await).await);

    site.put_issuer("corp", provider.issuer_for(&second)).await.ok();
    assert_all_gone(&mut guests).await;
    guests = site.enter_everywhere(&alice).await;
    assert_eq!(site.identity(&guests[0]).await[0], second);

    site.api.delete("/v1/issuers/corp").await.ok();
    assert_all_gone(&mut guests).await;
    site.assert_denied(&alice, "invalid_token|unknown_login").await;
    assert_all_open(&mut others).await;
}

on!(a_suspended_or_deleted_account_loses_its_connections_and_takes_no_login: one_url);
async fn a_suspended_or_deleted_account_loses_its_connections_and_takes_no_login(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    let (robot, alice) =
        (site.token_login("robot", &account).await, site.oidc_login("corp", &provider, &account).await);
    let mut bystander = site.enter(&site.token_login("other", &site.account("other").await.id).await).await;
    let mut guests = [site.enter(&robot).await, site.enter(&alice).await];

    site.api.suspend(&account).await.delivered();
    assert_all_gone(&mut guests).await;
    site.assert_denied(&robot, "account_locked").await;
    site.assert_denied(&alice, "account_locked").await;
    site.put_login("late", &account, json!({"token": true})).await.problem(409, "suspended");

    site.api.resume(&account).await.delivered();
    guests = [site.enter(&robot).await, site.enter(&alice).await];

    site.api.delete_account(&account).await.delivered();
    assert_all_gone(&mut guests).await;
    site.assert_denied(&robot, "account_locked|unknown_login").await;
    site.assert_denied(&alice, "account_locked|no_rule|invalid_token|unknown_login").await;
    site.api.get("/v1/logins/robot").await.problem(404, "not_found");
    assert!(!site.api.get("/v1/issuers").await.ok().to_string().contains(&account), "its rule is still there");
    bystander.assert_open().await;
}

on!(a_login_that_is_being_answered_does_not_slip_through: three_url);
async fn a_login_that_is_being_answered_does_not_slip_through(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let account = site.account("orders").await.id;

    for _ in 0..2 {
        race(&site, &site.token_login("robot", &account).await, site.api.delete("/v1/logins/robot")).await;
    }
    let replacing = site.put_login("robot", &account, json!({"token": true}));
    race(&site, &site.token_login("robot", &account).await, replacing).await;
    race(&site, &site.oidc_login("corp", &provider, &account).await, site.api.delete("/v1/issuers/corp")).await;
    race(&site, &site.token_login("robot", &account).await, site.api.suspend(&account)).await;
    site.api.resume(&account).await.delivered();
    race(&site, &site.token_login("robot", &account).await, site.api.delete_account(&account)).await;
}

/// Sends a request into a stream of logins on every server. None of them may outlast its 200.
async fn race(site: &Site, credential: &Credential, ending: impl Future<Output = Reply>) {
    let (admitted, answered) = (Cell::new(0), Cell::new(false));
    let stream = async |server| {
        let mut latest = Vec::new();
        while !answered.get() {
            let Ok(guest) = credential.attempt(server).await else { break };
            admitted.set(admitted.get() + 1);
            latest.insert(0, guest);
            latest.truncate(4);
        }
        latest
    };
    let end = async {
        eventually("logins are flowing", async || admitted.get() >= 24).await;
        ending.await.ok();
        answered.set(true);
    };

    let (guests, ()) = tokio::join!(join_all(site.nats.servers.iter().cycle().take(12).map(stream)), end);

    assert_all_gone(&mut guests.into_iter().flatten().collect::<Vec<_>>()).await;
}

on!(a_delete_that_missed_a_server_is_finished_after_a_crash: three_url);
async fn a_delete_that_missed_a_server_is_finished_after_a_crash(setup: Setup) {
    let (mut site, provider) = (Site::prepare(setup.impatient()), Provider::start(None).await);
    // claimward's own connections must not be on the server that freezes.
    let url = site.nats[0].url();
    site.set("url", &url);
    site.up().await;
    let account = site.account("orders").await.id;
    let (robot, alice) =
        (site.token_login("robot", &account).await, site.oidc_login("corp", &provider, &account).await);
    let mut doomed = site.enter_everywhere(&robot).await;
    doomed.extend(site.enter_everywhere(&alice).await);
    let mut others = site.enter_everywhere(&site.token_login("other", &account).await).await;

    site.nats[2].freeze();
    for reply in join_all(["/v1/logins/robot", "/v1/issuers/corp"].map(|path| site.api.delete(path))).await {
        reply.problem(503, "undelivered");
    }
    site.ward.kill();
    site.ward.start().await;
    assert_eq!(site.api.get("/v1/logins/robot").await.ok()["state"], "deleting");
    site.nats[2].wake();

    for guest in &mut doomed {
        guest.wait_until_dropped().await;
    }
    eventually("the login is gone", async || site.api.get("/v1/logins/robot").await.status == 404).await;
    assert_all_open(&mut others).await;
    site.wait_for_responder().await;
    site.assert_denied(&robot, "unknown_login").await;
}

on!(a_connection_ends_with_its_session_or_its_token: one_url);
async fn a_connection_ends_with_its_session_or_its_token(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    let mut lasting = [
        site.enter(&site.token_login("lasting", &account).await).await,
        site.enter(&site.oidc_login("corp", &provider, &account).await).await,
    ];
    let answer = site.put_login("brief", &account, json!({"token": true, "session": "8s"})).await.delivered();
    let brief = site.token(text(&answer["token"]));

    let guests = [site.enter(&brief).await, site.enter(&site.token(&provider.token(json!({"exp": now() + 8})))).await];

    // With claimward frozen, only the JWT that it issued can end them.
    site.ward.process.signal(rustix::process::Signal::STOP);
    for mut guest in guests {
        guest.wait_until_dropped().await;
        assert!(guest.heard.contains("Authentication Expired"), "{:?}", guest.heard);
    }
    site.ward.process.signal(rustix::process::Signal::CONT);
    assert_all_open(&mut lasting).await;
    site.enter(&brief).await;
}
