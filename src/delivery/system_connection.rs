//! Carries the membership machine's requests to the servers, and their answers back.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    stream::{BoxStream, FuturesUnordered},
};
use tokio::time::{Instant, timeout};
use tracing::{debug, error, info, warn};

use super::{
    cluster::Cluster,
    config_mode::ConfigMode,
    coordinator::Coordinator,
    reconnect::{Ended, stay_connected},
};
use crate::{
    clock,
    link::LinkState,
    log::{Answers, Inquiry},
    lookup::answer_lookups,
    model::{ClusterUrl, ConnectionId, Question, Version},
    nats::{Announcement, NatsError, PingReply, Role, Session},
    protocol::{Action, Event, Probed, Wiring},
};

/// A lookup over NATS can reach us just after the server's reply.
const LOOKUP_GRACE: Duration = Duration::from_millis(250);
const REPLICAS_GRACE: Duration = Duration::from_secs(1);

/// For how long the log or this connection may be on a server that the roster does not have as present.
const APART_FOR: Duration = Duration::from_secs(2);

const NOT_SYSTEM: &str = "the system credentials are of an account that is not the servers' system account";
const NOT_WIRED: &str = "it does not ask this claimward for accounts; its resolver is MEMORY, a URL with \"mem\" in it, \
                         or a URL that points elsewhere or at another cluster's path";

/// Never returns.
pub(super) async fn run(cluster: &Cluster, coordinator: &Coordinator) {
    let serve = |session: Session, url| async move {
        let connection = SystemConnection { cluster, coordinator, session: &session };
        if !cluster.has_operator() {
            return Ended::Because(connection.run(url).await);
        }
        let Ok(lookups) = session.lookups().await else { return Ended::Because(NatsError::Closed.to_string()) };
        let (reason, ()) = tokio::join!(connection.run(url), answer_lookups(&cluster.lookup, &session, lookups));
        Ended::Because(reason)
    };
    stay_connected(cluster, Role::System, serve, |reason| coordinator.disconnected(reason)).await;
}

struct SystemConnection<'a> {
    cluster: &'a Cluster,
    coordinator: &'a Coordinator,
    session: &'a Session,
}

