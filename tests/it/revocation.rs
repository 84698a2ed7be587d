//! A revoked user is out, and stays out.

use std::time::Duration;

use futures_util::future::join_all;

use crate::rig::*;

on!(both a_revoked_user_stays_out_whatever_follows: one_url, three_url, one_full, three_full, one_cache, three_cache);
async fn a_revoked_user_stays_out_whatever_follows(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    let original = rig.sign(&account);
    let (revoked, neighbour) = ([account.user(), account.bearer()], account.user());
    let mut doomed = rig.nats.connect_everywhere(&revoked[0]).await;
    doomed.extend(rig.nats.connect_everywhere(&revoked[1]).await);
    let mut neighbours = rig.nats.connect_everywhere(&neighbour).await;
    let assert_in_force = async |rig: &Rig| {
        rig.nats.assert_refuses(&revoked[0]).await;
        rig.nats.assert_refuses(&revoked[1]).await;
        rig.nats.assert_admits(&neighbour).await;
    };

    for user in &revoked {
        rig.api.revoke(&account.id, &user.id).await.delivered();
    }
    assert_in_force(&rig).await;
    for client in &mut doomed {
        client.assert_dropped().await;
    }

    rig.api.push(&original).await.delivered();
    assert_in_force(&rig).await;
    rig.push(account.revise()).await.delivered();
    assert_in_force(&rig).await;
    rig.api.push(&original).await.problem(409, "stale");
    rig.api.push_with(&original, "?force=true").await.delivered();
    assert_in_force(&rig).await;
    rig.restart_ward().await;
    rig.push(account.revise()).await.delivered();
    assert_in_force(&rig).await;
    for client in &mut neighbours {
        client.assert_open().await;
    }
    rig.restart_servers().await;
    assert_in_force(&rig).await;
}

on!(a_lookup_that_lands_late_does_not_undo_a_revocation: one_url, three_url);
async fn a_lookup_that_lands_late_does_not_undo_a_revocation(setup: Setup) {
    let (rig, proxy) = with_proxied_lookups(setup).await;
    let account = rig.account("orders").await;

    assert_revocation_wins(&rig, &proxy, &account, &account.id).await;
}

on!(nor_does_a_late_lookup_of_an_account_that_it_imports_from: one_url);
async fn nor_does_a_late_lookup_of_an_account_that_it_imports_from(setup: Setup) {
    let (rig, proxy) = with_proxied_lookups(setup).await;
    let (mut exporter, mut importer) = (Account::named("exporter"), Account::named("importer"));
    exporter.claims["nats"]["exports"] = json!([{"subject": "news", "type": "stream"}]);
    importer.claims["nats"]["imports"] = json!([{"subject": "news", "type": "stream", "account": exporter.id}]);
    rig.push(&exporter).await.delivered();
    rig.push(&importer).await.delivered();

    assert_revocation_wins(&rig, &proxy, &importer, &exporter.id).await;
}

async fn with_proxied_lookups(setup: Setup) -> (Rig, Proxy) {
    // The shipped deadline has to leave room for the wait that a lookup causes.
    let mut rig = Rig::prepare(setup.with_default_timeouts());
    let proxy = Proxy::to(rig.ward.resolver_port.address());
    rig.nats.resolver_url = format!("http://{}/jwt/v1/accounts/", proxy.address());
    rig.up().await;
    (rig, proxy)
}

async fn assert_revocation_wins(rig: &Rig, proxy: &Proxy, account: &Account, held: &str) {
    let (user, address) = (account.user(), rig.nats[0].port.address());
    proxy.hold_answer(held, Duration::from_millis(1500));

    let (early, ()) = tokio::join!(Client::connect(&address, &user), async {
        proxy.wait_until_holding().await;
        rig.api.revoke(&account.id, &user.id).await.delivered();
        throughout(A_FEW_POLLS, "the user stays out", async || !rig.nats[0].admits(&user).await).await;
    });

    if let Some(mut client) = early {
        client.assert_dropped().await;
    }
    rig.nats.assert_refuses(&user).await;
    rig.nats.assert_admits(&account.user()).await;
}

