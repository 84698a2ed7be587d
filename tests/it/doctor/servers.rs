//! Faults of the servers, and of the system user.

use std::fs;

use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use super::report::*;
use crate::rig::*;

on!(a_sound_deployment_passes_and_is_left_as_it_was: one_url, three_url);
async fn a_sound_deployment_passes_and_is_left_as_it_was(setup: Setup) {
    let rig = Rig::start(setup).await;

    let report = Report::on(&rig).await;

    report.is_sound();
    for check in ["connection", "trust", "system_account", "server_name", "clock", "resolver"] {
        assert_eq!(report.all("ok").iter().filter(|name| **name == check).count(), setup.servers, "{}", report.output);
    }
    let known_bugs = if matches!(setup.version, Version::Oldest) { setup.servers } else { 0 };
    assert_eq!((report.all("warn"), report.all("unchecked")), (vec!["version"; known_bugs], vec![]));

    let lines = Finished::run(&mut rig.ward.configured("doctor")).await.succeeded();
    assert_eq!(lines.lines().count(), report.checks.len());
    assert!(
        lines.lines().all(|line| line.starts_with("ok  ") || line.starts_with("warn") && line.contains("Remedy: "))
    );
    let operator = &rig.nats.operator;
    for secret in [MASTER_KEY, ADMIN_TOKEN, &operator.signer.seed(), &operator.system_user.seed()] {
        assert!(!lines.contains(secret) && !report.output.contains(secret));
    }
    rig.account("still-works").await;
}

on!(a_server_that_does_not_trust_the_signing_key_is_named: one_full);
async fn a_server_that_does_not_trust_the_signing_key_is_named(setup: Setup) {
    let mut rig = servers_alone(setup).await;
    let old = rig.nats.operator.rotate();
    rig.nats.write_files();
    Report::on(&rig).await.has("fail", "trust", &rig.nats.operator.signer.public());

    rig.folder.write("old.nk", old.seed());
    rig.set("previous_operator_seed_file", "old.nk");
    Report::on(&rig).await.is_sound().has("warn", "trust", "rotation");
}

on!(credentials_that_are_not_of_the_servers_system_account_are_a_fault: one_url);
async fn credentials_that_are_not_of_the_servers_system_account_are_a_fault(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let tenant = rig.account("orders").await;
    rig.nats[0].connect(&tenant.user()).await;
    rig.ward.stop().await;

    for (account, check, part) in
        [(tenant, "servers", "system account"), (Account::named("new"), "connection", "refused")]
    {
        (rig.nats.operator.system_user, rig.nats.operator.system) = (account.user(), account);
        rig.nats.write_files();

        Report::on(&rig).await.has("fail", check, part);
    }
}

on!(missing_permissions_are_named: one_full);
async fn missing_permissions_are_named(setup: Setup) {
    let rig = servers_alone(setup).await;
    let operator = &rig.nats.operator;
    for (action, rules, outcome, part) in [
        ("pub", json!({"allow": ["$SYS.>", "$JS.>", "_INBOX.>"]}), "ok", ""),
        ("pub", json!({"deny": ["$SYS.REQ.SERVER.*.KICK"]}), "fail", "publish to $SYS.REQ.SERVER.*.KICK"),
        ("sub", json!({"deny": ["$SYS.ACCOUNT.*.CONNECT"]}), "warn", "$SYS.ACCOUNT.*.CONNECT"),
        ("sub", json!({"allow": ["$SYS.>"]}), "fail", "subscribe to _INBOX.claimward.>"),
    ] {
        let user = edited(&operator.system_user, &operator.system.signer, |user| user["nats"][action] = rules);
        rig.folder.write("main/sys.creds", user.creds());

        Report::on(&rig).await.has(outcome, "system_permissions", part);
    }
}

