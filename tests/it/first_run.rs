//! `claimward init` and `claimward dev`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;

use crate::rig::*;

on!(init_writes_files_that_work_together_for_everything: one_url);
async fn init_writes_files_that_work_together_for_everything(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    Finished::run(rig.set_up("init").arg(rig.folder.path("site"))).await.succeeded();
    let mut serve = Ward::command();
    serve.args(["serve", "--config"]).arg(rig.folder.path("site/claimward.toml"));
    rig.ward.start_as(&mut serve).await;
    let mut server = Command::new(setup.version.binary());
    server.args(["-c", "nats-server.conf"]).current_dir(rig.folder.path("site"));
    rig.nats[0].process.spawn(&mut server);
    eventually("writes are possible", async || rig.ward.ops.answers("/readyz/writes").await).await;
    let api = rig.api.with_token(rig.folder.read("site/admin.token").trim());

    let claims = json!({"nats": {"limits": {"disk_storage": MIB, "streams": -1, "consumer": -1}}});
    let tenant = Tenant::of(&api.create(json!({"name": "orders", "claims": claims, "user": {}})).await);
    let mut client = rig.nats[0].connect(&tenant.user).await;
    client.create_stream("ORDERS", "orders.>", 1).await;
    client.store("orders.new", "one").await;
    let unrevoked = api.account(&tenant.id).await["jwt"].take();
    api.revoke(&tenant.id, &tenant.user.id).await.delivered();
    client.assert_dropped().await;

    // Drift, which the audit after a restart must be allowed to find and repair.
    rig.ward.stop().await;
    let mut system = rig.nats[0].connect(&User::from_creds(&rig.folder.read("site/sys.creds"))).await;
    system.publish(&format!("$SYS.REQ.ACCOUNT.{}.CLAIMS.UPDATE", tenant.id), text(&unrevoked)).await;
    eventually("the server has drifted", async || rig.nats[0].admits(&tenant.user).await).await;
    rig.ward.start_as(&mut serve).await;
    eventually("the drift is repaired", async || !rig.nats[0].admits(&tenant.user).await).await;

    api.purge(&tenant.id).await.delivered();
    assert!(!rig.nats[0].process.log().contains("Violation"), "the system user lacks a permission");
    system.publish("$SYS.REQ.SERVER.ANY.RELOAD", "").await;
    assert!(system.was_denied("$SYS.REQ.SERVER.ANY.RELOAD").await);
}

#[tokio::test]
async fn init_keeps_secrets_private_and_identities_apart() {
    let rig = Rig::prepare(Setup::plain());

    let said = Finished::run(rig.set_up("init").arg(rig.folder.path("site"))).await.succeeded();

    let offline = ["offline/operator-identity.nk", "offline/system-account.nk"];
    for name in ["operator.nk", "sys.creds", "master.key", "admin.token"].iter().chain(&offline) {
        let name = format!("site/{name}");
        assert_eq!(fs::metadata(rig.folder.path(&name)).unwrap().permissions().mode() & 0o777, 0o600, "{name}");
        assert!(!said.contains(rig.folder.read(&name).trim()), "{name} was printed");
    }
    let operator = claims_of(rig.folder.read("site/operator.jwt").trim());
    let public = |name: &str| Key::from_seed(rig.folder.read(&format!("site/{name}")).trim()).public();
    assert_eq!(operator["sub"], public(offline[0]));
    assert_eq!(operator["nats"]["system_account"], public(offline[1]));
    assert_eq!(operator["nats"]["signing_keys"], json!([public("operator.nk")]));
    assert_eq!(operator["nats"]["strict_signing_key_usage"], true);
}

#[tokio::test]
async fn init_never_overwrites() {
    let rig = Rig::prepare(Setup::plain());
    rig.folder.write("site/master.key", "precious");

    let said = Finished::run(rig.set_up("init").arg(rig.folder.path("site"))).await.failed();

    assert!(said.contains("master.key"), "{said}");
    assert_eq!(rig.folder.read("site/master.key"), "precious");
    assert_eq!(files_under(&rig.folder.path("site")).len(), 1);
}

on!(dev_shows_a_message_and_a_revocation_and_can_run_again: one_url);
async fn dev_shows_a_message_and_a_revocation_and_can_run_again(setup: Setup) {
    let rig = Rig::prepare(setup);

    for _ in 0..2 {
        let said = Finished::run(dev(&rig).arg("--once")).await.succeeded();
        for part in ["delivered", "received", "revoked"] {
            assert!(said.contains(part), "no {part:?} in: {said}");
        }
        assert_server_is_gone(&rig).await;
    }
}

#[tokio::test]
async fn dev_keeps_running_until_it_is_interrupted() {
    let mut rig = Rig::prepare(Setup::plain());
    let mut command = dev(&rig);
    rig.ward.process.spawn_group(&mut command);
    eventually("the demonstration is over", async || {
        rig.ward.process.assert_running();
        rig.ward.process.log().contains("revoked")
    })
    .await;

    let api = rig.api.with_token(rig.folder.read("site/admin.token").trim());
    rig.nats[0].connect(&api.tenant("mine").await.user).await;
    rig.ward.process.signal(Signal::INT);

    assert_eq!(rig.ward.process.exit().await.code(), Some(0));
    assert_server_is_gone(&rig).await;
}

async fn assert_server_is_gone(rig: &Rig) {
    let address = rig.nats[0].port.address();
    eventually("the server has ended", async || std::net::TcpListener::bind(&address).is_ok()).await;
}

fn dev(rig: &Rig) -> Command {
    let mut command = rig.set_up("dev");
    command.arg("--dir").arg(rig.folder.path("site"));
    command
}
