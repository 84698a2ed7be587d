//! What a receipt says about claims that are in force and do nothing.

use crate::callout::harness::*;

on!(the_receipt_names_each_import_that_carries_nothing: one_url);
async fn the_receipt_names_each_import_that_carries_nothing(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (mut exporter, mut importer) = (Account::named("news"), Account::named("reader"));
    exporter.claims["nats"]["exports"] = json!([
        {"subject": "free.>", "type": "stream"},
        {"subject": "help", "type": "service"},
        {"subject": "paid.*", "type": "stream", "token_req": true, "revocations": {"*": 100}},
        {"subject": "own.*", "type": "stream", "account_token_position": 2},
    ]);
    rig.push(&exporter).await.delivered();
    let token = |issuer: &Key, times: Value| {
        let nats = json!({
            "subject": "paid.*", "kind": "stream", "type": "activation", "version": 2, "issuer_account": exporter.id,
        });
        issuer.sign_jwt(&merged(json!({"sub": importer.id, "iat": 200, "nats": nats}), times))
    };
    let own = format!("own.{}", importer.id);
    let cases = [
        ("free.a", json!({}), ""),
        ("paid.a", json!({"token": token(&exporter.signer, json!({}))}), ""),
        (&own, json!({}), ""),
        ("missing", json!({}), "no such export"),
        ("help", json!({}), "no such export"),
        ("free.b", json!({"account": Key::account().public()}), "no such account"),
        ("paid.b", json!({}), "needs a token"),
        ("paid.c", json!({"token": token(&exporter.signer, json!({"exp": 300}))}), "expired"),
        ("paid.d", json!({"token": token(&exporter.signer, json!({"iat": 100}))}), "revokes"),
        ("paid.e", json!({"token": token(&Key::account(), json!({}))}), "does not list"),
        ("own.other", json!({}), "account_token_position"),
    ];
    let import = |subject, more| merged(json!({"subject": subject, "type": "stream", "account": exporter.id}), more);
    importer.claims["nats"]["imports"] = cases.iter().map(|(subject, more, _)| import(subject, more.clone())).collect();

    let warnings = rig.push(&importer).await.delivered()["warnings"].take();

    let (mut reader, mut writer) =
        (rig.nats[0].connect(&importer.user()).await, rig.nats[0].connect(&exporter.user()).await);
    for (index, (subject, _, reason)) in cases.iter().enumerate() {
        reader.subscribe(subject).await;
        writer.publish(subject, "hello").await;
        assert_eq!(reader.drain().await.is_empty(), !reason.is_empty(), "{subject}");
        let warning = list(&warnings).iter().map(text).find(|it| it.starts_with(&format!("nats.imports[{index}]")));
        assert_eq!(warning.is_some_and(|it| it.contains(reason)), !reason.is_empty(), "{subject}: {warnings}");
    }
}

on!(the_receipt_names_a_tier_that_the_cluster_cannot_give: one_url);
async fn the_receipt_names_a_tier_that_the_cluster_cannot_give(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    let tier = json!({"disk_storage": MIB});
    let claims = json!({"nats": {"limits": {"tiered_limits": {"R1": tier, "R3": tier, "r1": tier}}}});

    let warnings = rig.api.create(json!({"name": "orders", "claims": claims})).await.created()["warnings"].take();

    let named: Vec<_> = list(&warnings).iter().map(|warning| text(warning).split('"').nth(1).unwrap()).collect();
    assert_eq!(named, ["R3", "r1"]);
}

on!(the_receipt_of_a_renewal_warns_exactly_where_the_streams_stay_dead: one_url);
async fn the_receipt_of_a_renewal_warns_exactly_where_the_streams_stay_dead(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    let account = Account::named("orders").with_storage(MIB);
    rig.push(&account).await.delivered();
    let mut client = rig.nats[0].connect(&account.user()).await;
    client.create_stream("ORDERS", "orders.>", 1).await;
    let expiry = now() + 3;
    assert_eq!(rig.api.patch(&account.id, json!({"exp": expiry})).await.delivered()["warnings"], json!([]));
    client.assert_dropped().await;
    eventually("the account has expired by every clock", async || now() >= expiry).await;

    let warnings = rig.api.patch(&account.id, json!({"exp": null})).await.delivered()["warnings"].to_string();

    let is_dead = rig.nats[0].connect(&account.user()).await.request("orders.new", "one").await["seq"] != 1;
    assert_eq!(is_dead, matches!(setup.version, Version::Oldest));
    assert_eq!(warnings.contains("restart main-0"), is_dead, "{warnings}");
}

on!(an_empty_allow_list_is_refused_in_what_we_sign_and_blocks_nothing_once_it_is_pushed: one_url);
async fn an_empty_allow_list_is_refused_in_what_we_sign_and_blocks_nothing_once_it_is_pushed(setup: Setup) {
    let rig = Rig::start(setup).await;
    let claims = json!({"nats": {"default_permissions": {"pub": {"allow": []}}}});
    let (mut account, plain) = (Account::named("orders"), rig.account("plain").await);
    for reply in [
        rig.api.create(json!({"name": "new", "claims": claims})).await,
        rig.api.patch(&plain.id, claims.clone()).await,
        rig.api.send("PUT", &format!("/v1/accounts/{}/claims", plain.id), claims.clone()).await,
    ] {
        assert_mentions(&reply.problem(422, "invalid_claims"), "nats.default_permissions.pub.allow");
    }

    account.claims["nats"]["default_permissions"] = claims["nats"]["default_permissions"].clone();
    assert_mentions(&rig.push(&account).await.delivered()["warnings"], "nats.default_permissions.pub.allow");

    rig.api.revoke(&account.id, &account.user().id).await.delivered();
    let receipt = rig.api.patch(&account.id, json!({"nats": {"signing_keys": null}})).await.delivered();
    assert_mentions(&receipt["warnings"], "nats.default_permissions.pub.allow");
    rig.api.suspend(&account.id).await.delivered();
    rig.api.delete_account(&account.id).await.delivered();
}

on!(the_receipt_of_a_connection_limit_warns_exactly_where_it_closes_streams_too: one_url);
async fn the_receipt_of_a_connection_limit_warns_exactly_where_it_closes_streams_too(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    let account = Account::named("orders").with_storage(MIB);
    rig.push(&account).await.delivered();
    let mut client = rig.nats[0].connect(&account.user()).await;
    client.create_stream("ORDERS", "orders.>", 1).await;

    let receipt = rig.api.patch(&account.id, json!({"nats": {"limits": {"conn": 1}}})).await.delivered();

    rig.api.patch(&account.id, json!({"nats": {"limits": {"conn": -1}}})).await.delivered();
    let mut client = rig.nats[0].connect(&account.user()).await;
    let is_dead = client.request("orders.new", "one").await["seq"] != 1;
    assert_eq!(is_dead, matches!(setup.version, Version::Oldest));
    assert_eq!(receipt["warnings"].to_string().contains("upgrade main-0"), is_dead, "{receipt}");
}
