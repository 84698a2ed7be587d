//! Answers other replicas' questions, reports on them, and seeds the log again.

use std::{sync::Arc, time::Duration};

use serde::Serialize;
use tokio::time::{Instant, sleep};
use utoipa::ToSchema;

use super::{ClusterStatus, Reconciler, Steward};
use crate::{
    accounts::Write,
    claims::{AccountKey, text::scrub},
    log::{Inquiry, Replica},
    metrics::ReplicaLevels,
    model::{Code, Failure, Hello, Question},
};

const POLL: Duration = Duration::from_millis(50);

/// Creating a stream takes an election, whatever the deadline of other writes.
const SHORTEST_RESEED: Duration = Duration::from_secs(10);

#[derive(Serialize, ToSchema)]
#[schema(as = Replication)]
pub struct ReplicationStatus {
    /// The replica that answers.
    pub replica: String,
    /// The size of the log's stream, and its limit.
    pub bytes: u64,
    pub max_bytes: u64,
    pub replicas: Vec<ReplicaStatus>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Replica)]
pub struct ReplicaStatus {
    pub name: String,
    pub in_touch: bool,
    pub caught_up: bool,
    /// How many entries of the log it lacked at its last word. Null if it has not been heard.
    pub lag: Option<i64>,
    pub problem: Option<String>,
}

impl Reconciler {
    /// Succeeds when there is a log that this replica, and every other that can, has caught up with.
    pub async fn reseed(&self, write: &Write, force: bool) -> Result<ClusterStatus, Failure> {
        let config = self.config();
        let (Some((name, settings)), Some(replica)) = (config.replication(), self.parts.log.replica()) else {
            return Err(Failure::new(Code::NotReplicated, "this claimward has no [replication] table"));
        };
        let steward = self.steward_for(write, name)?;
        let deadline = steward.cluster().deadline().max(Instant::now() + SHORTEST_RESEED);
        let all =
            || replica.peers_in_touch().into_iter().map(|peer| peer.hello).chain([replica.hello()]).collect::<Vec<_>>();
        // One that has only just fallen behind is no reason to replace the log.
        let is_followed = replica.catch_up().await.is_ok() || all().iter().any(Hello::is_current);
        let is_needed = !is_followed || replica.is_contested() || all().iter().any(|hello| hello.is_beyond_log);
        let source = match (is_needed, force) {
            (false, _) => None,
            (true, true) => Some(replica.hello()),
            (true, false) => Some(steward.choose_seed(replica, &all(), settings.replicas)?),
        };
        write.describe(source.as_ref().map_or("the log is whole".into(), |source| format!("from {}", source.name)));
        match &source {
            Some(source) if source.name == replica.name => replica.reseed().await?,
            Some(source) => {
                let inquiry = || Inquiry { replicas: [source.name.clone()].into(), question: Question::Reseed };
                replica.ask(deadline, inquiry).await?;
            }
            None => {}
        }
        loop {
            let all = all();
            let is_done = |hello: &Hello| match &source {
                Some(source) => has_taken_seed(hello, source, &all),
                None => hello.is_current(),
            };
            let Some(behind) = all.iter().find(|hello| !is_done(hello)) else { return self.status(name).await };
            if Instant::now() >= deadline {
                let cause = scrub(behind.problem.as_deref().unwrap_or_default());
                let detail = format!(
                    "seeding goes on, and the same request waits for it again (replica {}: {cause})",
                    behind.name
                );
                return Err(Failure::new(Code::NoQuorum, detail));
            }
            sleep(POLL).await;
        }
    }
}

/// Also true for a replica that cannot take it. While there is one, no other counts as caught up.
fn has_taken_seed(replica: &Hello, source: &Hello, all: &[Hello]) -> bool {
    // Until the source has read its seed back, it holds the history that it held before.
    let Some(seeded) = all.iter().find(|hello| hello.name == source.name).map(|hello| &hello.place) else {
        return false;
    };
    let is_left_out =
        |hello: &Hello| hello.place.holds.history != seeded.holds.history && !seeded.includes(&hello.place);
    let has_read_it =
        replica.place.holds.history == seeded.holds.history && (replica.is_current() || all.iter().any(is_left_out));
    seeded.holds.history != source.place.holds.history && (has_read_it || is_left_out(replica))
}

impl Steward {
    fn choose_seed(&self, replica: &Replica, heard: &[Hello], replicas: u8) -> Result<Hello, Failure> {
        const OR_FORCE: &str = "or send the command with --force to the replica whose data is to be kept";
        let refuse = |detail| Err(Failure::new(Code::CannotReseed, detail));
        let mut silent: Vec<String> =
            self.cluster().link.read(|link| link.roster.members().map(|member| member.replica().into()).collect());
        silent.retain(|name| heard.iter().all(|hello| hello.name != *name));
        if !silent.is_empty() || heard.len() < replicas.into() {
            let (count, names) = (heard.len(), silent.join(", "));
            return refuse(format!(
                "{count} replicas are in touch, and a silent one may be further ahead ({names}); start it, {OR_FORCE}"
            ));
        }
        replica.twin_problem().map_or(Ok(()), |problem| Err(Failure::new(Code::CannotReseed, problem)))?;
        match Hello::furthest_ahead(heard) {
            Some(source) => Ok(source.clone()),
            None => refuse(format!(
                "no replica has all that the others have; empty the data folders of those that are wrong, {OR_FORCE}"
            )),
        }
    }

