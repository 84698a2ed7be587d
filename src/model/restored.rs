//! What becomes of a login or an issuer when a backup replaces a store.

use super::{AuthPolicy, AuthRecord};
use crate::claims::UnixTime;

/// What had happened to it since the backup.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RestoreOutcome {
    /// It stays deleted.
    Deleted,
    /// The change stays, or the credential that it replaced would work again.
    Changed,
    /// It is removed, and its connections are closed.
    Added,
}

impl<T: AuthPolicy> AuthRecord<T> {
    /// `None` if the backup's record needs no change.
    pub fn restored(backup: Option<Self>, replaced: Option<Self>, now: UnixTime) -> Option<(Self, RestoreOutcome)> {
        let age = |record: &Self| (record.changed_at, record.revision);
        match (backup, replaced) {
            (Some(backup), Some(replaced)) if age(&replaced) < age(&backup) || replaced.policy == backup.policy => None,
            (Some(Self { policy: Some(_), .. }), Some(replaced)) => {
                let outcome = if replaced.policy.is_some() { RestoreOutcome::Changed } else { RestoreOutcome::Deleted };
                Some((replaced, outcome))
            }
            (backup @ Some(Self { policy: Some(_), .. }), None) => {
                Some((Self::with(backup, None, now), RestoreOutcome::Deleted))
            }
            (_, Some(replaced)) if !replaced.is_gone() => {
                Some((Self::with(Some(replaced), None, now), RestoreOutcome::Added))
            }
            _ => None,
        }
    }
}
