//! Tokens and scopes.

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};

use crate::rig::*;

#[tokio::test]
async fn every_route_takes_exactly_the_scope_that_it_names() {
    let mut rig = Rig::prepare(Setup::plain());
    let scopes = ["read", "push", "issue", "revoke", "purge"];
    let mut callers = Vec::from(scopes.map(|scope| (scope, rig.ward.add_token(scope, &[scope]))));
    callers.push(("admin", rig.api.clone()));
    rig.up().await;

    for (scope, caller) in &callers {
        for (needed, method, path, body, success) in routes(&rig).await {
            let send = async |api: &Http| Reply::to(api.request(method, &path).body(body.clone())).await;
            send(&rig.api.anonymous()).await.problem(401, "unauthenticated");
            let reply = send(caller).await;
            let expected = if [needed, "admin"].contains(scope) { success } else { 403 };
            assert_eq!(reply.status, expected, "{method} {path} with scope {scope}: {reply}");
            if expected == 403 {
                reply.problem(403, "forbidden");
            }
        }
    }
}

/// Scope, method, path, body, and the status for a caller who has the scope. Each works without the others.
async fn routes(rig: &Rig) -> Vec<(&'static str, &'static str, String, String, u16)> {
    let mut pushed = rig.account(&format!("pushed {}", Key::user().public())).await;
    let created = rig.api.tenant("created").await;
    let (revoked, doomed, purged) = (Key::user().public(), rig.account("a").await, rig.account("b").await);
    rig.api.revoke(&created.id, &revoked).await.delivered();
    rig.api.delete_account(&purged.id).await.delivered();
    let at = |rest: &str| format!("/v1/accounts/{}{rest}", created.id);
    let nsc = format!("/jwt/v1/accounts/{}", pushed.id);
    let none = String::new;
    vec![
        ("read", "GET", "/v1/accounts".into(), none(), 200),
        ("read", "GET", at(""), none(), 200),
        ("read", "GET", at("/users"), none(), 200),
        ("read", "GET", at("/revocations"), none(), 200),
        ("read", "GET", "/v1/clusters".into(), none(), 200),
        ("read", "GET", "/v1/clusters/main".into(), none(), 200),
        ("read", "GET", "/v1/audit".into(), none(), 200),
        ("read", "GET", "/jwt/v1/operator".into(), none(), 200),
        ("push", "PUT", format!("/v1/accounts/{}", pushed.id), rig.sign(pushed.revise()), 200),
        ("push", "POST", nsc.clone(), rig.sign(pushed.revise()), 200),
        ("read", "GET", nsc, none(), 200),
        ("issue", "POST", "/v1/accounts".into(), json!({"name": "new"}).to_string(), 201),
        ("issue", "PATCH", at(""), json!({"nats": {"limits": {"conn": 5}}}).to_string(), 200),
        ("issue", "PUT", at("/claims"), json!({"nats": {"limits": {"conn": 6}}}).to_string(), 200),
        ("issue", "POST", at("/users"), "{}".into(), 201),
        ("revoke", "POST", "/v1/revocations".into(), json!({"jwt": created.user.jwt}).to_string(), 200),
        ("revoke", "POST", at("/revocations"), json!({"user": Key::user().public()}).to_string(), 200),
        ("admin", "DELETE", at(&format!("/revocations/{revoked}")), none(), 200),
        ("revoke", "POST", at("/suspend"), none(), 200),
        ("admin", "POST", at("/resume"), none(), 200),
        ("revoke", "DELETE", format!("/v1/accounts/{}", doomed.id), none(), 200),
        ("purge", "DELETE", format!("/v1/accounts/{}?purge=true", purged.id), none(), 200),
        ("admin", "DELETE", "/v1/clusters/main/servers/main-0".into(), none(), 409),
        ("admin", "POST", "/v1/replication/reseed".into(), "{}".into(), 409),
        (
            "admin",
            "POST",
            "/v1/clusters/main/move".into(),
            json!({"code": "0", "old_cluster": "leave"}).to_string(),
            409,
        ),
    ]
}

