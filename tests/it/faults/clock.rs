//! claimward's wall clock is stepped, by libfaketime. The servers' clocks and its monotonic one are not.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::harness::*;

const HOUR: i64 = 3600;
const YEAR: i64 = 365 * 24 * HOUR;

on!(revoking_everyone_reaches_users_issued_before_a_step_back: one_url);
async fn revoking_everyone_reaches_users_issued_before_a_step_back(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    up_with_a_false_clock(&mut rig).await;
    let id = rig.api.tenant("orders").await.id;
    let key = Key::user();
    let issue = async || {
        let jwt = text(&rig.api.issue(&id, json!({"public_key": key.public()})).await.created()["jwt"]).to_owned();
        User { id: key.public(), jwt, key: Some(key.clone()) }
    };
    set_clock(&rig, HOUR);
    let early = issue().await;
    set_clock(&rig, 0);
    // The record of this one replaces that of the first.
    let again = issue().await;
    let mut connected = rig.nats[0].connect(&early).await;

    let receipt = rig.api.revoke(&id, "*").await.delivered();

    connected.assert_dropped().await;
    rig.nats.assert_refuses(&early).await;
    rig.nats.assert_refuses(&again).await;
    assert_mentions(&receipt["warnings"], "clock");
    let later = rig.api.new_user(&id).await;
    rig.nats.assert_admits(&later).await;
    rig.api.revoke(&id, "*").await.delivered();
    rig.nats.assert_refuses(&later).await;
    rig.ward.stop().await;
}

on!(changes_keep_their_order_across_steps: one_full);
async fn changes_keep_their_order_across_steps(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    up_with_a_false_clock(&mut rig).await;
    let mut account = rig.account("orders").await;
    let mut issued_at = account.claims["iat"].as_i64().unwrap();

    for offset in [-YEAR, YEAR, -HOUR / 2, 0] {
        set_clock(&rig, offset);
        let user = account.user();
        let mut connected = rig.nats[0].connect(&user).await;

        rig.api.revoke(&account.id, &user.id).await.delivered();

        connected.assert_dropped().await;
        let served = claims_of(&rig.ward.served(&account.id).await)["iat"].as_i64().unwrap();
        assert!(served > std::mem::replace(&mut issued_at, served), "iat did not rise at {offset}");
        if offset == -YEAR {
            assert_mentions(&rig.push(account.revise()).await.problem(422, "not_yet_valid"), "clock");
        } else {
            rig.push(account.revise()).await.delivered();
        }
    }
    assert!(issued_at > now() + YEAR / 2, "the clock was never stepped");
    rig.ward.stop().await;
}

/// A test ends with a clean stop, or the library leaves its shared memory behind.
async fn up_with_a_false_clock(rig: &mut Rig) {
    set_clock(rig, 0);
    let prelude = format!(
        "export LD_PRELOAD={:?} FAKETIME_TIMESTAMP_FILE={:?} FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1",
        libfaketime(),
        rig.folder.path("clock")
    );
    Watched::up_after(rig, &prelude).await;
}

fn set_clock(rig: &Rig, offset: i64) {
    rig.folder.write("clock", format!("{offset:+}\n"));
}

fn libfaketime() -> PathBuf {
    let architectures = fs::read_dir("/usr/lib").unwrap().flatten().map(|folder| folder.path());
    let mut places = architectures.map(|folder| folder.join("faketime/libfaketimeMT.so.1"));
    let found = std::env::var_os("LIBFAKETIME").map(PathBuf::from).or_else(|| places.find(|path| path.exists()));
    found.expect("install libfaketime, or set LIBFAKETIME to its libfaketimeMT.so.1")
}

#[tokio::test]
async fn ahead_of_the_servers_clock_a_login_is_denied_and_not_left_waiting() {
    let mut site = Site::prepare(Setup::plain());
    up_with_a_false_clock(&mut site).await;
    site.wait_for_responder().await;
    let robot = site.token_login("robot", &site.account("orders").await.id).await;

    set_clock(&site, HOUR);

    // The servers of the rig wait 20 s for an answer.
    let denied = tokio::time::timeout(Duration::from_secs(15), site.assert_denied(&robot, "late"));
    denied.await.expect("an answer");
    assert!(site.ward.process.log().contains("compare the clocks"));
    set_clock(&site, 0);
    site.enter(&robot).await;
    site.ward.stop().await;
}

