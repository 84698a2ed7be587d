//! Logins by client certificate, on a server that wants one from claimward too.

use rcgen::SanType;

use super::harness::*;

on!(a_verified_certificate_logs_in_by_its_subject_or_an_alternative_name: one_url, one_config);
async fn a_verified_certificate_logs_in_by_its_subject_or_an_alternative_name(setup: Setup) {
    let authority = Authority::generate();
    let site = Site::start_with_tls(setup, &authority).await;
    let account = site.account("orders").await.id;
    let holder =
        |name, alternatives| site.sentinel_alone().over(authority.connector(&authority.leaf(name, alternatives)));
    let ascii = |name: &str| name.try_into().unwrap();

    for (name, certificate, alternatives) in [
        ("app", "CN=app,O=Acme", vec![]),
        ("reversed", "O=Acme,CN=reversed", vec![]),
        ("dns", "app.test", vec![SanType::DnsName(ascii("other.test")), SanType::DnsName(ascii("app.test"))]),
        ("email", "app@acme.test", vec![SanType::Rfc822Name(ascii("app@acme.test"))]),
        ("uri", "spiffe://acme.test/app", vec![SanType::URI(ascii("spiffe://acme.test/app"))]),
        ("ip", "127.0.0.9", vec![SanType::IpAddress([127, 0, 0, 9].into())]),
    ] {
        let body = json!({"certificate": certificate, "permissions": {"pub": {"allow": [name]}}});
        assert_eq!(site.put_login(name, &account, body).await.delivered()["method"], "certificate");

        // Stock clients sign with the sentinel's key, which must not hide the certificate.
        let connector = authority.connector(&authority.leaf(name, alternatives));
        let mut guest = site.enter(&site.signing_sentinel().over(connector)).await;

        assert_eq!(site.identity(&guest).await, [account.as_str(), name]);
        guest.assert_hears_itself(name).await;
        assert!(!guest.may_publish("elsewhere").await);
    }

    site.put_login("twin", &account, json!({"certificate": "O=Acme,CN=app"})).await.problem(409, "credential_in_use");
    // Only the leaf counts, and only its whole subject; a common name is no alternative name.
    for (name, certificate) in [("root", "CN=authority,O=Acme"), ("part", "CN=stranger")] {
        site.put_login(name, &account, json!({"certificate": certificate})).await.delivered();
    }
    for name in ["stranger", "app.test"] {
        site.assert_denied(&holder(name, vec![]), "unknown_login").await;
    }
    let app = holder("app", vec![]);
    site.assert_denied(&app.clone().with("user", "app").with("pass", "x"), "unknown_login|wrong_secret").await;
    let guest = site.enter(&app).await;
    site.api.delete("/v1/logins/app").await.ok();
    assert_all_gone(&mut [guest]).await;
    site.assert_denied(&app, "unknown_login").await;
}

on!(a_certificates_ban_or_expiry_ends_its_connections_and_not_those_of_its_twin: one_url, one_config);
async fn a_certificates_ban_or_expiry_ends_its_connections_and_not_those_of_its_twin(setup: Setup) {
    let authority = Authority::generate();
    let site = Site::start_with_tls(setup, &authority).await;
    let (account, other) = (site.account("orders").await.id, site.account("billing").await.id);
    site.put_login("device", &account, json!({"certificate": "CN=device,O=Acme"})).await.delivered();
    let by_token = site.token_login("robot", &other).await;
    let [stolen, twin] = [(); 2].map(|()| authority.leaf("device", vec![]));
    let holder = |leaf| site.sentinel_alone().over(authority.connector(leaf));
    let with_token = by_token.over(authority.connector(&stolen));
    let (mut gone, mut stays) =
        ([site.enter(&holder(&stolen)).await, site.enter(&with_token).await], site.enter(&holder(&twin)).await);
    let listed = site.api.get("/v1/connections?identity=robot").await.ok();
    assert_eq!(column(&listed["connections"], "certificate_sha256"), [stolen.sha256()]);
    // So that only the servers' lists can lead to the connections.
    let mut site = site;
    site.restart_ward().await;
    site.wait_for_responder().await;
    let holder = |leaf| site.sentinel_alone().over(authority.connector(leaf));

    site.ban("stolen", json!({"certificate_sha256": stolen.sha256().to_uppercase()})).await.delivered();

    assert_all_gone(&mut gone).await;
    stays.assert_open().await;
    site.assert_denied(&holder(&stolen), "banned").await;
    site.assert_denied(&with_token, "banned").await;
    assert_eq!(site.explain(json!({"certificate": stolen.certificate.pem()})).await["reason"], "banned");

    let end = now() + 8;
    let short_lived = authority.leaf_until("device", end);
    assert!(site.explain(json!({"certificate": short_lived.certificate.pem()})).await["expires_at"].is_string());
    let mut guest = site.enter(&holder(&short_lived)).await;
    guest.wait_until_dropped().await;
    assert!(guest.heard.contains("Expired") && now() >= end - 2, "{}", guest.heard);
    // Its certificate ends in the year 4096, which is past what a server can count.
    stays.assert_open().await;
}
