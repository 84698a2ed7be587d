//! Sealed seeds: a wrong or missing master key, and changing it.

use crate::rig::*;

#[tokio::test]
async fn a_wrong_or_missing_master_key_fails_only_what_needs_it() {
    let mut rig = Rig::start(Setup::one_full(Version::Newest)).await;
    let tenant = rig.api.tenant("orders").await;
    let users = [rig.api.new_user(&tenant.id).await, rig.api.new_user(&tenant.id).await];
    let faults: [fn(&mut Rig); 2] =
        [|rig| rig.folder.write("master.key", OTHER_KEY), |rig| rig.ward.unset("", "master_key_file")];

    for (fault, user) in faults.into_iter().zip(&users) {
        let logged = rig.ward.process.log().len();
        Change::WhileDown.apply(&mut rig, fault).await;
        rig.settle().await;

        assert!(rig.ward.process.log()[logged..].contains("master key"));
        assert_mentions(&rig.api.cluster("main").await["warnings"], "master key");
        rig.api.issue(&tenant.id, json!({})).await.problem(409, "no_master_key");
        rig.api.create(json!({"name": "new", "user": {}})).await.problem(409, "no_master_key");
        rig.api.revoke(&tenant.id, &user.id).await.delivered();
        rig.nats.assert_refuses(user).await;
        rig.nats.assert_admits(&tenant.user).await;
        rig.ward.served(&tenant.id).await;
        rig.account(&format!("pushed after {}", user.id)).await;
    }

    rig.folder.write("master.key", MASTER_KEY);
    rig.ward.config["master_key_file"] = json!("master.key");
    rig.restart_ward().await;
    rig.nats.assert_admits(&rig.api.new_user(&tenant.id).await).await;
}

#[tokio::test]
async fn rekey_moves_every_sealed_secret_to_the_new_key() {
    let mut rig = Rig::start(Setup::plain()).await;
    let body = json!({"name": "orders", "user": {}});
    let created = Reply::to(rig.api.creation("key", &body)).await;
    let (tenant, pushed) = (Tenant::of(&created), rig.account("pushed").await);
    let earlier = rig.api.new_user(&pushed.id).await;
    rekey(&rig).await.failed();
    rig.ward.stop().await;

    let said = rekey(&rig).await.succeeded();

    assert!(!said.contains(rig.folder.read("new.key").trim()));
    rig.ward.start().await;
    rig.api.issue(&tenant.id, json!({})).await.problem(409, "no_master_key");
    rig.ward.config["master_key_file"] = json!("new.key");
    rig.restart_ward().await;
    rig.nats.assert_admits(&rig.api.new_user(&tenant.id).await).await;
    rig.nats.assert_admits(&rig.api.new_user(&pushed.id).await).await;
    rig.nats.assert_admits(&earlier).await;
    assert_eq!(Reply::to(rig.api.creation("key", &body)).await.created(), created.json);
}

/// It makes the key file and then one commit, so a crash leaves the file alone, or both.
#[tokio::test]
async fn rekey_can_be_run_again_from_either_side_of_its_commit() {
    let mut rig = Rig::start(Setup::plain()).await;
    let tenant = rig.api.tenant("orders").await;
    rig.ward.stop().await;
    rig.folder.write("new.key", OTHER_KEY);

    assert!(rekey(&rig).await.succeeded().contains("were sealed with the new key"));
    assert!(rekey(&rig).await.succeeded().contains("sealed with this key already"));

    assert_eq!(rig.folder.read("new.key"), OTHER_KEY);
    rig.ward.config["master_key_file"] = json!("new.key");
    rig.ward.start().await;
    rig.settle().await;
    rig.nats.assert_admits(&rig.api.new_user(&tenant.id).await).await;
}

#[tokio::test]
async fn rekey_from_a_wrong_key_changes_nothing() {
    let mut rig = Rig::start(Setup::plain()).await;
    let tenant = rig.api.tenant("orders").await;
    rig.ward.stop().await;
    rig.folder.write("master.key", OTHER_KEY);

    assert!(rekey(&rig).await.failed().contains("master key"));

    rig.folder.write("master.key", MASTER_KEY);
    rig.ward.start().await;
    rig.settle().await;
    rig.nats.assert_admits(&rig.api.new_user(&tenant.id).await).await;
}

async fn rekey(rig: &Rig) -> Finished {
    let mut command = rig.ward.configured("rekey");
    Finished::run(command.arg("--new-key-file").arg(rig.folder.path("new.key"))).await
}

const OTHER_KEY: &str = "1d3f5a7c9e0b2d4f6a8c1e3b5d7f9a0c2e4b6d8f1a8f3a1c5e7b9d0f2a4c6e8b";
