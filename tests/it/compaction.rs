//! Revocations leave the JWT once they can stop nobody, and only then.

use std::time::Instant;

use futures_util::{StreamExt, stream};

use crate::replicas::pods::*;

async fn wait_until_revoked_are(api: &Http, id: &str, users: &[&User]) {
    let mut expected: Vec<&str> = users.iter().map(|user| user.id.as_str()).collect();
    expected.sort_unstable();
    api.get_when(&format!("/v1/accounts/{id}/revocations"), |answer| {
        column(&answer["revocations"], "user") == expected
    })
    .await;
    api.wait_until_delivered(id).await;
}

on!(only_a_revocation_that_can_stop_nobody_is_dropped: one_url);
async fn only_a_revocation_that_can_stop_nobody_is_dropped(setup: Setup) {
    let site = Site::start(setup).await;
    let account = site.account("orders").await;
    let (id, brief) = (&account.id, || json!({"expires_in": "1s"}));
    let (expired, extended, login) = (
        site.api.user_with(id, brief()).await,
        site.api.user_with(id, brief()).await,
        site.api.user_with(id, brief()).await,
    );
    let lasting = site.api.new_user(id).await;
    site.api.put_role(id, "clerk", json!({})).await.delivered();
    let longer = site.api.issue(id, json!({"public_key": extended.id, "role": "clerk"})).await.created();
    let extended = User { jwt: text(&longer["jwt"]).into(), ..extended };
    site.put_login("robot", id, json!({"nkey": login.id})).await.delivered();
    let (foreign, brought) = (account.user(), account.user());
    site.api.issue(id, json!({"public_key": brought.id, "expires_in": "1s"})).await.created();
    let all = [&expired, &lasting, &extended, &login, &foreign, &brought];
    for user in all {
        site.api.revoke(id, &user.id).await.delivered();
    }

    wait_until_revoked_are(&site.api, id, &all[1..]).await;
    site.api.rotate_key(id, json!({"grace": "0s"})).await.delivered();
    wait_until_revoked_are(&site.api, id, &all[2..]).await;
    for user in all {
        site.nats.assert_refuses(user).await;
    }
    for user in [&expired, &lasting] {
        assert_eq!(site.api.get(&format!("/v1/accounts/{id}/users/{}", user.id)).await.ok()["revoked"], true);
        site.api.reissue(id, user, json!({"expires_in": "1h"})).await.problem(409, "revoked");
        site.api.issue(id, json!({"public_key": user.id})).await.problem(422, "invalid_claims");
    }
    assert_eq!(site.api.lift(id, &lasting.id).await.delivered()["warnings"], json!([]));
    site.api.reissue(id, &lasting, json!({})).await.ok();
    assert!(site.api.trail(id).await.contains(&"drop_revocations stored".into()));
}

#[tokio::test]
async fn a_revocation_in_a_jwt_that_was_pulled_and_pushed_back_is_dropped_too() {
    let rig = Rig::start(Setup::plain()).await;
    let mut account = rig.account("orders").await;
    let (id, foreign) = (&account.id.clone(), account.user());
    let user = rig.api.new_user(id).await;
    for user in [&user, &foreign] {
        rig.api.revoke(id, &user.id).await.delivered();
    }
    account.claims["nats"] = claims_of(&rig.stored(id).await)["nats"].take();
    rig.push(account.revise()).await.delivered();

    rig.api.rotate_key(id, json!({"grace": "0s"})).await.delivered();
    wait_until_revoked_are(&rig.api, id, &[&foreign]).await;
    rig.nats.assert_refuses(&user).await;
    rig.api.lift(id, &user.id).await.problem(409, "revoked_in_source");
    rig.api.issue(id, json!({"public_key": user.id})).await.problem(422, "invalid_claims");
}

#[tokio::test]
async fn after_a_restore_a_revocation_stays_as_a_later_jwt_may_be_lost() {
    let mut rig = Rig::start(Setup::plain()).await;
    let id = &rig.api.tenant("orders").await.id;
    let user = rig.api.user_with(id, json!({"expires_in": "1s"})).await;
    let backup = rig.folder.path("backup");
    Finished::run(rig.ward.configured("backup").arg(&backup)).await.succeeded();
    let user =
        User { jwt: text(&rig.api.reissue(id, &user, json!({"expires_in": "1h"})).await.ok()["jwt"]).into(), ..user };
    rig.ward.stop().await;
    std::fs::remove_dir_all(rig.folder.path("data")).unwrap();
    Finished::run(rig.ward.configured("restore").arg(&backup)).await.succeeded();
    rig.ward.start().await;
    rig.settle().await;

    eventually("the restore is over", async || rig.ward.served(id).await == rig.stored(id).await).await;
    let mut later = rig.api.user_with(id, json!({"expires_in": "1s"})).await;
    let restored_by = now() + 1;
    while claims_of(&later.jwt)["iat"].as_i64() <= Some(restored_by) {
        later = rig.api.user_with(id, json!({"expires_in": "1s"})).await;
    }
    for user in [&user, &later] {
        rig.api.revoke(id, &user.id).await.delivered();
    }
    wait_until_revoked_are(&rig.api, id, &[&user]).await;
    rig.nats.assert_refuses(&user).await;
}

