//! An edit does what it says and no more, and stays.

use crate::callout::harness::*;

on!(the_same_jwt_again_does_not_undo_a_patch: one_url);
async fn the_same_jwt_again_does_not_undo_a_patch(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut account = Account::named("orders");
    // As from a signer whose clock is ahead; a patch within the JWT's own second is the same case.
    account.claims["iat"] = json!(now() + 120);
    rig.push(&account).await.delivered();
    rig.api.patch(&account.id, json!({"nats": {"limits": {"conn": 5}}})).await.delivered();

    rig.push(&account).await.problem(409, "stale");

    assert_eq!(rig.api.account(&account.id).await["claims"]["nats"]["limits"]["conn"], 5);
    rig.push(account.revise()).await.delivered();
    assert_eq!(rig.api.account(&account.id).await["claims"]["nats"]["limits"]["conn"], -1);
}

#[tokio::test]
async fn the_jwt_that_was_last_served_restores_an_account_whose_source_is_later() {
    let rig = Rig::start(Setup::plain()).await;
    let mut account = rig.account("orders").await;
    rig.api.revoke(&account.id, &account.user().id).await.delivered();
    account.claims["iat"] = json!(now() + 120);
    rig.push(&account).await.delivered();
    let pulled = rig.stored(&account.id).await;
    rig.api.delete_account(&account.id).await.delivered();

    rig.api.push_with(&pulled, "?restore=true").await.delivered();

    rig.nats.assert_admits(&account.user()).await;
}

on!(a_patch_without_claimwards_key_withdraws_it_for_good: one_url);
async fn a_patch_without_claimwards_key_withdraws_it_for_good(setup: Setup) {
    let mut site = Site::prepare(setup);
    let issuer = site.ward.add_token("issuer", &["issue"]);
    site.up().await;
    let tenant = site.api.tenant("orders").await;
    let (own, pulled) = (claims_of(&tenant.user.jwt)["iss"].take(), site.stored(&tenant.id).await);
    let login = site.password_login("app", &tenant.id).await;
    let (mut client, mut guest) = (site.nats[0].connect(&tenant.user).await, site.enter(&login).await);
    let keys = |keys: Value| json!({"nats": {"signing_keys": keys}});
    site.api.patch(&tenant.id, keys(json!([own, Key::account().public()]))).await.delivered();
    issuer.patch(&tenant.id, keys(json!([]))).await.problem(403, "forbidden");
    client.assert_open().await;

    let receipt = site.api.patch(&tenant.id, keys(json!([]))).await.delivered();

    assert!(!client.is_open().await && !guest.is_open().await);
    assert_mentions(&receipt["warnings"], text(&own));
    let (mut guest, reissued) = (site.enter(&login).await, site.api.new_user(&tenant.id).await);

    let repeated = site.api.patch(&tenant.id, keys(json!([]))).await.delivered();
    assert_eq!(repeated["generation"], receipt["generation"]);
    guest.assert_open().await;
    site.nats.assert_admits(&reissued).await;

    // Whoever has read the account knows of the replacement.
    let request = site.api.request("PATCH", &format!("/v1/accounts/{}", tenant.id)).json(&keys(json!([])));
    Reply::to(request.header("If-Match", format!("\"{}\"", receipt["generation"]))).await.delivered();
    site.nats.assert_refuses(&reissued).await;
    site.api.push_with(&pulled, "?force=true").await.delivered();
    site.nats.assert_refuses(&tenant.user).await;
}

