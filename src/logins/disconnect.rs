//! Closes the connections of a login, an issuer, a ban or an account, also those whose approval is on its way.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::info;

use super::{
    admitted::Admitted,
    approvals::{Approval, Approvals},
    list_search::ListSearch,
    oidc::Oidc,
    records::Records,
};
use crate::{
    claims::{AccountKey, AccountRef},
    delivery::{Cluster, ConfigMode, Replicas, absence},
    model::{Code, Failure, Outcome, Question, Receipt, Search, Selector, ServerOutcome},
    nats::{LOOKUP_WINDOW, NatsError, Session},
    protocol::Member,
};

const PEERS_HEAD_START: Duration = Duration::from_millis(250);
const KICKS_IN_A_PART: usize = 256;

/// One try to close connections.
struct Ending<'a> {
    cluster: &'a Cluster,
    selector: &'a Selector,
    /// Younger connections are spared.
    min_age: Duration,
    /// What this process has approved, and a search by name could miss.
    approved: Vec<Approval>,
    deadline: Instant,
}

pub(super) type ServerIds = Mutex<HashSet<String>>;

pub struct Disconnector {
    pub(super) approvals: Arc<Approvals>,
    pub(super) admitted: Arc<Admitted>,
    pub(super) records: Arc<Records>,
    pub(super) oidc: Arc<Oidc>,
    /// When this process took over from an earlier one, whose approvals it does not know.
    pub(super) restarted_at: Option<Instant>,
}

impl Disconnector {
    /// To be called once the account's lock-out is committed.
    pub async fn end_account(&self, cluster: &Cluster, account: AccountKey) -> Result<(), Failure> {
        let selector = Selector::in_account(account.into(), Search::All);
        self.end(cluster, &selector, Duration::ZERO, &Mutex::default(), &mut Receipt::default()).await
    }

    /// Closes what was approved under a role at least `min_age` ago. Servers close the role's other connections.
    pub async fn end_role(
        &self,
        cluster: &Cluster,
        account: AccountKey,
        role: &str,
        min_age: Duration,
    ) -> Result<(), Failure> {
        let selector = Selector::in_account(account.into(), Search::Role(role.to_owned()));
        self.end(cluster, &selector, min_age, &Mutex::default(), &mut Receipt::default()).await
    }

    pub(super) async fn end(
        &self,
        cluster: &Cluster,
        selector: &Selector,
        min_age: Duration,
        finished_on: &ServerIds,
        receipt: &mut Receipt,
    ) -> Result<(), Failure> {
        let ending = self.begin(cluster, selector, min_age, cluster.deadline()).await?;
        let by_name = |is_final: HashSet<String>| self.end_by_name(&ending, finished_on, is_final);
        loop {
            // A replica that does not answer must not delay closing the connections that can be found by name. No
            // server is finished by that, since the replica may still approve a client under the earlier policy.
            let mut asked = std::pin::pin!(end_at_replicas(&ending));
            let asked = match timeout(PEERS_HEAD_START, &mut asked).await {
                Ok(asked) => asked,
                Err(_) => tokio::join!(asked, by_name(HashSet::new())).0,
            };
            let (servers, absent, ended) = by_name(asked.clone().unwrap_or_default()).await;
            let outcome = asked.and(ended);
            // Or a server has joined or returned since the replicas were asked.
            if outcome.is_err() || servers.iter().all(|server| finished_on.lock().contains(&server.id)) {
                receipt.servers.extend(servers);
                receipt.absent.extend(absent);
                outcome?;
                // Or whoever was closed could come back round the callout.
                if let Some(servers) = ConfigMode::of(cluster) {
                    servers.await_wiring(ending.deadline).await?;
                }
                return Ok(());
            }
        }
    }

