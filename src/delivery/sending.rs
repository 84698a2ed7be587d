//! Sends an account's current JWT, and keeps it from overlapping with an older one.
//!
//! A server with a directory applies the pushes of different connections side by side. It can so end with the newer
//! file and the older JWT in force, and then ignores the newer one as unchanged. If both revoke for all time, no
//! read-back shows that.

use std::collections::HashSet;

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::debug;

use super::Courier;
use crate::{
    claims::AccountKey,
    model::{Account, Failure, Question},
    nats::{LinkState, NatsError, Replies},
};

/// The accounts of which a push may have overlapped with an older one. Each is signed again at its next delivery,
/// unless the servers can show it.
#[derive(Default)]
pub(super) struct Overlaps(Mutex<HashSet<AccountKey>>);

impl Overlaps {
    pub fn has(&self, key: AccountKey) -> bool {
        self.0.lock().contains(&key)
    }

    pub fn forget(&self, key: AccountKey) {
        self.0.lock().remove(&key);
    }
}

impl Courier {
    /// Only for stored accounts, which bounds the set.
    pub fn suspect_overlap(&self, key: AccountKey) {
        self.overlaps.0.lock().insert(key);
    }

    pub async fn push(&self, replies: &Replies, key: AccountKey) -> Result<Result<Account, NatsError>, Failure> {
        self.push_with(&mut None, replies, key, self.cluster.deadline()).await
    }

    /// Sends nothing that a server distrusts: a `full` resolver would write it over its good file, and say 200.
    /// `cleared` is the generation before which the other replicas' pushes are known to have landed.
    pub(super) async fn push_with(
        &self,
        cleared: &mut Option<i64>,
        replies: &Replies,
        key: AccountKey,
        deadline: Instant,
    ) -> Result<Result<Account, NatsError>, Failure> {
        // A silent replica must not keep a revocation from the servers.
        let mut force_at = deadline.min(Instant::now() + self.cluster.settings().config.deadline / 4);
        loop {
            self.cluster.await_log(replies.session(), Instant::now()).await?;
            let turn = self.sending.take(key).await;
            let account = self.current(key)?;
            if self.cluster.is_distrusted(&account) {
                return Ok(Ok(account));
            }
            let is_clear = *cleared == Some(account.generation) || !self.could_overlap(&account)?;
            if is_clear || Instant::now() >= force_at {
                if !is_clear {
                    self.suspect_overlap(key);
                }
                return Ok(replies.push(key, &account.served.jwt).await.map(|()| account));
            }
            // The others may be asking the same of us, and our answer needs the turn.
            drop(turn);
            let question = |servers| Question::Landed { account: key, generation: account.generation, servers };
            match self.cluster.ask_replicas(force_at, question).await {
                Ok(_) => *cleared = Some(account.generation),
                Err(error) => {
                    debug!(cluster = self.cluster.name, account = %key, %error, "pushing without the other replicas' word");
                    force_at = Instant::now();
                }
            }
        }
    }

    /// One connection's pushes are applied in order, and a generation that is delivered has had every replica's word.
    fn could_overlap(&self, account: &Account) -> Result<bool, Failure> {
        Ok(self.cluster.replica.is_some()
            && account.generation > 1
            && self.cluster.link.read(LinkState::has_directories)
            && self.store.owed(&self.cluster.name, account.key)?.is_some())
    }
}
