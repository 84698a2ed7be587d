//! Importing into a running claimward.

use super::{assert_says, save};
use crate::rig::*;

async fn import(rig: &Rig, port: &Port, token: &str, flags: &[&str]) -> Finished {
    rig.folder.write("import.token", format!("\u{FEFF}{token}\r\n"));
    let mut command = Ward::command();
    command.args(["import", "in", "--url", &format!("http://{}/", port.address())]).args(flags);
    Finished::run(command.env("CLAIMWARD_API_TOKEN_FILE", "import.token").current_dir(rig.folder.path(""))).await
}

#[tokio::test]
async fn accounts_are_delivered_and_older_ones_skipped() {
    let rig = Rig::start(Setup::plain()).await;
    let (new, mut older, deleted) = (Account::named("new"), Account::named("older"), rig.account("deleted").await);
    for account in [&new, &older, &deleted] {
        save(&rig, "in", account);
    }
    rig.push(older.revise()).await.delivered();
    rig.api.delete_account(&deleted.id).await.delivered();

    assert_says(&import(&rig, &rig.ward.api_port, ADMIN_TOKEN, &["--dry-run"]).await.succeeded(), "dry run");
    rig.api.get(&format!("/v1/accounts/{}", new.id)).await.has_status(404);
    assert_says(&import(&rig, &rig.ward.api_port, ADMIN_TOKEN, &[]).await.succeeded(), "1 delivered, 2 skipped");
    rig.nats.assert_admits(&new.user()).await;
    rig.nats.assert_refuses(&deleted.user()).await;
}

#[tokio::test]
async fn only_a_200_counts() {
    let mut rig = Rig::prepare(Setup::plain().impatient());
    save(&rig, "in", &Account::named("a"));
    rig.ward.start().await;

    let undelivered = import(&rig, &rig.ward.api_port, ADMIN_TOKEN, &[]).await.failed();
    assert_says(&undelivered, "0 delivered, 0 skipped, 1 failed");
    assert_says(&undelivered, "stored, but NOT delivered");
    let refused = import(&rig, &rig.ward.api_port, "another-token-0123456789", &[]).await.failed();
    assert_says(&refused, "unauthenticated");
    assert!(!refused.contains("another-token"), "{refused}");
    assert_says(&import(&rig, &rig.ward.ops_port, ADMIN_TOKEN, &[]).await.failed(), "check --url");
}
