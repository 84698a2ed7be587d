//! Bearer users, connection types, networks and limits, given by a role or directly.

use async_nats::{Auth, ConnectOptions};
use futures_util::StreamExt;

use crate::rig::*;

/// A user who is given this through a role, and one who is given it directly.
async fn both_ways(rig: &Rig, id: &str, role: &str, privileges: Value) -> [User; 2] {
    rig.api.put_role(id, role, privileges.clone()).await.delivered();
    [rig.api.user_with(id, json!({"role": role})).await, rig.api.user_with(id, privileges).await]
}

fn without_seed(user: &User) -> User {
    User { key: None, ..user.clone() }
}

on!(mqtt_js_and_a_websocket_client_connect_as_bearers: one_url);
async fn mqtt_js_and_a_websocket_client_connect_as_bearers(setup: Setup) {
    let (mut rig, mqtt, websocket) = (Rig::prepare(setup.with_jetstream()), Port::reserve(), Port::reserve());
    rig.nats.extra_config = format!(
        "mqtt {{ listen: {:?} }}\nwebsocket {{ listen: {:?}, no_tls: true }}",
        mqtt.address(),
        websocket.address()
    );
    rig.up().await;
    let account = Account::named("devices").with_storage(-1);
    rig.push(&account).await.delivered();
    let by_mqtt = async |user: &User| {
        Finished::run(
            node(&rig.folder, "docs/examples/mqtt.mjs").args([&format!("mqtt://{}", mqtt.address()), &user.jwt]),
        )
        .await
    };
    let by_websocket = async |user: &User| {
        let mut auth = Auth::new();
        auth.jwt = Some(user.jwt.clone());
        let options = ConnectOptions::with_auth_callback(move |_| std::future::ready(Ok(auth.clone())));
        options.connection_timeout(PATIENCE).connect(format!("ws://{}", websocket.address())).await
    };

    for device in both_ways(&rig, &account.id, "device", json!({"bearer": true, "connection_types": ["MQTT"]})).await {
        assert!(by_mqtt(&device).await.succeeded().contains("received: 21"));
        rig.nats.assert_refuses(&device).await;
        assert!(by_websocket(&device).await.is_err());
    }
    let browsers = both_ways(&rig, &account.id, "browser", json!({"bearer": true})).await;
    for browser in &browsers {
        let client = by_websocket(browser).await.unwrap();
        let mut messages = client.subscribe("chat").await.unwrap();
        client.publish("chat", "hello".into()).await.unwrap();
        assert_eq!(messages.next().await.unwrap().payload, "hello");
    }
    let ordinary = rig.api.new_user(&account.id).await;
    assert!(by_mqtt(&ordinary).await.failed().contains("Not authorized"));
    rig.nats.assert_refuses(&without_seed(&ordinary)).await;

    let mut clients = [
        rig.nats[0].connect(&without_seed(&browsers[0])).await,
        rig.nats[0].connect(&without_seed(&browsers[1])).await,
    ];
    rig.api.patch(&account.id, json!({"nats": {"limits": {"disallow_bearer": true}}})).await.delivered();
    for client in &mut clients {
        assert!(!client.is_open().await);
    }
    rig.api.issue(&account.id, json!({"role": "browser"})).await.problem(422, "invalid_claims");
}

on!(both networks_and_limits_bind: one_url);
async fn networks_and_limits_bind(setup: Setup) {
    let rig = Rig::start(setup).await;
    let id = &rig.api.tenant("orders").await.id;
    for user in both_ways(&rig, id, "remote", json!({"source_networks": ["192.0.2.0/24", "127.0.0.2"]})).await {
        rig.nats.assert_refuses(&user).await;
    }
    let given = json!({"source_networks": ["127.0.0.1"], "limits": {"subs": 2, "payload": 8}});
    let users = both_ways(&rig, id, "small", given.clone()).await;
    for user in &users {
        let mut client = rig.nats[0].connect(user).await;
        for subject in ["a", "b", "c"] {
            client.subscribe(subject).await;
        }
        for subject in ["b", "c"] {
            client.publish(subject, "8 bytes.").await;
        }
        assert_eq!(Vec::from_iter(client.drain().await.into_iter().map(|message| message.subject)), ["b"]);
        client.send("PUB a 9\r\nnine byte").await;
        assert!(!client.is_open().await);
    }
    let shown = rig.api.get(&format!("/v1/accounts/{id}/users/{}", users[1].id)).await.ok();
    assert_eq!((&shown["limits"], &shown["source_networks"]), (&given["limits"], &given["source_networks"]));
}
