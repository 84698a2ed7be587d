//! Logins by OIDC token.

use std::time::Instant;

use jsonwebtoken::Algorithm;

use super::harness::*;

on!(the_first_matching_rule_picks_the_account_and_fills_in_the_permissions: one_url, one_config);
async fn the_first_matching_rule_picks_the_account_and_fills_in_the_permissions(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let (pods, staff) = (site.account("pods").await.id, site.account("staff").await.id);
    let own = json!({"allow": ["ns.{{kubernetes.io.namespace}}.>"]});
    let rules = json!([
        {"match": {"kubernetes.io.serviceaccount.name": "worker", "sub": "pod"}, "account": pods,
         "permissions": {"pub": own, "sub": own}},
        {"match": {"groups": "staff"}, "account": staff},
    ]);
    site.put_issuer("corp", merged(provider.issuer_for(&pods), json!({"rules": rules}))).await.ok();
    let with = |claims| site.token(&provider.token(claims));
    let pod = |sub: &str, namespace: Value| {
        let kubernetes = merged(json!({"serviceaccount": {"name": "worker"}}), json!({"namespace": namespace}));
        with(json!({"sub": sub, "groups": ["staff"], "kubernetes.io": kubernetes}))
    };

    let mut guest = site.enter(&pod("pod", json!("shop"))).await;
    assert_eq!(site.identity(&guest).await, [pods.as_str(), "issuer/corp/pod"]);
    guest.assert_hears_itself("ns.shop.orders").await;
    assert!(!guest.may_publish("ns.bank.orders").await && !guest.may_subscribe("ns.*.orders").await);

    for member in [pod("half-a-match", json!("shop")), with(json!({"groups": ["a", "staff"], "aud": ["b", "nats"]}))] {
        let mut guest = site.enter(&member).await;
        assert_eq!(site.identity(&guest).await[0], staff);
        guest.assert_hears_itself("any.subject").await;
    }
    for groups in [json!(["staffers"]), json!([]), Value::Null] {
        site.assert_denied(&with(json!({"groups": groups})), "no_rule").await;
    }
    // These match the second rule too, which must not catch them.
    for namespace in list(&json!(["a.b", "*", ">", "a b", "a\tb", "$SYS", "", null])) {
        site.assert_denied(&pod("pod", namespace.clone()), "unsafe_claim").await;
    }
    site.ward.wait_for_metric("claimward_callouts_total", &["method=oidc", "outcome=allowed"], 3.0).await;
}

on!(a_token_that_does_not_check_out_is_denied_at_once: one_url, one_config);
async fn a_token_that_does_not_check_out_is_denied_at_once(setup: Setup) {
    let (site, provider, other) =
        (Site::start(setup.with_default_timeouts()).await, Provider::start(None).await, Provider::start(None).await);
    site.enter(&site.oidc_login("corp", &provider, &site.account("orders").await.id).await).await;
    let claims = provider.claims(json!({}));

    for token in [
        provider.token(json!({"exp": now() - 2})),
        provider.token(json!({"exp": null})),
        provider.token(json!({"nbf": now() + 500})),
        provider.token(json!({"nbf": "yesterday"})),
        provider.token(json!({"aud": "another"})),
        provider.token(json!({"aud": []})),
        provider.token(json!({"aud": null})),
        provider.key.unsigned(json!("none"), &claims) + ".",
        provider.key.unsigned(json!("ES256"), &claims) + ".",
        provider.key.sign_symmetrically(&claims),
        other.key.sign(&claims),
    ] {
        site.assert_denied(&site.token(&token), "invalid_token").await;
    }
    for token in
        [provider.token(json!({"iss": other.url})), provider.token(json!({"iss": null})), other.token(json!({}))]
    {
        site.assert_denied(&site.token(&token), "invalid_token|unknown_login").await;
    }
    assert!(other.state().requests.is_empty(), "a token made claimward call an issuer that nobody configured");
}

