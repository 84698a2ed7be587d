//! What a callout costs between the bytes of a request and those of its answer, beside its bare signatures.

// The library exports none of this, and the module needs nothing else from it.
#[allow(dead_code, unused_imports)]
#[path = "../src/claims/mod.rs"]
mod claims;

use std::hint::black_box;

use claims::{
    AccountKey, AccountSeed, AuthRequest, CurveSeed, Jwt, NewUser, Permissions, Presented, UserKey, UserSeed,
};
use data_encoding::BASE64URL_NOPAD;
use divan::Bencher;
use serde_json::json;

const NOW: i64 = 1_700_000_000;

fn main() {
    divan::main();
}

#[divan::bench]
fn read_request(bencher: Bencher) {
    let login = Login::new();
    bencher.bench_local(|| login.read());
}

#[divan::bench]
fn sign_user_and_answer(bencher: Bencher) {
    let login = Login::new();
    let request = login.read();
    bencher.bench_local(|| login.answer(&request));
}

#[divan::bench]
fn open_and_seal(bencher: Bencher) {
    let login = Login::new();
    let [ours, theirs] = [(); 2].map(|()| CurveSeed::read(&CurveSeed::generate()).expect("a new seed"));
    let (shared_key, sealed) =
        (ours.shared_key(theirs.public()), theirs.shared_key(ours.public()).seal(&login.request));
    let answer = login.answer(&login.read());
    bencher
        .bench_local(|| (shared_key.open(black_box(&sealed)).expect("it is sealed for us"), shared_key.seal(&answer)));
}

#[divan::bench]
fn read_seed(bencher: Bencher) {
    let seed = AccountSeed::generate().expose();
    bencher.bench_local(|| AccountSeed::read(&seed).expect("a seed"));
}

#[divan::bench]
fn bare_sign(bencher: Bencher) {
    let Login { issuer, sentinel, .. } = Login::new();
    bencher.bench_local(|| issuer.sign(black_box(sentinel.as_bytes())));
}

#[divan::bench]
fn bare_verify(bencher: Bencher) {
    let Login { issuer, request, .. } = Login::new();
    let signature = issuer.sign(request.as_bytes());
    bencher.bench_local(|| assert!(issuer.public().has_signed_nonce(black_box(&request), &signature)));
}

struct Login {
    issuer: AccountSeed,
    tenant: AccountSeed,
    permissions: Permissions,
    sentinel: String,
    request: String,
}

impl Login {
    fn new() -> Self {
        let (issuer, tenant, permissions) = (AccountSeed::generate(), AccountSeed::generate(), Permissions::default());
        let sentinel = user(UserSeed::generate().public(), issuer.public(), &permissions).sign_as_bearer(&issuer, NOW);
        let login = Self { request: request(issuer.public(), &sentinel), issuer, tenant, permissions, sentinel };
        let request = login.read();
        assert!(matches!(&request.presented, Presented::Token(token) if token.as_str() == "secret"));
        Jwt::verify(&login.answer(&request)).expect("a good answer");
        login
    }

    fn read(&self) -> AuthRequest {
        AuthRequest::read(black_box(&self.request), self.issuer.public()).expect("a good request")
    }

    fn answer(&self, request: &AuthRequest) -> String {
        let jwt = user(request.user, self.tenant.public(), &self.permissions).sign(&self.tenant, NOW);
        request.answer(Ok(&jwt), self.issuer.public(), &self.issuer, NOW)
    }
}

fn user(key: UserKey, account: AccountKey, permissions: &Permissions) -> NewUser<'_> {
    NewUser { key, account: account.into(), name: "login/orders", permissions, expires_at: None }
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
