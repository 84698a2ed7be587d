use rusqlite::Connection;
use tempfile::TempDir;

use super::*;
use crate::{claims::*, config::MasterKey, model::*};

fn account(cluster: &str, key: AccountKey) -> Account {
    let mut account = Account::new(key, cluster, false, Source::pushed("source"));
    account.served.jwt = "served".into();
    account.served.issuer = Some(OperatorSeed::generate().public());
    account.generation = 1;
    account
}

fn vault(byte: u8) -> Vault {
    Vault::new(MasterKey([byte; 32].into()))
}

#[tokio::test]
async fn of_two_writers_that_read_the_same_version_one_loses() {
    let folder = TempDir::new().unwrap();
    let (store, key) = (Store::open(folder.path()).unwrap(), AccountSeed::generate().public());
    let version = store.put_account(account("a", key), None, false, Vec::new()).await.unwrap();
    let write = || store.put_account(account("a", key), Some(version), false, vec![AuditEntry::own(1, Action::Push)]);
    assert_eq!(tokio::join!(write(), write()), (Ok(version + 1), Err(StoreError::Conflict)));
    assert_eq!(store.audit_log(AuditFilter { limit: 9, ..AuditFilter::default() }).await.unwrap().len(), 1);

    assert_eq!(store.put_account(account("b", key), None, false, Vec::new()).await, Err(StoreError::Conflict));
    store.put_account(account("b", key), None, true, Vec::new()).await.unwrap();
    assert_eq!(store.clusters_of(key).unwrap(), ["a", "b"]);
    assert_eq!((store.account_counts("a").unwrap().total(), store.account_counts("b").unwrap().total()), (1, 1));
}

#[tokio::test]
async fn an_account_is_owed_until_its_latest_generation_is_confirmed() {
    let folder = TempDir::new().unwrap();
    let (store, key) = (Store::open(folder.path()).unwrap(), AccountSeed::generate().public());
    let first = store.put_account(account("a", key), None, false, Vec::new()).await.unwrap();
    let second = store
        .put_account(Account { generation: 2, ..account("a", key) }, Some(first), false, Vec::new())
        .await
        .unwrap();
    store.note_delivered("a", key, 1);
    drop(store);

    let store = Store::open(folder.path()).unwrap();
    assert_eq!(store.pending_delivery("a", key).unwrap().unwrap().observed, 1);
    assert!(store.delivered_through("a").unwrap() < second);
    store.note_delivered("a", key, 2);
    store.flush_lazy_writes().await.unwrap();
    assert!(store.pending_delivery("a", key).unwrap().is_none());
    assert_eq!(store.delivered_through("a"), Ok(second));
}

#[tokio::test]
async fn a_new_signature_loses_to_a_change_and_is_owed_unless_it_is_delivered() {
    let (folder, issuer) = (TempDir::new().unwrap(), OperatorSeed::generate().public());
    let (store, keys) = (Store::open(folder.path()).unwrap(), [(); 3].map(|()| AccountSeed::generate().public()));
    for key in keys {
        store.put_account(account("a", key), None, false, Vec::new()).await.unwrap();
        store.note_delivered("a", key, 1);
    }
    let read = store.not_signed_by("a", issuer, 0, 9).await.unwrap();
    let signed = |found: &EncodedAccount| {
        let mut account = Account { generation: 2, ..found.decode().unwrap() };
        (account.served.jwt, account.served.issuer) = ("signed again".into(), Some(issuer));
        account
    };
    let batch = read.iter().zip([false, true, false]);
    let batch = batch.map(|(found, is_delivered)| found.replace(signed(found), is_delivered).unwrap()).collect();
    let (expected, changed) = (signed(&read[1]), read[2].version);
    store.put_account(account("a", keys[2]), Some(changed), false, Vec::new()).await.unwrap();

    assert_eq!(store.put_signed_again("a", batch).await, Ok(2));

    assert_eq!(
        keys.map(|key| store.served_jwt("a", key).unwrap().unwrap()),
        ["signed again", "signed again", "served"]
    );
    assert_eq!(store.account("a", keys[1]).unwrap().unwrap().value, expected);
    assert_eq!(store.account_counts("a").unwrap().signed_by(|key| key == issuer), 2);
    let owed = || keys.map(|key| store.pending_delivery("a", key).unwrap().map(|pending| pending.observed));
    assert_eq!(owed(), [Some(1), None, None]);
    store.mark_undelivered_signed_by("a", issuer, 0).await.unwrap();
    assert_eq!(owed(), [Some(1), Some(1), None]);
}

#[test]
fn another_programs_database_is_refused() {
    let folder = TempDir::new().unwrap();
    Connection::open(folder.path().join("claimward.db")).unwrap().execute_batch("CREATE TABLE notes (text)").unwrap();
    assert!(matches!(Store::open(folder.path()), Err(OpenError::Foreign(_))));
}

#[test]
fn a_secret_opens_only_with_its_key_and_in_its_record() {
    let sealed = vault(1).seal("account A", "seed");
    assert_eq!(*vault(1).open("account A", &sealed).unwrap(), "seed");
    assert_ne!(sealed, vault(1).seal("account A", "seed"));
    assert!(vault(1).open("account B", &sealed).is_err());
    assert!(vault(2).open("account A", &sealed).is_err());
    assert!(vault(1).open("account A", &Sealed("AAAA".into())).is_err());
}

#[tokio::test]
async fn a_rekey_that_fails_half_way_changes_nothing() {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let mut keys = [(); 2].map(|()| AccountSeed::generate().public());
    keys.sort();
    for (key, vault) in keys.into_iter().zip([vault(1), vault(9)]) {
        let mut account = account("a", key);
        account.add_own_key(key, vault.seal(&account.seal_context(), "seed"), None).unwrap();
        store.put_account(account, None, false, Vec::new()).await.unwrap();
    }
    store.rekey(Some(vault(1)), vault(2), AuditEntry::own(1, Action::Rekey)).await.unwrap_err();
    let first = store.account("a", keys[0]).unwrap().unwrap().value;
    assert_eq!(*vault(1).open(&first.seal_context(), first.own_seed(None).unwrap()).unwrap(), "seed");
}

#[test]
fn no_reader_opens_a_database_that_has_taken_the_stores_place() {
    let (folder, other) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let store = Store::open(folder.path()).unwrap();
    drop(Store::open(other.path()).unwrap());
    std::fs::rename(other.path().join("claimward.db"), folder.path().join("claimward.db")).unwrap();
    let error = store.served_jwt("a", AccountSeed::generate().public()).unwrap_err();
    assert!(error.to_string().contains("removed or replaced"), "{error}");
}