on!(keys_are_cached_and_follow_a_rotation: one_url, one_config);
async fn keys_are_cached_and_follow_a_rotation(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let first = site.oidc_login("corp", &provider, &site.account("orders").await.id).await;
    site.enter(&first).await;
    let fetched = provider.requests_for("/keys");
    for _ in 0..5 {
        site.enter(&first).await;
    }
    assert_eq!(provider.requests_for("/keys"), fetched);

    for (algorithm, id) in [(Algorithm::RS256, "second"), (Algorithm::EdDSA, "third")] {
        let key = TokenKey::generate(algorithm, id);
        provider.state().published = vec![key.jwk()];
        let next = site.token(&key.sign(&provider.claims(json!({}))));
        eventually("the new key is taken", async || site.admits(&next).await).await;
        site.assert_denied(&first, "invalid_token").await;
    }

    let (started, fetched) = (Instant::now(), provider.requests_for("/keys"));
    for n in 0..20 {
        let unknown = TokenKey::generate(Algorithm::ES256, &format!("unknown-{n}"));
        assert!(!site.admits(&site.token(&unknown.sign(&provider.claims(json!({}))))).await);
    }
    let fetches = (provider.requests_for("/keys") - fetched) as u64;
    assert!(fetches <= started.elapsed().as_secs() + 2, "unknown keys caused {fetches} fetches");
}

on!(a_jwks_url_replaces_discovery_and_is_not_followed_elsewhere: one_url, one_config);
async fn a_jwks_url_replaces_discovery_and_is_not_followed_elsewhere(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let issuer = provider.issuer_for(&site.account("orders").await.id);
    let at = |path| merged(issuer.clone(), json!({"jwks_url": format!("{}{path}", provider.url)}));
    let alice = site.token(&provider.token(json!({})));

    assert!(!list(&site.put_issuer("corp", at("/moved")).await.ok()["warnings"]).is_empty());
    site.assert_denied(&alice, "keys_unavailable").await;
    assert_eq!(provider.requests_for("/keys"), 0);

    site.put_issuer("corp", at("/keys")).await.ok();
    site.enter(&alice).await;
    assert_eq!(provider.requests_for(DISCOVERY), 0);

    for field in ["issuer", "jwks_url"] {
        let in_clear = merged(issuer.clone(), json!({field: "http://idp.invalid"}));
        site.put_issuer("clear", in_clear).await.problem(400, "malformed");
    }
}

on!(keys_come_over_https_with_a_listed_ca_and_bearer_token: one_url, one_config);
async fn keys_come_over_https_with_a_listed_ca_and_bearer_token(setup: Setup) {
    let (mut site, authority, bearer) = (Site::prepare(setup), Authority::generate(), "service-account-3f9a");
    let provider = Provider::start(Some(authority.acceptor())).await;
    provider.state().required_bearer = Some(bearer);
    site.folder.write("ca.pem", authority.pem());
    site.folder.write("bearer", format!("{bearer}\n"));
    let [ca, token, unlisted] = ["ca.pem", "bearer", "admin.token"].map(|name| site.folder.path(name));
    site.ward.config["issuer_files"] = json!([ca]);
    site.ward.config["issuer_tokens"] = json!({token.to_str().unwrap(): [provider.url]});
    site.up().await;
    let issuer = provider.issuer_for(&site.account("orders").await.id);
    let put = async |files| site.put_issuer("kubernetes", merged(issuer.clone(), files)).await;
    let pod = site.token(&provider.token(json!({})));

    put(json!({"ca_file": ca, "bearer_token_file": unlisted})).await.problem(403, "forbidden");
    put(json!({"ca_file": unlisted})).await.problem(403, "forbidden");
    put(json!({"bearer_token_file": token})).await.ok();
    site.assert_denied(&pod, "keys_unavailable").await;
    assert!(provider.state().requests.is_empty(), "a request went to a server that is not trusted");
    put(json!({"ca_file": ca})).await.ok();
    site.assert_denied(&pod, "keys_unavailable").await;

    put(json!({"ca_file": ca, "bearer_token_file": token})).await.ok();

    site.enter(&pod).await;
    assert!(!site.api.get("/v1/issuers/kubernetes").await.ok().to_string().contains(bearer));
    assert!(!site.ward.process.log().contains(bearer));
}
