//! What the parts that work on one cluster share: its settings, its link, and the service that answers its lookups.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    config_mode::OwnAccounts,
    settings::{MARGIN, Settings},
};
use crate::{
    claims::{AccountKey, AccountRef, MAX_JWT_BYTES, OperatorKey, OperatorSeed, UnixTime},
    clock,
    config::OwnUser,
    link::Link,
    log::{AccountId, Log},
    lookup::LookupService,
    metrics::ClusterMetrics,
    model::{Account, AuditEntry, Code, ConnectionId, Failure, Phase, Signing, SizeLimit},
    nats::{Role, Session},
    store::Store,
};

/// Clocks that are closer than this count as the same.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(30);

pub struct Cluster {
    pub name: String,
    pub link: Link,
    pub lookup: Arc<LookupService>,
    pub metrics: Arc<ClusterMetrics>,
    pub log: Log,
    /// Written by the task that answers auth callouts.
    pub responder: watch::Sender<Responder>,
    /// Written by the task that listens to nsc.
    pub listening: watch::Sender<Listening>,
    /// The id of the server beside this replica, if it booted while a lookup of an account with streams failed.
    pub server_to_restart: Mutex<Option<String>>,
    /// In config mode, once the task that answers auth callouts has asked the servers.
    pub own_accounts: Mutex<Option<OwnAccounts>>,
    /// Held for one batch of a rotation's signing or delivery. Side by side they would leave lookups no core.
    pub bulk_work: tokio::sync::Mutex<()>,
    pub(super) store: Store,
    pub(super) wakeups: Wakeups,
    /// Cancelled when claimward stops, and closes its connections itself.
    pub(super) stopping: CancellationToken,
    settings: watch::Sender<Arc<Settings>>,
}

pub struct Responder {
    /// Whether auth callouts are being answered, or why not.
    pub state: Result<(), String>,
    /// The latest connection over which they may have been.
    pub connection: Option<ConnectionId>,
}

/// What the servers pass on to this process, of that which nsc and other programs send them.
#[derive(Default)]
pub struct Listening {
    pub for_pushes: bool,
    pub for_packs: bool,
}

/// For the background work.
#[derive(Default)]
pub(super) struct Wakeups {
    pub retry_now: Notify,
    pub retry_later: Notify,
    pub check_drift: Notify,
    /// False only until the first drift check after a start at which no server had been away.
    pub is_suspicious: AtomicBool,
}

impl Wakeups {
    pub fn check_drift(&self, is_suspicious: bool) {
        self.is_suspicious.fetch_or(is_suspicious, Ordering::Relaxed);
        self.check_drift.notify_one();
    }
}

