//! What a callout costs between the bytes of a request and those of its answer, beside its bare signatures.

// The library exports none of this, and the module needs nothing else from it.
#[allow(dead_code, unused_imports)]
#[path = "../src/claims/mod.rs"]
mod claims;

use std::hint::black_box;

use claims::{AccountKey, AccountSeed, AuthRequest, CurveSeed, Jwt, NewUser, Permissions, Presented, UserSeed};
use criterion::{Criterion, criterion_group, criterion_main};
use data_encoding::BASE64URL_NOPAD;
use serde_json::json;

const NOW: i64 = 1_700_000_000;

fn callout(criterion: &mut Criterion) {
    let (issuer, tenant, permissions) = (AccountSeed::generate(), AccountSeed::generate(), &Permissions::default());
    let user = |key, account| NewUser { key, account, name: "login/orders", permissions, expires_at: None };
    let sentinel = user(UserSeed::generate().public(), issuer.public()).sign_as_bearer(&issuer, NOW);
    let token = request(issuer.public(), &sentinel);

    let read = || AuthRequest::read(black_box(&token), issuer.public()).expect("a good request");
    let request = read();
    assert!(matches!(&request.presented, Presented::Token(token) if token.as_str() == "secret"));
    criterion.bench_function("callout/read_request", |bencher| bencher.iter(read));

    let answer =
        || request.answer(Ok(&user(request.user, tenant.public()).sign(&tenant, NOW)), issuer.public(), &issuer, NOW);
    Jwt::verify(&answer()).expect("a good answer");
    criterion.bench_function("callout/sign_user_and_answer", |bencher| bencher.iter(answer));

    let [ours, theirs] = [(); 2].map(|()| CurveSeed::read(&CurveSeed::generate()).expect("a new seed"));
    let (envelope, sealed, answer) =
        (ours.envelope(theirs.public()), theirs.envelope(ours.public()).seal(&token), answer());
    criterion.bench_function("callout/open_and_seal", |bencher| {
        bencher.iter(|| (envelope.open(black_box(&sealed)).expect("it is sealed for us"), envelope.seal(&answer)))
    });

    let seed = tenant.expose();
    criterion.bench_function("callout/read_seed", |bencher| bencher.iter(|| AccountSeed::read(&seed).expect("a seed")));

    let signature = issuer.sign(token.as_bytes());
    criterion.bench_function("bare/sign", |bencher| bencher.iter(|| issuer.sign(black_box(sentinel.as_bytes()))));
    criterion.bench_function("bare/verify", |bencher| {
        bencher.iter(|| assert!(issuer.public().has_signed_nonce(black_box(&token), &signature)))
    });
}

/// With the fields that nats-server 2.15 sends.
fn request(account: AccountKey, sentinel: &str) -> String {
    let server = nkeys::KeyPair::new_server();
    let (id, user) = (server.public_key(), UserSeed::generate().public());
    let claims = json!({
        "aud": "nats-authorization-request", "exp": NOW + 2, "jti": "J".repeat(52), "iat": NOW, "iss": id, "sub": account,
        "nats": {
            "server_id": {"name": "nats-0", "host": "127.0.0.1", "id": id, "version": "2.15.1"},
            "user_nkey": user,
            "client_info": {"host": "127.0.0.1", "id": 7, "user": user, "name_tag": "sentinel", "kind": "Client", "type": "nats"},
            "connect_opts": {"jwt": sentinel, "auth_token": "secret", "lang": "go", "version": "1.54.0", "protocol": 1},
            "type": "authorization_request", "version": 2,
        },
    });
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims];
    let signed = parts.map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes())).join(".");
    format!("{signed}.{}", BASE64URL_NOPAD.encode(&server.sign(signed.as_bytes()).expect("it has a seed")))
}

criterion_group!(benches, callout);
criterion_main!(benches);
