//! Issuing and listing users.

use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::rig::*;

on!(users_issued_in_a_pushed_account_work_at_once_and_survive_later_pushes: one_url, three_url);
async fn users_issued_in_a_pushed_account_work_at_once_and_survive_later_pushes(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    let own = account.user();
    rig.nats.assert_admits(&own).await;

    let issued = rig.api.new_user(&account.id).await;

    let clients = rig.nats.connect_everywhere(&issued).await;
    rig.push(account.revise()).await.delivered();
    for mut client in clients {
        client.assert_open().await;
    }
    rig.nats.assert_admits(&issued).await;
    rig.nats.assert_admits(&own).await;
}

#[tokio::test]
async fn claimwards_signing_key_is_never_taken_from_a_pushed_jwt() {
    let rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let account = rig.account("orders").await;
    let issued = rig.api.new_user(&account.id).await;
    let mut pulled = Account { claims: claims_of(&rig.stored(&account.id).await), ..account.clone() };
    rig.push(pulled.revise()).await.delivered();
    assert_eq!(list(&rig.api.account(&account.id).await["claims"]["nats"]["signing_keys"]).len(), 2);

    rig.api.delete_account(&account.id).await.delivered();
    rig.api.push_with(&rig.sign(pulled.revise()), "?restore=true").await.delivered();

    rig.nats.assert_refuses(&issued).await;
    rig.nats.assert_admits(&account.user()).await;
}

#[tokio::test]
async fn no_user_is_handed_out_before_the_servers_know_its_signing_key() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest).impatient()).await;
    let account = rig.account("orders").await;
    rig.nats.stop().await;

    for _ in 0..2 {
        let problem = rig.api.issue(&account.id, json!({})).await.has_status(503);
        assert!(problem["creds"].is_null() && problem["jwt"].is_null(), "{problem}");
    }

    rig.nats.start().await;
    rig.settle().await;
    rig.nats.assert_admits(&rig.api.new_user(&account.id).await).await;
}

#[tokio::test]
async fn a_caller_can_bring_its_own_key_and_set_an_expiry() {
    let rig = Rig::start(Setup::plain()).await;
    let (tenant, key) = (rig.api.tenant("orders").await, Key::user());

    let body = json!({"name": "brought", "public_key": key.public(), "expires_in": "30d"});
    let answer = rig.api.issue(&tenant.id, body).await.created();

    assert!(answer["creds"].is_null() && answer["key"] == key.public(), "{answer}");
    let claims = claims_of(text(&answer["jwt"]));
    let lifetime = claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap();
    assert!((lifetime - 30 * 86_400).abs() < 5, "{claims}");
    assert_eq!(claims["name"], "brought");
    let user = User { id: key.public(), jwt: text(&answer["jwt"]).to_owned(), key: Some(key) };
    rig.nats.assert_admits(&user).await;
    rig.api.issue(&tenant.id, json!({"public_key": tenant.id})).await.problem(400, "malformed");
}

#[tokio::test]
async fn issued_users_are_listed_with_whether_they_are_revoked() {
    let rig = Rig::start(Setup::plain()).await;
    let (tenant, _other) = (rig.api.tenant("orders").await, rig.api.tenant("other").await);
    let leaver = rig.api.issue(&tenant.id, json!({"name": "leaver", "expires_in": "1h"})).await.created();
    rig.api.new_user(&tenant.id).await;
    rig.api.revoke(&tenant.id, text(&leaver["key"])).await.delivered();

    let pages = rig.api.pages(&format!("/v1/accounts/{}/users?limit=2", tenant.id), "users").await;

    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [2, 1]);
    for user in pages.concat() {
        let is_leaver = user["key"] == leaver["key"];
        assert_eq!(user["revoked"], is_leaver);
        assert_eq!(user["name"] == "leaver", is_leaver);
        assert_eq!(user["expires_at"].is_string(), is_leaver);
        OffsetDateTime::parse(text(&user["issued_at"]), &Rfc3339).unwrap();
    }
}

