//! Beside a deployment that exists already: its directories, nsc, and programs that push straight to NATS.

use std::time::Duration;

use crate::{
    configuration::{secrets, serve_from_environment},
    rig::*,
};

const UPDATE: &str = "$SYS.REQ.CLAIMS.UPDATE";
const PACK: &str = "$SYS.REQ.CLAIMS.PACK";

on!(a_running_full_resolvers_accounts_are_adopted_from_the_environment_alone: one_full);
async fn a_running_full_resolvers_accounts_are_adopted_from_the_environment_alone(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let accounts: Vec<Account> = (0..1000).map(|n| Account::named(&format!("tenant {n}"))).collect();
    std::fs::create_dir_all(rig.nats[0].path("jwt")).unwrap();
    for account in &accounts {
        std::fs::write(rig.nats[0].jwt_file(&account.id), rig.sign(account)).unwrap();
    }
    rig.nats.start().await;
    let (user, neighbour) = (accounts[500].user(), accounts[500].user());
    let mut client = rig.nats[0].connect(&user).await;

    let mut command = serve_from_environment(&rig);
    command.envs(secrets(&rig).into_iter().map(|(name, value)| (name, value + "\n")));
    rig.ward.start_as(&mut command).await;

    rig.api.cluster_in_the_end("default", |status| status["accounts"] == 1001).await;
    assert_eq!(rig.stored(&accounts[999].id).await, rig.sign(&accounts[999]));
    rig.api.revoke(&accounts[500].id, &user.id).await.delivered();
    client.assert_dropped().await;
    rig.nats.assert_refuses(&user).await;
    rig.nats.assert_admits(&neighbour).await;
}

on!(what_was_pushed_while_claimward_was_away_is_kept_and_lifts_no_revocation: one_full, three_full);
async fn what_was_pushed_while_claimward_was_away_is_kept_and_lifts_no_revocation(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    let (ours, theirs) = (account.user(), account.user());
    rig.api.revoke(&account.id, &ours.id).await.delivered();
    rig.ward.stop().await;
    account.claims["iat"] = json!(now() + 5);
    let jwt = rig.sign(account.revise_revoking(&theirs));
    rig.nats.push_directly(&account.id, &jwt).await;

    rig.ward.start().await;

    let path = format!("/v1/accounts/{}", account.id);
    rig.api.get_when(&path, |stored| stored["observed_generation"] == 3).await;
    rig.nats.assert_refuses(&ours).await;
    rig.nats.assert_refuses(&theirs).await;
    rig.nats.assert_admits(&account.user()).await;
}

on!(a_write_just_after_the_start_keeps_what_was_pushed_meanwhile: one_full);
async fn a_write_just_after_the_start_keeps_what_was_pushed_meanwhile(setup: Setup) {
    let mut rig = Rig::start(setup.impatient()).await;
    let mut account = rig.account("orders").await;
    let (ours, theirs) = (account.user(), account.user());
    // Stored and still owed, with an `iat` above that of what nsc pushes next.
    rig.nats.stop().await;
    rig.api.revoke(&account.id, &ours.id).await.problem(503, "cluster_unavailable");
    rig.ward.stop().await;
    rig.nats.start().await;
    let jwt = rig.sign(account.revise_revoking(&theirs));
    rig.nats.push_directly(&account.id, &jwt).await;

    rig.ward.start().await;
    eventually("it is delivered", async || rig.api.revoke(&account.id, &ours.id).await.status == 200).await;

    rig.nats.assert_refuses(&ours).await;
    rig.nats.assert_refuses(&theirs).await;
}

on!(an_outdated_preload_does_not_replace_the_servers_newer_system_account: one_full);
async fn an_outdated_preload_does_not_replace_the_servers_newer_system_account(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    rig.nats.start().await;
    let mut system = rig.nats.operator.system.clone();
    let newer = rig.sign(system.revise());
    rig.nats.push_directly(&system.id, &newer).await;

    rig.ward.start().await;

    eventually("the newer one is stored", async || rig.stored(&system.id).await == newer).await;
    assert_eq!(rig.nats[0].loaded(&system.id).await, Some(newer));
}

