//! Gives each idempotency key and each external id to one creation.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    claiming::{GRACE, end_claim, keep_claiming},
    operation::Operation,
    tear_down::Cleanup,
};
use crate::{
    claims::{AccountKey, AccountSeed, UnixTime, text::quote},
    clock,
    delivery::Clusters,
    log::Log,
    model::{Account, Claiming, Code, Creation, ExternalId, Failure, Idempotency, Progress, Record, State, Versioned},
    store::Store,
};

/// What a creation has to be the only one with.
#[derive(Clone)]
pub(super) struct CreationIds {
    /// The record's id, and the request's digest.
    pub idempotency: Option<(String, String)>,
    pub external_id: Option<String>,
}

pub(super) enum Claim {
    Ours(Creation),
    /// The idempotency key's creation has finished.
    Replay(String, Idempotency),
    /// The external id's has.
    Exists(Creation),
}

pub(super) struct UniqueIds {
    pub store: Store,
    pub log: Log,
    pub clusters: Arc<Clusters>,
    pub cleanup: Arc<Cleanup>,
}

impl UniqueIds {
    /// Waits for any running creation with one of these ids, and claims them unless one has finished.
    pub async fn claim(
        &self,
        names: &CreationIds,
        key: AccountKey,
        cluster: &str,
        lifetime: Duration,
    ) -> Result<Claim, Failure> {
        let what = "this Idempotency-Key or external_id";
        let give_up = Instant::now() + lifetime + GRACE;
        keep_claiming(&self.log, what, (key, cluster), lifetime, give_up, |creation, now| {
            self.try_claim(names, creation, now)
        })
        .await
    }

    /// `None` if another creation holds one of the ids, or changed it at the same time.
    async fn try_claim(
        &self,
        names: &CreationIds,
        creation: Creation,
        now: UnixTime,
    ) -> Result<Option<Claim>, Failure> {
        let (mut key_version, mut id_version) = (None, None);
        if let Some((id, request)) = &names.idempotency
            && let Some(Versioned { version, value: earlier }) = self.store.record::<Idempotency>(id)?
        {
            key_version = Some(version);
            match self.progress(&earlier.creation, now).await? {
                _ if earlier.expires_at() <= Some(now) => {}
                Progress::Failed => {}
                _ if earlier.request != *request => {
                    return Err(Failure::new(
                        Code::IdempotencyMismatch,
                        "this Idempotency-Key was used for another request; use a new one",
                    ));
                }
                Progress::Running => return Ok(None),
                // Read again: the answer was stored after the record that we hold, and before the activation.
                Progress::Finished | Progress::Deleted => {
                    let record = self.store.record::<Idempotency>(id)?;
                    let Some(record) = record.filter(|found| found.value.creation.account == earlier.creation.account)
                    else {
                        return Ok(None);
                    };
                    let is_marked = self.mark_reported(id, record.clone()).await?;
                    return Ok(is_marked.then(|| Claim::Replay(id.clone(), record.value)));
                }
            }
        }
        if let Some(id) = &names.external_id
            && let Some(Versioned { version, value: earlier }) = self.store.record::<ExternalId>(id)?
        {
            id_version = Some(version);
            match self.progress(&earlier.creation, now).await? {
                Progress::Failed | Progress::Deleted => {}
                Progress::Running => return Ok(None),
                Progress::Finished => {
                    let record = Versioned { version, value: earlier.clone() };
                    let is_marked = self.mark_reported(id, record).await?;
                    return Ok(is_marked.then_some(Claim::Exists(earlier.creation)));
                }
            }
        }

        if let Some((id, request)) = &names.idempotency {
            let record = Idempotency { creation: creation.clone(), request: request.clone(), answer: None };
            if !self.log.compare_and_set(id, key_version, record, None).await? {
                return Ok(None);
            }
        }
        if let Some(id) = &names.external_id
            && !self.log.compare_and_set(id, id_version, ExternalId { creation: creation.clone() }, None).await?
        {
            return self.release(names, creation.account).await.map(|()| None);
        }
        Ok(Some(Claim::Ours(creation)))
    }

