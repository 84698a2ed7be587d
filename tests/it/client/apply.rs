//! `apply`, `diff` and `dump` against servers with clients.

use std::time::Duration;

use futures_util::future::join_all;

use crate::{callout::harness::*, replicas::pods::Pods};

/// Each tenant has a role, and gets the first one's prices.
fn write_tenants(rig: &Rig, count: usize) {
    for n in 0..count {
        let mut text = format!(
            "kind: Account\nname: t{n}\nspec: {{ claims: {{ nats: {{ limits: {{ conn: 100, subs: 50 }} }} }} }}\n---\n\
             kind: Role\nname: member\naccount: t{n}\nspec: {{ permissions: {{ pub: {{ allow: [news, prices.*] }} }} }}\n"
        );
        if n > 0 {
            text += &format!(
                "---\nkind: Share\nname: prices-{n}\nspec: {{ from: t0, to: t{n}, kind: stream, subject: prices.{n} }}\n"
            );
        }
        rig.folder.write(&format!("access/tenants/t{n}.yaml"), text);
    }
}

fn edit(rig: &Rig, file: &str, old: &str, new: &str) {
    let (file, text) = (format!("access/{file}"), rig.folder.read(&format!("access/{file}")));
    assert!(text.contains(old), "{text}");
    rig.folder.write(&file, text.replace(old, new));
}

async fn account(api: &Http, external_id: &str) -> Value {
    api.accounts(&format!("external_id={external_id}")).await.remove(0)
}

async fn key_of(api: &Http, external_id: &str) -> String {
    text(&account(api, external_id).await["account"]).to_owned()
}

async fn assert_dump_is_no_change(rig: &Rig) -> String {
    let dump = rig.cli("dump").await.ok();
    assert_eq!(rig.piped("diff -f -", &dump).await.ok(), "");
    dump
}

on!(a_folder_of_tenants_is_applied_used_edited_and_dumped: one_url);
async fn a_folder_of_tenants_is_applied_used_edited_and_dumped(setup: Setup) {
    applied_used_edited_and_dumped(setup, 12).await;
}

on!(long two_hundred_tenants_are_applied_used_edited_and_dumped: three_url);
async fn two_hundred_tenants_are_applied_used_edited_and_dumped(setup: Setup) {
    applied_used_edited_and_dumped(setup, 200).await;
}

