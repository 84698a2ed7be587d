//! Logins by client certificate, on a server that wants one from claimward too.

use rcgen::SanType;

use super::harness::*;

on!(a_verified_certificate_logs_in_by_its_subject_or_an_alternative_name: one_url);
async fn a_verified_certificate_logs_in_by_its_subject_or_an_alternative_name(setup: Setup) {
    let authority = Authority::generate();
    let site = start_with_tls(setup, &authority).await;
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
        let mut guest = site.enter(&holder(name, alternatives).signed_by(site.sentinel.key.as_ref().unwrap())).await;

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

async fn start_with_tls(setup: Setup, authority: &Authority) -> Site {
    let mut site = Site::prepare(setup);
    site.folder.write("ca.pem", authority.pem());
    for (name, leaf) in [("server", authority.loopback()), ("ward", authority.leaf("claimward", vec![]))] {
        site.folder.write(&format!("{name}.crt"), leaf.certificate.pem());
        site.folder.write(&format!("{name}.key"), leaf.key.serialize_pem());
    }
    for (key, file) in [("tls_ca_file", "ca.pem"), ("tls_cert_file", "ward.crt"), ("tls_key_file", "ward.key")] {
        site.set(key, file);
    }
    let [ca, certificate, key] = ["ca.pem", "server.crt", "server.key"].map(|name| site.folder.path(name));
    let (server, operator) = (&site.nats[0], &site.nats.operator);
    let config = json!({
        "server_name": server.name, "listen": server.port.address(), "http": server.monitor_port.address(),
        "operator": operator.jwt(), "system_account": operator.system.id,
        "resolver": format!("URL({})", site.nats.resolver_url), "authorization": {"timeout": 20},
        "tls": {"ca_file": ca, "cert_file": certificate, "key_file": key, "verify": true, "timeout": 20},
    });
    server.configure(&format!("{config:#}\n"));
    site.ward.start().await;
    site.nats[0].start(setup.version).await;
    site.settle().await;
    site.wait_for_responder().await;
    site
}