#[tokio::test]
async fn a_jwt_that_fills_up_is_warned_of_and_a_rotation_empties_it() {
    let rig = Rig::start(Setup { max_payload: 8192, ..Setup::plain() }).await;
    let id = &rig.api.tenant("orders").await.id;
    let (mut revoked, mut warned_at) = (Vec::new(), None);
    let refusal = loop {
        let user = rig.api.new_user(id).await;
        let reply = rig.api.revoke(id, &user.id).await;
        revoked.push(user);
        if reply.status != 200 {
            break reply.problem(413, "too_large");
        }
        if warned_at.is_none() && reply.json["warnings"] != json!([]) {
            assert_mentions(&reply.json["warnings"], "rotate its signing keys");
            warned_at = Some(rig.stored(id).await.len());
        }
        assert_eq!(rig.ward.metric("claimward_nearly_full_accounts", &[]).await, f64::from(warned_at.is_some()));
    };
    assert_mentions(&refusal["detail"], "rotate its signing keys");
    assert!((5600..5900).contains(&warned_at.unwrap()), "{warned_at:?}");

    rig.api.rotate_key(id, json!({"grace": "0s"})).await.delivered();
    let next = rig.api.new_user(id).await;
    rig.api.revoke(id, &next.id).await.delivered();
    wait_until_revoked_are(&rig.api, id, &[&next]).await;
    assert_eq!(rig.ward.metric("claimward_nearly_full_accounts", &[]).await, 0.0);
    for user in &revoked {
        rig.nats.assert_refuses(user).await;
    }
}

async fn wait_until_pruned(api: &Http, tenant: &Tenant) {
    let path = format!("/v1/accounts/{}/users", tenant.id);
    api.get_when(&path, |page| column(&page["users"], "key") == [&tenant.user.id]).await;
}

#[tokio::test]
async fn expired_users_go_after_audit_retention() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.config["audit_retention"] = json!("1s");
    rig.up().await;
    let tenant = rig.api.tenant("orders").await;
    rig.api.user_with(&tenant.id, json!({"expires_in": "1s"})).await;
    wait_until_pruned(&rig.api, &tenant).await;
}

on!(replicas_prune_users_and_still_take_the_log_for_whole: three_url);
async fn replicas_prune_users_and_still_take_the_log_for_whole(setup: Setup) {
    let mut pods = Pods::prepare(setup);
    pods.wards.iter_mut().for_each(|ward| ward.config["audit_retention"] = json!("1s"));
    pods.up().await;
    let (tenant, away) = (pods.apis[0].tenant("orders").await, (pods.holder().await + 1) % 3);
    let brief = pods.apis[away].user_with(&tenant.id, json!({"expires_in": "1s"})).await;
    pods.wards[away].kill();
    wait_until_pruned(&pods.apis[(away + 1) % 3], &tenant).await;
    pods.launch_replica(away).await;
    pods.settle().await;
    for api in &pods.apis {
        wait_until_pruned(api, &tenant).await;
    }
    insist(async || pods.apis[away].issue(&tenant.id, json!({"public_key": brief.id})).await).await.created();
}

#[tokio::test]
#[ignore = "takes minutes, in a release build"]
async fn twelve_thousand_brief_users_are_revoked_in_one_account() {
    let version = if std::env::var_os("ON_OLDEST").is_some() { Version::Oldest } else { Version::Newest };
    let rig = Rig::start(Setup { max_payload: 1 << 20, ..Setup::one_url(version) }).await;
    let (id, began_at) = (&rig.api.tenant("orders").await.id, Instant::now());
    let churn = stream::iter(0..12_000).map(async |_| {
        let user = rig.api.user_with(id, json!({"expires_in": "1m"})).await;
        let mut client = rig.nats[0].connect(&user).await;
        rig.api.revoke(id, &user.id).await.delivered();
        assert!(!client.is_open().await);
        user
    });
    let users: Vec<User> = churn.buffer_unordered(4).collect().await;
    eprintln!("{} users in {:.0?}; the JWT has {} bytes", users.len(), began_at.elapsed(), rig.stored(id).await.len());
    for user in &users {
        rig.nats.assert_refuses(user).await;
    }
}
