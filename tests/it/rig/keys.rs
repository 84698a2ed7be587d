//! Keys and JWTs, made without any of claimward's code.

use std::sync::Arc;

use data_encoding::{BASE32_NOPAD, BASE64URL_NOPAD};
use nats_jwt::Token;
use nkeys::KeyPair;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::now;

#[derive(Clone)]
pub struct Operator {
    pub identity: Key,
    /// The key whose seed claimward is given.
    pub signer: Key,
    /// The signing keys that the operator JWT lists.
    pub listed: Vec<String>,
    pub strict: bool,
    pub expires: Option<i64>,
    pub system: Account,
    pub system_user: User,
    issued: i64,
}

impl Operator {
    pub fn generate() -> Self {
        let (signer, system) = (Key::operator(), Account::named("SYS"));
        Self {
            identity: Key::operator(),
            listed: vec![signer.public()],
            signer,
            strict: false,
            expires: None,
            system_user: system.user(),
            system,
            issued: now() - 3600,
        }
    }

    pub fn jwt(&self) -> String {
        let mut claims = json!({
            "iat": self.issued, "name": "test", "sub": self.identity.public(),
            "nats": {
                "type": "operator", "version": 2, "signing_keys": self.listed,
                "system_account": self.system.id, "strict_signing_key_usage": self.strict,
            },
        });
        if let Some(expires) = self.expires {
            claims["exp"] = json!(expires);
        }
        self.identity.sign_jwt(&claims)
    }

    pub fn sign(&self, account: &Account) -> String {
        self.signer.sign_jwt(&account.claims)
    }

    /// Lists a new signing key beside the others, signs with it from now on, and returns the old one.
    pub fn rotate(&mut self) -> Key {
        let new = Key::operator();
        self.listed.push(new.public());
        std::mem::replace(&mut self.signer, new)
    }

    pub fn unlist(&mut self, key: &Key) {
        self.listed.retain(|listed| *listed != key.public());
    }
}

#[derive(Clone)]
pub struct Account {
    pub id: String,
    pub identity: Key,
    pub signer: Key,
    pub claims: Value,
}

impl Account {
    pub fn named(name: &str) -> Self {
        let (identity, signer) = (Key::account(), Key::account());
        let id = identity.public();
        // Dated back, so that every edit can have a higher `iat` without waiting for the clock.
        let claims = json!({
            "iat": now() - 3600, "name": name, "sub": id,
            "nats": {
                "type": "account", "version": 2, "signing_keys": [signer.public()],
                "limits": {
                    "subs": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1,
                    "wildcards": true, "conn": -1, "leaf": -1,
                },
            },
        });
        Self { id, identity, signer, claims }
    }

    /// It has a name for an id, no claims, and one user, whose key is `signer`.
    pub fn in_nats_conf(name: &str) -> Self {
        Self { id: name.to_owned(), identity: Key::account(), signer: Key::user(), claims: Value::Null }
    }

    pub fn with_storage(mut self, bytes: i64) -> Self {
        let limits = &mut self.claims["nats"]["limits"];
        limits["disk_storage"] = json!(bytes);
        limits["streams"] = json!(-1);
        limits["consumer"] = json!(-1);
        self
    }

    /// Makes the claims a newer version of the account.
    pub fn revise(&mut self) -> &mut Self {
        let iat = self.claims["iat"].as_i64().unwrap() + 1;
        self.claims["iat"] = json!(iat);
        self.claims["nats"]["description"] = json!(format!("as of {iat}"));
        self
    }

    /// A newer version that revokes the user in the JWT itself.
    pub fn revise_revoking(&mut self, user: &User) -> &mut Self {
        self.claims["nats"]["revocations"][&user.id] = json!(now() + 60);
        self.revise()
    }

    /// The account as another library writes it.
    pub fn foreign_jwt(&self, issuer: &Key) -> String {
        Token::new_account(&self.id).add_signing_key(self.signer.public()).sign(&issuer.foreign())
    }

