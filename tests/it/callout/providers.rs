//! The keys and tokens that identity providers really give, and what is sent to them.

use data_encoding::BASE64URL_NOPAD;
use jsonwebtoken::Algorithm;

use super::harness::*;

on!(the_keys_and_tokens_of_common_providers_are_taken: one_url, one_config);
async fn the_keys_and_tokens_of_common_providers_are_taken(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let claims = provider.claims(json!({}));
    let [spiffe, x509] = ["spiffe", "x509"].map(|id| TokenKey::generate(Algorithm::ES256, id));
    let (rsa, (p521, by_p521)) = (TokenKey::generate(Algorithm::RS256, "rsa"), es512(&claims));
    let modulus = BASE64URL_NOPAD.decode(text(&rsa.jwk()["n"]).as_bytes()).unwrap();
    provider.state().published.extend([
        merged(spiffe.jwk(), json!({"use": "jwt-svid"})),
        merged(x509.jwk(), json!({"use": "x509-svid"})),
        merged(rsa.jwk(), json!({"n": BASE64URL_NOPAD.encode(&[vec![0], modulus].concat())})),
        p521,
    ]);
    site.oidc_login("corp", &provider, &site.account("orders").await.id).await;

    let mut failed = Vec::new();
    for (case, token) in [
        ("a SPIFFE key", spiffe.sign(&claims)),
        ("a leading zero", rsa.sign(&claims)),
        ("ES512", by_p521),
        ("client_id", provider.token(json!({"aud": null, "client_id": "nats"}))),
    ] {
        failed.extend((!site.admits(&site.token(&token)).await).then_some(case));
    }
    failed.extend((!provider.state().headers.contains("user-agent: claimward/")).then_some("User-Agent"));
    assert!(failed.is_empty(), "{failed:?}");

    for token in [
        x509.sign(&claims),
        es512(&claims).1,
        provider.token(json!({"aud": null, "client_id": "another"})),
        provider.token(json!({"aud": "another", "client_id": "nats"})),
    ] {
        site.assert_denied(&site.token(&token), "invalid_token").await;
    }
}

#[tokio::test]
async fn a_put_warns_when_no_key_is_usable() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let (account, key) = (site.account("orders").await.id, provider.key.jwk());
    let alice = site.oidc_login("corp", &provider, &account).await;
    site.enter(&alice).await;
    provider.state().published = vec![
        merged(key.clone(), json!({"use": "enc"})),
        merged(key.clone(), json!({"crv": "secp256k1"})),
        merged(key.clone(), json!({"y": key["x"]})),
        json!({"kty": "RSA", "n": BASE64URL_NOPAD.encode(&[0xFF; 128]), "e": "AQAB"}),
    ];

    let receipt = site.put_issuer("corp", provider.issuer_for(&account)).await.ok();

    for cause in ["no usable key", "enc", "secp256k1", "not a valid key", "1024 bits"] {
        assert_mentions(&receipt["warnings"], cause);
    }
    site.assert_denied(&alice, "keys_unavailable").await;
}

#[tokio::test]
async fn an_algorithm_that_is_not_supported_is_named() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let token = provider.key.unsigned(json!("ES256K"), &provider.claims(json!({}))) + ".AAAA";

    site.assert_denied(&site.token(&token), "invalid_token").await;

    eventually("the denial is logged", async || site.ward.process.log().contains("invalid_token")).await;
    assert!(site.ward.process.log().contains("ES256K"));
}

#[tokio::test]
async fn a_token_file_goes_only_to_the_hosts_that_it_is_paired_with() {
    let (mut site, bearer) = (Site::prepare(Setup::plain()), "service-account-3f9a");
    let (own, other) = (Provider::start(None).await, Provider::start(None).await);
    site.folder.write("bearer", bearer);
    let file = site.folder.path("bearer").display().to_string();
    site.ward.config["issuer_files"] = json!([file]);
    site.up().await;
    let account = site.account("orders").await.id;
    let put = async |site: &Site, provider: &Provider, fields: Value| {
        let issuer = merged(provider.issuer_for(&account), json!({"bearer_token_file": file}));
        site.put_issuer("corp", merged(issuer, fields)).await
    };
    let pair = async |site: &mut Site, hosts: Value| {
        site.ward.config["issuer_tokens"] = json!({&file: hosts});
        site.restart_ward().await;
        site.wait_for_responder().await;
    };
    let has_token = |provider: &Provider| std::mem::take(&mut provider.state().headers).contains(bearer);

    assert_mentions(&put(&site, &other, json!({})).await.problem(403, "forbidden"), "issuer_tokens");
    pair(&mut site, json!([own.url])).await;
    put(&site, &other, json!({})).await.problem(403, "forbidden");
    put(&site, &own, json!({"jwks_url": format!("{}/keys", other.url)})).await.problem(403, "forbidden");
    own.state().keys_at = Some(other.url.clone());
    put(&site, &own, json!({"jwks_url": format!("{}/moved", own.url)})).await.ok();
    assert!(other.state().requests.is_empty() && has_token(&own));
    put(&site, &own, json!({})).await.ok();
    assert!(other.requests_for("/keys") > 0 && !has_token(&other) && has_token(&own));

    pair(&mut site, json!([own.url, other.url])).await;
    let alice = site.token(&other.key.sign(&own.claims(json!({}))));
    site.enter(&alice).await;
    assert!(has_token(&other) && has_token(&own));

    pair(&mut site, json!([other.url])).await;
    site.assert_denied(&alice, "keys_unavailable").await;
    assert!(!has_token(&other) && !has_token(&own));
    assert_mentions(&site.api.get("/v1/issuers/corp").await.ok()["problems"], "issuer_tokens");
}