on!(the_audit_mends_files_that_are_missing_or_old_without_loading_them: one_full, three_full);
async fn the_audit_mends_files_that_are_missing_or_old_without_loading_them(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let (lost, mut outdated) = (rig.account("lost").await, rig.account("outdated").await);
    let older = rig.sign(&outdated);
    rig.push(outdated.revise()).await.delivered();
    // Delivered long enough ago that no server is owed them on its return.
    rig.status_when(|status| status["undelivered_accounts"] == 0).await;
    throughout(A_FEW_POLLS, "all is delivered", async || rig.api.cluster("main").await["undelivered_accounts"] == 0)
        .await;
    rig.nats[0].stop().await;
    std::fs::remove_file(rig.nats[0].jwt_file(&lost.id)).unwrap();
    std::fs::write(rig.nats[0].jwt_file(&outdated.id), older).unwrap();

    rig.nats.start_server(0).await;

    for account in [&lost, &outdated] {
        let (file, jwt) = (rig.nats[0].jwt_file(&account.id), rig.sign(account));
        eventually("the file is mended", async || std::fs::read(&file).is_ok_and(|bytes| bytes == jwt.as_bytes()))
            .await;
        assert_eq!(rig.nats[0].loaded(&account.id).await, None);
    }
}

on!(a_service_that_pushes_over_nats_works_unchanged_under_a_url_resolver: one_url, three_url);
async fn a_service_that_pushes_over_nats_works_unchanged_under_a_url_resolver(setup: Setup) {
    let mut rig = Rig::prepare(setup.impatient());
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let mut service = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
    let mut account = Account::named("orders");

    let reply = answer(&mut service, &rig.sign(&account)).await;

    assert_eq!((&reply["data"]["code"], &reply["data"]["account"]), (&json!(200), &json!(account.id)), "{reply}");
    assert!(reply["server"].is_object() && reply["error"].is_null(), "{reply}");
    rig.nats.assert_admits(&account.user()).await;
    assert_eq!(rig.api.trail(&account.id).await, ["push stored", "push delivered"]);
    for (body, cause) in [(Key::operator().sign_jwt(&account.claims), "untrusted_issuer"), ("junk".into(), "malformed")]
    {
        let reply = answer(&mut service, &body).await;
        assert!(reply["data"].is_null() && reply["server"].is_object(), "{reply}");
        assert_mentions(&reply["error"]["description"], cause);
    }
    if setup.servers > 1 {
        rig.nats.servers[2].kill();
        let reply = answer(&mut service, &rig.sign(account.revise())).await;
        assert!(reply["data"].is_null(), "{reply}");
        assert_mentions(&reply["error"]["description"], "main-2");
    }
}

on!(a_cluster_is_writable_only_when_nsc_is_heard: one_url);
async fn a_cluster_is_writable_only_when_nsc_is_heard(setup: Setup) {
    for subject in [UPDATE, PACK] {
        let mut rig = Rig::prepare(setup);
        let proxy = Proxy::to(rig.nats[0].port.address());
        proxy.hold_request(&format!("SUB {subject}"), Duration::from_secs(1));
        rig.set("url", &format!("nats://{}", proxy.address()));
        rig.up().await;
        proxy.wait_until_holding().await;

        let mut nsc = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
        let inbox = nsc.ask(subject, "").await;

        assert_ne!(nsc.receive(&inbox).await.body, "", "nobody answers on {subject}");
    }
}

async fn answer(service: &mut Client, body: &str) -> Value {
    let inbox = service.ask(UPDATE, body).await;
    serde_json::from_str(&service.receive(&inbox).await.body).unwrap()
}

