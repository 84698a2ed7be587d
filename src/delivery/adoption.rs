//! Reads what servers hold before replacing it. They may have accounts that the store lacks, or newer JWTs: from a
//! direct push while we were away, or because the store is a restored or empty one.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{error, info, warn};

use super::cluster::Cluster;
use crate::{
    claims::AccountKey,
    clock,
    link::LinkState,
    model::{Account, Action, AuditEntry, Code, ConnectionId, Failure, ObservedJwt, SizeLimit, State},
    nats::{Loaded, NatsError, Session},
    protocol::{Member, Wiring},
};

const AT_ONCE: usize = 32;
const READ_AGAIN_AFTER: Duration = Duration::from_millis(25);

/// Of the accounts that were found locked out, status names this many.
const MAX_NAMED: usize = 16;

/// What some servers hold of one account.
#[derive(Default)]
pub(super) struct ServerCopies {
    pub loaded: Vec<(Member, Loaded)>,
    /// One for each `full` resolver, and empty where it has none.
    pub files: Vec<String>,
}

pub struct Adopter {
    cluster: Arc<Cluster>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The ids of the servers that a drift check has read whole, and over which connection and lease. While that is
    /// the current one, pushes need not look first.
    compared: (HashSet<String>, Option<(ConnectionId, u64)>),
    /// Whether a drift check has ended since the start. Until then the store may be an old one.
    has_compared: bool,
    /// Accounts that a server holds and the store lacks, as their JWTs could not be adopted. Their first push looks.
    unadopted: HashSet<AccountKey>,
    adopted: Adopted,
}

/// What this process has taken over from the servers.
#[derive(Debug, Clone, Default)]
pub struct Adopted {
    pub unknown_accounts: usize,
    /// Those that a server holds, and cannot show or has in a form that cannot be stored.
    pub unadopted: usize,
    /// Known accounts for which a server enforced a denial that the store lacked.
    pub with_denials: usize,
    /// Those of them that were found locked out, which hides some of what else was denied.
    pub locked_out: Vec<AccountKey>,
}

