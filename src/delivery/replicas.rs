//! The other replicas of a cluster, as a write meets them. A single node has none, and is always the lease holder.

use std::collections::BTreeSet;

use tokio::time::Instant;

use super::cluster::Cluster;
use crate::{
    claims::text::scrub,
    link::LinkState,
    log::{Answers, Inquiry, Reply},
    model::{Code, Failure, Hello, Lease, Question, Receipt, Request, Version},
    nats::Session,
};

#[derive(Clone, Copy)]
pub struct Replicas<'a>(&'a Cluster);

impl<'a> Replicas<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        Self(cluster)
    }

    /// Those that are in touch, or whose server is present.
    pub fn awaited(self) -> BTreeSet<String> {
        let Self(Cluster { link, log, .. }) = self;
        log.awaited(|| link.read(|link| link.roster.present(Instant::now()).map(|it| it.replica().into()).collect()))
    }

    /// Asks every awaited replica.
    pub async fn ask(self, deadline: Instant, question: impl Fn() -> Question) -> Result<Answers, Failure> {
        let inquiry = |_: &_| Inquiry { replicas: self.awaited(), question: question() };
        self.0.log.ask(deadline, self.0.link.changes(), inquiry).await
    }

    /// Returns the awaited replicas, once each has what this one has.
    pub async fn await_applied(self, deadline: Instant) -> Result<BTreeSet<String>, Failure> {
        let Some(replica) = self.0.log.replica() else { return Ok(BTreeSet::new()) };
        replica.rpc.await_applied(deadline, self.0.link.changes(), || self.awaited()).await
    }

    /// Asks one replica.
    pub async fn ask_one(self, name: &str, question: &Question, deadline: Instant) -> Result<Reply, Failure> {
        let inquiry = |_: &_| Inquiry { replicas: [name.to_owned()].into(), question: question.clone() };
        Ok(self.0.log.ask(deadline, self.0.link.changes(), inquiry).await?.remove(name).unwrap_or_default())
    }

    /// The lease holder's verdict. `None` if the lease has changed hands meanwhile, or this process has it.
    pub(super) async fn request(self, request: &Request, deadline: Instant) -> Option<Result<Receipt, Failure>> {
        let reply = self.ask_holder(&Question::Holder(request.clone()), deadline).await?;
        reply.map_or_else(|failure| Some(Err(failure)), |reply| reply.verdict)
    }

    /// The same for any question.
    pub async fn ask_holder(self, question: &Question, deadline: Instant) -> Option<Result<Reply, Failure>> {
        let (link, own) = (&self.0.link, self.0.log.process().replica);
        let holder =
            |link: &LinkState| link.lease().holder.as_ref()?.replica.clone().filter(|name| Some(name) != own.as_ref());
        let Some(name) = link.wait(deadline, |link| holder(link).map(Some).or(link.is_holder().then_some(None))).await
        else {
            return Some(Err(self.why_no_holder()));
        };
        let name = name?;
        let inquiry = |_: &_| Inquiry {
            replicas: link.read(holder).into_iter().filter(|now| *now == name).collect(),
            question: question.clone(),
        };
        match self.0.log.ask(deadline, link.changes(), inquiry).await {
            Ok(mut answers) => answers.remove(&name).map(Ok),
            Err(failure) => Some(Err(self.0.log.standing().err().unwrap_or(failure))),
        }
    }

    /// A session, once the roster has every server that a change which is applied here has to reach.
    pub async fn session_with_whole_roster(self, deadline: Instant) -> Result<Session, Failure> {
        let session = self.0.session(deadline).await?;
        self.await_roster(deadline).await.map(|()| session)
    }

    pub async fn await_roster(self, deadline: Instant) -> Result<(), Failure> {
        let cluster = self.0;
        let version = cluster.store.record::<Lease>(&cluster.name)?.map(|lease| lease.version);
        let is_whole = cluster.link.wait(deadline, |link| link.includes(version).then_some(())).await;
        is_whole.ok_or_else(|| self.why_no_holder())
    }

    /// Waits until the connections of silent replicas are closed. Until then one may yet approve a login.
    pub async fn fenced(self, deadline: Instant) -> Result<(), Failure> {
        let is_fenced = |link: &LinkState| !link.roster.has_unfenced(Instant::now());
        let fenced = self.0.link.wait(deadline, |link| is_fenced(link).then_some(())).await;
        fenced.ok_or_else(|| Failure::undelivered("a silent replica's connection is not closed yet"))
    }

    /// Whether every server's replica is in touch, and all are configured alike.
    pub fn agree(self) -> bool {
        let Some(own) = self.0.log.process().replica else { return true };
        let (peers, ours) = (self.0.log.peers(), self.0.settings().configuration());
        let is_heard = |name: &str| name == own || peers.iter().any(|peer| peer.name == name);
        peers.iter().all(|peer| peer.report.configuration == ours)
            && self.0.link.read(|link| link.usable().is_ok() && link.roster.members().all(|it| is_heard(it.replica())))
    }

    /// The lease holder's last word, if that is another replica.
    pub fn holder(self) -> Option<Hello> {
        let holder = self.0.link.read(|link| link.lease().holder.clone())?;
        self.0.log.peers().into_iter().find(|peer| peer.instance == holder.instance)
    }

    /// The version up to which the lease holder has delivered every change, and repaired every server.
    pub fn delivered_through(self) -> Result<Version, Failure> {
        match self.0.link.read(|link| link.is_holder()) {
            true => Ok(self.0.store.delivered_through(&self.0.name)?),
            false => Ok(self.holder().map_or(0, |holder| holder.report.delivered_through)),
        }
    }

    /// Why the replicas could not confirm a write now, if they could not.
    pub fn writable(self) -> Result<(), Failure> {
        self.0.log.standing()?;
        self.0.log.check_names()?;
        let peers = self.0.log.peers();
        let problem_of = |name: String| match peers.iter().find(|peer| peer.name == name) {
            Some(peer) => peer.problem.as_ref().map(|problem| format!("replica {name}: {}", scrub(problem))),
            None => Some(format!("replica {name} is silent")),
        };
        self.awaited().into_iter().find_map(problem_of).map_or(Ok(()), |problem| Err(Failure::undelivered(problem)))
    }

    /// Whether the lease holder could push now, and would hear others' pushes.
    pub fn has_pusher(self) -> Result<(), Failure> {
        let hears_pushes = || self.0.listening.borrow().for_pushes || !self.0.has_operator();
        let can_push = || self.0.link.read(|link| link.pushing().is_some()) && hears_pushes();
        match can_push() || self.holder().is_some_and(|holder| holder.report.reaches_servers) {
            true => Ok(()),
            false => Err(self.why_no_holder()),
        }
    }

    pub(super) fn why_no_holder(self) -> Failure {
        let cluster = self.0;
        if let Err(failure) =
            cluster.log.standing().and(cluster.store.fault().map_or(Ok(()), |fault| Err(fault.into())))
        {
            return failure;
        }
        match cluster.log.peers().into_iter().find(|peer| !peer.report.uses_lease) {
            Some(peer) => Failure::undelivered(format!(
                "replica {} runs an earlier release; until all are upgraded, only those can confirm a change",
                scrub(&peer.name)
            )),
            None => cluster
                .link
                .read(|link| link.usable().err())
                .unwrap_or_else(|| Failure::new(Code::ClusterUnavailable, "the lease holder is not ready to push yet")),
        }
    }

    /// Whether this process may answer callouts over a connection that was made at a time. Without a quorum nothing
    /// can change; and while its server is present, no login is ended without its word.
    pub fn may_answer_callouts(self, since: Instant) -> bool {
        let (Cluster { link, log, lookup, .. }, own) = (self.0, self.0.log.process().replica);
        let is_beside_a_server = |link: &LinkState| {
            link.usable().is_ok() && link.reachable().iter().any(|member| Some(member.replica()) == own.as_deref())
        };
        let freshness = lookup.freshness.state();
        !freshness.is_restored
            && (log.is_current_since(Some(since))
                || (freshness.is_proven && !log.is_behind_another() && link.read(is_beside_a_server)))
    }
}
