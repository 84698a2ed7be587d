//! Bans of one person at an issuer.

use rusqlite::Connection;

use super::harness::*;

async fn with_issuer(setup: Setup) -> (Site, Provider, String) {
    let (site, provider) = (Site::start(setup).await, Provider::start(None).await);
    let account = site.account("orders").await.id;
    site.put_issuer("corp", provider.issuer_for_ops(&account)).await.delivered();
    (site, provider, account)
}

fn of_alice() -> Value {
    json!({"issuer": "corp", "subject": "alice"})
}

on!(a_ban_outlasts_restarts_restores_and_edits_of_its_issuer: one_url, one_config);
async fn a_ban_outlasts_restarts_restores_and_edits_of_its_issuer(setup: Setup) {
    let (mut site, provider, account) = with_issuer(setup).await;
    let [alice, bob] = ["alice", "bob"]
        .map(|sub| site.bearing(&provider, merged(colleague(sub), json!({"email": format!("{sub}@acme")}))));
    Finished::run(site.ward.configured("backup").arg(site.folder.path("backup"))).await.succeeded();
    site.ban("dismissed", merged(of_alice(), json!({"reason": "left"}))).await.delivered();
    let assert_holds = async |site: &Site| {
        site.wait_for_responder().await;
        site.assert_denied(&alice, "banned").await;
        site.enter(&bob).await;
    };

    site.restart_ward().await;
    assert_holds(&site).await;
    site.ward.stop().await;
    let report = Finished::run(site.ward.configured("restore").arg(site.folder.path("backup"))).await.succeeded();
    assert!(report.contains("Kept the ban dismissed"), "{report}");
    site.ward.start().await;
    site.settle().await;
    assert_holds(&site).await;

    site.api.delete("/v1/issuers/corp").await.delivered();
    site.put_issuer("corp", merged(provider.issuer_for_ops(&account), json!({"subject_claim": "email"})))
        .await
        .delivered();
    assert_holds(&site).await;
    site.ban("dismissed", of_alice()).await.delivered();
    assert_holds(&site).await;

    site.api.delete("/v1/bans/dismissed").await.delivered();
    assert_eq!(site.identity(&site.enter(&alice).await).await[1], "issuer/corp/alice@acme");
}

on!(a_ban_is_a_503_beside_a_frozen_server_and_is_finished_when_that_wakes: three_url, three_config);
async fn a_ban_is_a_503_beside_a_frozen_server_and_is_finished_when_that_wakes(setup: Setup) {
    let (mut site, provider) = (Site::prepare(setup.impatient()), Provider::start(None).await);
    let url = site.nats[0].url();
    // Without an operator, each server is probed at its own address.
    site.nats.hides_peers = setup.has_operator;
    site.set("url", &url);
    site.up().await;
    let account = site.insist_on_account("orders").await;
    eventually("the issuer is put", async || {
        site.put_issuer("corp", provider.issuer_for_ops(&account.id)).await.status == 200
    })
    .await;
    let alice = site.bearing(&provider, colleague("alice"));
    let mut guests = site.enter_everywhere(&alice).await;
    site.nats[2].freeze();

    let problem = site.ban("dismissed", of_alice()).await.problem(503, "undelivered");

    assert_mentions(&problem["detail"], "main-2");
    assert_eq!(
        (&problem["stored"], &site.api.get("/v1/bans/dismissed").await.ok()["state"]),
        (&json!(true), &json!("closing"))
    );
    assert_all_gone(&mut guests[..2]).await;
    site.assert_denied(&alice, "banned").await;
    let listed = site.api.get("/v1/connections").await.ok();
    assert_eq!(column(&listed["unanswered"], "server"), ["main-2"]);
    site.nats[2].wake();
    site.api.get_when("/v1/bans/dismissed", |ban| ban["state"] == "active").await;
    assert_all_gone(&mut guests[2..]).await;
}

#[tokio::test]
async fn bans_are_checked_shown_audited_and_run_out() {
    let (mut site, provider) = (Site::prepare(Setup::plain()), Provider::start(None).await);
    let (issuing, revoking) =
        (site.ward.add_token("issuing", &["issue", "read"]), site.ward.add_token("revoking", &["revoke"]));
    site.up().await;
    site.put_issuer("corp", provider.issuer_for_ops(&site.account("orders").await.id)).await.delivered();
    for wrong in [
        json!({}),
        json!({"issuer": "corp"}),
        json!({"issuer": "corp", "subject": ""}),
        json!({"certificate_sha256": "abc"}),
        merged(of_alice(), json!({"certificate_sha256": "ab".repeat(32)})),
        merged(of_alice(), json!({"expires_in": "soon"})),
        merged(of_alice(), json!({"expires": "1h"})),
    ] {
        site.ban("wrong", wrong).await.problem(400, "malformed");
    }
    site.ban("typo", json!({"issuer": "crop", "subject": "alice"})).await.problem(404, "not_found");
    issuing.send("PUT", "/v1/bans/a", of_alice()).await.problem(403, "forbidden");
    let alice = site.bearing(&provider, colleague("alice"));

    for name in ["first", "second"] {
        revoking
            .send("PUT", &format!("/v1/bans/{name}"), merged(of_alice(), json!({"reason": "left"})))
            .await
            .delivered();
    }
    for api in [&issuing, &revoking] {
        let bans = json!(api.pages("/v1/bans?limit=1", "bans").await.concat());
        assert_eq!((column(&bans, "name"), column(&bans, "reason")), (vec!["first", "second"], vec!["left"; 2]));
    }
    assert_eq!(site.ward.metric("claimward_bans", &[]).await, 2.0);
    issuing.delete("/v1/bans/first").await.problem(403, "forbidden");
    revoking.delete("/v1/bans/first").await.delivered();
    site.assert_denied(&alice, "banned").await;
    let trail = site.api.get("/v1/audit?actor=revoking").await.ok();
    assert_mentions(&trail["entries"][0]["detail"], "alice");
    assert!(column(&trail["entries"], "action").contains(&"delete_ban"));

    assert!(
        site.ban("second", merged(of_alice(), json!({"expires_in": "1s"}))).await.delivered()["expires_at"].is_string()
    );
    eventually("the ban has run out", async || site.admits(&alice).await).await;
    assert_eq!(site.api.get("/v1/bans/second").await.ok()["state"], "expired");
    let mut guests = [site.enter(&alice).await];
    site.ban("second", of_alice()).await.delivered();
    assert_all_gone(&mut guests).await;
    site.assert_denied(&alice, "banned").await;
}

#[tokio::test]
async fn a_damaged_ban_lets_nobody_in_whom_it_may_be_for() {
    let (mut site, provider, account) = with_issuer(Setup::plain()).await;
    let (alice, robot) = (site.bearing(&provider, colleague("alice")), site.token_login("robot", &account).await);
    site.ban("dismissed", of_alice()).await.delivered();
    site.ward.stop().await;
    let sql = "UPDATE records SET body = replace(body, 'alice', 'alicf') WHERE kind = 'ban'";
    assert_eq!(Connection::open(site.folder.path("data/claimward.db")).unwrap().execute(sql, []).unwrap(), 1);
    site.ward.start().await;
    site.settle().await;
    site.wait_for_responder().await;

    site.assert_denied(&alice, "internal").await;
    site.enter(&robot).await;
    site.ban("dismissed", of_alice()).await.delivered();
    site.assert_denied(&alice, "banned").await;
    site.enter(&site.bearing(&provider, colleague("bob"))).await;
}
