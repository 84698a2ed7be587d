//! Suspending, resuming, deleting and purging an account. A lock-out is stored also while no server can be reached.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    commit::Committer,
    confirm::{Confirmer, also},
    locate::Locator,
    operation::Operation,
    share_settling::ShareSettler,
    tear_down::Cleanup,
    write::Write,
};
use crate::{
    claims::AccountKey,
    clock,
    delivery::{Cluster, absence},
    log::{KeyedMutex, Log},
    logins::Logins,
    model::{Account, Action, AuditEntry, Code, Failure, Lifecycle, Purge, Receipt, Scope, SizeLimit, State},
    nats::NatsError,
};

const POLL: Duration = Duration::from_millis(100);

pub struct LockOuts {
    pub(super) log: Log,
    pub(super) logins: Arc<Logins>,
    pub(super) locator: Arc<Locator>,
    pub(super) committer: Arc<Committer>,
    pub(super) confirmer: Arc<Confirmer>,
    pub(super) cleanup: Arc<Cleanup>,
    pub(super) shares: Arc<ShareSettler>,
    /// The accounts whose lock-out or purge somebody is finishing.
    pub(super) finishing: KeyedMutex,
}

impl LockOuts {
    pub async fn suspend(&self, write: &Write, key: AccountKey) -> Result<Receipt, Failure> {
        let op = self.locator.begin(write, key)?;
        op.refuse_if_protected("it cannot be suspended")?;
        let _finishing = self.finishing.mark(key);
        let account =
            self.committer.edit(&op, Some(write.entry()), SizeLimit::Full, |account| account.suspend()).await?;
        self.finish_lock_out(&op, &account).await
    }

    pub async fn resume(&self, write: &Write, key: AccountKey) -> Result<Receipt, Failure> {
        let op = self.locator.begin(write, key)?;
        self.confirmer
            .deliver(
                &op,
                &self
                    .committer
                    .edit(&op, Some(write.entry()), SizeLimit::Full, |account| account.resume(clock::now()))
                    .await?,
            )
            .await
    }

    pub async fn delete(&self, write: &Write, key: AccountKey, purge: bool) -> Result<Receipt, Failure> {
        let op = self.locator.begin(write, key)?;
        op.refuse_if_protected("it cannot be deleted")?;
        let _finishing = self.finishing.mark(key);
        let step = if purge { Purge::Asked } else { Purge::NotAsked };
        let account = self.committer.edit(&op, Some(write.entry()), SizeLimit::Full, |account| {
            // Checked in the commit, which a restore cannot get past.
            if account.state() != State::Deleted {
                write.caller.require(Scope::Revoke, "purging an account that is not deleted yet")?;
            }
            account.delete(step);
            Ok(())
        });
        let account = account.await?;
        let receipt = self.finish_lock_out(&op, &account).await?;
        let receipt = also(receipt, Box::pin(self.shares.check_account(&op, &account)).await)?;
        if purge { self.purge(op, receipt).await } else { Ok(receipt) }
    }

    /// Delivers a lock-out, and closes the connections that it misses: a server does not check a login that the
    /// callout has already approved. A deleted account's logins and kept answers go too.
    pub(super) async fn finish_lock_out(&self, op: &Operation, account: &Account) -> Result<Receipt, Failure> {
        if !account.overlay.ending {
            return self.confirmer.deliver(op, account).await;
        }
        let cluster = &op.deliverer.cluster;
        let end_callout_connections = async {
            let has_callout = cluster.settings().config.callout.is_some();
            if has_callout { self.logins.disconnector.end_account(cluster, op.key).await } else { Ok(()) }
        };
        let erase = async {
            if account.state() == State::Deleted {
                let entry = AuditEntry::own(clock::now(), Action::Delete).on(&cluster.name, Some(op.key.into()));
                self.cleanup.erase_answers(op.key).await.and(self.logins.editor.erase_account(op.key, &entry).await)?;
            }
            Ok(())
        };
        let (delivered, ended, erased) =
            tokio::join!(self.confirmer.deliver(op, account), end_callout_connections, erase);
        // The mark is cleared even if the delivery failed, since the deliverer retries that by itself.
        let mut finished = ended.and(erased);
        if finished.is_ok() {
            let done = self.committer.edit(op, None, SizeLimit::Full, |current| {
                // If the account has changed, it may have been resumed and locked out again, and that lock-out has its
                // own connections to close.
                current.overlay.ending &=
                    (current.generation, current.state()) != (account.generation, account.state());
                Ok(())
            });
            finished = done.await.map(drop);
        }
        also(delivered?, finished)
    }

