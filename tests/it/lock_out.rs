//! Suspending, deleting and purging accounts.

use std::{fs, time::Duration};

use crate::rig::*;

on!(resuming_brings_back_streams_and_keeps_revocations: one_url, three_url, one_full, one_cache);
async fn resuming_brings_back_streams_and_keeps_revocations(setup: Setup) {
    let mut rig = Rig::start(setup.with_jetstream()).await;
    let account = account_with_stream(&mut rig, 8 * MIB).await;
    let (user, revoked) = (account.user(), account.user());
    rig.api.revoke(&account.id, &revoked.id).await.delivered();
    let mut last = 1;

    for restart in [false, true] {
        let clients = rig.nats.connect_everywhere(&user).await;
        rig.api.suspend(&account.id).await.delivered();
        rig.nats.assert_refuses(&user).await;
        for mut client in clients {
            client.assert_dropped().await;
        }
        if restart {
            rig.restart_servers().await;
            rig.nats.assert_refuses(&user).await;
        }

        rig.api.resume(&account.id).await.delivered();

        let mut client = rig.nats[0].connect(&user).await;
        client.assert_first_stored("ORDERS", "first").await;
        let sequence = client.store("orders.new", "later").await;
        assert!(sequence > last);
        last = sequence;
        rig.nats.assert_refuses(&revoked).await;
    }
}

on!(imports_and_exports_stop_with_a_suspension_and_come_back: one_url, three_url, one_full, one_cache);
async fn imports_and_exports_stop_with_a_suspension_and_come_back(setup: Setup) {
    let rig = Rig::start(setup).await;
    let [mut source, mut middle, mut sink] = ["source", "middle", "sink"].map(Account::named);
    for (exporter, subject) in [(&mut source, "inward"), (&mut middle, "outward")] {
        exporter.claims["nats"]["exports"] = json!([{"subject": subject, "type": "stream"}]);
    }
    middle.claims["nats"]["imports"] = json!([{"subject": "inward", "type": "stream", "account": source.id}]);
    sink.claims["nats"]["imports"] = json!([{"subject": "outward", "type": "stream", "account": middle.id}]);
    middle.claims["exp"] = json!(now() + 86_400);
    for account in [&source, &middle, &sink] {
        rig.push(account).await.delivered();
    }
    assert_flows(&rig, &source, &middle, "inward").await;
    assert_flows(&rig, &middle, &sink, "outward").await;

    rig.api.suspend(&middle.id).await.delivered();
    let locked = rig.stored(&middle.id).await;
    assert!(is_locked(&locked));
    for field in ["/exp", "/nats/imports/0", "/nats/exports/0"] {
        assert_eq!(claims_of(&locked).pointer(field), None, "{field}");
    }
    rig.api.resume(&middle.id).await.delivered();

    assert_eq!(substance_of(&rig.stored(&middle.id).await), substance_of(&rig.sign(&middle)));
    assert_flows(&rig, &source, &middle, "inward").await;
    assert_flows(&rig, &middle, &sink, "outward").await;
}

#[tokio::test]
async fn no_push_lifts_a_suspension_and_none_may_carry_it() {
    let rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let mut account = rig.account("orders").await;
    rig.api.suspend(&account.id).await.delivered();
    let pulled = rig.api.get(&format!("/jwt/v1/accounts/{}", account.id)).await.text;
    let mut edited = Account { claims: claims_of(&pulled), ..account.clone() };

    rig.push(account.revise()).await.delivered();
    rig.nats.assert_refuses(&account.user()).await;
    rig.api.push(&pulled).await.problem(409, "suspended");
    rig.api.issue(&account.id, json!({})).await.problem(409, "suspended");
    assert_eq!(rig.api.account(&account.id).await["state"], "suspended");

    rig.api.resume(&account.id).await.delivered();
    rig.push(edited.revise()).await.problem(409, "suspended");
    rig.nats.assert_admits(&account.user()).await;
    assert_eq!(substance_of(&rig.stored(&account.id).await), substance_of(&rig.sign(&account)));
}