on!(a_user_dated_in_the_future_is_kept_out_too: one_url, three_url);
async fn a_user_dated_in_the_future_is_kept_out_too(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let [revoked, other] = [(); 2].map(|()| account.reissue(&account.user(), 1_000_000_000_000));
    rig.nats.assert_admits(&revoked).await;

    rig.api.revoke(&account.id, &revoked.id).await.delivered();
    rig.nats.assert_refuses(&revoked).await;
    rig.nats.assert_admits(&other).await;

    // No server has seen the first, and newer ones show no bearer's JWT.
    let [leaked, bearer] = [account.user(), account.bearer()].map(|user| account.reissue(&user, i64::MAX));
    let mut client = rig.nats[0].connect(&bearer).await;
    rig.api.post("/v1/revocations", json!({"jwt": leaked.jwt})).await.delivered();
    rig.api.revoke(&account.id, &bearer.id).await.delivered();
    rig.nats.assert_refuses(&leaked).await;
    client.assert_dropped().await;

    // Nobody has seen these when their keys are revoked. Each gets in once, if it is not closed during its login.
    for unseen in [account.user(), account.bearer()].map(|user| account.reissue(&user, now() * 1000)) {
        rig.api.revoke(&account.id, &unseen.id).await.delivered();
        if let Some(mut client) = Client::connect(&rig.nats[0].port.address(), &unseen).await {
            client.assert_dropped().await;
        }
        rig.api.wait_until_delivered(&account.id).await;
        rig.nats.assert_refuses(&unseen).await;
    }

    // A server would keep these, as their signer's clock is an hour ahead.
    let ahead = [account.user(), account.bearer()].map(|user| account.reissue(&user, now() + 3600));
    let mut clients = [rig.nats[0].connect(&ahead[0]).await, rig.nats[0].connect(&ahead[1]).await];
    rig.api.revoke(&account.id, "*").await.delivered();
    for (client, user) in clients.iter_mut().zip(&ahead) {
        assert!(!client.is_open().await);
        rig.nats.assert_refuses(user).await;
    }

    rig.api.suspend(&account.id).await.delivered();
    rig.nats.assert_refuses(&other).await;

    // Nobody has the identity key of this one, but somebody has a signing key.
    let (mut created, keys) = (Account::named("created"), |account: &Account| json!([account.signer.public()]));
    let body = json!({"name": "created", "claims": {"nats": {"signing_keys": keys(&created)}}});
    created.id = text(&rig.api.create(body).await.created()["account"]).to_owned();
    let far = created.reissue(&created.user(), i64::MAX);
    let mut client = rig.nats[0].connect(&far).await;
    rig.api.suspend(&created.id).await.delivered();
    client.assert_dropped().await;
    rig.nats.assert_refuses(&far).await;
}

on!(a_far_dated_user_whose_login_claimward_missed_is_found_and_closed: one_full);
async fn a_far_dated_user_whose_login_claimward_missed_is_found_and_closed(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let unaware = rig.nats.operator.system.user_deaf_to(&["$SYS.ACCOUNT.*.CONNECT"]);
    rig.folder.write("main/sys.creds", unaware.creds());
    rig.up().await;
    let (account, mut users) = (rig.account("orders").await, Vec::new());
    for user in [account.user(), account.bearer()].map(|user| account.reissue(&user, now() * 1000)) {
        rig.api.revoke(&account.id, &user.id).await.delivered();
        users.push(user);
    }
    rig.ward.stop().await;
    let mut clients = [rig.nats[0].connect(&users[0]).await, rig.nats[0].connect(&users[1]).await];

    rig.ward.start().await;

    for client in &mut clients {
        client.assert_dropped().await;
    }
    assert!(rig.ward.process.log().contains("$SYS.ACCOUNT.*.CONNECT"));
}

