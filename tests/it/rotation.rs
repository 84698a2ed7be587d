//! Changing the operator's signing key, or the operator.

use std::fs;

use futures_util::{StreamExt, stream};

use crate::{rig::*, shares};

on!(long a_new_key_waits_for_every_server_and_then_signs_everything: three_url, three_full, three_cache);
async fn a_new_key_waits_for_every_server_and_then_signs_everything(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    // With a directory each account is also written and read back on every server, which takes the suite too long.
    let count = if setup.resolver == Resolver::Url { 1000 } else { 200 };
    let accounts = many_accounts(&rig, count).await;
    let users: Vec<_> = accounts.iter().map(Account::user).collect();

    let old = rig.nats.operator.rotate();
    let new = rig.nats.operator.signer.public();
    rig.nats.write_files();
    rig.nats.restart_server(0).await;
    rig.nats.restart_server(1).await;
    rig.nats.reload_server(2).await;

    // A restarted server's trust is known a moment before its wiring is.
    let is_waiting =
        |status: &Value| status["rotation"]["waiting_for"] == json!(["main-2"]) && status["writable"] == true;
    let status = rig.status_when(is_waiting).await;
    assert_eq!(status["state"], "rotation_waiting");
    assert_eq!(status["rotation"]["from"], old.public());
    assert_eq!(status["rotation"]["to"], new);
    assert_eq!(status["rotation"]["old_key_removable"], false);
    assert!(rig.api.accounts("cluster=main").await.iter().all(|account| account["issuer"] == old.public()));
    rig.ward.wait_for_metric("claimward_rotation_remaining_accounts", &[], (count + 1) as f64).await;
    rig.settle().await;
    let mut clients = vec![rig.nats[0].connect(&rig.nats.operator.system.user()).await];
    for (n, user) in users[..40].iter().enumerate() {
        clients.push(rig.nats[n % 2].connect(user).await);
    }

    rig.nats.restart_server(2).await;
    let status = rotated(&rig).await;

    assert_eq!([&status["rotation"]["done"], &status["rotation"]["total"]], [count + 1; 2]);
    for account in accounts.iter().chain([&rig.nats.operator.system]) {
        let served = rig.stored(&account.id).await;
        assert_eq!(claims_of(&served)["iss"], new);
        assert_eq!(substance_of(&served), substance_of(&rig.sign(account)));
    }
    let history = rig.api.get(&format!("/v1/accounts/{}/history", accounts[0].id)).await.ok();
    let latest = &history["generations"][0];
    assert_eq!(
        json!([history["earliest"], latest["generation"], latest["actor"], latest["changed"]]),
        json!([1, 2, "claimward", ["iss"]])
    );
    for (n, account) in accounts[..40].iter().enumerate() {
        assert_eq!(rig.nats[n % 2].loaded(&account.id).await.unwrap(), rig.stored(&account.id).await);
    }
    for client in &mut clients {
        client.assert_open().await;
    }
    rig.ward.wait_for_metric("claimward_rotation_remaining_accounts", &[], 0.0).await;

    remove_key(&mut rig, &old).await;
    for (n, user) in users.iter().enumerate() {
        rig.nats[n % 3].connect(user).await;
    }
}

on!(shares_and_roles_outlast_the_operators_key: one_url);
async fn shares_and_roles_outlast_the_operators_key(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let (shop, bank) = (rig.api.tenant("shop").await, rig.account("bank").await);
    rig.api.share("news", &shop.id, &bank.id, shares::stream("news")).await.delivered();
    rig.api.put_role(&shop.id, "writer", json!({"permissions": {"pub": {"allow": ["news"]}}})).await.delivered();
    let writer = rig.api.user_with(&shop.id, json!({"role": "writer"})).await;

    let old = trust_new_key(&mut rig).await;
    rig.nats.write_files();
    rotated(&rig).await;
    remove_key(&mut rig, &old).await;

    assert!(shares::flows(&rig.nats[0], &writer, &bank.user(), "news").await);
    assert!(!rig.nats[0].connect(&writer).await.may_publish("other").await);
    rig.api.delete("/v1/shares/news").await.delivered();
    assert!(!shares::flows(&rig.nats[0], &writer, &bank.user(), "news").await);
}

