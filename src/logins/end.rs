//! Ends the connections of a login, an issuer or an account, also those whose approval is on its way.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::{info, warn};

use super::{Logins, admit::Grant};
use crate::{
    claims::{AccountKey, AuthRequest, UserKey},
    clock,
    delivery::Cluster,
    model::{
        Code, Credential, CredentialIndex, Denial, Failure, Gate, Issuer, Login, Outcome, Question, Reason, Receipt,
        ServerOutcome, Terms, Version, Versioned,
    },
    nats::{LinkState, Member, NatsError, Session},
};

const MAX_APPROVALS: usize = 100_000;

/// An approval takes effect when the server has fetched the account, and it gives that up after 1.9 s.
const LANDING: Duration = Duration::from_secs(2);

/// A connection that began this long after a change cannot have been approved under the earlier terms.
const COMMIT_MARGIN: Duration = Duration::from_secs(10);

const PEERS_HEAD_START: Duration = Duration::from_millis(250);
const RETRY_EVERY: Duration = Duration::from_secs(2);
const PAGE: u32 = 256;

/// The connections in some accounts of one cluster: all, or those with a name.
#[derive(Debug, Clone, Copy)]
struct Whose<'a> {
    accounts: &'a [AccountKey],
    name: Option<&'a str>,
}

/// Approvals that a server may not have applied yet, and so cannot find by name.
#[derive(Default)]
pub(super) struct Approvals(Mutex<VecDeque<Approval>>);

pub(super) struct Approval {
    at: Instant,
    until: Instant,
    cluster: String,
    server: String,
    client: u64,
    name: String,
    account: AccountKey,
}

impl Approval {
    pub fn of(cluster: &str, request: &AuthRequest, grant: &Grant) -> Self {
        let (at, cluster, server) = (Instant::now(), cluster.to_owned(), request.server.clone());
        let until = at + request.timeout + LANDING;
        Self {
            at,
            until,
            cluster,
            server,
            client: request.client,
            name: grant.connection_name.clone(),
            account: grant.account,
        }
    }
}

impl Approvals {
    pub fn note(&self, approval: Approval) -> Result<(), Denial> {
        let mut approvals = self.0.lock();
        while approvals.front().is_some_and(|oldest| oldest.until < approval.at) {
            approvals.pop_front();
        }
        if approvals.len() >= MAX_APPROVALS {
            return Err(Reason::Overloaded.because("too many logins are being answered"));
        }
        approvals.push_back(approval);
        Ok(())
    }

    /// The server and client of each.
    fn of(&self, cluster: &str, whose: Whose, min_age: Duration) -> Vec<(String, u64)> {
        let (approvals, now) = (self.0.lock(), Instant::now());
        let is_meant = |approval: &&Approval| {
            let is_theirs =
                whose.accounts.contains(&approval.account) && whose.name.is_none_or(|name| name == approval.name);
            is_theirs && approval.cluster == cluster && approval.until >= now && now - approval.at >= min_age
        };
        approvals.iter().filter(is_meant).map(|approval| (approval.server.clone(), approval.client)).collect()
    }
}

/// When this process first tried to finish each unfinished change. The wall clock may have been stepped since.
#[derive(Default)]
pub(super) struct FirstTries(Mutex<HashMap<String, (Version, Instant)>>);

impl FirstTries {
    /// The change is at least this old.
    fn age(&self, name: &str, version: Version) -> Duration {
        let mut tries = self.0.lock();
        let first = tries.entry(name.to_owned()).or_insert((version, Instant::now()));
        if first.0 != version {
            *first = (version, Instant::now());
        }
        first.1.elapsed()
    }
}