impl SystemConnection<'_> {
    /// Closes the session when it is of no more use, and says why.
    async fn run(&self, url: ClusterUrl) -> String {
        let reason = tokio::select! {
            Err(error) = self.exchange(url) => error,
            () = self.is_cut_off() => "connecting again, as its server is cut off from the log".into(),
        };
        self.session.close();
        reason
    }

    async fn exchange(&self, url: ClusterUrl) -> Result<(), String> {
        let (Self { cluster, coordinator, session }, text) = (self, |error: NatsError| error.to_string());
        let mut departures = session.departures().await.map_err(text)?;
        let (mut actions, target) = (coordinator.connected(session, url), cluster.settings().target(Role::System));
        let (mut answers, mut stats, mut requests, mut is_shared) =
            (session.inbox(), None::<BoxStream<_>>, FuturesUnordered::new(), false);
        let reason = loop {
            tokio::select! {
                biased;
                Some(departure) = departures.next() => coordinator.handle(Event::Announced(departure)),
                Some(event) = requests.next() => coordinator.handle(event),
                answer = answers.next() => match answer.map(|answer| PingReply::read(&answer)) {
                    // A replica's ping finds nobody if its server is just stopping.
                    Err(NatsError::NoResponders) if !is_shared => break NOT_SYSTEM.into(),
                    Err(error) => break error.to_string(),
                    Ok(None) => warn!(cluster = cluster.name, "a server's reply to a ping could not be read"),
                    Ok(Some(presence)) => {
                        coordinator.handle(Event::Answer(presence));
                        if !std::mem::replace(&mut is_shared, true) {
                            info!(cluster = cluster.name, server = session.server().server_name, "connected to NATS");
                            coordinator.share_session(session);
                            if cluster.settings().target(Role::System) != target {
                                session.close();
                            }
                        }
                    }
                },
                Some(action) = actions.recv() => match action {
                    Action::BeginRound => answers = session.inbox(),
                    Action::Ping => {
                        // Every server's statistics to every replica would be the square of their number.
                        stats = None;
                        answers.ping().await.map_err(text)?;
                    }
                    Action::CallRoll => {
                        if stats.is_none() {
                            stats = Some(session.statistics().await.map_err(text)?);
                        }
                        answers.roll_call().await.map_err(text)?;
                    }
                    Action::Reconnect => break session.no_reply_reason(),
                    request => requests.push(self.perform(request)),
                },
                Some(server) = async { stats.as_mut()?.next().await } => {
                    coordinator.handle(Event::Announced(Announcement::Stats(server)));
                }
            }
        };
        // A server announces its shutdown just before it closes our connection.
        while let Some(Some(departure)) = departures.next().now_or_never() {
            coordinator.handle(Event::Announced(departure));
        }
        Err(reason)
    }

    async fn perform(&self, action: Action) -> Event {
        let cluster = &self.cluster.name;
        // The server stays unconfirmed, and status and receipts say so.
        let failed = |error: &NatsError| debug!(cluster, %error, "a server could not be inspected");
        match action {
            Action::ReadFacts(server) => {
                let facts = self.session.facts(&server).await.inspect_err(failed).ok();
                if facts.as_ref().is_some_and(|facts| !facts.takes_part()) {
                    info!(cluster, server, "a server has no operator, so nothing waits for it");
                }
                Event::Facts(server, facts)
            }
            Action::Close(connection) => {
                let was_open = self.close(&connection).await.inspect_err(failed).ok();
                Event::Closed(connection, was_open)
            }
            Action::Probe { server, was_broken } => {
                let probed = self.probe(&server, was_broken).await.inspect_err(failed).ok();
                Event::Probed(server, probed)
            }
            Action::CatchUp { server, after } => Event::CaughtUp(server.clone(), self.catch_up(&server, after).await),
            _ => Event::Tick,
        }
    }

    async fn close(&self, (server, client): &ConnectionId) -> Result<bool, NatsError> {
        // Asked first, so that a system user without the right to kick works as long as connections end cleanly.
        let is_open = self.session.is_open(server, *client).await?;
        if is_open {
            self.session.kick(server, *client).await?;
            warn!(
                cluster = self.cluster.name,
                server, client, "closed an earlier connection of claimward's, so that no old push arrives late"
            );
        }
        Ok(is_open)
    }

    async fn catch_up(&self, server: &str, after: Version) -> Option<Version> {
        let (cluster, server) = (&self.cluster.name, self.name_of(server));
        match self.cluster.store.mark_undelivered_since(cluster, after, clock::now()).await {
            Ok(accounts) => info!(cluster, server, accounts, "sending a server what it has missed"),
            Err(error) => return (error!(cluster, %error, "cannot note what a returning server has missed"), None).1,
        }
        Some(after)
    }

    async fn probe(&self, id: &str, was_broken: bool) -> Result<Probed, NatsError> {
        let (cluster, server) = (&self.cluster.name, self.name_of(id));
        let (wiring, asks) = match self.provoke_request(id).await? {
            // Once may be a stale connection of the server's.
            (Wiring::Broken(_), _) if !was_broken => self.provoke_request(id).await?,
            seen => seen,
        };
        let before = self.cluster.link.read(|link| link.roster.get(id).map(|member| member.wiring.clone()));
        match &wiring {
            _ if before.as_ref() == Some(&wiring) => {}
            Wiring::Broken(reason) => error!(
                cluster,
                server, reason, "a server is not wired to this claimward, so writes fail; run `claimward doctor`"
            ),
            _ => info!(cluster, server, resolver = ?wiring, "a server is wired"),
        }
        let mut has_full_resolver = None;
        if wiring == Wiring::Directory {
            let unread =
                |error: &_| warn!(cluster, %error, "cannot read the servers' directories, so no account is adopted");
            has_full_resolver = self.session.has_full_resolver(id).await.inspect_err(unread).ok();
        }
        Ok(Probed { wiring, asks, has_full_resolver })
    }

    /// Also returns the replica that the server has asked.
    async fn provoke_request(&self, id: &str) -> Result<(Wiring, Option<String>), NatsError> {
        if let Some(config_mode) = ConfigMode::of(self.cluster) {
            return Ok((Box::pin(config_mode.probe(self.session, id)).await?, None));
        }
        let (Cluster { link, log, lookup, .. }, own) = (self.cluster, self.cluster.log.process().replica);
        let mut probe = lookup.probe();
        let (key, beside) = (probe.key, link.read(|link| link.roster.get(id).map(|it| it.replica().to_owned())));
        self.session.load(id, key).await?;
        let who =
            |answers: &Answers| answers.iter().find(|(_, it)| !it.accounts.is_empty()).map(|(name, _)| name.clone());
        // The replica beside it first, as asking all about every server would be the square of their number.
        let inquiry = |answers: &Answers| {
            let is_beside_done = beside.as_ref().is_none_or(|name| answers.contains_key(name) || beside == own);
            let in_touch = log.peers().into_iter().map(|peer| peer.name).collect::<BTreeSet<_>>();
            let replicas = match who(answers) {
                Some(_) => BTreeSet::new(),
                None if is_beside_done || beside.iter().all(|name| !in_touch.contains(name)) => in_touch,
                None => beside.iter().cloned().collect(),
            };
            Inquiry { replicas, question: Question::Probed { key } }
        };
        let seen_here = async { timeout(LOOKUP_GRACE, &mut probe.seen).await.ok()?.ok() };
        let elsewhere = log.ask(Instant::now() + REPLICAS_GRACE, link.changes(), inquiry);
        let mut elsewhere = std::pin::pin!(futures_util::future::maybe_done(elsewhere));
        let mut seen_here = std::pin::pin!(seen_here.fuse());
        tokio::select! {
            biased;
            Some(wiring) = &mut seen_here => return Ok((wiring.clone(), own.clone().filter(|_| wiring == Wiring::Url))),
            () = &mut elsewhere => {}
        }
        let answers = elsewhere.take_output().and_then(Result::ok);
        if let Some(name) = answers.as_ref().and_then(who) {
            return Ok((Wiring::Url, Some(name)));
        }
        if !futures_util::future::FusedFuture::is_terminated(&seen_here)
            && let Some(wiring) = seen_here.await
        {
            return Ok((wiring.clone(), own.clone().filter(|_| wiring == Wiring::Url)));
        }
        // If the replica beside it is silent, nothing has been found out.
        let has_answered = |answers: Answers| beside.as_ref().is_some_and(|name| answers.contains_key(name));
        match own.is_none() || (answers.is_some() && beside == own) || answers.is_some_and(has_answered) {
            true => Ok((Wiring::Broken(NOT_WIRED.into()), None)),
            false => Err(NatsError::Timeout),
        }
    }

    /// Returns when the log is reached through a server that this connection does not reach.
    async fn is_cut_off(&self) {
        let (Cluster { link, log, .. }, own) = (self.cluster, self.session.server().server_id);
        let is_apart = |link: &LinkState, to_log: &Option<String>| {
            let is_away = |id: &String| link.roster.present(Instant::now()).all(|member| member.id != *id);
            link.usable().is_ok()
                && to_log.as_ref().is_some_and(|to_log| *to_log != own && (is_away(to_log) || is_away(&own)))
        };
        let (mut links, mut logs, mut apart_since) = (link.changes(), log.changes(), None);
        while apart_since.is_none_or(|time: Instant| time.elapsed() < APART_FOR) {
            let changed = async {
                tokio::select! { _ = links.changed() => {}, _ = logs.changed() => {} }
            };
            timeout(apart_since.map_or(Duration::MAX, |_| APART_FOR / 8), changed).await.ok();
            let to_log = log.session().map(|session| session.server().server_id);
            apart_since = link.read(|link| is_apart(link, &to_log)).then(|| apart_since.unwrap_or_else(Instant::now));
        }
    }

    fn name_of(&self, id: &str) -> Option<String> {
        self.cluster.link.read(|link| link.roster.get(id).map(|member| member.name.clone()))
    }
}
