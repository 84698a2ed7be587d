//! A store that has gone back in time lets nobody in again.

use std::{fs, os::unix::fs::FileExt};

use rusqlite::Connection;

use super::{assert_says, run};
use crate::replicas::pods::*;

const BACKUP: &str = "claimward.backup";
const DATABASE: &str = "data/claimward.db";

/// Accounts from before a backup, and what is taken away after it. Only the first server loads them.
struct Denied {
    tenant: Tenant,
    revoked: User,
    suspended: Tenant,
    revoked_before_suspension: User,
    /// Its identity key can still sign users, so its lock-out is one that servers cannot show.
    pushed: Account,
}

impl Denied {
    async fn prepare(rig: &Rig) -> Self {
        let (tenant, suspended) = (rig.api.tenant("orders").await, rig.api.tenant("billing").await);
        let (revoked, other) = (rig.api.new_user(&tenant.id).await, rig.api.new_user(&suspended.id).await);
        Self { tenant, revoked, suspended, revoked_before_suspension: other, pushed: rig.account("pushed").await }
    }

    async fn deny(&self, rig: &Rig) {
        for user in [&self.revoked, &self.suspended.user, &self.pushed.user()] {
            rig.nats[0].connect(user).await;
        }
        let (api, limit) = (&rig.api, json!({"nats": {"limits": {"conn": 7}}}));
        tokio::join!(
            async {
                api.patch(&self.tenant.id, limit).await.delivered();
                api.revoke(&self.tenant.id, &self.revoked.id).await.delivered()
            },
            async {
                api.revoke(&self.suspended.id, &self.revoked_before_suspension.id).await.delivered();
                api.suspend(&self.suspended.id).await.delivered()
            },
            async { api.suspend(&self.pushed.id).await.delivered() },
        );
    }

    async fn assert_refused(&self, rig: &Rig) {
        for user in [&self.revoked, &self.suspended.user, &self.pushed.user()] {
            rig.nats.assert_refuses(user).await;
        }
    }

    async fn assert_kept(&self, rig: &Rig) {
        for id in [&self.suspended.id, &self.pushed.id] {
            rig.api.get_when(&format!("/v1/accounts/{id}"), |account| account["state"] == "suspended").await;
        }
        let path = format!("/v1/accounts/{}", self.tenant.id);
        rig.api.get_when(&path, |account| account["claims"]["nats"]["limits"]["conn"] == 7).await;
        assert_eq!(column(&rig.api.revocations(&self.tenant.id).await, "user"), [&self.revoked.id]);
        self.assert_refused(rig).await;
        rig.nats.assert_admits(&self.tenant.user).await;

        let (first, second) = tokio::join!(rig.api.resume(&self.suspended.id), rig.api.resume(&self.pushed.id));
        assert!(first.delivered().is_object() && second.delivered().is_object());
        rig.nats.assert_admits(&self.suspended.user).await;
        rig.nats.assert_admits(&self.pushed.user()).await;
        rig.nats.assert_refuses(&self.revoked_before_suspension).await;
    }
}

async fn copy_backup_in(rig: &mut Rig) {
    rig.ward.stop().await;
    fs::remove_dir_all(rig.folder.path("data")).unwrap();
    rig.folder.write(DATABASE, fs::read(rig.folder.path(BACKUP)).unwrap());
    rig.ward.start().await;
}

fn warns(status: &Value, of: &str) -> bool {
    status["warnings"].to_string().contains(of)
}

on!(a_backup_that_is_copied_into_place_takes_over_the_servers_denials: three_url, one_full);
async fn a_backup_that_is_copied_into_place_takes_over_the_servers_denials(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let denied = Denied::prepare(&rig).await;
    run(&rig, "backup", &[BACKUP]).await.succeeded();
    denied.deny(&rig).await;

    copy_backup_in(&mut rig).await;

    // At once, and also on the servers that have to ask for the accounts.
    denied.assert_refused(&rig).await;
    rig.settle().await;
    rig.status_when(|status| warns(status, "the store was behind the servers") && !warns(status, "restored")).await;
    denied.assert_kept(&rig).await;
    assert!(rig.api.trail(&denied.tenant.id).await.contains(&"adopt stored".into()));
}