on!(a_direct_push_is_stored_and_undoes_no_revocation_or_deletion: one_url, one_full, three_full, one_cache, three_cache);
async fn a_direct_push_is_stored_and_undoes_no_revocation_or_deletion(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (mut account, deleted, new) = (rig.account("orders").await, rig.account("gone").await, Account::named("new"));
    let user = account.user();
    rig.api.revoke(&account.id, &user.id).await.delivered();
    rig.api.delete_account(&deleted.id).await.delivered();
    let mut service = rig.nats[0].connect(&rig.nats.operator.system.user()).await;

    // The same JWT, a newer one, and one that is refused.
    for (jwt, user) in
        [(rig.sign(&account), &user), (rig.sign(account.revise()), &user), (rig.sign(&deleted), &deleted.user())]
    {
        answer(&mut service, &jwt).await;
        for server in &rig.nats.servers {
            eventually("the served JWT is back", async || !server.admits(user).await).await;
        }
    }
    answer(&mut service, &rig.sign(&new)).await;

    rig.api.wait_until_delivered(&new.id).await;
    rig.nats.assert_admits(&new.user()).await;
    let path = format!("/v1/accounts/{}", account.id);
    rig.api
        .get_when(&path, |stored| stored["claims"]["nats"]["description"] == account.claims["nats"]["description"])
        .await;
    assert_eq!(rig.api.account(&deleted.id).await["state"], "deleted");
}

on!(a_direct_push_of_an_older_jwt_is_stale: one_url, one_full);
async fn a_direct_push_of_an_older_jwt_is_stale(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    let (user, older) = (account.user(), rig.sign(&account));
    rig.push(account.revise_revoking(&user)).await.delivered();

    answer(&mut rig.nats[0].connect(&rig.nats.operator.system.user()).await, &older).await;

    eventually("it is refused", async || rig.api.trail(&account.id).await.contains(&"push stale".into())).await;
    rig.api.wait_until_delivered(&account.id).await;
    assert_eq!(substance_of(&rig.stored(&account.id).await), substance_of(&rig.sign(&account)));
    rig.nats.assert_refuses(&user).await;
}

on!(an_older_jwt_on_an_accounts_own_subject_is_undone_without_waiting_for_the_audit: one_url, three_full);
async fn an_older_jwt_on_an_accounts_own_subject_is_undone_without_waiting_for_the_audit(setup: Setup) {
    let rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let user = account.user();
    rig.api.revoke(&account.id, &user.id).await.delivered();

    rig.nats.push_directly(&account.id, &rig.sign(&account)).await;

    let pushes = async || rig.api.trail(&account.id).await.iter().filter(|entry| *entry == "push delivered").count();
    eventually("it is noticed", async || pushes().await == 2).await;
    rig.nats.assert_refuses(&user).await;
}

on!(what_nats_auth_pushes_to_an_accounts_own_subject_is_stored: one_url, one_cache);
async fn what_nats_auth_pushes_to_an_accounts_own_subject_is_stored(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let (mut known, mut patched, new) =
        (rig.account("known").await, rig.account("patched").await, Account::named("new"));
    let (ours, theirs, also_theirs) = (known.user(), known.user(), patched.user());
    rig.api.revoke(&known.id, &ours.id).await.delivered();
    rig.api.patch(&patched.id, json!({"nats": {"limits": {"conn": 7}}})).await.delivered();
    rig.nats.assert_admits(&theirs).await;

    // The second is older than the patch, so only its revocation can be kept.
    for account in [&*known.revise_revoking(&theirs), patched.revise_revoking(&also_theirs), &new] {
        rig.nats.push_directly(&account.id, &rig.sign(account)).await;
    }

    for (id, user) in [(&known.id, &theirs), (&patched.id, &also_theirs)] {
        rig.api.get_when(&format!("/v1/accounts/{id}/revocations"), |all| all.to_string().contains(&user.id)).await;
    }
    rig.api.wait_until_delivered(&new.id).await;
    rig.status_when(|status| status["undelivered_accounts"] == 0).await;
    rig.restart_servers().await;
    for user in [&ours, &theirs, &also_theirs] {
        rig.nats.assert_refuses(user).await;
    }
    rig.nats.assert_admits(&new.user()).await;
    assert_eq!(rig.api.account(&patched.id).await["claims"]["nats"]["limits"]["conn"], 7);
}

