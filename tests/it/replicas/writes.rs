//! Writes while all is well, and while a message is late or lost.

use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;

use super::pods::*;

on!(any_replica_takes_writes_and_all_hold_them: three_url, three_full, three_cache);
async fn any_replica_takes_writes_and_all_hold_them(setup: Setup) {
    let pods = Pods::start(setup).await;
    for n in 0..3 {
        let account = Account::named(&format!("pushed to {n}"));
        let receipt = pods.apis[n].push(&pods.sign(&account)).await.delivered();
        assert_eq!(column(&receipt["servers"], "name"), ["main-0", "main-1", "main-2"]);
        pods.nats.assert_admits(&account.user()).await;
    }

    let account = pods.account(0, "contested").await;
    let (users, neighbour): (Vec<_>, _) = ((0..18).map(|_| account.user()).collect(), account.user());
    let mut neighbours = pods.nats.connect_everywhere(&neighbour).await;
    let mut connected = pods.nats.connect_everywhere(&users[0]).await;
    let revocations = users.iter().enumerate().map(|(n, user)| pods.apis[n % 3].revoke(&account.id, &user.id));
    join_all(revocations).await.iter().for_each(|reply| drop(reply.delivered()));
    let served = pods.wards[0].served(&account.id).await;
    for ward in &pods.wards {
        assert_eq!(ward.served(&account.id).await, served);
    }
    for user in &users {
        pods.nats.assert_refuses(user).await;
    }
    for (revoked, spared) in connected.iter_mut().zip(&mut neighbours) {
        revoked.assert_dropped().await;
        spared.assert_open().await;
    }

    let contents = pods.wait_until_equal().await;
    let revoked = |outcome| {
        list(&contents["audit"])
            .iter()
            .filter(|entry| entry["action"] == "revoke" && entry["outcome"] == outcome)
            .count()
    };
    assert_eq!((revoked("stored"), revoked("delivered")), (18, 18));
    for n in 0..3 {
        pods.status_when(n, |status| status["undelivered_accounts"] == 0).await;
        // Another replica's push is not drift.
        assert_eq!(pods.wards[n].metric("claimward_drift_repaired_total", &[]).await, 0.0);
    }
}

#[tokio::test]
async fn a_burst_shares_entries_of_the_log_and_a_new_replica_gets_the_same_trail() {
    const PUSHES: usize = 60;
    let mut pods = Pods::start(Setup::three_url(Version::Newest)).await;

    let accounts = join_all((0..PUSHES).map(async |n| pods.account(n % 3, &format!("account {n}")).await)).await;

    let contents = pods.wait_until_equal().await;
    for account in &accounts {
        assert_eq!(pods.apis[0].trail(&account.id).await, ["push stored", "push delivered"]);
    }
    let filter = json!({"subjects_filter": "claimward.log.*.audit.>"}).to_string();
    let info = pods.log_client().await.jetstream(&format!("$JS.API.STREAM.INFO.{STREAM}"), &filter).await;
    assert!(info["state"]["subjects"].as_object().unwrap().len() < 2 * PUSHES, "{info}");

    pods.wards[2].stop().await;
    std::fs::remove_dir_all(pods.data(2)).unwrap();
    pods.wards[2].start().await;
    pods.settle().await;
    assert!(list(&pods.wait_until_equal().await["audit"]).starts_with(list(&contents["audit"])));
}

#[tokio::test]
async fn a_replica_that_stops_after_a_burst_leaves_its_audit_entries_to_the_others() {
    let mut pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let accounts = join_all((0..30).map(async |n| pods.account(2, &format!("account {n}")).await)).await;

    pods.wards[2].stop().await;

    for account in &accounts {
        assert_eq!(pods.apis[0].trail(&account.id).await, ["push stored", "push delivered"]);
    }
}

#[tokio::test]
async fn what_must_be_unique_is_so_across_replicas() {
    let pods = Pods::start(Setup::three_url(Version::Newest)).await;
    // Names that would be wildcards in a subject.
    let body = json!({"name": "orders", "external_id": "a.* >", "user": {}});
    let twins = join_all(pods.apis.iter().map(|api| Reply::to(api.creation("key.>", &body)))).await;
    assert!(twins.iter().all(|twin| twin.created() == twins[0].created()));
    let tenant = Tenant::of(&twins[0]);
    pods.nats.assert_admits(&tenant.user).await;
    for api in &pods.apis {
        assert_eq!(api.account(&tenant.id).await["state"], "active");
        assert_eq!(api.create(body.clone()).await.ok()["account"], tenant.id);
        pods.nats.assert_admits(&api.new_user(&tenant.id).await).await;
    }
    assert_eq!(pods.apis[2].accounts("name=orders").await.len(), 1);

    let log = &pods.log_account.id;
    pods.apis[0].suspend(log).await.problem(409, "protected_account");
    pods.apis[0].revoke(log, "*").await.problem(409, "protected_account");
    pods.apis[0].patch(log, json!({"nats": {"limits": {"disk_storage": 0}}})).await.problem(409, "protected_account");

    // The log holds no secret in the clear.
    let seed = tenant.user.seed();
    let files = files_under(&pods.nats[0].path("store"));
    // The server may remove one meanwhile.
    let log: Vec<u8> = files.iter().flat_map(|file| std::fs::read(file).unwrap_or_default()).collect();
    assert!(contains(&log, tenant.id.as_bytes()), "the search does not reach the entries");
    assert!(!contains(&log, seed.as_bytes()));
}

