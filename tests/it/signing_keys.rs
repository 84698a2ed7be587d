//! Rotating an account's signing keys, and reissuing its users.

use crate::{callout::harness::*, shares::*};

async fn keys(rig: &Rig, id: &str) -> Vec<Value> {
    let keys = rig.api.get(&format!("/v1/accounts/{id}/signing-keys")).await.ok();
    let brief = |key: &Value| json!([key["origin"], key["role"], key["state"], key["live_users"]]);
    list(&keys["signing_keys"]).iter().map(brief).collect()
}

async fn reissued(rig: &Rig, id: &str, user: &User) -> User {
    User { jwt: text(&rig.api.reissue(id, user, json!({})).await.ok()["jwt"]).into(), ..user.clone() }
}

on!(a_key_is_rotated_with_and_without_grace: three_url);
async fn a_key_is_rotated_with_and_without_grace(setup: Setup) {
    let mut site = Site::start(setup).await;
    let (shop, bank) = (site.api.tenant("shop").await, site.api.tenant("bank").await);
    site.api.put_role(&shop.id, "clerk", json!({"permissions": {"pub": {"allow": ["a"]}}})).await.delivered();
    let clerk = site.api.user_with(&shop.id, json!({"role": "clerk", "expires_in": "1h"})).await;
    let left_behind = site.api.new_user(&shop.id).await;
    site.api.share("news", &shop.id, &bank.id, stream("news")).await.delivered();
    let by_role = site.put_login("clerk", &shop.id, json!({"token": true, "role": "clerk"})).await.delivered();
    let logins = [site.token_login("robot", &shop.id).await, site.token(text(&by_role["token"]))];

    let rotated = site.api.rotate_key(&shop.id, json!({})).await.delivered();
    let mut clients = site.nats.connect_everywhere(&left_behind).await;
    let owner = reissued(&site, &shop.id, &shop.user).await;
    assert_eq!(claims_of(&owner.jwt)["iss"], rotated["key"]);
    site.nats.assert_admits(&shop.user).await;
    let own = |role: Value, state, users| json!(["claimward", role, state, users]);
    let (for_clerks, for_share) = (own(json!("clerk"), "active", 1), json!(["share", null, "active", null]));
    assert_eq!(
        keys(&site, &shop.id).await,
        [own(Value::Null, "retiring", 1), for_clerks.clone(), own(Value::Null, "active", 1), for_share.clone()]
    );

    // A shorter grace holds for every earlier key, and outlasts a restart.
    site.api.rotate_key(&shop.id, json!({"grace": "2s"})).await.delivered();
    site.restart_ward().await;
    site.wait_for_responder().await;
    for client in &mut clients {
        client.assert_dropped().await;
    }
    site.nats.assert_refuses(&left_behind).await;
    site.nats.assert_refuses(&owner).await;
    assert_eq!(keys(&site, &shop.id).await, [for_clerks, own(Value::Null, "active", 0), for_share]);

    let mut clients = site.nats.connect_everywhere(&clerk).await;
    site.api.rotate_key(&shop.id, json!({"grace": "0s", "role": "clerk"})).await.delivered();
    for client in &mut clients {
        assert!(!client.is_open().await);
    }
    site.nats.assert_refuses(&clerk).await;
    assert_eq!(
        site.api.get(&format!("/v1/accounts/{}/users/{}", shop.id, clerk.id)).await.ok()["state"],
        "key_retired"
    );
    let (owner, renewed) = (reissued(&site, &shop.id, &owner).await, reissued(&site, &shop.id, &clerk).await);
    assert_eq!(claims_of(&renewed.jwt)["exp"], claims_of(&clerk.jwt)["exp"]);
    for server in site.nats.running() {
        assert!(!server.connect(&renewed).await.may_publish("b").await);
        assert!(flows(server, &owner, &bank.user, "news").await);
        assert!(
            logins[0].enter(server).await.may_publish("b").await
                && !logins[1].enter(server).await.may_publish("b").await
        );
    }
    let trail = site.api.trail(&shop.id).await;
    for entry in ["rotate_key stored", "retire_key stored", "reissue_user delivered", "put_role stored"] {
        assert!(trail.contains(&entry.into()), "{entry} is not in {trail:?}");
    }
}

#[tokio::test]
async fn a_reissue_gives_the_same_access_and_refuses_a_revoked_user() {
    let rig = Rig::start(Setup::plain()).await;
    let tenant = rig.api.tenant("shop").await;
    let id = &tenant.id;
    let given =
        json!({"name": "ada", "grants": [{"kv": "config", "access": "read"}], "bearer": true, "expires_in": "1h"});
    let user = rig.api.user_with(id, given).await;
    let longer = claims_of(text(&rig.api.reissue(id, &user, json!({"expires_in": "2h"})).await.ok()["jwt"]));
    let first = claims_of(&user.jwt);
    assert_eq!((&longer["nats"], &longer["name"], &longer["sub"]), (&first["nats"], &first["name"], &first["sub"]));
    assert!(longer["exp"].as_i64() >= first["exp"].as_i64().map(|time| time + 3600));

    rig.api.revoke(id, &user.id).await.delivered();
    rig.api.reissue(id, &user, json!({})).await.problem(409, "revoked");
    rig.api.revoke(id, "*").await.delivered();
    rig.api.reissue(id, &tenant.user, json!({})).await.problem(409, "revoked");
    rig.api.reissue(id, &Account::named("other").user(), json!({})).await.problem(404, "not_found");
    rig.api.rotate_key(id, json!({"role": "none"})).await.problem(404, "not_found");
    rig.api.rotate_key(id, json!({"grace": "soon"})).await.problem(400, "malformed");
    rig.api.rotate_key(&rig.nats.operator.system.id, json!({})).await.problem(409, "protected_account");

    let brief = rig.api.user_with(id, json!({"expires_in": "1s"})).await;
    eventually("it has expired", async || Some(now()) > claims_of(&brief.jwt)["exp"].as_i64()).await;
    rig.api.reissue(id, &brief, json!({})).await.problem(409, "cannot_reissue");
}
