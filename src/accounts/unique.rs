//! Idempotency keys and external ids. Each is a record that one creation claims before it stores its account.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Accounts, Aim};
use crate::{
    claims::{AccountKey, UnixTime},
    clock,
    model::{Code, Creation, ExternalId, Failure, Idempotency, Progress, Record, State, Versioned},
};

const POLL: Duration = Duration::from_millis(25);

/// What a creation has to be the only one with.
pub(super) struct Names {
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

impl Accounts {
    /// Waits for any running creation with one of these names, and claims them unless one has finished.
    pub(super) async fn claim(
        &self,
        names: &Names,
        key: AccountKey,
        cluster: &str,
        lifetime: Duration,
    ) -> Result<Claim, Failure> {
        let give_up = Instant::now() + lifetime + Duration::from_secs(2);
        while Instant::now() < give_up {
            let now = clock::now();
            let creation =
                Creation { account: key, cluster: cluster.to_owned(), until: now + lifetime.as_secs() as UnixTime + 1 };
            if let Some(claim) = self.try_claim(names, creation, now).await? {
                return Ok(claim);
            }
            sleep(POLL).await;
        }
        Err(Failure::new(
            Code::Overloaded,
            "another request with this Idempotency-Key or external_id is still running; try again",
        ))
    }

    /// `None` means "not yet".
    async fn try_claim(&self, names: &Names, creation: Creation, now: UnixTime) -> Result<Option<Claim>, Failure> {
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
                    return Ok(self
                        .store
                        .record::<Idempotency>(id)?
                        .map(|record| Claim::Replay(id.clone(), record.value)));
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
                Progress::Finished => return Ok(Some(Claim::Exists(earlier.creation))),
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

    /// A creation past its deadline is torn down first, so that it cannot finish after its names were taken.
    async fn progress(&self, creation: &Creation, now: UnixTime) -> Result<Progress, Failure> {
        let account = self.store.account(&creation.cluster, creation.account)?.map(|found| found.value);
        let progress = creation.progress(account.as_ref(), now);
        if progress == Progress::Failed && account.is_some_and(|account| account.state() == State::Pending) {
            self.tear_down(&Aim::new(self.clusters.get(Some(&creation.cluster))?, creation.account)).await?;
            return Ok(Progress::Running);
        }
        Ok(progress)
    }

    /// Ends a failed creation's claims now, so that its retry need not wait.
    pub(super) async fn release(&self, names: &Names, key: AccountKey) -> Result<(), Failure> {
        let ended = |creation: Creation| Creation { until: clock::now(), ..creation };
        if let Some((id, _)) = &names.idempotency
            && let Some(Versioned { version, value }) =
                self.store.record::<Idempotency>(id)?.filter(|found| found.value.creation.account == key)
        {
            self.log
                .compare_and_set(id, Some(version), Idempotency { creation: ended(value.creation), ..value }, None)
                .await?;
        }
        if let Some(id) = &names.external_id
            && let Some(Versioned { version, value }) =
                self.store.record::<ExternalId>(id)?.filter(|found| found.value.creation.account == key)
        {
            self.log.compare_and_set(id, Some(version), ExternalId { creation: ended(value.creation) }, None).await?;
        }
        Ok(())
    }
}