#[tokio::test]
async fn an_expired_account_can_be_suspended_but_not_resumed_or_issued_in() {
    let rig = Rig::start(Setup::plain()).await;
    let (mut account, expires) = (Account::named("orders"), now() + 4);
    account.claims["exp"] = json!(expires);
    rig.push(&account).await.delivered();
    eventually("the account has expired", async || now() > expires).await;

    rig.api.issue(&account.id, json!({})).await.problem(422, "expired");
    rig.api.suspend(&account.id).await.delivered();
    rig.api.resume(&account.id).await.problem(422, "expired");
}

on!(a_revocation_in_an_expired_account_is_delivered_and_outlasts_its_renewal: one_url, one_full, one_cache);
async fn a_revocation_in_an_expired_account_is_delivered_and_outlasts_its_renewal(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    let (user, neighbour) = (account.user(), account.user());
    let mut client = rig.nats[0].connect(&user).await;
    account.revise().claims["exp"] = json!(now() + 6);
    rig.push(&account).await.delivered();
    client.assert_dropped().await;

    rig.api.revoke(&account.id, &user.id).await.delivered();

    account.revise().claims["exp"] = json!(now() + 3600);
    rig.push(&account).await.delivered();
    rig.nats.assert_refuses(&user).await;
    rig.nats.assert_admits(&neighbour).await;
}

on!(after_a_delete_restarted_servers_are_healthy_and_admit_nobody: one_url, three_url, one_full, one_cache);
async fn after_a_delete_restarted_servers_are_healthy_and_admit_nobody(setup: Setup) {
    let mut rig = Rig::start(setup.with_jetstream()).await;
    let account = account_with_stream(&mut rig, 8 * MIB).await;
    let clients = rig.nats.connect_everywhere(&account.user()).await;

    rig.api.delete_account(&account.id).await.delivered();

    for mut client in clients {
        client.assert_dropped().await;
    }
    rig.down().await;
    rig.up().await;
    for server in &rig.nats.servers {
        server.wait_until_healthy().await;
        assert!(holds_stream(server, &account), "only a purge removes streams");
    }
    rig.nats.assert_refuses(&account.user()).await;
    rig.nats.assert_refuses(&account.bearer()).await;
    assert!(is_locked(&rig.ward.served(&account.id).await));
}

#[tokio::test]
async fn a_tombstone_refuses_every_write_until_an_administrator_restores_it() {
    let mut rig = Rig::prepare(Setup::one_full(Version::Newest));
    let pusher = rig.ward.add_token("pusher", &["push"]);
    rig.up().await;
    let mut account = rig.account("orders").await;
    let (id, user, revoked) = (account.id.clone(), account.user(), account.user());
    let issued = rig.api.new_user(&id).await;
    rig.api.revoke(&id, &revoked.id).await.delivered();
    rig.api.delete_account(&id).await.delivered();
    rig.restart_ward().await;

    for reply in [
        rig.push(&account).await,
        rig.api.push_with(&rig.sign(account.revise()), "?force=true").await,
        rig.api.patch(&id, json!({"name": "back"})).await,
        rig.api.issue(&id, json!({})).await,
        rig.api.revoke(&id, &user.id).await,
        rig.api.lift(&id, &revoked.id).await,
        rig.api.suspend(&id).await,
        rig.api.resume(&id).await,
    ] {
        reply.problem(410, "deleted");
    }
    rig.api.delete_account(&id).await.delivered();
    pusher.push_with(&rig.sign(&account), "?restore=true").await.problem(403, "forbidden");
    assert_eq!(rig.api.account(&id).await["state"], "deleted");
    rig.nats.assert_refuses(&user).await;

    rig.api.push_with(&rig.sign(&account), "?restore=true").await.delivered();

    rig.nats.assert_admits(&user).await;
    rig.nats.assert_refuses(&revoked).await;
    // The delete erased the key that signed this user.
    rig.nats.assert_refuses(&issued).await;
}

