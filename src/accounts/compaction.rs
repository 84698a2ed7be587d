//! Drops the revocations that can stop nobody any more, so that they do not fill the account's JWT.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{commit::Committer, locate::Locator, operation::Operation, users::issued_user};
use crate::{
    claims::{AccountKey, Target, UnixTime, UserKey},
    clock,
    log::{KeyedMutex, Log},
    model::{Account, Action, AuditEntry, Credential, CredentialIndex, Failure, IssuedUser, LastRestore, SizeLimit},
    store::{Store, StoreError},
};

/// A server admits a JWT during the second of its `exp`, and its clock is known only to a second or two.
const MARGIN: UnixTime = 5;

/// Each review that drops something costs a push, so they are at least this many seconds apart.
const PAUSE: UnixTime = 10;
const MARKS_AT_ONCE: usize = 64;

pub(super) struct Compactor {
    pub store: Store,
    pub log: Log,
    pub locator: Arc<Locator>,
    pub committer: Arc<Committer>,
    pub turns: KeyedMutex,
}

impl Compactor {
    /// Has the account reviewed when a new revocation of this user is of no more use.
    pub fn schedule(&self, account: &mut Account, user: UserKey) -> Result<(), Failure> {
        let Some(end) = self.harmless_after(account, user, None)? else { return Ok(()) };
        let time = end.saturating_add(MARGIN).max(clock::now() + PAUSE);
        account.overlay.review_at = Some(account.overlay.review_at.map_or(time, |earlier| earlier.min(time)));
        Ok(())
    }

    /// The retries deliver it.
    pub async fn compact(&self, op: &Operation) -> Result<(), Failure> {
        let (cluster, _turn) = (&op.deliverer.cluster, self.turns.lock(op.key).await);
        let seen = self.locator.stored(&cluster.name, op.key)?;
        // An expiry counts by the slowest clock. Without any server's, or in a restored store, nothing is certain.
        let slowest = cluster.server_clocks().into_iter().map(|(_, time)| time.min(clock::now())).min();
        let Some(now) = slowest.filter(|_| !self.store.is_restored(&cluster.name)) else { return Ok(()) };
        let restored_at = self.store.record::<LastRestore>(&cluster.name)?.map(|restore| restore.value.at);
        let complete_since = restored_at.max(seen.overlay.adopted_at);

        let (mut due, mut next) = (Vec::new(), None::<UnixTime>);
        for (target, until) in seen.unlocked_claims(seen.source_claims()?).revocations() {
            let Target::User(user) = target else { continue };
            match self.harmless_after(&seen, user, complete_since)?.map(|end| end.saturating_add(MARGIN)) {
                Some(time) if time <= now => due.push((user, until)),
                time => next = next.into_iter().chain(time).min(),
            }
            tokio::task::coop::consume_budget().await;
        }
        if !due.is_empty() {
            self.log.require_current_format().await?;
        }
        let is_harmless = |user: &IssuedUser| {
            user.harmless_after(|key| seen.has_withdrawn(key), complete_since).is_some_and(|end| end <= now - MARGIN)
        };
        let marks = stream::iter(due).map(|(user, until)| self.mark(op, user, until, &is_harmless));
        let marked: Vec<_> = marks.buffer_unordered(MARKS_AT_ONCE).try_collect().await?;
        let marked: Vec<(UserKey, UnixTime)> = marked.into_iter().flatten().collect();

        let entry = AuditEntry::own(clock::now(), Action::DropRevocations).detail(format!("{} users", marked.len()));
        let compacted =
            self.committer.edit(op, Some(entry).filter(|_| !marked.is_empty()), SizeLimit::Full, |account| {
                let has_changed = account.generation != seen.generation;
                account.drop_revocations(&marked)?;
                account.overlay.review_at =
                    if has_changed { Some(0) } else { next }.map(|time| time.max(clock::now() + PAUSE));
                Ok(())
            });
        compacted.await.map(|_| op.deliverer.retry_soon())
    }

    /// Notes the revocation in the user's record, which then gets no further JWT. `None` if it has just got one.
    async fn mark(
        &self,
        op: &Operation,
        user: UserKey,
        until: UnixTime,
        is_harmless: &impl Fn(&IssuedUser) -> bool,
    ) -> Result<Option<(UserKey, UnixTime)>, Failure> {
        let mark = |stored: Option<IssuedUser>| {
            let mut record = stored.map_or_else(|| issued_user(&self.store, op.key, user), Ok)?;
            if is_harmless(&record) {
                record.revoked_until = record.revoked_until.max(Some(until));
            }
            Ok(record)
        };
        let record = self.log.update(&IssuedUser::id(op.key, user), None, mark).await?;
        Ok(is_harmless(&record).then_some((user, until)))
    }

    /// Takes the note back, and says whether there was one.
    pub async fn unmark(&self, op: &Operation, user: UserKey) -> Result<bool, Failure> {
        let Some(record) = self.intact(op.key, user)?.filter(|record| record.revoked_until.is_some()) else {
            return Ok(false);
        };
        let unmark =
            |stored: Option<_>| Ok(IssuedUser { revoked_until: None, ..stored.unwrap_or_else(|| record.clone()) });
        self.log.update(&IssuedUser::id(op.key, user), None, unmark).await.map(|_| true)
    }

    fn harmless_after(
        &self,
        account: &Account,
        user: UserKey,
        complete_since: Option<UnixTime>,
    ) -> Result<Option<UnixTime>, Failure> {
        // The revocation also stops a login that has this key.
        let index = Credential::Nkey(user).index_id().map(|id| self.store.record::<CredentialIndex>(&id));
        if !matches!(index, Some(Ok(None))) {
            return Ok(None);
        }
        Ok(self
            .intact(account.key, user)?
            .and_then(|it| it.harmless_after(|key| account.has_withdrawn(key), complete_since)))
    }

    /// A damaged record must not stand in the way of a revocation. That one is then kept.
    fn intact(&self, account: AccountKey, user: UserKey) -> Result<Option<IssuedUser>, Failure> {
        match self.store.record::<IssuedUser>(&IssuedUser::id(account, user)) {
            Err(StoreError::Damaged(_)) => Ok(None),
            found => Ok(found?.map(|found| found.value)),
        }
    }
}
