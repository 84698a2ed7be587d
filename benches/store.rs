//! What it costs to read an account, and to commit one durably: alone, and sharing a sync with others.

// The library exports none of this, so here are the store and the modules that it uses.
#![allow(dead_code, unused_imports)]

#[path = "../src/claims/mod.rs"]
mod claims;
#[path = "../src/clock.rs"]
mod clock;
#[path = "../src/config/mod.rs"]
mod config;
#[path = "../src/model/mod.rs"]
mod model;
#[path = "../src/store/mod.rs"]
mod store;

use claims::{AccountClaims, AccountSeed, OperatorSeed};
use divan::Bencher;
use futures_util::future::try_join_all;
use model::{Account, Source};
use store::Store;
use tempfile::TempDir;
use tokio::runtime::Runtime;

const CLUSTER: &str = "main";

/// Many times what a connection's page cache holds.
const ACCOUNTS: usize = 50_000;

fn main() {
    divan::main();
}

#[divan::bench(min_time = 3)]
fn served_jwt(bencher: Bencher) {
    let filled = Filled::new();
    let mut accounts = filled.scattered();
    bencher.bench_local(|| {
        let account = accounts.next().expect("a cycle has no end");
        assert_eq!(filled.store.served_jwt(CLUSTER, account.key).expect("a read").as_ref(), Some(&account.served.jwt));
    });
}

#[divan::bench(min_time = 3)]
fn account(bencher: Bencher) {
    let filled = Filled::new();
    let mut accounts = filled.scattered();
    bencher.bench_local(|| {
        let key = accounts.next().expect("a cycle has no end").key;
        filled.store.account(CLUSTER, key).expect("a read").expect("it is stored")
    });
}

#[divan::bench(args = [1, 32], min_time = 3)]
fn commit(bencher: Bencher, size: usize) {
    let filled = Filled::new();
    bencher.counter(size).with_inputs(|| new_accounts(size)).bench_local_values(|accounts| filled.commit(accounts));
}

/// A store with [`ACCOUNTS`] accounts.
struct Filled {
    store: Store,
    accounts: Vec<Account>,
    runtime: Runtime,
    _folder: TempDir,
}

impl Filled {
    fn new() -> Self {
        // Not in /tmp, where a sync may cost nothing.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a folder");
        let store = Store::open(folder.path()).expect("a new store");
        let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
        let filled = Self { store, accounts: new_accounts(ACCOUNTS), runtime, _folder: folder };
        filled.accounts.chunks(1000).for_each(|group| filled.commit(group.to_vec()));
        filled
    }

    fn commit(&self, accounts: Vec<Account>) {
        let commits = accounts.into_iter().map(|account| self.store.put_account(account, None, false, Vec::new()));
        self.runtime.block_on(try_join_all(commits)).expect("the commits succeed");
    }

    fn scattered(&self) -> impl Iterator<Item = &Account> {
        self.accounts.iter().cycle().step_by(7919)
    }
}

fn new_accounts(count: usize) -> Vec<Account> {
    let operator = OperatorSeed::generate();
    (0..count).map(|_| new_account(&operator)).collect()
}

fn new_account(operator: &OperatorSeed) -> Account {
    let key = AccountSeed::generate().public();
    let jwt = AccountClaims::unlimited(key, "orders").sign(operator, 1);
    let mut account = Account::new(key, CLUSTER, false, Source::pushed(jwt.clone()));
    (account.generation, account.served.jwt, account.served.issuer) = (1, jwt, Some(operator.public()));
    account
}