/// Otherwise every copy of the stream refuses them, and one that restarts can go out of step.
#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn the_oldest_servers_leader_refuses_rival_writes_before_it_replicates_them() {
    let pods = Pods::start(Setup::three_url(Version::Oldest)).await;
    let (account, mut watcher) = (pods.account(0, "contested").await, pods.log_client().await);
    watcher.subscribe("_INBOX.>").await;
    let mut revoked = Vec::new();

    eventually("a rival is refused as a duplicate", async || {
        let users = [(); 3].map(|()| account.user());
        let rivals = pods.apis.iter().zip(&users).map(|(api, user)| api.revoke(&account.id, &user.id));
        join_all(rivals).await.iter().for_each(|reply| drop(reply.delivered()));
        revoked.extend(users);
        watcher.drain().await.iter().any(|reply| reply.body.contains(r#""duplicate": true"#))
    })
    .await;

    for user in &revoked {
        pods.nats.assert_refuses(user).await;
    }
}

on!(long a_late_lookup_through_another_replica_cannot_undo_a_revocation: three_url);
async fn a_late_lookup_through_another_replica_cannot_undo_a_revocation(setup: Setup) {
    let mut pods = Pods::prepare(setup.with_default_timeouts());
    let proxy = Proxy::to(pods.wards[2].resolver_port.address());
    pods.nats[2].resolver_url = Some(format!("http://{}/jwt/v1/accounts/", proxy.address()));
    pods.up().await;
    let account = pods.insist_on_account(0, "raced").await;
    let user = account.user();

    proxy.hold_answer(&account.id, Duration::from_millis(1500));
    let revoke = async {
        proxy.wait_until_holding().await;
        pods.apis[0].revoke(&account.id, &user.id).await.delivered();
    };
    tokio::join!(pods.nats[2].admits(&user), revoke);
    pods.nats.assert_refuses(&user).await;
}

on!(long a_directory_gets_no_push_while_an_older_one_is_under_way: three_cache);
async fn a_directory_gets_no_push_while_an_older_one_is_under_way(setup: Setup) {
    let (pods, proxy) = Pods::start_behind_proxy(setup).await;
    let account = pods.account(0, "raced").await;
    let (first, second, mut watcher) = (account.user(), account.user(), pods.nats.watch_pushes().await);

    proxy.hold_request(&format!("{}.CLAIMS.UPDATE", account.id), Duration::from_millis(750));
    let overtake = async {
        proxy.wait_until_holding().await;
        pods.apis[0].revoke(&account.id, &second.id).await.delivered();
    };
    tokio::join!(pods.apis[1].revoke(&account.id, &first.id), overtake).0.delivered();

    let pushes = watcher.drain().await.into_iter().filter(|push| push.subject.contains(&account.id));
    let count = |push: Message| claims_of(&push.body)["nats"]["revocations"].as_object().map_or(0, |all| all.len());
    let revoked: Vec<_> = pushes.map(count).collect();
    assert!(revoked.is_sorted() && revoked.last() == Some(&2), "{revoked:?}");
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_silent_replica_keeps_no_revocation_from_a_directory() {
    let pods = Pods::start(Setup::three_cache(Version::Newest)).await;
    let account = pods.account(0, "orders").await;
    let user = account.user();
    let mut client = pods.nats[0].connect(&user).await;
    pods.nats.assert_admits(&user).await;

    let holder = pods.holder().await;
    let silent = &pods.wards[(holder + 1) % 3].process;
    silent.signal(Signal::STOP);
    let wake = async {
        client.assert_dropped().await;
        silent.signal(Signal::CONT);
    };
    let receipt = tokio::join!(pods.apis[(holder + 2) % 3].revoke(&account.id, &user.id), wake).0.delivered();

    assert_eq!(receipt["generation"], 2, "only one replica pushes, so nothing has to be signed again");
    pods.nats.assert_refuses(&user).await;
}

on!(a_write_whose_acknowledgement_is_lost_is_stored_once: three_url);
async fn a_write_whose_acknowledgement_is_lost_is_stored_once(setup: Setup) {
    let (pods, proxy) = Pods::start_behind_proxy(setup).await;
    let tenant = pods.apis[0].tenant("orders").await;
    let before = pods.apis[0].get(&format!("/v1/accounts/{}", tenant.id)).await;

    // Not the record's subject, which every replica's hello has too.
    proxy.hold_answer("renamed", PATIENCE);
    // Repeated on the record that it has made, this edit would fail its own precondition.
    let edit =
        pods.apis[0].request("PATCH", &format!("/v1/accounts/{}", tenant.id)).header("If-Match", before.header("etag"));
    let lose_the_answer = async {
        proxy.wait_until_holding().await;
        pods.apis[1].get_when(&format!("/v1/accounts/{}", tenant.id), |account| account["name"] == "renamed").await;
        proxy.cut();
        proxy.mend();
    };
    let (reply, ()) = tokio::join!(Reply::to(edit.json(&json!({"name": "renamed"}))), lose_the_answer);
    assert_eq!(reply.delivered()["generation"], before.ok()["generation"].as_i64().unwrap() + 1);
    let trail = pods.apis[0].trail(&tenant.id).await;
    assert_eq!(trail[trail.len() - 3..], ["create delivered", "patch stored", "patch delivered"]);
}

#[tokio::test]
async fn a_push_over_nats_is_taken_once() {
    let pods = Pods::start(Setup::three_url(Version::Newest)).await;
    let (account, mut nsc) = (Account::named("pushed"), pods.nats[1].connect(&pods.nats.operator.system.user()).await);
    let inbox = nsc.ask("$SYS.REQ.CLAIMS.UPDATE", &pods.sign(&account)).await;
    assert!(nsc.receive(&inbox).await.body.contains("jwt updated"));
    pods.nats.assert_admits(&account.user()).await;
    pods.wait_until_equal().await;
    assert_eq!(pods.apis[0].trail(&account.id).await, ["push stored", "push delivered"]);
    assert!(nsc.drain().await.is_empty());
}