    /// Records that a repeated request has returned the account, so that `take_back` no longer deletes it. Both are a
    /// compare-and-set of this record, so only one succeeds. A single node never takes a creation back.
    async fn mark_reported<R: Claiming>(
        &self,
        id: &str,
        Versioned { version, mut value }: Versioned<R>,
    ) -> Result<bool, Failure> {
        if !self.log.is_replicated() || std::mem::replace(&mut value.creation().reported, true) {
            return Ok(true);
        }
        self.log.compare_and_set(id, Some(version), value, None).await
    }

    /// Frees the names of a creation that may have finished. False if a later request has been told of the account.
    pub async fn take_back(&self, names: &CreationIds, key: AccountKey) -> Result<bool, Failure> {
        // Other requests treat an expired claim for an unknown account as free.
        let freed = |creation| Creation { account: AccountSeed::generate().public(), until: clock::now(), ..creation };
        while let Some((id, _)) = &names.idempotency
            && let Some(Versioned { version, value }) =
                self.store.record::<Idempotency>(id)?.filter(|found| found.value.creation.account == key)
        {
            if value.creation.reported {
                return Ok(false);
            }
            let record = Idempotency { creation: freed(value.creation), answer: None, ..value };
            self.log.compare_and_set(id, Some(version), record, None).await?;
        }
        while let Some(id) = &names.external_id
            && let Some(Versioned { version, value }) =
                self.store.record::<ExternalId>(id)?.filter(|found| found.value.creation.account == key)
        {
            if value.creation.reported {
                return Ok(false);
            }
            self.log.compare_and_set(id, Some(version), ExternalId { creation: freed(value.creation) }, None).await?;
        }
        Ok(true)
    }

    /// A creation past its deadline is torn down first, so that it cannot finish after its names were taken.
    async fn progress(&self, creation: &Creation, now: UnixTime) -> Result<Progress, Failure> {
        let account = self.store.account(&creation.cluster, creation.account)?.map(|found| found.value);
        let progress = creation.progress(account.as_ref(), now);
        if progress == Progress::Failed && account.is_some_and(|account| account.state() == State::Pending) {
            self.cleanup
                .tear_down(&Operation::new(self.clusters.get(Some(&creation.cluster))?, creation.account))
                .await?;
            return Ok(Progress::Running);
        }
        Ok(progress)
    }

    /// Ends a failed creation's claims now, so that its retry need not wait.
    pub async fn release(&self, names: &CreationIds, key: AccountKey) -> Result<(), Failure> {
        if let Some((id, _)) = &names.idempotency {
            end_claim::<Idempotency>(&self.store, &self.log, id, key).await?;
        }
        if let Some(id) = &names.external_id {
            end_claim::<ExternalId>(&self.store, &self.log, id, key).await?;
        }
        Ok(())
    }

    /// Gives a restored account its external id back, or returns a warning if another has taken it.
    pub async fn reclaim_external_id(&self, account: &Account) -> Result<Option<String>, Failure> {
        let Some(id) = &account.external_id else { return Ok(None) };
        while let Some(Versioned { version, value }) =
            self.store.record::<ExternalId>(id)?.filter(|found| found.value.creation.account != account.key)
        {
            if matches!(self.progress(&value.creation, clock::now()).await?, Progress::Running | Progress::Finished) {
                let holder = value.creation.account;
                return Ok(Some(format!(
                    "external_id {} belongs to account {holder} now, so this one has none",
                    quote(id)
                )));
            }
            let creation = Creation {
                account: account.key,
                cluster: account.cluster.clone(),
                until: clock::now(),
                reported: true,
            };
            self.log.compare_and_set(id, Some(version), ExternalId { creation }, None).await?;
        }
        Ok(None)
    }
}
