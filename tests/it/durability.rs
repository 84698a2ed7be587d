//! Crashes, shutdowns and the data folder.

use std::cell::Cell;
use std::fs;

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::rig::*;

on!(a_crash_amid_pushes_loses_none_that_was_answered: one_full);
async fn a_crash_amid_pushes_loses_none_that_was_answered(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let mut accounts = join_all((0..16).map(async |n| rig.account(&format!("busy {n}")).await)).await;
    let mut random = Random(2);

    for _ in 0..3 {
        let (answered, crash_at) = (Cell::new(0), 20 + random.below(60));
        let writers = accounts.iter_mut().map(async |account| {
            let mut confirmed = rig.stored(&account.id).await;
            loop {
                let jwt = rig.sign(account.revise());
                let request = rig.api.request("PUT", &format!("/v1/accounts/{}", account.id));
                let Ok(reply) = Reply::attempt(request.body(jwt.clone())).await else {
                    return [confirmed, jwt];
                };
                reply.delivered();
                confirmed = jwt;
                if answered.replace(answered.get() + 1) == crash_at {
                    rig.ward.process.signal(Signal::KILL);
                }
            }
        });
        let candidates = join_all(writers).await;
        rig.ward.kill();
        rig.ward.start().await;

        for (account, old_or_new) in accounts.iter().zip(candidates) {
            let stored = rig.stored(&account.id).await;
            assert!(old_or_new.contains(&stored), "{} is neither old nor new", account.id);
            rig.api.wait_until_delivered(&account.id).await;
            assert_eq!(fs::read_to_string(rig.nats[0].jwt_file(&account.id)).unwrap(), stored);
        }
    }
}

on!(a_caller_that_hangs_up_does_not_stop_delivery: one_full);
async fn a_caller_that_hangs_up_does_not_stop_delivery(setup: Setup) {
    let mut rig = Rig::start(setup).await;
    let mut account = rig.account("orders").await;
    let user = account.user();
    // With the server away, nothing can have been pushed by the time the caller leaves.
    rig.nats.stop().await;
    let jwt = rig.sign(account.revise_revoking(&user));
    let mut caller = TcpStream::connect(rig.ward.api_port.address()).await.unwrap();
    let head = format!("PUT /v1/accounts/{} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {ADMIN_TOKEN}", account.id);
    caller.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{jwt}", jwt.len()).as_bytes()).await.unwrap();
    eventually("the push is stored", async || rig.stored(&account.id).await == jwt).await;

    drop(caller);
    rig.nats.start().await;

    rig.api.wait_until_delivered(&account.id).await;
    rig.nats.assert_refuses(&user).await;
}

#[tokio::test]
async fn sigterm_finishes_the_writes_that_were_taken() {
    let mut rig = Rig::start(Setup::plain()).await;
    let mut account = rig.account("orders").await;
    let user = account.user();
    // The lookup that this causes keeps the next write open for two seconds.
    rig.nats.assert_admits(&user).await;
    let jwt = rig.sign(account.revise_revoking(&user));

    let (reply, ()) = tokio::join!(rig.api.push(&jwt), async {
        eventually("the push is stored", async || rig.stored(&account.id).await == jwt).await;
        rig.ward.process.signal(Signal::TERM);
    });

    reply.delivered();
    assert_eq!(rig.ward.process.exit().await.code(), Some(0));
    assert_eq!(rig.nats[0].loaded(&account.id).await.unwrap(), jwt);
}

#[tokio::test]
async fn one_process_owns_a_data_folder() {
    let mut first = Rig::start(Setup::plain()).await;
    let mut second = Ward::new(&first.folder);
    second.config["clusters"] = first.ward.config["clusters"].clone();

    let said = second.refusal_to_start().await;

    assert!(said.contains("data"), "{said}");
    first.ward.write_config();
    let account = first.account("orders").await;
    first.ward.kill();
    second.start().await;
    assert_eq!(second.served(&account.id).await, first.sign(&account));
}

#[tokio::test]
async fn a_store_from_a_newer_version_is_refused_and_untouched() {
    let mut rig = Rig::prepare(Setup::plain());
    rig.ward.start().await;
    rig.ward.stop().await;
    let path = rig.folder.path("data/claimward.db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 9999).unwrap();
    let before = fs::read(&path).unwrap();

    let said = rig.ward.refusal_to_start().await;

    assert!(said.contains("9999"), "{said}");
    assert!(fs::read(&path).unwrap() == before, "the database was changed");
}

#[tokio::test]
async fn a_store_that_is_no_database_is_refused_and_untouched() {
    let rig = Rig::prepare(Setup::plain());
    let content = "This is not a database.\n".repeat(500);
    rig.folder.write("data/claimward.db", &content);

    rig.ward.refusal_to_start().await;

    assert!(rig.folder.read("data/claimward.db") == content, "the file was changed");
}
