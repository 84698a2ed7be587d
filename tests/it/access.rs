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
    let mut pushed = rig.account("pushed").await;
    let created = rig.api.tenant("created").await;
    let (revoked, doomed, purged) = (Key::user().public(), rig.account("a").await, rig.account("b").await);
    rig.api.revoke(&created.id, &revoked).await.delivered();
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