    /// Closes what this replica has approved, for another that is ending those connections.
    pub(super) async fn end_approvals(
        &self,
        cluster: &Cluster,
        selector: &Selector,
        min_age: Duration,
        servers: &[String],
        deadline: Instant,
    ) -> Result<(), Failure> {
        let (ending, session) =
            (self.begin(cluster, selector, min_age, deadline).await?, cluster.session(deadline).await?);
        let closed = try_join_all(servers.iter().map(|server| self.close_approved(&ending, &session, server)));
        timeout_at(deadline, closed).await.map_err(|_| NatsError::Timeout)??;
        Ok(())
    }

    /// Those of a server's connections that this replica has admitted on terms that the issuer still gives.
    pub(super) async fn up_to_date(
        &self,
        cluster: &Cluster,
        issuer: &str,
        server: &str,
        clients: &[(AccountRef, u64)],
    ) -> Result<Vec<u64>, Failure> {
        let holders = self.admitted.holders_of(&cluster.name, server, clients).into_iter();
        let tokens = holders.filter_map(|(id, holder)| Some((id, holder.token.clone()?))).collect();
        self.oidc.select(&cluster.name, issuer, tokens, true).await
    }

    /// Those of a server's connections that this replica remembers to have admitted without this role.
    pub(super) fn without_role(
        &self,
        cluster: &Cluster,
        role: &str,
        server: &str,
        clients: &[(AccountRef, u64)],
    ) -> Vec<u64> {
        let holders = self.admitted.holders_of(&cluster.name, server, clients).into_iter();
        holders.filter(|(_, holder)| holder.role.as_deref() != Some(role)).map(|(id, _)| id).collect()
    }

