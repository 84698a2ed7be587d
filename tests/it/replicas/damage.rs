//! Records that are damaged and still well-formed.

use std::path::Path;

use rusqlite::Connection;

use super::pods::*;

/// The revocation now names another user, and the login leads into another account.
fn damage(data: &Path, tenant: &Tenant, other: &str) {
    let database = Connection::open(data.join("claimward.db")).unwrap();
    let swap = |table: &str, from: &str, to: &str, row: &str| {
        let sql = format!("UPDATE {table} SET body = replace(body, ?1, ?2) WHERE instr(body, ?1) AND {row}");
        assert_eq!(database.execute(&sql, [from, to]).unwrap(), 1);
    };
    swap("accounts", &tenant.user.id, &Key::user().public(), "name = 'orders'");
    swap("records", &tenant.id, other, "kind = 'login'");
}

/// Space after a JSON value leaves it well-formed.
fn damage_record(data: &Path, kind: &str) {
    let database = Connection::open(data.join("claimward.db")).unwrap();
    assert_eq!(database.execute("UPDATE records SET body = body || ' ' WHERE kind = ?", [kind]).unwrap(), 1);
}

#[tokio::test]
async fn a_damaged_lease_or_cluster_record_stops_no_lookup_and_confirms_nothing() {
    let mut rig = Rig::start(Setup::plain().impatient()).await;
    let (account, data) = (rig.account("orders").await, rig.folder.path("data"));
    rig.ward.stop().await;
    damage_record(&data, "lease");
    rig.ward.start().await;

    // A server that only the lease knew of may be silent and still serving.
    rig.status_when(|status| status["absent"] == json!(["servers-of-a-damaged-record"])).await;
    let problem = rig.api.revoke(&account.id, "*").await.problem(503, "undelivered");
    assert_mentions(&problem["detail"], "claimward clusters forget main servers-of-a-damaged-record");
    rig.api.delete("/v1/clusters/main/servers/servers-of-a-damaged-record").await.ok();
    insist(async || rig.api.revoke(&account.id, "*").await).await.delivered();

    rig.ward.stop().await;
    damage_record(&data, "cluster");
    rig.ward.start().await;
    rig.ward.served(&account.id).await;
    assert_mentions(&rig.api.suspend(&account.id).await.has_status(503)["detail"], "record is damaged");
}

async fn revoked_tenant(api: &Http) -> Tenant {
    let tenant = api.tenant("orders").await;
    api.revoke(&tenant.id, &tenant.user.id).await.delivered();
    api.send("PUT", "/v1/logins/app", merged(cheap_password(), json!({"account": tenant.id}))).await.delivered();
    tenant
}

on!(a_single_node_answers_503_for_a_damaged_record_alone: one_url);
async fn a_single_node_answers_503_for_a_damaged_record_alone(setup: Setup) {
    let mut site = Site::start(setup).await;
    let (tenant, spared) = (revoked_tenant(&site.api).await, site.api.tenant("spared").await);
    site.nats.assert_refuses(&tenant.user).await;
    site.ward.stop().await;
    damage(&site.folder.path("data"), &tenant, &spared.id);
    site.ward.start().await;
    site.settle().await;
    site.wait_for_responder().await;

    let problem = site.api.patch(&tenant.id, json!({"name": "renamed"})).await.problem(503, "store_unavailable");

    assert_mentions(&problem["detail"], "damaged");
    site.nats.assert_refuses(&tenant.user).await;
    site.ward.lookup(&tenant.id).await.has_status(503);
    assert!(!site.admits(&site.password("app", PASSWORD)).await);
    let status = site.api.cluster("main").await;
    assert_mentions(&status["warnings"], &format!("account {} is damaged", tenant.id));
    assert_eq!((&status["writable"], site.ward.metric("claimward_damaged_records", &[]).await), (&json!(true), 2.0));
    assert_eq!(site.api.accounts("").await.len(), 3);
    site.api.revoke(&spared.id, &spared.user.id).await.delivered();
    let backup = Finished::run(site.ward.configured("backup").arg(site.folder.path("copy"))).await;
    assert!(backup.failed().contains("is damaged") && !site.folder.path("copy").exists());
}

on!(a_replica_repairs_a_damaged_record_from_the_log_or_from_another: three_url);
async fn a_replica_repairs_a_damaged_record_from_the_log_or_from_another(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    let tenant = revoked_tenant(&pods.apis[0]).await;
    let (jwt, spared) = (pods.apis[0].account(&tenant.id).await["jwt"].take(), pods.account(0, "spared").await);

    for has_log in [true, false] {
        pods.wards[2].stop().await;
        damage(&pods.data(2), &tenant, &spared.id);
        if has_log {
            ["lease", "cluster"].iter().for_each(|kind| damage_record(&pods.data(2), kind));
        } else {
            pods.log_client().await.delete_stream(STREAM).await;
        }
        pods.launch_replica(2).await;

        let api = &pods.apis[2];
        api.get_when(&format!("/v1/accounts/{}", tenant.id), |account| account["jwt"] == jwt).await;
        assert_eq!(column(&api.revocations(&tenant.id).await, "user"), [&tenant.user.id]);
        assert_eq!(api.get_when("/v1/logins/app", Value::is_object).await["account"], tenant.id);
        pods.wards[2].wait_for_metric("claimward_damaged_records", &[], 0.0).await;
        if has_log {
            pods.settle().await;
        }
    }
}

on!(a_write_to_a_record_that_was_damaged_after_it_was_read_has_it_repaired: three_url);
async fn a_write_to_a_record_that_was_damaged_after_it_was_read_has_it_repaired(setup: Setup) {
    let pods = Pods::start(setup).await;
    let account = pods.account(0, "orders").await;
    pods.wait_until_equal().await;
    pods.apis[1].account(&account.id).await;
    let database = Connection::open(pods.data(1).join("claimward.db")).unwrap();
    assert_eq!(database.execute("UPDATE accounts SET body = body || ' ' WHERE key = ?", [&account.id]).unwrap(), 1);
    // A commit ends the snapshots that still have the sound row.
    pods.account(1, "other").await;

    let user = account.user();
    let first = pods.apis[1].revoke(&account.id, &user.id).await;

    assert!(first.status == 200 || text(&first.json["detail"]).contains("damaged"), "{}", first.json);
    insist(async || pods.apis[1].revoke(&account.id, &user.id).await).await.delivered();
    pods.nats.assert_refuses(&user).await;
}
