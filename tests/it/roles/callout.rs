//! Logins and issuers' rules take a role, or its fields.

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};

use super::allowing;
use crate::callout::harness::*;

async fn login(site: &Site, name: &str, account: &str, mut body: Value) -> (Credential, Value) {
    body["token"] = json!(true);
    let answer = site.put_login(name, account, body).await.delivered();
    (site.token(text(&answer["token"])), answer)
}

on!(logins_and_rules_follow_their_role: one_url, one_config);
async fn logins_and_rules_follow_their_role(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let id = &site.account("orders").await.id;
    site.api.put_role(id, "staff", allowing(&["a", "team.{{tag(team)}}"])).await.delivered();
    let (robot, _) = login(&site, "robot@example.com", id, json!({"role": "staff", "tags": ["team:blue"]})).await;
    let mut issuer = provider.issuer_for(id);
    (issuer["rules"][0]["role"], issuer["rules"][0]["tags"]) = (json!("staff"), json!(["team:{{team}}"]));
    site.put_issuer("corp", issuer).await.delivered();
    assert_eq!(site.api.get("/v1/issuers/corp").await.ok()["rules"][0]["tags"], json!(["team:{{team}}"]));
    let person = site.token(&provider.token(json!({"team": "blue"})));
    site.assert_denied(&site.token(&provider.token(json!({"team": "*"}))), "unsafe_claim").await;
    let mut bystander = site.enter(&site.token_login("other", id).await).await;

    let mut guests = [site.enter(&robot).await, site.enter(&person).await];
    for guest in &mut guests {
        assert!(
            guest.may_publish("a").await
                && guest.may_publish("team.blue").await
                && !guest.may_publish("team.red").await
        );
    }
    site.api.put_role(id, "staff", allowing(&["b"])).await.delivered();
    assert_all_gone(&mut guests).await;
    for credential in [&robot, &person] {
        let mut guest = site.enter(credential).await;
        assert!(guest.may_publish("b").await && !guest.may_publish("a").await);
    }

    site.api.put_role(id, "staff", json!({"permissions": {"pub": {"deny": ["a"]}}})).await.delivered();
    let mut guest = site.enter(&robot).await;
    assert!(guest.may_publish("b").await && !guest.may_publish("a").await);

    // The login's name has a dot, and all of an issuer's tokens have one name.
    assert_mentions(
        &site.api.put_role(id, "staff", allowing(&["{{name()}}"])).await.delivered()["warnings"],
        "2 of its",
    );
    site.assert_denied(&robot, "unsafe_claim").await;
    site.assert_denied(&person, "unsafe_claim").await;
    site.api.put_role(id, "staff", allowing(&["{{subject()}}"])).await.delivered();
    site.put_login("plain", id, json!({"token": true, "role": "staff"})).await.problem(422, "invalid_claims");
    site.api.put_role(id, "staff", allowing(&["b"])).await.delivered();
    let refusal = site.api.put_role(id, "staff", json!({"limits": {"subs": 1}})).await.problem(422, "invalid_claims");
    assert_mentions(&refusal["detail"], if setup.has_operator { "login robot@example.com" } else { "limits" });
    let path = format!("/v1/accounts/{id}/roles/staff");
    assert_mentions(&site.api.delete(&path).await.problem(409, "role_in_use")["detail"], "2 logins or issuers");
    let mut guest = site.enter(&person).await;
    site.api.delete(&format!("{path}?force=true")).await.delivered();
    assert!(!guest.is_open().await);
    site.assert_denied(&person, "no_role").await;
    site.put_login("late", id, json!({"token": true, "role": "staff"})).await.problem(404, "not_found");
    assert_mentions(&site.api.put_role(id, "staff", json!({})).await.delivered()["warnings"], "work again");
    bystander.assert_open().await;
}