on!(an_edit_keeps_the_revocations_that_it_does_not_name: one_url);
async fn an_edit_keeps_the_revocations_that_it_does_not_name(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let issuer = rig.ward.add_token("issuer", &["issue"]);
    rig.up().await;
    let (mut exporter, mut importer) = (Account::named("news"), Account::named("reader"));
    let (revoked, export) = (exporter.user(), json!({"subject": "paid.a", "type": "stream", "token_req": true}));
    exporter.revise_revoking(&revoked).claims["nats"]["exports"] =
        json!([merged(export.clone(), json!({"revocations": {&importer.id: now()}}))]);
    let grant = json!({"subject": "paid.a", "kind": "stream", "type": "activation", "version": 2});
    let token = exporter.identity.sign_jwt(&json!({"sub": importer.id, "iat": 1, "nats": grant}));
    importer.claims["nats"]["imports"] =
        json!([{"subject": "paid.a", "type": "stream", "account": exporter.id, "token": token}]);
    rig.push(&exporter).await.delivered();
    rig.push(&importer).await.delivered();
    let (mut reader, mut writer) =
        (rig.nats[0].connect(&importer.user()).await, rig.nats[0].connect(&exporter.user()).await);
    reader.subscribe("paid.a").await;
    let mut is_carried = async || {
        writer.publish("paid.a", "hello").await;
        !reader.drain().await.is_empty()
    };
    let exports = |change: Value| {
        let keys = &exporter.claims["nats"]["signing_keys"];
        json!({"nats": {"signing_keys": keys, "exports": [merged(export.clone(), change)]}})
    };

    for change in [json!({"name": "paid"}), json!({"subject": "paid.>"}), json!({"revocations": {"other": 1}})] {
        issuer.patch(&exporter.id, exports(change.clone())).await.delivered();
        assert!(!is_carried().await, "{change}");
    }
    rig.api.send("PUT", &format!("/v1/accounts/{}/claims", exporter.id), exports(json!({}))).await.delivered();
    assert!(!is_carried().await);
    rig.nats.assert_refuses(&revoked).await;

    let lift = exports(json!({"revocations": {&importer.id: null}}));
    issuer.patch(&exporter.id, lift.clone()).await.problem(403, "forbidden");
    rig.api.patch(&exporter.id, lift).await.delivered();
    assert!(is_carried().await);
}

on!(replacing_the_claims_switches_jetstream_off_only_when_asked: one_url);
async fn replacing_the_claims_switches_jetstream_off_only_when_asked(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    let limits = |limits: Value| json!({"nats": {"limits": limits}});
    let body = json!({"name": "orders", "claims": limits(json!({"disk_storage": MIB, "conn": 50})), "user": {}});
    let tenant = Tenant::of(&rig.api.create(body).await);
    let mut client = rig.nats[0].connect(&tenant.user).await;
    client.create_stream("ORDERS", "orders.>", 1).await;
    let path = format!("/v1/accounts/{}/claims", tenant.id);
    let tiers = json!({"tiered_limits": {"R1": {"disk_storage": MIB}}});

    for replacement in
        [json!({}), json!({"mem_storage": MIB}), tiers, json!({}), json!({"disk_storage": MIB, "mem_storage": 0})]
    {
        rig.api.send("PUT", &path, limits(replacement.clone())).await.delivered();
        if replacement["tiered_limits"].is_object() {
            rig.api.send("PUT", &path, limits(json!({"mem_storage": MIB}))).await.problem(422, "invalid_claims");
        }
        assert!(client.request("orders.new", "one").await["seq"].is_u64(), "{replacement}");
    }
    assert_eq!(rig.api.account(&tenant.id).await["claims"]["nats"]["limits"]["conn"], -1);

    rig.api.send("PUT", &path, limits(json!({"disk_storage": 0}))).await.delivered();
    assert!(client.request("$JS.API.INFO", "").await["error"].is_object());
}

#[tokio::test]
async fn an_edit_cannot_give_an_account_a_name_that_a_new_one_could_not_have() {
    let rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let (account, _other) = (rig.account("orders").await, rig.account("billing").await);
    let path = format!("/v1/accounts/{}/claims", account.id);

    for name in ["../SYS", "..", "SYS", "billing"] {
        let expected = rig.api.create(json!({"name": name})).await;
        assert!((400..500).contains(&expected.status), "{expected}");
        for reply in [
            rig.api.patch(&account.id, json!({"name": name})).await,
            rig.api.send("PUT", &path, json!({"name": name})).await,
        ] {
            reply.problem(expected.status, text(&expected.json["code"]));
        }
    }

    for name in ["orders", "shop"] {
        rig.api.patch(&account.id, json!({"name": name})).await.delivered();
    }
}