on!(a_write_to_a_rolled_back_folder_replaces_no_denial: one_url, one_cache);
async fn a_write_to_a_rolled_back_folder_replaces_no_denial(setup: Setup) {
    let mut rig = Rig::prepare(setup);
    let link = Proxy::to(rig.nats[0].port.address());
    rig.set("url", &format!("nats://{}", link.address()));
    rig.up().await;
    let denied = Denied::prepare(&rig).await;
    rig.ward.stop().await;
    // A snapshot of the disk, which nothing marks as a backup.
    copy_folder(&rig.folder.path("data"), &rig.folder.path("snapshot"));
    rig.ward.start().await;
    // A cache asks over NATS, so claimward has to be connected.
    rig.settle().await;
    denied.deny(&rig).await;
    rig.ward.stop().await;
    fs::remove_dir_all(rig.folder.path("data")).unwrap();
    copy_folder(&rig.folder.path("snapshot"), &rig.folder.path("data"));

    // These are stored, with a later `iat` than the servers', before claimward can have seen what those hold.
    link.cut();
    rig.set("deadline", "1s");
    rig.ward.start().await;
    let (api, other) = (&rig.api, Key::user().public());
    let (first, second) = tokio::join!(api.revoke(&denied.pushed.id, &other), api.revoke(&denied.suspended.id, &other));
    assert!(first.has_status(503)["stored"] == true && second.has_status(503)["stored"] == true);
    // An edit would be built on the snapshot's claims, and undo the later limit.
    assert_eq!(
        api.patch(&denied.tenant.id, json!({"nats": {"description": "new"}})).await.has_status(503)["stored"],
        false
    );
    rig.set("deadline", "15s");
    rig.ward.restart().await;
    link.mend();

    rig.settle().await;
    rig.api.wait_until_delivered(&denied.pushed.id).await;
    denied.assert_kept(&rig).await;
}

on!(an_empty_folder_adopts_what_the_servers_hold_and_says_so: one_url, one_full);
async fn an_empty_folder_adopts_what_the_servers_hold_and_says_so(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let denied = Denied::prepare(&rig).await;
    let mut owned = rig.account("owned").await;
    let revoked = owned.user();
    rig.nats.assert_admits(&revoked).await;
    tokio::join!(denied.deny(&rig), async { rig.api.revoke(&owned.id, &revoked.id).await.delivered() });

    rig.ward.stop().await;
    fs::remove_dir_all(rig.folder.path("data")).unwrap();
    rig.ward.start().await;
    rig.settle().await;

    rig.status_when(|status| warns(status, "empty data folder")).await;
    eventually("it is logged", async || rig.ward.process.log().contains("empty data folder")).await;
    // Their owners fill the store again from their own copies, which lack what claimward had added.
    owned.claims["iat"] = json!(now() + 60);
    rig.push(&owned).await.delivered();
    rig.push(&denied.pushed).await.delivered();
    rig.nats.assert_refuses(&revoked).await;
    denied.assert_kept(&rig).await;
}

on!(what_was_let_in_again_on_purpose_is_not_adopted_from_a_server_that_missed_it: three_url);
async fn what_was_let_in_again_on_purpose_is_not_adopted_from_a_server_that_missed_it(setup: Setup) {
    let mut rig = Rig::prepare(Setup { severable: true, ..setup });
    rig.set("url", &rig.nats[0].url());
    rig.up().await;
    let denied = Denied::prepare(&rig).await;
    for user in [&denied.revoked, &denied.suspended.user, &denied.pushed.user()] {
        rig.nats[2].connect(user).await;
    }
    denied.deny(&rig).await;
    rig.nats.route_proxies.iter().for_each(Proxy::cut);
    rig.set("deadline", "1s");
    rig.ward.restart().await;
    rig.status_when(|status| status["writable"] == true && status["absent"] == json!(["main-2"])).await;
    rig.api.lift(&denied.tenant.id, &denied.revoked.id).await.has_status(503);
    rig.api.resume(&denied.suspended.id).await.has_status(503);
    rig.api.resume(&denied.pushed.id).await.has_status(503);

    rig.set("deadline", "15s");
    rig.ward.restart().await;
    rig.nats.route_proxies.iter().for_each(Proxy::mend);

    rig.status_when(|status| status["undelivered_accounts"] == 0).await;
    for user in [&denied.revoked, &denied.suspended.user, &denied.pushed.user()] {
        rig.nats.assert_admits(user).await;
    }
    assert!(!warns(&rig.api.cluster("main").await, "behind"));
}

