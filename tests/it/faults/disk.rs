//! A disk that is full or read-only, and a database that is damaged or gone.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;

use futures_util::future::join_all;
use rusqlite::Connection;

use super::harness::*;

/// A write past the limit on a file's size then fails, as on a full disk, and does not end the process.
const NO_SIGNAL: &str = "trap '' XFSZ";
const DATABASE: &str = "data/claimward.db";
const PAGE: u64 = 4096;

#[tokio::test]
async fn on_a_full_disk_writes_fail_whole_and_all_else_goes_on_until_there_is_room() {
    let mut site = Site::prepare(Setup::plain());
    let ward = Watched::up_after(&mut site, NO_SIGNAL).await;
    site.wait_for_responder().await;
    let (mut account, new) = (site.account("orders").await, Account::named("billing"));
    let (id, user) = (account.id.clone(), account.user());
    let robot = site.token_login("robot", &id).await;
    let before = site.api.account(&id).await;

    // The log is a file too.
    ward.limit_files_to(Some(0));

    for reply in [
        site.push(account.revise()).await,
        site.push(&new).await,
        site.api.revoke(&id, &user.id).await,
        site.api.suspend(&id).await,
        site.api.delete_account(&id).await,
        site.api.issue(&id, json!({})).await,
        site.api.create(json!({"name": "tenant", "user": {}})).await,
        site.put_login("second", &id, json!({"token": true})).await,
        site.api.delete("/v1/logins/robot").await,
    ] {
        let problem = reply.problem(503, "store_unavailable");
        assert!(problem["stored"] == false && problem["delivered"] == false, "{reply}");
        assert_mentions(&problem["detail"], "disk I/O error");
    }
    assert_mentions(&site.ward.ops.get("/readyz/writes").await.has_status(503), "disk");
    assert_eq!(site.ward.metric("claimward_cluster_writable", &[]).await, 0.0);
    site.ward.ops.get("/readyz").await.ok();
    assert_eq!(site.api.account(&id).await, before);
    site.ward.lookup(&new.id).await.has_status(404);
    site.nats.assert_admits(&user).await;
    site.enter(&robot).await;

    ward.limit_files_to(None);

    site.api.revoke(&id, &user.id).await.delivered();
    site.nats.assert_refuses(&user).await;
    site.ward.ops.get("/readyz/writes").await.ok();
    site.ward.kill();
    assert_intact(&site);
}

#[tokio::test]
async fn a_disk_that_fills_at_any_point_of_a_creation_leaves_a_whole_tenant_or_none() {
    let mut rig = Rig::prepare(Setup::plain().impatient());
    let ward = Watched::up_after(&mut rig, NO_SIGNAL).await;
    let create = async |name: &str| {
        Reply::to(rig.api.creation(name, &json!({"name": name, "external_id": name, "user": {}}))).await
    };

    // Each try gets further into the journal, and ends in the middle of a page.
    let mut failed = Vec::new();
    for room in (0..).step_by(3 * PAGE as usize + 1000) {
        // A read waits for what is written lazily.
        rig.api.accounts("state=pending").await;
        ward.limit_files_to(Some(fs::metadata(rig.folder.path("data/claimward.db-wal")).unwrap().len() + room));
        let name = format!("tenant-{room}");
        let reply = create(&name).await;
        ward.limit_files_to(None);
        if reply.status == 201 {
            rig.nats.assert_admits(&Tenant::of(&reply).user).await;
            break;
        }
        assert!(reply.has_status(503)["user"].is_null() && failed.len() < 200, "{reply}");
        failed.push(name);
    }

    eventually("nothing is pending", async || rig.api.accounts("state=pending").await.is_empty()).await;
    assert!(!rig.api.accounts("state=deleted").await.is_empty(), "no try got as far as its account");
    assert_eq!(rig.api.accounts("state=active").await.len(), 2, "the system account and the last try");
    for name in failed {
        eventually("the request can be repeated", async || create(&name).await.status == 201).await;
    }
    rig.ward.kill();
    assert_intact(&rig);
}

#[tokio::test]
async fn after_a_crash_on_a_full_disk_servers_can_start() {
    let mut rig = Rig::start(Setup::plain()).await;
    let account = rig.account("orders").await;
    let user = account.user();
    rig.nats.stop().await;
    rig.ward.kill();

    // 32 KiB, which is the journal's index that the crash has left. The journal itself is longer.
    let ward = Watched::start_after(&mut rig, &format!("{NO_SIGNAL}; ulimit -S -f 64")).await;
    rig.nats.start().await;

    rig.nats.assert_admits(&user).await;
    rig.api.revoke(&account.id, &user.id).await.problem(503, "store_unavailable");
    ward.limit_files_to(None);
    rig.api.revoke(&account.id, &user.id).await.delivered();
    rig.nats.assert_refuses(&user).await;
}

