//! `init` and `dev` with `--mode config`.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use rustix::process::Signal;

use crate::{callout::harness::*, doctor::report::Report};

on!(both init_writes_files_whose_permissions_are_enough_for_everything: one_config);
async fn init_writes_files_whose_permissions_are_enough_for_everything(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let said =
        Finished::run(rig.set_up("init").args(["--mode", "config"]).arg(rig.folder.path("site"))).await.succeeded();
    for name in ["sys.nk", "auth.nk", "issuer.nk", "xkey.nk", "admin.token"].map(|name| format!("site/{name}")) {
        assert_eq!(fs::metadata(rig.folder.path(&name)).unwrap().permissions().mode() & 0o777, 0o600, "{name}");
        let secret = rig.folder.read(&name);
        assert!(!said.contains(secret.trim()) && !rig.folder.read("site/auth.conf").contains(secret.trim()), "{name}");
    }
    rig.folder.write("site/claimward.toml", with_patience(&rig.folder.read("site/claimward.toml")));
    let patient = rig.folder.read("site/auth.conf").replace("\nauthorization {", "\nauthorization {\n  timeout: 20");
    rig.folder.write("site/auth.conf", patient);
    let config = rig.folder.path("site/claimward.toml");
    let mut server = Command::new(setup.version.binary());
    rig.nats[0].process.spawn(server.args(["-c", "nats-server.conf"]).current_dir(rig.folder.path("site")));
    eventually("the server is ready", async || rig.nats[0].process.log().contains("Server is ready")).await;
    rig.ward.start_as(Ward::command().args(["serve", "--config"]).arg(&config)).await;
    let api = rig.api.with_token(rig.folder.read("site/admin.token").trim());
    api.cluster_when("main", |status| status["writable"] == true && status["callout"]["connected"] == true).await;

    let (key, anybody) = (Key::user(), Credential::of(json!({})));
    api.put_role("APP", "all", json!({})).await.delivered();
    let login = json!({"account": "APP", "nkey": key.public(), "role": "all", "max_connections": 1});
    api.send("PUT", "/v1/logins/device", login).await.delivered();
    let mut guest = anybody.clone().signed_by(&key).enter(&rig.nats[0]).await;
    guest.assert_hears_itself("orders").await;
    assert!(anybody.attempt(&rig.nats[0]).await.is_err());
    assert_eq!(list(&api.get("/v1/connections?account=APP").await.ok()["connections"]).len(), 1);
    assert_eq!(api.get("/v1/denials").await.ok()["warnings"], json!([]));
    api.delete("/v1/logins/device").await.delivered();
    assert_all_gone(&mut [guest]).await;
    let report = Report::of(Ward::command().args(["doctor", "--config"]).arg(&config)).await;
    report.is_sound().has("ok", "callout", "this callout").has("ok", "system_permissions", "");
    assert!(!rig.nats[0].process.log().contains("Violation"), "a user lacks a permission");
    assert!(!rig.ward.process.log().contains("ERROR"), "{}", rig.ward.process.log());
}

on!(dev_ends_with_a_client_logged_in_and_can_run_again: one_config);
async fn dev_ends_with_a_client_logged_in_and_can_run_again(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let dev = |rig: &Rig| {
        let mut command = rig.set_up("dev");
        command.args(["--mode", "config", "--dir"]).arg(rig.folder.path("site"));
        command
    };
    Finished::run(dev(&rig).arg("--once")).await.succeeded();

    let mut command = dev(&rig);
    rig.ward.process.spawn_group(&mut command);

    eventually("the demonstration is over", async || {
        rig.ward.process.assert_running();
        rig.ward.process.log().contains("Ctrl-C")
    })
    .await;
    let api = rig.api.with_token(rig.folder.read("site/admin.token").trim());
    assert_eq!(column(&api.get("/v1/connections?account=APP").await.ok()["connections"], "identity"), ["demo"]);
    let password = rig.folder.read("site/demo.password");
    Credential::of(json!({"user": "demo", "pass": password.trim()})).enter(&rig.nats[0]).await;
    rig.ward.process.signal(Signal::INT);
    assert_eq!(rig.ward.process.exit().await.code(), Some(0));
}