on!(the_restore_command_keeps_every_denial_without_the_servers_help: one_url);
async fn the_restore_command_keeps_every_denial_without_the_servers_help(setup: Setup) {
    let mut site = Site::start(setup).await;
    let (denied, deleted) = (Denied::prepare(&site).await, site.api.tenant("deleted").await);
    let home = &denied.tenant.id;
    let [gone, forgotten, changed, kept] = [
        site.token_login("gone", home).await,
        site.token_login("forgotten", home).await,
        site.token_login("changed", home).await,
        site.token_login("kept", home).await,
    ];
    run(&site, "backup", &[BACKUP]).await.succeeded();
    denied.deny(&site).await;
    site.api.delete_account(&deleted.id).await.delivered();
    site.api.delete("/v1/logins/gone").await.delivered();
    site.api.delete("/v1/logins/forgotten").await.delivered();
    let (replacement, added) = (site.token_login("changed", home).await, site.token_login("added", home).await);
    let later = site.api.tenant("later").await;
    assert_says(&run(&site, "restore", &[BACKUP]).await.failed(), "stop it first");
    site.down().await;
    // As a day later, when its tombstone has expired.
    let database = Connection::open(site.folder.path(DATABASE)).unwrap();
    assert_eq!(database.execute("DELETE FROM records WHERE id = 'forgotten'", []).unwrap(), 1);
    drop(database);

    let said = super::run(&site, "restore", &["claimward.backup"]).await.succeeded();

    for line in [
        &format!("Kept the revocation of {} in account {home}.", denied.revoked.id),
        &format!("Kept the suspension of account {}.", denied.pushed.id),
        &format!("Kept the deletion of account {}.", deleted.id),
        "Kept the deletion of login gone.",
        "Kept the deletion of login forgotten.",
        "Kept the change of login changed.",
        "Removed login added",
        "has no records from 20",
    ] {
        assert_says(&said, line);
    }
    site.up().await;
    site.nats.assert_refuses(&deleted.user).await;
    assert_eq!(site.api.account(&deleted.id).await["state"], "deleted");
    for (credential, admitted) in
        [(gone, false), (forgotten, false), (changed, false), (added, false), (replacement, true), (kept, true)]
    {
        assert_eq!(site.admits(&credential).await, admitted, "{}", credential.options);
    }
    site.nats.assert_admits(&site.api.new_user(&later.id).await).await;
    denied.assert_kept(&site).await;
}

#[tokio::test]
async fn a_restore_reads_what_it_can_of_a_damaged_store_and_says_what_it_could_not() {
    let mut rig = Rig::start(Setup::plain()).await;
    let (first, spoilt) = (rig.api.tenant("first").await, rig.api.tenant("spoilt").await);
    // So that the page which is lost does not have one of those.
    futures_util::future::join_all(["w", "x", "y", "z"].map(|name| rig.api.tenant(name))).await;
    let mut lost = Account::named("lost");
    lost.claims["nats"]["description"] = json!("in a page of its own ".repeat(300));
    rig.push(&lost).await.delivered();
    // Enough that the last account is on another page.
    futures_util::future::join_all(["a", "b", "c", "d"].map(|name| rig.api.tenant(name))).await;
    let last = rig.api.tenant("last").await;
    run(&rig, "backup", &[BACKUP]).await.succeeded();
    for tenant in [&first, &spoilt, &last] {
        rig.api.revoke(&tenant.id, &tenant.user.id).await.delivered();
    }
    rig.down().await;
    let database = Connection::open(rig.folder.path(DATABASE)).unwrap();
    database
        .execute("UPDATE accounts SET body = replace(body, ?, 'x') WHERE key = ?", [&spoilt.user.id, &spoilt.id])
        .unwrap();
    drop(database);
    let (bytes, jwt) = (fs::read(rig.folder.path(DATABASE)).unwrap(), rig.sign(&lost));
    let file = fs::File::options().write(true).open(rig.folder.path(DATABASE)).unwrap();
    let page = bytes.chunks(4096).position(|page| contains(page, &jwt.as_bytes()[4000..4100])).unwrap();
    file.write_all_at(&[0xA5; 4096], page as u64 * 4096).unwrap();

    let said = run(&rig, "restore", &[BACKUP]).await.succeeded();

    assert_says(&said, &format!("account {} is damaged", spoilt.id));
    assert_says(&said, "could not be read whole");
    rig.up().await;
    for tenant in [&first, &spoilt, &last] {
        rig.nats.assert_refuses(&tenant.user).await;
        rig.nats.assert_admits(&rig.api.new_user(&tenant.id).await).await;
    }
    rig.nats.assert_admits(&lost.user()).await;
}

