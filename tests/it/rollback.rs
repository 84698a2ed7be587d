//! An account's history, and going back in it.

use crate::callout::harness::*;

async fn roll_back(api: &Http, id: &str, generation: i64) -> Reply {
    api.post(&format!("/v1/accounts/{id}/rollback"), json!({"generation": generation})).await
}

async fn history(rig: &Rig, id: &str) -> Value {
    rig.api.get(&format!("/v1/accounts/{id}/history")).await.ok()
}

fn conn(limit: i64) -> Value {
    json!({"nats": {"limits": {"conn": limit}}})
}

on!(both a_rollback_brings_the_limit_back_and_the_revoked_user_stays_out: one_url, three_full);
async fn a_rollback_brings_the_limit_back_and_the_revoked_user_stays_out(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let intern = rig.ward.add_token("intern", &["issue"]);
    rig.up().await;
    let Tenant { id, user: revoked } = rig.api.tenant("orders").await;
    let kept = rig.api.new_user(&id).await;
    intern.patch(&id, conn(1)).await.delivered();
    rig.api.revoke(&id, &revoked.id).await.delivered();
    let only = rig.nats[0].connect(&kept).await;
    let another = Credential::of(json!({"jwt": kept.jwt})).signed_by(kept.key.as_ref().unwrap());
    assert!(another.attempt(&rig.nats[0]).await.is_err());

    assert_eq!(roll_back(&intern, &id, 1).await.delivered()["generation"], 4);

    let _more = (only, rig.nats.connect_everywhere(&kept).await, rig.nats[0].connect(&kept).await);
    rig.nats.assert_refuses(&revoked).await;
    let found = history(&rig, &id).await;
    let brief = |entry: &Value| json!([entry["generation"], entry["actor"], entry["changed"]]);
    let expected = json!([
        [4, "intern", ["nats.limits.conn"]],
        [3, "admin", ["nats.revocations"]],
        [2, "intern", ["nats.limits.conn"]],
        [1, "admin", []]
    ]);
    assert_eq!(Value::from_iter(list(&found["generations"]).iter().map(brief)), expected);
    assert!(text(&found["generations"][0]["time"]).starts_with("20"));
    assert_eq!(roll_back(&rig.api, &id, 1).await.delivered()["generation"], 4);
    roll_back(&rig.api, &id, 5).await.problem(404, "not_found");
}

#[tokio::test]
async fn a_rollback_undoes_no_denial_of_any_kind() {
    let rig = Rig::start(Setup::plain()).await;
    let (mut account, importer) = (Account::named("orders"), Key::account().public());
    let (retired, revoked, old_signer) = (account.user(), Key::user().public(), account.signer.public());
    account.claims["nats"]["exports"] = json!([{"subject": "prices", "type": "stream", "token_req": true}]);
    rig.push(&account).await.delivered();
    let id = account.id.clone();
    let wide = json!({"permissions": {"pub": {"allow": ["a", "b"]}}});
    for role in ["edited", "deleted", "remade"] {
        rig.api.put_role(&id, role, wide.clone()).await.delivered();
    }
    let (member, former) = (
        rig.api.user_with(&id, json!({"role": "edited"})).await,
        rig.api.user_with(&id, json!({"role": "deleted"})).await,
    );
    let rotated = rig.api.new_user(&id).await;
    let good = rig.api.account(&id).await["generation"].as_i64().unwrap();

    account.signer = Key::account();
    merge(
        &mut account.claims["nats"],
        json!({"signing_keys": [account.signer.public()], "revocations": {&revoked: now()}}),
    );
    account.claims["nats"]["exports"][0]["revocations"] = json!({&importer: now()});
    rig.push(account.revise()).await.delivered();
    rig.api.patch(&id, json!({"nats": {"exports": null}})).await.delivered();
    rig.api.put_role(&id, "edited", json!({"permissions": {"pub": {"allow": ["a"]}}})).await.delivered();
    rig.api.delete(&format!("/v1/accounts/{id}/roles/deleted?force=true")).await.delivered();
    rig.api.delete(&format!("/v1/accounts/{id}/roles/remade")).await.delivered();
    rig.api.put_role(&id, "remade", json!({"permissions": {"pub": {"allow": ["a"]}}})).await.delivered();
    let newcomer = rig.api.user_with(&id, json!({"role": "remade"})).await;
    rig.api.rotate_key(&id, json!({"grace": "0s"})).await.delivered();
    rig.api.suspend(&id).await.delivered();

    let receipt = roll_back(&rig.api, &id, good).await.delivered();

    assert_mentions(&receipt["warnings"], "role deleted was deleted");
    rig.nats.assert_refuses(&member).await;
    rig.api.resume(&id).await.delivered();
    assert!(rig.nats[0].connect(&member).await.may_publish("b").await && rig.nats[0].admits(&account.user()).await);
    assert!(!rig.nats[0].connect(&newcomer).await.may_publish("b").await);
    for user in [&retired, &former, &rotated] {
        rig.nats.assert_refuses(user).await;
    }
    let nats = rig.api.account(&id).await["claims"]["nats"].take();
    assert!(nats["revocations"][&revoked].is_i64() && nats["exports"][0]["revocations"][&importer].is_i64(), "{nats}");
    assert!(!nats.to_string().contains(&old_signer) && nats["description"].is_null());
}

#[tokio::test]
async fn the_history_is_bounded_and_revocations_push_no_edit_out() {
    let rig = Rig::start(Setup::plain()).await;
    let id = &rig.api.tenant("orders").await.id;
    for limit in 2..=27 {
        rig.api.patch(id, conn(limit)).await.delivered();
    }
    for _ in 0..30 {
        rig.api.revoke(id, &Key::user().public()).await.delivered();
    }

    let found = history(&rig, id).await;

    assert_eq!((list(&found["generations"]).len(), &found["earliest"]), (50, &json!(2)));
    roll_back(&rig.api, id, 1).await.problem(404, "not_found");
    roll_back(&rig.api, id, 2).await.delivered();
    assert_eq!(rig.api.account(id).await["claims"]["nats"]["limits"]["conn"], 2);

    let tags = Vec::from_iter((0..1000).map(|n| format!("{n:070}")));
    rig.api.patch(id, json!({"nats": {"tags": tags}})).await.delivered();
    let last = rig.api.patch(id, json!({"nats": {"tags": null}})).await.delivered()["generation"].take();
    assert_eq!(history(&rig, id).await["earliest"], last);
}
