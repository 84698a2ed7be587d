//! The callout account, and the responder's connection to it.

use nkeys::XKey;

use super::harness::*;

on!(the_responder_comes_back_after_the_servers_restart: one_url, three_url, three_config);
async fn the_responder_comes_back_after_the_servers_restart(setup: Setup) {
    let mut site = Site::start(setup).await;
    let account = site.account("orders").await.id;
    let robot = site.token_login("robot", &account).await;
    site.enter_everywhere(&robot).await;

    site.nats.stop().await;
    site.status_when(|status| status["callout"]["connected"] == false).await;
    site.put_login("late", &account, json!({"token": true})).await.has_status(503);
    site.nats.start().await;
    site.wait_for_responder().await;

    // Each server has a new id and a new xkey by now.
    site.enter_everywhere(&robot).await;
}

on!(a_plain_request_is_refused_when_an_xkey_is_set: one_url);
async fn a_plain_request_is_refused_when_an_xkey_is_set(setup: Setup) {
    let site = Site::start(setup).await;
    let robot = site.token_login("robot", &site.account("orders").await.id).await;
    site.enter(&robot).await;
    let mut plain = site.callout.clone();
    merge(&mut plain.claims["nats"]["authorization"], json!({"xkey": null}));

    // Behind claimward's back, so that only the request tells it. An audit may undo that at any time.
    eventually("a plain request is refused", async || {
        site.nats.push_directly(&site.callout.id, &site.sign(plain.revise())).await;
        !site.admits(&robot).await
    })
    .await;

    eventually("it is counted", async || site.denials("invalid_request").await > 0.0).await;
}

on!(a_push_that_makes_the_callout_account_unsafe_is_named_and_stops_all_logins: one_url);
async fn a_push_that_makes_the_callout_account_unsafe_is_named_and_stops_all_logins(setup: Setup) {
    let site = Site::start(setup).await;
    let robot = site.token_login("robot", &site.account("orders").await.id).await;
    let mut account = site.callout.clone();
    let sound = account.claims["nats"].clone();
    let other_xkey = merged(sound["authorization"].clone(), json!({"xkey": XKey::new().public_key()}));

    for (problem, change) in [
        ("export", json!({"exports": [{"subject": "$SYS.REQ.USER.AUTH", "type": "service"}]})),
        ("export", json!({"exports": [{"subject": "$SYS.REQ.>", "type": "service"}]})),
        ("xkey", json!({"authorization": other_xkey})),
        ("signing key", json!({"signing_keys": null})),
        ("authorization", json!({"authorization": null})),
    ] {
        account.claims["nats"] = merged(sound.clone(), change);
        assert_mentions(&site.push(account.revise()).await.delivered()["warnings"], problem);
        assert_named(&site, problem).await;
        site.wait_for_responder().await;
        match problem {
            // This server asks nobody now, and leaves the client with the sentinel's rights, which are none.
            // 2.10.27 goes on asking.
            "authorization" if matches!(setup.version, Version::Newest) => {
                assert!(!site.enter(&robot).await.may_publish("orders").await);
            }
            "xkey" => site.assert_denied(&robot, "callout_unsafe|invalid_request").await,
            _ => site.assert_denied(&robot, "callout_unsafe").await,
        }

        account.claims["nats"] = sound.clone();
        site.push(account.revise()).await.delivered();
        site.status_when(|status| status["callout"]["problems"] == json!([])).await;
        site.wait_for_responder().await;
        site.enter(&robot).await.assert_hears_itself("orders").await;
    }
}

on!(a_callout_account_that_cannot_work_is_named_at_start: one_url);
async fn a_callout_account_that_cannot_work_is_named_at_start(setup: Setup) {
    for (problem, value) in [("auth_users", json!([Key::user().public()])), ("xkey", json!(XKey::new().public_key()))] {
        let mut site = Site::prepare(setup);
        site.callout.claims["nats"]["authorization"][problem] = value;
        site.write_callout_account();

        Rig::up(&mut site).await;

        assert_named(&site, problem).await;
        eventually("the log names it", async || site.ward.process.log().contains(problem)).await;
        site.account("accounts-still-work").await;
    }
}

async fn assert_named(site: &Site, problem: &str) {
    let status = site.status_when(|status| status["callout"]["problems"].to_string().contains(problem)).await;
    assert_eq!(status["callout"]["account"], site.callout.id);
    assert_mentions(&status["warnings"], problem);
}

on!(the_callout_account_is_protected: one_url);
async fn the_callout_account_is_protected(setup: Setup) {
    let (mut site, provider) = (Site::prepare(setup), Provider::start(None).await);
    let below_admin = site.ward.add_token("below", &["read", "push", "issue", "revoke", "purge"]);
    site.up().await;
    let robot = site.token_login("robot", &site.account("orders").await.id).await;
    let (id, mut dropping) = (&site.callout.id, site.callout.clone());
    dropping.claims["nats"]["authorization"]["auth_users"] = json!([Key::user().public()]);

    below_admin.push(&site.sign(site.callout.clone().revise())).await.problem(403, "forbidden");
    below_admin.revoke(id, &Key::user().public()).await.problem(403, "forbidden");
    for reply in [
        site.push(dropping.revise()).await,
        site.push(site.callout.clone().revise_revoking(&site.responder)).await,
        site.api.revoke(id, &site.responder.id).await,
        site.api.revoke(id, "*").await,
        site.api.suspend(id).await,
        site.api.delete_account(id).await,
        site.api.issue(id, json!({})).await,
    ] {
        reply.problem(409, "protected_account");
    }
    for id in [id, &site.nats.operator.system.id] {
        site.put_login("inside", id, json!({"token": true})).await.problem(409, "protected_account");
        site.put_issuer("inside", provider.issuer_for(id)).await.problem(409, "protected_account");
    }

    site.enter(&robot).await;
}
