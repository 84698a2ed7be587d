//! The scoped signing keys that stand for roles. Their description marks them, so that a JWT alone tells its roles.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    AccountClaims, AccountKey, Privileges,
    jwt::{list, string},
    rules::signing_key,
};

const MARK: &str = "claimward role";

impl AccountClaims {
    /// It takes the place of an entry with the same key, so that a JWT which already has it stays as it is.
    pub fn set_role_key(&mut self, key: AccountKey, role: &str, template: Value) {
        let entry = json!({"kind": "user_scope", "key": key, "role": role, "description": MARK, "template": template});
        let mut keys = if let Value::Array(keys) = self.0["nats"]["signing_keys"].take() { keys } else { Vec::new() };
        match keys.iter().position(|other| signing_key(other) == key.as_str()) {
            Some(place) => {
                keys.retain(|other| signing_key(other) != key.as_str());
                keys.insert(place, entry);
            }
            None => keys.push(entry),
        }
        self.0["nats"]["signing_keys"] = keys.into();
    }

    /// Each key that a claimward made for a role, with the role's name and privileges.
    pub fn role_keys(&self) -> impl Iterator<Item = (AccountKey, &str, Privileges)> {
        self.marked_keys().filter_map(|entry| {
            Some((
                signing_key(entry).parse().ok()?,
                string(&entry["role"]),
                Privileges::of_template(&entry["template"])?,
            ))
        })
    }

    /// The roles of `before` that are gone, or have another template.
    pub fn changed_roles(&self, before: &Self) -> BTreeSet<String> {
        let templates: BTreeMap<&str, &Value> =
            self.marked_keys().map(|entry| (string(&entry["role"]), &entry["template"])).collect();
        let is_changed = |entry: &&Value| templates.get(string(&entry["role"])) != Some(&&entry["template"]);
        before.marked_keys().filter(is_changed).map(|entry| string(&entry["role"]).to_owned()).collect()
    }

    /// Every signing key, with the role of a scoped one.
    pub fn signing_keys(&self) -> impl Iterator<Item = (AccountKey, Option<&str>)> {
        let keys = list(&self.0["nats"]["signing_keys"]).iter();
        keys.filter_map(|entry| Some((signing_key(entry).parse().ok()?, entry["role"].as_str())))
    }

    /// Null unless this is a scoped signing key.
    pub fn template_of(&self, key: AccountKey) -> &Value {
        let entry = list(&self.0["nats"]["signing_keys"]).iter().rfind(|entry| signing_key(entry) == key.as_str());
        entry.map_or(&Value::Null, |entry| &entry["template"])
    }

    /// The scoped keys whose users are bearers, if these claims refuse bearers and `before` did not. A server closes
    /// only those whose own JWT says so.
    pub fn keys_of_refused_bearers(&self, before: &Self) -> impl Iterator<Item = AccountKey> {
        let is_new = self.refuses_bearers() && !before.refuses_bearers();
        self.signing_keys()
            .map(|(key, _)| key)
            .filter(move |&key| is_new && self.template_of(key)["bearer_token"] == true)
    }

    pub fn refuses_bearers(&self) -> bool {
        self.0["nats"]["limits"]["disallow_bearer"] == true
    }

    fn marked_keys(&self) -> impl Iterator<Item = &Value> {
        list(&self.0["nats"]["signing_keys"]).iter().filter(|entry| entry["description"] == MARK)
    }
}
