//! API tokens that are made through the API, and those among them that are limited to accounts.

use std::collections::BTreeSet;

use crate::callout::harness::*;

async fn token(api: &Http, name: &str, body: Value) -> Http {
    api.with_token(text(&api.send("PUT", &format!("/v1/tokens/{name}"), body).await.delivered()["token"]))
}

async fn tenant_token(api: &Http, name: &str, accounts: &[&str]) -> Http {
    token(api, name, json!({"scopes": ["read", "issue", "revoke"], "accounts": accounts})).await
}

/// All that the platform can see, but for the audit trail and the times of use.
async fn everything(site: &Site, account: &str) -> Value {
    let mut all =
        json!([site.api.accounts("").await, site.api.get(&format!("/v1/accounts/{account}/users")).await.ok()]);
    for kind in ["roles", "shares", "logins", "issuers", "bans"] {
        all.as_array_mut().unwrap().push(site.api.get(&format!("/v1/{kind}")).await.ok());
    }
    all
}

#[tokio::test]
async fn no_route_shows_or_changes_another_tenants_data() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let creation = json!({"name": "secret-name", "external_id": "secret-id", "user": {"name": "secret-user"}});
    let Tenant { id: theirs, user } = Tenant::of(&Reply::to(site.api.creation("secret-key", &creation)).await);
    let ours = site.api.tenant("ours").await.id;
    let (tenant, other) =
        (tenant_token(&site.api, "ours", &[&ours]).await, tenant_token(&site.api, "secret-token", &[&theirs]).await);
    other.put_role(&theirs, "secret-role", json!({})).await.delivered();
    let login = site.password_login("secret-login", &theirs).await;
    for name in ["a", "z"] {
        site.put_login(name, &ours, json!({"token": true})).await.delivered();
    }
    site.put_issuer("secret-issuer", provider.issuer_for(&theirs)).await.delivered();
    site.ban("secret-ban", json!({"issuer": "secret-issuer", "subject": "secret-subject"})).await.delivered();
    for (name, from, to) in [("secret-share", &theirs, &ours), ("secret-share-back", &ours, &theirs)] {
        site.api.share(name, from, to, json!({"kind": "stream", "subject": name})).await.delivered();
    }
    let mut guest = site.enter(&login).await;
    site.assert_denied(&site.password("secret-login", "wrong"), "wrong_secret").await;
    other.issue(&ours, json!({})).await.problem(404, "not_found");
    other
        .send("PUT", "/v1/logins/secret-other", json!({"account": ours, "token": true}))
        .await
        .problem(404, "not_found");
    let (before, stranger) = (everything(&site, &theirs).await, Key::account().public());
    let document = site.api.get("/openapi.json").await.ok();
    let mut succeeded = BTreeSet::new();

    for (route, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap().iter().filter(|(name, _)| *name != "parameters") {
            let id = text(&operation["operationId"]);
            let body = |account: &str| match id {
                "put_login" | "patch_login" => json!({"account": account, "token": true}),
                "revoke" => json!({"user": user.id}),
                "revoke_jwt" | "push_account" | "nsc_push" => json!({"jwt": user.jwt}),
                "explain" => json!({"name": "secret-login", "password": PASSWORD}),
                "create_account" => creation.clone(),
                "put_share" => json!({"from": theirs, "to": ours, "kind": "stream", "subject": "taken"}),
                "put_token" => json!({"scopes": ["read"]}),
                _ => json!({}),
            };
            let kind = route.split('/').nth(2).unwrap().trim_end_matches('s');
            let name = if kind == "cluster" { "main".into() } else { format!("secret-{kind}") };
            let send = async |account: &str, query: &str| {
                let values = [
                    ("{key}", account),
                    ("{user}", &user.id),
                    ("{role}", "secret-role"),
                    ("{name}", &name),
                    ("{server}", "main-0"),
                ];
                let path = values.iter().fold(route.clone(), |path, (parameter, value)| path.replace(parameter, value));
                assert!(!path.contains('{'), "give this test a value for {path}");
                let request =
                    tenant.request(&method.to_uppercase(), &format!("{path}{}", query.replace("KEY", account)));
                Reply::to(request.header("Idempotency-Key", "secret-key").json(&body(account))).await
            };
            let filters = [
                "account=KEY",
                "limit=1",
                "name=secret-name",
                "external_id=secret-id",
                "identity=secret-login",
                "actor=secret-token",
                "create=true",
            ];
            let parameters = operation.get("parameters").map(|all| column(all, "name")).unwrap_or_default();
            let is_taken = |filter: &&str| parameters.contains(&filter.split('=').next().unwrap());

            for query in filters.into_iter().filter(is_taken).map(|filter| format!("?{filter}")).chain([String::new()])
            {
                let (reply, unknown) = (send(&theirs, &query).await, send(&stranger, &query).await);
                let told = reply.text.replace(&format!("no login {name}"), "");
                assert!(
                    !told.contains("secret") && !told.contains(&theirs) && !told.contains(&user.id),
                    "{id}{query}: {reply}"
                );
                assert_eq!((reply.status, &reply.text), (unknown.status, &unknown.text), "{id}{query}");
                assert!(reply.status != 400 && reply.status < 500, "{id}{query} was not tried: {reply}");
                succeeded.extend((reply.status < 300).then_some(id));
            }
            if method == "get" && route.contains("{key}") && !route.contains("{role}") {
                let reply = send(&ours, "").await;
                assert!(
                    !reply.text.contains("secret-share")
                        && !reply.text.contains(&theirs)
                        && !reply.text.contains("eyJ"),
                    "{id}: {reply}"
                );
            }
        }
    }

    assert_eq!(
        succeeded,
        ["explain", "list_accounts", "list_connections", "list_denials", "list_logins", "read_audit_trail"].into()
    );
    assert_eq!(everything(&site, &theirs).await, before);
    guest.assert_open().await;
    let take = async || {
        tenant
            .send("PUT", "/v1/logins/secret-login", json!({"account": ours, "token": true}))
            .await
            .problem(409, "name_taken")
    };
    take().await;
    other.delete("/v1/logins/secret-login").await.delivered();
    other.delete("/v1/logins/secret-login").await.delivered();
    take().await;
    tenant.delete("/v1/logins/secret-login").await.problem(404, "not_found");
}

