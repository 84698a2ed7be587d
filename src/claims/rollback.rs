//! Earlier claims, made safe to bring back.

use serde_json::Value;

use super::{
    AccountClaims, ClaimError,
    jwt::{entries, integer, list},
    rules::signing_key,
    values::{is_blank, remove},
};

impl AccountClaims {
    /// Each export gets the revocations of the other claims' exports for its subjects, and keeps its own later ones.
    pub fn add_export_revocations_of(&mut self, other: &Self) -> Result<(), ClaimError> {
        let own = self.take_export_revocations();
        self.keep_export_revocations(other)?;
        for (export, own) in self.exports_mut().iter_mut().zip(&own) {
            for (importer, time) in entries(own) {
                let later = export["revocations"][importer].as_i64().map_or(integer(time), |it| it.max(integer(time)));
                export["revocations"][importer] = later.into();
            }
        }
        Ok(())
    }

    /// One value for each export.
    pub fn take_export_revocations(&mut self) -> Vec<Value> {
        let take = |export: &mut Value| export.as_object_mut().and_then(|it| it.shift_remove("revocations"));
        self.exports_mut().iter_mut().map(|export| take(export).unwrap_or_default()).collect()
    }

    /// Takes over who may sign for the account and who decides its logins. A key that both have keeps its scope here.
    /// Returns the fields that this has changed.
    pub fn keep_authority_of(&mut self, present: &Self) -> impl Iterator<Item = &'static str> + use<> {
        let (earlier, present) = (self.0["nats"].clone(), &present.0["nats"]);
        let as_it_was = |entry: &Value| {
            let found = list(&earlier["signing_keys"]).iter().find(|old| signing_key(old) == signing_key(entry));
            found.unwrap_or(entry).clone()
        };
        let keys = list(&present["signing_keys"]).iter().map(as_it_was).collect();
        let fields = [("signing_keys", keys), ("authorization", present["authorization"].clone())];
        let changed = fields.map(|(field, value)| {
            let differs = value != earlier[field] && !(is_blank(&value) && is_blank(&earlier[field]));
            match is_blank(&value) {
                true if differs => remove(&mut self.0["nats"], [field]),
                true => {}
                false => self.0["nats"][field] = value,
            }
            differs.then_some(field)
        });
        changed.into_iter().flatten()
    }
}
