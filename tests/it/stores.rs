//! What each release stored opens whole. The files in tests/stores never change; each new format adds a folder.

use std::{fs, path::Path, time::Instant};

use rusqlite::{Connection, OpenFlags};

use crate::rig::*;

#[tokio::test]
async fn a_store_of_every_released_format_opens_whole() {
    let formats: Vec<_> =
        fs::read_dir(in_repository("tests/stores")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(formats.len(), fs::read_dir(in_repository("sql")).unwrap().count());
    for format in formats {
        let (mut rig, _) = with_store_of(&format);
        assert_opens_whole(&mut rig, &format).await;
    }
}

/// With `MIGRATED_ACCOUNTS` and `--nocapture` it also measures a migration.
#[tokio::test]
async fn a_migration_that_is_killed_loses_nothing_and_is_done_again() {
    let format = in_repository("tests/stores/2");
    let count: i64 = std::env::var("MIGRATED_ACCOUNTS").map_or(10_000, |count| count.parse().unwrap());
    let number = |db: &Connection, sql: &str| db.query_one(sql, [], |row| row.get::<_, i64>(0)).unwrap();
    // On a busy machine the migration can end before the signal arrives.
    for _ in 0..10 {
        let (mut rig, db) = with_store_of(&format);
        db.execute_batch(&format!(
            "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {count})
             INSERT INTO accounts SELECT hex(randomblob(28)), 'copies', n, generation, state, name, issuer, NULL, NULL, 0, 0, served, body
             FROM copies, (SELECT * FROM accounts ORDER BY length(body) DESC LIMIT 1);
             PRAGMA journal_mode = WAL"
        ))
        .unwrap();
        drop(db);
        let (path, journal) = (rig.folder.path("data/claimward.db"), rig.folder.path("data/claimward.db-wal"));

        let mut serve = rig.ward.configured("serve");
        rig.ward.process.spawn(&mut serve);
        eventually("rows are being rewritten", async || journal.metadata().is_ok_and(|it| it.len() > 1 << 20)).await;
        rig.ward.kill();
        // Read-only, so that the journal stays as the crash has left it.
        if number(&Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap(), "PRAGMA user_version")
            > 2
        {
            continue;
        }

        let started = Instant::now();
        rig.ward.process.spawn(&mut serve);
        within(10 * PATIENCE, "the store is migrated", async || rig.ward.ops.answers("/readyz").await).await;
        println!("{count} accounts, {} MB: {:?}", path.metadata().unwrap().len() / 1_000_000, started.elapsed());
        rig.ward.stop().await;
        let db = Connection::open(&path).unwrap();
        assert_eq!(number(&db, "SELECT count(*) FROM accounts WHERE cluster = 'copies' AND checksum != 0"), count);
        db.execute("DELETE FROM accounts WHERE cluster = 'copies'", []).unwrap();
        drop(db);
        return assert_opens_whole(&mut rig, &format).await;
    }
    panic!("no migration was killed before it ended");
}

fn with_store_of(format: &Path) -> (Rig, Connection) {
    let (mut rig, read) = (Rig::prepare(Setup::plain()), |name: &str| fs::read_to_string(format.join(name)).unwrap());
    fs::create_dir(rig.folder.path("data")).unwrap();
    let db = Connection::open(rig.folder.path("data/claimward.db")).unwrap();
    db.execute_batch(&read("store.sql")).unwrap();
    rig.folder.write("then.jwt", read("operator.jwt"));
    // Without credentials, so that nothing connects to the URL that the store remembers.
    rig.ward.config["clusters"]["main"] = json!({"url": rig.nats[0].url(), "operator_jwt_file": "then.jwt"});
    rig.ward.config["audit_retention"] = json!("never");
    (rig, db)
}

async fn assert_opens_whole(rig: &mut Rig, format: &Path) {
    let read = |name: &str| fs::read_to_string(format.join(name)).unwrap();
    rig.ward.start().await;

    let answers: Value = serde_json::from_str(&read("answers.json")).unwrap();
    for (path, then) in answers.as_object().unwrap() {
        assert_still_has(&rig.api.get(path).await.ok(), then, path);
    }
    for account in list(&answers["/v1/accounts"]["accounts"]) {
        assert_eq!(rig.ward.served(text(&account["account"])).await, account["jwt"]);
    }

    rig.ward.stop().await;
    let rekeyed =
        Finished::run(rig.ward.configured("rekey").arg("--new-key-file").arg(rig.folder.path("new.key"))).await;
    let sealed: usize =
        [r#""seed":""#, r#""answer":""#].map(|field| read("store.sql").matches(field).count()).iter().sum();
    assert!(sealed >= 3 && rekeyed.succeeded().starts_with(&format!("{sealed} secrets were sealed")));
}

/// Later releases may add fields.
fn assert_still_has(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, value)| assert_still_has(&now[name], value, &format!("{place} {name}")))
        }
        Value::Array(items) => {
            assert_eq!(list(now).len(), items.len(), "{place}");
            list(now).iter().zip(items).for_each(|(now, then)| assert_still_has(now, then, place));
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}