on!(a_tenant_manages_its_own_and_cannot_widen_its_account: one_url, one_config);
async fn a_tenant_manages_its_own_and_cannot_widen_its_account(setup: Setup) {
    let site = Site::start(setup).await;
    let (id, second, other) =
        (site.account("orders").await.id, site.account("billing").await.id, site.account("other").await.id);
    let (tenant, both) =
        (tenant_token(&site.api, "orders", &[&id]).await, tenant_token(&site.api, "both", &[&id, &second]).await);
    let _other = site.enter(&site.token_login("between", &other).await).await;

    tenant.put_role(&id, "reader", json!({"permissions": {"pub": {"allow": ["news"]}}})).await.delivered();
    let login = merged(cheap_password(), json!({"account": id, "role": "reader"}));
    tenant.send("PUT", "/v1/logins/app", login.clone()).await.delivered();
    both.send("PUT", "/v1/logins/clerk", json!({"account": second, "token": true})).await.delivered();

    let mut guest = site.enter(&site.password("app", PASSWORD)).await;
    assert!(!guest.may_publish("other").await);
    let connections = tenant.get("/v1/connections").await.ok()["connections"].take();
    assert_eq!((column(&connections, "identity"), column(&connections, "role")), (vec!["app"], vec!["reader"]));
    assert_eq!(tenant.post("/v1/explain", json!({"name": "app", "password": PASSWORD})).await.ok()["admitted"], true);
    assert_eq!(column(&json!(both.pages("/v1/logins?limit=1", "logins").await.concat()), "name"), ["app", "clerk"]);
    both.get("/v1/connections").await.problem(400, "malformed");
    assert_eq!(column(&tenant.get("/v1/audit?limit=1").await.ok()["entries"], "action"), ["put_role"]);
    tenant.put_role(&other, "reader", json!({})).await.problem(404, "not_found");
    tenant.send("PATCH", "/v1/logins/app", json!({"account": other})).await.problem(404, "not_found");
    tenant.send("PUT", "/v1/logins/app?owner=git", login).await.problem(403, "forbidden");
    tenant
        .send("PUT", "/v1/logins/device", json!({"account": id, "certificate": "CN=theirs"}))
        .await
        .problem(403, "forbidden");
    tenant.delete("/v1/logins/app").await.delivered();
    assert_all_gone(&mut [guest]).await;
    if !setup.has_operator {
        return;
    }

    let user = tenant.user_with(&id, json!({"role": "reader"})).await;
    let mut client = site.nats[0].connect(&user).await;
    tenant.revoke(&id, &user.id).await.delivered();
    client.assert_dropped().await;
    site.api.suspend(&id).await.delivered();
    for reply in [
        tenant.patch(&id, json!({"nats": {"limits": {"conn": -1}}})).await,
        tenant.send("PUT", &format!("/v1/accounts/{id}/claims"), json!({})).await,
        tenant.post(&format!("/v1/accounts/{id}/rollback"), json!({"generation": 1})).await,
        tenant.push(&site.stored(&id).await).await,
        tenant.resume(&id).await,
        tenant.lift(&id, &user.id).await,
    ] {
        reply.problem(403, "forbidden");
    }
    assert_mentions(&site.api.get("/v1/audit?actor=orders").await.ok(), "POST /v1/accounts/{key}/rollback");
}

