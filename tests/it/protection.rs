//! What lesser tokens cannot get, and what not even an administrator can break.

use crate::rig::*;

#[tokio::test]
async fn no_token_below_admin_writes_to_the_system_account() {
    let mut rig = Rig::prepare(Setup::plain());
    let almost = rig.ward.add_token("almost", &["read", "push", "issue", "revoke", "purge"]);
    rig.up().await;
    let mut system = rig.nats.operator.system.clone();
    let (id, stored) = (system.id.clone(), rig.sign(&system));
    system.revise().claims["nats"]["signing_keys"] = json!([system.signer.public(), Key::account().public()]);
    let nsc_push = almost.request("POST", &format!("/jwt/v1/accounts/{id}")).body(rig.sign(&system));

    for reply in [
        almost.push(&rig.sign(&system)).await,
        Reply::to(nsc_push).await,
        almost.issue(&id, json!({})).await,
        almost.patch(&id, json!({"name": "mine"})).await,
        almost.send("PUT", &format!("/v1/accounts/{id}/claims"), json!({})).await,
        almost.revoke(&id, &Key::user().public()).await,
        almost.post("/v1/revocations", json!({"jwt": system.user().jwt})).await,
        almost.suspend(&id).await,
        almost.delete_account(&id).await,
        almost.purge(&id).await,
    ] {
        reply.problem(403, "forbidden");
    }

    // Claims cannot make a new tenant stand in for it either.
    let reply = almost.create(json!({"name": "mine", "claims": {"sub": id}, "user": {}})).await;
    assert!((400..500).contains(&reply.status), "{reply}");
    assert_eq!(rig.stored(&id).await, stored);
}

on!(not_even_an_administrator_can_lock_claimward_out: one_url);
async fn not_even_an_administrator_can_lock_claimward_out(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (system, own) = (&rig.nats.operator.system, &rig.nats.operator.system_user);
    let mut without_signer = system.clone();
    without_signer.revise().claims["nats"]["signing_keys"] = json!([]);

    for reply in [
        rig.api.suspend(&system.id).await,
        rig.api.delete_account(&system.id).await,
        rig.api.purge(&system.id).await,
        rig.api.issue(&system.id, json!({})).await,
        rig.api.revoke(&system.id, &own.id).await,
        rig.api.revoke(&system.id, "*").await,
        rig.api.post("/v1/revocations", json!({"jwt": own.jwt})).await,
        rig.api.patch(&system.id, json!({"nats": {"signing_keys": null}})).await,
        rig.push(&without_signer).await,
        rig.push(system.clone().revise_revoking(own)).await,
    ] {
        reply.problem(409, "protected_account");
    }

    let colleague = system.user();
    rig.api.revoke(&system.id, &colleague.id).await.delivered();
    rig.nats.assert_refuses(&colleague).await;
    rig.nats.assert_admits(own).await;
}

#[tokio::test]
async fn claims_that_decide_who_connects_need_an_administrator() {
    let mut rig = Rig::prepare(Setup::plain());
    let issuer = rig.ward.add_token("issuer", &["issue"]);
    rig.up().await;
    let mut account = Account::named("orders");
    let revoked = account.user();
    rig.push(account.revise_revoking(&revoked)).await.delivered();
    let additions = [
        json!({"nats": {"signing_keys": [Key::account().public()]}}),
        json!({"nats": {"authorization": {"auth_users": [Key::user().public()]}}}),
        json!({"nats": {"revocations": {"*": 1}}}),
    ];

    for claims in &additions {
        issuer.patch(&account.id, claims.clone()).await.problem(403, "forbidden");
        issuer.create(json!({"name": "new", "claims": claims})).await.problem(403, "forbidden");
    }
    issuer.patch(&account.id, json!({"nats": {"revocations": null}})).await.problem(403, "forbidden");
    assert_eq!(rig.stored(&account.id).await, rig.sign(&account));

    // Whether it is refused or keeps them, leaving the revocations out must not lift them.
    issuer.send("PUT", &format!("/v1/accounts/{}/claims", account.id), json!({})).await;
    rig.nats.assert_refuses(&revoked).await;
    rig.nats.assert_admits(&account.user()).await;
    rig.api.patch(&account.id, additions[0].clone()).await.delivered();
}

#[tokio::test]
async fn no_token_replays_another_tokens_answer() {
    let mut rig = Rig::prepare(Setup::plain());
    let callers = ["first", "second"].map(|name| rig.ward.add_token(name, &["issue"]));
    rig.up().await;
    let body = json!({"name": "orders", "user": {}});

    let first = Tenant::of(&Reply::to(callers[0].creation("shared", &body)).await);
    let second = Tenant::of(&Reply::to(callers[1].creation("shared", &body)).await);

    assert_ne!(first.id, second.id);
    assert_ne!(first.user.id, second.user.id);
}
