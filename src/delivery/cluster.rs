//! A running cluster: its current settings, its link, and the desk that answers its lookups.

use std::{sync::Arc, time::Duration};

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    claims::{AccountKey, MAX_JWT_BYTES, OperatorSeed, UnixTime},
    clock,
    config::{Callout, ClusterConfig, Replication},
    log::{AccountId, Log, Replica},
    lookup::{Desk, StandIn},
    metrics::ClusterMetrics,
    model::{Account, ClusterRecord, ClusterUrl, Code, Failure, Phase, Room, RosterRecord, Signing},
    nats::{Endpoint, Link, Role, Roster, Session},
    store::Store,
};

/// Taken off the deadline once for writing the answer, and twice for a server's absence, so that a write that has
/// waited for a dead server sees it become absent.
const MARGIN: Duration = Duration::from_millis(100);

/// An account's entry in a replicated log holds its source, its served JWT and its overlay, in one message.
const JWTS_IN_AN_ENTRY: usize = 3;

/// Clocks that are closer than this count as the same.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(30);

pub struct Cluster {
    pub name: String,
    pub link: Link,
    pub desk: Arc<Desk>,
    pub metrics: Arc<ClusterMetrics>,
    pub replica: Option<Arc<Replica>>,
    pub(super) store: Store,
    settings: watch::Sender<Arc<Settings>>,
}

/// What the configuration asks for, and how far the cluster has followed it.
#[derive(Debug)]
pub struct Settings {
    pub config: Arc<ClusterConfig>,
    pub record: ClusterRecord,
    /// The seed of the key that the latest rotation replaces, if we have it.
    pub previous_seed: Option<OperatorSeed>,
}

impl Cluster {
    pub fn new(
        name: &str,
        settings: Settings,
        roster: RosterRecord,
        store: Store,
        log: &Log,
        metrics: ClusterMetrics,
    ) -> Self {
        let replica = log.replica().cloned();
        let link = Link::new(Roster::restore(roster, settings.patience(), Instant::now()));
        let metrics = Arc::new(metrics);
        let desk = Arc::new(Desk::new(name, store.clone(), link.clone(), metrics.clone()).of_replica(replica.clone()));
        settings.configure(&desk);
        Self {
            name: name.to_owned(),
            link,
            desk,
            metrics,
            replica,
            store,
            settings: watch::Sender::new(Arc::new(settings)),
        }
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// When this returns, nothing more is sent with credentials or to a URL that the settings no longer have.
    pub fn apply(&self, settings: Settings) {
        settings.configure(&self.desk);
        if let Some((replica, own)) = self.replica.as_ref().zip(settings.config.replication.as_ref()) {
            replica.configure(&settings.config, own);
        }
        let (target, patience) = (settings.target(), settings.patience());
        let replaced = self.settings.send_replace(Arc::new(settings));
        self.link.update(|link| {
            link.roster.patience = patience;
            if replaced.target() != target {
                link.session.iter().for_each(Session::close);
            }
        });
    }

    pub(super) async fn target_changes_from(&self, target: &Target) {
        // The sender lives as long as `self`.
        self.settings.subscribe().wait_for(|settings| settings.target() != *target).await.ok();
    }

    /// When a write that starts now has to be answered.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.settings.borrow().config.deadline - MARGIN
    }

    /// Waits for a usable session. Without credentials there is nothing to wait for.
    pub async fn session(&self, deadline: Instant) -> Result<Session, Failure> {
        if let Err(reason) = &self.settings().config.credentials {
            return Err(Failure::new(Code::ClusterUnavailable, reason));
        }
        self.link.wait(deadline, |link| link.usable().ok().map(drop)).await;
        self.link.read(|link| link.usable().cloned())
    }

    /// Waits until this process may push over a session. A replica may have missed changes while it was out of
    /// touch, and the others close the connection that it had then.
    pub(super) async fn await_log(&self, session: &Session, deadline: Instant) -> Result<(), Failure> {
        match &self.replica {
            Some(replica) => replica.catch_up_since(session.opened_at(), deadline).await,
            None => Ok(()),
        }
    }

    /// For background work, which waits for as long as it takes.
    pub async fn connected(&self) -> Session {
        loop {
            let later = Instant::now() + Duration::from_secs(3600);
            let Some(session) = self.link.wait(later, |link| link.usable().ok().cloned()).await else { continue };
            match self.await_log(&session, Instant::now() + 10 * MARGIN).await {
                Ok(()) => return session,
                Err(_) => sleep(MARGIN).await,
            }
        }
    }

