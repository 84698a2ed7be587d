//! Counts an identity's connections against its `max_connections`.
//!
//! The lease holder decides for all replicas, one login after the other. It counts what the servers list, and the
//! logins that it has let through and that they do not list yet. Nothing is stored, so nothing can be left behind.

use std::{
    collections::{BTreeSet, HashMap},
    num::NonZeroU32,
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use crate::{
    claims::AccountRef,
    delivery::{Cluster, Replicas},
    model::{Code, ConnectionId, Denial, Failure, OpenConnection, Question, Reason, SlotRequest},
    nats::{Filter, LOOKUP_WINDOW, NatsError},
};

/// While a count is this fresh and below the limit, the servers are not asked again.
const FRESH_FOR: Duration = Duration::from_secs(5);
const TIDY_EVERY: Duration = Duration::from_secs(1);

/// A predecessor's logins may still arrive for the longest auth timeout that is honoured.
const HANDOVER: Duration = LOOKUP_WINDOW.saturating_add(Duration::from_secs(30));

/// The cluster, the account and the identity.
type Key = (String, AccountRef, String);

#[derive(Default)]
pub(super) struct Slots(Mutex<HashMap<Key, Arc<tokio::sync::Mutex<Usage>>>>);

#[derive(Default)]
struct Usage {
    /// When the servers were asked, and under which epoch of the lease.
    counted: Option<(Instant, u64)>,
    /// Oldest first.
    listed: Vec<ConnectionId>,
    arriving: HashMap<ConnectionId, Arrival>,
    /// Every login that was let through, with its limit.
    granted: HashMap<ConnectionId, NonZeroU32>,
    /// When the first of those was, and by when the last has arrived.
    busy: Option<(Instant, Instant)>,
}

struct Arrival {
    by: Instant,
    is_leaf_node: bool,
}

impl Slots {
    pub async fn take(&self, cluster: &Cluster, request: SlotRequest, deadline: Instant) -> Result<(), Denial> {
        let (question, max) = (Question::Slot(request.clone()), request.max_connections);
        let has_room = loop {
            match Replicas::of(cluster).ask_holder(&question, deadline).await {
                Some(reply) => break reply.and_then(|reply| reply.read()),
                None if cluster.link.read(|link| link.is_holder()) => {
                    break self.grant(cluster, &request, deadline).await;
                }
                None => {}
            }
        };
        match has_room {
            Ok(true) => Ok(()),
            Ok(false) => Err(Reason::TooManyConnections.because(format!("it has its max_connections of {max}"))),
            Err(failure) => Err(Reason::Overloaded.because(format!("its connections could not be counted: {failure}"))),
        }
    }

    /// For the lease holder. The same request again has the same answer.
    pub async fn grant(&self, cluster: &Cluster, request: &SlotRequest, deadline: Instant) -> Result<bool, Failure> {
        let (asked_at, key) = (Instant::now(), (cluster.name.clone(), request.account, request.identity.clone()));
        let shared = self.0.lock().entry(key.clone()).or_default().clone();
        let decide = async {
            let mut usage = shared.lock().await;
            let epoch = cluster.link.read(|link| link.is_holder().then(|| link.lease().epoch));
            let epoch = epoch.ok_or_else(|| Failure::undelivered("it does not hold the lease"))?;
            let counted_at = usage.counted.filter(|&(_, under)| under == epoch).map(|(at, _)| at);
            // Logins that have waited together share a count.
            if !counted_at.is_some_and(|at| at > asked_at || (at.elapsed() < FRESH_FOR && usage.has_room(request))) {
                usage.count(cluster, &key, Some(&request.connection.0), epoch).await?;
            }
            let has_room = usage.has_room(request);
            if has_room {
                let by = Instant::now() + request.arrives_within.min(HANDOVER);
                usage.arriving.insert(request.connection.clone(), Arrival { by, is_leaf_node: request.is_leaf_node });
                usage.granted.insert(request.connection.clone(), request.max_connections);
                usage.busy = Some((usage.busy.map_or(asked_at, |(since, _)| since), by));
            }
            Ok(has_room)
        };
        timeout_at(deadline, decide).await.map_err(|_| Failure::new(Code::ClusterUnavailable, "a server is silent"))?
    }

    /// Forgets the identities that are at rest. Never returns.
    pub async fn keep_tidying(&self, cluster: &Cluster) {
        let (mut epoch, mut taken_at) = (None, Instant::now());
        loop {
            sleep(TIDY_EVERY).await;
            let now = cluster.link.read(|link| link.is_holder().then(|| link.lease().epoch));
            if std::mem::replace(&mut epoch, now) != now {
                taken_at = Instant::now();
            }
            let is_at_rest = |key: &Key, usage: &mut Arc<tokio::sync::Mutex<Usage>>| {
                let has_arrived =
                    |usage: tokio::sync::MutexGuard<Usage>| usage.busy.is_none_or(|(_, by)| by < Instant::now());
                key.0 == cluster.name && Arc::strong_count(usage) == 1 && usage.try_lock().is_ok_and(has_arrived)
            };
            let at_rest: Vec<_> = self.0.lock().extract_if(is_at_rest).collect();
            for (key, usage) in at_rest {
                let mut usage = usage.lock().await;
                if usage.busy.is_some_and(|(since, _)| since < taken_at + HANDOVER)
                    && let Err(error) = usage.close_excess(cluster, &key).await
                {
                    warn!(cluster = cluster.name, %error, "an identity may have more than its max_connections");
                }
            }
        }
    }
}

impl Usage {
    /// A connection that logs in again has its slot already.
    fn has_room(&self, request: &SlotRequest) -> bool {
        let taken: BTreeSet<&ConnectionId> = self.listed.iter().chain(self.arriving.keys()).collect();
        taken.contains(&request.connection) || taken.len() < request.max_connections.get() as usize
    }

    async fn count(&mut self, cluster: &Cluster, key: &Key, asker: Option<&String>, epoch: u64) -> Result<(), Failure> {
        let (began_at, session) = (Instant::now(), cluster.session(cluster.deadline()).await?);
        // A server that has just started may ask before it is in the roster.
        let newcomers = self.arriving.keys().map(|(server, _)| server).chain(asker);
        let servers = servers_to_count(cluster, newcomers);
        let listed = connections_of(cluster, &servers, key.1, Some(&key.2)).await?;
        self.listed = listed.into_iter().map(|(server, one)| (server, one.id)).collect();
        let listed: BTreeSet<&ConnectionId> = self.listed.iter().collect();
        self.arriving.retain(|id, arrival| arrival.by >= began_at && servers.contains(&id.0) && !listed.contains(id));

        // Older servers do not find a leaf node by its id.
        let unseen = self.arriving.iter().filter(|(_, arrival)| !arrival.is_leaf_node).map(|(id, _)| id.clone());
        let session = &session;
        let closed = unseen.map(|id| async move {
            Ok::<_, NatsError>((!unless_gone(session.is_open(&id.0, id.1).await)?).then_some(id))
        });
        for id in try_join_all(closed.collect::<Vec<_>>()).await?.into_iter().flatten() {
            self.arriving.remove(&id);
        }
        self.granted.retain(|id, _| listed.contains(id) || self.arriving.contains_key(id));
        self.counted = Some((began_at, epoch));
        Ok(())
    }

    /// A new lease holder has not seen the logins that its predecessor had just let through.
    async fn close_excess(&mut self, cluster: &Cluster, key: &Key) -> Result<(), Failure> {
        self.count(cluster, key, None, 0).await?;
        let mut open = self.listed.len();
        for id in self.listed.iter().rev() {
            if self.granted.get(id).is_some_and(|max| open > max.get() as usize) {
                cluster.session(cluster.deadline()).await?.kick(&id.0, id.1).await?;
                info!(cluster = cluster.name, identity = ?key.2, "closed a connection beyond max_connections");
                open -= 1;
            }
        }
        Ok(())
    }
}

/// An absent server's connections do not count.
pub(super) fn servers_to_count<'a>(cluster: &Cluster, others: impl Iterator<Item = &'a String>) -> BTreeSet<String> {
    cluster.link.read(|link| {
        let present = link.roster.present(Instant::now()).map(|member| member.id.clone()).filter(|id| !id.is_empty());
        present.chain(others.filter(|id| link.roster.get(id).is_none()).cloned()).collect()
    })
}

/// An account's connections with their servers, oldest first: all, or those that the callout has given an identity.
pub(super) async fn connections_of(
    cluster: &Cluster,
    servers: &BTreeSet<String>,
    account: AccountRef,
    identity: Option<&str>,
) -> Result<Vec<(String, OpenConnection)>, Failure> {
    let session = &cluster.session(cluster.deadline()).await?;
    let lists = servers.iter().map(|server| async move {
        let open =
            unless_gone(session.list(server, Filter { account: Some(account), shown_as: identity }).all().await)?;
        let theirs = open.into_iter().filter(|one| identity.is_none() || one.may_be_from_callout());
        Ok::<_, NatsError>(theirs.map(|one| (server.clone(), one)).collect::<Vec<_>>())
    });
    let mut all: Vec<_> = try_join_all(lists).await?.into_iter().flatten().collect();
    all.sort_by_key(|(_, one)| one.started);
    Ok(all)
}

/// A server that nothing leads to any more has no connections that count.
fn unless_gone<T: Default>(outcome: Result<T, NatsError>) -> Result<T, NatsError> {
    if matches!(outcome, Err(NatsError::NoResponders)) { Ok(T::default()) } else { outcome }
}
