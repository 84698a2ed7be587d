//! One replica pushes, and another takes over from it.

use std::{collections::BTreeSet, time::Duration};

use rustix::process::Signal;

use super::pods::*;

#[tokio::test]
async fn only_the_holder_pushes_and_hears_direct_pushes() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let (mut account, holder, mut watcher) =
        (pods.account(0, "orders").await, pods.holder().await, pods.nats.watch_pushes().await);
    for api in &pods.apis {
        api.revoke(&account.id, &account.user().id).await.delivered();
    }
    let inbox = |push: Message| push.reply.rsplit_once('.').unwrap().0.to_owned();
    assert_eq!(watcher.drain().await.into_iter().map(inbox).collect::<BTreeSet<_>>().len(), 1);

    // A caller with claimward's own permissions has no other inbox to choose.
    let mut caller = pods.nats[0].connect(&pods.nats.operator.system.user()).await;
    caller.inbox_prefix = "_INBOX.claimward".into();
    account = Account::named("pushed directly");
    caller.ask(&format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.UPDATE", account.id), &pods.sign(&account)).await;
    pods.apis[holder].get_when(&format!("/v1/accounts/{}", account.id), |it| it["name"] == "pushed directly").await;

    // A holder that stops hands the lease on, and does not take it back.
    pods.wards[holder].restart().await;
    pods.settle().await;
    assert_ne!(pods.holder().await, holder);
    pods.apis[holder].revoke(&account.id, "*").await.delivered();
}

on!(a_push_that_is_stuck_in_a_frozen_holders_connection_lifts_no_revocation: three_url);
async fn a_push_that_is_stuck_in_a_frozen_holders_connection_lifts_no_revocation(setup: Setup) {
    let (pods, proxy) = Pods::start_behind_proxy(setup.impatient()).await;
    let (account, holder) = (pods.insist_on_account(0, "orders").await, pods.holder().await);
    let (first, second, other) = (account.user(), account.user(), &pods.apis[(holder + 1) % 3]);
    let mut client = pods.nats[1].connect(&second).await;
    proxy.hold_request(&format!("{}.CLAIMS.UPDATE", account.id), Duration::MAX);
    let freeze = async {
        proxy.wait_until_holding().await;
        pods.wards[holder].process.signal(Signal::STOP);
    };
    tokio::join!(other.revoke(&account.id, &first.id), freeze).0.has_status(503);

    // The successor delivers it, and cannot confirm it while a replica beside a running server is silent.
    eventually("it is stored", async || other.revoke(&account.id, &second.id).await.has_status(503)["stored"] == true)
        .await;
    client.assert_dropped().await;
    pods.wards[holder].process.signal(Signal::CONT);
    insist(async || other.revoke(&account.id, &second.id).await).await.delivered();

    let mut watcher = pods.nats.watch_pushes().await;
    proxy.let_request_go();
    let is_older = |push: &Message| {
        push.subject.contains(&account.id) && claims_of(&push.body)["nats"]["revocations"][&second.id].is_null()
    };
    throughout(A_FEW_POLLS / 3, "the older JWT reaches no server", async || {
        !watcher.drain().await.iter().any(is_older)
    })
    .await;
    pods.nats.assert_refuses(&second).await;
}
