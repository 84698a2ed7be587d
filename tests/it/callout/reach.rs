//! That taking something away reaches exactly those whom it is meant for.

use super::harness::*;

on!(revoking_a_logins_nkey_closes_its_connections_and_keeps_it_out: one_url);
async fn revoking_a_logins_nkey_closes_its_connections_and_keeps_it_out(setup: Setup) {
    let (site, key) = (Site::start(setup).await, Key::user());
    let account = site.account("orders").await.id;
    site.put_login("device", &account, json!({"nkey": key.public()})).await.delivered();
    let device = site.sentinel_alone().signed_by(&key).with("nkey", &key.public());
    let mut guest = site.enter(&device).await;

    site.api.revoke(&account, &key.public()).await.delivered();

    guest.wait_until_dropped().await;
    site.assert_denied(&device, "account_locked").await;
    site.api.lift(&account, &key.public()).await.delivered();
    site.enter(&device).await;
}

on!(deleting_a_login_leaves_a_namesake_in_another_account_alone: one_url);
async fn deleting_a_login_leaves_a_namesake_in_another_account_alone(setup: Setup) {
    let site = Site::start(setup).await;
    let (account, other) = (site.account("orders").await.id, site.account("billing").await);
    let mut guest = site.enter(&site.password_login("app", &account).await).await;
    let mut namesake = site.enter(&Credential::of(json!({"jwt": other.bearer().jwt, "user": "app"}))).await;

    site.api.delete("/v1/logins/app").await.delivered();

    guest.wait_until_dropped().await;
    namesake.assert_open().await;
}

on!(a_second_connect_does_not_carry_subscriptions_past_a_deletion: one_url, one_config);
async fn a_second_connect_does_not_carry_subscriptions_past_a_deletion(setup: Setup) {
    let mut site = Site::start(setup).await;
    let (orders, other) = (site.account("orders").await, site.account("other").await.id);
    let first = site.token_login("first", &orders.id).await;
    let confined = json!({"token": true, "permissions": {"sub": {"allow": ["news"]}}});
    let neighbour = site.token(text(&site.put_login("neighbour", &orders.id, confined).await.delivered()["token"]));
    let seconds = [neighbour, site.token_login("stranger", &other).await];
    let mut guests = [site.enter(&first).await, site.enter(&first).await];
    for guest in &mut guests {
        guest.assert_hears_itself("secrets").await;
    }
    // A new process remembers no connection.
    site.restart_ward().await;
    site.wait_for_responder().await;
    for (guest, second) in guests.iter_mut().zip(&seconds) {
        guest.logs_in_again(second).await;
    }

    site.api.delete("/v1/logins/first").await.delivered();

    site.nats[0].connect(&orders.user()).await.publish("secrets", "too late").await;
    for guest in &mut guests {
        guest.is_open().await;
        assert!(!guest.heard.contains("too late"), "{:?}", guest.heard);
    }
    assert!(site.enter(&seconds[0]).await.logs_in_again(&seconds[1]).await, "it had nothing to keep");
}

on!(a_client_that_changes_to_a_users_own_jwt_does_not_outlast_its_login: one_url);
async fn a_client_that_changes_to_a_users_own_jwt_does_not_outlast_its_login(setup: Setup) {
    let site = Site::start(setup.with_default_timeouts()).await;
    let (orders, other) = (site.account("orders").await, site.account("other").await);
    let (login, kept) = (site.token_login("first", &orders.id).await, site.token_login("kept", &orders.id).await);
    let (mut guests, mut bystander) = (Vec::new(), site.enter(&kept).await);
    for account in [&orders, &other] {
        let mut guest = site.enter(&login).await;
        guest.assert_hears_itself("secrets").await;
        assert!(guest.logs_in_again(&Credential::of(json!({"jwt": account.bearer().jwt, "user": ""}))).await);
        guests.push(guest);
    }
    if matches!(setup.version, Version::Oldest) {
        // Enough closed connections to have the account's listed, by when the approvals have been forgotten.
        for _ in 0..20 {
            site.enter(&kept).await;
        }
        guests.pop().unwrap().wait_until_dropped().await;
    }

    site.api.delete("/v1/logins/first").await.delivered();

    site.nats[0].connect(&orders.user()).await.publish("secrets", "too late").await;
    for guest in &mut guests {
        guest.is_open().await;
        assert!(!guest.heard.contains("too late"), "{:?}", guest.heard);
    }
    bystander.assert_open().await;
}
