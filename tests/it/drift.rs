//! Servers that hold something other than the store, and warnings of what will stop working.

use std::time::Duration;

use crate::rig::*;

on!(a_server_cut_off_during_a_revocation_is_named_and_repaired_on_return: three_url, three_full, three_cache);
async fn a_server_cut_off_during_a_revocation_is_named_and_repaired_on_return(setup: Setup) {
    let setup = Setup { severable: true, ..setup.impatient() };
    let mut rig = Rig::prepare(setup);
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let account = rig.account("orders").await;
    let user = account.user();
    let mut client = rig.nats[2].connect(&user).await;
    rig.nats.route_proxies.iter().for_each(Proxy::cut);

    let problem = rig.api.revoke(&account.id, &user.id).await.unavailable("undelivered", setup.deadline);

    assert_mentions(&problem["detail"], "main-2");
    assert!(!rig.nats[0].admits(&user).await);
    client.assert_open().await;

    rig.nats.route_proxies.iter().for_each(Proxy::mend);
    rig.nats.wait_for_routes().await;
    within(SECONDS, "the server is repaired", async || !client.is_open().await).await;
    rig.nats.assert_refuses(&user).await;
    rig.api.wait_until_delivered(&account.id).await;
}

on!(a_forgotten_server_is_audited_when_it_returns: three_url);
async fn a_forgotten_server_is_audited_when_it_returns(setup: Setup) {
    let mut rig = Rig::prepare(Setup { severable: true, ..setup.impatient() });
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let account = rig.account("orders").await;
    let user = account.user();
    let mut client = rig.nats[2].connect(&user).await;
    rig.nats.route_proxies.iter().for_each(Proxy::cut);
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;
    rig.api.delete("/v1/clusters/main/servers/main-2").await.ok();
    // Delivered, so no retry is left to repair it.
    rig.api.revoke(&account.id, &user.id).await.delivered();
    client.assert_open().await;

    rig.nats.route_proxies.iter().for_each(Proxy::mend);

    rig.nats.wait_for_routes().await;
    within(SECONDS, "the server is repaired", async || !client.is_open().await).await;
    rig.nats.assert_refuses(&user).await;
}

on!(a_full_server_that_was_down_is_caught_up_when_it_returns: three_full);
async fn a_full_server_that_was_down_is_caught_up_when_it_returns(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let user = account.user();
    rig.nats.stop_server(2).await;
    rig.api.revoke(&account.id, &user.id).await.delivered();
    let tenant = rig.api.tenant("meanwhile").await;
    rig.restart_ward().await;

    rig.nats.start_server(2).await;

    // Nobody connects meanwhile: a stale file must be found although the account is not loaded.
    for id in [&account.id, &tenant.id] {
        let (stored, file) = (rig.stored(id).await, rig.nats[2].jwt_file(id));
        within(SECONDS, "the server has caught up", async || {
            std::fs::read(&file).is_ok_and(|jwt| jwt == stored.as_bytes())
        })
        .await;
    }
    rig.nats.assert_refuses(&user).await;
    rig.nats.assert_admits(&tenant.user).await;
}

on!(an_older_jwt_pushed_straight_to_the_servers_is_found_and_replaced: one_url, three_url, one_full, three_full, one_cache, three_cache);
async fn an_older_jwt_pushed_straight_to_the_servers_is_found_and_replaced(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    leave_it_to_the_audit(&mut rig);
    rig.up().await;
    let account = rig.account("orders").await;
    let user = account.user();
    rig.nats.assert_admits(&user).await;
    // With a time, so that the servers can show what they hold.
    rig.api.revoke_before(&account.id, &user.id, json!(now())).await.delivered();
    let idle = rig.api.tenant("idle").await;

    rig.nats.push_directly(&account.id, &rig.sign(&account)).await;

    for server in &rig.nats.servers {
        let is_repaired = async || server.loaded(&account.id).await.unwrap() == rig.stored(&account.id).await;
        eventually("the drift is repaired", is_repaired).await;
        assert_eq!(server.loaded(&idle.id).await, None, "the audit made a server load an account");
    }
    rig.nats.assert_refuses(&user).await;
    eventually("the repair is counted", async || rig.ward.metric("claimward_drift_repaired_total", &[]).await >= 1.0)
        .await;
}

on!(drift_is_repaired_in_an_account_that_the_servers_cannot_show: one_url, three_full);
async fn drift_is_repaired_in_an_account_that_the_servers_cannot_show(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    leave_it_to_the_audit(&mut rig);
    rig.up().await;
    let mut account = Account::named("orders");
    account.claims["nats"]["revocations"][Key::user().public()] = json!(i64::MAX);
    rig.push(&account).await.delivered();
    rig.nats.assert_admits(&account.user()).await;
    let (older, user) = (rig.stored(&account.id).await, account.user());
    rig.api.revoke(&account.id, &user.id).await.delivered();
    assert_eq!(rig.nats[0].loaded(&account.id).await, None, "a revocation past the year 9999 no longer hides the JWT");
    // Frozen, so that the drift is seen before its repair.
    rig.ward.process.signal(rustix::process::Signal::STOP);
    rig.nats.push_directly(&account.id, &older).await;
    let mut client = rig.nats[0].connect(&user).await;

    rig.ward.process.signal(rustix::process::Signal::CONT);

    client.assert_dropped().await;
    for server in &rig.nats.servers {
        within(SECONDS, "the repair has reached every server", async || !server.admits(&user).await).await;
    }
}

