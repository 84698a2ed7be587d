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
use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use futures_util::future::try_join_all;
use model::{Account, Source};
use store::Store;

const CLUSTER: &str = "main";

/// Many times what a connection's page cache holds.
const ACCOUNTS: usize = 50_000;

fn reads_and_commits(criterion: &mut Criterion) {
    // Not in /tmp, where a sync may cost nothing.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a folder");
    let store = Store::open(folder.path()).expect("a new store");
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    let operator = OperatorSeed::generate();
    let accounts = |count| (0..count).map(|_| new_account(&operator)).collect::<Vec<_>>();
    let commit = |accounts: Vec<Account>| {
        let commits = accounts.into_iter().map(|account| store.put_account(account, None, false, None));
        runtime.block_on(try_join_all(commits)).expect("the commits succeed")
    };

    let stored = accounts(ACCOUNTS);
    for group in stored.chunks(1000) {
        commit(group.to_vec());
    }
    let (mut group, mut turns) = (criterion.benchmark_group("store"), stored.iter().cycle().step_by(7919));
    let mut next = || turns.next().expect("a cycle has no end");
    group.bench_function("served_jwt", |bencher| {
        bencher.iter(|| {
            let account = next();
            assert_eq!(store.served_jwt(CLUSTER, account.key).expect("a read").as_ref(), Some(&account.served.jwt));
        })
    });
    group.bench_function("account", |bencher| {
        bencher.iter(|| store.account(CLUSTER, next().key).expect("a read").expect("it is stored"))
    });
    for size in [1, 32] {
        group.throughput(Throughput::Elements(size as u64)).bench_function(format!("commit/{size}"), |bencher| {
            bencher.iter_batched(|| accounts(size), commit, BatchSize::PerIteration)
        });
    }
}

fn new_account(operator: &OperatorSeed) -> Account {
    let key = AccountSeed::generate().public();
    let jwt = AccountClaims::unlimited(key, "orders").sign(operator, 1);
    let mut account = Account::new(key, CLUSTER, false, Source::Pushed { jwt: jwt.clone() });
    (account.generation, account.served.jwt, account.served.issuer) = (1, jwt, Some(operator.public()));
    account
}

criterion_group!(benches, reads_and_commits);
criterion_main!(benches);
