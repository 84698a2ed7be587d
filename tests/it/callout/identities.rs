//! What a connection through an issuer is called, and which ones an edit of the issuer closes.

use super::harness::*;

on!(both an_identity_shows_in_the_servers_list_in_its_events_and_to_a_service: one_url);
async fn an_identity_shows_in_the_servers_list_in_its_events_and_to_a_service(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let (mut exporter, mut importer) = (Account::named("service"), Account::named("orders"));
    exporter.claims["nats"]["exports"] = json!([{"subject": "whoami", "type": "service"}]);
    importer.claims["nats"]["imports"] =
        json!([{"subject": "whoami", "account": exporter.id, "type": "service", "share": true}]);
    for account in [&exporter, &importer] {
        site.push(account).await.delivered();
    }
    let body = merged(provider.issuer_for_ops(&importer.id), json!({"subject_claim": "user.email"}));
    site.put_issuer("corp", body).await.delivered();
    let (events, name) = (format!("$SYS.ACCOUNT.{}.CONNECT", importer.id), "issuer/corp/a.b/> *@acme");
    let mut watcher = site.nats[0].connect(&site.nats.operator.system.user()).await;
    watcher.subscribe(&events).await;
    let mut service = Credential::of(json!({"jwt": exporter.bearer().jwt, "headers": true})).enter(&site.nats[0]).await;
    assert!(service.may_subscribe("whoami").await);

    let mut guest =
        site.enter(&site.bearing(&provider, json!({"team": "ops", "user": {"email": "a.b/> *@acme"}}))).await;

    assert_eq!(site.identity(&guest).await, [&importer.id, name]);
    assert_eq!(serde_json::from_str::<Value>(&watcher.receive(&events).await.body).unwrap()["client"]["user"], name);
    assert!(guest.may_publish("whoami reply").await);
    eventually("the service is called", async || {
        service.is_open().await && service.heard.contains("Nats-Request-Info")
    })
    .await;
    let caller = service.heard.lines().find_map(|line| line.strip_prefix("Nats-Request-Info: ")).unwrap();
    assert_eq!(serde_json::from_str::<Value>(caller).unwrap()["user"], name);
    for user in [json!({}), json!({"email": ""}), json!({"email": ["a"]}), json!({"email": "x".repeat(1025)})] {
        site.assert_denied(&site.bearing(&provider, json!({"team": "ops", "user": user})), "unsafe_claim").await;
    }
}

on!(an_edit_closes_only_the_connections_whose_outcome_it_changes: one_url, one_config);
async fn an_edit_closes_only_the_connections_whose_outcome_it_changes(setup: Setup) {
    let (mut site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let (shop, bank) = (site.account("shop").await.id, site.account("bank").await.id);
    let rule = |team: &str, account: &str| json!({"match": {"team": team}, "account": account});
    let put = async |site: &Site, rules: Value| site.put_issuer("corp", provider.issuer_with(rules)).await.delivered();
    let enter = async |site: &Site, sub: &str, team: &str| {
        site.enter(&site.bearing(&provider, json!({"sub": sub, "team": team, "intern": sub == "bob"}))).await
    };
    put(&site, json!([rule("ops", &shop), rule("dev", &shop)])).await;
    let (mut alice, bob, carol) =
        (enter(&site, "alice", "ops").await, enter(&site, "bob", "ops").await, enter(&site, "carol", "dev").await);
    let mut others = [bob, carol];

    put(&site, json!([rule("sales", &bank), rule("dev", &shop), rule("ops", &shop)])).await;
    alice.assert_open().await;
    assert_all_open(&mut others).await;

    // One rule is narrowed, and another goes ahead of the rest for some of their tokens.
    let narrowed = merged(rule("dev", &shop), json!({"permissions": {"pub": {"deny": ["prod.>"]}}}));
    let interns = json!({"when": "claims.intern", "account": bank});
    put(&site, json!([interns, rule("sales", &bank), narrowed, rule("ops", &shop)])).await;
    assert_all_gone(&mut others).await;
    alice.assert_open().await;

    // After a restart nobody knows the claims. Rules that an edit cannot concern still keep their connections.
    let mut bob = enter(&site, "bob", "ops").await;
    site.restart_ward().await;
    put(&site, json!([interns, rule("sales", &bank), narrowed, rule("ops", &shop), rule("new", &shop)])).await;
    alice.assert_open().await;
    put(&site, json!([interns, rule("sales", &bank), narrowed])).await;
    assert_all_gone(&mut [alice]).await;
    bob.assert_open().await;

    let moved = merged(provider.issuer_with(json!([interns])), json!({"jwks_url": format!("{}/keys", provider.url)}));
    site.wait_for_responder().await;
    let remembered = enter(&site, "bob", "ops").await;
    site.put_issuer("corp", moved).await.delivered();
    assert_all_gone(&mut [bob, remembered]).await;
}

on!(a_leaf_node_is_listed_and_banned_by_its_identity: one_url, one_config);
async fn a_leaf_node_is_listed_and_banned_by_its_identity(setup: Setup) {
    let ((mut site, port), provider) = (Site::start_with_leaf_port(setup).await, Provider::start(None).await);
    let account = site.account("orders").await;
    site.put_issuer("corp", provider.issuer_for_ops(&account.id)).await.delivered();
    let edge = LeafNode::start(&site, &port, "edge", &provider.token(colleague("edge"))).await;
    let _other = LeafNode::start(&site, &port, "other", &format!("any:{}", provider.token(colleague("other")))).await;
    let _behind = edge.connect().await;
    let listed = site.api.get("/v1/connections?identity=issuer/corp/edge").await.ok();
    assert_eq!(column(&listed["connections"], "kind"), ["leafnode"]);
    site.restart_ward().await;

    site.ban("edge", json!({"issuer": "corp", "subject": "edge"})).await.delivered();

    assert!(!LeafNode::is_linked(&site, "edge").await && LeafNode::is_linked(&site, "other").await);
}