    /// Never returns for a replica, and at once for a single node.
    pub(super) async fn keep_answering(self: Arc<Self>) {
        let Some(replica) = self.cluster().replica.clone() else { return };
        replica.keep_answering(move |question, deadline| self.clone().answer(question, deadline)).await;
    }

    async fn answer(self: Arc<Self>, question: Question, deadline: Instant) -> Result<Vec<AccountKey>, Failure> {
        let (courier, cluster) = (&self.courier, self.cluster());
        match question {
            Question::Applied => {}
            Question::Landed { account, generation, servers } => {
                courier.land_pushes_before(account, generation, &servers, deadline).await?;
            }
            Question::Settle { account, servers } => courier.settle_for_peer(account, &servers, deadline).await?,
            Question::LookedUp { accounts } => return courier.looked_up(&accounts),
            Question::Probed { key } => {
                return Ok(cluster.desk.was_asked_in_vain(key).then_some(key).into_iter().collect());
            }
            Question::EndApprovals { accounts, name, min_age, servers } => {
                self.parts
                    .logins
                    .end_approvals(cluster, (&accounts, name.as_deref()), min_age, &servers, deadline)
                    .await?
            }
            Question::Reseed => {
                if let Some(replica) = &cluster.replica {
                    replica.reseed().await?;
                }
            }
        }
        Ok(Vec::new())
    }

    /// Why the replicas could not confirm a write now, if they could not.
    pub(super) fn replicas_writable(&self) -> Result<(), Failure> {
        let Some(replica) = &self.cluster().replica else { return Ok(()) };
        replica.standing()?;
        let peers = replica.peers_in_touch();
        let problem_of = |name: String| match peers.iter().find(|peer| peer.hello.name == name) {
            Some(peer) => peer.hello.problem.as_ref().map(|problem| format!("replica {name}: {}", scrub(problem))),
            None => Some(format!("replica {name} is silent")),
        };
        let problem = replica
            .twin_problem()
            .or_else(|| self.cluster().awaited_replicas(replica).into_iter().find_map(problem_of));
        problem.map_or(Ok(()), |problem| Err(Failure::new(Code::Undelivered, problem)))
    }

    pub(super) fn describe_replicas(&self, status: &mut ClusterStatus) {
        let (cluster, Some(replica)) = (self.cluster(), &self.cluster().replica) else { return };
        let in_touch: Vec<String> = replica.peers_in_touch().into_iter().map(|peer| peer.hello.name).collect();
        let describe = |hello: Hello| {
            let in_touch = hello.name == replica.name || in_touch.contains(&hello.name);
            ReplicaStatus {
                in_touch,
                caught_up: in_touch && hello.is_current(),
                lag: Some(replica.lag_of(&hello.place)),
                problem: hello.problem.as_deref().map(scrub),
                name: hello.name,
            }
        };
        let mut replicas: Vec<_> =
            replica.peers().into_iter().map(|peer| peer.hello).chain([replica.hello()]).map(describe).collect();
        let servers: Vec<_> = cluster.link.read(|link| link.roster.members().cloned().collect());
        for server in &servers {
            if replicas.iter().all(|known| known.name != server.replica()) {
                replicas.push(ReplicaStatus {
                    name: server.replica().into(),
                    in_touch: false,
                    caught_up: false,
                    lag: None,
                    problem: None,
                });
            }
            if server.needs_restart {
                status.warnings.push(format!("{} started before its replica had every account; restart it, or its copy of their streams stays dead", server.name));
            }
            if server.facts.as_ref().is_some_and(|facts| facts.jetstream && !facts.syncs_always) {
                status.warnings.push(format!(
                    "{} lacks `sync_interval: always`, so a power failure can lose writes of the log",
                    server.name
                ));
            }
        }
        replicas.sort_by(|a, b| a.name.cmp(&b.name));
        let ours = cluster.settings().configuration();
        for peer in replica.peers_in_touch().iter().filter(|peer| peer.hello.report.configuration != ours) {
            status.warnings.push(format!(
                "replica {} is configured with another operator JWT, signing key, callout account or log",
                peer.hello.name
            ));
        }
        let (bytes, max_bytes) = replica.usage();
        status.levels.replication = Some(ReplicaLevels {
            replicas: replicas.iter().map(|replica| (replica.name.clone(), replica.in_touch, replica.lag)).collect(),
            bytes: bytes as i64,
            max_bytes: max_bytes as i64,
            copies: cluster.settings().config.replication.as_ref().map_or(0, |own| own.replicas),
            restart_needed: servers.iter().any(|server| server.needs_restart),
        });
        status.replication = Some(ReplicationStatus { replica: replica.name.clone(), bytes, max_bytes, replicas });
    }
}