async fn applied_used_edited_and_dumped(setup: Setup, count: usize) {
    let (site, provider, key) = (Site::start(setup).await, Provider::start(None).await, Key::user());
    write_tenants(&site, count);
    let rules = json!([{"match": {"team": "ops"}, "account": "t1", "role": "member"}, {"account_external_id": "{{org}}", "role": "member"}]);
    let documents = json!([
        {"kind": "Ban", "name": "left", "spec": {"issuer": "corp", "subject": "mallory", "expires_in": "1h"}},
        {"kind": "Issuer", "name": "corp", "spec": provider.issuer_with(rules)},
        {"kind": "Login", "name": "app", "account": "t2", "spec": merged(cheap_password(), json!({"role": "member", "session": "1h"}))},
        {"kind": "Login", "name": "device", "spec": {"account": "t2", "nkey": key.public(), "connection_types": ["standard"]}},
    ]);
    site.folder.write("access/callout.json", format!("{documents:#}"));
    site.cli("diff -f access").await.exits(1, &format!("{} to change", 3 * count + 3));

    let said = site.cli("apply -f access --owner git").await.prints(&["Created account \"t0\"", "confirmed by main-0"]);

    assert_eq!(said.matches("Created").count(), 3 * count + 3);
    let app = site.password("app", PASSWORD);
    let [alice, mallory] = ["alice", "mallory"].map(|sub| site.bearing(&provider, colleague(sub)));
    let mut of_t0 = site.enter(&site.bearing(&provider, json!({"org": "t0"}))).await;
    let mut kept = [site.enter(&alice).await, site.enter(&site.sentinel_alone().signed_by(&key)).await];
    assert!(kept[0].may_subscribe("prices.1").await && of_t0.may_publish("prices.1").await);
    eventually("the share carries it", async || kept[0].is_open().await && kept[0].heard.contains("MSG prices.1"))
        .await;
    assert!(!site.admits(&mallory).await);
    let user = site.api.user_with(&key_of(&site.api, "t2").await, json!({"role": "member"})).await;
    let (mut member, mut guests) = (site.nats[0].connect(&user).await, [site.enter(&app).await]);
    let before = site.api.accounts("").await;
    site.cli("apply -f access --owner git --prune").await.prints(&["0 changes"]);
    assert_eq!((site.cli("diff -f access").await.ok(), site.api.accounts("").await), (String::new(), before));

    edit(&site, "tenants/t2.yaml", "allow: [news, prices.*]", "allow: [prices.*]");
    edit(&site, "tenants/t3.yaml", ", subs: 50", "");
    edit(&site, "callout.json", "\"session\": \"1h\"", "\"max_connections\": 5");
    let diff = site.cli("diff -f access").await.exits(1, "3 to change");
    let expected = "~ account \"t3\"\n    claims.nats.limits.subs: 50 -> -1\n\
                    ~ role \"member\" of \"t2\": closes 2 connections\n    permissions.pub.allow: [\"news\",\"prices.*\"] -> [\"prices.*\"]\n\
                    ~ login \"app\": closes 1 connection\n    session: \"3600s\" -> (none)\n    max_connections: (none) -> 5\n";
    assert!(diff.stdout == expected && diff.stderr.contains("close 2 connections"), "{}{}", diff.stdout, diff.stderr);
    site.cli("apply -f access --owner git").await.prints(&["3 changes"]);

    assert_all_gone(&mut guests).await;
    assert!(!member.is_open().await && !site.enter(&app).await.may_publish("news").await);
    assert_all_open(&mut kept).await;
    assert_eq!(account(&site.api, "t3").await["claims"]["nats"]["limits"]["subs"], -1);
    site.token_login("robot", &site.account("pushed").await.id).await;
    let dump = assert_dump_is_no_change(&site).await;
    assert!(
        dump.contains("account: pushed") && !dump.contains(&key_of(&site.api, "t1").await) && !dump.contains("$2b$"),
        "{dump}"
    );
}

#[tokio::test]
async fn a_killed_run_is_finished_by_the_next_and_two_at_once_do_no_harm() {
    const COUNT: usize = 6;
    let (rig, mut random) = (Rig::start(Setup::plain()).await, Random(18));
    write_tenants(&rig, COUNT);
    let line = "apply -f access --owner git --prune --delete-accounts";
    let assert_matches = async |live: usize| {
        for ran in join_all([rig.cli(line), rig.cli(line)]).await {
            ran.ok();
        }
        assert_eq!(rig.cli(&line.replace("apply", "diff")).await.ok(), "");
        let all = json!(rig.api.accounts("owner=git").await);
        let count = |state| column(&all, "state").iter().filter(|it| **it == state).count();
        assert_eq!((count("active"), list(&all).len()), (live, COUNT), "{all}");
        assert!(list(&all).iter().all(|account| account["enforced"] == true));
        assert_eq!(list(&rig.api.get("/v1/shares").await.ok()["shares"]).len(), live - 1);
    };
    let mut kill_some_runs = async || {
        for _ in 0..5 {
            // After that many changes, and then somewhere in the next ones.
            let (mut run, lines) = (Process::named(&Folder::temporary(), "apply"), random.below(4));
            run.spawn(&mut rig.client(line));
            eventually("it gets that far", async || {
                run.log().lines().count() >= lines || run.log().contains("every server")
            })
            .await;
            tokio::time::sleep(Duration::from_millis(random.below(150) as u64)).await;
            run.kill();
        }
    };

    kill_some_runs().await;
    assert_matches(COUNT).await;
    (3..COUNT).for_each(|n| rig.folder.remove(&format!("access/tenants/t{n}.yaml")));
    edit(&rig, "tenants/t1.yaml", "member", "renamed");
    kill_some_runs().await;
    assert_matches(3).await;
}

