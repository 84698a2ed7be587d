//! What ends a connection that came in through the callout.

use std::cell::Cell;

use futures_util::future::join_all;

use super::harness::*;

on!(deleting_a_login_closes_its_connections_everywhere_and_no_others: three_url, three_full, three_cache, three_config);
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

on!(changing_a_login_ends_its_connections_and_repeating_it_does_not: one_url, one_config);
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

on!(a_patch_changes_what_it_names_and_keeps_the_rest: one_url, one_config);
async fn a_patch_changes_what_it_names_and_keeps_the_rest(setup: Setup) {
    let site = Site::start(setup).await;
    let (first, second) = (site.account("first").await.id, site.account("second").await.id);
    let read_only = json!({"permissions": {"pub": {"deny": [">"]}}, "session": "1h"});
    site.put_login("alice", &first, merged(cheap_password(), read_only)).await.delivered();
    let patch = async |body| site.api.send("PATCH", "/v1/logins/alice", body).await;
    let digests = json!({"etag": null, "password_hash_sha256": null});
    let read = async || merged(site.api.get("/v1/logins/alice").await.ok(), digests.clone());
    let (old, new) = (site.password("alice", PASSWORD), site.password("alice", "another-password"));
    let (mut guest, mut expected) = (site.enter(&old).await, read().await);

    let narrower = json!({"permissions": {"pub": {"deny": [">"]}, "sub": {"deny": ["x"]}}});
    for (body, change, may_publish) in [
        (json!({"password": "another-password"}), json!({}), false),
        (json!({"permissions": {"sub": {"deny": ["x"]}}}), narrower, false),
        (json!({"account": second}), json!({"account": second}), false),
        (json!({"session": null}), json!({"session": null}), false),
        (json!({"permissions": null}), json!({"permissions": null}), true),
    ] {
        assert_eq!(patch(body.clone()).await.delivered()["method"], "password");
        assert_all_gone(&mut [guest]).await;
        guest = site.enter(&new).await;
        assert_eq!(guest.may_publish("orders").await, may_publish, "{body}");
        merge(&mut expected, change);
        assert_eq!(merged(read().await, json!({})), expected);
        patch(body).await.delivered();
        guest.assert_open().await;
    }
    site.assert_denied(&old, "wrong_secret").await;

    patch(json!({"permissions": {"pub": {"allow": []}}})).await.problem(422, "invalid_claims");
    patch(json!({"password": "x", "token": true})).await.problem(400, "malformed");
    guest.assert_open().await;
    let limits = [json!({"session": "2h"}), json!({"permissions": {"pub": {"deny": ["y"]}}}), json!({"token": true})];
    for reply in join_all(limits.map(&patch)).await {
        reply.delivered();
    }
    let login = read().await;
    assert!(login["session"] == "7200s" && login["permissions"]["pub"]["deny"][0] == "y" && login["method"] == "token");
    site.api.delete("/v1/logins/alice").await.delivered();
    patch(json!({"account": first, "token": true})).await.problem(404, "not_found");
}

on!(changing_or_deleting_an_issuer_ends_its_connections_and_no_others: three_url, three_config);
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

on!(a_login_that_is_being_answered_does_not_slip_through: three_url, three_config);
async fn a_login_that_is_being_answered_does_not_slip_through(setup: Setup) {
    let (site, provider) = (Site::start(setup.with_default_timeouts()).await, Provider::start(None).await);
    let account = site.account("orders").await.id;

    for _ in 0..2 {
        race(&site, &site.token_login("robot", &account).await, site.api.delete("/v1/logins/robot")).await;
    }
    let replacing = site.put_login("robot", &account, json!({"token": true}));
    race(&site, &site.token_login("robot", &account).await, replacing).await;
    race(&site, &site.oidc_login("corp", &provider, &account).await, site.api.delete("/v1/issuers/corp")).await;
    if !setup.has_operator {
        return;
    }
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

on!(a_delete_that_missed_a_server_is_finished_after_a_crash: three_url, three_config);
async fn a_delete_that_missed_a_server_is_finished_after_a_crash(setup: Setup) {
    let (mut site, provider) = (Site::prepare(setup.with_default_timeouts()), Provider::start(None).await);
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

on!(a_change_that_waits_for_a_server_spares_the_new_clients_of_the_others: three_url, three_config);
async fn a_change_that_waits_for_a_server_spares_the_new_clients_of_the_others(setup: Setup) {
    let mut site = Site::prepare(setup.with_default_timeouts());
    let url = site.nats[0].url();
    site.set("url", &url);
    site.up().await;
    let (account, key) = (site.account("orders").await.id, Key::user());
    let mut old = site.enter_everywhere(&site.token_login("robot", &account).await).await;

    site.nats[2].freeze();
    let change = async || site.put_login("robot", &account, json!({"nkey": key.public()})).await;
    change().await.problem(503, "undelivered");
    assert_all_gone(&mut old[..2]).await;
    let mut new = site.enter(&site.sentinel_alone().signed_by(&key)).await;
    site.nats[2].wake();

    eventually("the change is delivered", async || change().await.status == 200).await;
    assert_all_gone(&mut old).await;
    new.assert_open().await;
}

on!(a_connection_ends_with_its_session_or_its_token: one_url, one_config);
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
