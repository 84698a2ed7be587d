//! The latest refused logins.

use super::harness::*;

on!(both denials_name_who_was_refused_and_why_and_never_a_secret: one_url, one_config);
async fn denials_name_who_was_refused_and_why_and_never_a_secret(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    site.put_login("app", &account, cheap_password()).await.delivered();
    site.oidc_login("corp", &provider, &account).await;
    let expired = provider.token(json!({"exp": now() - 5}));

    assert_listed(&site, site.password("app", "wrong-7f3a"), Some("app"), "wrong_secret", "callout").await;
    assert_listed(&site, site.password("secret-as-name", "x"), None, "unknown_login", "callout").await;
    assert_listed(&site, site.token(&expired), Some("issuer/corp/alice"), "expired", "callout").await;

    assert_keeps_secret(&site, &["wrong-7f3a", "secret-as-name", &expired]).await;
    let filtered = site.api.get("/v1/denials?identity=app").await.ok();
    assert_eq!(column(&filtered["denials"], "reason"), ["wrong_secret"]);
    assert_eq!(list(&site.api.get("/v1/denials").await.ok()["denials"]).len(), 3);
}

on!(both denials_include_those_that_a_server_makes_by_itself: one_url);
async fn denials_include_those_that_a_server_makes_by_itself(setup: Setup) {
    let site = Site::start(setup).await;
    let tenant = site.api.tenant("orders").await;
    site.put_login("app", &tenant.id, cheap_password()).await.delivered();
    let revoked = site.api.user_with(&tenant.id, json!({"name": "former", "bearer": true})).await;
    site.api.revoke(&tenant.id, &revoked.id).await.delivered();

    assert_listed(&site, site.password("app", "wrong-7f3a"), Some("app"), "wrong_secret", "callout").await;
    assert_listed(&site, Credential::of(json!({"jwt": revoked.jwt})), Some("former"), "revoked", "server").await;
    let without_jwt = Credential::of(json!({"user": "secret-as-name", "auth_token": "secret-token"}));
    assert_listed(&site, without_jwt, None, "no_credential", "server").await;
    let worker = site.api.user_with(&tenant.id, json!({"name": "worker"})).await;
    let of_worker = |key: &Key| Credential::of(json!({"jwt": worker.jwt})).signed_by(key);
    assert_listed(&site, of_worker(&Key::user()), Some("worker"), "refused_by_server", "server").await;

    site.api.patch(&tenant.id, json!({"nats": {"limits": {"conn": 1}}})).await.delivered();
    let _only = site.nats[0].connect(&tenant.user).await;
    assert_listed(&site, site.password("app", PASSWORD), Some("app"), "too_many_connections", "server").await;
    assert_listed(&site, of_worker(worker.key.as_ref().unwrap()), Some("worker"), "too_many_connections", "server")
        .await;

    assert_keeps_secret(&site, &["wrong-7f3a", "secret-as-name", "secret-token", &revoked.jwt, PASSWORD]).await;
    let log = site.ward.process.log();
    assert!(
        !log.contains("admitted") && log.lines().any(|line| line.contains("a server refused") && line.contains("app"))
    );
    assert_eq!(site.ward.metric("claimward_server_denials_total", &["reason=too_many_connections"]).await, 2.0);
    let filtered = site.api.get(&format!("/v1/denials?identity=app&account={}&limit=1", tenant.id)).await.ok();
    assert_eq!(column(&filtered["denials"], "reason"), ["too_many_connections"]);
    // A server reports the callout's refusals too, and they are listed once.
    assert_eq!(list(&site.api.get("/v1/denials").await.ok()["denials"]).len(), 6);
}

/// The credential is refused, and that adds one denial at the top of the list.
async fn assert_listed(site: &Site, credential: Credential, identity: Option<&str>, reason: &str, by: &str) {
    let rows = |answer: &Value| {
        let row =
            |one: &Value| json!(["identity", "reason", "refused_by", "address", "server"].map(|field| &one[field]));
        Vec::from_iter(list(&answer["denials"]).iter().map(row))
    };
    let mut expected = rows(&site.api.get("/v1/denials").await.ok());
    expected.insert(0, json!([identity, reason, by, "127.0.0.1", "main-0"]));
    assert!(!site.admits(&credential).await);
    site.api.get_when("/v1/denials", |answer| rows(answer) == expected).await;
}

async fn assert_keeps_secret(site: &Site, secrets: &[&str]) {
    let (answer, log) = (site.api.get("/v1/denials").await.ok(), site.ward.process.log());
    for secret in secrets {
        assert!(!answer.to_string().contains(secret) && !log.contains(secret), "{secret}");
    }
    assert_eq!((&answer["warnings"], &answer["unanswered"]), (&json!([]), &json!([])));
}

#[tokio::test]
async fn a_system_user_that_may_not_hear_of_refusals_works_and_says_so() {
    let mut site = Site::prepare(Setup::plain());
    site.nats.operator.system_user = site.nats.operator.system.user_deaf_to(&["$SYS.SERVER.*.CLIENT.>"]);
    site.nats.write_files();
    site.up().await;

    site.account("orders").await;

    site.api.get_when("/v1/denials", |answer| answer["warnings"].to_string().contains("CLIENT.AUTH.ERR")).await;
}