on!(long a_rotation_resumes_after_a_crash_and_keeps_revocations: one_full, one_cache);
async fn a_rotation_resumes_after_a_crash_and_keeps_revocations(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    // The proxy runs on this thread, so the rotation cannot go on while the test waits for a core.
    let link = Proxy::to(rig.nats[0].port.address());
    rig.set("url", &format!("nats://{}", link.address()));
    rig.up().await;
    let accounts = many_accounts(&rig, 600).await;
    let old = trust_new_key(&mut rig).await;
    let still_old = |rig: &Rig| {
        let on_server = accounts.iter().map(|account| fs::read_to_string(rig.nats[0].jwt_file(&account.id)).unwrap());
        // The server writes in place, so a file may be empty or partial for a moment.
        on_server.filter(|jwt| jwt.split('.').count() == 3 && claims_of(jwt)["iss"] == old.public()).count()
    };
    let mut pushes = rig.nats.watch_pushes().await;
    let revoked: Vec<_> = accounts.iter().step_by(60).map(|account| (&account.id, account.user())).collect();

    rig.nats.write_files();
    let mut pushed = 0;
    eventually("the rotation is under way", async || {
        pushed += pushes.drain().await.len();
        pushed >= 20
    })
    .await;
    rig.ward.kill();
    drop(pushes);
    assert!(still_old(&rig) > 0, "the crash came too late to prove anything");
    rig.ward.start().await;

    let revoking = async {
        for (id, user) in &revoked {
            rig.api.revoke(id, &user.id).await.delivered();
        }
    };
    tokio::join!(revoking, async {
        rotated(&rig).await;
        assert_eq!(still_old(&rig), 0, "the old key was called removable early");
    });

    remove_key(&mut rig, &old).await;
    for (_, user) in &revoked {
        rig.nats.assert_refuses(user).await;
    }
    for account in accounts.iter().step_by(20) {
        rig.nats.assert_admits(&account.user()).await;
    }
}

#[tokio::test]
async fn the_old_key_is_not_removable_while_a_server_lacks_the_new_signatures() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let account = rig.account("orders").await;
    trust_new_key(&mut rig).await;
    let file = rig.nats[0].jwt_file(&account.id);
    fs::remove_file(&file).unwrap();
    fs::create_dir(&file).unwrap();

    rig.nats.write_files();

    let new = rig.nats.operator.signer.public();
    eventually("the account is signed", async || rig.api.account(&account.id).await["issuer"] == new).await;
    throughout(A_FEW_POLLS, "the old key is still needed", async || {
        rig.api.cluster("main").await["rotation"]["old_key_removable"] == false
    })
    .await;
    fs::remove_dir(file).unwrap();
    rotated(&rig).await;
}

on!(under_a_url_resolver_a_rotation_pushes_only_what_is_loaded: one_url);
async fn under_a_url_resolver_a_rotation_pushes_only_what_is_loaded(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let (loaded, idle) = (rig.account("loaded").await, rig.account("idle").await);
    let old = trust_new_key(&mut rig).await;
    rig.nats.assert_admits(&loaded.user()).await;
    let mut pushes = rig.nats.watch_pushes().await;

    rig.nats.write_files();
    rotated(&rig).await;

    let pushed = pushes.drain().await;
    assert!(pushed.iter().any(|push| push.subject.contains(&loaded.id)));
    assert!(!pushed.iter().any(|push| push.subject.contains(&idle.id)));
    assert_eq!(rig.nats[0].loaded(&idle.id).await, None);

    // A provisioner that still signs with the old key must not bring it back.
    let late = Account::named("late");
    rig.api.push(&old.sign_jwt(&late.claims)).await.delivered();
    assert_eq!(rig.api.account(&late.id).await["issuer"], rig.nats.operator.signer.public());
    remove_key(&mut rig, &old).await;
    rig.nats.assert_admits(&late.user()).await;
    rig.api.push(&old.sign_jwt(&Account::named("too late").claims)).await.problem(422, "untrusted_issuer");
}

on!(a_server_that_loads_accounts_during_a_rotation_ends_with_the_new_signatures: one_url);
async fn a_server_that_loads_accounts_during_a_rotation_ends_with_the_new_signatures(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let accounts = many_accounts(&rig, 600).await;
    trust_new_key(&mut rig).await;

    rig.nats.write_files();
    rig.status_when(|status| !status["rotation"].is_null()).await;
    // The rotation comes to these last.
    let last = &accounts[500..];
    for account in last {
        rig.nats.assert_admits(&account.user()).await;
    }
    rotated(&rig).await;

    for account in last {
        assert_eq!(rig.nats[0].loaded(&account.id).await.unwrap(), rig.stored(&account.id).await);
    }
}

#[tokio::test]
async fn while_a_rotation_waits_revocations_are_signed_with_the_old_key_if_there_is_one() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest).impatient()).await;
    let account = rig.account("orders").await;
    let users = [(); 3].map(|()| account.user());
    let old = rig.nats.operator.rotate();
    rig.nats.write_files();
    rig.status_when(|status| status["state"] == "rotation_waiting").await;

    // From memory.
    rig.api.revoke(&account.id, &users[0].id).await.delivered();
    rig.nats.assert_refuses(&users[0]).await;

    rig.folder.write("previous.nk", old.seed());
    rig.set("previous_operator_seed_file", "previous.nk");
    rig.restart_ward().await;
    rig.api.revoke(&account.id, &users[1].id).await.delivered();
    rig.nats.assert_refuses(&users[1]).await;

    rig.ward.unset("/clusters/main", "previous_operator_seed_file");
    rig.ward.restart().await;
    assert_eq!(rig.api.revoke(&account.id, &users[2].id).await.has_status(503)["stored"], true);

    rig.nats.restart().await;
    rotated(&rig).await;
    for user in &users {
        rig.nats.assert_refuses(user).await;
    }
    rig.nats.assert_admits(&account.user()).await;
}

