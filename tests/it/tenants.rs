//! Creating and changing tenants.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::rig::*;

on!(a_new_tenant_can_talk_at_once_and_no_other_hears_it: one_url, three_url, one_full, three_full, one_cache, three_cache);
async fn a_new_tenant_can_talk_at_once_and_no_other_hears_it(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (tenant, other) = (rig.api.tenant("orders").await, rig.api.tenant("other").await);
    rig.nats.assert_admits(&tenant.user).await;
    let mut eavesdropper = rig.nats[0].connect(&other.user).await;
    eavesdropper.subscribe(">").await;
    let mut service = rig.nats[0].connect(&tenant.user).await;
    service.subscribe("greet").await;
    let mut caller = rig.nats[0].connect(&tenant.user).await;

    let inbox = caller.ask("greet", "hello").await;
    let request = service.receive("greet").await;
    service.publish(&request.reply, "welcome").await;

    assert_eq!(request.body, "hello");
    assert_eq!(caller.receive(&inbox).await.body, "welcome");
    eavesdropper.publish("own", "").await;
    let heard: Vec<_> = eavesdropper.drain().await.into_iter().map(|message| message.subject).collect();
    assert_eq!(heard, ["own"]);
}

on!(a_tenant_gets_exactly_the_limits_that_its_claims_give: one_url);
async fn a_tenant_gets_exactly_the_limits_that_its_claims_give(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    let tenant = rig.api.tenant("orders").await;
    let mut client = rig.nats[0].connect(&tenant.user).await;
    assert!(client.request("$JS.API.INFO", "").await["error"].is_object());

    rig.api.patch(&tenant.id, json!({"nats": {"limits": {"disk_storage": MIB}}})).await.delivered();

    client.create_stream("ORDERS", "orders.>", 1).await;
    client.store("orders.new", "first").await;
    assert_eq!(client.jetstream("$JS.API.INFO", "").await["limits"]["max_storage"], MIB);
}

#[tokio::test]
async fn a_typo_in_a_request_creates_nothing() {
    let rig = Rig::start(Setup::plain()).await;

    for body in [
        json!({}),
        json!({"name": "a", "claim": {}}),
        json!({"name": "a", "claims": {"nats": {"limit": {"conn": 1}}}}),
        json!({"name": "a", "claims": {"nats": {"limits": {"conns": 1}}}}),
        json!({"name": "a", "claims": {"nats": {"limits": {"conn": "1"}}}}),
        json!({"name": "a", "claims": {"nats": {"exports": [{"subject": "a b", "type": "stream"}]}}}),
        json!({"name": "a", "user": {"permission": {}}}),
        json!({"name": "a", "user": {"permissions": {"pub": {"alow": ["a"]}}}}),
        json!({"name": "a", "user": {"expires_in": "soon"}}),
    ] {
        let reply = rig.api.create(body.clone()).await;
        assert!(reply.json["code"] == "malformed" || reply.json["code"] == "invalid_claims", "{body}: {reply}");
    }

    rig.api.create(json!({"name": "a", "cluster": "nowhere"})).await.problem(404, "unknown_cluster");
    assert!(rig.api.accounts("name=a").await.is_empty());
}

#[tokio::test]
async fn claims_are_patched_or_replaced_under_if_match() {
    let rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let tenant = rig.api.tenant("orders").await;
    let path = format!("/v1/accounts/{}", tenant.id);
    let limit = |name: &str, value: i64| json!({"nats": {"limits": {name: value}}});
    let limits = async || {
        let limits = rig.api.account(&tenant.id).await["claims"]["nats"]["limits"].take();
        [limits["conn"].clone(), limits["subs"].clone()]
    };
    let first = rig.api.get(&path).await;
    let guarded = |method, path: &str, body: Value| {
        Reply::to(rig.api.request(method, path).header("If-Match", first.header("etag")).json(&body))
    };

    let generation = guarded("PATCH", &path, limit("conn", 10)).await.delivered()["generation"].take();
    assert_eq!(rig.api.patch(&tenant.id, limit("conn", 10)).await.delivered()["generation"], generation);
    guarded("PATCH", &path, limit("conn", 11)).await.problem(412, "precondition_failed");
    guarded("PUT", &format!("{path}/claims"), limit("conn", 11)).await.problem(412, "precondition_failed");
    rig.api.patch(&tenant.id, limit("conns", 1)).await.problem(422, "invalid_claims");
    rig.api.patch(&tenant.id, limit("subs", 20)).await.delivered();
    assert_eq!(limits().await, [10, 20]);

    rig.api.send("PUT", &format!("{path}/claims"), limit("subs", 30)).await.delivered();
    assert_eq!(limits().await, [-1, 30]);
    rig.nats.assert_admits(&tenant.user).await;
}

