//! Closes the connections of a login, an issuer or an account, also those whose approval is on its way.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::info;

use super::{
    admitted::Admitted,
    approvals::{Approvals, Names, Selector},
};
use crate::{
    claims::AccountKey,
    delivery::{Cluster, Replicas, absence},
    model::{Code, Failure, Outcome, Question, Receipt, ServerOutcome},
    nats::{LOOKUP_WINDOW, NatsError, Session},
    protocol::Member,
};

const PEERS_HEAD_START: Duration = Duration::from_millis(250);
const KICKS_IN_A_PART: usize = 256;
const ACCOUNTS_AT_ONCE: usize = 16;

/// Connections that this process has approved, and that a search by name could miss.
struct Approved<'a> {
    cluster: &'a str,
    accounts: &'a [AccountKey],
    /// The server and id of each.
    connections: BTreeSet<(String, u64)>,
}

pub(super) type ServerIds = Mutex<HashSet<String>>;

pub struct Disconnector {
    pub(super) approvals: Arc<Approvals>,
    pub(super) admitted: Arc<Admitted>,
    /// When this process took over from an earlier one, whose approvals it does not know.
    pub(super) restarted_at: Option<Instant>,
}

impl Disconnector {
    /// To be called once the account's lock-out is committed.
    pub async fn end_account(&self, cluster: &Cluster, account: AccountKey) -> Result<(), Failure> {
        self.end(
            cluster,
            Selector { accounts: &[account], name: None },
            Duration::ZERO,
            &Mutex::default(),
            &mut Receipt::default(),
        )
        .await
    }

    /// Closes what was approved under a role at least `min_age` ago. Servers close the role's other connections.
    pub async fn end_role(
        &self,
        cluster: &Cluster,
        account: AccountKey,
        role: &str,
        min_age: Duration,
    ) -> Result<(), Failure> {
        let selector = Selector { accounts: &[account], name: Some(&Names::of_role(role)) };
        self.end(cluster, selector, min_age, &Mutex::default(), &mut Receipt::default()).await
    }

