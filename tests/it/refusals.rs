//! Pushes that are refused, and leave the stored JWT as it was.

use crate::rig::*;

#[tokio::test]
async fn a_jwt_that_does_not_check_out_is_refused_and_changes_nothing() {
    let rig = Rig::start(Setup::plain()).await;
    let mut account = rig.account("orders").await;
    let stored = rig.sign(&account);
    let path = format!("/v1/accounts/{}", account.id);
    let newer = rig.sign(account.revise());
    let edited = |field: &str, value: Value| {
        let mut account = account.clone();
        account.claims[field] = value;
        rig.sign(&account)
    };
    let forged = format!("{}.{}", newer.rsplit_once('.').unwrap().0, stored.rsplit_once('.').unwrap().1);

    let cases = [
        (400, "malformed", String::new()),
        (400, "malformed", "not a JWT".to_owned()),
        (400, "malformed", "a.b.c".to_owned()),
        (400, "malformed", json!({"jwt": 7}).to_string()),
        (400, "malformed", json!({"jwt": newer, "froce": true}).to_string()),
        (409, "stale", edited("iat", json!(now() - 7200))),
        (413, "too_large", edited("name", json!("x".repeat(1024 * 1024)))),
        (422, "bad_signature", forged),
        (422, "untrusted_issuer", Key::operator().sign_jwt(&account.claims)),
        (422, "untrusted_issuer", account.identity.sign_jwt(&account.claims)),
        (422, "wrong_subject", rig.sign(&Account::named("another"))),
        (422, "wrong_type", account.user().jwt),
        (422, "wrong_type", rig.nats.operator.jwt()),
        (422, "expired", edited("exp", json!(now() - 60))),
        (422, "not_yet_valid", edited("nbf", json!(now() + 3600))),
        (422, "not_yet_valid", edited("iat", json!(now() + 3600))),
    ];
    for (status, code, body) in cases {
        rig.api.put(&path, body).await.problem(status, code);
        assert_eq!(rig.stored(&account.id).await, stored, "after {code}");
    }

    rig.api.put("/v1/accounts/not-a-key", &newer).await.problem(400, "malformed");
    rig.api.push_with(&newer, "?cluster=nowhere").await.problem(404, "unknown_cluster");
    rig.api.anonymous().push(&newer).await.problem(401, "unauthenticated");
    assert_eq!(rig.ward.served(&account.id).await, stored);
    assert_eq!(rig.api.push(&newer).await.delivered()["generation"], 2);
}

on!(claims_that_a_server_would_reject_are_refused: one_full);
async fn claims_that_a_server_would_reject_are_refused(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let mut system = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
    let stream = |subject| json!({"subject": subject, "type": "stream"});
    let weighted = |subject| json!({"subject": subject, "weight": 60});

    for (field, value) in [
        ("exports", json!([stream("has space")])),
        ("exports", json!([stream("")])),
        ("exports", json!([stream("a.>"), stream("a.b")])),
        ("mappings", json!({"a": [weighted("b"), weighted("c")]})),
        ("signing_keys", json!([Key::user().public()])),
    ] {
        let mut invalid = account.clone();
        invalid.revise().claims["nats"][field] = value;

        rig.push(&invalid).await.problem(422, "invalid_claims");

        assert_eq!(rig.stored(&account.id).await, rig.sign(&account));
        // The server is the judge of whether the case is a fair one.
        let subject = format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.UPDATE", account.id);
        let inbox = system.ask(&subject, &rig.sign(&invalid)).await;
        assert!(system.receive(&inbox).await.body.contains("validation failed"), "{}", invalid.claims);
    }
}

on!(a_jwt_above_the_servers_payload_limit_is_too_large: one_url);
async fn a_jwt_above_the_servers_payload_limit_is_too_large(setup: Setup) {
    let rig = Rig::start(Setup { max_payload: 8192, ..setup }).await;
    let mut account = rig.account("orders").await;
    let stored = rig.sign(&account);
    account.revise().claims["name"] = json!("x".repeat(8192));

    rig.push(&account).await.problem(413, "too_large");

    assert_eq!(rig.stored(&account.id).await, stored);
}

on!(a_strict_operator_refuses_accounts_signed_by_its_identity_key: one_url);
async fn a_strict_operator_refuses_accounts_signed_by_its_identity_key(setup: Setup) {
    for strict in [true, false] {
        let mut rig = Rig::prepare(setup);
        rig.nats.operator.strict = strict;
        rig.nats.write_files();
        rig.up().await;
        let account = Account::named("orders");

        let reply = rig.api.push(&rig.nats.operator.identity.sign_jwt(&account.claims)).await;

        if strict {
            reply.problem(422, "untrusted_issuer");
            rig.ward.lookup(&account.id).await.has_status(404);
            rig.push(&account).await.delivered();
        } else {
            reply.delivered();
        }
        rig.nats.assert_admits(&account.user()).await;
    }
}

#[tokio::test]
async fn only_an_administrator_can_force_an_older_jwt() {
    let mut rig = Rig::prepare(Setup::plain());
    let pusher = rig.ward.add_token("pusher", &["push"]);
    rig.up().await;
    let mut account = rig.account("orders").await;
    let older = rig.sign(&account);
    rig.push(account.revise()).await.delivered();

    pusher.push_with(&older, "?force=true").await.problem(403, "forbidden");
    assert_eq!(rig.stored(&account.id).await, rig.sign(&account));
    rig.api.push_with(&older, "?force=true").await.delivered();

    let served = rig.stored(&account.id).await;
    assert_eq!(substance_of(&served), substance_of(&older));
    assert!(claims_of(&served)["iat"].as_i64() > account.claims["iat"].as_i64());
}
