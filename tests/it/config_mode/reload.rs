//! What a reload of nats.conf does to the callout's clients.

use crate::callout::harness::*;

on!(both a_reload_lets_nobody_in_and_strands_nobody: three_config);
async fn a_reload_lets_nobody_in_and_strands_nobody(setup: Setup) {
    let mut site = Site::prepare(setup);
    // As after an import, when the users are still in the file.
    site.nats.conf.accounts["orders"]["users"] =
        json!([{"user": "moved", "password": PASSWORD}, {"user": "gone", "password": PASSWORD}]);
    site.up().await;
    let narrow = json!({"permissions": {"pub": {"deny": ["secrets"]}}});
    let mut credentials = Vec::new();
    for name in ["new", "moved", "gone"] {
        site.put_login(name, "orders", merged(cheap_password(), narrow.clone())).await.delivered();
        credentials.push(site.password(name, PASSWORD));
    }
    site.api.delete("/v1/logins/gone").await.delivered();
    let gone = credentials.pop().unwrap();

    for edit in [json!({}), json!({"NEW": {}})] {
        let mut guests = Vec::new();
        for credential in &credentials {
            guests.extend(site.enter_everywhere(credential).await);
        }
        merge(&mut site.nats.conf.accounts, edit);
        for n in 0..3 {
            site.nats.reload_server(n).await;
        }

        for guest in &mut guests {
            // A server keeps only those whose name is in the file, and asks the callout about them again.
            assert_eq!(guest.is_open().await, guest.sent["user"] == "moved");
            assert!(!guest.is_open().await || !guest.may_publish("secrets").await);
        }
        site.wait_for_responder().await;
        for credential in &credentials {
            for mut guest in site.enter_everywhere(credential).await {
                assert!(guest.may_publish("news").await && !guest.may_publish("secrets").await);
                guests.push(guest);
            }
        }
        site.assert_denied(&gone, "unknown_login").await;
        for name in ["new", "moved"] {
            site.api.delete(&format!("/v1/logins/{name}")).await.delivered();
            site.put_login(name, "orders", merged(cheap_password(), narrow.clone())).await.delivered();
        }
        assert_all_gone(&mut guests).await;
    }
    assert!(site.nats.running().all(|server| !server.process.log().contains("Failed to reload")));
}

on!(a_leaf_node_that_outlasts_its_account_makes_the_deletion_of_its_login_a_503: one_config);
async fn a_leaf_node_that_outlasts_its_account_makes_the_deletion_of_its_login_a_503(setup: Setup) {
    let (mut site, port) = Site::start_with_leaf_port(setup).await;
    site.password_login("edge", "orders").await;
    site.password_login("other", "billing").await;
    let _leaf = LeafNode::start(&site, &port, "edge", &format!("edge:{PASSWORD}")).await;
    merge(&mut site.nats.conf.accounts, json!({"orders": null}));
    site.nats.reload_server(0).await;
    site.restart_ward().await;
    assert!(LeafNode::is_linked(&site, "edge").await);

    assert_mentions(&site.api.delete("/v1/logins/edge").await.problem(503, "undelivered")["detail"], "restart it");

    site.api.delete("/v1/logins/other").await.delivered();
    site.restart_servers().await;
    site.api.delete("/v1/logins/edge").await.delivered();
}

on!(both servers_give_a_login_no_default_permissions: one_config);
async fn servers_give_a_login_no_default_permissions(setup: Setup) {
    let mut site = Site::prepare(setup);
    site.nats.conf.accounts["orders"]["default_permissions"] = json!({"publish": "allowed"});
    site.up().await;
    let robot = site.token_login("robot", "orders").await;

    assert!(site.enter(&robot).await.may_publish("other").await);
    let explained = site.explain(json!({"token": robot.options["auth_token"], "publish": ["other"]})).await;
    assert_eq!((&explained["publish"]["other"], &explained["warnings"]), (&json!(true), &json!([])));
}
