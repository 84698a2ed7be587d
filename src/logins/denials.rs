//! The latest refused logins: those that this process has denied, and those that servers announce.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all};
use parking_lot::Mutex;
use ratelimit::Ratelimiter;
use time::OffsetDateTime;
use tokio::time::Instant;
use tracing::warn;

use super::{approvals::Approvals, explain::check_user, identity::ClientFacts};
use crate::{
    claims::{AuthRequest, ConnectionType, User},
    clock,
    delivery::{Cluster, Replicas},
    model::{Denial, DenialFilter, Question, Reason, RefusedBy, RefusedLogin},
    nats::{AUTH_ERRORS, DISCONNECTS, ServerRefusal},
    store::Store,
};

/// Of each kind, so that a flood of one does not push out the other.
const KEPT: usize = 1000;

/// Anybody can cause a refusal, so only this many JWTs a second are examined, and only those are logged.
const EXAMINED_PER_SECOND: u64 = 50;
const PEERS_TIME: Duration = Duration::from_secs(2);

pub struct Denials {
    store: Store,
    approvals: Arc<Approvals>,
    /// By `RefusedBy`, oldest first.
    latest: [Mutex<VecDeque<RefusedLogin>>; 2],
    examinations: Ratelimiter,
}

#[derive(Default)]
pub struct Gathered {
    /// Newest first.
    pub denials: Vec<RefusedLogin>,
    /// The names of replicas.
    pub unanswered: Vec<String>,
    pub warnings: Vec<String>,
}

impl Denials {
    pub(super) fn new(store: Store, approvals: Arc<Approvals>) -> Self {
        Self { store, approvals, latest: Default::default(), examinations: per_second(EXAMINED_PER_SECOND) }
    }

    pub fn note(&self, cluster: &str, request: Option<&AuthRequest>, denial: &Denial) {
        self.keep(RefusedLogin {
            connection: request.map(|request| (request.server.clone(), request.client)),
            server_name: request.map(|request| request.server_name.clone()),
            address: request.map(|request| request.address.clone()),
            ..refused_login(cluster, denial.clone(), RefusedBy::Callout)
        });
    }

    /// From every replica.
    pub async fn gather(&self, clusters: &[&Cluster], filter: &DenialFilter) -> Gathered {
        let (mut all, question, deadline) =
            (Gathered::default(), Question::Denials(filter.clone()), Instant::now() + PEERS_TIME);
        for &cluster in clusters {
            all.denials.extend(self.own(&cluster.name, filter, usize::MAX));
            let (replicas, own) = (Replicas::of(cluster), cluster.log.process().replica);
            let mut names = replicas.awaited();
            if let Some(own) = &own {
                names.extend(
                    cluster.link.read(|link| Vec::from_iter(link.roster.members().map(|it| it.replica().to_owned()))),
                );
                names.remove(own);
            }
            let replies = join_all(names.iter().map(|name| replicas.ask_one(name, &question, deadline))).await;
            for (name, reply) in names.into_iter().zip(replies) {
                match reply.and_then(|reply| reply.read::<Vec<RefusedLogin>>()) {
                    Ok(denials) => all.denials.extend(denials),
                    Err(_) => all.unanswered.push(name),
                }
            }
            let lacking = match cluster.link.read(|link| link.session.clone()) {
                Ok(session) if !session.was_denied(AUTH_ERRORS) && !session.was_denied(DISCONNECTS) => continue,
                Ok(_) => format!("the system user may not subscribe to {AUTH_ERRORS} and {DISCONNECTS}"),
                Err(reason) => reason,
            };
            all.warnings
                .push(format!("what the servers of {} refuse by themselves may be missing: {lacking}", cluster.name));
        }
        // A server also announces the callout's denials, of which the callout knows more.
        all.denials.sort_by_key(|one| one.refused_by);
        let mut seen = HashSet::new();
        all.denials.retain(|one| one.connection.clone().is_none_or(|connection| seen.insert(connection)));
        all.denials.sort_by_key(|one| std::cmp::Reverse(one.time));
        all.denials.truncate(filter.limit);
        all
    }

    /// The newest that fit into that many bytes of JSON.
    pub(super) fn own(&self, cluster: &str, filter: &DenialFilter, mut bytes: usize) -> Vec<RefusedLogin> {
        let mut found = Vec::new();
        for latest in &self.latest {
            found.extend(
                latest
                    .lock()
                    .iter()
                    .rev()
                    .filter(|one| one.cluster == cluster && filter.takes(one))
                    .take(filter.limit)
                    .cloned(),
            );
        }
        found.sort_by_key(|one| std::cmp::Reverse(one.time));
        let fits = |one: &RefusedLogin| {
            bytes = bytes.saturating_sub(serde_json::json!(one).to_string().len() + 1);
            bytes > 0
        };
        found.into_iter().take(filter.limit).take_while(fits).collect()
    }

