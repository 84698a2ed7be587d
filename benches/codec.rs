//! What it costs to check and to sign an account JWT, by its size.

// The library exports none of this, and the module needs nothing else from it.
#[allow(dead_code, unused_imports)]
#[path = "../src/claims/mod.rs"]
mod claims;

use std::hint::black_box;

use claims::{AccountClaims, AccountSeed, FOREVER, Jwt, OperatorSeed, Target, UserSeed};
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};

fn codec(criterion: &mut Criterion) {
    let operator = OperatorSeed::generate();
    for revocations in [0, 100, 5_000] {
        let mut claims = AccountClaims::unlimited(AccountSeed::generate().public(), "orders");
        claims.revoke(&(0..revocations).map(|_| (Target::User(UserSeed::generate().public()), FOREVER)).collect());
        let token = claims.sign(&operator, 1);

        criterion.bench_function(&format!("sign/{revocations}"), |bencher| {
            bencher.iter(|| claims.sign(&operator, black_box(2)))
        });
        criterion.bench_with_input(BenchmarkId::new("verify_and_validate", revocations), &token, |bencher, token| {
            bencher.iter(|| Jwt::verify(token).and_then(|jwt| AccountClaims::validate(&jwt)).expect("a valid JWT"));
        });
    }
}

criterion_group!(benches, codec);
criterion_main!(benches);
