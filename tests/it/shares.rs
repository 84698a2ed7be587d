//! Streams and services that one account shares with another.

use crate::rig::*;

pub fn stream(subject: &str) -> Value {
    json!({"kind": "stream", "subject": subject})
}

/// Within one server a message has arrived, if it ever will, after a round trip of each client.
async fn arrives(publisher: &mut Client, subscriber: &mut Client, subject: &str) -> bool {
    publisher.publish(subject, "news").await;
    !subscriber.drain().await.is_empty()
}

pub async fn flows(server: &Server, from: &User, to: &User, subject: &str) -> bool {
    let (mut publisher, mut subscriber) = (server.connect(from).await, server.connect(to).await);
    subscriber.subscribe(subject).await;
    arrives(&mut publisher, &mut subscriber, subject).await
}

async fn imports_of(rig: &Rig, id: &str) -> Value {
    rig.api.account(id).await["claims"]["nats"]["imports"].take()
}

on!(a_stream_and_a_service_are_shared_and_withdrawn_under_open_connections: three_url);
on!(long under_directories_too: three_full);
async fn under_directories_too(setup: Setup) {
    a_stream_and_a_service_are_shared_and_withdrawn_under_open_connections(setup).await;
}

async fn a_stream_and_a_service_are_shared_and_withdrawn_under_open_connections(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (shop, bank, thief) =
        (rig.api.tenant("shop").await, rig.api.tenant("bank").await, rig.api.tenant("thief").await);
    let mut shops = rig.nats.connect_everywhere(&shop.user).await;
    let mut banks = rig.nats.connect_everywhere(&bank.user).await;
    for client in &mut banks {
        client.subscribe("shop.orders.>").await;
    }
    shops[0].subscribe("prices.*").await;

    let service = json!({"kind": "service", "subject": "prices.*", "as": "shop.prices.*"});
    rig.api
        .share("orders", &shop.id, &bank.id, json!({"kind": "stream", "subject": "orders.>", "as": "shop.orders.>"}))
        .await
        .delivered();
    let receipt = rig.api.share("prices", &shop.id, &bank.id, service.clone()).await.delivered();
    assert_eq!(column(&receipt["servers"], "outcome"), ["confirmed"; 3]);
    for (n, (publisher, subscriber)) in shops.iter_mut().zip(&mut banks).enumerate() {
        publisher.publish(&format!("orders.{n}"), "").await;
        subscriber.receive(&format!("shop.orders.{n}")).await;
    }
    let inbox = banks[0].ask("shop.prices.tea", "").await;
    let request = shops[0].receive("prices.tea").await;
    shops[0].publish(&request.reply, "42").await;
    assert_eq!(banks[0].receive(&inbox).await.body, "42");
    let again = rig.api.share("prices", &shop.id, &bank.id, service).await.delivered();
    assert_eq!(again["generation"], receipt["generation"]);

    // The copies lose their names, as claimward would otherwise leave them out.
    let mut copies = imports_of(&rig, &bank.id).await;
    copies.as_array_mut().unwrap().iter_mut().for_each(|import| import["name"] = json!("copy"));
    let importing = |imports: &Value| json!({"nats": {"imports": imports}});
    assert_mentions(
        &rig.api.patch(&thief.id, importing(&copies)).await.problem(422, "invalid_claims")["detail"],
        "another account",
    );
    let mut tokenless = copies.clone();
    tokenless.as_array_mut().unwrap().iter_mut().for_each(|import| import["token"] = json!(""));
    rig.api.patch(&thief.id, importing(&tokenless)).await.delivered();
    let assert_nothing_flows = async |shops: &mut [Client], importers: &mut [Client]| {
        for (n, (exporter, importer)) in shops.iter_mut().zip(importers).enumerate() {
            exporter.subscribe(&format!("prices.late{n}")).await;
            importer.subscribe("shop.orders.late").await;
            exporter.publish("orders.late", "").await;
            importer.ask(&format!("shop.prices.late{n}"), "").await;
            let arrived = [importer.drain().await, exporter.drain().await];
            assert!(arrived.iter().flatten().all(|message| !message.subject.contains("late")), "{arrived:?}");
        }
    };
    assert_nothing_flows(&mut shops, &mut rig.nats.connect_everywhere(&thief.user).await).await;

    // Another tenant's share keeps the exports, so only the token can stop the bank.
    let other = rig.api.tenant("other").await;
    rig.api.share("others", &shop.id, &other.id, stream("orders.>")).await.delivered();
    for name in ["orders", "prices", "prices"] {
        rig.api.delete(&format!("/v1/shares/{name}")).await.delivered();
    }
    let mut fresh = rig.nats.connect_everywhere(&bank.user).await;
    for client in &mut banks {
        client.drain().await;
    }
    assert_nothing_flows(&mut shops, &mut banks).await;
    assert!(imports_of(&rig, &bank.id).await.is_null());
    rig.api.patch(&bank.id, importing(&copies)).await.delivered();
    assert_nothing_flows(&mut shops, &mut fresh).await;
    assert!(flows(&rig.nats[2], &shop.user, &other.user, "orders.new").await);
}