    /// Whether a present server would refuse the account's signature.
    pub fn is_distrusted(&self, account: &Account) -> bool {
        let Some(issuer) = account.served.issuer else { return true };
        self.link.read(|link| link.roster.present(Instant::now()).any(|member| member.trusts(issuer) == Some(false)))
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
        let settings = self.settings();
        let own = settings.config.credentials.as_ref().ok().map(|credentials| credentials.user.account);
        [own, settings.config.operator.system_account, settings.record.system_account].contains(&Some(key))
    }

    /// The accounts that claimward itself depends on.
    pub fn is_protected(&self, key: AccountKey) -> bool {
        let Settings { config, record, .. } = &*self.settings();
        let configured =
            [config.callout.as_ref().map(Callout::account), config.replication.as_ref().map(Replication::account)];
        self.is_system_account(key) || record.callout_account == Some(key) || configured.contains(&Some(key))
    }

    pub fn id(&self, key: AccountKey) -> AccountId<'_> {
        AccountId { cluster: &self.name, key, shared: self.is_system_account(key) }
    }

    /// The account with the JWT that follows from its source and overlay, unless that would shut claimward out.
    pub fn render(&self, mut account: Account, room: Room) -> Result<Account, Failure> {
        let (settings, generation) = (self.settings(), account.generation);
        account.render(&self.signing(&settings), room)?;
        let callout = settings.config.callout.iter().map(|callout| &callout.credentials);
        let replication = settings.config.replication.as_ref().map(|replication| &replication.credentials);
        if replication.is_some_and(|own| own.user.account == account.key) && !account.served_claims()?.uses_jetstream()
        {
            return Err(Failure::new(
                Code::ProtectedAccount,
                "the replicas' log is in this account, so it needs JetStream",
            ));
        }
        let own = settings
            .config
            .credentials
            .iter()
            .chain(callout)
            .chain(replication)
            .find(|own| own.user.account == account.key);
        if let Some(own) = own.filter(|_| account.generation != generation)
            && let Some(reason) = account.served_claims()?.refusal_of(&own.user, settings.config.operator.is_strict())
        {
            let detail = format!("this would shut out claimward's own user, {}: {reason}", own.user.key);
            return Err(Failure::new(Code::ProtectedAccount, detail));
        }
        Ok(account)
    }

    /// How to sign now. During a rotation that is with the old key for as long as a server may need it.
    pub fn signing<'a>(&self, settings: &'a Settings) -> Signing<'a> {
        let Settings { config, record, previous_seed } = settings;
        self.link.read(|link| {
            let is_distrusted = |seed: &OperatorSeed| !link.roster.distrusting(seed.public()).is_empty();
            let seed = config.seed.as_ref().map(|current| match previous_seed {
                Some(previous) if is_distrusted(previous) => current,
                Some(previous) if is_distrusted(current) => previous,
                Some(previous)
                    if record.phase() == Some(Phase::Waiting) && config.operator.trusts(previous.public()) =>
                {
                    previous
                }
                _ => current,
            });
            let share = if self.replica.is_some() { JWTS_IN_AN_ENTRY } else { 1 };
            let payload_limits = link.roster.members().filter_map(|member| Some(member.max_payload? / share));
            Signing {
                operator: &config.operator,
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
            }
        })
    }
}

/// Where to connect and how, or why that is not possible.
pub(super) type Target = Result<(ClusterUrl, Endpoint), String>;

impl Settings {
    pub fn endpoint(&self) -> Result<Endpoint, String> {
        Ok(Endpoint { credentials: self.config.credentials.clone()?, tls: self.config.tls.clone(), role: Role::System })
    }

    pub(super) fn target(&self) -> Target {
        Ok((self.record.url.clone(), self.endpoint()?))
    }

    /// Tells whether two replicas would make the same of the cluster's record and of the log.
    pub fn configuration(&self) -> String {
        let config = &self.config;
        let (key, callout) =
            (config.seed.as_ref().map(|seed| seed.public()), config.callout.as_ref().map(Callout::account));
        let log = config.replication.as_ref().map(|own| (own.replicas, own.max_bytes));
        let settings = serde_json::json!([config.operator.jwt.token(), key, callout, log]);
        HEXLOWER.encode(&Sha256::digest(settings.to_string())[..16])
    }

    fn patience(&self) -> Duration {
        self.config.deadline - 2 * MARGIN
    }

    fn configure(&self, desk: &Desk) {
        let is_rotating = self.record.is_rotating();
        let seed =
            self.config.seed.clone().filter(|seed| is_rotating || self.record.signing_key != Some(seed.public()));
        desk.configure(
            self.config.operator.jwt.token(),
            seed.map(|seed| StandIn { operator: self.config.operator.clone(), seed, is_rotating }),
        );
    }
}
