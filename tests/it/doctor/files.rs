//! Faults in the configuration, its keys and its files.

use std::{fs, os::unix::fs::PermissionsExt};

use super::report::*;
use crate::rig::*;

#[tokio::test]
async fn with_nothing_running_doctor_says_what_it_could_not_check_and_creates_nothing() {
    let rig = Rig::prepare(Setup::plain());

    let report = Report::on(&rig).await;

    report.has("warn", "service", "not seem to be running").has("fail", "connection", "cannot connect");
    assert_eq!(report.all("unchecked"), ["data_folder", "servers", "writes"]);
    assert!(!rig.folder.path("data").exists());
}

#[tokio::test]
async fn keys_that_do_not_belong_together_are_faults() {
    let rig = Rig::prepare(Setup::plain());
    let (stranger, seed) = (Account::named("other").user(), Key::operator());
    rig.folder.write("main/sys.creds", stranger.creds());
    rig.folder.write("main/sys.jwt", seed.sign_jwt(&rig.nats.operator.system.claims));
    rig.folder.write("master.key", "hunter2");

    let report = Report::on(&rig).await;
    report.has("fail", "system_credentials", &rig.nats.operator.system.id).has("fail", "master_key", "32 bytes");
    report.has("warn", "preload", &seed.public()).has("unchecked", "system_permissions", "credentials");
    assert!(!report.output.contains("hunter2") && !report.output.contains(&stranger.seed()));

    rig.folder.write("main/operator.nk", seed.seed());
    let report = Report::on(&rig).await;
    report.has("fail", "configuration", &seed.public());
    assert!(report.checks.len() == 1 && !report.output.contains(&seed.seed()));
}

#[tokio::test]
async fn missing_optional_keys_are_warnings() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.unset("", "master_key_file");
    rig.ward.unset("/clusters/main", "operator_seed_file");

    Report::on(&rig).await.has("warn", "master_key", "none").has("warn", "signing_key", "no operator seed");
}

#[tokio::test]
async fn jwts_that_have_expired_or_soon_will_are_named() {
    let mut rig = Rig::prepare(Setup::plain());
    for (seconds_left, outcome) in [(-60, "fail"), (3600, "warn"), (365 * 24 * 3600, "ok")] {
        let (operator, time) = (&mut rig.nats.operator, now() + seconds_left);
        operator.expires = Some(time);
        operator.system_user = edited(&operator.system_user, &operator.system.signer, |user| user["exp"] = json!(time));
        rig.nats.write_files();

        Report::on(&rig).await.has(outcome, "operator_expiry", "").has(outcome, "system_credentials", "");
    }
}

#[tokio::test]
async fn credentials_in_the_account_server_url_are_a_fault_and_are_not_shown() {
    let rig = Rig::prepare(Setup::plain());
    let mut claims = claims_of(&rig.nats.operator.jwt());
    claims["nats"]["account_server_url"] = json!(format!("http://x:hunter2@{}/jwt/v1", rig.ward.api_port.address()));
    rig.folder.write("main/operator.jwt", rig.nats.operator.identity.sign_jwt(&claims));

    let report = Report::on(&rig).await;

    report.has("fail", "account_server_url", "credentials");
    assert!(!report.output.contains("hunter2"));
}

#[tokio::test]
async fn open_modes_are_faults_but_for_the_group() {
    let rig = Rig::prepare(Setup::plain());
    fs::create_dir(rig.folder.path("data")).unwrap();
    for (file_mode, folder_mode, outcome) in [(0o644, 0o755, "fail"), (0o440, 0o770, "warn"), (0o400, 0o700, "ok")] {
        let secrets = ["master.key", "admin.token", "main/operator.nk", "main/sys.creds"];
        for (name, mode) in secrets.map(|name| (name, file_mode)).into_iter().chain([("data", folder_mode)]) {
            fs::set_permissions(rig.folder.path(name), fs::Permissions::from_mode(mode)).unwrap();
        }

        let report = Report::of(&mut rig.ward.configured("doctor")).await;

        for name in secrets {
            report.has(outcome, "secret_file", name);
        }
        report.has(outcome, "data_folder", "data");
        assert!(!report.output.contains("operator.jwt"), "a public file is judged as a secret");
    }
}

#[tokio::test]
async fn a_file_in_the_data_folders_place_is_a_fault() {
    let rig = Rig::prepare(Setup::plain());
    rig.folder.write("data", "");

    Report::on(&rig).await.has("fail", "data_folder", "not a folder");
}

#[tokio::test]
async fn without_a_file_the_environment_is_examined() {
    let mut rig = Rig::prepare(Setup::one_full(Version::Newest));
    rig.nats.start().await;
    make_private(&rig);
    let (operator, mut command) = (&rig.nats.operator, Ward::command());
    command.arg("doctor").envs([
        ("NATS_SYSTEM_URL", rig.nats.url()),
        ("NATS_OPERATOR_JWT", operator.jwt()),
        ("NATS_OPERATOR_SEED", operator.signer.seed()),
        ("NATS_SYSTEM_USER_JWT", operator.system_user.jwt.clone()),
        ("NATS_SYSTEM_USER_SEED", operator.system_user.seed()),
        ("CLAIMWARD_API_TOKEN", ADMIN_TOKEN.into()),
        ("CLAIMWARD_LISTEN_RESOLVER", rig.ward.resolver_port.address()),
        ("CLAIMWARD_LISTEN_OPS", rig.ward.ops_port.address()),
    ]);
    command.env("CLAIMWARD_MASTER_KEY_FILE", rig.folder.path("master.key"));
    command.env("CLAIMWARD_DATA_DIR", rig.folder.path("data"));

    Report::of(&mut command).await.is_sound().has("ok", "trust", "default").has("ok", "secret_file", "master.key");
}