#[tokio::test]
async fn prune_removes_only_its_owners_and_lets_nobody_back_in() {
    let (site, provider) = (Site::start(Setup::plain()).await, Provider::start(None).await);
    write_tenants(&site, 3);
    let ban = |name: &str, subject: &str| json!({"kind": "Ban", "name": name, "spec": {"issuer": "corp", "subject": subject}});
    site.api.create(json!({"name": "hand", "external_id": "hand"})).await.created();
    site.put_issuer("corp", provider.issuer_for_ops(&key_of(&site.api, "hand").await)).await.delivered();
    site.ban("by-hand", ban("", "mallory")["spec"].take()).await.delivered();
    let more = json!([ban("own", "eve"), ban("retaken", "trudy"), ban("by-hand", "mallory"), {"kind": "Account", "name": "hand"}]);
    site.folder.write("access/more.json", more.to_string());
    site.cli("apply -f access --owner git").await.ok();
    site.piped("apply -f - --owner other", "kind: Account\nname: theirs").await.ok();
    site.ban("retaken", ban("", "trudy")["spec"].take()).await.delivered();
    let [t0, t1] = [key_of(&site.api, "t0").await, key_of(&site.api, "t1").await];
    let (revoked, member) = (site.api.new_user(&t0).await, site.api.user_with(&t0, json!({"role": "member"})).await);
    site.api.revoke(&t0, &revoked.id).await.delivered();
    site.api.suspend(&t1).await.delivered();
    for file in ["tenants/t0.yaml", "tenants/t1.yaml"] {
        edit(&site, file, "conn: 100", "conn: 99");
    }
    let prune = async |flags: &str| site.cli(&format!("apply -f access --owner git --prune{flags}")).await;

    edit(&site, "more.json", "mallory", "somebody");
    prune("").await.exits(1, "would lift a ban");
    site.folder.remove("access/more.json");
    site.folder.remove("access/tenants/t2.yaml");
    prune("").await.exits(1, "--delete-accounts if you mean that:\n  account \"t2\"");
    edit(&site, "tenants/t0.yaml", "name: member", "name: renamed");
    prune(" --delete-accounts").await.exits(1, "has 1 live users");
    assert_eq!(account(&site.api, "t0").await["claims"]["nats"]["limits"]["conn"], 100);
    edit(&site, "tenants/t0.yaml", "name: renamed", "name: member");
    prune(" --delete-accounts").await.prints(&[
        "Deleted account \"t2\"",
        "Deleted ban \"own\"",
        "Deleted share \"prices-2\"",
        "5 changes",
    ]);

    assert_eq!(column(&site.api.get("/v1/bans").await.ok()["bans"], "name"), ["by-hand", "retaken"]);
    assert!(!site.nats[0].admits(&revoked).await && site.nats[0].admits(&member).await);
    let mut states = Vec::new();
    for id in ["t1", "t2", "hand", "theirs"] {
        states.push(account(&site.api, id).await["state"].take());
    }
    assert_eq!(states, ["suspended", "deleted", "active", "active"]);

    std::fs::create_dir(site.folder.path("empty")).unwrap();
    site.cli("apply -f empty --owner git --prune --delete-accounts").await.exits(1, "--allow-empty");
    site.piped("apply -f - --owner other --adopt", "kind: Account\nname: hand").await.prints(&["Changed account"]);
    site.cli("apply -f empty --owner other --prune --delete-accounts --allow-empty").await.prints(&["2 changes"]);
    assert_eq!(account(&site.api, "t0").await["state"], "active");
}