on!(a_key_swapped_without_overlap_while_all_was_down_comes_up_working: one_url, three_url);
async fn a_key_swapped_without_overlap_while_all_was_down_comes_up_working(setup: Setup) {
    assert_swap_works(setup, Change::WhileDown, |operator| {
        let old = operator.rotate();
        operator.unlist(&old);
    })
    .await;
}

on!(an_operator_swapped_while_all_was_down_comes_up_working: one_url, three_url);
async fn an_operator_swapped_while_all_was_down_comes_up_working(setup: Setup) {
    assert_swap_works(setup, Change::WhileDown, |operator| *operator = Operator::generate()).await;
}

on!(an_operator_swapped_around_the_same_system_account_comes_up_working: one_url);
async fn an_operator_swapped_around_the_same_system_account_comes_up_working(setup: Setup) {
    assert_swap_works(setup, Change::WhileDown, |operator| {
        let old = operator.rotate();
        operator.unlist(&old);
        operator.identity = Key::operator();
    })
    .await;
}

on!(a_key_swapped_by_reload_while_the_servers_are_down_comes_up_working: one_url);
async fn a_key_swapped_by_reload_while_the_servers_are_down_comes_up_working(setup: Setup) {
    assert_swap_works(setup, Change::ByReload, |operator| {
        let old = operator.rotate();
        operator.unlist(&old);
    })
    .await;
}

on!(an_operator_swapped_by_reload_while_the_servers_are_down_comes_up_working: one_url);
async fn an_operator_swapped_by_reload_while_the_servers_are_down_comes_up_working(setup: Setup) {
    assert_swap_works(setup, Change::ByReload, |operator| *operator = Operator::generate()).await;
}

async fn assert_swap_works(setup: Setup, change: Change, swap: fn(&mut Operator)) {
    let mut rig = Rig::start(setup).await;
    let (pushed, created) = (Account::named("pushed"), rig.api.tenant("created").await);
    rig.api.push_with(&rig.sign(&pushed), "?cluster=main").await.delivered();
    let (revoked, suspended) = (pushed.user(), rig.account("suspended").await);
    rig.api.revoke(&pushed.id, &revoked.id).await.delivered();
    rig.api.suspend(&suspended.id).await.delivered();
    rig.nats.stop().await;

    let edit = |rig: &mut Rig| {
        swap(&mut rig.nats.operator);
        rig.nats.write_files();
    };
    change.apply(&mut rig, edit).await;
    rig.status_when(|status| status["rotation"]["to"] == rig.nats.operator.signer.public()).await;
    rig.nats.start().await;

    // Before the rotation has had time to finish.
    rig.nats.assert_admits(&pushed.user()).await;
    rig.nats.assert_admits(&created.user).await;
    rig.nats.assert_refuses(&revoked).await;
    rig.nats.assert_refuses(&suspended.user()).await;
    rotated(&rig).await;
    for account in rig.api.accounts("cluster=main").await {
        assert_eq!(account["issuer"], rig.nats.operator.signer.public());
    }
    rig.api.revoke(&created.id, &created.user.id).await.delivered();
    rig.nats.assert_refuses(&created.user).await;
}

/// Restarts the servers with a second key, and returns the first. claimward's files stay as they are.
async fn trust_new_key(rig: &mut Rig) -> Key {
    let old = rig.nats.operator.rotate();
    rig.restart_servers().await;
    old
}

async fn remove_key(rig: &mut Rig, old: &Key) {
    rig.nats.operator.unlist(old);
    rig.nats.write_files();
    rig.nats.stop().await;
    // A start reads the files at once, where a poll would leave a moment of doubt.
    rig.ward.restart().await;
    rig.nats.start().await;
    rig.settle().await;
}

async fn rotated(rig: &Rig) -> Value {
    let status = rig.api.cluster_in_the_end("main", |status| status["rotation"]["old_key_removable"] == true).await;
    assert_eq!(status["rotation"]["to"], rig.nats.operator.signer.public());
    status
}

/// Half of them name their cluster, and half get it by default.
async fn many_accounts(rig: &Rig, count: usize) -> Vec<Account> {
    let pushes = stream::iter(0..count).map(async |n| {
        let mut account = Account::named(&format!("tenant-{n}"));
        account.claims["nats"]["from_the_future"] = json!(i64::MAX - 1);
        rig.api.push_with(&rig.sign(&account), ["", "?cluster=main"][n % 2]).await.delivered();
        account
    });
    pushes.buffered(32).collect().await
}
