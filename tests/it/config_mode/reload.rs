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
