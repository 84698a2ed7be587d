//! What has to be asked of servers that have no operator, since their accounts and their callout are in nats.conf.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{cluster::Cluster, replicas::Replicas};
use crate::{
    claims::AccountRef,
    config::Callout,
    link::LinkState,
    model::{Code, ConnectionId, Failure, Outcome, Receipt, ServerOutcome},
    nats::{CalloutWiring, DialTarget, NatsError, Session, advertised_by, probe_callout},
    protocol::{Member, Wiring},
};

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// The accounts of claimward's own users.
#[derive(Debug, Clone, Copy)]
pub struct OwnAccounts {
    pub system: AccountRef,
    pub callout: AccountRef,
    pub log: Option<AccountRef>,
}

impl OwnAccounts {
    /// Servers without an `accounts` block have their clients and the callout in the global account.
    pub(super) fn is_closed(&self, account: AccountRef, settings: &Callout) -> bool {
        (account == self.system && !settings.allows_system_account)
            || (account == self.callout && !settings.allows_callout_account && account != AccountRef::global())
            || Some(account) == self.log
    }
}

#[derive(Clone, Copy)]
pub struct ConfigMode<'a>(&'a Cluster);

impl<'a> ConfigMode<'a> {
    /// `None` if the cluster has an operator.
    pub fn of(cluster: &'a Cluster) -> Option<Self> {
        (!cluster.has_operator()).then_some(Self(cluster))
    }

    /// To be called before callouts are answered over a connection.
    pub async fn learn_own_accounts(self, callout: ConnectionId) -> Result<(), Failure> {
        let Self(cluster) = self;
        let session = cluster.link.wait(cluster.deadline(), |link| link.session.clone().ok()).await;
        let session = session.ok_or_else(|| unavailable("there is no system connection".into()))?;
        let mut own = OwnAccounts {
            system: session.account_of(&session.connection()).await?,
            callout: session.account_of(&callout).await?,
            log: None,
        };
        if cluster.log.is_replicated() {
            let known = self.own_accounts().and_then(|own| own.log);
            own.log = match (cluster.log.connection(), known) {
                // Logins go on while the log is away.
                (None, Some(_)) => known,
                (None, None) => return Err(unavailable("there is no connection to the log".into())),
                (Some(to_log), _) => Some(session.account_of(&to_log).await?),
            };
        }
        *cluster.own_accounts.lock() = Some(own);
        Ok(())
    }

    pub fn own_accounts(self) -> Option<OwnAccounts> {
        *self.0.own_accounts.lock()
    }

    /// Why a client in this account could read others' logins whatever its permissions, if it could.
    pub fn exposes_requests_to(self, account: AccountRef) -> Option<String> {
        let is_in_the_clear = self.0.settings().config.callout.as_ref().is_some_and(|callout| callout.xkey.is_none());
        let has_streams = || self.names(|member| member.facts.as_ref().is_some_and(|facts| facts.jetstream)).is_some();
        (is_in_the_clear && self.own_accounts().is_some_and(|own| own.callout == account) && has_streams()).then(|| {
            format!(
                "{account} is the callout's account, where a stream could collect passwords; give the callout an xkey"
            )
        })
    }

    /// Anybody can sign a request with a server key of their own. And only on a server in the roster can a login be ended.
    pub async fn knows_server(self, id: &str, deadline: Instant) -> bool {
        let is_member = |link: &LinkState| link.roster.members().any(|member| member.id == id).then_some(());
        self.0.link.wait(deadline, is_member).await.is_some()
    }

