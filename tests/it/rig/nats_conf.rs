//! The accounts and the callout of servers that have no operator.

use nkeys::XKey;
use serde_json::{Value, json};

use super::{Account, Folder, Key};

/// A story cannot make an account here, so these are all that stories ask for.
const TENANTS: [&str; 13] = [
    "orders", "billing", "other", "first", "second", "shop", "bank", "devices", "plain", "pods", "staff", "service",
    "pushed",
];
const WITH_JETSTREAM: [&str; 2] = ["devices", "LOG"];
pub const OWN_PASSWORD: &str = "claimwards-own-password-3b8e";

pub struct NatsConf {
    /// The `accounts` block.
    pub accounts: Value,
    /// The `users` of the `authorization` block; null for none.
    pub global_users: Value,
    /// The `auth_callout` block; null for none.
    pub callout: Value,
    pub issuer: Key,
    pub xkey: XKey,
    known: Vec<Account>,
}

impl NatsConf {
    /// Each account has one user that skips the callout, for stories to watch with.
    pub fn generate() -> Self {
        let (issuer, xkey) = (Key::account(), XKey::new());
        let known = Vec::from_iter(TENANTS.into_iter().chain(["SYS", "AUTH", "LOG"]).map(Account::in_nats_conf));
        let (mut accounts, mut auth_users) = (json!({}), Vec::new());
        for account in &known {
            accounts[&account.id] = json!({"users": [{"nkey": account.user().id}]});
            auth_users.push(account.user().id);
        }
        for name in WITH_JETSTREAM {
            accounts[name]["jetstream"] = json!("enabled");
        }
        for (account, user) in [("SYS", "sys"), ("AUTH", "auth"), ("LOG", "log")] {
            accounts[account]["users"].as_array_mut().unwrap().push(json!({"user": user, "password": OWN_PASSWORD}));
            auth_users.push(user.into());
        }
        let callout =
            json!({"issuer": issuer.public(), "xkey": xkey.public_key(), "account": "AUTH", "auth_users": auth_users});
        Self { accounts, global_users: Value::Null, callout, issuer, xkey, known }
    }

    pub fn account(&self, name: &str) -> Account {
        let found = self.known.iter().find(|account| account.id == name);
        found.unwrap_or_else(|| panic!("add {name} to TENANTS")).clone()
    }

    /// Writes the files that `config` names.
    pub fn write_files(&self, folder: &Folder, cluster: &str) {
        folder.write(&format!("{cluster}/own.password"), OWN_PASSWORD);
        folder.write(&format!("{cluster}/issuer.nk"), self.issuer.seed());
        folder.write(&format!("{cluster}/xkey.nk"), self.xkey.seed().unwrap());
    }

    /// The cluster's table in claimward's configuration, but for its `url`.
    pub fn config(cluster: &str) -> Value {
        let [password, issuer, xkey] = ["own.password", "issuer.nk", "xkey.nk"].map(|it| format!("{cluster}/{it}"));
        json!({
            "mode": "config", "user": "sys", "password_file": password,
            "callout": {"user": "auth", "password_file": password, "issuer_seed_file": issuer, "xkey_seed_file": xkey},
        })
    }

    pub fn lines(&self, is_patient: bool) -> Vec<String> {
        let mut authorization =
            json!({"users": self.global_users, "auth_callout": self.callout, "timeout": is_patient.then_some(20)});
        authorization.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        // 2.10 cannot read compact JSON.
        vec![
            format!("accounts: {:#}", self.accounts),
            "system_account: SYS".into(),
            format!("authorization: {authorization:#}"),
        ]
    }
}