    async fn begin<'a>(
        &self,
        cluster: &'a Cluster,
        selector: &'a Selector,
        min_age: Duration,
        deadline: Instant,
    ) -> Result<Ending<'a>, Failure> {
        let mut approved = self.approvals.found_by(&cluster.name, &selector.search);
        approved.extend(self.admitted.found_by(&cluster.name, selector));
        approved.retain(|approval| selector.covers(approval.account) && approval.at.elapsed() >= min_age);
        if let Search::Issuer(issuer) = &selector.search {
            let logins =
                approved.into_iter().filter_map(|it| it.holder.token.clone().map(|login| (it, login))).collect();
            approved = self.oidc.select(&cluster.name, issuer, logins, false).await?;
        }
        Ok(Ending { cluster, selector, min_age, approved, deadline })
    }

    async fn close_approved(&self, ending: &Ending<'_>, session: &Session, server: &str) -> Result<(), NatsError> {
        let on_server = ending.approved.iter().filter(|approval| approval.server == server);
        let clients =
            Vec::from_iter(BTreeSet::from_iter(on_server.map(|approval| (approval.account, approval.client))));
        // In parts, so that a try that runs out of time leaves less for the next.
        for part in clients.chunks(KICKS_IN_A_PART) {
            session.kick_each(server, part.iter().map(|&(_, id)| id).collect()).await?;
            part.iter().for_each(|&(account, id)| self.admitted.forget(&ending.cluster.name, server, account, &[id]));
        }
        if let Some(restarted_at) = self.restarted_at {
            sleep_until(restarted_at + LOOKUP_WINDOW).await;
        }
        Ok(())
    }

    /// Says how many connections it has found in the server's lists.
    async fn end_on(&self, ending: &Ending<'_>, session: &Session, server: &str) -> Result<usize, Failure> {
        if server.is_empty() {
            return Err(NatsError::NoResponders.into());
        }
        self.close_approved(ending, session, server).await?;
        let &Ending { cluster, selector, min_age, deadline, .. } = ending;
        ListSearch { disconnector: self, cluster, selector, min_age, deadline, session, server }.close_all().await
    }

    /// Returns each present server's outcome, and the absent ones. Only where it `is_final` is a server finished.
    async fn end_by_name(
        &self,
        ending: &Ending<'_>,
        finished_on: &ServerIds,
        is_final: HashSet<String>,
    ) -> (Vec<ServerOutcome>, Vec<String>, Result<(), Failure>) {
        let (&Ending { cluster, deadline, .. }, done, is_final) = (ending, &ServerIds::default(), &is_final);
        let is_done = |server: &&Member| done.lock().contains(&server.id) || finished_on.lock().contains(&server.id);
        // A try that the deadline cuts short says less than the one before it.
        let last_errors = &Mutex::new(BTreeMap::<String, Failure>::new());
        // Servers may leave, restart or return meanwhile, so the roster is read again until nobody is missing.
        loop {
            let session = match Replicas::of(cluster).session_with_whole_roster(deadline).await {
                Ok(session) => session,
                Err(failure) => return (Vec::new(), Vec::new(), Err(failure)),
            };
            let mut changes = cluster.link.changes();
            changes.mark_unchanged();
            let (servers, absent) = cluster.link.read(|link| {
                (
                    link.roster.present(Instant::now()).cloned().collect::<Vec<Member>>(),
                    link.roster.absent(Instant::now()),
                )
            });
            let session = &session;
            let attempts = servers.iter().filter(|server| !is_done(server)).map(|server| async move {
                let ended = timeout_at(deadline, self.end_on(ending, session, &server.id)).await;
                // Recorded at once, so that a concurrent try skips this server while this one waits for a silent one.
                if matches!(ended, Ok(Ok(_))) {
                    if is_final.contains(&server.id) { finished_on } else { done }.lock().insert(server.id.clone());
                }
                let mut last_errors = last_errors.lock();
                let ended =
                    ended.unwrap_or_else(|_| Err(last_errors.remove(&server.id).unwrap_or(NatsError::Timeout.into())));
                last_errors.extend(ended.clone().err().map(|error| (server.id.clone(), error)));
                (server, ended)
            });
            let mut errors = Vec::new();
            for (server, ended) in join_all(attempts).await {
                match ended {
                    Ok(connections) => {
                        if connections > 0 {
                            info!(
                                cluster = cluster.name,
                                server = server.name,
                                search = ?ending.selector.search,
                                connections,
                                "closed connections"
                            );
                        }
                    }
                    Err(error) => errors.push((server, error.to_string())),
                }
            }
            let is_complete = errors.is_empty() && absent.is_empty() && !servers.is_empty();
            let pause = Duration::from_millis(100);
            if !is_complete && Instant::now() + pause < deadline {
                if errors.is_empty() {
                    timeout_at(deadline - pause, changes.changed()).await.ok();
                } else {
                    sleep(pause).await;
                }
                continue;
            }

            let reason = |server: &Member| {
                errors.iter().find(|(failed, _)| failed.id == server.id).map(|(_, error)| error.clone())
            };
            let outcomes = servers.iter().map(|server| {
                let outcome = if reason(server).is_none() { Outcome::Confirmed } else { Outcome::Silent };
                ServerOutcome { id: server.id.clone(), name: server.name.clone(), outcome, reason: reason(server) }
            });
            let causes = errors.iter().map(|(server, error)| format!("{}: {error}", server.name));
            let causes: Vec<String> = causes.chain(absent.iter().map(|name| absence(&cluster.name, name))).collect();
            let detail = format!("not every server has closed its connections ({})", causes.join("; "));
            let ended = if is_complete { Ok(()) } else { Err(Failure::new(Code::Undelivered, detail)) };
            return (outcomes.collect(), absent, ended);
        }
    }
}

/// Has the other replicas close what they have approved. Returns the servers on which all of them have done so.
async fn end_at_replicas(
    &Ending { cluster, selector, min_age, deadline, .. }: &Ending<'_>,
) -> Result<HashSet<String>, Failure> {
    let replicas = Replicas::of(cluster);
    let present =
        || cluster.link.read(|link| Vec::from_iter(link.roster.present(Instant::now()).map(|it| it.id.clone())));
    replicas.session_with_whole_roster(deadline).await?;
    let covered = Mutex::new(HashSet::from_iter(present()));
    let question = || {
        let servers = present();
        covered.lock().retain(|server| servers.contains(server));
        Question::CloseApproved { selector: selector.clone(), min_age, servers }
    };
    replicas.ask(deadline, question).await?;
    replicas.fenced(deadline).await.map(|()| covered.into_inner())
}