    /// Refuses an account that a present server lacks. Says whether it has JetStream on any.
    pub async fn check_account(self, account: AccountRef, deadline: Instant) -> Result<bool, Failure> {
        let (link, session) = (&self.0.link, &Replicas::of(self.0).session_with_whole_roster(deadline).await?);
        let ask = async |server: Member| {
            let is_absent = |link: &LinkState| link.roster.present(Instant::now()).all(|it| it.id != server.id);
            let answer = async {
                loop {
                    match session.named_account(&server.id, account).await {
                        Err(NatsError::Timeout | NatsError::NoResponders) => sleep(ASK_AGAIN_AFTER).await,
                        answer => break answer,
                    }
                }
            };
            tokio::select! {
                answer = answer => Some((server.name.clone(), answer)),
                gone = link.wait(deadline, |link| is_absent(link).then_some(())) => {
                    gone.is_none().then(|| (server.name.clone(), Err(NatsError::Timeout)))
                }
            }
        };
        let (mut lacking, mut silent, mut found) = (Vec::new(), None, Vec::new());
        for (name, answer) in join_all(self.present().into_iter().map(ask)).await.into_iter().flatten() {
            match answer {
                Ok(Some(account)) => found.push(account),
                Ok(None) => lacking.push(name),
                Err(error) => silent = Some(format!("{name} has not said whether it has the account: {error}")),
            }
        }
        if !lacking.is_empty() {
            let detail = format!("there is no account {account} in the nats.conf of {}", lacking.join(", "));
            return Err(Failure::new(Code::NotFound, detail));
        }
        match silent {
            Some(detail) => Err(Failure::undelivered(detail)),
            None if found.is_empty() => Err(unavailable("no server answers".into())),
            None => Ok(found.iter().any(|account| account.has_jetstream)),
        }
    }

    /// Succeeds when no present server lets clients round the callout.
    pub async fn await_wiring(self, deadline: Instant) -> Result<(), Failure> {
        let link = &self.0.link;
        let is_settled = |link: &LinkState| match link.writable() {
            Err(failure) if failure.code != Code::CalloutNotWired => None,
            _ => Some(()),
        };
        link.wait(deadline, is_settled).await;
        link.read(LinkState::writable)
    }

    /// The same for a change that is stored, and has closed no connections. `is_in_doubt` has the account checked too.
    pub async fn confirm(self, account: AccountRef, is_in_doubt: bool, deadline: Instant) -> Result<Receipt, Failure> {
        let cluster = Some(self.0.name.clone());
        let stored = Receipt { account: Some(account), cluster, stored: true, ..Receipt::default() };
        if is_in_doubt && let Err(failure) = self.check_account(account, deadline).await {
            return Err(Failure::undelivered(failure.detail).with_receipt(stored));
        }
        self.await_wiring(deadline).await.map_err(|failure| failure.with_receipt(stored.clone()))?;
        let confirmed = |Member { id, name, .. }| ServerOutcome { id, name, outcome: Outcome::Confirmed, reason: None };
        let (servers, absent) = (self.present(), self.0.link.read(|link| link.roster.absent(Instant::now())));
        Ok(Receipt { delivered: true, servers: servers.into_iter().map(confirmed).collect(), absent, ..stored })
    }

    /// The servers on which no client can log in by an nkey, if there are any.
    pub fn without_nonce(self) -> Option<String> {
        self.names(|member| member.wiring == Wiring::Callout { has_nonce: false })
    }

    pub(super) async fn probe(self, session: &Session, server: &str) -> Result<Wiring, NatsError> {
        let settings = self.0.settings();
        let (Ok(system), Some(callout)) = (settings.endpoint(), &settings.config.callout) else {
            return Err(NatsError::Closed);
        };
        let url = &settings.record.url;
        let mut addresses = DialTarget::all(url.servers().map(str::to_owned).chain(advertised_by(session, url))).await;
        let listens_at = self.0.link.read(|link| Some(link.roster.get(server)?.facts.as_ref()?.address.clone()));
        addresses.sort_by_key(|target| listens_at.as_ref().is_none_or(|address| !target.server.ends_with(address)));
        Ok(match probe_callout(server, addresses, &system, callout).await? {
            CalloutWiring::Wired { has_nonce } => Wiring::Callout { has_nonce },
            CalloutWiring::Broken(fault) => {
                Wiring::Broken(format!("{fault}; `claimward doctor` prints the lines to change"))
            }
        })
    }

    fn present(self) -> Vec<Member> {
        self.0
            .link
            .read(|link| link.roster.present(Instant::now()).filter(|it| !it.is_placeholder()).cloned().collect())
    }

    fn names(self, chosen: impl Fn(&Member) -> bool) -> Option<String> {
        Some(self.0.link.read(|link| link.roster.names(chosen)).join(", ")).filter(|names| !names.is_empty())
    }
}

fn unavailable(detail: String) -> Failure {
    Failure::new(Code::ClusterUnavailable, detail)
}
