//! Servers with a directory that get two JWTs of one account at once, and end with the wrong one in force.

use crate::rig::*;

on!(an_account_is_signed_again_after_a_direct_push_of_another_jwt: one_full, one_cache);
async fn an_account_is_signed_again_after_a_direct_push_of_another_jwt(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut nsc = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
    for (own_subject, can_be_shown) in [(false, false), (false, true), (true, false), (true, true)] {
        let account = rig.account(&format!("orders {own_subject} {can_be_shown}")).await;
        let (first, second) = (account.user(), account.user());
        let revoke = async |user: &User| match can_be_shown {
            true => rig.api.revoke_before(&account.id, &user.id, json!(now())).await,
            false => rig.api.revoke(&account.id, &user.id).await,
        };
        rig.nats.assert_admits(&second).await;
        revoke(&first).await.delivered();
        let pulled = rig.stored(&account.id).await;
        revoke(&second).await.delivered();
        let revoked = rig.stored(&account.id).await;

        match own_subject {
            true => rig.nats.push_directly(&account.id, &pulled).await,
            false => nsc.publish(UPDATE, &pulled).await,
        }

        // The same bytes would not mend a server in which the two pushes have overlapped.
        let trail = format!("/v1/audit?account={}", account.id);
        rig.api.get_when(&trail, |entries| entries.to_string().contains("signed again")).await;
        assert_ne!(rig.stored(&account.id).await, revoked);
        rig.api.wait_until_delivered(&account.id).await;
        rig.nats.assert_refuses(&second).await;
    }
}

on!(a_direct_push_that_is_served_as_it_came_is_not_signed_again: one_full, one_cache);
async fn a_direct_push_that_is_served_as_it_came_is_not_signed_again(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    rig.nats.assert_admits(&account.user()).await;
    rig.api.wait_until_delivered(&account.id).await;
    let newer = rig.sign(account.revise());

    rig.nats[0].connect(&rig.nats.operator.system.user()).await.publish(UPDATE, &newer).await;

    eventually("it is stored", async || rig.stored(&account.id).await == newer).await;
    rig.api.wait_until_delivered(&account.id).await;
    assert_eq!(rig.stored(&account.id).await, newer);
}

on!(without_a_key_that_servers_trust_a_direct_push_is_undone_unsigned: one_cache);
async fn without_a_key_that_servers_trust_a_direct_push_is_undone_unsigned(setup: Setup) {
    for has_untrusted_seed in [false, true] {
        let mut rig = Rig::prepare(setup);
        let with_seed = rig.ward.config.clone();
        rig.ward.unset("/clusters/main", "operator_seed_file");
        rig.up().await;
        let mut account = rig.account("orders").await;
        let (user, older) = (account.user(), rig.sign(&account));
        rig.nats.assert_admits(&user).await;
        rig.push(account.revise_revoking(&user)).await.delivered();
        let served = rig.stored(&account.id).await;
        if has_untrusted_seed {
            rig.nats.operator.rotate();
            rig.nats.write_files();
            rig.ward.config = with_seed;
            rig.restart_ward().await;
        }

        rig.nats.push_directly(&account.id, &older).await;

        let repair = async || rig.api.trail(&account.id).await.into_iter().find(|entry| entry.starts_with("repair"));
        eventually("it is noticed", async || repair().await.is_some()).await;
        assert_eq!(repair().await.unwrap(), "repair delivered");
        assert_eq!(rig.stored(&account.id).await, served);
        rig.nats.assert_refuses(&user).await;
    }
}

#[tokio::test]
async fn a_full_server_that_shows_a_revocation_and_does_not_enforce_it_is_repaired() {
    a_torn_account_is_repaired(Setup::one_full(Version::Oldest)).await;
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_cache_that_shows_a_revocation_and_does_not_enforce_it_is_repaired() {
    a_torn_account_is_repaired(Setup::one_cache(Version::Oldest)).await;
}

/// The newest server tears too, but too seldom for a test to bring it about.
async fn a_torn_account_is_repaired(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    for is_asked_again in [false, true] {
        let mut account = rig.account(&format!("orders {is_asked_again}")).await;
        let older = [rig.sign(&account), rig.sign(account.revise())];
        rig.push(&account).await.delivered();
        let (user, time) = (account.user(), json!(now()));
        rig.api.revoke_before(&account.id, &user.id, time.clone()).await.delivered();
        let revoking = rig.stored(&account.id).await;
        rig.ward.stop().await;
        tear(&rig, &account, &user, &older, &revoking).await;

        rig.ward.start().await;
        rig.settle().await;

        if is_asked_again {
            rig.api.revoke_before(&account.id, &user.id, time).await.delivered();
        } else {
            eventually("the audit has repaired it", async || !rig.nats[0].admits(&user).await).await;
        }
        rig.nats.assert_refuses(&user).await;
    }
}

/// Leaves the server showing the JWT that revokes the user, with an older one in force.
async fn tear(rig: &Rig, account: &Account, user: &User, older: &[String; 2], revoking: &str) {
    let (server, system, bystander) = (&rig.nats[0], rig.nats.operator.system.user(), account.user());
    // A server checks each client between applying revocations and noting their JWT. These leave time for a push.
    let mut crowd = Vec::new();
    for _ in 0..300 {
        crowd.push(server.connect(&bystander).await);
    }
    let (mut slow, mut quick) = (server.connect(&system).await, server.connect(&system).await);
    let subject = format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.UPDATE", account.id);
    eventually("two pushes have overlapped", async || {
        let inbox = quick.ask(&subject, &older[0]).await;
        quick.receive(&inbox).await;
        let mut revoked = server.connect(user).await;
        let first = slow.ask(&subject, revoking).await;
        revoked.assert_dropped().await;
        // Not the one that it still shows, which it would ignore.
        let second = quick.ask(&subject, &older[1]).await;
        tokio::join!(slow.receive(&first), quick.receive(&second));
        server.loaded(&account.id).await.unwrap() == revoking && server.admits(user).await
    })
    .await;
}

const UPDATE: &str = "$SYS.REQ.CLAIMS.UPDATE";