impl Cluster {
    pub(super) fn new(
        name: &str,
        settings: Settings,
        link: Link,
        store: Store,
        log: Log,
        metrics: ClusterMetrics,
    ) -> Self {
        let metrics = Arc::new(metrics);
        // Without credentials or a seed nothing can be adopted, so there is nothing to wait for.
        let is_restored =
            store.is_restored(name) && settings.config.system_user.is_ok() && settings.config.seed.is_some();
        let lookup = Arc::new(LookupService::new(
            name,
            store.clone(),
            log.clone(),
            Some(link.clone()),
            metrics.clone(),
            is_restored,
        ));
        settings.configure(&lookup);
        Self {
            name: name.to_owned(),
            link,
            lookup,
            metrics,
            log,
            responder: watch::Sender::new(Responder {
                state: Err("not connected to NATS yet".into()),
                connection: None,
            }),
            listening: watch::Sender::default(),
            server_to_restart: Mutex::default(),
            own_accounts: Mutex::default(),
            bulk_work: Default::default(),
            store,
            wakeups: Wakeups::default(),
            stopping: CancellationToken::new(),
            settings: watch::Sender::new(Arc::new(settings)),
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    pub fn settings_changes(&self) -> watch::Receiver<Arc<Settings>> {
        self.settings.subscribe()
    }

    /// When this returns, nothing more is sent with system credentials or to a URL that the settings no longer have.
    pub fn apply(&self, settings: Settings) {
        settings.configure(&self.lookup);
        self.log.configure(&settings.config);
        let target = settings.target(Role::System);
        if self.settings.send_replace(Arc::new(settings)).target(Role::System) != target {
            self.link.read(|link| link.session.iter().for_each(Session::close));
        }
    }

    /// When a write that starts now has to be answered.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.settings.borrow().config.deadline - MARGIN
    }

    /// Waits for a usable session. Without credentials there is nothing to wait for.
    pub async fn session(&self, deadline: Instant) -> Result<Session, Failure> {
        self.settings().endpoint().map_err(|reason| Failure::new(Code::ClusterUnavailable, reason))?;
        self.link.wait(deadline, |link| link.usable().ok().map(drop)).await;
        self.link.read(|link| link.usable().cloned())
    }

    /// For background work, which waits for as long as it takes.
    pub async fn connected(&self) -> Session {
        self.link.until(|link| link.usable().ok().cloned()).await
    }

    pub fn current(&self, key: AccountKey) -> Result<Account, Failure> {
        let found = self.store.account(&self.name, key)?;
        Ok(found.ok_or_else(|| Failure::new(Code::StoreUnavailable, format!("the record of {key} is gone")))?.value)
    }

    /// Whether a present server would refuse the account's signature.
    pub fn is_distrusted(&self, account: &Account) -> bool {
        let Some(issuer) = account.served.issuer else { return true };
        self.link.read(|link| link.roster.present(Instant::now()).any(|member| member.trusts(issuer) == Some(false)))
    }

    /// Whether a JWT with this issuer, found on a server, can be in force.
    pub fn is_trusted(&self, issuer: OperatorKey) -> bool {
        self.settings().config.operator.as_ref().is_some_and(|operator| operator.trusts(issuer))
            && self.link.read(|link| link.roster.distrusting(issuer).is_empty())
    }

    pub fn server_clocks(&self) -> Vec<(String, UnixTime)> {
        self.link.read(|link| link.roster.clocks(Instant::now()))
    }

    /// Fails if a server's clock is further from ours than the caller can bear.
    pub fn check_clocks(&self, bearable: Duration) -> Result<(), Failure> {
        let gaps = self.server_clocks().into_iter().map(|(server, time)| (time.abs_diff(clock::now()), server));
        let Some((gap, server)) = gaps.max().filter(|(gap, _)| *gap > bearable.max(CLOCK_TOLERANCE).as_secs()) else {
            return Ok(());
        };
        let detail = format!("the clocks of claimward and of server {server} are {gap} s apart; synchronise them");
        Err(Failure::new(Code::ClusterUnavailable, detail))
    }

    pub fn is_system_account(&self, key: AccountKey) -> bool {
        self.settings().system_accounts().any(|system| system == key)
    }

    pub fn has_operator(&self) -> bool {
        self.settings.borrow().config.operator.is_some()
    }

    /// The accounts that claimward itself depends on, but for those that the configuration opens to logins.
    pub fn is_protected(&self, account: impl Into<AccountRef>) -> bool {
        let (account, settings) = (account.into(), self.settings());
        match (&settings.config.callout, *self.own_accounts.lock()) {
            _ if settings.config.operator.is_some() => settings.protected().any(|protected| account == protected),
            (Some(callout), Some(own)) => own.is_closed(account, callout),
            _ => false,
        }
    }

    /// The largest JWT that the servers and the log take.
    pub fn max_jwt_bytes(&self) -> usize {
        let smallest = self.link.read(|link| link.roster.members().filter_map(|member| member.max_payload).min());
        self.log.largest_jwt(smallest.unwrap_or(MAX_JWT_BYTES))
    }

    pub fn id(&self, key: AccountKey) -> AccountId<'_> {
        AccountId {
            cluster: &self.name,
            key,
            shared: self.is_system_account(key),
            actor: AuditEntry::OWN_ACTOR,
            max_jwt_bytes: self.max_jwt_bytes(),
        }
    }

    /// The account with the JWT that follows from its source and overlay, unless that would shut claimward out.
    pub fn render(&self, mut account: Account, size_limit: SizeLimit) -> Result<Account, Failure> {
        let (settings, generation) = (self.settings(), account.generation);
        account.render(&self.signing(&settings)?, size_limit)?;
        let is_log = settings.config.replication.as_ref().is_some_and(|own| own.account() == Some(account.key));
        if is_log && !account.served_claims()?.uses_jetstream() {
            return Err(Failure::new(
                Code::ProtectedAccount,
                "the replicas' log is in this account, so it needs JetStream",
            ));
        }
        let own = settings.config.own_users().filter_map(OwnUser::jwt).find(|own| own.account == account.key);
        if let Some(own) = own.filter(|_| account.generation != generation)
            && let Some(reason) = account.served_claims()?.refusal_of(own, settings.config.is_strict())
        {
            let detail = format!("this would shut out claimward's own user, {}: {reason}", own.key);
            return Err(Failure::new(Code::ProtectedAccount, detail));
        }
        Ok(account)
    }

    /// How to sign now. During a rotation that is with the old key for as long as a server may need it.
    pub fn signing<'a>(&self, settings: &'a Settings) -> Result<Signing<'a>, Failure> {
        let Settings { config, record, previous_seed, .. } = settings;
        let operator = config.operator()?;
        self.link.read(|link| {
            let is_distrusted = |seed: &OperatorSeed| !link.roster.distrusting(seed.public()).is_empty();
            let seed = config.seed.as_ref().map(|current| match previous_seed {
                Some(previous) if is_distrusted(previous) => current,
                Some(previous) if is_distrusted(current) => previous,
                Some(previous) if record.phase() == Some(Phase::Waiting) && operator.trusts(previous.public()) => {
                    previous
                }
                _ => current,
            });
            let payload_limits =
                link.roster.members().filter_map(|member| Some(self.log.largest_jwt(member.max_payload?)));
            Ok(Signing {
                operator,
                seed: seed.cloned(),
                retired: record.retired_keys.clone(),
                trusted_by_servers: link
                    .roster
                    .members()
                    .filter_map(|member| Some(member.facts.as_ref()?.trusted.clone()))
                    .reduce(|mut all, one| {
                        all.retain(|key| one.contains(key));
                        all
                    }),
                max_bytes: payload_limits.fold(MAX_JWT_BYTES, usize::min),
                now: clock::now(),
            })
        })
    }
}
