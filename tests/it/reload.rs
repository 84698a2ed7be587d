//! Following changed files, tokens and system credentials.

use std::fs;
use std::os::unix::fs::symlink;

use crate::rig::*;

on!(a_restart_or_reload_with_nothing_changed_signs_and_pushes_nothing: one_url, three_full);
async fn a_restart_or_reload_with_nothing_changed_signs_and_pushes_nothing(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let before = populate(&rig).await;
    let mut pushes = rig.nats.watch_pushes().await;

    // First the same bytes, then the same secrets in other whitespace.
    for (change, padding) in [(Change::WhileDown, ""), (Change::ByReload, "\r\n\n"), (Change::WhileDown, " \n")] {
        let pad = |rig: &mut Rig| {
            for file in ["main/operator.jwt", "main/operator.nk", "main/sys.creds", "master.key"] {
                rig.folder.write(file, rig.folder.read(file) + padding);
            }
        };
        change.apply(&mut rig, pad).await;
        rig.settle().await;

        throughout(A_FEW_POLLS, "nothing is pushed", async || pushes.drain().await.is_empty()).await;
        assert_unsigned(&rig, &before).await;
        let status = rig.api.cluster("main").await;
        assert!(status["rotation"].is_null() && status["reload_error"].is_null(), "{status}");
    }
    let control = rig.account("control").await;
    pushes.receive(&format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.UPDATE", control.id)).await;
}

on!(new_credentials_of_the_same_system_account_change_no_served_byte: one_url);
async fn new_credentials_of_the_same_system_account_change_no_served_byte(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let before = populate(&rig).await;

    for change in [Change::ByReload, Change::WhileDown] {
        let user = rig.nats.operator.system.user();
        change.apply(&mut rig, |rig| rig.folder.write("main/sys.creds", user.creds())).await;

        eventually("claimward connects as the new user alone", async || {
            let connz = rig.nats[0].monitor("/connz?auth=true").await;
            let users: Vec<_> = list(&connz["connections"]).iter().map(|link| &link["authorized_user"]).collect();
            !users.is_empty() && users.iter().all(|name| **name == user.id)
        })
        .await;
        rig.settle().await;
        rig.account("later").await;
        assert_unsigned(&rig, &before).await;
    }
}

on!(a_new_system_account_delivers_every_account_again_and_signs_none: one_full);
async fn a_new_system_account_delivers_every_account_again_and_signs_none(setup: Setup) {
    for change in [Change::ByReload, Change::WhileDown] {
        let mut rig = Rig::start(setup).await;
        let before = populate(&rig).await;
        let former = replace_system_account(&mut rig);
        rig.nats.restart().await;
        let mut pushes = rig.nats.watch_pushes().await;

        change.apply(&mut rig, |rig| rig.nats.write_files()).await;

        for (id, jwt) in before.iter().filter(|(id, _)| *id != former.id) {
            assert_eq!(&pushes.receive(&format!("$SYS.REQ.ACCOUNT.{id}.CLAIMS.UPDATE")).await.body, jwt);
        }
        rig.settle().await;
        rig.status_when(|status| status["system_account"] == rig.nats.operator.system.id).await;
        assert_unsigned(&rig, &before).await;
    }
}

on!(a_new_system_account_is_served_from_preload_and_protected: one_url);
async fn a_new_system_account_is_served_from_preload_and_protected(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let before = populate(&rig).await;
    replace_system_account(&mut rig);
    let system = rig.nats.operator.system.id.clone();

    rig.nats.write_files();
    eventually("the new account is served", async || rig.ward.lookup(&system).await.status == 200).await;
    rig.restart_servers().await;

    rig.nats.assert_admits(&rig.account("later").await.user()).await;
    rig.api.suspend(&system).await.problem(409, "protected_account");
    assert_unsigned(&rig, &before).await;
}

#[tokio::test]
async fn half_a_pair_is_rejected_and_taken_up_when_the_other_half_arrives() {
    let mut rig = Rig::start(Setup::plain()).await;
    let old = rig.nats.operator.rotate();
    let new = rig.nats.operator.signer.clone();

    rig.folder.write("main/operator.nk", new.seed());

    let status = rig.status_when(|status| status["reload_error"].is_string()).await;
    assert_mentions(&status["reload_error"], &new.public());
    assert_eq!(status["signing_key"], old.public());
    rig.ward.wait_for_metric("claimward_config_rejected", &[], 1.0).await;
    rig.nats.assert_admits(&rig.api.tenant("meanwhile").await.user).await;

    rig.folder.write("main/operator.jwt", rig.nats.operator.jwt());

    rig.status_when(|status| status["reload_error"].is_null() && status["rotation"]["to"] == new.public()).await;
    rig.ward.wait_for_metric("claimward_config_rejected", &[], 0.0).await;
}

#[tokio::test]
async fn a_swapped_symlink_is_followed() {
    let mut rig = Rig::prepare(Setup::plain());
    let tokens = ["first-token-of-the-secret", "other-token-of-the-secret"];
    // Kubernetes' layout. The files have one size and one time, so only their content tells them apart.
    for (version, token) in tokens.iter().enumerate() {
        let name = format!("secret/..{version}/token");
        rig.folder.write(&name, token);
        let file = fs::File::options().write(true).open(rig.folder.path(&name)).unwrap();
        file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    }
    symlink("..0", rig.folder.path("secret/..data")).unwrap();
    symlink("..data/token", rig.folder.path("secret/token")).unwrap();
    rig.ward.tokens()[0]["token_file"] = json!("secret/token");
    rig.ward.start().await;
    let [first, second] = tokens.map(|token| rig.api.with_token(token));
    first.get("/v1/accounts").await.ok();

    symlink("..1", rig.folder.path("secret/..next")).unwrap();
    fs::rename(rig.folder.path("secret/..next"), rig.folder.path("secret/..data")).unwrap();

    eventually("the new token is taken", async || second.answers("/v1/accounts").await).await;
    first.get("/v1/accounts").await.problem(401, "unauthenticated");
}

#[tokio::test]
async fn tokens_come_and_go_with_a_reload() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.start().await;

    let reader = rig.ward.add_token("reader", &["read"]);
    rig.ward.reload();
    eventually("the token is taken", async || reader.answers("/v1/accounts").await).await;

    rig.ward.tokens()[1]["scopes"] = json!(["push"]);
    rig.ward.reload();
    eventually("the scope is gone", async || reader.get("/v1/accounts").await.status == 403).await;

    rig.ward.tokens().pop();
    rig.ward.reload();
    eventually("the token is gone", async || reader.get("/v1/accounts").await.status == 401).await;
}