#[tokio::test]
async fn behind_the_servers_clock_logins_go_by_the_servers() {
    let mut site = Site::prepare(Setup::plain());
    up_with_a_false_clock(&mut site).await;
    site.wait_for_responder().await;
    let (lasting, provider) = (site.account("orders").await.id, Provider::start(None).await);
    let login = site.put_login("brief", &lasting, json!({"token": true, "session": "10m"})).await.delivered();
    site.oidc_login("sso", &provider, &lasting).await;
    let ending = site.account("ending").await.id;
    let robot = site.token_login("robot", &ending).await;
    let end = now() + 5;
    site.api.patch(&ending, json!({"exp": end})).await.delivered();

    set_clock(&site, -HOUR);

    site.enter(&site.token(text(&login["token"]))).await.assert_open().await;
    let expired = provider.token(json!({"exp": now() - 60, "nbf": null}));
    site.assert_denied(&site.token(&expired), "invalid_token").await;
    eventually("the account has expired", async || now() > end).await;
    site.assert_denied(&robot, "account_expired").await;
    site.ward.stop().await;
}

#[tokio::test]
async fn behind_the_servers_clock_nothing_that_depends_on_the_time_only_looks_done() {
    let mut rig = Rig::prepare(Setup::plain());
    up_with_a_false_clock(&mut rig).await;
    let account = rig.account("orders").await;
    let (issued_elsewhere, mut expired) = (account.reissue(&account.user(), now() - 60), Account::named("expired"));
    (expired.claims["iat"], expired.claims["exp"]) = (json!(now() - 2 * HOUR), json!(now() - 60));
    let brief = json!({"expires_in": "10m"});

    set_clock(&rig, -HOUR);

    for reply in [
        rig.api.issue(&account.id, brief.clone()).await,
        rig.api.create(json!({"name": "tenant", "user": brief})).await,
    ] {
        assert_mentions(&reply.problem(503, "cluster_unavailable")["detail"], "clock");
    }
    assert_mentions(&rig.push(&expired).await.problem(422, "expired")["detail"], "clock");
    rig.api.revoke(&account.id, "*").await.delivered();
    rig.nats.assert_refuses(&issued_elsewhere).await;
    rig.nats.assert_admits(&rig.api.new_user(&account.id).await).await;

    set_clock(&rig, 0);
    rig.nats.assert_admits(&User::issued(&rig.api.issue(&account.id, brief).await.created())).await;
    rig.ward.stop().await;
}

#[tokio::test]
async fn ahead_of_the_servers_clock_no_user_outlives_its_term() {
    let mut rig = Rig::prepare(Setup::plain());
    up_with_a_false_clock(&mut rig).await;
    let (id, mut early) = (rig.api.tenant("orders").await.id, Account::named("early"));
    early.claims["nbf"] = json!(now() + HOUR / 2);

    set_clock(&rig, HOUR);

    let problem = rig.api.issue(&id, json!({"expires_in": "10m"})).await.problem(503, "cluster_unavailable");
    assert_mentions(&problem["detail"], "clock");
    assert_mentions(&rig.push(&early).await.problem(422, "not_yet_valid")["detail"], "clock");
    // An hour more or less is little to this one.
    rig.api.issue(&id, json!({"expires_in": "30d"})).await.created();
    rig.ward.stop().await;
}

#[tokio::test]
async fn a_step_forward_erases_neither_the_audit_trail_nor_idempotency_keys() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.config["audit_retention"] = json!("1s");
    up_with_a_false_clock(&mut rig).await;
    let create = async || Reply::to(rig.api.creation("once", &json!({"name": "orders"}))).await.json["account"].take();
    let id = create().await;
    set_clock(&rig, YEAR);
    let other = rig.account("other").await.id;
    let has_trail = async |id: &str| !rig.api.trail(id).await.is_empty();

    set_clock(&rig, 2 * YEAR);
    throughout(A_FEW_POLLS, "the trail is kept", async || has_trail(&other).await).await;
    set_clock(&rig, 0);

    eventually("what is old is removed", async || !has_trail(text(&id)).await).await;
    assert_eq!(create().await, id);
    rig.ward.stop().await;
}

#[tokio::test]
async fn a_step_forward_spares_no_connection_of_a_replaced_credential() {
    let mut site = Site::prepare(Setup::three_url(Version::Newest).impatient());
    // claimward's own connections must not be on the server that freezes.
    let url = site.nats[0].url();
    site.set("url", &url);
    up_with_a_false_clock(&mut site).await;
    site.wait_for_responder().await;
    let account = site.account("orders").await.id;
    let mut guest = site.token_login("robot", &account).await.enter(&site.nats[2]).await;
    site.nats[2].freeze();
    site.status_when(|status| !list(&status["absent"]).is_empty()).await;
    let replaced = site.put_login("robot", &account, json!({"token": true})).await;
    assert_eq!(replaced.problem(503, "undelivered")["stored"], true);
    assert_mentions(&replaced.json["detail"], "no token is handed out");

    set_clock(&site, HOUR);
    // A try that began before the step has to end first.
    let failed_tries = |site: &Site| site.ward.process.log().matches("may still be open").count();
    let before = failed_tries(&site);
    eventually("a try has failed", async || failed_tries(&site) > before).await;
    site.nats[2].wake();

    guest.wait_until_dropped().await;
    site.ward.stop().await;
}
