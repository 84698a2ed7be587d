//! Revocations end with the year 9999, so that servers can show the account. That misses a user whose JWT is dated
//! later, as when its `iat` is in milliseconds. Once such a user connects, what was to keep it out is made to last for ever.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, future::join_all, stream};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::warn;

use super::{commit::Committer, confirm::Confirmer, operation::Operation};
use crate::{
    claims::{AccountKey, FAR_FUTURE, UserKey},
    clock,
    delivery::Deliverer,
    link::LinkState,
    log::Log,
    model::{Action, AuditEntry, Failure, OpenConnection, SizeLimit, State},
    nats::{CONNECTS, Session},
    store::Store,
};

const AT_ONCE: usize = 16;
const AFTER_FAILURE: Duration = Duration::from_secs(5);

pub(super) struct FarDatedUsers {
    pub store: Store,
    pub log: Log,
    pub committer: Arc<Committer>,
    pub confirmer: Arc<Confirmer>,
}

impl FarDatedUsers {
    /// Never returns, and may be dropped at any point.
    pub async fn keep_far_dated_out(&self, deliverer: &Arc<Deliverer>) {
        loop {
            let (session, failed) = (deliverer.cluster.connected().await, Notify::new());
            if let Ok(logins) = session.far_dated_logins().await {
                tokio::select! {
                    () = session.closed() => {}
                    () = self.watch(deliverer, logins, &failed) => {}
                    () = self.keep_searching(deliverer, &session, &failed) => {}
                }
            }
            session.closed().await;
        }
    }

    async fn watch(
        &self,
        deliverer: &Arc<Deliverer>,
        logins: impl Stream<Item = (AccountKey, UserKey)>,
        failed: &Notify,
    ) {
        let each = logins.for_each_concurrent(AT_ONCE, |(account, user)| async move {
            if let Err(error) = self.shut_out(deliverer, account, user).await {
                warn!(cluster = deliverer.cluster.name, %account, %user, %error, "{STILL_CONNECTED}");
                failed.notify_one();
            }
        });
        each.await;
    }

    /// Events are lost while there is no session, when they come too fast, and if the system user may not have them.
    async fn keep_searching(&self, deliverer: &Arc<Deliverer>, session: &Session, failed: &Notify) {
        let (cluster, mut is_due) = (&deliverer.cluster, true);
        loop {
            if is_due && let Err(error) = self.search(deliverer, session).await {
                warn!(cluster = cluster.name, %error, "{STILL_CONNECTED}");
                sleep(AFTER_FAILURE).await;
                continue;
            }
            if session.was_denied(CONNECTS) {
                warn!(
                    cluster = cluster.name,
                    "the system user may not subscribe to {CONNECTS}, so a revoked user whose JWT is dated past the year \
                     9999 can stay connected for an audit_interval; allow that subject"
                );
            }
            is_due =
                timeout(cluster.settings().config.audit_interval, failed.notified()).await.is_ok() || self.log.leads();
        }
    }

    /// One server's failure keeps no other from being searched.
    async fn search(&self, deliverer: &Arc<Deliverer>, session: &Session) -> Result<(), Failure> {
        let servers = deliverer.cluster.link.read(LinkState::reachable);
        let searches = servers.iter().map(|server| async move {
            let accounts = stream::iter(session.loaded_accounts(&server.id).await?);
            let outcomes = accounts.then(|key| self.search_account(deliverer, session, &server.id, key));
            outcomes.fold(Ok(()), |so_far, outcome| std::future::ready(so_far.and(outcome))).await
        });
        join_all(searches).await.into_iter().collect()
    }

    async fn search_account(
        &self,
        deliverer: &Arc<Deliverer>,
        session: &Session,
        server: &str,
        key: AccountKey,
    ) -> Result<(), Failure> {
        tokio::task::yield_now().await;
        let cluster = &deliverer.cluster.name;
        // A damaged account cannot be signed, and status reports it.
        if self.store.is_damaged(cluster, key) {
            return Ok(());
        }
        let Some(account) = self.store.account(cluster, key)?.map(|found| found.value) else { return Ok(()) };
        // Most accounts deny nobody, and need not be decoded.
        if account.state() == State::Active && account.overlay.revocations.is_empty() {
            return Ok(());
        }
        let served = account.served_claims()?;
        if !account.is_denied_until_9999(&served, None) {
            return Ok(());
        }
        // Newer servers hide a bearer's JWT. If such a connection is open although its revocation is enforced, its JWT
        // must be dated later.
        let is_enforced = self.confirmer.is_settled(&account)? && !account.overlay.ending;
        let is_far_dated = |one: &&OpenConnection| one.issued_at.map_or(is_enforced, |time| time > FAR_FUTURE);
        let open = session.connections(server, key).await?;
        let users: BTreeSet<UserKey> = open.iter().filter(is_far_dated).filter_map(|one| one.key).collect();
        for user in users.into_iter().filter(|&user| account.is_denied_until_9999(&served, Some(user))) {
            self.shut_out(deliverer, key, user).await?;
        }
        Ok(())
    }

    /// Does nothing unless the user is meant to be out. The servers close its connections when they get the new JWT.
    async fn shut_out(&self, deliverer: &Arc<Deliverer>, key: AccountKey, user: UserKey) -> Result<(), Failure> {
        let Some(account) = self.store.account(&deliverer.cluster.name, key)?.map(|found| found.value) else {
            return Ok(());
        };
        if !account.is_denied_until_9999(&account.served_claims()?, Some(user)) {
            return Ok(());
        }
        warn!(cluster = account.cluster, account = %key, %user, "a revoked user got in by a JWT dated past the year 9999");
        let entry = AuditEntry::own(clock::now(), Action::Revoke).detail(format!("{user} for ever, by its JWT's date"));
        let op = Operation::new(deliverer.clone(), key);
        let extended = self.committer.edit(&op, Some(entry), SizeLimit::Full, |account| {
            account.extend_denials_of(user);
            Ok(())
        });
        self.confirmer.deliver(&op, &extended.await?).await.map(drop)
    }
}

const STILL_CONNECTED: &str = "a revoked user whose JWT is dated past the year 9999 may be connected; will look again";
