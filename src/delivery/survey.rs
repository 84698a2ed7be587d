//! Calls the roll once a second, and keeps the roster.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};
use tracing::{error, info, warn};

use super::Courier;
use crate::{
    clock,
    model::{Action, AuditEntry, StoredServer, Version},
    nats::{Event, NatsError, Presence, Session, Wiring},
};

const ROUND: Duration = Duration::from_secs(1);
const EXTRA_CALLS_PER_ROUND: usize = 4;

/// How stale `holds_through` may be on disk. That only costs pushes.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

const NOT_SYSTEM: &str = "the system credentials are of an account that is not the servers' system account";

/// One roll call's answers.
#[derive(Default)]
struct Answers(HashMap<String, Presence>);

impl Answers {
    fn peers(&self) -> Vec<String> {
        self.0.values().flat_map(|presence| presence.peers.clone()).collect::<HashSet<_>>().into_iter().collect()
    }

    /// Whether those who answered know of nobody who has not.
    fn are_complete(&self) -> bool {
        let names: HashSet<&String> = self.0.values().map(|presence| &presence.name).collect();
        let accounted_for = |presence: &Presence| {
            presence.known_servers <= self.0.len() && presence.peers.iter().all(|peer| names.contains(peer))
        };
        self.0.values().all(accounted_for)
    }
}