#[tokio::test]
async fn a_field_that_is_taken_out_goes_back_to_its_default_and_imports_go_by_name() {
    let (rig, key) = (Rig::start(Setup::plain().with_jetstream()).await, Key::account().public());
    let documents = |nats: Value| {
        let exports = json!({"nats": {"exports": [{"subject": "news", "type": "stream"}]}});
        json!([{"kind": "Account", "name": "a", "spec": {"claims": {"nats": nats}}}, {"kind": "Account", "name": "b", "spec": {"claims": exports}}]).to_string()
    };
    let all = json!({"limits": {"disk_storage": MIB, "streams": 5}, "signing_keys": [key], "imports": [{"account": "b", "subject": "news", "type": "stream"}]});
    rig.piped("apply -f -", documents(all.clone())).await.ok();
    let id = key_of(&rig.api, "a").await;
    let user = rig.api.new_user(&id).await;
    assert_eq!(account(&rig.api, "a").await["claims"]["nats"]["imports"][0]["account"], key_of(&rig.api, "b").await);
    rig.piped("diff -f -", documents(all)).await.ok();
    assert!(assert_dump_is_no_change(&rig).await.contains("account: b"));

    rig.piped("apply -f -", documents(json!({"signing_keys": []}))).await.prints(&["1 changes"]);

    let nats = account(&rig.api, "a").await["claims"]["nats"].take();
    assert!(
        nats["limits"]["disk_storage"].is_null() && nats["imports"].is_null() && !nats.to_string().contains(&key),
        "{nats}"
    );
    rig.nats.assert_admits(&user).await;
    rig.piped("diff -f -", documents(json!({}))).await.ok();
}

#[tokio::test]
async fn a_login_gets_into_another_account_only_with_the_files_own_credential() {
    let site = Site::start(Setup::plain()).await;
    site.piped("apply -f -", "[{kind: Account, name: a}, {kind: Account, name: b}]").await.ok();
    let login = json!({"account": key_of(&site.api, "a").await, "token": true});
    site.api.put("/v1/logins/billing", login.to_string()).await.delivered();
    let moved = |spec: &str| format!("kind: Login\nname: billing\nspec: {{account: b, {spec}}}");
    let nkey = format!("nkey: {}", Key::user().public());

    site.piped("apply -f - --owner git", moved(&nkey)).await.exits(1, "another account has a login of this name");
    site.piped("apply -f - --owner git --adopt", moved("token: true")).await.exits(1, "a login that moves needs");

    assert_eq!(site.api.get("/v1/logins/billing").await.ok()["account"], login["account"]);
    site.piped("apply -f - --owner git --adopt", moved(&nkey)).await.prints(&["1 changes"]);
}

#[tokio::test]
async fn changes_that_depend_on_each_other_are_done_in_one_run() {
    let site = Site::start(Setup::plain()).await;
    let keys = [(); 3].map(|()| Key::user().public());
    let documents = |role: Value, has_role: bool, [one, two]: [usize; 2]| {
        let login = |name: &str, key: usize| json!({"kind": "Login", "name": name, "spec": {"account": "a", "nkey": keys[key], "role": has_role.then_some("r")}});
        let account =
            json!({"kind": "Account", "name": "a", "spec": {"claims": {"nats": {"description": "\n\nb\n\n"}}}});
        json!([account, {"kind": "Role", "name": "r", "account": "a", "spec": role}, login("one", one), login("two", two)])
            .to_string()
    };
    site.piped("apply -f -", documents(json!({}), true, [0, 1])).await.ok();

    let ran = site.piped("apply -f -", documents(json!({"limits": {"subs": 5}}), false, [1, 2])).await;

    assert!(ran.code == Some(0) && ran.stderr.contains("may do all that its account allows"), "{}", ran.stderr);
    let role = format!("/v1/accounts/{}/roles/r", key_of(&site.api, "a").await);
    site.api.put(&role, "{}").await.delivered();
    assert_eq!(site.api.get(&role).await.ok()["enforced"], true);
    site.piped("apply -f -", documents(json!({}), false, [2, 1])).await.exits(1, "if two documents swap");
    assert_dump_is_no_change(&site).await;
}