// Under `full` nothing is looked up, so the revocation is answered within its own second.
on!(a_user_issued_in_the_second_of_revoking_everyone_works: one_full, three_full);
async fn a_user_issued_in_the_second_of_revoking_everyone_works(setup: Setup) {
    let rig = Rig::start(setup).await;
    let Tenant { id, mut user } = rig.api.tenant("orders").await;

    for _ in 0..3 {
        let mut client = rig.nats[0].connect(&user).await;
        rig.api.revoke(&id, "*").await.delivered();
        let next = rig.api.new_user(&id).await;

        rig.nats.assert_admits(&next).await;
        rig.nats.assert_refuses(&user).await;
        client.assert_dropped().await;
        user = next;
    }
}

on!(a_hundred_concurrent_revocations_all_hold: one_url, three_url, three_full, one_cache);
async fn a_hundred_concurrent_revocations_all_hold(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let users: Vec<_> = (0..100).map(|_| account.user()).collect();
    rig.nats.assert_admits(&users[0]).await;

    for reply in join_all(users.iter().map(|user| rig.api.revoke(&account.id, &user.id))).await {
        reply.delivered();
    }

    for user in &users {
        rig.nats.assert_refuses(user).await;
    }
    rig.nats.assert_admits(&account.user()).await;
    assert_eq!(list(&rig.api.revocations(&account.id).await).len(), 100);
}

#[tokio::test]
async fn before_spares_later_jwts_of_the_same_key() {
    let rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let account = rig.account("orders").await;
    let (user, before) = (account.user(), 1_700_000_000);

    rig.api.revoke_before(&account.id, &user.id, json!("2023-11-14T22:13:20Z")).await.delivered();

    rig.nats.assert_refuses(&account.reissue(&user, before)).await;
    rig.nats.assert_admits(&account.reissue(&user, before + 1)).await;
    // An earlier time, here as Unix seconds, takes nothing back.
    rig.api.revoke_before(&account.id, &user.id, json!(before - 100)).await.delivered();
    let expected = json!([{"user": user.id, "before": "2023-11-14T22:13:20Z", "origin": "overlay"}]);
    assert_eq!(rig.api.revocations(&account.id).await, expected);
}

#[tokio::test]
async fn a_leaked_jwt_is_enough_to_revoke_its_user() {
    let rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let account = rig.account("orders").await;
    let leaked = account.foreign_user();
    rig.nats.assert_admits(&leaked).await;

    let receipt = rig.api.post("/v1/revocations", json!({"jwt": leaked.jwt})).await.delivered();

    assert_eq!(receipt["account"], account.id);
    rig.nats.assert_refuses(&leaked).await;
    let stranger = Account::named("unknown").user();
    rig.api.post("/v1/revocations", json!({"jwt": stranger.jwt})).await.problem(404, "not_found");
    rig.api.post("/v1/revocations", json!({"jwt": rig.sign(&account)})).await.problem(422, "wrong_type");
}

#[tokio::test]
async fn a_revocation_can_be_lifted_unless_the_source_has_it() {
    let rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let mut account = Account::named("orders");
    let (in_source, in_overlay) = (account.user(), account.user());
    rig.push(account.revise_revoking(&in_source)).await.delivered();
    rig.api.revoke(&account.id, &in_overlay.id).await.delivered();
    let listed = rig.api.revocations(&account.id).await;
    assert!(list(&listed).contains(&json!({"user": in_overlay.id, "before": null, "origin": "overlay"})));
    assert!(list(&listed).iter().any(|entry| entry["user"] == in_source.id && entry["origin"] == "source"));

    rig.api.lift(&account.id, &in_source.id).await.problem(409, "revoked_in_source");
    rig.api.lift(&account.id, &in_overlay.id).await.delivered();

    rig.nats.assert_refuses(&in_source).await;
    rig.nats.assert_admits(&in_overlay).await;
    assert!(rig.api.trail(&account.id).await.contains(&"lift delivered".to_owned()));
}

