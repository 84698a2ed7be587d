//! Lets the revocations of one account's users that arrive together share a signature, a commit and a push.
//!
//! Each request queues its own. Whichever has the account's turn next commits all that its caller has queued.

use std::{collections::HashMap, sync::Arc};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{commit::Committer, compaction::Compactor, confirm::Confirmer, operation::Operation, write::Write};
use crate::{
    claims::{AccountKey, Target, UnixTime},
    log::KeyedMutex,
    model::{Account, AuditEntry, Code, Failure, Receipt, SizeLimit},
};

/// Their audit entries are in the one message that a replicated log takes.
const MAX_BATCH: usize = 64;

pub(super) struct RevocationBatches {
    pub committer: Arc<Committer>,
    pub confirmer: Arc<Confirmer>,
    pub compactor: Arc<Compactor>,
    pub turns: KeyedMutex,
    pub queues: Mutex<HashMap<QueueKey, Vec<Queued>>>,
}

/// The cluster, the account and the caller.
type QueueKey = (String, AccountKey, String);

type Queued = (Arc<Revocation>, oneshot::Sender<Result<Stored, Failure>>);

pub(super) struct Revocation {
    target: Target,
    until: UnixTime,
    entry: AuditEntry,
}

#[derive(Clone)]
pub(super) struct Stored {
    pub account: Arc<Account>,
    /// It runs once somebody awaits it.
    pub delivery: Shared<BoxFuture<'static, Result<Receipt, Failure>>>,
}

impl RevocationBatches {
    pub async fn store(
        &self,
        write: &Write,
        op: &Operation,
        target: Target,
        until: UnixTime,
    ) -> Result<Stored, Failure> {
        let own = Arc::new(Revocation { target, until, entry: write.entry() });
        if target == Target::Everyone || !op.precondition.lock().is_none() {
            return self.commit(op, &[own]).await;
        }
        let queue = (op.deliverer.cluster.name.clone(), op.key, write.caller.name.clone());
        let (sender, mut answer) = oneshot::channel();
        self.queues.lock().entry(queue.clone()).or_default().push((own.clone(), sender));
        let answer = tokio::select! {
            answer = &mut answer => answer,
            turn = self.turns.lock(op.key) => {
                self.commit_batch_with(&own, &queue, op).await;
                drop(turn);
                answer.await
            }
        };
        match answer {
            Ok(outcome) => outcome,
            Err(_) => self.commit(op, &[own]).await,
        }
    }

    /// Does nothing if an earlier batch had it.
    async fn commit_batch_with(&self, own: &Arc<Revocation>, queue: &QueueKey, op: &Operation) {
        let (batch, requests): (Vec<_>, Vec<_>) = {
            let mut queues = self.queues.lock();
            let Some(queued) = queues.get_mut(queue) else { return };
            let Some(at) = queued.iter().position(|(other, _)| Arc::ptr_eq(other, own)) else { return };
            queued.swap(0, at);
            let batch = queued.drain(..queued.len().min(MAX_BATCH)).unzip();
            if queued.is_empty() {
                queues.remove(queue);
            }
            batch
        };
        let outcome = self.commit(op, &batch).await;
        // If the batch is refused, as for its size, some may still fit. So each request then tries by itself.
        if batch.len() == 1 || outcome.as_ref().err().is_none_or(|failure| failure.code.is_temporary()) {
            requests.into_iter().for_each(|request| drop(request.send(outcome.clone())));
        }
    }

    async fn commit(&self, op: &Operation, batch: &[Arc<Revocation>]) -> Result<Stored, Failure> {
        let entries = Vec::from_iter(batch.iter().map(|revocation| revocation.entry.clone()));
        let is_of_everyone = batch.iter().all(|revocation| revocation.target == Target::Everyone);
        let (size_limit, mut added) = (if is_of_everyone { SizeLimit::Full } else { SizeLimit::KeepReserve }, 0);
        let mut revoke = |account: &mut Account| {
            added = 0;
            for (target, until) in batch.iter().map(|revocation| (revocation.target, revocation.until)) {
                let is_new = account.overlay.revocations.get(&target) < Some(&until);
                account.revoke(target, until)?;
                added += u64::from(is_new);
                if let (Target::User(user), true) = (target, is_new) {
                    self.compactor.schedule(account, user)?;
                }
            }
            Ok(())
        };
        let account = Arc::new(match self.committer.edit(op, entries.clone(), size_limit, &mut revoke).await {
            Err(failure) if failure.code == Code::TooLarge => {
                Box::pin(self.compactor.compact(op)).await?;
                self.committer.edit(op, entries, size_limit, revoke).await?
            }
            account => account?,
        });
        op.deliverer.cluster.metrics.revocations.inc_by(added);
        let (confirmer, op, delivered) = (self.confirmer.clone(), op.clone(), account.clone());
        Ok(Stored { account, delivery: async move { confirmer.deliver(&op, &delivered).await }.boxed().shared() })
    }
}
