//! ETags, `If-Match` and `If-None-Match`.

use futures_util::future::join_all;

use crate::replicas::pods::*;

async fn send_if(api: &Http, method: &str, path: &str, (header, tag): (&str, &str), body: &Value) -> Reply {
    let request = api.request(method, path).header(header, tag);
    Reply::to(if body.is_null() { request } else { request.json(body) }).await
}

/// A resource's path, and a body that differs with `n`.
fn resources(provider: &Provider, [one, other]: [&str; 2], n: usize) -> [(String, Value); 6] {
    let permissions = json!({"pub": {"allow": [format!("s{n}")]}});
    let rules = json!([{"match": {"team": format!("t{n}")}, "account": one}]);
    [
        (format!("/v1/accounts/{one}/roles/reader"), json!({"permissions": permissions})),
        ("/v1/shares/prices".into(), json!({"from": one, "to": other, "kind": "stream", "subject": format!("s{n}")})),
        ("/v1/logins/app".into(), json!({"account": one, "token": true})),
        ("/v1/issuers/corp".into(), provider.issuer_with(rules)),
        ("/v1/bans/left".into(), json!({"certificate_sha256": format!("{n:064}")})),
        ("/v1/tokens/portal".into(), json!({"scopes": ["read"]})),
    ]
}

#[tokio::test]
async fn every_write_changes_nothing_unless_its_condition_holds() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    let (Tenant { id, user }, other, api) =
        (site.api.tenant("one").await, site.api.tenant("other").await.id, &site.api);
    let etag = async |path: &str| api.get(path).await.header("etag").to_owned();
    let refused = async |method, path: &str, condition: (&str, &str), body: &Value| {
        send_if(api, method, path, condition, body).await.problem(412, "precondition_failed");
    };

    for ((path, first), (_, second)) in
        resources(&provider, [&id, &other], 1).iter().zip(resources(&provider, [&id, &other], 2))
    {
        refused("PUT", path, ("If-Match", "*"), first).await;
        send_if(api, "PUT", path, ("If-None-Match", "*"), first).await.delivered();
        let old = etag(path).await;
        assert_eq!(format!("{}", api.get(path).await.ok()["etag"]), old);
        refused("PUT", path, ("If-None-Match", "*"), &second).await;
        send_if(api, "PUT", path, ("If-Match", &format!("\"other\", {old}")), &second).await.delivered();
        let new = etag(path).await;
        for (method, body) in [("PUT", first), ("PUT", &second), ("DELETE", &Value::Null)] {
            refused(method, path, ("If-Match", &old), body).await;
        }
        assert!(new != old && etag(path).await == new, "{path}");
        send_if(api, "DELETE", path, ("If-Match", &new), &Value::Null).await.delivered();
    }

    let (account, none) = (format!("/v1/accounts/{id}"), Value::Null);
    let (own, revocation) = (format!("/users/{}", user.id), format!("/revocations/{}", user.id));
    for (method, rest, read, body) in [
        ("POST", "/users", "", json!({})),
        ("POST", &format!("{own}/reissue"), &own, json!({})),
        ("PATCH", "", "", json!({"nats": {"limits": {"conn": 5}}})),
        ("POST", "/rollback", "/history", json!({"generation": 1})),
        ("POST", "/signing-keys/rotate", "/signing-keys", json!({})),
        ("POST", "/revocations", "/revocations", json!({"user": user.id})),
        ("DELETE", &revocation, "/revocations", none.clone()),
        ("POST", "/suspend", "", none.clone()),
        ("POST", "/resume", "", none.clone()),
        ("DELETE", "?purge=true", "", none.clone()),
    ] {
        let (path, before) = (format!("{account}{rest}"), api.account(&id).await);
        refused(method, &path, ("If-Match", "\"0\""), &body).await;
        assert_eq!(api.account(&id).await, before);
        let reply = send_if(api, method, &path, ("If-Match", &etag(&format!("{account}{read}")).await), &body).await;
        assert!(reply.status < 300, "{path}: {reply}");
    }
    let pushed = Account::named("pushed");
    refused("PUT", &format!("/v1/accounts/{}", pushed.id), ("If-Match", "*"), &json!({"jwt": site.sign(&pushed)}))
        .await;
    refused("POST", "/v1/accounts", ("If-Match", "*"), &json!({"name": "new"})).await;
}

on!(of_three_replicas_with_one_etag_exactly_one_writes_and_a_deleted_token_ends_on_all: three_url);
async fn of_three_replicas_with_one_etag_exactly_one_writes_and_a_deleted_token_ends_on_all(setup: Setup) {
    let (pods, provider) = (Pods::start(setup).await, Provider::start(None).await);
    let [one, other] = [pods.account(0, "one").await.id, pods.account(1, "other").await.id];
    let all = |n: usize| {
        let claims = (format!("/v1/accounts/{other}/claims"), json!({"nats": {"description": n.to_string()}}));
        Vec::from_iter(resources(&provider, [&one, &other], n).into_iter().chain([claims]))
    };

    for (index, (path, body)) in all(9).into_iter().enumerate() {
        pods.apis[0].send("PUT", &path, body).await.delivered();
        let etag = pods.apis[2].get(path.trim_end_matches("/claims")).await.header("etag").to_owned();
        let rival =
            async |n: usize| send_if(&pods.apis[n], "PUT", &path, ("If-Match", &etag), &all(n)[index].1).await.status;
        let mut statuses = join_all((0..3).map(rival)).await;
        statuses.sort();
        assert_eq!(statuses, [200, 412, 412], "{path}");
    }

    let token =
        pods.apis[0].send("PUT", "/v1/tokens/portal", json!({"scopes": ["read"]})).await.delivered()["token"].take();
    let statuses = async || {
        join_all(pods.apis.iter().map(async |api| api.with_token(text(&token)).get("/v1/logins").await.status)).await
    };
    assert_eq!(statuses().await, [200; 3]);
    pods.apis[1].delete("/v1/tokens/portal").await.delivered();
    assert_eq!(statuses().await, [401; 3]);
}
