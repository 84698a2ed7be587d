//! Documents as people save them, and their mistakes.

use std::{fs, os::unix::fs::symlink};

use super::shell::utf16;
use crate::callout::harness::*;

const CLEAN: &str = "kind: Account\nname: acme\nspec:\n  claims: {nats: {limits: {conn: 7, leaf: 7}}}\n---\n\
                     kind: Role\nname: reader\naccount: acme\nspec:\n  grants:\n    - {kv: config, access: read}\n";

#[tokio::test]
async fn however_a_file_is_saved_it_reads_as_the_clean_one() {
    let rig = Rig::start(Setup::plain()).await;
    rig.piped("apply -f -", CLEAN).await.prints(&["2 changes"]);
    let anchored = CLEAN
        .replace("conn: 7, leaf: 7", "<<: *limits, leaf: *seven")
        .replace("name: acme\n", "name: acme\nx-shared: &limits {conn: &seven 7}\n");
    let json = json!([
        {"$schema": "schema.json", "kind": "Account", "name": "acme", "spec": {"claims": {"nats": {"limits": {"conn": 7, "leaf": 7}}}}},
        {"kind": "Role", "name": "reader", "account": "acme", "spec": {"grants": [{"kv": "config", "access": "read"}]}},
    ]);

    for saved in [
        CLEAN.replace('\n', "\r\n").into_bytes(),
        format!("\u{FEFF}{CLEAN}").into(),
        CLEAN.replace("---\n", "\u{FEFF}---\n").into(),
        utf16(CLEAN),
        format!(
            "# Who may do what\n---\n---\n# nothing\n---\n{}\n...\n---\n",
            CLEAN.replace("acme\n", "acme # ours\n")
        )
        .into(),
        CLEAN.trim_end().into(),
        anchored.into(),
        json.to_string().into(),
        format!("{json:#}").replace("  ", "\t").into(),
    ] {
        let ran = rig.piped("diff -f - --owner default --prune", &saved).await;
        assert!(
            ran.code == Some(0) && ran.stderr.contains("2 unchanged"),
            "{}: {}",
            String::from_utf8_lossy(&saved),
            ran.stderr
        );
    }

    // As Kubernetes mounts a ConfigMap.
    rig.folder.write("mounted/..2030/acme.YAML", CLEAN);
    rig.folder.write("mounted/README.md", "no document");
    symlink("..2030", rig.folder.path("mounted/..data")).unwrap();
    symlink("..data/acme.YAML", rig.folder.path("mounted/acme.YAML")).unwrap();
    rig.cli("diff -f mounted").await.exits(0, "2 unchanged");
}