on!(both a_share_that_ends_in_a_star_neither_narrows_another_nor_reaches_deeper: one_url);
async fn a_share_that_ends_in_a_star_neither_narrows_another_nor_reaches_deeper(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (shop, bank, mall) = (rig.api.tenant("shop").await, rig.api.tenant("bank").await, rig.api.tenant("mall").await);
    rig.api.share("z", &shop.id, &bank.id, stream("orders.>")).await.delivered();
    rig.api.share("a", &shop.id, &mall.id, stream("orders.*")).await.delivered();
    for (to, subject, expected) in
        [(&bank, "orders.eu.1", true), (&mall, "orders.eu", true), (&mall, "orders.eu.1", false)]
    {
        assert_eq!(flows(&rig.nats[0], &shop.user, &to.user, subject).await, expected, "{subject}");
    }
    let mut wider = imports_of(&rig, &mall.id).await;
    (wider[0]["name"], wider[0]["subject"], wider[0]["local_subject"]) =
        (json!("copy"), json!("orders.>"), json!("all.>"));
    let refusal = rig.api.patch(&mall.id, json!({"nats": {"imports": wider}})).await.problem(422, "invalid_claims");
    assert_mentions(&refusal["detail"], "more than was shared");
}

#[tokio::test]
async fn clashes_and_cycles_change_nothing() {
    let mut rig = Rig::prepare(Setup::plain());
    let (issuer, revoker) = (rig.ward.add_token("issuer", &["issue"]), rig.ward.add_token("revoker", &["revoke"]));
    rig.up().await;
    let own = json!({"nats": {"exports": [{"type": "stream", "subject": "public.>"}]}});
    let a = &Tenant::of(&rig.api.create(json!({"name": "a", "claims": own, "user": {}})).await).id;
    let (b, c) = (&rig.api.tenant("b").await.id, &rig.api.tenant("c").await.id);
    let service = |subject: &str, local: &str| json!({"kind": "service", "subject": subject, "as": local});
    issuer.share("ab", a, b, stream("x.>")).await.delivered();
    rig.api.share("bc", b, c, stream("x.*")).await.delivered();
    rig.api.share("call", a, b, service("ping", "a.ping")).await.delivered();
    let before = rig.api.accounts("").await;

    for (from, to, terms, status, mention) in [
        (b, a, stream("x.1"), 409, "lead back"),
        (c, a, stream("x.1"), 409, "lead back"),
        (b, a, service("a.ping", "ping"), 409, "lead back"),
        (a, c, stream("public.news"), 409, "export of"),
        (c, b, service("other", "a.ping"), 409, "import of"),
        (a, b, json!({"kind": "stream", "subject": "x.>", "as": "y.>"}), 409, "import of"),
        (a, &rig.nats.operator.system.id, stream("y"), 409, "system"),
        (a, a, stream("y"), 422, "same account"),
        (a, b, stream("y z"), 422, "not a subject"),
        (a, b, service("y.*", "z"), 422, "as"),
        (a, b, json!({"kind": "queue", "subject": "y"}), 400, "kind"),
        (a, &Key::account().public(), stream("y"), 404, "no account"),
    ] {
        assert_mentions(&rig.api.share("new", from, to, terms).await.has_status(status)["detail"], mention);
    }
    rig.api.share("ab", a, c, stream("public.news")).await.problem(409, "share_conflict");
    for clash in [json!({"exports": [{"type": "stream", "subject": "x.1"}]}), json!({"limits": {"exports": 1}})] {
        assert_mentions(
            &rig.api.patch(a, json!({"nats": clash})).await.problem(409, "share_conflict")["detail"],
            "share ",
        );
    }
    // In this older form, servers compare `to`.
    let old_form = json!([{"type": "service", "account": a, "subject": "call.*", "to": "a.*"}]);
    rig.api.patch(b, json!({"nats": {"imports": old_form}})).await.problem(409, "share_conflict");
    revoker.share("new", a, b, stream("y")).await.problem(403, "forbidden");
    issuer.delete("/v1/shares/ab").await.problem(403, "forbidden");
    revoker.delete("/v1/shares/new").await.problem(404, "not_found");
    assert_eq!(rig.api.accounts("").await, before);
    assert_eq!(column(&rig.api.get("/v1/shares").await.ok()["shares"], "name"), ["ab", "bc", "call"]);
    assert_eq!(column(&rig.api.get(&format!("/v1/shares?account={c}")).await.ok()["shares"], "name"), ["bc"]);
    rig.api.share("back", b, a, service("ping", "b.ping")).await.delivered();
}