on!(nsc_can_pull_under_a_url_resolver_and_cannot_prune: one_url);
async fn nsc_can_pull_under_a_url_resolver_and_cannot_prune(setup: Setup) {
    let rig = Rig::start(setup).await;
    let (account, system) = (rig.account("orders").await, &rig.nats.operator.system);
    let mut nsc = rig.nats[0].connect(&system.user()).await;
    let mut body_of = async |subject: &str| {
        let inbox = nsc.ask(subject, "").await;
        nsc.receive(&inbox).await.body
    };
    assert_eq!(body_of(&format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.LOOKUP", account.id)).await, rig.sign(&account));
    assert_eq!(body_of(&format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.LOOKUP", Key::account().public())).await, "");

    let inbox = nsc.ask(PACK, "").await;
    let mut pulled = vec![nsc.receive(&inbox).await.body, nsc.receive(&inbox).await.body];
    let mut expected = [&account, system].map(|account| format!("{}|{}", account.id, rig.sign(account)));
    pulled.sort();
    expected.sort();
    assert_eq!(pulled, expected);
    assert_eq!(nsc.receive(&inbox).await.body, "");
    for subject in ["$SYS.REQ.CLAIMS.LIST", "$SYS.REQ.CLAIMS.DELETE"] {
        assert_eq!(nsc.request(subject, "").await, Value::Null, "{subject}");
    }
}

on!(a_revocation_holds_for_an_account_that_a_cache_has_only_on_disk: one_cache, three_cache);
async fn a_revocation_holds_for_an_account_that_a_cache_has_only_on_disk(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let account = rig.account("orders").await;
    let user = account.user();
    rig.nats.assert_admits(&user).await;
    rig.restart_servers().await;
    for server in &rig.nats.servers {
        assert!(server.jwt_file(&account.id).exists());
    }

    rig.api.revoke(&account.id, &user.id).await.delivered();

    // Without claimward, so that only the files can have refused.
    rig.ward.stop().await;
    rig.nats.restart().await;
    rig.nats.assert_admits(&account.user()).await;
    rig.nats.assert_refuses(&user).await;
}

on!(a_first_push_replaces_what_a_cache_has_from_before_claimward: one_cache);
async fn a_first_push_replaces_what_a_cache_has_from_before_claimward(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let mut account = Account::named("orders");
    let user = account.user();
    std::fs::create_dir_all(rig.nats[0].path("jwt")).unwrap();
    std::fs::write(rig.nats[0].jwt_file(&account.id), rig.sign(&account)).unwrap();
    rig.up().await;

    rig.push(account.revise_revoking(&user)).await.delivered();

    rig.nats.assert_refuses(&user).await;
}

on!(with_a_server_absent_the_other_caches_still_get_a_revocation: three_cache);
async fn with_a_server_absent_the_other_caches_still_get_a_revocation(setup: Setup) {
    let mut rig = Rig::start(setup.impatient()).await;
    let account = rig.account("orders").await;
    let user = account.user();
    rig.nats.assert_admits(&user).await;
    rig.restart_servers().await;
    rig.nats.servers[2].kill();
    rig.status_when(|status| status["absent"] == json!(["main-2"]) && status["writable"] == true).await;

    rig.api.revoke(&account.id, &user.id).await.problem(503, "undelivered");

    rig.nats.assert_refuses(&user).await;
}

on!(a_jwt_that_was_pulled_during_a_suspension_does_not_bring_it_back: one_full, one_cache);
async fn a_jwt_that_was_pulled_during_a_suspension_does_not_bring_it_back(setup: Setup) {
    let rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    rig.nats.assert_admits(&account.user()).await;
    rig.api.suspend(&account.id).await.delivered();
    account.claims = claims_of(&rig.stored(&account.id).await);
    rig.api.resume(&account.id).await.delivered();

    account.claims["iat"] = json!(now() + 60);
    rig.nats.push_directly(&account.id, &rig.sign(&account)).await;

    eventually("it is undone", async || rig.api.trail(&account.id).await.contains(&"repair delivered".into())).await;
    assert_eq!(rig.api.account(&account.id).await["state"], "active");
    rig.nats.assert_admits(&account.user()).await;
}
