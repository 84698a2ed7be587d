//! Finds the ban that keeps a client out.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::sleep;
use tracing::warn;

use super::identity::{Identity, Source};
use crate::{
    claims::UnixTime,
    model::{AuthRecord, Ban, BanTarget, Denial, Failure, Reason, Version, claim_text},
    store::{RowName, Store, StoreError},
};

const READ_EVERY: Duration = Duration::from_secs(30);

pub struct Bans {
    store: Store,
    index: Mutex<Index>,
}

/// All bans, as the store had them at a version.
#[derive(Default)]
struct Index {
    version: Version,
    by_name: HashMap<String, Ban>,
    /// By the subject or the fingerprint.
    by_value: HashMap<String, BTreeSet<String>>,
    /// For each issuer, the claims that its bans have gone by.
    claims: BTreeMap<String, BTreeSet<String>>,
    /// Nobody knows whom these keep out.
    damaged: BTreeSet<String>,
}

impl Bans {
    pub(super) fn new(store: Store) -> Self {
        Self { store, index: Mutex::default() }
    }

    /// A login without a token from an issuer and without a certificate costs nothing here.
    pub(super) fn check(&self, identity: &Identity, now: UnixTime) -> Result<(), Denial> {
        if let Source::Issuer { subject, claims, login, .. } = &identity.source {
            self.check_token(&login.issuer, subject, claims, now)?;
        }
        let Some(sha256) = &identity.certificate_sha256 else { return Ok(()) };
        self.read(|index| index.check(sha256, now, |target| matches!(target, BanTarget::Certificate(_))))?
    }

    /// A ban holds for the token's subject, and for the claim that was the subject when the ban was made.
    pub(super) fn check_token(&self, issuer: &str, subject: &str, claims: &Value, now: UnixTime) -> Result<(), Denial> {
        let is_by = |target: &BanTarget, wanted: Option<&String>| matches!(target, BanTarget::Subject { issuer: own, claim, .. } if own == issuer && wanted.is_none_or(|it| it == claim));
        self.read(|index| {
            index.check(subject, now, |target| is_by(target, None))?;
            let earlier = index.claims.get(issuer).into_iter().flatten();
            let mut values = earlier.filter_map(|claim| Some((claim, claim_text(claims, claim)?)));
            values.try_for_each(|(claim, value)| index.check(&value, now, |target| is_by(target, Some(claim))))
        })?
    }

    pub fn count_in_force(&self, now: UnixTime) -> Result<usize, Failure> {
        self.read(|index| index.by_name.values().filter(|ban| ban.is_in_force(now)).count())
    }

    /// A lifted ban is remembered for a day, and has to be read within that even if nobody logs in. Never returns.
    pub(super) async fn keep_reading(&self) {
        loop {
            sleep(READ_EVERY).await;
            self.read(|_| ()).unwrap_or_else(|error| warn!(%error, "the bans could not be read; will try again"));
        }
    }

    fn read<T>(&self, read: impl FnOnce(&Index) -> T) -> Result<T, Failure> {
        let mut index = self.index.lock();
        for found in self.store.bans_since(index.version)? {
            match found {
                Ok((name, record)) => {
                    index.version = record.version;
                    index.set(name, record.value.policy);
                }
                Err(StoreError::Damaged(RowName::Record { id, .. })) => drop(index.damaged.insert(id)),
                Err(error) => return Err(error.into()),
            }
        }
        // A repair keeps the record's version.
        for name in index.damaged.clone() {
            match self.store.record::<AuthRecord<Ban>>(&name) {
                Err(StoreError::Damaged(_)) => {}
                found => index.set(name, found?.and_then(|record| record.value.policy)),
            }
        }
        Ok(read(&index))
    }
}

impl Index {
    fn set(&mut self, name: String, ban: Option<Ban>) {
        self.damaged.remove(&name);
        if let Some(earlier) = self.by_name.remove(&name)
            && let Some(names) = self.by_value.get_mut(value_of(&earlier))
            && names.remove(&name)
            && names.is_empty()
        {
            self.by_value.remove(value_of(&earlier));
        }
        let Some(ban) = ban else { return };
        if let BanTarget::Subject { issuer, claim, .. } = &ban.target {
            self.claims.entry(issuer.clone()).or_default().insert(claim.clone());
        }
        self.by_value.entry(value_of(&ban).to_owned()).or_default().insert(name.clone());
        self.by_name.insert(name, ban);
    }

    fn check(&self, value: &str, now: UnixTime, is_meant: impl Fn(&BanTarget) -> bool) -> Result<(), Denial> {
        let holds =
            |name: &&String| self.by_name.get(*name).is_some_and(|ban| ban.is_in_force(now) && is_meant(&ban.target));
        match (self.by_value.get(value).into_iter().flatten().find(holds), self.damaged.first()) {
            (Some(name), _) => Err(Reason::Banned.because(format!("ban {name} keeps it out"))),
            (None, Some(name)) => {
                Err(Reason::Internal
                    .because(format!("ban {name} is damaged, and may be its own; put or delete that ban")))
            }
            (None, None) => Ok(()),
        }
    }
}

fn value_of(ban: &Ban) -> &str {
    match &ban.target {
        BanTarget::Subject { subject: value, .. } | BanTarget::Certificate(value) => value,
    }
}