    /// Never returns, and may be dropped at any point.
    pub(super) async fn keep_listening(&self, cluster: &Cluster) {
        loop {
            let session = cluster.link.until(|link| link.session.clone().ok().filter(|open| !open.is_closed())).await;
            if let Ok(refusals) = session.refusals().await {
                let each = refusals.take_until(session.closed()).for_each(|refusal| {
                    self.note_refusal(cluster, refusal);
                    tokio::task::coop::consume_budget()
                });
                each.await;
            }
            session.closed().await;
        }
    }

    fn note_refusal(&self, cluster: &Cluster, refusal: ServerRefusal) {
        let connection = Some((refusal.server.clone(), refusal.client));
        let is_known =
            |latest: &Mutex<VecDeque<RefusedLogin>>| latest.lock().iter().rev().any(|one| one.connection == connection);
        if self.latest.iter().any(is_known) {
            return;
        }
        let Some((denial, is_examined)) = self.examine(cluster, &refusal) else { return };
        cluster.metrics.count_server_denial(denial.reason);
        if is_examined {
            let (Denial { reason, detail, identity, .. }, ServerRefusal { server_name: server, address, client, .. }) =
                (&denial, &refusal);
            warn!(
                cluster = cluster.name,
                server,
                address,
                client,
                identity,
                reason = reason.name(),
                detail,
                "a server refused a client"
            );
        }
        let (server_name, address) = (Some(refusal.server_name), Some(refusal.address));
        self.keep(RefusedLogin {
            connection,
            server_name,
            address,
            ..refused_login(&cluster.name, denial, RefusedBy::Server)
        });
    }

    /// Also says whether it was within the rate. `None` if it is up to another replica, or the callout has denied it.
    fn examine(&self, cluster: &Cluster, refusal: &ServerRefusal) -> Option<(Denial, bool)> {
        let full =
            || Reason::TooManyConnections.because("its account has reached its limit on connections or leaf nodes");
        let unknown = |detail| Reason::RefusedByServer.because(detail);
        if let Some(approval) = self.approvals.of_connection(&refusal.server, refusal.client) {
            // A server moves a client into its account, and then finds that this is full.
            let denial = if refusal.account == Some(approval.account) {
                full()
            } else {
                unknown("the server did not take the callout's approval")
            };
            let is_new = refusal.jwt.is_empty() || !refusal.is_account_full;
            return is_new.then(|| {
                (denial.of(&approval.holder.identity, Some(approval.account)), self.examinations.try_wait().is_ok())
            });
        }
        let callout = cluster.settings().config.callout_account();
        // Without an operator, a server's own refusal looks like one that the callout has given.
        let is_from_callout = !cluster.has_operator()
            || refusal.account.is_some() && (refusal.account == callout.map(Into::into) || refusal.jwt.is_empty());
        if is_from_callout || !(refusal.is_account_full || cluster.log.leads()) {
            return None;
        } else if self.examinations.try_wait().is_err() {
            return Some((
                if refusal.is_account_full { full() } else { unknown("too many were refused to examine each") },
                false,
            ));
        }
        let user = match User::read(&refusal.jwt) {
            Ok(user) if Some(user.account) == callout && refusal.account.is_some() => return None,
            Ok(user) => user,
            Err(_) if refusal.jwt.is_empty() => {
                return Some((Reason::NoCredential.because("it sent no user JWT, nor a sentinel"), true));
            }
            Err(error) => return Some((error.into(), true)),
        };
        let connection_type = ConnectionType::as_shown(&refusal.kind, &refusal.client_type);
        let client = ClientFacts { address: Some(refusal.address.clone()), connection_type };
        let denial = match check_user(&self.store, cluster, &user, &client) {
            _ if refusal.is_account_full => full(),
            Err(denial) if denial.reason != Reason::NoCredential => denial,
            _ => unknown("its JWT is in order, so it may have signed with the wrong seed"),
        };
        Some((denial.of(&user.shown_name(), Some(user.account.into())), true))
    }

    fn keep(&self, refused: RefusedLogin) {
        let mut latest = self.latest[refused.refused_by as usize].lock();
        if latest.len() >= KEPT {
            latest.pop_front();
        }
        latest.push_back(refused);
    }
}

fn refused_login(
    cluster: &str,
    Denial { reason, detail, identity, account }: Denial,
    refused_by: RefusedBy,
) -> RefusedLogin {
    let (time, cluster) = (OffsetDateTime::UNIX_EPOCH + clock::precise_now(), cluster.to_owned());
    RefusedLogin {
        time,
        cluster,
        connection: None,
        server_name: None,
        address: None,
        identity,
        account,
        reason,
        detail,
        refused_by,
    }
}

pub fn per_second(rate: u64) -> Ratelimiter {
    Ratelimiter::builder(rate).initial_available(rate).build().expect("a bucket holds a second's tokens")
}