#[tokio::test]
async fn a_mistake_is_named_with_its_file_and_line_and_nothing_is_changed() {
    let site = Site::start(Setup::plain()).await;
    site.api.tenant("nameless").await;
    let seed = Key::user().seed();
    let login = |spec: &str| format!("kind: Login\nname: app\nspec:\n  account: acme\n  {spec}");
    let nkey = format!("nkey: {}", Key::user().public());
    let issuer = |rule: &str| {
        format!(
            "kind: Issuer\nname: corp\nspec:\n  issuer: https://idp.invalid\n  audience: nats\n  rules:\n    - {rule}"
        )
    };
    let limits = |limits: &str| format!("kind: Account\nname: b\nspec:\n  claims:\n    nats:\n      {limits}");

    for (document, complaint) in [
        (
            "kind: Acount\nname: b".into(),
            "b.yaml:1: kind: is none of Account, Role, Share, Login, Issuer, Ban; the nearest is Account",
        ),
        (
            limits("limits: {con: 5}"),
            "b.yaml:6: spec.claims.nats.limits.con: there is no such field; the nearest is conn",
        ),
        (limits("limits: {conn: many}"), "b.yaml:6: spec.claims.nats.limits.conn: must be a whole number"),
        (limits("limits:\n        # conn: 5"), "b.yaml:6: spec.claims.nats.limits: has no value"),
        ("kind: Role\nname: r\naccount: acme\nspec:\n  grants:\n".into(), "b.yaml:5: spec.grants: has no value"),
        (limits("revocations: {'*': 5}"), "b.yaml:6: nats.revocations: a file holds none"),
        (limits("default_permissions: {pub: {allow: []}}"), "b.yaml:6: nats.default_permissions"),
        ("kind: Account\nname: 7".into(), "b.yaml:2: name: must be text; put it in quotes"),
        ("kind: Account\nname: acme".into(), "b.yaml:2: name: access/a.yaml:2 has this account too"),
        ("kind: Account\nname: nameless".into(), "has this name and no external_id"),
        ("kind: Account\nname: b\nname: c".into(), "b.yaml:3: "),
        ("kind: Account\nname: [b\nspec: {}".into(), "b.yaml:"),
        ("kind: Role\nname: r\nspec: {}".into(), "b.yaml:1: account is missing"),
        ("kind: Role\nname: r\naccount: acne\nspec: {}".into(), "b.yaml:3: account: there is no account \"acne\""),
        (
            "kind: Role\nname: r\naccount: acme\nspec:\n  grants:\n    - kv: a\n      acess: read".into(),
            "b.yaml:7: spec.grants[0].acess: there is no such field; the nearest is access",
        ),
        ("kind: Role\nname: r\naccount: SYS\nspec: {}".into(), "is the system, callout or replication account"),
        (
            "kind: Share\nname: s\nspec:\n  from: acme\n  to: acme\n  kind: stream\n  subject: a".into(),
            "b.yaml:5: to: is the same account",
        ),
        ("kind: Ban\nname: b\nspec: {issuer: crop, subject: eve}".into(), "there would be no issuer \"crop\""),
        (login("password: hunter2"), "b.yaml:5: spec.password: a file takes no secret in the clear"),
        (login("password_hash: hunter2"), "b.yaml:"),
        (login(&format!("nkey: {seed}")), "b.yaml:5: nkey: "),
        (login("token: true"), "b.yaml:5: token: apply hands out no secret"),
        (login("role: reader"), "this login does not exist"),
        (login(&format!("role: writer\n  {nkey}")), "b.yaml:5: role: its account would have no role writer"),
        (
            format!("{}\n---\n{}", login(&nkey), login(&nkey).replace("app", "twin")),
            "login app has this credential too",
        ),
        (issuer("{account: acme}"), "b.yaml:7: rules[0].match fits every token"),
        (issuer("{account: acme, when: 'claims.a ==='}"), "b.yaml:7: rules[0].when"),
    ] {
        site.folder.write("access/a.yaml", CLEAN);
        site.folder.write("access/b.yaml", &document);
        let said = site.cli("apply -f access").await.exits(1, complaint).stderr;
        assert!(!said.contains("hunter2") && !said.contains(&seed), "{said}");
    }

    site.cli("diff -f access").await.exits(2, "rules[0].when");
    site.cli("diff -f missing.yaml").await.exits(2, "--file");
    assert_eq!(site.api.accounts("external_id=acme").await.len(), 0);
}

#[tokio::test]
async fn an_account_goes_by_its_external_id_too_and_an_ambiguous_one_is_refused() {
    let rig = Rig::start(Setup::plain()).await;
    let id = rig.api.create(json!({"name": "Acme", "external_id": "c-7"})).await.created()["account"].take();
    assert_eq!(rig.cli("accounts get c-7 --json").await.json()["account"], id);

    let other = rig.api.tenant("c-7").await.id;

    assert!(rig.cli("accounts suspend c-7").await.exits(1, text(&id)).stderr.contains(&other));
}

#[tokio::test]
async fn the_committed_schema_is_the_generated_one() {
    let (printed, path) =
        (Finished::run(Ward::command().arg("schema")).await.succeeded(), in_repository("docs/schema.json"));
    if std::env::var("UPDATE_DOCS").is_ok_and(|value| value == "1") {
        fs::write(&path, &printed).unwrap();
    }
    assert!(
        printed == fs::read_to_string(path).unwrap(),
        "docs/schema.json is stale: run this test with UPDATE_DOCS=1"
    );
    assert!(printed.contains("disk_storage") && !printed.contains("$ref"));
}