#[tokio::test]
async fn a_restore_that_fails_or_is_cut_short_loses_nothing() {
    let mut rig = Rig::start(Setup::plain()).await;
    let tenant = rig.api.tenant("orders").await;
    run(&rig, "backup", &[BACKUP]).await.succeeded();
    rig.api.revoke(&tenant.id, &tenant.user.id).await.delivered();
    // Killed, so that the revocation is only in the journal.
    rig.ward.kill();
    rig.nats.stop().await;
    rig.folder.write("notes.txt", "no database ".repeat(100));
    assert_says(&run(&rig, "restore", &["notes.txt"]).await.failed(), "notes.txt");
    assert_says(&run(&rig, "restore", &["missing"]).await.failed(), "there is no backup");

    // As after a crash between the two moves.
    fs::create_dir(rig.folder.path("data/restoring")).unwrap();
    fs::rename(rig.folder.path("data/claimward.db-wal"), rig.folder.path("data/restoring/claimward.db-wal")).unwrap();
    assert_says(&rig.ward.refusal_to_start().await, "run `claimward restore` again");
    assert_says(&run(&rig, "restore", &[BACKUP]).await.succeeded(), "The replaced files are in");

    rig.up().await;
    rig.nats.assert_refuses(&tenant.user).await;

    // A restore that has finished is no evidence for the next one.
    rig.down().await;
    fs::remove_dir_all(rig.folder.path("data")).unwrap();
    Connection::open(rig.folder.path(BACKUP)).unwrap().execute("UPDATE audit SET time = 0", []).unwrap();
    for _ in 0..2 {
        assert_says(&run(&rig, "restore", &[BACKUP]).await.succeeded(), "no records from 1970");
    }
}

on!(a_resume_just_after_a_restore_lets_in_nobody_who_was_shut_out_since: one_url);
async fn a_resume_just_after_a_restore_lets_in_nobody_who_was_shut_out_since(setup: Setup) {
    let mut rig = Rig::prepare(setup.impatient());
    let link = Proxy::to(rig.nats[0].port.address());
    rig.set("url", &format!("nats://{}", link.address()));
    rig.up().await;
    let tenant = rig.api.tenant("orders").await;
    rig.api.suspend(&tenant.id).await.delivered();
    run(&rig, "backup", &[BACKUP]).await.succeeded();
    rig.api.resume(&tenant.id).await.delivered();
    // claimward's own key has leaked, and is replaced.
    rig.api.patch(&tenant.id, json!({"nats": {"signing_keys": []}})).await.delivered();
    let (revoked, kept) = (rig.api.new_user(&tenant.id).await, rig.api.new_user(&tenant.id).await);
    rig.api.revoke(&tenant.id, &revoked.id).await.delivered();
    rig.nats.assert_admits(&kept).await;
    link.cut();
    copy_backup_in(&mut rig).await;

    assert_eq!(rig.api.resume(&tenant.id).await.has_status(503)["stored"], false);
    // A denial is stored all the same, and must not make the server's JWT look outdated.
    assert_eq!(rig.api.revoke(&tenant.id, &Key::user().public()).await.has_status(503)["stored"], true);
    link.mend();
    insist(async || rig.api.resume(&tenant.id).await).await.delivered();

    rig.nats.assert_admits(&kept).await;
    rig.nats.assert_refuses(&revoked).await;
    rig.nats.assert_refuses(&tenant.user).await;
}

