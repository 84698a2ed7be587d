//! What becomes of a login, an issuer or a ban when a backup replaces a store.

use super::{AuthPolicy, AuthRecord, Ban};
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
    /// A ban that was made or changed. It stays.
    Banned,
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

impl AuthRecord<Ban> {
    /// The later of the two. A ban that the replaced store lacks or cannot tell of stays as the backup has it.
    pub fn restored_ban(backup: Option<Self>, replaced: Self) -> Option<(Self, RestoreOutcome)> {
        let age = |record: &Self| (record.changed_at, record.revision);
        let is_news = match &backup {
            Some(backup) => age(&replaced) >= age(backup) && replaced.policy != backup.policy,
            None => replaced.policy.is_some(),
        };
        let outcome = if replaced.policy.is_some() { RestoreOutcome::Banned } else { RestoreOutcome::Deleted };
        is_news.then_some((replaced, outcome))
    }
}
