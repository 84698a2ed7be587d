//! What it costs to check and to sign an account JWT, by its size.

// The library exports none of this, and the module needs nothing else from it.
#[allow(dead_code, unused_imports)]
#[path = "../src/claims/mod.rs"]
mod claims;

use std::hint::black_box;

use claims::{AccountClaims, AccountSeed, FOREVER, Jwt, OperatorSeed, Target, UserSeed};
use divan::Bencher;

const REVOCATIONS: [usize; 3] = [0, 100, 5_000];

fn main() {
    divan::main();
}

#[divan::bench(args = REVOCATIONS)]
fn sign(bencher: Bencher, revocations: usize) {
    let (operator, claims) = (OperatorSeed::generate(), account(revocations));
    bencher.bench_local(|| claims.sign(&operator, black_box(2)));
}

#[divan::bench(args = REVOCATIONS)]
fn verify_and_validate(bencher: Bencher, revocations: usize) {
    let token = account(revocations).sign(&OperatorSeed::generate(), 1);
    bencher.bench_local(|| Jwt::verify(&token).and_then(|jwt| AccountClaims::validate(&jwt)).expect("a valid JWT"));
}

fn account(revocations: usize) -> AccountClaims {
    let mut claims = AccountClaims::unlimited(AccountSeed::generate().public(), "orders");
    claims.revoke(&(0..revocations).map(|_| (Target::User(UserSeed::generate().public()), FOREVER)).collect());
    claims
}