    pub fn version_1_jwt(&self, issuer: &Key) -> String {
        let claims = json!({
            "jti": "V1", "iat": self.claims["iat"], "iss": issuer.public(), "name": self.claims["name"],
            "sub": self.id, "type": "account",
            "nats": {"limits": self.claims["nats"]["limits"], "signing_keys": [self.signer.public()]},
        });
        let header = BASE64URL_NOPAD.encode(br#"{"typ":"jwt","alg":"ed25519"}"#);
        let payload = BASE64URL_NOPAD.encode(claims.to_string().as_bytes());
        format!("{header}.{payload}.{}", issuer.signature(&payload))
    }

    pub fn user(&self) -> User {
        if self.claims.is_null() {
            return User::by_nkey(&self.signer);
        }
        self.user_deaf_to(&[])
    }

    pub fn user_deaf_to(&self, subjects: &[&str]) -> User {
        let key = Key::user();
        let jwt = self.signer.sign_jwt(&json!({
            "iat": now(), "sub": key.public(),
            "nats": {
                "type": "user", "version": 2, "issuer_account": self.id,
                "subs": -1, "data": -1, "payload": -1, "sub": {"deny": subjects},
            },
        }));
        User { id: key.public(), jwt, key: Some(key) }
    }

    /// A user as another library writes it, which takes too long unoptimised to make them all so.
    pub fn foreign_user(&self) -> User {
        let key = Key::user();
        let jwt = Token::new_user(&self.id, key.public()).sign(&self.signer.foreign());
        User { id: key.public(), jwt, key: Some(key) }
    }

    pub fn bearer(&self) -> User {
        let id = Key::user().public();
        let jwt = Token::new_user(&self.id, &id).bearer_token(true).sign(&self.signer.foreign());
        User { id, jwt, key: None }
    }

    /// The same user key, in a JWT with another `iat`.
    pub fn reissue(&self, user: &User, iat: i64) -> User {
        let mut claims = claims_of(&user.jwt);
        claims["iat"] = json!(iat);
        User { jwt: self.signer.sign_jwt(&claims), ..user.clone() }
    }
}

#[derive(Clone)]
pub struct User {
    pub id: String,
    pub jwt: String,
    /// A bearer has none.
    pub key: Option<Key>,
}

impl User {
    /// For a server without an operator.
    pub fn by_nkey(key: &Key) -> Self {
        Self { id: key.public(), jwt: String::new(), key: Some(key.clone()) }
    }

    pub fn from_creds(creds: &str) -> Self {
        let line = |prefix| creds.lines().find(|line| line.starts_with(prefix)).unwrap();
        let key = Key::from_seed(line("SU"));
        Self { id: key.public(), jwt: line("eyJ").to_owned(), key: Some(key) }
    }

    /// From the API's `{"key", "jwt", "creds"}`.
    #[track_caller]
    pub fn issued(answer: &Value) -> Self {
        let user = Self::from_creds(answer["creds"].as_str().expect("creds in the answer"));
        assert_eq!(answer["key"], user.id);
        assert_eq!(answer["jwt"], user.jwt);
        user
    }

    pub fn seed(&self) -> String {
        self.key.as_ref().unwrap().seed()
    }

    pub fn creds(&self) -> String {
        decorated("NATS USER JWT", &self.jwt) + "\n" + &decorated("USER NKEY SEED", &self.seed())
    }
}

#[derive(Clone)]
pub struct Key(Arc<KeyPair>);

impl Key {
    pub fn operator() -> Self {
        Self(Arc::new(KeyPair::new_operator()))
    }

    pub fn account() -> Self {
        Self(Arc::new(KeyPair::new_account()))
    }

    pub fn user() -> Self {
        Self(Arc::new(KeyPair::new_user()))
    }

    pub fn from_seed(seed: &str) -> Self {
        Self(Arc::new(KeyPair::from_seed(seed).unwrap()))
    }

    pub fn public(&self) -> String {
        self.0.public_key()
    }

    pub fn seed(&self) -> String {
        self.0.seed().unwrap()
    }

    pub fn signature(&self, text: &str) -> String {
        BASE64URL_NOPAD.encode(&self.0.sign(text.as_bytes()).unwrap())
    }

    /// The same claims give the same JWT.
    pub fn sign_jwt(&self, claims: &Value) -> String {
        let mut claims = claims.clone();
        claims["iss"] = json!(self.public());
        claims["jti"] = json!(BASE32_NOPAD.encode(&Sha256::digest(claims.to_string())));
        let header = BASE64URL_NOPAD.encode(br#"{"typ":"JWT","alg":"ed25519-nkey"}"#);
        let signed = format!("{header}.{}", BASE64URL_NOPAD.encode(claims.to_string().as_bytes()));
        format!("{signed}.{}", self.signature(&signed))
    }

    fn foreign(&self) -> nats_jwt::KeyPair {
        nats_jwt::KeyPair::from_seed(&self.seed()).unwrap()
    }
}

#[track_caller]
pub fn claims_of(jwt: &str) -> Value {
    let payload = jwt.split('.').nth(1).expect("a JWT");
    serde_json::from_slice(&BASE64URL_NOPAD.decode(payload.as_bytes()).unwrap()).unwrap()
}

/// The claims without those that change with every signature.
pub fn substance_of(jwt: &str) -> Value {
    let mut claims = claims_of(jwt);
    claims.as_object_mut().unwrap().retain(|name, _| !["iss", "iat", "jti"].contains(&name.as_str()));
    claims
}

pub fn is_locked(jwt: &str) -> bool {
    claims_of(jwt)["nats"]["revocations"]["*"].as_i64() >= Some(253_402_214_399)
}

/// As nsc writes it, with its uneven dashes.
pub fn decorated(kind: &str, content: &str) -> String {
    format!("-----BEGIN {kind}-----\n{content}\n------END {kind}------\n")
}