#[tokio::test]
async fn a_known_external_id_gives_the_same_account_without_credentials() {
    let rig = Rig::start(Setup::plain()).await;
    let body = json!({"name": "orders", "external_id": "customer-7", "user": {}});

    let replies = join_all((0..8).map(|_| rig.api.create(body.clone()))).await;

    let (created, known): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 201);
    assert_eq!(created.len(), 1);
    assert_eq!(created[0].json["external_id"], "customer-7");
    for reply in known {
        assert_eq!(reply.ok()["account"], created[0].json["account"]);
        assert!(reply.json["user"].is_null(), "{reply}");
    }
    assert_eq!(rig.api.accounts("name=orders&state=active").await.len(), 1);
}

on!(a_restored_account_gets_its_external_id_back_only_if_that_is_free: one_url);
async fn a_restored_account_gets_its_external_id_back_only_if_that_is_free(setup: Setup) {
    let rig = Rig::start(setup).await;
    let body = json!({"name": "orders", "external_id": "customer-7", "user": {}});
    let first = Tenant::of(&rig.api.create(body.clone()).await).id;
    let jwt = rig.stored(&first).await;
    let restore = async || rig.api.push_with(&jwt, "?restore=true&force=true").await.delivered();
    let holders = async || {
        let live = rig.api.accounts("state=active").await.into_iter();
        live.filter(|account| account["external_id"] == "customer-7")
            .map(|mut one| one["account"].take())
            .collect::<Vec<_>>()
    };
    rig.api.delete_account(&first).await.delivered();
    let second = Tenant::of(&rig.api.create(body.clone()).await).id;

    let receipt = restore().await;

    assert_eq!(holders().await, [second.as_str()]);
    assert_mentions(&receipt["warnings"], &second);
    assert_eq!(rig.api.create(body.clone()).await.ok()["account"], second);
    for id in [&first, &second] {
        rig.api.delete_account(id).await.delivered();
    }
    restore().await;
    assert_eq!(holders().await, [first.as_str()]);
    assert_eq!(rig.api.create(body).await.ok()["account"], first);
}

on!(a_creation_never_answers_with_expired_credentials: one_url);
async fn a_creation_never_answers_with_expired_credentials(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let proxy = Proxy::to(rig.nats[0].port.address());
    rig.set("url", &format!("nats://{}", proxy.address()));
    rig.up().await;
    let body = json!({"name": "orders", "user": {"expires_in": "2s"}});

    let sent_at = now();
    proxy.hold_request(".CLAIMS.UPDATE", Duration::from_secs(2));
    let tenant = Tenant::of(&Reply::to(rig.api.creation("key", &body)).await);

    let expiry = claims_of(&tenant.user.jwt)["exp"].as_i64().unwrap();
    eventually("the user has expired", async || now() >= expiry).await;
    let problem = Reply::to(rig.api.creation("key", &body)).await.problem(422, "expired");
    assert_mentions(&problem["detail"], &tenant.id);
    assert!(expiry >= sent_at + 4, "the delivery has used up the user's lifetime");
}

on!(concurrent_calls_with_one_idempotency_key_make_one_account: one_url, three_url);
async fn concurrent_calls_with_one_idempotency_key_make_one_account(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let body = json!({"name": "orders", "user": {}});

    let replies = join_all((0..12).map(|_| Reply::to(rig.api.creation("once", &body)))).await;

    let answer = replies[0].created();
    for reply in &replies {
        assert_eq!(reply.created(), answer);
    }
    rig.nats.assert_admits(&Tenant::of(&replies[0]).user).await;
    rig.restart_ward().await;
    assert_eq!(Reply::to(rig.api.creation("once", &body)).await.created(), answer);
    Reply::to(rig.api.creation("once", &json!({"name": "other"}))).await.problem(422, "idempotency_mismatch");
    assert_eq!(rig.api.accounts("name=orders").await.len(), 1);
}

