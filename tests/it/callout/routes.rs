//! The routes for logins and issuers.

use super::harness::*;

#[tokio::test]
async fn each_route_takes_exactly_its_scope_and_writes_are_audited() {
    let (mut site, provider) = (Site::prepare(Setup::plain()), Provider::start(None).await);
    let callers =
        ["read", "push", "issue", "revoke", "purge"].map(|scope| (scope, site.ward.add_token(scope, &[scope])));
    site.up().await;
    let account = site.account("orders").await.id;

    for (needed, method, path, body) in [
        ("issue", "PUT", "/v1/logins/robot", json!({"account": account, "token": true})),
        ("issue", "PATCH", "/v1/logins/robot", json!({"session": "1h"})),
        ("read", "GET", "/v1/logins", Value::Null),
        ("read", "GET", "/v1/logins/robot", Value::Null),
        ("revoke", "DELETE", "/v1/logins/robot", Value::Null),
        ("admin", "PUT", "/v1/issuers/corp", provider.issuer_for(&account)),
        ("admin", "GET", "/v1/issuers", Value::Null),
        ("admin", "GET", "/v1/issuers/corp", Value::Null),
        ("admin", "DELETE", "/v1/issuers/corp", Value::Null),
    ] {
        site.api.anonymous().send(method, path, body.clone()).await.problem(401, "unauthenticated");
        for (scope, caller) in &callers {
            let reply = caller.send(method, path, body.clone()).await;
            assert_eq!(reply.status, if *scope == needed { 200 } else { 403 }, "{method} {path} as {scope}: {reply}");
        }
        site.api.send(method, path, body).await.ok();
    }

    let entries = site.api.pages("/v1/audit?limit=100", "entries").await.concat();
    for (actor, action) in
        [("issue", "put_login"), ("revoke", "delete_login"), ("admin", "put_issuer"), ("admin", "delete_issuer")]
    {
        assert!(entries.iter().any(|entry| entry["actor"] == actor && entry["action"] == action), "no {action}");
    }
}

#[tokio::test]
async fn logins_are_listed_by_account_and_page_without_their_secrets() {
    let (site, nkey) = (Site::start(Setup::plain()).await, Key::user().public());
    let (orders, other) = (site.account("orders").await.id, site.account("other").await.id);
    let permissions = json!({"pub": {"allow": ["orders.>"]}});
    site.put_login("a", &orders, json!({"nkey": nkey, "permissions": permissions, "session": "1h"})).await.delivered();
    site.token_login("b", &other).await;
    site.put_login("c", &orders, cheap_password()).await.delivered();
    site.token_login("d", &orders).await;

    let pages = site.api.pages(&format!("/v1/logins?account={orders}&limit=2"), "logins").await;

    let logins = json!(pages.concat());
    assert_eq!(pages[0].len(), 2);
    assert_eq!(column(&logins, "name"), ["a", "c", "d"]);
    assert_eq!(column(&logins, "method"), ["nkey", "password", "token"]);
    assert!(!logins.to_string().contains("$2b$") && logins[2]["token"].is_null(), "{logins}");
    let login = site.api.get("/v1/logins/a").await.ok();
    assert_eq!(login, logins[0]);
    let expected = json!({"account": orders, "cluster": "main", "nkey": nkey, "state": "active"});
    assert_eq!(merged(login.clone(), expected), merged(login.clone(), json!({})));
    assert!(login["permissions"]["pub"]["allow"] == json!(["orders.>"]) && !login["session"].is_null(), "{login}");
}

#[tokio::test]
async fn a_faulty_login_is_refused_and_an_nkey_belongs_to_one_login_at_a_time() {
    let (site, key) = (Site::start(Setup::plain()).await, Key::user());
    let account = site.account("orders").await.id;
    let (by_token, by_nkey) = (|| json!({"token": true}), || json!({"nkey": key.public()}));

    for body in
        [json!({}), json!({"token": false}), merged(by_token(), by_nkey()), json!({"token": true, "sesion": "1h"})]
    {
        site.put_login("faulty", &account, body).await.problem(400, "malformed");
    }
    for name in ["a%20b", "issuer%2Fcorp", "a*", &"a".repeat(129)] {
        site.put_login(name, &account, by_token()).await.problem(400, "malformed");
    }
    let typo = site.put_login("faulty", &account, json!({"token": true, "permissions": {"publish": {}}})).await;
    assert!([400, 422].contains(&typo.status), "{typo}");
    site.put_login("faulty", &Key::account().public(), by_token()).await.problem(404, "not_found");
    assert_eq!(site.api.get("/v1/logins").await.ok()["logins"], json!([]));

    let longest = format!("{:a<128}", "A0_.@+-");
    site.put_login("first", &account, by_nkey()).await.delivered();
    site.put_login(&longest, &account, by_nkey()).await.problem(409, "credential_in_use");
    site.api.delete("/v1/logins/first").await.ok();
    site.put_login(&longest, &account, by_nkey()).await.delivered();
    let guest = site.enter(&site.sentinel_alone().signed_by(&key)).await;
    assert_eq!(site.identity(&guest).await, [account, longest]);
}

#[tokio::test]
async fn a_login_that_no_callout_would_serve_is_refused() {
    let rig = Rig::start(Setup::plain()).await;
    let body = json!({"account": rig.account("orders").await.id, "token": true});
    rig.api.send("PUT", "/v1/logins/robot", body).await.problem(409, "no_callout");
    assert_eq!(rig.api.cluster("main").await.get("callout"), Some(&Value::Null));

    let (mut site, allowed) = (Site::prepare(Setup::plain()), Account::named("allowed"));
    site.callout.claims["nats"]["authorization"]["allowed_accounts"] = json!([allowed.id]);
    site.up().await;
    site.push(&allowed).await.delivered();
    site.enter(&site.token_login("robot", &allowed.id).await).await;
    let unlisted = site.account("unlisted").await.id;
    site.put_login("other", &unlisted, json!({"token": true})).await.problem(409, "no_callout");
}
