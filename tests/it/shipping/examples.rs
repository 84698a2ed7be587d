//! The provisioning programs in docs/examples outlast a 503, and get the same credentials for the same key.

use std::{ffi::OsString, process::Command};

use super::harness::*;

#[tokio::test]
async fn in_python() {
    let program = in_repository("docs/examples/provision.py");
    provisions(Rig::prepare(Setup::plain()), &["python3".into(), program.into()]).await;
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn in_node_js_from_typescript() {
    let rig = Rig::prepare(Setup::plain());
    let node = node(&rig.folder, "docs/examples/provision.ts").get_program().to_owned();
    rig.folder.write("package.json", r#"{"type": "module"}"#);
    let compile = "node_modules/typescript/bin/tsc --noCheck --module nodenext --target es2022 provision.ts";
    Finished::run(Command::new(&node).args(compile.split(' ')).current_dir(rig.folder.path(""))).await.succeeded();
    provisions(rig, &[node, "provision.js".into()]).await;
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn in_go() {
    let rig = Rig::prepare(Setup::plain());
    let build =
        r#"CGO_ENABLED=0 GOCACHE=$PWD/.tools/gocache "$(scripts/get-go)/go" build -o "$0" docs/examples/provision.go"#;
    let program = rig.folder.path("provision");
    assert!(
        Command::new("bash")
            .args(["-ec", build])
            .arg(&program)
            .current_dir(in_repository(""))
            .status()
            .unwrap()
            .success()
    );
    provisions(rig, &[program.into()]).await;
}

async fn provisions(mut rig: Rig, program: &[OsString]) {
    let (url, folder) = (format!("http://{}", rig.ward.api_port.address()), rig.folder.clone());
    let command = |customer: &str, key: &str| {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).args([customer, key]).current_dir(folder.path(""));
        command.envs([("CLAIMWARD_URL", &*url), ("CLAIMWARD_API_TOKEN_FILE", "admin.token"), ("no_proxy", "*")]);
        command
    };
    rig.ward.start().await;
    rig.ward.stop().await;

    let mut first = Process::named(&folder, "first");
    first.spawn(&mut command("acme", "job-1"));
    eventually("it finds claimward down", async || first.log().contains("not confirmed")).await;
    rig.ward.start().await;
    eventually("it gets a 503", async || first.log().contains("not confirmed: 503")).await;
    rig.nats.start().await;
    assert!(first.exit().await.success());

    let again = Finished::run(&mut command("acme", "job-1")).await.succeeded();
    assert!(first.log().ends_with(&again), "{again}");
    rig.nats.assert_admits(&User::from_creds(&again)).await;
    assert!(Finished::run(&mut command("acme", "job-2")).await.failed().contains("acme exists already"));
    assert!(Finished::run(&mut command("other", "job-1")).await.failed().contains("refused: 422"));
}
