//! Tokens wherever a client can put them.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::harness::*;

on!(a_token_works_as_a_password_and_a_password_may_look_like_one: one_url, one_config);
async fn a_token_works_as_a_password_and_a_password_may_look_like_one(setup: Setup) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    let stored = text(&site.token_login("robot", &account).await.options["auth_token"]).to_owned();
    site.oidc_login("corp", &provider, &account).await;
    for (name, password) in [("app", "cwt_only-a-password"), ("other", "eyJ.only.a-password")] {
        site.put_login(name, &account, json!({"password_hash": bcrypt::hash(password, 4).unwrap()})).await.delivered();
        assert_eq!(site.identity(&site.enter(&site.password(name, password)).await).await[1], name);
    }

    for (token, identity) in [(stored, "robot"), (provider.token(json!({})), "issuer/corp/alice")] {
        for credential in [
            site.password("anything", &token),
            site.password("app", &token),
            site.sentinel_alone().with("pass", &token),
        ] {
            assert_eq!(site.identity(&site.enter(&credential).await).await, [&account, identity]);
        }
    }
    site.assert_denied(&site.password("anything", &provider.token(json!({"exp": now() - 1}))), "invalid_token").await;
    site.assert_denied(&site.password("anything", "cwt_wrong"), "unknown_login").await;
    site.assert_denied(&site.password("app", "cwt_wrong"), "wrong_secret").await;
}

on!(mqtt_js_and_a_websocket_client_log_in_with_tokens: one_url, one_config);
async fn mqtt_js_and_a_websocket_client_log_in_with_tokens(setup: Setup) {
    let (mut site, mqtt, websocket) = (Site::prepare(setup.with_jetstream()), Port::reserve(), Port::reserve());
    // 2.10 has neither a default sentinel nor a cookie for anything but a NATS JWT.
    let (is_new, sentinel) = (setup.version == Version::Newest, site.sentinel.jwt.clone());
    let (default, cookies) = match (setup.has_operator, is_new) {
        (true, true) => (format!("default_sentinel: {sentinel:?}"), ", jwt_cookie: sentinel, token_cookie: token"),
        (true, false) => (String::new(), ", jwt_cookie: sentinel"),
        (false, true) => (String::new(), ", token_cookie: token"),
        (false, false) => Default::default(),
    };
    site.nats.extra_config = format!(
        "{default}\nmqtt {{ listen: {:?} }}\nwebsocket {{ listen: {:?}, no_tls: true{cookies} }}",
        mqtt.address(),
        websocket.address()
    );
    site.up().await;
    let (provider, mut account) = (Provider::start(None).await, site.account("devices").await);
    if setup.has_operator {
        account = account.with_storage(-1);
        site.push(account.revise()).await.delivered();
    }
    let oidc = site.oidc_login("corp", &provider, &account.id).await;
    let by_mqtt = async |token: &str| {
        let fields = if is_new || !setup.has_operator { [token, "device"] } else { [&sentinel, token] };
        Finished::run(
            node(&site.folder, "docs/examples/mqtt.mjs").arg(format!("mqtt://{}", mqtt.address())).args(fields),
        )
        .await
    };
    let by_websocket = async |token: &str| match is_new {
        true => websocket_login(&websocket, &format!("token={token}"), json!({})).await,
        false => websocket_login(&websocket, &format!("sentinel={sentinel}"), json!({"auth_token": token})).await,
    };

    for (credential, identity) in [(oidc, "issuer/corp/alice"), (site.token_login("robot", &account.id).await, "robot")]
    {
        let token = text(&credential.options["auth_token"]);
        assert!(by_mqtt(token).await.succeeded().contains("received: 21"));
        let _open = by_websocket(token).await.expect("a login");
        let listed = site.api.get(&format!("/v1/connections?identity={identity}")).await.ok();
        assert!(column(&listed["connections"], "connection_type").contains(&"WEBSOCKET"), "{listed}");
    }
    assert!(by_mqtt("cwt_wrong").await.failed().contains("Not authorized"));
    assert!(by_websocket("cwt_wrong").await.is_none());

    if !setup.has_operator {
        // Only the server knows which of its accounts have JetStream.
        let streamless = site.token_login("streamless", "plain").await.options["auth_token"].take();
        let explained = site.explain(json!({"token": streamless, "connection_type": "MQTT"})).await;
        return assert_eq!(explained["reason"], "no_jetstream");
    }
    // A server would take the approval, and then drop the client without a word.
    let streamless = site.token_login("streamless", &site.account("plain").await.id).await;
    assert!(by_mqtt(text(&streamless.options["auth_token"])).await.failed().contains("Not authorized"));
    assert_eq!(
        column(&site.api.get("/v1/denials?identity=streamless").await.ok()["denials"], "reason"),
        ["no_jetstream"]
    );
    assert!(!site.ward.process.log().lines().any(|line| line.contains("approved") && line.contains("streamless")));
}

/// As a browser does it, which sends cookies with the handshake.
async fn websocket_login(port: &Port, cookie: &str, options: Value) -> Option<TcpStream> {
    let (mut stream, mut heard) = (TcpStream::connect(port.address()).await.unwrap(), Vec::new());
    let handshake = format!(
        "GET / HTTP/1.1\r\nHost: nats\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nCookie: {cookie}\r\n\r\n"
    );
    // One binary frame, with a mask of zeros. The padding gives it a length that takes two bytes.
    let lines = format!("CONNECT {:<128}\r\nPING\r\n", options.to_string());
    let frame = [&[0x82, 0xFE][..], &(lines.len() as u16).to_be_bytes(), &[0; 4], lines.as_bytes()].concat();
    for (message, awaited) in [(handshake.as_bytes(), b"INFO"), (&frame, b"PONG")] {
        stream.write_all(message).await.ok()?;
        while !contains(&heard, awaited) {
            timeout(PATIENCE, stream.read_buf(&mut heard)).await.unwrap().ok().filter(|&size| size > 0)?;
        }
    }
    Some(stream)
}
