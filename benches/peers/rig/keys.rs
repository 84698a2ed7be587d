//! Keys and JWTs. Every key derives from its name, so a prepared store fits the next run. None is a secret.

use std::sync::LazyLock;

use bytes::Bytes;
use data_encoding::{BASE32_NOPAD, BASE64URL_NOPAD};
use nkeys::{KeyPair, KeyPairType, XKey};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub const API_TOKEN: &str = "for-benchmarks-on-loopback-only-0123456789";

/// Any time in the past.
const ISSUED_AT: i64 = 1_700_000_000;

pub static SIGNING_KEY: LazyLock<Key> = LazyLock::new(|| Key::named(KeyPairType::Operator, "signing key"));

pub struct Key(KeyPair);

#[derive(Clone)]
pub struct Account {
    pub key: String,
    pub jwt: Bytes,
}

impl Account {
    /// As `nsc add account` and `nsc edit account --sk` leave it.
    pub fn numbered(number: usize) -> Self {
        let name = format!("tenant-{number}");
        let signing_key = Key::account(&format!("{name} signing key")).public();
        Self::new(&name, json!({"signing_keys": [signing_key], "default_permissions": {"pub": {}, "sub": {}}}))
    }

    pub fn new(name: &str, nats: Value) -> Self {
        Self::issued_later(name, nats, 0)
    }

    pub fn with_limits(name: &str, limits: Value) -> Self {
        Self::new(name, json!({"limits": limits}))
    }

    pub fn issued_later(name: &str, mut nats: Value, seconds: usize) -> Self {
        let key = Key::account(name).public();
        let none = json!({
            "subs": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1, "wildcards": true, "conn": -1, "leaf": -1,
        });
        crate::claims::merge_patch(&mut nats, &json!({"limits": none}));
        let claims = json!({"iat": ISSUED_AT + seconds as i64, "name": name, "sub": key, "nats": nats});
        Self { jwt: SIGNING_KEY.issue("account", claims).into(), key }
    }

    pub fn system() -> Self {
        Self::new("SYS", json!({}))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.jwt).into_owned()
    }
}

impl Key {
    pub fn account(name: &str) -> Self {
        Self::named(KeyPairType::Account, name)
    }

    pub fn user(name: &str) -> Self {
        Self::named(KeyPairType::User, &format!("user {name}"))
    }

    /// The operator lists it from the start.
    pub fn next_signing_key() -> Self {
        Self::named(KeyPairType::Operator, "next signing key")
    }

    fn named(role: KeyPairType, name: &str) -> Self {
        Self(KeyPair::new_from_raw(role, Sha256::digest(name).into()).expect("any 32 bytes are a seed"))
    }

    pub fn public(&self) -> String {
        self.0.public_key()
    }

    pub fn seed(&self) -> String {
        self.0.seed().expect("it was made from a seed")
    }

    /// A bearer JWT, so that a client needs no signature.
    pub fn admit(&self, user: &Key) -> String {
        let nats = json!({"subs": -1, "data": -1, "payload": -1, "bearer_token": true});
        self.issue("user", json!({"iat": ISSUED_AT, "sub": user.public(), "nats": nats}))
    }

    pub fn creds_for(&self, user: &Key) -> String {
        let block = |label, text| format!("-----BEGIN {label}-----\n{text}\n------END {label}------\n");
        block("NATS USER JWT", self.admit(user)) + &block("USER NKEY SEED", user.seed())
    }

    fn issue(&self, kind: &str, mut claims: Value) -> String {
        (claims["nats"]["type"], claims["nats"]["version"]) = (kind.into(), 2.into());
        claims["iss"] = self.public().into();
        claims["jti"] = BASE32_NOPAD.encode(&Sha256::digest(claims.to_string())).into();
        let [header, payload] = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims]
            .map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes()));
        let signed = format!("{header}.{payload}");
        let signature = self.0.sign(signed.as_bytes()).expect("it was made from a seed");
        format!("{signed}.{}", BASE64URL_NOPAD.encode(&signature))
    }
}

pub fn operator_jwt() -> String {
    let identity = Key::named(KeyPairType::Operator, "operator");
    let signing_keys = [SIGNING_KEY.public(), Key::next_signing_key().public()];
    let nats = json!({"signing_keys": signing_keys, "system_account": Account::system().key});
    identity.issue("operator", json!({"iat": ISSUED_AT, "name": "bench", "sub": identity.public(), "nats": nats}))
}

pub fn system_creds() -> String {
    Key::account("SYS").creds_for(&Key::user("system"))
}

pub fn callout_xkey() -> XKey {
    XKey::new_from_raw(Sha256::digest("callout xkey").into())
}