impl Adopter {
    pub(super) fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, progress: Mutex::default() }
    }

    pub(super) fn has_compared(&self) -> bool {
        self.progress.lock().has_compared
    }

    /// For a replica whose lease holder has compared, and for an import, which has no servers to read.
    pub fn note_compared_elsewhere(&self) {
        self.progress.lock().has_compared = true;
    }

    pub(super) fn note_compared(&self, servers: &[Member], term: (ConnectionId, u64)) {
        let mut progress = self.progress.lock();
        progress.compared = (servers.iter().map(|server| server.id.clone()).collect(), Some(term));
        progress.has_compared |= !servers.is_empty();
    }

    fn is_compared(&self, server: &Member) -> bool {
        let term = self.cluster.link.read(|link| link.pushing()).map(|(session, epoch)| (session.connection(), epoch));
        let (servers, compared_in) = &self.progress.lock().compared;
        servers.contains(&server.id) && *compared_in == term
    }

    pub fn adopted(&self) -> Adopted {
        let progress = self.progress.lock();
        Adopted { unadopted: progress.unadopted.len(), ..progress.adopted.clone() }
    }

    /// How many present servers have a `full` resolver's directory.
    pub(super) fn directories(&self) -> usize {
        let count =
            |link: &LinkState| link.reachable().iter().filter(|server| server.wiring == Wiring::Directory).count();
        self.cluster.link.read(|link| if link.roster.has_full_resolver == Some(true) { count(link) } else { 0 })
    }

    /// Makes no server load anything.
    pub(super) async fn read_servers(
        &self,
        session: &Session,
        servers: &[Member],
        key: AccountKey,
    ) -> Result<ServerCopies, Failure> {
        let read = async |server: &Member| match session.read_back(&server.id, key).await {
            // It has stopped, and the roster does not know yet.
            Err(NatsError::NoResponders) if !server.inspected => Ok(None),
            Err(error) => Err(unread(&format!("{}: {error}", server.name))),
            Ok(loaded) => Ok(loaded.map(|loaded| (server.clone(), loaded))),
        };
        let loaded = try_join_all(servers.iter().map(read)).await?.into_iter().flatten().collect();
        let files = match self.directories() {
            0 => Vec::new(),
            servers => session.stored_jwts(key, servers).await?,
        };
        Ok(ServerCopies { loaded, files })
    }

    /// A push reaches every server, so it waits until each present one has been read. A cache that was compared may have loaded
    /// a file since. A slow one must not keep a revocation from the others, unless it has `just_loaded` the account.
    pub(super) async fn before_pushing(
        &self,
        session: &Session,
        key: AccountKey,
        just_loaded: bool,
        deadline: Instant,
    ) -> Result<(), Failure> {
        loop {
            let is_unadopted = self.progress.lock().unadopted.contains(&key);
            let present: Vec<Member> = self.cluster.link.read(|link| {
                link.roster.present(Instant::now()).filter(|server| !server.is_placeholder()).cloned().collect()
            });
            let (needed, mut caches): (Vec<Member>, Vec<Member>) = present.into_iter().partition(|server| {
                is_unadopted || !self.is_compared(server) || (just_loaded && self.is_cache(server))
            });
            caches.retain(|server| self.is_cache(server));
            let give_up = deadline.min(Instant::now() + self.cluster.settings().config.deadline / 4);
            let reads = caches.chunks(1).map(|cache| self.read_within(session, cache, key, give_up));
            match tokio::join!(self.read_within(session, &needed, key, deadline), join_all(reads)) {
                (Ok(mut held), cached) => {
                    // The push will name a cache that is silent.
                    held.loaded.extend(cached.into_iter().flatten().flat_map(|cache| cache.loaded));
                    self.adopt(key, &held, true).await?;
                    if is_unadopted {
                        self.progress.lock().unadopted.remove(&key);
                    }
                    return Ok(());
                }
                // A server that has stopped meanwhile will not be asked again.
                (Err(_), _) if !session.is_closed() && Instant::now() + READ_AGAIN_AFTER < deadline => {
                    sleep(READ_AGAIN_AFTER).await
                }
                (Err(failure), _) => return Err(failure),
            }
        }
    }

    async fn read_within(
        &self,
        session: &Session,
        servers: &[Member],
        key: AccountKey,
        deadline: Instant,
    ) -> Result<ServerCopies, Failure> {
        if servers.is_empty() {
            return Ok(ServerCopies::default());
        }
        timeout_at(deadline, self.read_servers(session, servers, key)).await.unwrap_or_else(|_| {
            let names: Vec<&str> = servers.iter().map(|server| server.name.as_str()).collect();
            Err(unread(&format!("not all of {} have answered", names.join(", "))))
        })
    }

    fn is_cache(&self, server: &Member) -> bool {
        server.wiring == Wiring::Directory && self.cluster.link.read(|link| link.roster.has_full_resolver != Some(true))
    }

    /// Whether a JWT that cannot be shown may be from before this process.
    pub(super) fn is_first_look(&self, held: &ServerCopies) -> bool {
        let is_new = |server| !self.is_compared(server) || self.is_cache(server);
        held.loaded.iter().any(|(server, loaded)| *loaded == Loaded::Opaque && is_new(server))
    }

    /// Takes in those of the loaded accounts, and of the directories', that the store lacks.
    pub(super) async fn adopt_unknown(&self, session: &Session, mut keys: HashSet<AccountKey>) -> Result<(), Failure> {
        if let directories @ 1.. = self.directories() {
            keys.extend(session.stored_accounts(directories).await?.0);
        }
        let (mut servers, unadopted_before) = (self.cluster.link.read(LinkState::reachable), self.adopted().unadopted);
        // The accounts of a server that asks somebody else are not ours.
        servers.retain(Member::is_wired);
        let adopt = async |key| {
            let bound = self.cluster.store.clusters_of(key)?;
            if bound.contains(&self.cluster.name) || (!bound.is_empty() && !self.cluster.is_system_account(key)) {
                return Ok(false);
            }
            let held = self.read_servers(session, &servers, key).await?;
            let is_adopted = self.adopt(key, &held, true).await?;
            if !is_adopted && !held.loaded.is_empty() {
                self.progress.lock().unadopted.insert(key);
            }
            Ok::<_, Failure>(is_adopted)
        };
        let (mut outcomes, mut adopted) = (stream::iter(keys).map(&adopt).buffer_unordered(AT_ONCE), 0);
        while let Some(outcome) = outcomes.next().await {
            adopted += usize::from(outcome?);
        }
        let is_news = adopted > 0 || self.adopted().unadopted > unadopted_before;
        if is_news && self.cluster.store.was_empty() {
            warn!(
                cluster = self.cluster.name,
                accounts = adopted,
                "started with an empty data folder beside servers that hold accounts, and adopted those; if the folder was lost, run `claimward restore`"
            );
        } else if adopted > 0 {
            info!(cluster = self.cluster.name, accounts = adopted, "adopted accounts from the servers");
        }
        Ok(())
    }

    /// For a JWT that the servers have taken from somebody else.
    pub async fn adopt_pushed(&self, key: AccountKey, jwt: &str) -> Result<bool, Failure> {
        self.adopt(key, &ServerCopies { loaded: Vec::new(), files: vec![jwt.to_owned()] }, false).await
    }

    /// Stores what the servers know better, and says whether there was any. After a failure nothing may be pushed over
    /// their JWTs. One that cannot be shown counts only at the `first_look`: later, it has come by a direct push.
    pub(super) async fn adopt(&self, key: AccountKey, held: &ServerCopies, first_look: bool) -> Result<bool, Failure> {
        if held.loaded.is_empty() && held.files.is_empty() {
            return Ok(false);
        }
        let (cluster, stored) =
            (&self.cluster, self.cluster.store.account(&self.cluster.name, key)?.map(|found| found.value));
        let found = self.trusted_jwts(key, held, stored.as_ref());
        let has_moved_back = self.may_have_moved_back(key)?;
        let found: Vec<ObservedJwt> =
            found.into_iter().filter(|one| !(has_moved_back && one.claims.is_locked_out())).collect();
        let is_opaque = first_look && !has_moved_back && self.holds_unknown_lock_out(held, stored.as_ref())?;
        let adopt = |mut account: Account| {
            found.iter().try_for_each(|found| account.adopt(found, clock::now()))?;
            if is_opaque {
                account.adopt_lock_out()?;
            }
            Ok::<_, Failure>(account)
        };
        match &stored {
            Some(account) if adopt(account.clone())? == *account => return Ok(false),
            None if found.is_empty() => return Ok(false),
            _ => {}
        }

        let detail = if is_opaque { "a lock-out, without the revocations that it hides" } else { "" };
        let entry = AuditEntry::own(clock::now(), Action::Adopt).on(&cluster.name, Some(key.into())).detail(detail);
        let updated = self.cluster.log.update_account(cluster.id(key), Some(entry), |current| {
            let settings = cluster.settings();
            let signing = cluster.signing(&settings)?;
            let before = match (current, found.last()) {
                (Some(account), _) => account,
                (None, Some(latest)) => latest.to_account(&cluster.name, &signing)?,
                (None, None) => {
                    return Err(Failure::new(Code::StoreUnavailable, format!("the record of {key} is gone")));
                }
            };
            let mut account = adopt(before.clone())?;
            if account.state() != before.state() && settings.config.url != settings.record.url {
                // The store may be from before the move, which has locked every account out here.
                return Err(Failure::new(Code::Suspended, "it is locked out, and a move is waiting to be confirmed"));
            }
            if account.state() == State::Suspended && cluster.is_protected(key) {
                return Err(Failure::new(Code::ProtectedAccount, "claimward depends on it, so it cannot be suspended"));
            }
            if account != before {
                // Its checks come first.
                cluster.render(account.clone(), SizeLimit::Full)?;
                account.supersede(&found, &signing)?;
            }
            Ok(account)
        });
        let account = match (updated.await, &stored) {
            (Ok(updated), _) => updated.account,
            (Err(failure), _) if failure.code.is_temporary() => return Err(failure),
            // Claimward's own access comes first, and nothing is pushed of an account that is not stored.
            (Err(error), stored) if stored.is_none() || error.code == Code::ProtectedAccount => {
                warn!(cluster = cluster.name, account = %key, %error, "an account JWT on a server was not copied into the store; mend it, and push it");
                return Ok(false);
            }
            (Err(error), _) => {
                let detail =
                    format!("a server has a newer JWT of {key}, which cannot be adopted and is not replaced: {error}");
                return Err(Failure::new(Code::Undelivered, detail));
            }
        };
        self.note_adoption(stored, &account);
        self.cluster.wakeups.retry_now.notify_one();
        Ok(true)
    }

    /// Oldest first. A directory takes files that its server would never load.
    fn trusted_jwts(&self, key: AccountKey, held: &ServerCopies, stored: Option<&Account>) -> Vec<ObservedJwt> {
        let shown = held.loaded.iter().filter_map(|(_, loaded)| match loaded {
            Loaded::Shown { jwt, .. } => Some(jwt),
            Loaded::Opaque => None,
        });
        let is_other = |jwt: &&String| !jwt.is_empty() && stored.is_none_or(|account| account.served.jwt != **jwt);
        let tokens: HashSet<&String> = shown.chain(&held.files).filter(is_other).collect();
        let read = |token: &String| {
            let found = ObservedJwt::read(token).map_err(|error| error.to_string())?;
            match found.issuer().filter(|_| found.key == key) {
                Some(issuer) if self.cluster.is_trusted(issuer) => Ok(found),
                _ => Err("it is of another account, or not every server trusts its issuer".to_owned()),
            }
        };
        let refused = |error: &String| warn!(cluster = self.cluster.name, account = %key, error, "an account JWT on a server was not copied into the store; mend it, and push it");
        let mut found: Vec<ObservedJwt> =
            tokens.into_iter().filter_map(|token| read(token).inspect_err(refused).ok()).collect();
        found.retain(|found| !found.is_provisional());
        found.sort_by_key(|found| found.claims.issued_at());
        found
    }

    /// It is mostly a lock-out that revokes so far ahead that a server cannot show it, and nothing less is safe to assume.
    /// A `full` resolver's file says more.
    fn holds_unknown_lock_out(&self, held: &ServerCopies, stored: Option<&Account>) -> Result<bool, Failure> {
        let Some(account) = stored.filter(|_| held.files.is_empty()) else { return Ok(false) };
        let pending = self.cluster.store.pending_delivery(&self.cluster.name, account.key)?;
        // A replica that is behind withholds an account by the lock-out that it last knew of.
        let may_be_withheld = self.cluster.log.is_replicated() && !self.cluster.store.is_restored(&self.cluster.name);
        for (server, _) in held.loaded.iter().filter(|(_, loaded)| *loaded == Loaded::Opaque) {
            let oldest_held = match &pending {
                _ if server.was_passed_over || may_be_withheld || (server.behind && self.is_cache(server)) => 0,
                Some(pending) if pending.is_repair => 0,
                Some(pending) => pending.observed,
                None => account.generation,
            };
            if !account.explains_opaque(oldest_held)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The cluster that a move leads to may be one on which an earlier move has locked every account out.
    fn may_have_moved_back(&self, key: AccountKey) -> Result<bool, Failure> {
        let record = &self.cluster.settings().record;
        if record.moved.is_none() || self.cluster.store.is_restored(&self.cluster.name) {
            return Ok(false);
        }
        Ok(record.redeliver
            || self.cluster.store.pending_delivery(&self.cluster.name, key)?.is_some_and(|pending| pending.is_repair))
    }

    fn note_adoption(&self, before: Option<Account>, after: &Account) {
        let adopted = &mut self.progress.lock().adopted;
        let Some(before) = before else { return adopted.unknown_accounts += 1 };
        if (before.state(), &before.overlay.revocations) != (after.state(), &after.overlay.revocations) {
            error!(
                cluster = self.cluster.name,
                account = %after.key,
                state = after.state().name(),
                "the store is behind the servers, so it took over their revocations and lock-out"
            );
            adopted.with_denials += 1;
            if before.state() != after.state() && adopted.locked_out.len() < MAX_NAMED {
                adopted.locked_out.push(after.key);
            }
        }
    }
}

fn unread(cause: &str) -> Failure {
    Failure::new(
        Code::Undelivered,
        format!("a server may hold a newer JWT, so nothing is pushed until it has shown that ({cause})"),
    )
}
