//! Earlier claims, made safe to bring back.

use serde_json::{Value, json};

use super::{
    AccountClaims, ClaimError,
    jwt::{entries, integer, list, string},
    subject::intersect,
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

    /// These claims with more exports, so that their revocations are carried over too.
    pub fn with_exports(mut self, more: &[Value]) -> Self {
        if !more.is_empty() {
            self.0["nats"]["exports"] = [list(&self.0["nats"]["exports"]), more].concat().into();
        }
        self
    }

    /// The exports with revocations that `later` no longer has, less the importers that it has let back in.
    pub fn exports_removed_by(&self, later: &Self) -> Vec<Value> {
        let mut removed = Vec::new();
        for old in list(&self.0["nats"]["exports"]).iter().filter(|old| !is_blank(&old["revocations"])) {
            let overlaps = |new: &&Value| {
                new["type"] == old["type"] && intersect(string(&new["subject"]), string(&old["subject"]))
            };
            let successors = Vec::from_iter(list(&later.0["nats"]["exports"]).iter().filter(overlaps));
            let still_revoked = entries(&old["revocations"])
                .filter(|(importer, _)| successors.iter().all(|new| new["revocations"].get(importer).is_some()));
            let revocations = Value::Object(still_revoked.map(|(key, time)| (key.clone(), time.clone())).collect());
            if !is_blank(&revocations) && successors.iter().all(|new| new["subject"] != old["subject"]) {
                removed.push(json!({"subject": old["subject"], "type": old["type"], "revocations": revocations}));
            }
        }
        removed
    }

    /// One value for each export.
    pub fn take_export_revocations(&mut self) -> Vec<Value> {
        let take = |export: &mut Value| export.as_object_mut().and_then(|it| it.shift_remove("revocations"));
        self.exports_mut().iter_mut().map(|export| take(export).unwrap_or_default()).collect()
    }

    /// Takes over who may sign for the account and who decides its logins.
    /// Returns the fields that this has changed.
    pub fn keep_authority_of(&mut self, present: &Self) -> impl Iterator<Item = &'static str> + use<> {
        let (earlier, present) = (self.0["nats"].clone(), &present.0["nats"]);
        let changed = ["signing_keys", "authorization"].map(|field| {
            let value = present[field].clone();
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