on!(drift_is_repaired_after_a_reconnect: one_url);
async fn drift_is_repaired_after_a_reconnect(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let link = Proxy::to(rig.nats[0].port.address());
    rig.set("url", &format!("nats://{}", link.address()));
    rig.up().await;
    let (account, user) = account_with_revoked_user(&rig).await;
    link.cut();
    rig.status_when(|status| status["writable"] == false).await;
    rig.nats.push_directly(&account.id, &rig.sign(&account)).await;
    let mut client = rig.nats[0].connect(&user).await;

    link.mend();

    client.assert_dropped().await;
    rig.nats.assert_refuses(&user).await;
}

#[tokio::test]
async fn an_operator_jwt_that_soon_expires_is_warned_of() {
    let mut rig = Rig::start(Setup::plain()).await;

    for (days, warned) in [(13, true), (15, false)] {
        let expires = now() + days * DAY;
        rig.nats.operator.expires = Some(expires);
        rig.nats.write_files();

        rig.ward.wait_for_metric("claimward_operator_expiry_timestamp_seconds", &[], expires as f64).await;
        rig.status_when(|status| warns(status, "expire") == warned).await;
    }
}

#[tokio::test]
async fn accounts_that_soon_expire_are_warned_of_until_they_are_renewed() {
    let rig = Rig::start(Setup::plain()).await;
    let [mut soon, mut later] = ["soon", "later"].map(Account::named);
    soon.claims["exp"] = json!(now() + 13 * DAY);
    later.claims["exp"] = json!(now() + 15 * DAY);
    rig.push(&later).await.delivered();
    rig.push(&soon).await.delivered();

    rig.status_when(|status| warns(status, "expire")).await;
    rig.ward.wait_for_metric("claimward_expiring_accounts", &[], 1.0).await;

    soon.revise().claims["exp"] = json!(now() + 365 * DAY);
    rig.push(&soon).await.delivered();
    rig.status_when(|status| !warns(status, "expire")).await;
    rig.ward.wait_for_metric("claimward_expiring_accounts", &[], 0.0).await;
}

#[tokio::test]
async fn accounts_whose_issuer_is_no_longer_trusted_are_warned_of() {
    let mut rig = Rig::prepare(Setup::plain());
    let other = Key::operator();
    rig.nats.operator.listed.push(other.public());
    rig.nats.write_files();
    // With a seed, claimward could make the problem go away by signing.
    rig.ward.unset("/clusters/main", "operator_seed_file");
    rig.up().await;
    rig.api.push(&other.sign_jwt(&Account::named("orphan").claims)).await.delivered();
    assert!(!warns(&rig.api.cluster("main").await, "no longer trusted"));

    rig.nats.operator.unlist(&other);
    rig.nats.write_files();

    rig.status_when(|status| warns(status, "no longer trusted")).await;
    rig.ward.wait_for_metric("claimward_untrusted_accounts", &[], 1.0).await;
}

/// claimward does not hear the direct push, as if it had been away.
fn leave_it_to_the_audit(rig: &mut Rig) {
    let user = rig.nats.operator.system.user_deaf_to(&["$SYS.REQ.ACCOUNT.*.CLAIMS.UPDATE"]);
    rig.folder.write("main/sys.creds", user.creds());
    rig.set("audit_interval", "2s");
}

/// The account is loaded on every server. Its own JWT still admits the user.
async fn account_with_revoked_user(rig: &Rig) -> (Account, User) {
    let account = rig.account("orders").await;
    let user = account.user();
    rig.nats.assert_admits(&user).await;
    rig.api.revoke(&account.id, &user.id).await.delivered();
    (account, user)
}

fn warns(status: &Value, of: &str) -> bool {
    list(&status["warnings"]).iter().any(|warning| text(warning).contains(of))
}

/// "Within seconds", on a busy machine, and far below the five minutes between audits.
const SECONDS: Duration = Duration::from_secs(20);
const DAY: i64 = 86_400;

on!(a_server_that_only_routes_for_an_account_has_not_drifted: three_url);
async fn a_server_that_only_routes_for_an_account_has_not_drifted(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    rig.set("audit_interval", "1s");
    rig.up().await;
    let account = rig.account("orders").await;
    let mut client = rig.nats[0].connect(&account.user()).await;
    client.subscribe("orders").await;
    let lists_it = async || rig.nats[1].monitor("/accountz").await["accounts"].to_string().contains(&account.id);
    eventually("the other server has a placeholder", lists_it).await;
    let is_left_alone = async || rig.nats[1].loaded(&account.id).await.is_none_or(|jwt| jwt.is_empty());
    throughout(A_FEW_POLLS, "the audit makes it load nothing", is_left_alone).await;
    assert_eq!(rig.ward.metric("claimward_drift_repaired_total", &[]).await, 0.0);
}
