//! Faults of the callout account.

use super::report::*;
use crate::rig::*;

#[tokio::test]
async fn the_served_callout_account_is_judged_and_else_the_preloaded_one() {
    let (mut rig, mut account, _) = with_callout();
    Report::on(&rig).await.has("ok", "callout_account", "preload").has("ok", "callout_permissions", "");

    rig.up().await;
    Report::on(&rig).await.is_sound().has("ok", "callout_account", "serves");

    account.claims["nats"]["exports"] = json!([{"subject": "$SYS.REQ.>", "type": "service"}]);
    rig.push(account.revise()).await.delivered();
    Report::on(&rig).await.has("fail", "callout_account", "export");
}

#[tokio::test]
async fn a_callout_that_cannot_work_is_a_fault_before_the_first_start() {
    let (rig, mut account, responder) = with_callout();
    account.claims["nats"]["authorization"]["auth_users"] = json!([Key::user().public()]);
    account.claims["exp"] = json!(now() - 60);
    rig.folder.write("callout.jwt", rig.sign(&account));
    let muted = edited(&responder, &account.signer, |user| {
        user["nats"]["pub"] = json!({"deny": [">"]});
        user["exp"] = json!(now() - 60);
    });
    rig.folder.write("callout.creds", muted.creds());

    let report = Report::on(&rig).await;

    report.has("fail", "callout_account", "auth_users").has("fail", "callout_permissions", "$SYS._INBOX.>");
    report.has("fail", "callout_account", "expired").has("fail", "callout_credentials", "expired");
    report.has("ok", "secret_file", "callout.creds").has("ok", "secret_file", "callout.nk");
}

#[tokio::test]
async fn a_callout_account_that_is_nowhere_to_be_had_never_passes() {
    let (mut rig, ..) = with_callout();
    rig.ward.config["clusters"]["main"]["preload"].as_array_mut().unwrap().pop();
    Report::on(&rig).await.has("unchecked", "callout_account", "not in preload");

    rig.ward.start().await;
    Report::on(&rig).await.has("fail", "callout_account", "does not have");
}

/// Returns the callout account and the user that claimward answers as. Nothing is started.
fn with_callout() -> (Rig, Account, User) {
    let (mut rig, mut account) = (Rig::prepare(Setup::plain()), Account::named("CALLOUT"));
    let responder = account.user();
    account.claims["nats"]["authorization"] = json!({"auth_users": [responder.id], "allowed_accounts": ["*"]});
    rig.folder.write("callout.jwt", rig.sign(&account));
    rig.folder.write("callout.creds", responder.creds());
    rig.folder.write("callout.nk", account.signer.seed());
    let cluster = &mut rig.ward.config["clusters"]["main"];
    cluster["preload"].as_array_mut().unwrap().push(json!("callout.jwt"));
    cluster["callout"] = json!({"creds_file": "callout.creds", "issuer_seed_file": "callout.nk"});
    (rig, account, responder)
}