#[tokio::test]
async fn a_token_is_taken_as_bearer_or_basic_password_and_only_whole() {
    let mut rig = Rig::prepare(Setup::plain());
    let hashed = "known-only-by-its-hash";
    let entry = json!({"name": "hashed", "sha256": HEXLOWER.encode(&Sha256::digest(hashed)), "scopes": ["read"]});
    rig.ward.tokens().push(entry.clone());
    rig.ward.start().await;

    rig.api.with_token(hashed).get("/v1/accounts").await.ok();
    let basic = |password| rig.api.anonymous().request("GET", "/v1/accounts").basic_auth("x", Some(password));
    Reply::to(basic(ADMIN_TOKEN)).await.ok();
    Reply::to(basic("wrong")).await.problem(401, "unauthenticated");
    let (short, long) = (&ADMIN_TOKEN[..ADMIN_TOKEN.len() - 1], &format!("{ADMIN_TOKEN}0"));
    for wrong in ["", short, long, &ADMIN_TOKEN.to_uppercase(), text(&entry["sha256"])] {
        rig.api.with_token(wrong).get("/v1/accounts").await.problem(401, "unauthenticated");
    }
}

#[tokio::test]
async fn anonymous_pull_opens_the_nsc_gets_and_nothing_else() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.config["api"]["anonymous_pull"] = json!(true);
    rig.ward.start().await;
    let (anyone, operator) = (rig.api.anonymous(), &rig.nats.operator);
    let (path, jwt) = (format!("/jwt/v1/accounts/{}", operator.system.id), operator.sign(&operator.system));

    assert_eq!(anyone.get(&path).await.text, jwt);
    assert_eq!(anyone.get("/jwt/v1/operator").await.text, operator.jwt());
    Reply::to(anyone.request("POST", &path).body(jwt)).await.problem(401, "unauthenticated");
    anyone.get("/v1/accounts").await.problem(401, "unauthenticated");
}

on!(scope_purge_alone_deletes_no_live_account: one_url);
async fn scope_purge_alone_deletes_no_live_account(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let (purger, both) = (rig.ward.add_token("purger", &["purge"]), rig.ward.add_token("both", &["purge", "revoke"]));
    rig.up().await;
    let (mut account, other) = (rig.account("orders").await, rig.account("other").await);

    assert_mentions(&purger.purge(&account.id).await.problem(403, "forbidden")["detail"], "revoke");
    rig.api.suspend(&account.id).await.delivered();
    purger.purge(&account.id).await.problem(403, "forbidden");
    both.purge(&other.id).await.delivered();

    // Whichever comes first, the purge does not delete what was restored.
    for _ in 0..5 {
        rig.api.delete_account(&account.id).await.delivered();
        let jwt = rig.sign(account.revise());
        let (restored, purged) = tokio::join!(rig.api.push_with(&jwt, "?restore=true"), purger.purge(&account.id));
        assert!([200, 410].contains(&restored.status) && [200, 403].contains(&purged.status), "{restored} {purged}");
        assert_eq!(rig.api.account(&account.id).await["state"] == "active", restored.status == 200);
    }
}

#[tokio::test]
async fn a_flood_of_refused_requests_takes_few_audit_entries_and_all_are_counted() {
    let mut rig = Rig::prepare(Setup::plain());
    let (reader, pusher) = (rig.ward.add_token("reader", &["read"]), rig.ward.add_token("pusher", &["push"]));
    rig.ward.start().await;
    let (api, target) = (rig.api.clone(), Key::account().public());
    let trail = async |actor: &str| api.pages(&format!("/v1/audit?actor={actor}"), "entries").await.concat();

    for _ in 0..50 {
        reader.suspend(&target).await.problem(403, "forbidden");
    }
    assert_eq!(column(&trail("reader").await.into(), "account"), [&target]);
    for n in 0..100 {
        reader.delete_account(&Key::account().public()).await.problem(403, "forbidden");
        pusher.put(&format!("/v1/accounts/{target}?unknown{n}"), "").await.problem(400, "malformed");
    }
    rig.ward.restart().await;

    for (actor, requests) in [("reader", 150), ("pusher", 100)] {
        let entries = trail(actor).await;
        let count =
            |entry: &Value| text(&entry["detail"]).split_once(" more since ").map_or(1, |(n, _)| n.parse().unwrap());
        assert!(entries.len() <= 12, "{entries:?}");
        assert_eq!(entries.iter().map(count).sum::<u32>(), requests, "{entries:?}");
    }
}
