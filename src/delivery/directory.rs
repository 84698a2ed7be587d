//! The files of `full` resolvers. They may hold accounts that the store lacks, or newer JWTs from while we were away,
//! and pushing ours over those would undo somebody's change.

use std::{collections::HashSet, sync::atomic::Ordering, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::Courier;
use crate::{
    claims::AccountKey,
    clock,
    model::{Account, Action, AuditEntry, Code, Failure, Push, PushOptions, Room},
    nats::{NatsError, Session, Wiring},
};

const AT_ONCE: usize = 32;

impl Courier {
    /// How many present servers have a `full` resolver's directory.
    pub(super) fn directories(&self) -> usize {
        let count = |link: &crate::nats::LinkState| {
            link.reachable().iter().filter(|server| server.wiring == Wiring::Directory).count()
        };
        self.cluster.link.read(|link| if link.has_full_resolver == Some(true) { count(link) } else { 0 })
    }

    /// Each directory's file for the account, empty where there is none. Asking loads nothing.
    pub(super) async fn files(&self, session: &Session, key: AccountKey) -> Result<Vec<String>, Failure> {
        match self.directories() {
            0 => Ok(Vec::new()),
            servers => Ok(session.stored_jwts(key, servers).await?),
        }
    }

    /// Until this session's audit has read every file, a push must look at its own first. That gets half the time
    /// left, since a revocation has to go out anyway.
    pub(super) async fn adopt_before_pushing(&self, session: &Session, key: AccountKey, deadline: Instant) {
        if self.directories() == 0 || self.directories_read.load(Ordering::Relaxed) {
            return;
        }
        let patience = (deadline.saturating_duration_since(Instant::now()) / 2).max(Duration::from_secs(1));
        match timeout(patience, self.adopt_newer(session, key)).await.unwrap_or_else(|_| Err(NatsError::Timeout.into()))
        {
            Ok(false) => {}
            Ok(true) => self.retry_soon(),
            Err(error) => {
                warn!(cluster = self.cluster.name, account = %key, %error, "pushing over a directory's file unread")
            }
        }
    }

    /// Takes in the accounts that the directories have and the store does not.
    pub(super) async fn adopt_unknown(&self, session: &Session) -> Result<(), Failure> {
        let servers = self.directories();
        let listed = if servers == 0 { HashSet::new() } else { session.stored_accounts(servers).await?.0 };
        let adopt = |key| async move {
            if !self.store.clusters_of(key)?.is_empty() && !self.cluster.is_system_account(key)
                || self.store.served_jwt(&self.cluster.name, key)?.is_some()
            {
                return Ok(false);
            }
            self.adopt_newer(session, key).await
        };
        let (mut outcomes, mut adopted) = (stream::iter(listed).map(adopt).buffer_unordered(AT_ONCE), 0);
        while let Some(outcome) = outcomes.next().await {
            adopted += usize::from(outcome?);
        }
        if adopted > 0 {
            info!(cluster = self.cluster.name, accounts = adopted, "adopted accounts from the servers' directories");
            self.retry_soon();
        }
        Ok(())
    }

    /// Stores the directories' newest JWT of an account as a push would, if it is newer than the store's. Says
    /// whether it did.
    pub(super) async fn adopt_newer(&self, session: &Session, key: AccountKey) -> Result<bool, Failure> {
        let (cluster, served) = (&self.cluster, self.store.served_jwt(&self.cluster.name, key)?);
        let files: HashSet<String> = self
            .files(session, key)
            .await?
            .into_iter()
            .filter(|file| !file.is_empty() && Some(file) != served.as_ref())
            .collect();
        let refused = |error: &Failure| warn!(cluster = cluster.name, account = %key, %error, "a JWT in a server's directory was not adopted");
        let pushes =
            files.iter().filter_map(|file| Push::read(file).inspect_err(refused).ok()).filter(|push| push.key == key);
        let known = self.store.account(&cluster.name, key)?;
        let news =
            pushes.filter(|push| known.as_ref().is_none_or(|known| push.is_news_to(&known.value).unwrap_or(true)));
        let Some(push) = news.max_by_key(|push| push.claims.issued_at()) else { return Ok(false) };

        let entry = AuditEntry::own(clock::now(), Action::Adopt).on(&cluster.name, Some(key));
        let updated = self.log.update_account(cluster.id(key), Some(entry), |stored| {
            let account = match stored {
                Some(account) if !push.is_news_to(&account)? => return Ok(account),
                stored => stored.unwrap_or_else(|| Account::new(key, &cluster.name, true, push.source())),
            };
            let issuer = push.trusted_issuer(&cluster.settings().config.operator)?;
            if !cluster.link.read(|link| link.roster.distrusting(issuer)).is_empty() {
                return Err(Failure::new(
                    Code::UntrustedIssuer,
                    format!("not every server trusts its issuer, {issuer}"),
                ));
            }
            cluster.render(push.apply(account, PushOptions::default(), clock::now())?, Room::Ordinary)
        });
        match updated.await {
            Ok(updated) => Ok(updated.account.generation != updated.replaced),
            Err(failure) if failure.code.is_temporary() => Err(failure),
            Err(failure) => {
                refused(&failure);
                Ok(false)
            }
        }
    }
}
