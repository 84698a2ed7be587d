//! `claimward clusters`.

use crate::rig::*;

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn an_absent_server_is_named_and_can_be_forgotten() {
    let mut rig = Rig::start(Setup::three_url(Version::Newest)).await;
    let account = rig.account("orders").await;
    rig.cli("clusters list").await.prints(&["main", "ready"]);
    rig.cli("clusters status").await.prints(&["main-0", "main-1", "main-2"]);
    rig.nats[2].kill();
    rig.status_when(|status| status["absent"] == json!(["main-2"])).await;

    let ran = rig.cli("accounts suspend orders --json").await;
    let ran = ran.exits(1, "503 undelivered").exits(1, "main-2 is absent").exits(1, "is stored");
    assert_eq!(serde_json::from_str::<Value>(&ran.stdout).unwrap()["account"], account.id);
    rig.cli("clusters status --watch --timeout 5s").await.exits(1, "1 undelivered");

    rig.cli("clusters forget main main-1").await.exits(1, "server_present");
    assert_eq!(rig.cli("clusters forget main main-2 --json").await.json()["absent"], json!([]));
    rig.cli("clusters status main --watch").await.ok();
}

#[tokio::test]
async fn a_watch_follows_a_rotation_across_a_restart() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest)).await;
    rig.account("orders").await;
    rig.nats.operator.rotate();
    rig.nats.write_files();
    rig.status_when(|status| status["state"] == "rotation_waiting").await;
    let mut watch = Process::named(&rig.folder, "watch");

    watch.spawn(&mut rig.client("clusters status --watch"));
    let waiting = "0 of 2 accounts have the new key; waiting for main-0";
    eventually("it shows who is waited for", async || watch.log().contains(waiting)).await;
    rig.ward.stop().await;
    eventually("it misses claimward", async || watch.log().contains("waiting for claimward: no answer")).await;
    rig.ward.start().await;
    rig.nats.restart().await;

    assert_eq!(watch.exit().await.code(), Some(0));
    assert!(watch.log().contains("ready; 2 of 2"), "{}", watch.log());
    assert_eq!(rig.cli("clusters status --watch --json").await.json()["rotation"]["old_key_removable"], true);
}

#[tokio::test]
async fn a_move_needs_consent_and_its_code() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let mut second = Cluster::new(&rig.folder, "second", rig.nats.setup, rig.nats.operator.clone(), String::new());
    second.start().await;
    let user = rig.account("orders").await.user();
    let order = "clusters move main --old-cluster lock-out";
    rig.cli(order).await.exits(1, "no move is pending");
    Change::ByReload.apply(&mut rig, |rig| rig.set("url", &second.url())).await;
    let status = rig.status_when(|status| status["move"]["evidence"] == "different_cluster").await;
    let code = text(&status["move"]["code"]);
    rig.cli("clusters status").await.prints(&["move_pending", code]);

    rig.cli(order).await.exits(2, &second.url());
    rig.cli(&format!("{order} --yes")).await.exits(2, "--code");
    rig.cli(&format!("{order} --code {code}")).await.exits(2, "--yes");
    rig.cli(&format!("{order} --yes --code other")).await.exits(1, "wrong_code");
    rig.cli(&format!("{order} --yes --code {code}")).await.ok();

    eventually("the user works on the new cluster", async || second[0].admits(&user).await).await;
    rig.nats.assert_refuses(&user).await;
}
