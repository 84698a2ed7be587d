//! Servers that do not send their clients to this callout, and clients that pose as servers.

use nkeys::{KeyPair, XKey};

use crate::{callout::harness::*, doctor::report::Report};

on!(a_server_that_is_wired_wrongly_makes_writes_a_503_and_doctor_prints_the_fix: one_config);
async fn a_server_that_is_wired_wrongly_makes_writes_a_503_and_doctor_prints_the_fix(setup: Setup) {
    let mut site = Site::prepare(setup);
    site.nats.conf.accounts["orders"]["users"] = json!([{"user": "anybody", "password": PASSWORD}]);
    site.up().await;
    Report::on(&site).await.is_sound().has("ok", "callout", "this callout").has("ok", "auth_users", "only claimward");
    let right = site.nats.conf.callout.clone();
    let with = |fields| merged(right.clone(), fields);

    for (callout, extra, fault) in [
        (Value::Null, "", "no auth_callout"),
        (with(json!({"account": "billing"})), "", "no auth_callout"),
        (with(json!({"issuer": Key::account().public()})), "", "another issuer"),
        (with(json!({"xkey": XKey::new().public_key()})), "", "xkey"),
        (with(json!({"xkey": null})), "", "xkey"),
        (with(json!({"auth_users": ["sys", "auth", "anybody"]})), "no_auth_user: anybody", "no_auth_user"),
    ] {
        (site.nats.conf.callout, site.nats.extra_config) = (callout, extra.into());
        site.nats.restart().await;

        site.status_when(|status| status["reason"].to_string().contains(fault)).await;
        let refusal = site.put_login("app", "orders", cheap_password()).await.problem(503, "callout_not_wired");
        assert_mentions(&refusal["detail"], fault);
        let block = format!("auth_callout {{ issuer: {}, account: \\\"AUTH\\\"", text(&right["issuer"]));
        Report::on(&site).await.has("fail", "callout", fault).has("fail", "callout", &block);
    }

    (site.nats.conf.callout, site.nats.extra_config) = (right, String::new());
    site.restart_servers().await;
    site.wait_for_responder().await;
    site.enter(&site.password_login("app", "orders").await).await;
    assert_eq!(site.api.get("/v1/denials?reason=no_credential").await.json["denials"].get(0), None);
}

on!(a_user_that_skips_the_callout_is_named_and_its_namesake_is_not_called_deleted: one_config);
async fn a_user_that_skips_the_callout_is_named_and_its_namesake_is_not_called_deleted(setup: Setup) {
    let mut site = Site::prepare(setup);
    site.nats.conf.accounts["orders"]["users"] = json!([{"user": "legacy", "password": PASSWORD}]);
    site.nats.conf.callout["auth_users"] = json!(["sys", "auth", "legacy"]);
    site.up().await;
    let legacy = site.password_login("legacy", "orders").await;
    let _idle = site.enter(&legacy).await;

    Report::on(&site).await.has("warn", "auth_users", "legacy");
    assert_mentions(&site.api.delete("/v1/logins/legacy").await.has_status(503)["detail"], "auth_users");
}

/// 2.10 has no `allowed_accounts` in nats.conf.
#[tokio::test]
async fn a_user_of_an_account_that_the_callout_leaves_out_is_named() {
    let mut site = Site::prepare(Setup::one_config(Version::Newest));
    site.nats.conf.accounts["orders"]["users"] = json!([{"user": "legacy", "password": PASSWORD}]);
    site.nats.conf.callout["allowed_accounts"] = json!(["billing"]);
    site.up().await;
    let _idle = site.enter(&site.password("legacy", PASSWORD)).await;

    Report::on(&site).await.has("warn", "auth_users", "legacy").has("warn", "auth_users", "no allowed_accounts");
}

