//! The operator JWT, which says whose signatures on an account a server trusts.

use serde_json::{Value, json};

use super::{
    AccountKey, ClaimError, Jwt, Kind, OperatorKey, OperatorSeed, UnixTime,
    jwt::{self, list, string},
};

#[derive(Debug, Clone)]
pub struct Operator {
    pub jwt: Jwt,
    pub key: OperatorKey,
    pub system_account: Option<AccountKey>,
    trusted: Vec<OperatorKey>,
}

impl Operator {
    pub fn read(text: &str) -> Result<Self, ClaimError> {
        let jwt = Jwt::read(text, Kind::Operator)?;
        let system_account = match string(&jwt.claims()["nats"]["system_account"]) {
            "" => None,
            key => Some(key.parse().map_err(|error| ClaimError::invalid("nats.system_account", error))?),
        };
        Ok(Self { key: jwt.subject()?, system_account, trusted: trusted_keys(jwt.claims()), jwt })
    }

    /// A new operator in strict signing-key mode, so that its identity seed can stay offline.
    pub fn issue(
        identity: &OperatorSeed,
        name: &str,
        signing_key: OperatorKey,
        system: AccountKey,
        now: UnixTime,
    ) -> String {
        let nats = json!({
            "signing_keys": [signing_key], "system_account": system, "strict_signing_key_usage": true,
            "type": "operator", "version": 2,
        });
        jwt::sign(&json!({"name": name, "sub": identity.public(), "nats": nats}), identity, now)
    }

    pub fn trusts(&self, issuer: OperatorKey) -> bool {
        self.trusted.contains(&issuer)
    }

    /// In strict mode identity keys sign nothing: neither the operator's accounts, nor an account's users.
    pub fn is_strict(&self) -> bool {
        is_strict(self.jwt.claims())
    }

    pub fn expires_at(&self) -> Option<UnixTime> {
        jwt::expiry(self.jwt.claims())
    }
}

/// The keys that may sign accounts under an operator's claims, be they from its JWT or from a server's report.
pub fn trusted_keys(claims: &Value) -> Vec<OperatorKey> {
    let identity = (!is_strict(claims)).then_some(&claims["sub"]);
    list(&claims["nats"]["signing_keys"]).iter().chain(identity).filter_map(|key| string(key).parse().ok()).collect()
}

fn is_strict(claims: &Value) -> bool {
    claims["nats"]["strict_signing_key_usage"] == true
}
