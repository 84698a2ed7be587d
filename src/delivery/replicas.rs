//! Delivery among replicas. Any of them may still have an older JWT on its way to a server, so each is asked.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Cluster, Courier, attempt::Race};
use crate::{
    claims::{AccountKey, AccountSeed},
    log::{Answers, Inquiry, Replica},
    model::{Code, Failure, Muster, Question},
    nats::LinkState,
};

impl Cluster {
    /// Asks every replica that is in touch or whose server is present. `question` gets the ids of the present
    /// servers. A single node has nobody to ask.
    pub async fn ask_replicas(
        &self,
        deadline: Instant,
        question: impl Fn(Vec<String>) -> Question,
    ) -> Result<Answers, Failure> {
        let Some(replica) = &self.replica else { return Ok(Answers::new()) };
        let inquiry = || Inquiry {
            replicas: self.awaited_replicas(replica),
            question: question(self.link.read(|link| link.reachable().into_iter().map(|server| server.id).collect())),
        };
        replica.ask(deadline, inquiry).await
    }

    /// Twins also keep servers from being inspected, which would otherwise hide the cause.
    pub(super) fn blame_twins(&self, failure: Failure) -> Failure {
        let problem = self.replica.as_ref().and_then(|replica| replica.twin_problem());
        problem
            .filter(|_| failure.code == Code::Undelivered)
            .map_or(failure, |problem| Failure::new(Code::Undelivered, problem))
    }

    pub fn awaited_replicas(&self, replica: &Replica) -> BTreeSet<String> {
        let mut names: BTreeSet<String> =
            self.link.read(|link| link.roster.present(Instant::now()).map(|member| member.replica().into()).collect());
        names.extend(replica.names_in_touch());
        names.remove(&replica.name);
        names
    }

    /// Whether every server's replica is in touch, and all are configured alike.
    pub fn replicas_agree(&self) -> bool {
        let Some(replica) = &self.replica else { return true };
        let (peers, ours) = (replica.peers_in_touch(), self.settings().configuration());
        let is_heard = |name: &str| name == replica.name || peers.iter().any(|peer| peer.hello.name == name);
        peers.iter().all(|peer| peer.hello.report.configuration == ours)
            && self
                .link
                .read(|link| link.usable().is_ok() && link.roster.members().all(|member| is_heard(member.replica())))
    }

    /// Whether this process may answer callouts over a connection that was made at a time. Without a quorum nothing
    /// can change; and while its server is present, no login is ended without its word.
    pub fn may_answer_callouts(&self, since: Instant) -> bool {
        self.replica.as_ref().is_none_or(|replica| {
            let is_beside_a_server = |link: &LinkState| {
                link.usable().is_ok()
                    && link.roster.present(Instant::now()).any(|member| member.replica() == replica.name)
            };
            replica.is_current_since(Some(since))
                || (replica.has_caught_up() && !replica.is_outrun() && self.link.read(is_beside_a_server))
        })
    }

    /// Learns what other replicas have seen of the servers, or been told.
    pub fn adopt_muster(&self) -> Result<bool, Failure> {
        let stored = self.replica.as_ref().map(|_| self.store.record::<Muster>(&self.name)).transpose()?.flatten();
        let Some(muster) = stored.map(|stored| stored.value) else { return Ok(false) };
        let is_news = self.link.read(|link| link.usable().is_ok() && link.roster.shared != muster.servers);
        Ok(is_news && self.link.update(|link| link.roster.adopt(&muster, Instant::now())))
    }
}

impl Courier {
    /// Puts what this replica knows of the servers into the log.
    pub async fn share_roster(&self) -> Result<(), Failure> {
        let cluster = &self.cluster;
        if cluster.replica.is_none() {
            return Ok(());
        }
        let _turn = self.sharing.lock().await;
        let merge = |stored: Option<Muster>| {
            cluster.link.read(|link| link.usable().map(drop))?;
            if cluster.adopt_muster()? {
                self.roll_call_now.notify_one();
            }
            Ok(cluster.link.read(|link| link.roster.contribute(stored.unwrap_or_default())))
        };
        let shared = self.log.update(&cluster.name, None, merge).await?;
        // Our own change is no news to us, and the roster may have moved on since.
        if cluster.link.read(|link| link.roster.shared != shared.servers) {
            cluster.link.update(|link| link.roster.shared = shared.servers);
        }
        Ok(())
    }

    /// Returns when nothing that this replica has sent or served of an older generation can still land.
    pub async fn settle_for_peer(&self, key: AccountKey, servers: &[String], deadline: Instant) -> Result<(), Failure> {
        let mut race = Race::of(&self.cluster.desk, &self.current(key)?);
        // Once we have had the turn, every push that read an older generation is in the queue.
        drop(self.sending.take(key).await);
        self.land_queued_pushes(servers, deadline).await?;
        while let Some(time) = race.lasts_until() {
            if time >= deadline {
                return Err(late("its server has just looked the account up, and may yet apply the older JWT"));
            }
            sleep_until(time).await;
        }
        Ok(())
    }

    /// Returns when the servers have dealt with this replica's pushes of earlier generations, and no more can follow.
    pub async fn land_pushes_before(
        &self,
        key: AccountKey,
        generation: i64,
        servers: &[String],
        deadline: Instant,
    ) -> Result<(), Failure> {
        // The asker may have read it from its store before it counts it as applied.
        if self.current(key)?.generation < generation {
            return Err(late("it has not applied the change yet"));
        }
        let queued = timeout_at(deadline, self.overlaps.none_intended_before(key, generation)).await;
        queued.map_err(|_| late("its push of an older JWT has not left yet"))?;
        self.land_queued_pushes(servers, deadline).await
    }

    async fn land_queued_pushes(&self, servers: &[String], deadline: Instant) -> Result<(), Failure> {
        let session = self.cluster.session(deadline).await?;
        // A server takes requests in order, so its answer to any shows that it has dealt with those pushes.
        let nobody = AccountSeed::generate().public();
        let answered = try_join_all(servers.iter().map(|server| session.read_back(server, nobody)));
        timeout_at(deadline, answered).await.map_err(|_| late("a server has not answered it"))??;
        let is_fenced = |link: &LinkState| {
            link.roster
                .members()
                .all(|member| member.abandoned.is_empty() || !servers.contains(&member.id))
                .then_some(())
        };
        let fenced = self.cluster.link.wait(deadline, is_fenced).await;
        fenced.ok_or_else(|| late("an earlier connection may yet deliver an older JWT"))
    }

    /// Those of the accounts of which a lookup here can still land.
    pub fn looked_up(&self, keys: &[AccountKey]) -> Result<Vec<AccountKey>, Failure> {
        let mut recent = Vec::new();
        for &key in keys {
            let imports = self.current(key)?.imports;
            recent.extend(self.cluster.desk.settled_at(imports.into_iter().chain([key])).map(|_| key));
        }
        Ok(recent)
    }
}

pub(super) fn late(cause: &str) -> Failure {
    Failure::new(Code::Undelivered, cause)
}
