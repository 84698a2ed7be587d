//! What a 200 on a push means.

use std::fs;

use crate::rig::*;

on!(a_pushed_accounts_user_connects_at_once_to_every_server: one_url, three_url, one_full, three_full, one_cache, three_cache);
async fn a_pushed_accounts_user_connects_at_once_to_every_server(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = Account::named("orders");
    let jwt = account.foreign_jwt(&rig.nats.operator.signer);
    rig.nats.assert_refuses(&account.user()).await;

    let receipt = rig.api.push(&jwt).await.delivered();

    rig.nats.assert_admits(&account.foreign_user()).await;
    assert_eq!(receipt["account"], account.id);
    assert_eq!(receipt["cluster"], "main");
    assert_eq!(receipt["generation"], 1);
    assert_eq!(receipt["absent"], json!([]));
    assert_eq!(column(&receipt["servers"], "outcome"), vec!["confirmed"; setup.servers]);
    for server in &rig.nats.servers {
        assert!(column(&receipt["servers"], "name").contains(&server.name.as_str()));
        assert_eq!(server.loaded(&account.id).await.unwrap(), jwt);
    }
}

on!(an_update_is_in_force_on_every_server_when_it_is_answered: one_url, three_url, one_full, three_full, one_cache, three_cache);
async fn an_update_is_in_force_on_every_server_when_it_is_answered(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    let user = account.user();
    rig.nats.assert_admits(&user).await;

    let receipt = rig.push(account.revise_revoking(&user)).await.delivered();

    rig.nats.assert_refuses(&user).await;
    rig.nats.assert_admits(&account.user()).await;
    assert_eq!(receipt["generation"], 2);
    assert_eq!(rig.api.account(&account.id).await["observed_generation"], 2);
}

on!(a_user_of_an_unknown_account_is_refused_promptly: three_url);
async fn a_user_of_an_unknown_account_is_refused_promptly(setup: Setup) {
    let rig = Rig::start(setup).await;
    let unknown = Account::named("unknown");

    rig.nats.assert_refuses(&unknown.user()).await;

    // The log tells an answered lookup from one that the server gave up on, whatever the machine's load.
    for server in &rig.nats.servers {
        let log = server.process.log();
        assert!(log.lines().any(|line| line.contains(&unknown.id) && line.contains("404")), "{log}");
    }
}

on!(a_servers_reason_for_refusing_reaches_the_receipt: one_full);
async fn a_servers_reason_for_refusing_reaches_the_receipt(setup: Setup) {
    let setup = setup.impatient();
    let rig = Rig::start(setup).await;
    let account = Account::named("orders");
    let file = rig.nats[0].jwt_file(&account.id);
    // The server can tell that it lacks the account, and cannot write it.
    std::os::unix::fs::symlink("missing/file", &file).unwrap();

    let problem = rig.push(&account).await.unavailable("undelivered", setup.deadline);

    assert_eq!(problem["stored"], true);
    assert_eq!(problem["servers"][0]["outcome"], "refused");
    assert_mentions(&problem["servers"][0]["reason"], "no such file");
    assert!(rig.ward.metric("claimward_acks_total", &["outcome=refused"]).await >= 1.0);

    fs::remove_file(file).unwrap();
    rig.api.wait_until_delivered(&account.id).await;
    rig.nats.assert_admits(&account.user()).await;
}

on!(a_version_1_jwt_is_stored_served_and_honoured: one_url);
async fn a_version_1_jwt_is_stored_served_and_honoured(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = Account::named("old");
    let jwt = account.version_1_jwt(&rig.nats.operator.signer);

    rig.api.push(&jwt).await.delivered();

    assert_eq!(rig.ward.served(&account.id).await, jwt);
    rig.nats.assert_admits(&account.user()).await;
    assert_mentions(&rig.api.suspend(&account.id).await.problem(409, "version_1"), "nsc upgrade-jwt");
}

#[tokio::test]
async fn the_same_jwt_again_keeps_the_generation() {
    let rig = Rig::start(Setup::plain()).await;
    let account = rig.account("orders").await;

    assert_eq!(rig.push(&account).await.delivered()["generation"], 1);
    assert_eq!(rig.stored(&account.id).await, rig.sign(&account));
}

#[tokio::test]
async fn a_change_within_the_same_second_is_signed_again_and_loses_no_field() {
    let rig = Rig::start(Setup::plain()).await;
    let mut account = rig.account("orders").await;
    account.claims["nats"]["from_the_future"] = json!({"large": i64::MAX - 1, "nothing": null});
    account.claims["nats"]["limits"]["leaf"] = json!(0);

    assert_eq!(rig.push(&account).await.delivered()["generation"], 2);

    let served = rig.stored(&account.id).await;
    assert!(claims_of(&served)["iat"].as_i64() > account.claims["iat"].as_i64());
    assert_eq!(substance_of(&served), substance_of(&rig.sign(&account)));
    rig.nats.assert_admits(&account.user()).await;
}

#[tokio::test]
async fn concurrent_updates_leave_the_servers_with_the_newest() {
    let rig = Rig::start(Setup::three_url(Version::Newest)).await;
    let mut account = rig.account("orders").await;
    rig.nats.assert_admits(&account.user()).await;
    let versions: Vec<_> = (0..20).map(|_| rig.sign(account.revise())).collect();

    for reply in futures_util::future::join_all(versions.iter().map(|jwt| rig.api.push(jwt))).await {
        assert!(reply.status == 200 || reply.json["code"] == "stale", "{reply}");
    }

    for server in &rig.nats.servers {
        assert_eq!(server.loaded(&account.id).await.as_ref(), versions.last());
    }
}

#[tokio::test]
async fn without_an_operator_seed_only_what_needs_a_signature_is_refused() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.unset("/clusters/main", "operator_seed_file");
    rig.up().await;

    let mut account = rig.account("orders").await;
    rig.push(account.revise()).await.delivered();
    let stored = rig.stored(&account.id).await;

    rig.api.suspend(&account.id).await.problem(409, "no_signing_key");
    rig.api.create(json!({"name": "new"})).await.problem(409, "no_signing_key");
    account.claims["name"] = json!("renamed within the same second");
    rig.push(&account).await.problem(409, "no_signing_key");
    assert_eq!(rig.stored(&account.id).await, stored);
    rig.nats.assert_admits(&account.user()).await;
}

#[tokio::test]
async fn the_resolver_listener_serves_what_servers_ask_for() {
    let rig = Rig::start(Setup::plain()).await;
    let mut account = rig.account("orders").await;
    let resolver = &rig.ward.resolver;

    for base in ["/jwt/v1", "/clusters/main/jwt/v1"] {
        resolver.get(&format!("{base}/accounts")).await.ok();
        resolver.get(&format!("{base}/accounts/")).await.ok();
        assert_eq!(resolver.get(&format!("{base}/operator")).await.text, rig.nats.operator.jwt());
        let found = resolver.get(&format!("{base}/accounts/{}", account.id)).await;
        assert_eq!(found.text, rig.sign(&account));
        assert_eq!(found.header("content-type"), "application/jwt");
        resolver.get(&format!("{base}/accounts/{}", Key::account().public())).await.has_status(404);
    }
    rig.ward.lookup_in("nowhere", &account.id).await.has_status(404);
    resolver.get("/v1/accounts").await.has_status(404);

    let before = rig.ward.lookup(&account.id).await;
    rig.push(account.revise()).await.delivered();
    assert_ne!(rig.ward.lookup(&account.id).await.header("etag"), before.header("etag"));
}
