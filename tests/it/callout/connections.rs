//! Who is connected.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};

use super::harness::*;

on!(both connections_are_gathered_from_every_server_filtered_and_paged: three_url, three_config);
async fn connections_are_gathered_from_every_server_filtered_and_paged(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let (orders, billing) = (site.account("orders").await.id, site.account("billing").await.id);
    let (app, alice) = (site.token_login("app", &orders).await, site.oidc_login("corp", &provider, &billing).await);
    let _open = (site.enter_everywhere(&app).await, alice.at_address(4).enter(&site.nats[1]).await);

    let of_app = listed(&site, "identity=app").await;
    assert_eq!(BTreeSet::from_iter(column(&of_app, "server")), ["main-0", "main-1", "main-2"].into());
    assert_eq!(list(&listed(&site, &format!("account={orders}")).await).len(), 3);
    let only = listed(&site, &format!("account={billing}")).await;
    let expected = json!({"identity": "issuer/corp/alice", "account": billing, "server": "main-1", "address": "127.0.0.5", "kind": "client"});
    assert_eq!((list(&only).len(), merged(only[0].clone(), json!({}))), (1, merged(only[0].clone(), expected)));
    assert!(text(&only[0]["since"]).starts_with("20"));
    assert_eq!(site.api.get("/v1/connections").await.ok()["unanswered"], json!([]));
    site.api.get("/v1/connections?after=x").await.problem(400, "malformed");
}

on!(both issued_users_are_listed_by_name_and_key_beside_logins: one_url);
async fn issued_users_are_listed_by_name_and_key_beside_logins(setup: Setup) {
    let site = Site::start(setup).await;
    let orders = site.api.tenant("orders").await.id;
    let worker = site.api.user_with(&orders, json!({"name": "worker"})).await;
    let browser = site.api.user_with(&orders, json!({"name": "browser", "bearer": true})).await;
    let bearing = Credential::of(json!({"jwt": browser.jwt}));
    let _open = (
        site.enter(&site.token_login("app", &orders).await).await,
        site.nats[0].connect(&worker).await,
        site.enter(&bearing).await,
        site.enter(&bearing.clone().with("user", "a-secret-in-the-wrong-field")).await,
    );

    assert_eq!(list(&listed(&site, &format!("account={orders}")).await).len(), 4);
    for filter in ["identity=worker".to_owned(), format!("identity={}", worker.id)] {
        let found = listed(&site, &filter).await;
        assert_eq!((column(&found, "identity"), column(&found, "key")), (vec!["worker"], vec![worker.id.as_str()]));
    }
    assert_eq!(listed(&site, "identity=browser").await[0]["key"], browser.id);
    let all = site.api.get("/v1/connections").await.ok();
    assert!(!all.to_string().contains("a-secret"), "{all}");
    site.api.get(&format!("/v1/connections?account={}", Key::account().public())).await.problem(404, "not_found");
}

async fn listed(site: &Site, filter: &str) -> Value {
    json!(site.api.pages(&format!("/v1/connections?limit=2&{filter}"), "connections").await.concat())
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn more_connections_than_a_server_lists_at_once_are_paged_and_closed() {
    const COUNT: usize = 4500;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    let mut site = Site::start(Setup::plain()).await;
    let app = site.token_login("app", &site.account("orders").await.id).await;
    let mut guests: Vec<Guest> = stream::iter(0..COUNT).map(|_| site.enter(&app)).buffered(32).collect().await;

    let (mut seen, mut after) = (BTreeSet::new(), Some(String::new()));
    while let Some(cursor) = after {
        let page = site.api.get(&format!("/v1/connections?identity=app&limit=1000&after={cursor}")).await.ok();
        assert!(list(&page["connections"]).iter().all(|one| seen.insert(one["id"].as_u64().unwrap())));
        after = page["next"].as_str().map(str::to_owned);
        // Those that close move the others forward in the server's list.
        guests.drain(..100);
    }
    assert_eq!(seen.len(), COUNT);

    site.restart_ward().await;
    site.api.delete("/v1/logins/app").await.delivered();
    assert_all_gone(&mut guests).await;
}
