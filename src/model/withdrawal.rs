//! A `signing_keys` list without claimward's key withdraws that key. It lacks the key's replacement too, so a repeat of
//! the request has to be told from a new one.

use data_encoding::HEXLOWER;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{Account, ClaimsEdit, Failure, account::Withdrawal, edit::Edited};
use crate::claims::UnixTime;

/// For this long the same list is a repeat.
const LIFETIME: UnixTime = 24 * 3600;

impl Account {
    /// [`Self::edit_claims`], but a repeat keeps the replacement. A caller who `has_read` this generation has seen that
    /// key, and means what its list says.
    pub fn edit_claims_once(&mut self, edit: &ClaimsEdit, has_read: bool, now: UnixTime) -> Result<Edited, Failure> {
        let keys = edit.body()["nats"].get("signing_keys").filter(|_| !matches!(edit, ClaimsEdit::Reset(_)));
        let Some(keys) = keys else { return self.edit_claims(edit, now) };
        let list = HEXLOWER.encode(&Sha256::digest(keys.to_string()));
        let is_repeat = |earlier: &Withdrawal| earlier.list == list && now < earlier.at.saturating_add(LIFETIME);
        if has_read || !self.overlay.withdrawal.as_ref().is_some_and(is_repeat) {
            let edited = self.edit_claims(edit, now)?;
            self.overlay.withdrawal = edited.withdrew_own_key.then_some(Withdrawal { list, at: now });
            return Ok(edited);
        }
        // It stays out of the source, since the overlay adds it.
        let kept = self.overlay.own_keys.iter().filter(|own| own.is_for(None));
        let kept: Vec<String> = kept.map(|own| own.key.to_string()).collect();
        if kept.is_empty() {
            return self.edit_claims(edit, now);
        }
        let mut body = edit.body().clone();
        let listed = keys.as_array().into_iter().flatten().cloned();
        body["nats"]["signing_keys"] = listed.chain(kept.iter().cloned().map(Value::from)).collect();
        let edit = match edit {
            ClaimsEdit::Patch(_) => ClaimsEdit::Patch(body),
            _ => ClaimsEdit::Replace(body),
        };
        let mut edited = self.edit_claims(&edit, now)?;
        edited.warnings.push(format!(
            "this repeats the list that withdrew claimward's earlier key, so its replacement {} stays; to withdraw \
             that too, send the list with If-Match",
            kept.join(", ")
        ));
        Ok(edited)
    }
}
