//! Removes the secrets of a failed creation or a deleted account.

use std::sync::Arc;

use super::{commit::Committer, operation::Operation};
use crate::{
    claims::AccountKey,
    clock,
    log::Log,
    model::{Action, AuditEntry, Code, Failure, Idempotency, Purge, SizeLimit, State, Versioned},
    store::Store,
};

pub(super) struct Cleanup {
    pub store: Store,
    pub log: Log,
    pub committer: Arc<Committer>,
}

impl Cleanup {
    /// Locks out a pending account and erases its seeds. Nobody has connected, so it has no streams to purge.
    /// Returns the state that the account is left in, if it was ever stored.
    pub async fn tear_down(&self, op: &Operation) -> Result<Option<State>, Failure> {
        let torn_down = self.committer.edit(
            op,
            Some(AuditEntry::own(clock::now(), Action::TearDown)),
            SizeLimit::Full,
            |account| {
                if account.state() == State::Pending {
                    account.delete(Purge::Done);
                }
                Ok(())
            },
        );
        match torn_down.await {
            Ok(account) if account.state() == State::Deleted => {
                op.deliverer.retry_soon();
                self.erase_answers(op.key).await.map(|()| Some(State::Deleted))
            }
            Ok(account) => Ok(Some(account.state())),
            Err(failure) if failure.code == Code::NotFound => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// An answer that is kept for a replay holds a user's seed.
    pub async fn erase_answers(&self, key: AccountKey) -> Result<(), Failure> {
        for (id, Versioned { version, value }) in self.store.owned_by::<Idempotency>(key, "", 1)? {
            if value.answer.is_some() {
                // A conflict means that the key was taken over, which replaced the answer.
                self.log.compare_and_set(&id, Some(version), Idempotency { answer: None, ..value }, None).await?;
            }
        }
        Ok(())
    }
}