impl Courier {
    /// Runs for as long as the session is of use, and returns why it no longer is. `adopt` is called at the first
    /// answer, which shows that this is the system account.
    pub(super) async fn survey(&self, session: &Session, adopt: impl FnOnce()) -> String {
        let Ok(mut events) = session.events().await else { return NatsError::Closed.to_string() };
        let (link, mut adopt, own) = (&self.cluster.link, Some(adopt), session.server());
        let (mut inspections, mut inspecting, mut probed) = (FuturesUnordered::new(), HashSet::new(), HashMap::new());
        let (mut heard_at, mut saved) = (Instant::now(), None);
        let reason = 'session: loop {
            let deadline = self.cluster.settings().config.deadline;
            let (round_end, mut answers, mut calls) = (Instant::now() + ROUND.min(deadline / 4), Answers::default(), 0);
            let delivered = self.store.delivered_through(&self.cluster.name).unwrap_or_else(|error| {
                error!(cluster = self.cluster.name, %error, "cannot tell what has been delivered");
                0
            });
            let mut replies = session.inbox();
            let mut call_again = true;
            loop {
                if std::mem::take(&mut call_again) {
                    calls += 1;
                    if let Err(error) = replies.roll_call().await {
                        break 'session error.to_string();
                    }
                }
                tokio::select! {
                    biased;
                    Some(event) = events.next() => call_again = self.note_event(event) && calls <= EXTRA_CALLS_PER_ROUND,
                    reply = replies.next() => match reply.map(|reply| Presence::read(&reply)) {
                        Err(NatsError::NoResponders) => break 'session NOT_SYSTEM.into(),
                        Err(error) => break 'session error.to_string(),
                        Ok(None) => warn!(cluster = self.cluster.name, "a reply to the roll call could not be read"),
                        Ok(Some(presence)) => {
                            if let Some(adopt) = adopt.take() {
                                adopt();
                                self.audit_now.notify_one();
                            }
                            heard_at = Instant::now();
                            let id = presence.id.clone();
                            link.update(|link| {
                                link.roster.heard(&presence, heard_at);
                                link.roster.connected_through(&own.server_id, own.client_id);
                                link.known_servers = presence.known_servers.max(answers.0.values().map(|other| other.known_servers).max().unwrap_or(0));
                                answers.0.insert(id.clone(), presence);
                                link.surveyed |= answers.are_complete();
                            });
                            if inspecting.insert(id.clone()) {
                                let last_probe = probed.get(&id).copied();
                                inspections.push(async move { (self.inspect(session, &id, last_probe).await, id) });
                            }
                        }
                    },
                    Some((did_probe, id)) = inspections.next() => {
                        inspecting.remove(&id);
                        if did_probe {
                            probed.insert(id, Instant::now());
                        }
                    }
                    () = self.roll_call_now.notified(), if calls <= EXTRA_CALLS_PER_ROUND => call_again = true,
                    () = sleep_until(round_end) => break,
                }
            }
            if !answers.0.is_empty() {
                probed.retain(|id, _| answers.0.contains_key(id));
                self.end_round(&answers, delivered, &mut saved).await;
            } else if heard_at.elapsed() > deadline / 3 {
                // Not even the server that we are connected to answers. Another one may.
                break session.explain_silence();
            }
        };
        // A server's last words come just before it closes our connection.
        while let Some(Some(event)) = events.next().now_or_never() {
            self.note_event(event);
        }
        reason
    }

    /// Says whether the event is from a server that has not answered a roll call lately.
    fn note_event(&self, event: Event) -> bool {
        let link = &self.cluster.link;
        match event {
            Event::Heartbeat(id) => {
                return link.read(|link| link.roster.present(Instant::now()).all(|member| member.id != id));
            }
            Event::LameDuck(id) => link.update(|link| link.roster.announced_lame_duck(&id)),
            Event::Shutdown(id) => link.update(|link| link.roster.announced_shutdown(&id)),
        }
        false
    }

    async fn end_round(&self, answers: &Answers, delivered: Version, saved: &mut Option<(Vec<StoredServer>, Instant)>) {
        let (cluster, now) = (&self.cluster, Instant::now());
        let forget_after = cluster.settings().config.forget_after;
        let forgotten = cluster.link.update(|link| {
            link.roster.end_round(&answers.peers(), delivered, now);
            link.surveyed = true;
            link.roster.forget(now, |_, absent_for| forget_after.is_some_and(|limit| absent_for >= limit))
        });
        for server in forgotten {
            warn!(cluster = cluster.name, server, "forgot a server that has been absent for forget_after");
            self.log.note(AuditEntry::own(clock::now(), Action::ForgetServer).on(&cluster.name, None).detail(server));
        }
        self.catch_up().await;

        let servers = cluster.link.read(|link| link.roster.record().servers);
        let servers: Vec<_> = servers.into_iter().map(|server| StoredServer { holds_through: 0, ..server }).collect();
        let has_changed = saved.as_ref().is_none_or(|(earlier, _)| *earlier != servers);
        if has_changed {
            let (present, absent) =
                cluster.link.read(|link| (link.roster.present(now).count(), link.roster.absent(now)));
            info!(cluster = cluster.name, present, ?absent, "the roster has changed");
            self.retry_soon();
        }
        if (has_changed || saved.as_ref().is_some_and(|(_, at)| at.elapsed() > SAVE_INTERVAL))
            && self.save_roster().await
        {
            *saved = Some((servers, now));
        }
    }

    /// A server that was away is audited. One with a directory is also sent what changed meanwhile, since it would
    /// load its old files without a lookup.
    pub(super) async fn catch_up(&self) {
        let cluster = &self.cluster;
        for server in cluster.link.read(|link| link.roster.awaiting_catch_up(Instant::now())) {
            if server.wiring == Wiring::Directory {
                match self.store.owe_since(&cluster.name, server.holds_through, clock::now()).await {
                    Ok(accounts) => info!(
                        cluster = cluster.name,
                        server = server.name,
                        accounts,
                        "sending a server what it has missed"
                    ),
                    Err(error) => {
                        return error!(cluster = cluster.name, %error, "cannot note what a returning server has missed");
                    }
                }
            }
            cluster
                .link
                .update(|link| link.roster.get_mut(&server.id).into_iter().for_each(|member| member.behind = false));
            self.retry_soon();
            self.audit_returned_server();
        }
    }

    /// Says whether it worked. If it does not, neither do writes, so nothing is promised on a roster that is lost.
    pub async fn save_roster(&self) -> bool {
        let link = self.cluster.link.clone();
        let saved = self.store.put_roster(&self.cluster.name, move || link.read(|link| link.roster.record())).await;
        saved.inspect_err(|error| error!(cluster = self.cluster.name, %error, "the roster could not be stored")).is_ok()
    }
}
