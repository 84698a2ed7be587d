//! Backups, and their restore.

use std::{
    cell::{Cell, RefCell},
    fs,
    os::unix::fs::PermissionsExt,
};

use futures_util::future::join_all;

use super::{assert_says, run};
use crate::rig::*;

on!(a_backup_taken_under_load_restores_whole: one_url);
async fn a_backup_taken_under_load_restores_whole(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let tenant = rig.api.tenant("tenant").await;
    let revoked = rig.api.new_user(&tenant.id).await;
    rig.api.revoke(&tenant.id, &revoked.id).await.delivered();

    let (answered, done) = (RefCell::new(Vec::new()), Cell::new(false));
    let load = join_all((0..4).map(async |_| {
        while !done.get() {
            let account = rig.account("load").await;
            answered.borrow_mut().push(account);
        }
    }));
    let (_, before_backup) = tokio::join!(load, async {
        eventually("there is load", async || answered.borrow().len() >= 20).await;
        let before = answered.borrow().clone();
        run(&rig, "backup", &["claimward.backup"]).await.succeeded();
        done.set(true);
        before
    });
    assert_eq!(rig.folder.path("claimward.backup").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!contains(&fs::read(rig.folder.path("claimward.backup")).unwrap(), MASTER_KEY.as_bytes()));

    rig.ward.kill();
    rig.nats.stop().await;
    fs::remove_dir_all(rig.folder.path("data")).unwrap();
    assert_says(&run(&rig, "restore", &["claimward.backup"]).await.succeeded(), "there is no store");
    rig.up().await;
    for account in &before_backup {
        assert_eq!(rig.stored(&account.id).await, rig.sign(account));
        rig.nats.assert_admits(&account.user()).await;
    }
    assert_eq!(rig.api.cluster("main").await["accounts"], rig.api.accounts("").await.len());
    rig.nats.assert_admits(&tenant.user).await;
    rig.nats.assert_refuses(&revoked).await;
    rig.nats.assert_admits(&rig.api.new_user(&tenant.id).await).await;
}

#[tokio::test]
async fn a_backup_never_overwrites_and_needs_a_store_that_it_can_read() {
    let mut rig = Rig::prepare(Setup::plain());
    assert_says(&run(&rig, "backup", &["copy"]).await.failed(), "there is no store");
    assert!(!rig.folder.path("data").exists());
    rig.ward.start().await;
    rig.ward.stop().await;

    rig.folder.write("out/taken", "mine");
    assert_says(&run(&rig, "backup", &["out/taken"]).await.failed(), "never overwrites");
    assert_eq!(rig.folder.read("out/taken"), "mine");
    run(&rig, "backup", &["out/whole"]).await.succeeded();

    let alter = |sql| rusqlite::Connection::open(rig.folder.path("data/claimward.db")).unwrap().execute_batch(sql);
    alter(
        "CREATE TABLE t (n); INSERT INTO t VALUES (NULL); PRAGMA writable_schema = ON;
         UPDATE sqlite_schema SET sql = 'CREATE TABLE t (n NOT NULL)' WHERE name = 't'",
    )
    .unwrap();
    assert_says(&run(&rig, "backup", &["out/damaged"]).await.failed(), "integrity check");
    alter("PRAGMA user_version = 1000").unwrap();
    assert_says(&run(&rig, "backup", &["out/newer"]).await.failed(), "newer release");
    assert_eq!(files_under(&rig.folder.path("out")).len(), 2);
}
