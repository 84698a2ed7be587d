//! A role binds the credentials that were issued under it, whatever becomes of the account.

use super::allowing;
use crate::rig::*;

on!(both credentials_gain_and_lose_a_subject_with_their_role: three_url);
on!(long under_directories_too: three_full);
async fn under_directories_too(setup: Setup) {
    credentials_gain_and_lose_a_subject_with_their_role(setup).await;
}

async fn credentials_gain_and_lose_a_subject_with_their_role(setup: Setup) {
    let rig = Rig::start(setup).await;
    let tenant = rig.api.tenant("orders").await;
    rig.api.put_role(&tenant.id, "clerk", allowing(&["a"])).await.delivered();
    let user = rig.api.user_with(&tenant.id, json!({"role": "clerk"})).await;
    let mut bystanders = rig.nats.connect_everywhere(&tenant.user).await;
    let mut clients = rig.nats.connect_everywhere(&user).await;

    for allowed in [&["a", "b"][..], &["b"]] {
        rig.api.put_role(&tenant.id, "clerk", allowing(allowed)).await.delivered();
        for client in &mut clients {
            assert!(!client.is_open().await);
        }
        clients = rig.nats.connect_everywhere(&user).await;
        for client in &mut clients {
            for subject in ["a", "b", "c"] {
                assert_eq!(client.may_publish(subject).await, allowed.contains(&subject), "{subject}");
            }
        }
    }
    rig.api.put_role(&tenant.id, "clerk", allowing(&["b"])).await.delivered();
    rig.api.put_role(&tenant.id, "other", json!({})).await.delivered();
    let path = format!("/v1/accounts/{}/roles/clerk", tenant.id);
    assert_mentions(&rig.api.delete(&path).await.problem(409, "role_in_use")["detail"], "1 live users");
    for client in &mut clients {
        client.assert_open().await;
    }

    rig.api.delete(&format!("{path}?force=true")).await.delivered();
    for client in &mut clients {
        assert!(!client.is_open().await);
    }
    rig.api.delete(&path).await.delivered();
    rig.api.get(&path).await.problem(404, "not_found");
    rig.api.put_role(&tenant.id, "clerk", json!({})).await.delivered();
    rig.nats.assert_refuses(&user).await;
    for client in &mut bystanders {
        client.assert_open().await;
    }
}

on!(both names_and_tags_fill_a_template_and_never_widen_it: one_url);
async fn names_and_tags_fill_a_template_and_never_widen_it(setup: Setup) {
    let rig = Rig::start(setup).await;
    let id = &rig.api.tenant("orders").await.id;
    rig.api.put_role(id, "staff", allowing(&["user.{{name()}}", "team.{{tag(team)}}.>"])).await.delivered();
    let ada = rig.api.user_with(id, json!({"name": "ada", "role": "staff", "tags": ["Team:Blue", "team:red"]})).await;
    let mut client = rig.nats[0].connect(&ada).await;
    for (subject, is_allowed) in
        [("user.ada", true), ("team.Blue.x", true), ("team.red.x", true), ("user.bob", false), ("team.green.x", false)]
    {
        assert_eq!(client.may_publish(subject).await, is_allowed, "{subject}");
    }
    let shown = rig.api.get(&format!("/v1/accounts/{id}/users/{}", ada.id)).await.ok();
    assert_eq!((&shown["role"], &shown["tags"]), (&json!("staff"), &json!(["Team:Blue", "team:red"])));

    for wide in ["*", ">", "a.b", "a b", "a\u{a0}b", "$JS", "_INBOX", "{{tag(x)}}"] {
        rig.api.issue(id, json!({"role": "staff", "name": wide})).await.problem(422, "invalid_claims");
        rig.api
            .issue(id, json!({"role": "staff", "tags": [format!("team:{wide}")]}))
            .await
            .problem(422, "invalid_claims");
    }
    for tag in ["team", "team:", "_inbox:00"] {
        rig.api.issue(id, json!({"role": "staff", "tags": [tag]})).await.problem(422, "invalid_claims");
    }
    let bare = rig.api.issue(id, json!({"role": "staff"})).await.created();
    assert_eq!(list(&bare["warnings"]).len(), 2, "{bare}");
    assert!(!rig.nats[0].connect(&User::issued(&bare)).await.may_publish("user.ada").await);

    let denying = json!({"permissions": {"pub": {"deny": ["team.{{tag(team)}}"]}}});
    assert_mentions(&rig.api.put_role(id, "staff", denying).await.delivered()["warnings"], "1 of its users");
    rig.nats.assert_refuses(&User::issued(&bare)).await;
    rig.api.issue(id, json!({"role": "staff"})).await.problem(422, "invalid_claims");
}