#[tokio::test]
async fn an_export_that_comes_back_has_its_revocations() {
    let (rig, importer) = (Rig::start(Setup::plain()).await, Key::account().public());
    let export = |subject: &str| json!({"subject": subject, "type": "stream", "token_req": true});
    let apply = async |exports: Value| {
        let document = json!({"kind": "Account", "name": "a", "spec": {"claims": {"nats": {"exports": exports}}}});
        rig.piped("apply -f -", document.to_string()).await.ok();
        account(&rig.api, "a").await["claims"]["nats"]["exports"][0]["revocations"][&importer].is_i64()
    };
    let set = async |subject: &str, time: Value| {
        let mut export = export(subject);
        export["revocations"] = json!({&importer: time});
        rig.api.patch(&key_of(&rig.api, "a").await, json!({"nats": {"exports": [export]}})).await.delivered();
    };
    assert!(!apply(json!([export("a.>")])).await);
    set("a.>", json!(now())).await;

    assert!(!apply(json!([])).await);
    assert!(apply(json!([export("a.b")])).await && apply(json!([export("a.c")])).await);
    set("a.c", Value::Null).await;
    assert!(!apply(json!([export("a.c.>")])).await);
}

#[tokio::test]
async fn apply_exits_with_0_only_when_a_frozen_server_has_woken() {
    let mut rig = Rig::prepare(Setup::three_url(Version::Newest).impatient());
    let url = rig.nats[0].url();
    rig.nats.hides_peers = true;
    rig.set("url", &url);
    rig.up().await;
    write_tenants(&rig, 1);
    eventually("it is applied", async || rig.cli("apply -f access").await.code == Some(0)).await;
    edit(&rig, "tenants/t0.yaml", "conn: 100", "conn: 1");
    rig.nats[2].freeze();

    for _ in 0..2 {
        rig.cli("apply -f access").await.exits(1, "main-2");
    }
    rig.cli("diff -f access").await.exits(0, "not yet enforced");

    rig.nats[2].wake();
    eventually("it is applied", async || rig.cli("apply -f access").await.code == Some(0)).await;
    assert_eq!(account(&rig.api, "t0").await["enforced"], true);
}

on!(in_config_mode_documents_name_the_accounts_of_nats_conf: one_config);
async fn in_config_mode_documents_name_the_accounts_of_nats_conf(setup: Setup) {
    let site = Site::start(setup).await;
    let role = json!({"kind": "Role", "name": "member", "account": "orders", "spec": {"permissions": {"pub": {"allow": ["news"]}}}});
    let login = json!({"kind": "Login", "name": "app", "account": "orders", "spec": merged(cheap_password(), json!({"role": "member"}))});
    let typo = merged(role.clone(), json!({"account": "ordres"}));
    site.piped("apply -f -", json!([role, typo]).to_string()).await.exits(1, "no account ordres");
    site.piped("apply -f -", "kind: Account\nname: orders").await.exits(1, "needs a cluster with an operator");

    site.piped("apply -f - --owner git", json!([login, role]).to_string()).await.prints(&["2 changes"]);

    let mut guest = site.enter(&site.password("app", PASSWORD)).await;
    assert!(guest.may_publish("news").await && !guest.may_publish("other").await);
    assert_dump_is_no_change(&site).await;
    site.piped("diff -f - --owner git --prune --allow-empty", "").await.exits(1, "close 1 connection");
    site.piped("apply -f - --owner git --prune --allow-empty", "").await.prints(&["2 changes"]);
    assert_all_gone(&mut [guest]).await;
}

on!(long two_runs_through_two_replicas_make_each_account_once: three_url);
async fn two_runs_through_two_replicas_make_each_account_once(setup: Setup) {
    let pods = Pods::start(setup).await;
    write_tenants(&pods, 8);
    let through = |n: usize, verb: &str| format!("{verb} -f access --url http://{}", pods.wards[n].api_port.address());

    for ran in join_all([pods.cli(&through(0, "apply")), pods.cli(&through(1, "apply"))]).await {
        ran.ok();
    }

    assert_eq!(pods.cli(&through(2, "diff")).await.ok(), "");
    assert_eq!(pods.apis[2].accounts("owner=default").await.len(), 8);
}