on!(a_share_outlasts_pushes_and_restarts_and_goes_with_either_account: one_url);
async fn a_share_outlasts_pushes_and_restarts_and_goes_with_either_account(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let (mut shop, mut bank, third) =
        (rig.account("shop").await, rig.account("bank").await, rig.account("third").await);
    rig.api.share("all", &shop.id, &bank.id, stream("news.>")).await.delivered();
    rig.api.share("part", &shop.id, &third.id, stream("news.eu")).await.delivered();
    let users = [shop.user(), bank.user(), third.user()];
    let flowing = async |rig: &Rig| {
        let to = async |n: usize, subject| flows(&rig.nats[0], &users[0], &users[n], subject).await;
        [to(1, "news.us").await, to(2, "news.eu").await, to(2, "news.us").await]
    };
    let pulled = [claims_of(&rig.stored(&shop.id).await), claims_of(&rig.stored(&bank.id).await)];
    rig.push(shop.revise()).await.delivered();
    rig.push(bank.revise()).await.delivered();
    rig.down().await;
    rig.up().await;
    assert_eq!(flowing(&rig).await, [true, true, false]);
    rig.api.suspend(&shop.id).await.delivered();
    rig.api.resume(&shop.id).await.delivered();
    assert_eq!(flowing(&rig).await, [true, true, false]);

    rig.api.share("all", &shop.id, &third.id, stream("news.us")).await.delivered();
    for (account, pulled) in [&mut shop, &mut bank].into_iter().zip(pulled) {
        account.claims["nats"] = pulled["nats"].clone();
        rig.push(account.revise()).await.delivered();
    }
    assert_eq!(flowing(&rig).await, [false, true, true]);

    rig.api.share("back", &bank.id, &shop.id, stream("rates")).await.delivered();
    rig.api.delete_account(&third.id).await.delivered();
    assert_eq!(column(&rig.api.get("/v1/shares").await.ok()["shares"], "name"), ["back"]);
    assert!(rig.api.account(&shop.id).await["claims"]["nats"]["exports"].is_null());
    rig.api.delete_account(&bank.id).await.delivered();
    assert!(imports_of(&rig, &shop.id).await.is_null());
    rig.api.get("/v1/shares/back").await.problem(404, "not_found");
    let trail = rig.api.trail(&shop.id).await;
    for entry in ["put_share stored", "put_share delivered", "delete_share stored"] {
        assert!(trail.contains(&entry.into()), "{entry} is not in {trail:?}");
    }
}