on!(a_scoped_keys_permissions_are_read_from_the_server: one_full);
async fn a_scoped_keys_permissions_are_read_from_the_server(setup: Setup) {
    let report = Report::on(&with_scoped_user(setup, "$JS.>").await).await;
    report.has("fail", "system_permissions", "PURGE").has("fail", "system_permissions", "template");

    // Now the server's copy cannot be read, and the one in preload would allow everything.
    let report = Report::on(&with_scoped_user(setup, "$SYS.REQ.SERVER.*.ACCOUNTZ").await).await;
    report.has("fail", "system_permissions", "ACCOUNTZ");
}

async fn with_scoped_user(setup: Setup, denied: &str) -> Rig {
    let (mut rig, scoped) = (Rig::prepare(setup), Key::account());
    let operator = &mut rig.nats.operator;
    let template = json!({"pub": {"deny": [denied]}});
    let scope = json!({"kind": "user_scope", "key": scoped.public(), "role": "claimward", "template": template});
    operator.system.claims["nats"]["signing_keys"].as_array_mut().unwrap().push(scope);
    let user = edited(&operator.system_user, &scoped, |user| {
        user["nats"] = json!({"type": "user", "version": 2, "issuer_account": operator.system.id});
    });
    // The file in preload is left as it was, without the scope.
    rig.folder.write("main/sys.creds", user.creds());
    rig.nats.start().await;
    rig
}

on!(a_server_without_a_name_is_a_warning: one_full);
async fn a_server_without_a_name_is_a_warning(setup: Setup) {
    let mut rig = servers_alone(setup).await;
    let server = &mut rig.nats[0];
    server.stop().await;
    let config = fs::read_to_string(server.path("server.conf")).unwrap();
    server.configure(&config.replace("server_name:", "# server_name:"));
    server.start(setup.version).await;

    Report::on(&rig).await.is_sound().has("warn", "server_name", "no server_name");
}

#[tokio::test]
async fn a_frozen_server_is_reported_as_not_checked() {
    let rig = servers_alone(Setup::three_full(Version::Newest)).await;
    rig.nats[2].freeze();

    let report = Report::on(&rig).await;

    report.has("unchecked", "servers", "main-2").has("warn", "connection", &rig.nats[2].url());
    report.has("ok", "trust", "main-0").has("ok", "trust", "main-1");
}

/// A real server has this machine's clock, so a system user answers the roll call as one more server.
#[tokio::test]
async fn a_skewed_clock_is_a_fault_and_a_strange_name_garbles_nothing() {
    let rig = servers_alone(Setup::one_full(Version::Newest)).await;
    make_private(&rig);
    let mut mock = rig.nats[0].connect(&rig.nats.operator.system.user()).await;
    mock.subscribe("$SYS.REQ.SERVER.PING.STATSZ").await;
    let mut answer = async || {
        let request = mock.receive("$SYS.REQ.SERVER.PING.STATSZ").await;
        let time = OffsetDateTime::from_unix_timestamp(now() - 600).unwrap().format(&Rfc3339).unwrap();
        let server = json!({"id": "NMOCK", "name": "late\u{1b}[2J\u{202e}", "ver": "2.15.1\n\u{1b}[H", "time": time});
        mock.publish(&request.reply, &json!({"server": server}).to_string()).await;
    };
    let (mut doctor, mut heard) = (rig.ward.configured("doctor"), None);

    // No real server names the mock as its peer, so doctor waits only a second for it.
    eventually("doctor hears the mock", async || {
        let (finished, ()) = tokio::join!(Finished::run(&mut doctor), answer());
        heard.insert(finished).output.contains("main/late")
    })
    .await;

    let lines = heard.unwrap().failed();
    let has = |parts: &[&str]| lines.lines().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(
        has(&["FAIL  clock", "main/late", "s behind", "Remedy: "]) && has(&["ok    clock", "main/main-0"]),
        "{lines}"
    );
    assert!(has(&["warn  trust", "main/late", "not checked"]), "{lines}");
    assert!(!lines.contains(['\u{1b}', '\u{202e}']), "{lines}");
}

/// With a `full` resolver, servers start without claimward.
async fn servers_alone(setup: Setup) -> Rig {
    let mut rig = Rig::prepare(setup);
    rig.nats.start().await;
    rig
}