on!(a_file_that_a_cache_loads_after_the_first_audit_is_not_replaced_unread: one_cache);
async fn a_file_that_a_cache_loads_after_the_first_audit_is_not_replaced_unread(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let tenant = rig.api.tenant("orders").await;
    let revoked = rig.api.new_user(&tenant.id).await;
    run(&rig, "backup", &[BACKUP]).await.succeeded();
    rig.api.revoke(&tenant.id, &revoked.id).await.delivered();
    rig.restart_servers().await;
    copy_backup_in(&mut rig).await;
    rig.status_when(|status| status["writable"] == true && !warns(status, "restored")).await;
    rig.nats.assert_admits(&tenant.user).await;

    rig.api.new_user(&tenant.id).await;

    rig.nats.assert_refuses(&revoked).await;
}

#[tokio::test]
async fn a_backup_can_be_added_after_a_start_with_an_empty_folder() {
    let mut rig = Rig::start(Setup::plain()).await;
    let exports = json!([{"subject": "news", "type": "stream"}]);
    let body = json!({"name": "orders", "external_id": "17", "claims": {"nats": {"exports": exports}}, "user": {}});
    let tenant = Tenant::of(&rig.api.create(body).await);
    rig.nats.assert_admits(&tenant.user).await;
    run(&rig, "backup", &[BACKUP]).await.succeeded();
    rig.api.suspend(&tenant.id).await.delivered();
    rig.ward.stop().await;
    fs::remove_dir_all(rig.folder.path("data")).unwrap();
    rig.ward.start().await;
    rig.api.get_when(&format!("/v1/accounts/{}", tenant.id), |account| account["state"] == "suspended").await;
    rig.ward.stop().await;
    let claims =
        json!({"iat": now() + 60, "name": "orders", "sub": tenant.id, "nats": {"type": "account", "version": 2}});
    rig.folder.write("newer.jwt", rig.nats.operator.signer.sign_jwt(&claims));
    run(&rig, "import", &["newer.jwt", "--dry-run"]).await.succeeded();

    assert_says(&run(&rig, "restore", &[BACKUP]).await.succeeded(), "Kept the suspension");

    for arguments in [&["newer.jwt", "--dry-run"][..], &["newer.jwt"]] {
        assert_says(&run(&rig, "import", arguments).await.failed(), "the store is restored");
    }
    rig.ward.start().await;
    rig.settle().await;
    rig.nats.assert_refuses(&tenant.user).await;
    rig.api.resume(&tenant.id).await.delivered();
    let account = rig.api.account(&tenant.id).await;
    assert_eq!((&account["claims"]["nats"]["exports"], &account["external_id"]), (&exports, &json!("17")));
    rig.nats.assert_admits(&tenant.user).await;
    rig.nats.assert_admits(&rig.api.new_user(&tenant.id).await).await;
}

on!(long no_replica_serves_a_restored_log_before_the_servers_are_compared: three_url);
async fn no_replica_serves_a_restored_log_before_the_servers_are_compared(setup: Setup) {
    let mut pods = Pods::start(setup).await;
    let tenant = pods.apis[0].tenant("orders").await;
    let revoked = pods.apis[0].new_user(&tenant.id).await;
    Finished::run(pods.wards[0].configured("backup").arg(pods.folder.path(BACKUP))).await.succeeded();
    pods.apis[0].revoke(&tenant.id, &revoked.id).await.delivered();
    assert!(!pods.nats[0].admits(&revoked).await);
    for n in 0..3 {
        pods.wards[n].kill();
        fs::remove_dir_all(pods.data(n)).unwrap();
    }
    pods.log_client().await.delete_stream(STREAM).await;

    Finished::run(pods.wards[0].configured("restore").arg(pods.folder.path(BACKUP))).await.succeeded();
    for n in 0..3 {
        pods.launch_replica(n).await;
    }

    eventually("the tenant is let in", async || {
        assert!(!pods.nats[2].admits(&revoked).await);
        pods.nats[2].admits(&tenant.user).await
    })
    .await;
    pods.nats.assert_refuses(&revoked).await;
    pods.settle().await;
    assert_eq!(column(&pods.apis[1].revocations(&tenant.id).await, "user"), [&revoked.id]);
}
