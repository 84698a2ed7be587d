//! Sends an account's current JWT, and signs it again where a server may have applied two at once.
//!
//! Only the lease holder pushes, over one connection, so its own pushes arrive in order. But a server with a directory
//! applies the pushes of different connections side by side. After a direct push it can so end with the older JWT in
//! force, and ignore the newer one as unchanged. A read-back does not always show that.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tracing::warn;

use super::{cluster::Cluster, replicas::Replicas};
use crate::{
    claims::AccountKey,
    clock,
    log::{KeyedMutex, Updated},
    model::{Account, Action, AuditEntry, Code, Failure, TokenDigest},
    nats::Replies,
};

pub struct Pusher {
    cluster: Arc<Cluster>,
    /// Held from reading a record until its push is queued, so that pushes leave in the order of their generations.
    order: KeyedMutex,
    /// Each is signed again at its next delivery, if a server has loaded it.
    suspected: Mutex<HashMap<AccountKey, Suspicion>>,
}

struct Suspicion {
    /// The generation that signing again has made. The suspicion stays until that one is confirmed.
    remedy: Option<i64>,
    /// What somebody else has pushed, if no other JWT was under way. Should we serve the same, no overlap does harm.
    pushed_directly: Option<TokenDigest>,
}

impl Pusher {
    pub(super) fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, order: KeyedMutex::default(), suspected: Mutex::default() }
    }

    /// Returns the account as it was pushed.
    pub async fn push(&self, replies: &Replies, key: AccountKey) -> Result<Account, Failure> {
        // The next holder closes only the connection that the lease names.
        let is_leased =
            |(session, _): (crate::nats::Session, _)| session.connection() == replies.session().connection();
        if !self.cluster.link.read(|link| link.pushing()).is_some_and(is_leased) {
            return Err(Replicas::of(&self.cluster).why_no_holder());
        }
        self.push_without_lease(replies, key).await
    }

    /// Sends nothing that a server distrusts: a `full` resolver would write it over its good file, and say 200.
    pub(super) async fn push_without_lease(&self, replies: &Replies, key: AccountKey) -> Result<Account, Failure> {
        let _turn = self.order.lock(key).await;
        let account = self.cluster.current(key)?;
        if !self.cluster.is_distrusted(&account) {
            replies.push(key, &account.served.jwt).await?;
        }
        Ok(account)
    }

    /// Returns when no push of an earlier generation is still to be queued.
    pub(super) async fn await_queued(&self, key: AccountKey) {
        drop(self.order.lock(key).await);
    }

    /// Only for stored accounts, which bounds the set.
    pub fn note_direct_push(&self, key: AccountKey, jwt: &[u8]) -> Result<(), Failure> {
        let pending = self.cluster.store.pending_delivery(&self.cluster.name, key);
        let mut suspected = self.suspected.lock();
        let digest = Some(TokenDigest::of(jwt)).filter(|_| matches!(pending, Ok(None)));
        let is_alone = suspected.get(&key).is_none_or(|earlier| earlier.pushed_directly == digest);
        suspected.insert(key, Suspicion { remedy: None, pushed_directly: digest.filter(|_| is_alone) });
        Ok(pending.map(drop)?)
    }

    pub(super) fn suspect(&self, key: AccountKey) {
        self.suspected.lock().insert(key, Suspicion { remedy: None, pushed_directly: None });
    }

    pub(super) fn suspects(&self, account: &Account) -> bool {
        self.suspected.lock().get(&account.key).is_some_and(|suspicion| {
            suspicion.remedy.is_none_or(|remedy| account.generation < remedy)
                && suspicion.pushed_directly != Some(TokenDigest::of(account.served.jwt.as_bytes()))
        })
    }

    /// A suspicion that arose after the read-back began stays.
    pub fn note_confirmed(&self, account: &Account, has_checked_overlap: bool) {
        if has_checked_overlap || !self.suspects(account) {
            self.acquit(account.key);
        }
    }

    pub(super) fn acquit(&self, key: AccountKey) {
        self.suspected.lock().remove(&key);
    }

    /// A server ignores a push that equals the JWT that it shows, or a `full` resolver's file, whatever is in force.
    pub(super) async fn sign_again(&self, pushed: &Account) -> Option<Updated> {
        let cluster = &self.cluster;
        let entry = AuditEntry::own(clock::now(), Action::Repair)
            .on(&cluster.name, Some(pushed.key.into()))
            .detail("signed again");
        let signed = cluster.log.update_account(cluster.id(pushed.key), Some(entry), |stored| {
            let mut account = stored.unwrap_or_else(|| pushed.clone());
            account.sign_again(&cluster.signing(&cluster.settings())?)?;
            match cluster.is_distrusted(&account) {
                true => Err(Failure::new(Code::UntrustedIssuer, "not every server trusts the signing key")),
                false => Ok(account),
            }
        });
        match signed.await {
            Ok(updated) => {
                cluster.metrics.resigned.inc();
                if let Some(suspicion) = self.suspected.lock().get_mut(&pushed.key) {
                    suspicion.remedy.get_or_insert(updated.account.generation);
                }
                Some(updated)
            }
            Err(error) => {
                // Or an account that cannot be signed could never be delivered again.
                if !error.code.is_temporary() {
                    self.acquit(pushed.key);
                }
                warn!(cluster = cluster.name, account = %pushed.key, %error, "cannot sign an account again to repair it");
                None
            }
        }
    }
}
