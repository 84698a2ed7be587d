//! Lock-outs, and comparing whom two versions of an account shut out.

use super::{
    AccountClaims, AccountKey, FAR_FUTURE, FOREVER, Target, UnixTime,
    values::{is_blank, remove},
};

const DELETED: &str = "deleted-";

impl AccountClaims {
    /// Drops every connection whose JWT was issued until then, and admits none.
    ///
    /// A connection limit of 0 would break the account's JetStream on 2.10.27. An expired account that owns streams
    /// makes a server unhealthy, hence no `exp`.
    pub fn revoke_everyone(&mut self, until: UnixTime) {
        self.revoke(&[(Target::Everyone, until)].into());
        remove(&mut self.0, ["exp"]);
    }

    /// Imports and exports would go on feeding the account's streams.
    pub fn lock_out(&mut self, until: UnixTime) {
        self.revoke_everyone(until);
        remove(&mut self.0["nats"], ["imports", "exports"]);
    }

    /// Takes back from other claims what a lock-out leaves out.
    pub fn unlock_like(&mut self, other: &Self) {
        let name = self.name().starts_with(DELETED).then_some(("", "name"));
        for (holder, field) in [("", "exp"), ("/nats", "imports"), ("/nats", "exports")].into_iter().chain(name) {
            let value = other.0.pointer(holder).and_then(|holder| holder.get(field));
            if let Some((holder, value)) =
                self.0.pointer_mut(holder).and_then(|holder| holder.as_object_mut()).zip(value)
            {
                holder.insert(field.to_owned(), value.clone());
            }
        }
    }

    /// `nsc pull` stores accounts by name, and a `full` resolver hands it this one beside its live successor.
    pub fn give_up_name(&mut self, key: AccountKey) {
        self.0["name"] = format!("{DELETED}{}", &key.as_str()[..12]).into();
    }

    pub fn has_signing_keys(&self) -> bool {
        !is_blank(&self.0["nats"]["signing_keys"])
    }

    pub fn is_locked_out(&self) -> bool {
        [FAR_FUTURE, FOREVER].iter().any(|&time| self.0["nats"]["revocations"]["*"] == time)
    }

    /// The latest `iat` that is revoked for the target, by its own entry or by `*`.
    pub fn reach_of(&self, target: Target) -> Option<UnixTime> {
        match target {
            Target::User(user) => self.revoked_until(user),
            Target::Everyone => self.0["nats"]["revocations"]["*"].as_i64(),
        }
    }

    /// Whether these claims revoke every JWT that the others do.
    pub fn revokes_all_of(&self, other: &Self) -> bool {
        other.revocations().into_iter().all(|(target, time)| self.reach_of(target) >= Some(time))
    }

    /// What is left without the signature, the revocations and these signing keys.
    pub fn without_overlay(&self, own_keys: impl IntoIterator<Item = AccountKey>) -> Self {
        let mut claims = self.clone().unsigned();
        own_keys.into_iter().for_each(|key| claims.remove_signing_key(key));
        if let Some(nats) = claims.0.get_mut("nats") {
            let no_keys = is_blank(&nats["signing_keys"]).then_some("signing_keys");
            remove(nats, ["revocations"].into_iter().chain(no_keys));
        }
        claims
    }
}
