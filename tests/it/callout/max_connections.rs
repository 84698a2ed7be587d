//! `max_connections` beside a single claimward. The replicas' tests have it across three.

use super::harness::*;

on!(each_identity_has_its_own_slots_and_a_closed_connection_frees_one: one_url, one_config);
async fn each_identity_has_its_own_slots_and_a_closed_connection_frees_one(setup: Setup) {
    let (mut site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    let limited = |max: u32| {
        provider.issuer_with(json!([{"match": {"team": "ops"}, "account": account, "max_connections": max}]))
    };
    site.put_issuer("corp", limited(2)).await.delivered();
    let [alice, bob] = ["alice", "bob"].map(|sub| site.bearing(&provider, colleague(sub)));
    let mut guests = vec![site.enter(&alice).await, site.enter(&alice).await, site.enter(&bob).await];

    site.assert_denied(&alice, "too_many_connections").await;
    assert_eq!(site.explain(json!({"token": alice.options["auth_token"]})).await["reason"], "too_many_connections");
    for _ in 0..5 {
        let closed = guests.remove(0).id;
        let is_closed =
            async || list(&site.nats[0].monitor(&format!("/connz?cid={closed}")).await["connections"]).is_empty();
        eventually("the server has closed it", is_closed).await;
        guests.insert(1, site.enter(&alice).await);
    }
    site.restart_ward().await;
    site.wait_for_responder().await;
    site.assert_denied(&alice, "too_many_connections").await;

    site.put_issuer("corp", limited(3)).await.delivered();
    guests.push(site.enter(&alice).await);
    assert_all_open(&mut guests).await;
    site.put_issuer("corp", limited(1)).await.delivered();
    assert_all_gone(&mut guests).await;
    let _only = site.enter(&alice).await;
    site.assert_denied(&alice, "too_many_connections").await;
}

#[tokio::test]
async fn a_logins_limit_is_kept_by_a_patch_and_removed_by_null() {
    let site = Site::start(Setup::plain()).await;
    let account = site.account("orders").await.id;
    site.put_login("app", &account, merged(cheap_password(), json!({"max_connections": 0})))
        .await
        .problem(400, "malformed");
    site.put_login("app", &account, merged(cheap_password(), json!({"max_connections": 1}))).await.delivered();
    site.api.send("PATCH", "/v1/logins/app", json!({"session": "1h"})).await.delivered();
    let app = site.password("app", PASSWORD);

    assert_eq!(site.api.get("/v1/logins/app").await.ok()["max_connections"], 1);
    let _only = site.enter(&app).await;
    site.assert_denied(&app, "too_many_connections").await;
    site.api.send("PATCH", "/v1/logins/app", json!({"max_connections": null})).await.delivered();
    assert_all_open(&mut [site.enter(&app).await, site.enter(&app).await]).await;
}