impl Logins {
    /// Ends what a login's or issuer's earlier terms let in. The receipt has the servers that did.
    pub async fn finish<T: Terms>(&self, name: &str) -> Result<Receipt, Failure> {
        let mut receipt = Receipt { stored: true, ..Receipt::default() };
        let Some(Versioned { version, value: gate }) =
            self.gate::<T>(name)?.filter(|gate| !gate.value.ending.is_empty())
        else {
            return Ok(Receipt { delivered: true, ..receipt });
        };
        // While a server is away this is repeated, and must not keep closing what the new terms let in.
        let connection_name = T::connection_name(name);
        let spared = gate.terms.as_ref().map(|_| self.first_tries.age(&connection_name, version));
        let min_age = spared.unwrap_or_default().saturating_sub(COMMIT_MARGIN);
        let mut outcome = Ok(());
        let mut by_cluster = BTreeMap::<&String, Vec<AccountKey>>::new();
        gate.ending.iter().for_each(|(cluster, account)| by_cluster.entry(cluster).or_default().push(*account));
        for (cluster, accounts) in by_cluster {
            let whose = Whose { accounts: &accounts, name: Some(&connection_name) };
            let ended = match self.clusters.get(Some(cluster)) {
                Err(failure) if failure.code == Code::UnknownCluster => continue,
                Err(failure) => Err(failure),
                Ok(courier) => self.end(&courier.cluster, whose, min_age, &mut receipt).await,
            };
            receipt.cluster = Some(cluster.clone());
            outcome = outcome.and(ended);
        }
        if let Err(failure) = outcome {
            return Err(failure.with_receipt(receipt));
        }
        self.first_tries.0.lock().remove(&connection_name);
        // After a conflict, whoever changed the record has connections of their own to end.
        self.log.compare_and_set(name, Some(version), Gate { ending: Default::default(), ..gate }, None).await?;
        Ok(Receipt { delivered: true, ..receipt })
    }

    /// To be called once a revocation of the key is committed. A login's connections have the server's one-time key
    /// as their user, so the revocation itself does not reach them.
    pub async fn end_nkey(&self, account: AccountKey, key: UserKey) -> Result<(), Failure> {
        let credential = Credential::Nkey(key);
        let index = credential.index_id().map(|id| self.store.record::<CredentialIndex>(&id)).transpose()?.flatten();
        let Some(name) = index.map(|index| index.value.login) else { return Ok(()) };
        let is_theirs = |gate: &Gate<Login>| {
            gate.terms.as_ref().is_some_and(|login| login.account == account && login.credential == credential)
        };
        let Some(gate) = self.gate::<Login>(&name)?.map(|gate| gate.value).filter(is_theirs) else { return Ok(()) };
        let mark = |stored: Option<Gate<Login>>| {
            let mut gate = stored.unwrap_or_else(|| gate.clone());
            gate.ending.extend(gate.terms.iter().flat_map(Login::places));
            Ok(Gate { changed_at: clock::now(), ..gate })
        };
        self.log.update(&name, None, mark).await?;
        self.finish::<Login>(&name).await.map(drop)
    }

    /// To be called once the account's lock-out is committed.
    pub async fn end_account(&self, cluster: &Cluster, account: AccountKey) -> Result<(), Failure> {
        self.end(cluster, Whose { accounts: &[account], name: None }, Duration::ZERO, &mut Receipt::default()).await
    }

    /// Finishes what a 503 or a crash has left. It never returns, and may be dropped at any point.
    pub async fn keep_ending(&self) {
        loop {
            sleep(RETRY_EVERY).await;
            if !self.log.leads() {
                continue;
            }
            let (logins, issuers) = tokio::join!(self.finish_all::<Login>(), self.finish_all::<Issuer>());
            if let Err(error) = logins.and(issuers) {
                warn!(%error, "connections of a changed login or issuer may still be open; will try again");
            }
        }
    }

    async fn finish_all<T: Terms>(&self) -> Result<(), Failure> {
        let (mut after, mut outcome) = (String::new(), Ok(()));
        loop {
            let page = self.store.unfinished_records::<Gate<T>>(&after, PAGE)?;
            let Some((last, _)) = page.last() else { return outcome };
            after = last.clone();
            // The request that made a change gets the first try.
            let due = page.iter().filter(|(_, gate)| (clock::now() - gate.value.changed_at).abs() >= 2);
            for finished in join_all(due.map(|(name, _)| self.finish::<T>(name))).await {
                outcome = outcome.and(finished.map(drop));
            }
        }
    }

