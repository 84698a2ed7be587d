//! A 503 leaves no tenant or user whose credentials nobody has.

use std::time::Duration;

use rustix::process::Signal;

use super::pods::*;

/// In the log entry that activates a new tenant, and in no earlier one of its creation.
const ACTIVATION: &str = r#""standing":"active""#;

on!(long a_silent_replica_keeps_no_credentials_from_their_caller: three_url);
async fn a_silent_replica_keeps_no_credentials_from_their_caller(setup: Setup) {
    let (pods, proxy) = Pods::start_behind_proxy(setup.impatient()).await;
    let api = &pods.apis[0];

    // It falls silent when all is done but the activation.
    proxy.hold_request(ACTIVATION, Duration::from_millis(300));
    let (reply, ()) = tokio::join!(api.create(json!({"name": "late", "user": {}})), async {
        proxy.wait_until_holding().await;
        pods.wards[2].process.signal(Signal::STOP);
    });
    let tenant = Tenant::of(&reply);

    let (created, issued) =
        tokio::join!(api.create(json!({"name": "none", "user": {}})), api.issue(&tenant.id, json!({})));
    pods.wards[2].process.signal(Signal::CONT);
    for reply in [created, issued] {
        assert_eq!(reply.has_status(503)["stored"], false, "{reply}");
    }
    assert!(api.accounts("name=none&state=active").await.is_empty());
    let users = api.get(&format!("/v1/accounts/{}/users", tenant.id)).await.ok();
    assert_eq!(column(&users["users"], "key"), [&tenant.user.id]);
    pods.settle().await;
    pods.nats.assert_admits(&tenant.user).await;
}

on!(long a_tenant_whose_activation_was_in_doubt_stays_only_if_a_repeat_finds_it: three_url);
async fn a_tenant_whose_activation_was_in_doubt_stays_only_if_a_repeat_finds_it(setup: Setup) {
    let (pods, proxy) = Pods::start_behind_proxy(setup.impatient()).await;
    let body = |name| json!({"name": name, "external_id": name, "user": {}});
    let create_in_doubt = async |name| {
        proxy.hold_answer(ACTIVATION, PATIENCE);
        let (reply, id) = tokio::join!(Reply::to(pods.apis[0].creation(name, &body(name))), async {
            let path = format!("/v1/accounts?name={name}&state=active");
            let page = pods.apis[1].get_when(&path, |page| !list(&page["accounts"]).is_empty()).await;
            proxy.cut();
            text(&page["accounts"][0]["account"]).to_owned()
        });
        reply.problem(503, "no_quorum");
        id
    };
    let repeat =
        async |name| Tenant::of(&insist(async || Reply::to(pods.apis[1].creation(name, &body(name))).await).await);

    let lost = create_in_doubt("lost").await;
    proxy.mend();
    pods.apis[1].get_when(&format!("/v1/accounts/{lost}"), |account| account["state"] == "deleted").await;
    pods.settle().await;
    assert_ne!(repeat("lost").await.id, lost);

    let found = create_in_doubt("found").await;
    pods.wards[0].process.signal(Signal::STOP);
    proxy.mend();
    eventually("the others have the log again", async || pods.apis[1].delete("/v1/logins/nobody").await.status == 404)
        .await;
    // Whatever its answer, as the first replica is silent.
    let first = Reply::to(pods.apis[1].creation("found", &body("found"))).await;
    pods.wards[0].process.signal(Signal::CONT);
    eventually("the first replica lets it be", async || pods.wards[0].process.log().contains("has been found since"))
        .await;
    pods.settle().await;
    let tenant = repeat("found").await;
    assert_eq!(tenant.id, found, "{first}");
    pods.nats.assert_admits(&tenant.user).await;
}
