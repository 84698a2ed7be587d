//! An account's latest changes, and the way back to the claims that it had before them.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Account, Code, Failure};
use crate::claims::{AccountClaims, Privileges, UnixTime, changed_paths, merge_difference, merge_patch};

/// Of the changes that edited claims or roles, and as many of the others. So revocations push no edit out.
const KEPT: usize = 25;
const MAX_BYTES: usize = 64 * 1024;
const MAX_FIELDS: usize = 32;
const ISSUER: &str = "iss";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Generations {
    /// Every edit after this generation is among the entries.
    pub earliest: i64,
    /// Oldest first.
    pub entries: VecDeque<Generation>,
}

/// The short names keep an account's record small.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    #[serde(rename = "n")]
    pub generation: i64,
    #[serde(rename = "at")]
    pub time: UnixTime,
    #[serde(rename = "by")]
    pub actor: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changed: Vec<String>,
    /// A merge patch that takes the edit back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    undo: Option<Value>,
}

/// What a rollback can bring back.
#[derive(Serialize, Deserialize)]
pub struct Editable {
    pub claims: AccountClaims,
    pub roles: BTreeMap<String, Privileges>,
}

impl Account {
    /// The source's claims, without revocations and without what claimward adds.
    pub fn own_claims(&self) -> Result<AccountClaims, Failure> {
        Ok(self.without_overlay(&self.source_claims()?))
    }

    /// `room` is how many bytes the record can spare.
    pub fn note_generation(
        &mut self,
        before: Option<&Self>,
        actor: &str,
        now: UnixTime,
        room: usize,
    ) -> Result<(), Failure> {
        let (mut changed, mut undo) = (Vec::new(), None);
        if let Some(before) = before {
            if self.source != before.source || self.overlay.roles != before.overlay.roles {
                undo = merge_difference(&json!(self.editable()?), &json!(before.editable()?));
            }
            if undo.is_none() && self.generation == before.generation {
                return Ok(());
            }
            changed
                .extend(undo.iter().flat_map(changed_paths).map(|path| path.trim_start_matches("claims.").to_owned()));
            changed.extend(self.other_changes(before)?);
            changed.truncate(MAX_FIELDS);
        }
        let entry = Generation { generation: self.generation, time: now, actor: actor.to_owned(), changed, undo };
        self.history.push(entry, before.map(|before| before.generation), room);
        Ok(())
    }

    /// The same after [`Self::sign_again`] with another key, which needs no copy of the account to compare with.
    pub fn note_new_issuer(&mut self, actor: &str, now: UnixTime, room: usize) {
        let (generation, changed) = (self.generation, vec![ISSUER.to_owned()]);
        let entry = Generation { generation, time: now, actor: actor.to_owned(), changed, undo: None };
        self.history.push(entry, Some(generation - 1), room);
    }

    /// The oldest generation to which it can be rolled back.
    pub fn earliest_restorable(&self) -> i64 {
        let is_whole = self.history.entries.back().is_some_and(|last| last.generation == self.generation);
        if is_whole { self.history.earliest } else { self.generation }
    }

    /// What a rollback to a generation gives. Whatever has shut somebody out since then stays.
    pub fn as_of(&self, generation: i64) -> Result<(Editable, Vec<String>), Failure> {
        let (earliest, latest) = (self.earliest_restorable(), self.generation);
        if !(earliest..=latest).contains(&generation) {
            let detail = format!("the account can be rolled back to generations {earliest} to {latest}");
            return Err(Failure::new(Code::NotFound, detail));
        }
        let present = self.editable()?;
        let (mut state, mut since) = (json!(present), Vec::new());
        // A role that was deleted and made again is another role.
        let mut lasting = Vec::from_iter(present.roles.keys());
        let damaged = |_| Failure::new(Code::StoreUnavailable, "the account's history is damaged");
        let later = self.history.entries.iter().rev().filter(|entry| entry.generation > generation);
        for undo in later.filter_map(|entry| entry.undo.as_ref()) {
            since.push(AccountClaims::deserialize(&state["claims"]).map_err(damaged)?);
            merge_patch(&mut state, undo);
            lasting.retain(|name| state["roles"].get(name).is_some());
        }
        let Editable { mut claims, mut roles } = serde_json::from_value(state).map_err(damaged)?;
        since.iter().try_for_each(|later| claims.add_export_revocations_of(later))?;
        let mut warnings =
            Vec::from_iter(claims.keep_authority_of(&present.claims).map(|field| format!("{field} stays as it is")));
        let deleted = roles.keys().filter(|name| !lasting.contains(name));
        warnings.extend(deleted.map(|name| format!("role {name} was deleted, and its users stay out")));
        roles.retain(|name, _| lasting.contains(&name));
        Ok((Editable { claims, roles }, warnings))
    }

    fn editable(&self) -> Result<Editable, Failure> {
        Ok(Editable { claims: self.own_claims()?, roles: self.overlay.roles.clone() })
    }

    /// The fields that no rollback takes back.
    fn other_changes(&self, before: &Self) -> Result<Vec<String>, Failure> {
        let in_source = |account: &Self| account.source_claims().map(|claims| claims.revocations());
        let (now, then) = (&self.overlay, &before.overlay);
        let keys = |account: &Self| Vec::from_iter(account.overlay.own_keys.iter().map(|own| (own.key, own.withdrawn)));
        let revocations_differ = now.revocations != then.revocations
            || now.dropped != then.dropped
            || (self.source != before.source && in_source(self)? != in_source(before)?);
        let fields = [
            ("state", self.state() != before.state()),
            ("nats.revocations", revocations_differ),
            ("nats.signing_keys", keys(self) != keys(before)),
            ("shares", now.shares.halves != then.shares.halves),
            (ISSUER, self.served.issuer != before.served.issuer),
        ];
        Ok(fields.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name.to_owned()).collect())
    }
}

impl Generations {
    fn push(&mut self, entry: Generation, replaced: Option<i64>, room: usize) {
        // An earlier release, or a restore, has made generations that are not noted.
        if replaced.is_none() || self.entries.back().map(|last| last.generation) != replaced {
            self.earliest = replaced.unwrap_or(entry.generation);
        }
        let (is_edit, max_bytes) = (entry.undo.is_some(), room.min(MAX_BYTES));
        self.entries.push_back(entry);
        let alike = || self.entries.iter().enumerate().filter(|(_, other)| other.undo.is_some() == is_edit);
        if let Some((oldest, _)) = alike().next().filter(|_| alike().count() > KEPT) {
            self.remove(oldest);
        }
        let size = |entry: &Generation| serde_json::to_vec(entry).map_or(0, |json| json.len());
        let mut bytes: usize = self.entries.iter().map(size).sum();
        while bytes > max_bytes && self.entries.len() > 1 {
            bytes -= self.remove(0).as_ref().map_or(0, size);
        }
        if let Some(only) = self.entries.back_mut().filter(|only| bytes > max_bytes && only.undo.is_some()) {
            (self.earliest, only.undo) = (only.generation, None);
            only.changed.clear();
        }
    }

    fn remove(&mut self, index: usize) -> Option<Generation> {
        let removed = self.entries.remove(index)?;
        if removed.undo.is_some() {
            self.earliest = self.earliest.max(removed.generation);
        }
        Some(removed)
    }
}