on!(a_client_of_a_listener_with_its_own_authorization_is_named: one_config);
async fn a_client_of_a_listener_with_its_own_authorization_is_named(setup: Setup) {
    let (mut site, port) = (Site::prepare(setup), Port::reserve());
    let own = format!("authorization {{ user: edge, password: {PASSWORD:?}, account: orders, timeout: 20 }}");
    site.nats.extra_config = format!("leafnodes {{ listen: {:?}, {own} }}", port.address());
    site.up().await;
    let _leaf = LeafNode::start(&site, &port, "shop", &format!("edge:{PASSWORD}")).await;

    Report::on(&site).await.has("warn", "auth_users", "in orders").has("warn", "auth_users", "leafnodes");
}

on!(both a_client_in_the_callout_account_gets_no_answer_to_a_request_of_its_own: one_config);
async fn a_client_in_the_callout_account_gets_no_answer_to_a_request_of_its_own(setup: Setup) {
    let mut site = Site::prepare(setup);
    site.remove_xkey();
    site.up().await;
    let alice = site.password_login("alice", "orders").await;
    let mut client = site.nats[0].connect(&site.callout.user()).await;
    client.subscribe("$SYS.REQ.USER.AUTH").await;
    site.enter(&alice).await;
    let overheard = client.receive("$SYS.REQ.USER.AUTH").await.body;
    let own_server = Key::from_seed(&KeyPair::new_server().seed().unwrap());
    let forged = |password: &str| {
        let mut claims = claims_of(&overheard);
        claims["exp"] = json!(now() + 30);
        claims["nats"]["server_id"]["id"] = json!(own_server.public());
        claims["nats"]["connect_opts"]["pass"] = json!(password);
        // The wait for an unknown server ends with this.
        claims["iat"] = json!(now() + 29);
        own_server.sign_jwt(&claims)
    };

    for (inbox, request) in [
        ("_INBOX", &overheard),
        ("_INBOX", &forged(PASSWORD)),
        ("$SYS._INBOX", &forged(PASSWORD)),
        ("$SYS._INBOX", &forged("wrong")),
    ] {
        client.inbox_prefix = inbox.into();
        // A server keeps a client from using its reply subjects, or else the answer is empty.
        client.subscribe(&format!("{inbox}.>")).await;
        let (before, reply) = (site.denials("invalid_request").await, client.ask("$SYS.REQ.USER.AUTH", request).await);
        if !client.was_denied("$SYS.REQ.USER.AUTH").await {
            assert_eq!(client.receive(&reply).await.body, "");
            assert_eq!(site.denials("invalid_request").await, before + 1.0);
        }
    }
    assert_eq!(site.ward.metric("claimward_callouts_total", &["outcome=allowed"]).await, 1.0);
    assert_eq!(site.denials("wrong_secret").await, 0.0);
}

on!(both a_server_that_no_address_leads_to_makes_writes_a_503: three_config);
async fn a_server_that_no_address_leads_to_makes_writes_a_503(setup: Setup) {
    let mut site = Site::prepare(setup);
    site.nats.hides_peers = true;
    let (all, two) = (site.nats.url(), format!("{},{}", site.nats[0].url(), site.nats[1].url()));
    site.set("url", &two);
    site.ward.start().await;
    site.nats.start().await;

    site.status_when(|status| status["reason"].to_string().contains("main-2: its callout cannot be tried")).await;
    site.put_login("leaver", "orders", cheap_password()).await.problem(503, "callout_not_wired");
    site.api.delete("/v1/logins/leaver").await.problem(503, "callout_not_wired");
    Report::on(&site).await.has("fail", "callout", "add its address to the cluster's url");

    site.set("url", &all);
    site.ward.restart().await;
    let code = site.status_when(|status| status["move"].is_object()).await["move"]["code"].take();
    site.api.post("/v1/clusters/main/move", json!({"code": code, "old_cluster": "leave"})).await.ok();
    site.wait_for_responder().await;
    site.enter_everywhere(&site.password_login("app", "orders").await).await;
    site.api.delete("/v1/logins/leaver").await.delivered();
}