#[tokio::test]
async fn a_rejected_reload_still_removes_a_token_and_adds_none() {
    let mut rig = Rig::prepare(Setup::plain());
    let leaked = rig.ward.add_token("leaked", &["read"]);
    rig.up().await;
    leaked.get("/v1/accounts").await.ok();

    rig.ward.tokens().pop();
    let added = rig.ward.add_token("added", &["read"]);
    rig.set("operator_jwt_file", "missing.jwt");
    rig.ward.reload();

    rig.status_when(|status| status["reload_error"].to_string().contains("missing.jwt")).await;
    eventually("the token is gone", async || leaked.get("/v1/accounts").await.status == 401).await;
    added.get("/v1/accounts").await.problem(401, "unauthenticated");
    rig.account("still working").await;
}

#[tokio::test]
async fn a_file_that_does_not_parse_leaves_the_last_good_configuration() {
    let rig = Rig::start(Setup::plain()).await;

    rig.folder.write("claimward.toml", "[clusters.main");
    rig.ward.process.signal(rustix::process::Signal::HUP);

    rig.status_when(|status| status["reload_error"].is_string()).await;
    rig.account("still working").await;
    rig.ward.reload();
    rig.status_when(|status| status["reload_error"].is_null()).await;
}

/// Makes accounts of each kind, some of them loaded, and returns every account's served JWT.
async fn populate(rig: &Rig) -> Vec<(String, String)> {
    let (by_default, named) = (rig.account("by default").await, Account::named("named"));
    rig.api.push_with(&rig.sign(&named), "?cluster=main").await.delivered();
    rig.api.revoke(&named.id, &Key::user().public()).await.delivered();
    let tenant = rig.api.tenant("created").await;
    for user in [by_default.user(), named.user(), tenant.user] {
        rig.nats.assert_admits(&user).await;
    }
    let mut served = Vec::new();
    for account in rig.api.accounts("cluster=main").await {
        let id = text(&account["account"]);
        rig.api.wait_until_delivered(id).await;
        served.push((id.to_owned(), rig.stored(id).await));
    }
    served
}

async fn assert_unsigned(rig: &Rig, before: &[(String, String)]) {
    for (id, jwt) in before {
        assert_eq!(&rig.stored(id).await, jwt);
    }
}

fn replace_system_account(rig: &mut Rig) -> Account {
    let (operator, system) = (&mut rig.nats.operator, Account::named("SYS2"));
    operator.system_user = system.user();
    std::mem::replace(&mut operator.system, system)
}
