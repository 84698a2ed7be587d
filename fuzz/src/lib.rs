//! claimward's pure modules, which its library does not export, and what the targets share.

#![allow(dead_code, unused_imports, reason = "the targets use a part of each module")]
#![allow(unfulfilled_lint_expectations, reason = "some lints spare what is exported, as these modules are here")]

#[path = "../../src/claims/mod.rs"]
pub mod claims;
#[path = "../../src/nats/loaded.rs"]
pub mod loaded;
#[path = "../../src/model/mod.rs"]
pub mod model;
#[path = "../../src/nats/replies.rs"]
pub mod replies;

use std::sync::LazyLock;

use data_encoding::BASE64URL_NOPAD;
use nkeys::{KeyPair, KeyPairType};

/// The variants that `replies` and `loaded` make. The real type comes with the NATS client.
#[derive(Debug)]
pub enum NatsError {
    NoSuchClient(String),
    NoSuchAccount(String),
    BadReply(String),
}

impl NatsError {
    pub fn text(&self) -> &str {
        let (Self::NoSuchClient(text) | Self::NoSuchAccount(text) | Self::BadReply(text)) = self;
        text
    }
}

/// Fixed, so that an input does the same in every run.
pub static OPERATOR: LazyLock<KeyPair> = LazyLock::new(|| pair(KeyPairType::Operator, 1));
pub static ACCOUNT: LazyLock<KeyPair> = LazyLock::new(|| pair(KeyPairType::Account, 2));
pub static USER: LazyLock<KeyPair> = LazyLock::new(|| pair(KeyPairType::User, 3));
pub static SERVER: LazyLock<KeyPair> = LazyLock::new(|| pair(KeyPairType::Server, 4));

pub static USER_SEED: LazyLock<String> = LazyLock::new(|| seed(&USER));
pub static USER_JWT: LazyLock<String> = LazyLock::new(|| {
    let (account, user) = (ACCOUNT.public_key(), USER.public_key());
    signed(&format!(r#"{{"iss":"{account}","sub":"{user}","nats":{{"type":"user","version":2}}}}"#), &ACCOUNT)
});

fn pair(role: KeyPairType, byte: u8) -> KeyPair {
    KeyPair::new_from_raw(role, [byte; 32]).expect("any 32 bytes are a seed")
}

pub fn seed(pair: &KeyPair) -> String {
    pair.seed().expect("a pair made from a seed")
}

/// A fuzzer finds neither checksums nor signatures, so inputs name keys: `@O`, `@A`, `@U` and `@N` are public keys,
/// `@S` is the user's seed, and `@J` its JWT.
pub fn with_keys(text: &str) -> String {
    static NAMES: LazyLock<[(&str, String); 6]> = LazyLock::new(|| {
        [
            ("@O", OPERATOR.public_key()),
            ("@A", ACCOUNT.public_key()),
            ("@U", USER.public_key()),
            ("@N", SERVER.public_key()),
            ("@S", USER_SEED.clone()),
            ("@J", USER_JWT.clone()),
        ]
    });
    NAMES.iter().fold(text.to_owned(), |text, (name, value)| text.replace(name, value))
}

/// A JWT with exactly this payload. Version 1, which has a `type` at the top, signs the payload alone.
pub fn signed(payload: &str, issuer: &KeyPair) -> String {
    let encode = |bytes: &[u8]| BASE64URL_NOPAD.encode(bytes);
    let text = format!("{}.{}", encode(br#"{"typ":"JWT","alg":"ed25519-nkey"}"#), encode(payload.as_bytes()));
    let claims: serde_json::Value = serde_json::from_str(payload).unwrap_or_default();
    let is_version_1 = claims["type"].as_str().is_some_and(|kind| !kind.is_empty());
    let covered = if is_version_1 { encode(payload.as_bytes()) } else { text.clone() };
    format!("{text}.{}", encode(&issuer.sign(covered.as_bytes()).expect("a pair made from a seed")))
}

/// Messages go into answers and logs.
#[track_caller]
pub fn assert_fit_to_show(message: &str) {
    assert!(!message.contains(USER_SEED.as_str()), "it shows a seed: {message}");
    assert!(!message.contains(USER_JWT.as_str()), "it shows a JWT: {message}");
    assert_one_short_line(message);
}

#[track_caller]
pub fn assert_one_short_line(message: &str) {
    assert!(message.len() <= 8192 && !message.contains(char::is_control), "{message:?}");
}