    pub(super) async fn end(
        &self,
        cluster: &Cluster,
        selector: Selector<'_>,
        min_age: Duration,
        finished_on: &ServerIds,
        receipt: &mut Receipt,
    ) -> Result<(), Failure> {
        let (deadline, approved) = (cluster.deadline(), self.approved(&cluster.name, selector, min_age));
        let by_name = |is_final: HashSet<String>| {
            self.end_by_name(
                cluster,
                selector,
                min_age,
                &approved,
                (finished_on, move |id| is_final.contains(id)),
                deadline,
            )
        };
        loop {
            // A replica that does not answer must not delay closing the connections that can be found by name. No
            // server is finished by that, since the replica may still approve a client under the earlier policy.
            let mut asked = std::pin::pin!(end_at_replicas(cluster, selector, min_age, deadline));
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
                return outcome;
            }
        }
    }

    /// Closes what this replica has approved, for another that is ending those connections.
    pub async fn end_approvals(
        &self,
        cluster: &Cluster,
        (accounts, name): (&[AccountKey], Option<&str>),
        min_age: Duration,
        servers: &[String],
        deadline: Instant,
    ) -> Result<(), Failure> {
        let approved = self.approved(&cluster.name, Selector { accounts, name }, min_age);
        let session = cluster.session(deadline).await?;
        let closed = try_join_all(servers.iter().map(|server| self.close_approved(&session, server, &approved)));
        timeout_at(deadline, closed).await.map_err(|_| NatsError::Timeout)??;
        Ok(())
    }

    fn approved<'a>(&self, cluster: &'a str, selector: Selector<'a>, min_age: Duration) -> Approved<'a> {
        let earlier =
            selector.accounts.iter().flat_map(|&account| self.admitted.of(cluster, account, selector.name, min_age));
        let connections = self.approvals.of(cluster, selector, min_age).into_iter().chain(earlier).collect();
        Approved { cluster, accounts: selector.accounts, connections }
    }

    async fn close_approved(&self, session: &Session, server: &str, approved: &Approved<'_>) -> Result<(), NatsError> {
        let clients: Vec<u64> = approved.connections.iter().filter(|(on, _)| on == server).map(|&(_, id)| id).collect();
        // In parts, so that a try that runs out of time leaves less for the next.
        for part in clients.chunks(KICKS_IN_A_PART) {
            session.kick_each(server, part.to_vec()).await?;
            approved.accounts.iter().for_each(|&account| self.admitted.forget(approved.cluster, server, account, part));
        }
        if let Some(restarted_at) = self.restarted_at {
            sleep_until(restarted_at + LOOKUP_WINDOW).await;
        }
        Ok(())
    }

    /// Returns each present server's outcome, and the absent ones. Only where it `is_final` is a server finished.
    async fn end_by_name(
        &self,
        cluster: &Cluster,
        selector: Selector<'_>,
        min_age: Duration,
        approved: &Approved<'_>,
        (finished_on, is_final): (&ServerIds, impl Fn(&str) -> bool),
        deadline: Instant,
    ) -> (Vec<ServerOutcome>, Vec<String>, Result<(), Failure>) {
        let (done, is_final) = (&ServerIds::default(), &is_final);
        let is_done = |server: &&Member| done.lock().contains(&server.id) || finished_on.lock().contains(&server.id);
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
                let ended = timeout_at(deadline, self.end_on(session, &server.id, selector, min_age, approved)).await;
                // Recorded at once, so that a concurrent try skips this server while this one waits for a silent one.
                if matches!(ended, Ok(Ok(_))) {
                    if is_final(&server.id) { finished_on } else { done }.lock().insert(server.id.clone());
                }
                (server, ended.unwrap_or(Err(NatsError::Timeout)))
            });
            let mut errors = Vec::new();
            for (server, ended) in join_all(attempts).await {
                match ended {
                    Ok(connections) => {
                        if connections > 0 {
                            info!(
                                cluster = cluster.name,
                                server = server.name,
                                login = selector.name,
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

    async fn end_on(
        &self,
        session: &Session,
        server: &str,
        selector: Selector<'_>,
        min_age: Duration,
        approved: &Approved<'_>,
    ) -> Result<usize, NatsError> {
        if server.is_empty() {
            return Err(NatsError::NoResponders);
        }
        self.close_approved(session, server, approved).await?;
        let mut accounts = selector.accounts.to_vec();
        // After a damaged record these are all accounts, and a request for each would outlast the deadline.
        if accounts.len() > ACCOUNTS_AT_ONCE {
            let loaded: HashSet<AccountKey> = session.loaded_accounts(server).await?.into_iter().collect();
            accounts.retain(|account| loaded.contains(account));
        }
        let kicks = stream::iter(accounts).map(|account| session.kick_all(server, account, selector.name, min_age));
        kicks.buffer_unordered(ACCOUNTS_AT_ONCE).try_fold(0, |sum, closed| std::future::ready(Ok(sum + closed))).await
    }
}

/// Has the other replicas close what they have approved. Returns the servers on which all of them have done so.
async fn end_at_replicas(
    cluster: &Cluster,
    selector: Selector<'_>,
    min_age: Duration,
    deadline: Instant,
) -> Result<HashSet<String>, Failure> {
    let replicas = Replicas::of(cluster);
    let present =
        || cluster.link.read(|link| Vec::from_iter(link.roster.present(Instant::now()).map(|it| it.id.clone())));
    replicas.session_with_whole_roster(deadline).await?;
    let covered = Mutex::new(HashSet::from_iter(present()));
    let question = || {
        let (accounts, name, servers) = (selector.accounts.to_vec(), selector.name.map(str::to_owned), present());
        covered.lock().retain(|server| servers.contains(server));
        Question::EndApprovals { accounts, name, min_age, servers }
    };
    replicas.ask(deadline, question).await?;
    replicas.fenced(deadline).await.map(|()| covered.into_inner())
}