#[tokio::test]
async fn revoking_everyone_drops_the_entries_that_it_covers_and_suspension_drops_none() {
    let rig = Rig::start(Setup::plain()).await;
    let id = rig.account("orders").await.id;
    let (covered, for_ever) = (Key::user().public(), Key::user().public());
    rig.api.revoke_before(&id, &covered, json!(now() - 60)).await.delivered();
    rig.api.revoke(&id, &for_ever).await.delivered();

    rig.api.suspend(&id).await.delivered();
    rig.api.resume(&id).await.delivered();
    assert_eq!(list(&rig.api.revocations(&id).await).len(), 2);

    rig.api.revoke(&id, "*").await.delivered();
    let listed = rig.api.revocations(&id).await;
    let mut users = column(&listed, "user");
    users.sort_unstable();
    assert_eq!(users, ["*", &for_ever]);
}

#[tokio::test]
async fn a_revocation_that_makes_no_sense_is_refused() {
    let rig = Rig::start(Setup::plain()).await;
    let (id, user) = (rig.account("orders").await.id, Key::user().public());

    for body in [
        json!({}),
        json!({"user": "nobody"}),
        json!({"user": id}),
        json!({"user": user, "befor": 1}),
        json!({"user": user, "before": "yesterday"}),
        json!({"user": "*", "before": now() + 3600}),
    ] {
        rig.api.post(&format!("/v1/accounts/{id}/revocations"), body).await.problem(400, "malformed");
    }

    rig.api.revoke(&Key::account().public(), &user).await.problem(404, "not_found");
    assert_eq!(rig.api.account(&id).await["generation"], 1);
}

on!(an_account_at_the_payload_limit_can_still_be_locked_out: one_full);
async fn an_account_at_the_payload_limit_can_still_be_locked_out(setup: Setup) {
    let rig = Rig::start(Setup { max_payload: 4096, ..setup }).await;
    let account = rig.account("orders").await;
    let (id, user) = (&account.id, account.user());
    let mut revoked = Vec::new();
    let refusal = loop {
        let key = Key::user().public();
        let reply = rig.api.revoke(id, &key).await;
        if reply.status != 200 || revoked.len() > 100 {
            break reply;
        }
        revoked.push(key);
    };
    assert_mentions(&refusal.problem(413, "too_large")["detail"], "*");
    assert_eq!(list(&rig.api.revocations(id).await).len(), revoked.len());

    rig.api.suspend(id).await.delivered();
    rig.nats.assert_refuses(&user).await;
    rig.api.resume(id).await.delivered();
    rig.nats.assert_admits(&user).await;
    rig.api.revoke(id, "*").await.delivered();
    rig.nats.assert_refuses(&user).await;
    for key in &revoked[..2] {
        rig.api.lift(id, key).await.delivered();
    }
    rig.api.revoke(id, &user.id).await.delivered();
    rig.api.delete_account(id).await.delivered();
}

on!(revocations_that_arrive_together_share_a_generation_and_each_holds: three_url);
async fn revocations_that_arrive_together_share_a_generation_and_each_holds(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let (users, kept) = (Vec::from_iter((0..100).map(|_| account.user())), account.user());
    rig.nats.assert_admits(&kept).await;
    let revoke = async |(n, user): (usize, &User)| {
        let mut client = rig.nats[n % 3].connect(user).await;
        let receipt = rig.api.revoke(&account.id, &user.id).await.delivered();
        assert!(!client.is_open().await && !rig.nats[(n + 1) % 3].admits(user).await);
        receipt["generation"].as_u64().unwrap()
    };

    let generations = futures_util::future::join_all(users.iter().enumerate().map(revoke)).await;

    assert!(generations.iter().max() < Some(&100), "{generations:?}");
    rig.nats.assert_admits(&kept).await;
    assert_eq!(rig.ward.metric("claimward_revocations_total", &[]).await, 100.0);
    let entries = rig.api.pages(&format!("/v1/audit?account={}", account.id), "entries").await.concat();
    for user in &users {
        let of_user = entries.iter().filter(|entry| text(&entry["detail"]).contains(&user.id));
        assert_eq!(Vec::from_iter(of_user.map(|entry| text(&entry["outcome"]))), ["stored", "delivered"]);
    }
}