#[tokio::test]
async fn a_read_only_folder_or_database_is_named_and_untouched() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.start().await;
    rig.ward.stop().await;
    let before = fs::read(rig.folder.path(DATABASE)).unwrap();

    for (name, read_only, usual) in [("data", 0o500, 0o700), (DATABASE, 0o400, 0o600)] {
        let (serve, mut command) = (rig.ward.configured("serve"), Command::new("setpriv"));
        if rustix::process::geteuid().is_root() {
            // Without this capability, modes bind root too.
            command.args(["--bounding-set=-dac_override", "--inh-caps=-dac_override"]);
        }
        for journal in ["-wal", "-shm"] {
            fs::remove_file(rig.folder.path(&format!("{DATABASE}{journal}"))).ok();
        }
        fs::set_permissions(rig.folder.path(name), Permissions::from_mode(read_only)).unwrap();
        let finished = Finished::run(command.arg(serve.get_program()).args(serve.get_args())).await;
        fs::set_permissions(rig.folder.path(name), Permissions::from_mode(usual)).unwrap();

        let said = finished.failed();
        assert!(said.contains(rig.folder.path("data").to_str().unwrap()), "{said}");
        assert!(said.contains("Permission denied") || said.contains("readonly"), "{said}");
        assert!(fs::read(rig.folder.path(DATABASE)).unwrap() == before, "the database was changed");
    }
    rig.ward.start().await;
}

#[tokio::test]
async fn an_unreadable_page_is_a_503_and_never_a_404_and_spares_the_other_accounts() {
    let mut rig = Rig::start(Setup::plain()).await;
    // Some come first, so that the system account is on another page.
    let spared = join_all((0..8).map(|_| rig.account("spared"))).await.remove(0);
    let mut account = rig.account("orders").await;
    let (jwt, user) = (rig.sign(&account), account.user());
    rig.ward.stop().await;
    checkpoint(&rig);
    let good = fs::read(rig.folder.path(DATABASE)).unwrap();
    let page = good.chunks(PAGE as usize).position(|page| contains(page, jwt.as_bytes())).unwrap() as u64;
    let file = File::options().write(true).open(rig.folder.path(DATABASE)).unwrap();

    file.write_all_at(&[0xA5; PAGE as usize], page * PAGE).unwrap();
    rig.ward.start().await;

    rig.ward.lookup(&account.id).await.has_status(503);
    rig.nats.assert_refuses(&user).await;
    rig.api.get(&format!("/v1/accounts/{}", account.id)).await.problem(503, "store_unavailable");
    assert_eq!(rig.push(account.revise()).await.problem(503, "store_unavailable")["stored"], false);
    assert!(rig.ward.process.log().contains("a lookup failed"));
    rig.nats.assert_admits(&spared.user()).await;

    file.write_all_at(&good[(page * PAGE) as usize..][..PAGE as usize], page * PAGE).unwrap();

    eventually("the page is read again", async || rig.ward.lookup(&account.id).await.text == jwt).await;
    eventually("the push is taken", async || rig.push(&account).await.status == 200).await;
    rig.nats.assert_admits(&user).await;
}

#[tokio::test]
async fn a_scrape_does_not_wait_for_a_commit() {
    let rig = Rig::start(Setup::plain()).await;
    let database = Connection::open(rig.folder.path(DATABASE)).unwrap();
    // As a disk that has stalled. A commit gives up after 5 s.
    database.execute_batch("BEGIN IMMEDIATE").unwrap();

    // Its audit entry is written lazily.
    rig.api.suspend(&Account::named("unknown").id).await.problem(404, "not_found");

    assert_eq!(rig.ward.metric("claimward_cluster_writable", &[]).await, 1.0);
}

#[tokio::test]
async fn a_damaged_record_is_the_stores_fault_and_not_the_callers() {
    let rig = Rig::start(Setup::plain()).await;
    let database = Connection::open(rig.folder.path(DATABASE)).unwrap();

    for damage in
        ["body = substr(body, 1, 99)", "body = replace(body, 'orders', 'ordure')", "served = substr(served, 1, 99)"]
    {
        let id = rig.account("orders").await.id;
        database.execute(&format!("UPDATE accounts SET {damage} WHERE key = ?"), [&id]).unwrap();
        // claimward takes itself for the only writer, and looks again after a commit of its own.
        rig.account("billing").await;

        let problem = rig.api.suspend(&id).await.problem(503, "store_unavailable");

        assert_mentions(&problem["detail"], "damaged");
        assert_eq!(problem["stored"], false);
    }
}