on!(the_documented_confined_user_can_work_under_its_prefix_and_nowhere_else: one_url);
async fn the_documented_confined_user_can_work_under_its_prefix_and_nowhere_else(setup: Setup) {
    let rig = Rig::start(setup.with_jetstream()).await;
    let account = Account::named("shop").with_storage(8 * MIB);
    rig.push(&account).await.delivered();
    let example = std::fs::read(in_repository("docs/examples/confined-user.json")).unwrap();
    let user = User::issued(&rig.api.issue(&account.id, serde_json::from_slice(&example).unwrap()).await.created());
    let (mut client, mut service) = (rig.nats[0].connect(&user).await, rig.nats[0].connect(&user).await);
    client.inbox_prefix = "_INBOX_orders".to_owned();

    service.subscribe("orders.price").await;
    let inbox = client.ask("orders.price", "tea").await;
    let request = service.receive("orders.price").await;
    service.publish(&request.reply, "3").await;
    assert_eq!(client.receive(&inbox).await.body, "3");

    client.create_stream("ORDERS", "orders.events.>", 1).await;
    client.store("orders.events.new", "tea").await;
    let consumer = json!({"stream_name": "ORDERS", "config": {"durable_name": "worker", "ack_policy": "explicit"}});
    client.jetstream("$JS.API.CONSUMER.CREATE.ORDERS.worker", &consumer.to_string()).await;
    client.ask("$JS.API.CONSUMER.MSG.NEXT.ORDERS.worker", "1").await;
    let fetched = client.receive("orders.events.new").await;
    assert_eq!(fetched.body, "tea");
    client.publish(&fetched.reply, "+ACK").await;
    let mut owner = rig.nats[0].connect(&account.user()).await;
    eventually("the acknowledgement has counted", async || {
        owner.request("$JS.API.CONSUMER.INFO.ORDERS.worker", "").await["ack_floor"]["stream_seq"] == 1
    })
    .await;

    for subject in [
        "billing.new",
        "_INBOX.someone",
        "$JS.API.STREAM.CREATE.BILLING",
        "$JS.API.STREAM.INFO.BILLING",
        "$JS.API.STREAM.DELETE.BILLING",
        "$JS.API.CONSUMER.CREATE.BILLING.worker",
        "$JS.API.CONSUMER.MSG.NEXT.BILLING.worker",
    ] {
        client.publish(subject, "").await;
        assert!(client.was_denied(subject).await, "it may publish to {subject}");
    }
    for subject in [">", "billing.>", "_INBOX.>", "_INBOX_billing.>"] {
        client.subscribe(subject).await;
        assert!(client.was_denied(subject).await, "it may subscribe to {subject}");
    }
}

on!(a_user_with_several_jwts_is_listed_by_the_one_that_lasts_longest: one_url);
async fn a_user_with_several_jwts_is_listed_by_the_one_that_lasts_longest(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (account, key) = (rig.account("orders").await, Key::user());
    let issue = async |lifetime: Option<&str>| {
        let answer = rig.api.issue(&account.id, json!({"public_key": key.public(), "expires_in": lifetime})).await;
        User { id: key.public(), jwt: text(&answer.created()["jwt"]).to_owned(), key: Some(key.clone()) }
    };
    let time = |user: &User, claim: &str| claims_of(&user.jwt)[claim].as_i64();
    let listed = async || {
        let user = rig.api.get(&format!("/v1/accounts/{}/users", account.id)).await.ok()["users"][0].take();
        let expiry =
            user["expires_at"].as_str().map(|time| OffsetDateTime::parse(time, &Rfc3339).unwrap().unix_timestamp());
        (expiry, user["revoked"] == true)
    };
    let lasting = issue(None).await;
    eventually("the next second has come", async || Some(now()) > time(&lasting, "iat")).await;
    let daily = issue(Some("1d")).await;

    issue(Some("1s")).await;

    assert_eq!(listed().await, (None, false));
    rig.api.revoke_before(&account.id, &lasting.id, json!(time(&lasting, "iat"))).await.delivered();
    assert_eq!(listed().await, (time(&daily, "exp"), false));
    rig.nats.assert_refuses(&lasting).await;
    rig.nats.assert_admits(&daily).await;
    rig.api.revoke(&account.id, &daily.id).await.delivered();
    assert!(listed().await.1);
}
