//! The latest refused logins.

use super::harness::*;

on!(both denials_name_who_was_refused_and_why_and_never_a_secret: one_url);
async fn denials_name_who_was_refused_and_why_and_never_a_secret(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let tenant = site.api.tenant("orders").await;
    site.put_login("app", &tenant.id, cheap_password()).await.delivered();
    site.oidc_login("corp", &provider, &tenant.id).await;
    let revoked = site.api.user_with(&tenant.id, json!({"name": "former", "bearer": true})).await;
    site.api.revoke(&tenant.id, &revoked.id).await.delivered();
    let expired = provider.token(json!({"exp": now() - 5}));
    let mut expected = Vec::new();
    let mut assert_listed = async |credential: Credential, identity: Option<&str>, reason: &str, by: &str| {
        assert!(!site.admits(&credential).await);
        expected.insert(0, json!([identity, reason, by, "127.0.0.1", "main-0"]));
        let fields =
            |one: &Value| json!(["identity", "reason", "refused_by", "address", "server"].map(|field| &one[field]));
        site.api
            .get_when("/v1/denials", |answer| list(&answer["denials"]).iter().map(fields).eq(expected.iter().cloned()))
            .await;
    };

    assert_listed(site.password("app", "wrong-7f3a"), Some("app"), "wrong_secret", "callout").await;
    assert_listed(site.password("secret-as-name", "x"), None, "unknown_login", "callout").await;
    assert_listed(site.token(&expired), Some("issuer/corp/alice"), "expired", "callout").await;
    assert_listed(Credential::of(json!({"jwt": revoked.jwt})), Some("former"), "revoked", "server").await;
    assert_listed(
        Credential::of(json!({"user": "secret-as-name", "auth_token": "secret-token"})),
        None,
        "no_credential",
        "server",
    )
    .await;
    let worker = site.api.user_with(&tenant.id, json!({"name": "worker"})).await;
    let of_worker = Credential::of(json!({"jwt": worker.jwt}));
    assert_listed(of_worker.clone().signed_by(&Key::user()), Some("worker"), "refused_by_server", "server").await;

    site.api.patch(&tenant.id, json!({"nats": {"limits": {"conn": 1}}})).await.delivered();
    let _only = site.nats[0].connect(&tenant.user).await;
    assert_listed(site.password("app", PASSWORD), Some("app"), "too_many_connections", "server").await;
    assert_listed(of_worker.signed_by(worker.key.as_ref().unwrap()), Some("worker"), "too_many_connections", "server")
        .await;

    let (answer, log) = (site.api.get("/v1/denials").await.ok(), site.ward.process.log());
    for secret in ["wrong-7f3a", "secret-as-name", "secret-token", &expired, &revoked.jwt, PASSWORD] {
        assert!(!answer.to_string().contains(secret) && !log.contains(secret), "{secret}");
    }
    assert!(
        !log.contains("admitted") && log.lines().any(|line| line.contains("a server refused") && line.contains("app"))
    );
    assert_eq!(site.ward.metric("claimward_server_denials_total", &["reason=too_many_connections"]).await, 2.0);
    assert_eq!((&answer["warnings"], &answer["unanswered"]), (&json!([]), &json!([])));
    let filtered = site.api.get(&format!("/v1/denials?identity=app&account={}&limit=1", tenant.id)).await.ok();
    assert_eq!(column(&filtered["denials"], "reason"), ["too_many_connections"]);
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
