//! `claimward connect`. The tutorial's test has the way that works.

use crate::rig::*;

#[tokio::test]
async fn a_failure_says_what_to_do_and_shows_no_secret() {
    let mut rig = Rig::start(Setup::plain()).await;
    let tenant = rig.api.tenant("orders").await;
    let listener = rig.api.user_with(&tenant.id, json!({"permissions": {"pub": {"deny": [">"]}}})).await;
    rig.folder.write("app.creds", listener.creds().replace('\n', "\r\n"));
    rig.folder.write("notes.txt", "hunter2");
    let connect = format!("connect --server {} --creds", rig.nats.url());

    rig.cli(&format!("{connect} app.creds")).await.prints(&["Connected to main-0"]);
    rig.cli(&format!("{connect} app.creds --echo a")).await.exits(1, "Violation for Publish to \"a\"");
    let wrong_file = rig.cli(&format!("{connect} notes.txt")).await.exits(1, "give a creds file");
    let in_url = rig.cli("connect --creds app.creds --server nats://a:hunter2@127.0.0.1:1").await.exits(2, "--server");
    assert!(!wrong_file.stderr.contains("hunter2") && !in_url.stderr.contains("hunter2"));
    rig.cli("connect").await.exits(2, "--creds");
    rig.nats.stop().await;
    rig.cli(&format!("{connect} app.creds")).await.exits(1, "that nats-server runs");
}
