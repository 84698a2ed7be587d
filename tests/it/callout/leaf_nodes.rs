//! Leaf nodes that log in through the callout.

use super::harness::*;

on!(a_leaf_node_without_permissions_carries_messages_both_ways: one_url, one_config);
async fn a_leaf_node_without_permissions_carries_messages_both_ways(setup: Setup) {
    let ((site, port), provider) = (Site::start_with_leaf_port(setup).await, Provider::start(None).await);
    let account = site.account("orders").await;
    site.put_login("plain", &account.id, cheap_password()).await.delivered();
    let empty = json!({"permissions": {"pub": {"deny": []}, "sub": {}}});
    site.put_login("empty", &account.id, merged(cheap_password(), empty)).await.delivered();
    let token = |credential: Credential| text(&credential.options["auth_token"]).to_owned();
    let mut member = site.nats[0].connect(&account.user()).await;

    for (name, login) in [
        ("password", format!("plain:{PASSWORD}")),
        ("empty", format!("empty:{PASSWORD}")),
        ("token", token(site.token_login("robot", &account.id).await)),
        ("rule", token(site.oidc_login("corp", &provider, &account.id).await)),
    ] {
        let leaf = LeafNode::start(&site, &port, name, &login).await;
        let mut remote = leaf.connect().await;
        assert_reaches(&mut remote, &mut member, &format!("{name}.up")).await;
        assert_reaches(&mut member, &mut remote, &format!("{name}.down")).await;
    }
}

on!(a_leaf_node_has_its_logins_permissions_or_else_the_accounts_defaults: one_url);
async fn a_leaf_node_has_its_logins_permissions_or_else_the_accounts_defaults(setup: Setup) {
    let (site, port) = Site::start_with_leaf_port(setup).await;
    let mut account = Account::named("orders");
    account.claims["nats"]["default_permissions"] = json!({"pub": {"deny": ["by.default"]}});
    site.push(&account).await.delivered();
    let mut member = site.nats[0].connect(&account.user()).await;

    for (name, permissions, denied) in
        [("defaults", Value::Null, "by.default"), ("own", json!({"pub": {"deny": ["by.login"]}}), "by.login")]
    {
        site.put_login(name, &account.id, merged(cheap_password(), json!({"permissions": permissions})))
            .await
            .delivered();
        let leaf = LeafNode::start(&site, &port, name, &format!("{name}:{PASSWORD}")).await;
        let mut remote = leaf.connect().await;
        assert_reaches(&mut member, &mut remote, &format!("{name}.down")).await;
        assert_only_one_reaches(&mut remote, &mut member, &format!("{name}.up"), denied).await;
    }
}

on!(new_default_permissions_reach_a_leaf_node_that_had_none: one_url);
async fn new_default_permissions_reach_a_leaf_node_that_had_none(setup: Setup) {
    let (site, port) = Site::start_with_leaf_port(setup).await;
    let mut account = site.account("orders").await;
    site.put_login("edge", &account.id, cheap_password()).await.delivered();
    let leaf = LeafNode::start(&site, &port, "edge", &format!("edge:{PASSWORD}")).await;

    account.claims["nats"]["default_permissions"] = json!({"pub": {"deny": ["secrets"]}});
    site.push(account.revise()).await.delivered();

    let mut member = site.nats[0].connect(&account.user()).await;
    assert_only_one_reaches(&mut leaf.connect().await, &mut member, "news", "secrets").await;
}

on!(deleting_a_login_closes_its_leaf_node: one_url, one_config);
async fn deleting_a_login_closes_its_leaf_node(setup: Setup) {
    let (mut site, port) = Site::start_with_leaf_port(setup).await;
    site.password_login("edge", &site.account("orders").await.id).await;
    let _leaf = LeafNode::start(&site, &port, "edge", &format!("edge:{PASSWORD}")).await;
    // So that its approval is forgotten, and it has to be found by its name.
    site.restart_ward().await;

    site.api.delete("/v1/logins/edge").await.delivered();

    eventually("the leaf is gone", async || !LeafNode::is_linked(&site, "edge").await).await;
}

/// A subscription takes a moment to cross the link.
async fn assert_reaches(sender: &mut Client, receiver: &mut Client, subject: &str) {
    receiver.subscribe(subject).await;
    eventually(&format!("a message on {subject} crosses the link"), async || {
        sender.publish(subject, "hello").await;
        receiver.drain().await.iter().any(|message| message.subject == subject)
    })
    .await;
}

/// The link keeps the order of subscriptions and of messages, so the denied one would have come first.
async fn assert_only_one_reaches(sender: &mut Client, receiver: &mut Client, allowed: &str, denied: &str) {
    receiver.subscribe(denied).await;
    assert_reaches(sender, receiver, allowed).await;
    sender.publish(denied, "hello").await;
    sender.publish(allowed, "last").await;
    while receiver.receive(allowed).await.body != "last" {}
    assert!(receiver.drain().await.iter().all(|message| message.subject != denied), "{denied} crossed the link");
}