on!(both the_callout_enforces_what_servers_leave_to_it: one_url, one_config);
async fn the_callout_enforces_what_servers_leave_to_it(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let id = &site.account("orders").await.id;
    site.api
        .put_role(id, "near", json!({"source_networks": ["127.0.0.0/8"], "connection_types": ["STANDARD"]}))
        .await
        .delivered();
    let (near, _) = login(&site, "near", id, json!({"role": "near"})).await;
    assert!(site.admits(&near).await);
    for narrow in [json!({"source_networks": ["192.0.2.0/24"]}), json!({"connection_types": ["WEBSOCKET"]})] {
        site.api.put_role(id, "near", narrow.clone()).await.delivered();
        site.assert_denied(&near, "not_allowed").await;
        site.assert_denied(&login(&site, "direct", id, narrow).await.0, "not_allowed").await;
    }
    for one in ["MQTT", "MQTT_WS", "LEAFNODE", "LEAFNODE_WS"] {
        let types = json!({"connection_types": [one]});
        assert_mentions(
            &site.api.put_role(id, "near", types.clone()).await.problem(422, "invalid_claims")["detail"],
            "both ways",
        );
        site.put_login("half", id, merged(json!({"token": true}), types)).await.problem(422, "invalid_claims");
    }
    login(&site, "device", id, json!({"connection_types": ["MQTT", "MQTT_WS"]})).await;
    site.put_login("small", id, json!({"token": true, "limits": {"payload": 9}})).await.problem(422, "invalid_claims");

    let grants = json!([{"service": "prices.*", "access": "call"}]);
    let (caller, answer) = login(&site, "caller", id, json!({"grants": grants})).await;
    let mut issuer = provider.issuer_for(id);
    issuer["rules"][0]["grants"] = json!([{"service": "{{shop}}.*", "access": "call"}]);
    site.put_issuer("corp", issuer).await.delivered();
    let person = site.token(&provider.token(json!({"shop": "prices"})));
    let subject = provider.claims(json!({}))["sub"].take();
    let digest = HEXLOWER.encode(&Sha256::digest(format!("issuer/corp/{}", text(&subject))));
    let inboxes = [format!("{}.>", text(&answer["inbox_prefix"])), format!("_INBOX_PRIVATE.{digest}.>")];
    for (n, credential) in [&caller, &person].into_iter().enumerate() {
        let mut guest = site.enter(credential).await;
        assert!(guest.may_publish("prices.get").await && !guest.may_publish("payroll.get").await);
        assert!(guest.may_subscribe(&inboxes[n]).await && !guest.may_subscribe(&inboxes[1 - n]).await);
    }

    site.api.send("PATCH", "/v1/logins/caller", json!({"session": "1h"})).await.delivered();
    let shown = site.api.get("/v1/logins/caller").await.ok();
    assert_eq!((&shown["grants"], &shown["inbox_prefix"]), (&grants, &answer["inbox_prefix"]));
    site.api.send("PATCH", "/v1/logins/caller", json!({"role": "near"})).await.problem(422, "invalid_claims");
}

on!(both a_second_connect_does_not_keep_what_a_role_has_lost: one_url, one_config);
async fn a_second_connect_does_not_keep_what_a_role_has_lost(setup: Setup) {
    let site = Site::start(setup).await;
    let account = site.account("orders").await;
    let hearing = |subject: &str| json!({"permissions": {"sub": {"allow": [subject]}}});
    site.api.put_role(&account.id, "staff", hearing("payroll")).await.delivered();
    let mut guest = site.enter(&login(&site, "robot", &account.id, json!({"role": "staff"})).await.0).await;
    assert!(guest.may_subscribe("payroll").await);
    let other = match setup.has_operator {
        true => Credential::of(json!({"jwt": account.bearer().jwt})),
        false => site.token_login("other", &account.id).await,
    };
    guest.logs_in_again(&other).await;

    site.api.put_role(&account.id, "staff", hearing("menu")).await.delivered();
    assert!(!guest.is_open().await);
}