#[tokio::test]
async fn a_token_is_shown_once_ends_when_it_is_replaced_and_stays_deleted_after_a_restore() {
    let mut rig = Rig::prepare(Setup::plain());
    let limited = rig.ward.add_token("limited", &["admin"]);
    rig.ward.tokens()[1]["clusters"] = json!(["main"]);
    rig.up().await;
    let (id, read) = (rig.account("orders").await.id, json!({"scopes": ["read"]}));
    for (name, body, status) in [
        ("admin", read.clone(), 409),
        ("new", json!({"scopes": []}), 400),
        ("new", json!({"scopes": ["admin"], "accounts": [id]}), 400),
        ("new", json!({"scopes": ["read"], "accounts": []}), 400),
        ("new", json!({"scopes": ["read"], "accounts": [Key::account().public()]}), 404),
        ("new", json!({"scopes": ["read"], "accounts": [rig.nats.operator.system.id]}), 409),
    ] {
        rig.api.send("PUT", &format!("/v1/tokens/{name}"), body).await.has_status(status);
    }
    let secret = rig.api.send("PUT", "/v1/tokens/reader", read.clone()).await.delivered()["token"].take();
    let (first, brief) = (
        rig.api.with_token(text(&secret)),
        token(&limited, "brief", json!({"scopes": ["read"], "expires_in": "1s"})).await,
    );
    assert!(rig.api.get("/v1/tokens/reader").await.ok()["last_used_at"].is_null());

    first.get("/v1/clusters").await.ok();
    first.suspend(&id).await.problem(403, "forbidden");
    first.get("/v1/tokens").await.problem(403, "forbidden");
    first.with_token(&format!("{}x", text(&secret))).get("/v1/clusters").await.problem(401, "unauthenticated");
    let listed = rig.api.get_when("/v1/tokens", |page| page["tokens"][1]["last_used_at"].is_string()).await;
    assert_eq!(listed["tokens"][0]["clusters"], json!(["main"]));
    limited.delete("/v1/tokens/reader").await.problem(403, "forbidden");
    eventually("it has expired", async || brief.get("/v1/clusters").await.status == 401).await;
    let second = token(&rig.api, "reader", read).await;
    first.get("/v1/clusters").await.problem(401, "unauthenticated");

    Finished::run(rig.ward.configured("backup").arg(rig.folder.path("backup"))).await.succeeded();
    rig.api.delete("/v1/tokens/reader").await.delivered();
    rig.ward.stop().await;
    let report = Finished::run(rig.ward.configured("restore").arg(rig.folder.path("backup"))).await.succeeded();
    assert!(report.contains("the deletion of token reader"), "{report}");
    rig.ward.start().await;
    second.get("/v1/clusters").await.problem(401, "unauthenticated");
    let secret = text(&secret).rsplit('.').next().unwrap();
    let files = files_under(&rig.folder.path("data"));
    assert!(
        !rig.ward.process.log().contains(secret)
            && files.iter().all(|file| !contains(&std::fs::read(file).unwrap(), secret.as_bytes()))
    );
}