#[tokio::test]
async fn a_database_that_was_cut_short_is_refused_and_untouched() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.start().await;
    rig.ward.stop().await;
    checkpoint(&rig);
    let mut bytes = fs::read(rig.folder.path(DATABASE)).unwrap();
    for (length, complaint) in [(bytes.len() / 2, "malformed"), (1, "cut short"), (0, "cut short")] {
        bytes.truncate(length);
        rig.folder.write(DATABASE, &bytes);

        let said = rig.ward.refusal_to_start().await;

        assert!(said.contains("claimward.db") && said.contains(complaint), "{said}");
        assert!(fs::read(rig.folder.path(DATABASE)).unwrap() == bytes, "the database was changed");
    }
    fs::remove_file(rig.folder.path(DATABASE)).unwrap();
    rig.folder.write("data/claimward.db-wal", "commits");
    assert!(rig.ward.refusal_to_start().await.contains("restore a backup"));
}

#[tokio::test]
async fn a_disk_without_a_free_block_is_named() {
    let mut rig = Rig::prepare(Setup::plain());
    let data = rig.folder.path("data");
    fs::create_dir(&data).unwrap();
    let on_a_small_disk = r#"mount -t tmpfs -o size=8m none "$0" && exec "$@""#;
    Watched::up_after(&mut rig, &format!("exec unshare -rm sh -c '{on_a_small_disk}' {data:?} \"$@\"")).await;
    let account = rig.account("orders").await;
    let (user, ballast) =
        (account.user(), format!("/proc/{}/root{}/ballast", rig.folder.read("pid").trim(), data.display()));

    assert_eq!(fs::write(&ballast, vec![0; 8 * MIB as usize]).unwrap_err().kind(), std::io::ErrorKind::StorageFull);

    let problem = rig.api.revoke(&account.id, &user.id).await.problem(503, "store_unavailable");
    assert_mentions(&problem["detail"], "disk is full");
    rig.nats.assert_admits(&user).await;
    fs::remove_file(ballast).unwrap();
    rig.api.revoke(&account.id, &user.id).await.delivered();
    rig.nats.assert_refuses(&user).await;
}

/// Moves whatever is in the journal into the database's own file.
fn checkpoint(rig: &Rig) {
    Connection::open(rig.folder.path(DATABASE)).unwrap().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
}

fn assert_intact(rig: &Rig) {
    let database = Connection::open(rig.folder.path(DATABASE)).unwrap();
    assert_eq!(database.query_one("PRAGMA integrity_check", [], |row| row.get::<_, String>(0)).unwrap(), "ok");
}

#[tokio::test]
async fn readiness_for_writes_returns_without_a_write() {
    let mut rig = Rig::prepare(Setup::plain());
    let ward = Watched::up_after(&mut rig, NO_SIGNAL).await;
    // Otherwise the retries have something to write.
    rig.api.wait_until_delivered(&rig.nats.operator.system.id).await;
    throughout(A_FEW_POLLS, "it is ready", async || rig.ward.ops.answers("/readyz/writes").await).await;
    ward.limit_files_to(Some(0));
    rig.push(&Account::named("orders")).await.problem(503, "store_unavailable");
    throughout(A_FEW_POLLS, "it is not ready", async || !rig.ward.ops.answers("/readyz/writes").await).await;

    ward.limit_files_to(None);

    // A balancer that goes by this would never send the write that shows the disk to work.
    within(PATIENCE / 3, "it is ready", async || rig.ward.ops.answers("/readyz/writes").await).await;
}

#[tokio::test]
async fn no_write_is_taken_into_files_that_the_next_start_would_not_find() {
    let mut rig = Rig::start(Setup::plain()).await;
    let account = rig.account("orders").await;
    let (user, backup) = (account.user(), rig.folder.path("backup"));
    Finished::run(rig.ward.configured("backup").arg(&backup)).await.succeeded();

    for name in [DATABASE, "data/claimward.db-wal"] {
        let (path, aside) = (rig.folder.path(name), rig.folder.path("aside"));
        fs::rename(&path, &aside).unwrap();
        assert_eq!(rig.api.revoke(&account.id, &user.id).await.problem(503, "store_unavailable")["stored"], false);

        // As when a backup is restored under a running claimward.
        fs::copy(&aside, &path).unwrap();
        let problem = rig.api.revoke(&account.id, &user.id).await.problem(503, "store_unavailable");
        assert_mentions(&problem["detail"], "removed or replaced");
        fs::rename(&aside, &path).unwrap();
    }

    rig.api.revoke(&account.id, &user.id).await.delivered();
    rig.nats.assert_refuses(&user).await;

    // A copy into the same file keeps its inode, and leaves the journal of the database that it replaces.
    fs::copy(&backup, rig.folder.path(DATABASE)).unwrap();
    rig.api.revoke(&account.id, &account.user().id).await.problem(503, "store_unavailable");
    rig.ward.kill();
    assert!(rig.ward.refusal_to_start().await.contains("is a backup"));
}