#[tokio::test]
async fn a_role_outlasts_pushes_and_edits_of_its_account() {
    let rig = Rig::start(Setup::plain()).await;
    let mut account = rig.account("orders").await;
    let id = &account.id.clone();
    rig.api.put_role(id, "clerk", allowing(&["a", "b"])).await.delivered();
    let user = rig.api.user_with(id, json!({"role": "clerk"})).await;
    let pulled = claims_of(&rig.stored(id).await);
    rig.api.put_role(id, "clerk", allowing(&["a"])).await.delivered();
    let assert_narrow = async || {
        let mut client = rig.nats[0].connect(&user).await;
        assert!(client.may_publish("a").await && !client.may_publish("b").await);
    };

    rig.push(account.revise()).await.delivered();
    assert_narrow().await;
    account.claims["nats"] = pulled["nats"].clone();
    assert_mentions(&rig.push(account.revise()).await.delivered()["warnings"], "role clerk");
    assert_narrow().await;
    let keys = |keys: &Value| json!({"nats": {"signing_keys": keys}});
    let refusal = rig.api.patch(id, keys(&pulled["nats"]["signing_keys"])).await.problem(422, "invalid_claims");
    assert_mentions(&refusal["detail"], "edit the role");
    assert_mentions(&rig.api.patch(id, keys(&json!([]))).await.delivered()["warnings"], "role clerk");
    assert_narrow().await;

    rig.api.delete(&format!("/v1/accounts/{id}/roles/clerk?force=true")).await.delivered();
    rig.api.push_with(&rig.sign(account.revise()), "?force=true").await.delivered();
    rig.nats.assert_refuses(&user).await;
    let trail = rig.api.trail(id).await;
    assert!(trail.contains(&"put_role stored".into()) && trail.contains(&"delete_role delivered".into()), "{trail:?}");
}