on!(a_create_that_is_not_delivered_leaves_nothing_usable_and_can_be_retried: one_full, three_url);
async fn a_create_that_is_not_delivered_leaves_nothing_usable_and_can_be_retried(setup: Setup) {
    let rig = Rig::start(setup.impatient()).await;
    let body = json!({"name": "orders", "external_id": "customer-7", "user": {}});
    rig.nats.servers.iter().for_each(Server::freeze);

    let failed = Reply::to(rig.api.creation("key", &body)).await;

    assert!(failed.has_status(503)["user"].is_null() && !failed.text.contains("SEED"), "{failed}");
    rig.nats.servers.iter().for_each(Server::wake);
    rig.settle().await;
    let retried = Tenant::of(&Reply::to(rig.api.creation("key", &body)).await);
    rig.nats.assert_admits(&retried.user).await;
    assert_others_are_torn_down(&rig, &[retried.id]).await;
}

on!(a_crash_while_a_create_awaits_delivery_leaves_nothing_usable: one_full, three_url);
async fn a_crash_while_a_create_awaits_delivery_leaves_nothing_usable(setup: Setup) {
    // The tenant has to be stored before claimward gives the frozen servers up, after a third of this.
    let mut rig = Rig::start(Setup { deadline: Duration::from_secs(10), ..setup }).await;
    let body = json!({"name": "orders", "external_id": "customer-7", "user": {}});
    rig.nats.servers.iter().for_each(Server::freeze);

    let (cut, ()) = tokio::join!(Reply::attempt(rig.api.creation("key", &body)), async {
        eventually("the tenant is pending", async || !rig.api.accounts("state=pending").await.is_empty()).await;
        rig.ward.process.signal(Signal::KILL);
    });

    assert!(cut.is_err());
    rig.ward.kill();
    rig.nats.servers.iter().for_each(Server::wake);
    rig.ward.start().await;
    // Nobody retries yet, so claimward must clean up by itself.
    assert_others_are_torn_down(&rig, &[]).await;
    rig.settle().await;
    rig.nats.assert_admits(&Tenant::of(&Reply::to(rig.api.creation("key", &body)).await).user).await;
}

on!(creates_cut_by_a_crash_at_any_step_can_be_retried: one_full);
async fn creates_cut_by_a_crash_at_any_step_can_be_retried(setup: Setup) {
    let mut rig = Rig::start(setup.impatient()).await;
    let body = |key: &str| json!({"name": key, "external_id": key, "user": {}});
    let (mut random, mut attempts) = (Random(7), Vec::new());

    for round in 0..5 {
        // Staggered, so that the crash finds them at different steps.
        let crash_after = 6 + random.below(10);
        let calls = (0..=crash_after).map(async |n| {
            let key = format!("tenant-{round}-{n}");
            tokio::time::sleep(Duration::from_millis(4 * n as u64)).await;
            if n == crash_after {
                rig.ward.process.signal(Signal::KILL);
            }
            let first = Reply::attempt(rig.api.creation(&key, &body(&key))).await.ok();
            (key, first)
        });
        attempts.extend(join_all(calls).await);
        rig.ward.kill();
        rig.ward.start().await;
        rig.settle().await;
    }

    // The retries all come at once.
    rig.set("deadline", &format!("{}s", setup.deadline.as_secs()));
    rig.restart_ward().await;
    let retries = attempts.iter().map(async |(key, first)| {
        let retry = Reply::to(rig.api.creation(key, &body(key))).await;
        if let Some(first) = first {
            assert_eq!(retry.created(), first.created());
        }
        let tenant = Tenant::of(&retry);
        rig.nats.assert_admits(&tenant.user).await;
        tenant.id
    });
    assert_others_are_torn_down(&rig, &join_all(retries).await).await;
}

async fn assert_others_are_torn_down(rig: &Rig, tenants: &[String]) {
    let expected: BTreeSet<_> = tenants.iter().chain([&rig.nats.operator.system.id]).cloned().collect();
    eventually("only the finished tenants are left", async || {
        let accounts = rig.api.accounts("cluster=main").await;
        let live = accounts.iter().filter(|account| account["state"] != "deleted");
        live.map(|account| text(&account["account"]).to_owned()).collect::<BTreeSet<_>>() == expected
    })
    .await;
    for account in rig.api.accounts("state=deleted").await {
        let id = text(&account["account"]);
        assert!(is_locked(&rig.stored(id).await));
        rig.api.wait_until_delivered(id).await;
        for server in rig.nats.running() {
            let is_on_disk = rig.nats.setup.resolver == Resolver::Full;
            let on_disk = is_on_disk.then(|| std::fs::read_to_string(server.jwt_file(id)).unwrap());
            assert!(on_disk.iter().chain(&server.loaded(id).await).all(|jwt| is_locked(jwt)));
        }
    }
}