    async fn end(
        &self,
        cluster: &Cluster,
        whose: Whose<'_>,
        min_age: Duration,
        receipt: &mut Receipt,
    ) -> Result<(), Failure> {
        let (deadline, approved) = (cluster.deadline(), self.approvals.of(&cluster.name, whose, min_age));
        let question = |servers| Question::EndApprovals {
            accounts: whose.accounts.to_vec(),
            name: whose.name.map(str::to_owned),
            min_age,
            servers,
        };
        // Whoever does not answer must not keep the connections that can be found by name open.
        let by_name = || self.end_by_name(cluster, whose, min_age, &approved, deadline);
        let mut asked = std::pin::pin!(async {
            cluster.ask_replicas(deadline, question).await?;
            // A replica that has gone quiet may yet approve, until its connection is closed.
            let is_fenced = |link: &LinkState| {
                (cluster.replica.is_none() || !link.roster.has_unfenced(Instant::now())).then_some(())
            };
            let fenced = cluster.link.wait(deadline, is_fenced).await;
            fenced.ok_or_else(|| Failure::new(Code::Undelivered, "a silent replica's connection is not closed yet"))
        });
        let asked = match timeout(PEERS_HEAD_START, &mut asked).await {
            Ok(asked) => asked,
            Err(_) => tokio::join!(asked, by_name()).0,
        };
        let (servers, absent, ended) = by_name().await;
        receipt.servers.extend(servers);
        receipt.absent.extend(absent);
        asked.and(ended)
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
        let approved = self.approvals.of(&cluster.name, Whose { accounts, name }, min_age);
        let session = cluster.session(deadline).await?;
        let closed = try_join_all(servers.iter().map(|server| self.close_approved(&session, server, &approved)));
        timeout_at(deadline, closed).await.map_err(|_| NatsError::Timeout)??;
        Ok(())
    }

    async fn close_approved(
        &self,
        session: &Session,
        server: &str,
        approved: &[(String, u64)],
    ) -> Result<(), NatsError> {
        try_join_all(approved.iter().filter(|(on, _)| on == server).map(|(_, client)| session.kick(server, *client)))
            .await?;
        if let Some(restarted_at) = self.restarted_at {
            sleep_until(restarted_at + LANDING).await;
        }
        Ok(())
    }

    /// Returns each present server's outcome, and the absent ones.
    async fn end_by_name(
        &self,
        cluster: &Cluster,
        whose: Whose<'_>,
        min_age: Duration,
        approved: &[(String, u64)],
        deadline: Instant,
    ) -> (Vec<ServerOutcome>, Vec<String>, Result<(), Failure>) {
        let mut done: Vec<String> = Vec::new();
        // Servers may leave, restart or return meanwhile, so the roster is read again until nobody is missing.
        loop {
            let session =
                match cluster.session(deadline).await.and_then(|session| cluster.adopt_muster().map(|_| session)) {
                    Ok(session) => session,
                    Err(failure) => return (Vec::new(), Vec::new(), Err(failure)),
                };
            let (servers, absent) = cluster.link.read(|link| {
                (
                    link.roster.present(Instant::now()).cloned().collect::<Vec<Member>>(),
                    link.roster.absent(Instant::now()),
                )
            });
            let session = &session;
            let attempts = servers.iter().filter(|server| !done.contains(&server.id)).map(|server| async move {
                let ended = timeout_at(deadline, self.end_on(session, &server.id, whose, min_age, approved)).await;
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
                                login = whose.name,
                                connections,
                                "closed connections"
                            );
                        }
                        done.push(server.id.clone());
                    }
                    Err(error) => errors.push((server, error.to_string())),
                }
            }
            let is_complete = errors.is_empty() && absent.is_empty() && !servers.is_empty();
            let pause = Duration::from_millis(100);
            if !is_complete && Instant::now() + pause < deadline {
                sleep(pause).await;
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
            let causes: Vec<String> = causes.chain(absent.iter().map(|name| format!("{name}: it is absent"))).collect();
            let detail = format!("not every server has closed its connections ({})", causes.join("; "));
            let ended = if is_complete { Ok(()) } else { Err(Failure::new(Code::Undelivered, detail)) };
            return (outcomes.collect(), absent, ended);
        }
    }

    async fn end_on(
        &self,
        session: &Session,
        server: &str,
        whose: Whose<'_>,
        min_age: Duration,
        approved: &[(String, u64)],
    ) -> Result<usize, NatsError> {
        if server.is_empty() {
            return Err(NatsError::NoResponders);
        }
        self.close_approved(session, server, approved).await?;
        let mut closed = 0;
        for &account in whose.accounts {
            closed += session.kick_all(server, account, whose.name, min_age).await?;
        }
        Ok(closed)
    }
}