#[tokio::test]
async fn what_servers_would_not_enforce_is_refused_and_changes_nothing() {
    let mut rig = Rig::prepare(Setup::plain());
    let (issuer, revoker) = (rig.ward.add_token("issuer", &["issue"]), rig.ward.add_token("revoker", &["revoke"]));
    rig.up().await;
    let mut account = Account::named("orders");
    account.claims["nats"]["signing_keys"] =
        json!([{"kind": "user_scope", "key": Key::account().public(), "role": "nsc"}]);
    account.claims["nats"]["limits"]["disallow_bearer"] = json!(true);
    rig.push(&account).await.delivered();
    let id = &account.id;

    let grant = |grant: Value| json!({"grants": [grant]});
    for (body, status, mention) in [
        (json!({"grant": []}), 400, "unknown field"),
        (json!({"role": "other"}), 400, "unknown field"),
        (json!({"limits": {"sub": 1}}), 400, "limits"),
        (json!({"connection_types": ["TCP"]}), 400, "connection_types[0]"),
        (grant(json!({"kv": "a", "access": "reed"})), 400, "grants[0].access"),
        (grant(json!({"kv": "a", "access": "manage"})), 422, "grants[0]"),
        (grant(json!({"kv": "a", "stream": "b", "access": "read"})), 422, "grants[0]"),
        (grant(json!({"kv": "*", "access": "read"})), 422, "bucket"),
        (grant(json!({"kv": "a", "keys": "app.*", "access": "read"})), 422, "end it in >"),
        (grant(json!({"stream": ">", "access": "read"})), 422, "no name"),
        (grant(json!({"service": ">", "access": "serve"})), 422, "replies"),
        (grant(json!({"service": "_INBOX_PRIVATE.>", "access": "serve"})), 422, "replies"),
        (allowing(&["a{{name()}}"]), 422, "placeholder"),
        (allowing(&["{{account-name()}}"]), 422, "placeholder"),
        (allowing(&[]), 422, "empty list"),
        (json!({"grants": [], "permissions": {"sub": {"allow": ["jobs workers"]}}}), 422, "queue"),
        (json!({"shared_inbox": true}), 422, "grants"),
        (json!({"limits": {"data": 5}}), 422, "no server enforces"),
        (json!({"limits": {"subs": 0}}), 422, "at least 1"),
        (json!({"connection_types": []}), 422, "empty list"),
        (json!({"source_networks": ["10.0.0.0/33"]}), 422, "source_networks"),
        (json!({"bearer": true}), 422, "disallow_bearer"),
    ] {
        assert_mentions(&rig.api.put_role(id, "clerk", body).await.has_status(status)["detail"], mention);
    }
    rig.api.put(&format!("/v1/accounts/{id}/roles/clerk"), "").await.problem(400, "malformed");
    rig.api.put_role(id, "a%20b", json!({})).await.problem(400, "malformed");
    rig.api.put_role(id, "nsc", json!({})).await.problem(409, "name_taken");
    rig.api.put_role(&rig.nats.operator.system.id, "clerk", json!({})).await.problem(409, "protected_account");
    rig.api.issue(id, json!({"role": "clerk"})).await.problem(404, "not_found");
    rig.api.issue(id, json!({"role": "clerk", "bearer": true})).await.problem(422, "invalid_claims");
    rig.api.delete(&format!("/v1/accounts/{id}/roles/clerk")).await.problem(404, "not_found");
    revoker.put_role(id, "clerk", json!({})).await.problem(403, "forbidden");
    assert_eq!(rig.api.account(id).await["generation"], 1);

    issuer.put_role(id, "clerk", json!({})).await.delivered();
    assert_eq!(column(&rig.api.get(&format!("/v1/accounts/{id}/roles")).await.ok()["roles"], "name"), ["clerk"]);
    issuer.delete(&format!("/v1/accounts/{id}/roles/clerk")).await.problem(403, "forbidden");
    revoker.delete(&format!("/v1/accounts/{id}/roles/clerk")).await.delivered();
}

on!(both a_last_wildcard_holds_beside_a_longer_entry: one_url);
async fn a_last_wildcard_holds_beside_a_longer_entry(setup: Setup) {
    let rig = Rig::start(setup).await;
    let id = rig.api.tenant("orders").await.id;
    let permissions = json!({"pub": {"allow": ["a.*", "a.b.c", "x.>"], "deny": ["x.*", "x.y.z"]}});
    rig.api.put_role(&id, "role", json!({"permissions": permissions})).await.delivered();

    for access in [json!({"role": "role"}), json!({"permissions": permissions})] {
        let mut client = rig.nats[0].connect(&rig.api.user_with(&id, access).await).await;
        assert!(client.may_publish("a.b").await && !client.may_publish("x.y").await);
    }
    let patched = rig.api.patch(&id, json!({"nats": {"default_permissions": permissions}})).await;
    assert_eq!(patched.status, if setup.version == Version::Oldest { 422 } else { 200 }, "{patched}");
    let twice = json!({"permissions": {"pub": {"deny": ["{{tag(t)}}.{{tag(t)}}"]}}});
    rig.api.put_role(&id, "twice", twice).await.problem(422, "invalid_claims");
}