    /// Comes after the lock-out is delivered, or a client could make a new stream. Removing the streams and delivering
    /// the zeroed limits have a deadline each.
    pub(super) async fn purge(&self, op: Operation, locked_out: Receipt) -> Result<Receipt, Failure> {
        let finish = async {
            let _turn = self.finishing.lock(op.key).await;
            // The task that held the lock may have finished the purge, and an administrator may have restored the
            // account since.
            let is_asked =
                |account: &Account| matches!(account.overlay.lifecycle, Lifecycle::Deleted { purge: Purge::Asked, .. });
            if is_asked(&self.locator.stored(&op.deliverer.cluster.name, op.key)?) {
                // Another replica may have finished too, and the restored account may have new streams.
                let is_still_asked = || async {
                    self.log.catch_up().await?;
                    Ok(is_asked(&self.locator.stored(&op.deliverer.cluster.name, op.key)?))
                };
                remove_streams(&op.deliverer.cluster, op.key, is_still_asked).await?;
            }
            // The JetStream limits go last: without them a server keeps the streams' files, and no longer lists them.
            let done = self.committer.edit(&op, None, SizeLimit::Full, |account| {
                if is_asked(account) {
                    account.delete(Purge::Done);
                }
                Ok(())
            });
            done.await
        };
        let purged =
            finish.await.map_err(|failure| failure.with_receipt(Receipt { delivered: false, ..locked_out }))?;
        self.confirmer.deliver(&Operation::new(op.deliverer, op.key), &purged).await
    }

    /// Whether somebody in this process is at the account's lock-out or purge.
    pub(super) fn is_finishing(&self, key: AccountKey) -> bool {
        self.finishing.is_in_use(key)
    }
}

async fn remove_streams<F: Future<Output = Result<bool, Failure>>>(
    cluster: &Cluster,
    key: AccountKey,
    is_asked: impl Fn() -> F,
) -> Result<(), Failure> {
    let (deadline, mut obstacle) = (cluster.deadline(), NatsError::Timeout.to_string());
    let keep_trying = async {
        loop {
            let left = async { if is_asked().await? { ask_and_count(cluster, key).await } else { Ok(0) } };
            match left.await {
                Ok(0) => return,
                Ok(streams) => obstacle = format!("{streams} are left"),
                Err(failure) => obstacle = failure.detail,
            }
            sleep(POLL).await;
        }
    };
    let outcome = timeout_at(deadline, keep_trying).await;
    outcome.map_err(|_| {
        Failure::new(
            Code::Undelivered,
            format!("the account is locked out, and its streams are not gone yet ({obstacle})"),
        )
    })
}

/// How many streams, or replicas of them, are left.
async fn ask_and_count(cluster: &Cluster, key: AccountKey) -> Result<usize, Failure> {
    let session = cluster.session(cluster.deadline()).await?;
    let (mut servers, expected) = cluster.link.read(|link| (link.reachable(), link.roster.members().count()));
    if servers.len() < expected {
        let absent = cluster.link.read(|link| link.roster.absent(Instant::now()));
        let causes = absent.iter().map(|name| format!("; {}", absence(&cluster.name, name)));
        return Err(Failure::new(Code::Undelivered, format!("not every server answers{}", causes.collect::<String>())));
    }
    servers.retain(|server| server.facts.as_ref().is_some_and(|facts| facts.jetstream));
    if !servers.is_empty() {
        session.purge_streams(key).await?;
    }
    Ok(try_join_all(servers.iter().map(|server| session.stream_count(&server.id, key))).await?.into_iter().sum())
}