on!(a_purge_removes_the_files_and_frees_the_storage: one_url, three_url, one_full, one_cache);
async fn a_purge_removes_the_files_and_frees_the_storage(setup: Setup) {
    let mut rig = Rig::start(setup.with_jetstream()).await;
    let most = SERVER_STORAGE * 3 / 4;
    let account = account_with_stream(&mut rig, most).await;
    let limits = json!({"disk_storage": most, "streams": -1, "consumer": -1});
    let successor = json!({"name": "successor", "claims": {"nats": {"limits": limits}}, "user": {}});
    if setup.servers == 1 {
        rig.api.create(successor.clone()).await.problem(409, "insufficient_resources");
    }

    rig.api.purge(&account.id).await.delivered();

    for server in &rig.nats.servers {
        assert!(!holds_stream(server, &account), "{} still has the stream", server.name);
    }
    rig.nats.assert_refuses(&account.user()).await;
    rig.api.purge(&account.id).await.delivered();
    let tenant = Tenant::of(&rig.api.create(successor).await);
    let mut client = rig.nats[0].connect(&tenant.user).await;
    client.create_stream("ORDERS", "orders.>", setup.servers).await;
    client.store("orders.new", "first").await;
}

on!(storage_that_a_single_server_cannot_reserve_is_refused_or_warned_of: one_url);
async fn storage_that_a_single_server_cannot_reserve_is_refused_or_warned_of(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    let too_much = json!({"nats": {"limits": {"disk_storage": 2 * SERVER_STORAGE}}});
    let tenant = rig.api.tenant("modest").await;

    rig.api.create(json!({"name": "greedy", "claims": too_much})).await.problem(409, "insufficient_resources");
    rig.api.patch(&tenant.id, too_much).await.problem(409, "insufficient_resources");
    let modest = rig.push(&Account::named("modest").with_storage(MIB)).await.delivered();
    let greedy = rig.push(&Account::named("pushed").with_storage(2 * SERVER_STORAGE)).await.delivered();

    assert!(rig.api.accounts("name=greedy").await.is_empty());
    assert_eq!(modest["warnings"], json!([]));
    assert!(!list(&greedy["warnings"]).is_empty());
}

/// An account whose stream ORDERS has one message, on every server.
async fn account_with_stream(rig: &mut Rig, storage: i64) -> Account {
    let account = Account::named("orders").with_storage(storage);
    rig.push(&account).await.delivered();
    let mut client = rig.nats[0].connect(&account.user()).await;
    client.create_stream("ORDERS", "orders.>", rig.nats.servers.len()).await;
    client.store("orders.new", "first").await;
    for n in 0..rig.nats.servers.len() {
        // On 2.10.27 a copy that misses a new group's first entries may never catch up, until its server restarts.
        let may_stall = matches!(rig.nats.setup.version, Version::Oldest);
        if may_stall && !happens(Duration::from_secs(10), async || holds_stream(&rig.nats[n], &account)).await {
            rig.nats.restart_server(n).await;
            rig.settle().await;
        }
        eventually("the message is on disk", async || holds_stream(&rig.nats[n], &account)).await;
    }
    account
}

fn holds_stream(server: &Server, account: &Account) -> bool {
    let files = files_if_any(&server.path(&format!("store/jetstream/{}/streams/ORDERS/msgs", account.id)));
    files.iter().any(|file| fs::read(file).is_ok_and(|bytes| contains(&bytes, b"first")))
}

async fn assert_flows(rig: &Rig, from: &Account, to: &Account, subject: &str) {
    let mut receiver = rig.nats[0].connect(&to.user()).await;
    receiver.subscribe(subject).await;
    rig.nats[0].connect(&from.user()).await.publish(subject, "across").await;
    assert_eq!(receiver.receive(subject).await.body, "across");
}
