//! The log's limits: of an entry, of the stream, and of the trail's age.

use super::pods::*;

fn padded(bytes: usize) -> Account {
    let mut account = Account::named("large");
    account.claims["padding"] = json!("x".repeat(bytes));
    account
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn the_largest_account_that_is_taken_can_still_be_locked_out() {
    let pods = Pods::start(Setup { max_payload: 96 * 1024, ..Setup::three_url(Version::Newest) }).await;
    let problem = pods.apis[0].push(&pods.sign(&padded(24 * 1024))).await.problem(413, "too_large");
    assert_mentions(&problem["detail"], "max_payload");
    let account = padded(23 * 1024);
    pods.apis[0].push(&pods.sign(&account)).await.delivered();
    pods.apis[1].revoke(&account.id, "*").await.delivered();
    pods.apis[2].suspend(&account.id).await.delivered();
    pods.apis[0].delete_account(&account.id).await.delivered();
}

on!(long a_full_log_takes_revocations_and_can_be_enlarged: three_url);
async fn a_full_log_takes_revocations_and_can_be_enlarged(setup: Setup) {
    let mut pods = Pods::prepare(setup);
    let resize = |pods: &mut Pods, bytes: i64| {
        pods.wards.iter_mut().for_each(|ward| ward.config["replication"]["max_bytes"] = json!(bytes))
    };
    resize(&mut pods, MIB);
    pods.up().await;
    let account = pods.account(0, "orders").await;
    let mut refused = None;
    for n in 0..100 {
        let reply = pods.apis[n % 3].push(&pods.sign(&padded(8 * 1024))).await;
        if reply.status != 200 {
            refused = Some(reply);
            break;
        }
    }
    let problem = refused.expect("the log has a limit").unavailable("store_unavailable", setup.deadline);
    assert_mentions(&problem["detail"], "replication.max_bytes");
    pods.apis[1].revoke(&account.id, "*").await.delivered();

    resize(&mut pods, 2 * MIB);
    pods.wards.iter().for_each(Ward::reload);
    pods.wards[2].wait_for_metric("claimward_log_max_bytes", &[], (2 * MIB) as f64).await;
    assert_eq!(pods.wards[2].metric("claimward_log_copies", &[]).await, 3.0);
    pods.apis[2].push(&pods.sign(&padded(8 * 1024))).await.delivered();

    pods.wait_until_equal().await;
}

on!(long old_entries_leave_the_log_and_every_replica: three_url);
async fn old_entries_leave_the_log_and_every_replica(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    let account = pods.account(1, "orders").await;
    pods.wait_until_equal().await;
    assert_eq!(pods.apis[2].trail(&account.id).await, ["push stored", "push delivered"]);
    // The lease holder trims for all, and it looks once a minute unless it starts with a shorter retention.
    pods.wards.iter_mut().for_each(|ward| ward.config["audit_retention"] = json!("1s"));
    for ward in &mut pods.wards {
        ward.restart().await;
    }
    for api in &pods.apis {
        eventually("the trail is empty", async || api.trail(&account.id).await.is_empty()).await;
    }
    let filter = json!({"subjects_filter": "claimward.log.*.audit.>"}).to_string();
    let info = pods.log_client().await.jetstream(&format!("$JS.API.STREAM.INFO.{STREAM}"), &filter).await;
    assert_eq!(info["state"]["subjects"], Value::Null, "{info}");

    // Records that expired long ago. A replica that missed the tombstone would keep the login, so that one stays.
    let (mut client, prefix) =
        (pods.log_client().await, text(&info["config"]["subjects"][0]).trim_end_matches('>').to_owned());
    for kind in ["login", "idempotency"] {
        let record = json!({"kind": kind, "id": "old", "expires_at": 1, "unfinished": false, "body": "{}"});
        client
            .store(
                &format!("{prefix}record.{kind}.old"),
                &json!({"id": kind, "change": {"record": record}}).to_string(),
            )
            .await;
    }
    let filter = json!({"subjects_filter": format!("{prefix}record.*.old")}).to_string();
    eventually("only the tombstone is left", async || {
        let info = client.jetstream(&format!("$JS.API.STREAM.INFO.{STREAM}"), &filter).await;
        info["state"]["subjects"] == json!({format!("{prefix}record.login.old"): 1})
    })
    .await;

    pods.wards[2].restart().await;
    pods.settle().await;
    pods.apis[2].revoke(&account.id, "*").await.delivered();
}