#[tokio::test]
async fn a_share_that_stops_between_its_accounts_leaves_no_half() {
    let mut rig = Rig::start(Setup::plain().impatient()).await;
    let (shop, bank) = (rig.api.tenant("shop").await, rig.api.tenant("bank").await);
    let before = rig.api.account(&shop.id).await["claims"]["nats"].take();
    let run_sql = async |rig: &mut Rig, sql: String| {
        rig.ward.kill();
        rusqlite::Connection::open(rig.folder.path("data/claimward.db")).unwrap().execute_batch(&sql).unwrap();
        rig.ward.start().await;
    };
    // From the exporter's half on the store takes no write of an account, which is what a crash there leaves.
    let has_half = format!("SELECT 1 FROM accounts WHERE key = '{}' AND body LIKE '%\"signer\"%'", shop.id);
    run_sql(&mut rig, format!("CREATE TRIGGER stop BEFORE UPDATE OF body ON accounts WHEN EXISTS ({has_half}) BEGIN SELECT RAISE(ABORT, 'stopped'); END")).await;
    rig.settle().await;
    rig.api.share("news", &shop.id, &bank.id, stream("news")).await.has_status(503);
    assert!(rig.api.account(&shop.id).await["claims"]["nats"]["exports"].is_array());

    run_sql(&mut rig, "DROP TRIGGER stop".into()).await;
    rig.api.get_when("/v1/shares", |page| page["shares"] == json!([])).await;
    assert_eq!(rig.api.account(&shop.id).await["claims"]["nats"], before);
    assert!(imports_of(&rig, &bank.id).await.is_null());
}

on!(a_share_is_a_503_while_a_server_is_silent: three_url);
async fn a_share_is_a_503_while_a_server_is_silent(setup: Setup) {
    let rig = Rig::start(setup.impatient()).await;
    let (shop, bank) = (rig.api.tenant("shop").await, rig.api.tenant("bank").await);
    let silent = &rig.nats[2];
    silent.freeze();
    let refusal = rig.api.share("news", &shop.id, &bank.id, stream("news")).await.has_status(503);
    assert_eq!(rig.api.get("/v1/shares/news").await.ok()["state"], "pending", "{refusal}");
    silent.wake();
    rig.api.get_when("/v1/shares/news", |share| share["state"] == "active").await;
    assert!(flows(silent, &shop.user, &bank.user, "news").await);
}

on!(both a_share_that_servers_cannot_report_on_gets_no_200: one_url);
async fn a_share_that_servers_cannot_report_on_gets_no_200(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (shop, bank) = (rig.api.tenant("shop").await, rig.api.tenant("bank").await);
    rig.api.share("news", &shop.id, &bank.id, stream("news")).await.delivered();
    let user = Key::user().public();
    let revoke_until =
        async |time: Value| rig.api.patch(&bank.id, json!({"nats": {"revocations": {&user: time}}})).await;
    revoke_until(json!(i64::MAX)).await.delivered();

    let refusal = rig.api.share("rates", &shop.id, &bank.id, stream("rates")).await.problem(409, "share_conflict");

    assert_mentions(&refusal["detail"], "past the year 9999");
    rig.api.share("news", &shop.id, &bank.id, stream("news")).await.delivered();
    rig.api.share("back", &bank.id, &shop.id, stream("loans")).await.delivered();
    revoke_until(Value::Null).await.delivered();
    rig.api.share("rates", &shop.id, &bank.id, stream("rates")).await.delivered();
    assert!(flows(&rig.nats[0], &shop.user, &bank.user, "rates").await);
}
