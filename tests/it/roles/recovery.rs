//! Roles and shares among replicas, and after a store has gone back in time.

use std::fs;

use super::allowing;
use crate::{replicas::pods::*, shares::*};

on!(every_replica_has_the_roles_and_shares_of_the_others: three_url);
async fn every_replica_has_the_roles_and_shares_of_the_others(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    let (shop, bank) = (pods.apis[0].tenant("shop").await, pods.apis[1].tenant("bank").await);
    // As the last release made it.
    let mut log = pods.log_client().await;
    let mut config = log.jetstream(&format!("$JS.API.STREAM.INFO.{STREAM}"), "").await["config"].take();
    assert!(config.to_string().contains(r#"\"format\":2"#), "{config}");
    config = serde_json::from_str(&config.to_string().replace(r#"\"format\":2"#, r#"\"format\":1"#)).unwrap();
    log.jetstream(&format!("$JS.API.STREAM.UPDATE.{STREAM}"), &config.to_string()).await;
    pods.wards[0].stop().await;
    pods.launch_replica(0).await;
    pods.settle().await;

    insist(async || pods.apis[0].put_role(&shop.id, "clerk", allowing(&["a"])).await).await.delivered();
    let info = log.jetstream(&format!("$JS.API.STREAM.INFO.{STREAM}"), "").await;
    assert!(info.to_string().contains(r#"\"format\":2"#), "{info}");
    let user = pods.apis[1].user_with(&shop.id, json!({"role": "clerk"})).await;
    let mut clients = pods.nats.connect_everywhere(&user).await;
    insist(async || pods.apis[2].put_role(&shop.id, "clerk", allowing(&["b"])).await).await.delivered();
    for (client, server) in clients.iter_mut().zip(pods.nats.running()) {
        assert!(!client.is_open().await && !server.connect(&user).await.may_publish("a").await);
    }

    insist(async || pods.apis[1].share("news", &shop.id, &bank.id, stream("news")).await).await.delivered();
    for server in pods.nats.running() {
        assert!(flows(server, &shop.user, &bank.user, "news").await);
    }
    assert_eq!(pods.apis[0].get("/v1/shares/news").await.ok()["state"], "active");
    insist(async || pods.apis[2].delete("/v1/shares/news").await).await.delivered();
    for server in pods.nats.running() {
        assert!(!flows(server, &shop.user, &bank.user, "news").await);
    }
    pods.wait_until_equal().await;
}

#[derive(Clone, Copy, PartialEq)]
enum Loss {
    Restore,
    CopiedBackup,
    EmptyFolder,
}

async fn nothing_comes_back_after(loss: Loss) {
    let mut rig = Rig::start(Setup::plain()).await;
    let (shop, bank) = (rig.api.tenant("shop").await, rig.api.tenant("bank").await);
    let mut users = Vec::new();
    for role in ["narrowed", "deleted"] {
        rig.api.put_role(&shop.id, role, allowing(&["a", "b"])).await.delivered();
        users.push(rig.api.user_with(&shop.id, json!({"role": role})).await);
    }
    for name in ["kept", "withdrawn"] {
        rig.api.share(name, &shop.id, &bank.id, stream(name)).await.delivered();
    }
    let backup = rig.folder.path("backup");
    Finished::run(rig.ward.configured("backup").arg(&backup)).await.succeeded();
    rig.api.put_role(&shop.id, "narrowed", allowing(&["a"])).await.delivered();
    rig.api.delete(&format!("/v1/accounts/{}/roles/deleted?force=true", shop.id)).await.delivered();
    rig.api.put_role(&shop.id, "later", allowing(&["a"])).await.delivered();
    users.push(rig.api.user_with(&shop.id, json!({"role": "later"})).await);
    rig.api.delete("/v1/shares/withdrawn").await.delivered();

    rig.ward.stop().await;
    if loss == Loss::Restore {
        Finished::run(rig.ward.configured("restore").arg(&backup)).await.succeeded();
    } else {
        fs::remove_dir_all(rig.folder.path("data")).unwrap();
        fs::create_dir(rig.folder.path("data")).unwrap();
    }
    if loss == Loss::CopiedBackup {
        fs::copy(&backup, rig.folder.path("data/claimward.db")).unwrap();
    }
    rig.ward.start().await;
    rig.settle().await;

    let roles = format!("/v1/accounts/{}/roles", shop.id);
    rig.api.get_when(&roles, |answer| column(&answer["roles"], "name") == ["later", "narrowed"]).await;
    let is_settled =
        |page: &Value| column(&page["shares"], "name") == ["kept"] && page["shares"][0]["state"] == "active";
    rig.api.get_when("/v1/shares", is_settled).await;
    assert!(flows(&rig.nats[0], &shop.user, &bank.user, "kept").await);
    assert!(!flows(&rig.nats[0], &shop.user, &bank.user, "withdrawn").await);
    assert!(!rig.nats[0].connect(&users[0]).await.may_publish("b").await);
    rig.nats.assert_refuses(&users[1]).await;

    rig.api.put_role(&shop.id, "later", allowing(&["b"])).await.delivered();
    for user in [&users[2], &rig.api.user_with(&shop.id, json!({"role": "later"})).await] {
        let mut client = rig.nats[0].connect(user).await;
        assert!(client.may_publish("b").await && !client.may_publish("a").await);
    }
    rig.api.delete("/v1/shares/kept").await.delivered();
    assert!(!flows(&rig.nats[0], &shop.user, &bank.user, "kept").await);
}

#[tokio::test]
async fn a_later_push_and_a_dropped_revocation_hide_nothing_from_a_restore() {
    let mut rig = Rig::start(Setup::plain()).await;
    let (mut shop, mut bank, mall) =
        (rig.account("shop").await, rig.account("bank").await, rig.api.tenant("mall").await);
    rig.api.put_role(&shop.id, "clerk", json!({})).await.delivered();
    let clerk = rig.api.user_with(&shop.id, json!({"role": "clerk"})).await;
    rig.api.share("news", &shop.id, &bank.id, stream("news")).await.delivered();
    let backup = rig.folder.path("backup");
    Finished::run(rig.ward.configured("backup").arg(&backup)).await.succeeded();
    rig.api.delete("/v1/shares/news").await.delivered();
    rig.api.delete(&format!("/v1/accounts/{}/roles/clerk?force=true", shop.id)).await.delivered();
    for account in [&mut shop, &mut bank] {
        account.revise().claims["iat"] = json!(now() + 60);
        rig.push(account).await.delivered();
    }
    rig.api.revoke(&mall.id, &mall.user.id).await.delivered();
    rig.api.rotate_key(&mall.id, json!({"grace": "0s"})).await.delivered();
    rig.api.get_when(&format!("/v1/accounts/{}/revocations", mall.id), |it| it["revocations"] == json!([])).await;
    rig.nats.assert_refuses(&mall.user).await;
    rig.api.wait_until_delivered(&mall.id).await;

    rig.ward.stop().await;
    fs::remove_dir_all(rig.folder.path("data")).unwrap();
    Finished::run(rig.ward.configured("restore").arg(&backup)).await.succeeded();
    rig.ward.start().await;
    rig.settle().await;
    rig.api.get_when("/v1/shares", |page| page["shares"] == json!([])).await;
    rig.nats.assert_refuses(&clerk).await;
    assert!(!flows(&rig.nats[0], &shop.user(), &bank.user(), "news").await);
    let warnings = rig.api.rotate_key(&mall.id, json!({"grace": "0s"})).await.delivered()["warnings"].take();
    assert_mentions(&warnings, "own claims stay");
    rig.api.reissue(&mall.id, &mall.user, json!({})).await.problem(409, "cannot_reissue");
}

#[tokio::test]
async fn a_restore_brings_back_no_role_or_share() {
    nothing_comes_back_after(Loss::Restore).await;
}

#[tokio::test]
async fn a_copied_backup_takes_roles_and_shares_from_the_servers() {
    nothing_comes_back_after(Loss::CopiedBackup).await;
}

#[tokio::test]
async fn an_empty_folder_takes_roles_and_shares_from_the_servers() {
    nothing_comes_back_after(Loss::EmptyFolder).await;
}
