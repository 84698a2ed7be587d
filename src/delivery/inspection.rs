//! Learns what a server trusts, and proves that it asks this claimward for accounts.
//!
//! A server with `resolver: MEMORY`, or with a URL that points elsewhere, acknowledges pushes like any other.

use std::{collections::BTreeSet, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};
use tracing::{debug, error, info, warn};

use super::Courier;
use crate::{
    log::Replica,
    model::Question,
    nats::{NatsError, Session, Wiring},
};

/// Each probe makes the server log a warning.
const PROBE_BROKEN_EVERY: Duration = Duration::from_secs(3);
const PROBE_WIRED_EVERY: Duration = Duration::from_secs(300);

/// A lookup over NATS can reach us just after the server's reply.
const GRACE: Duration = Duration::from_millis(250);

const PEERS_GRACE: Duration = Duration::from_secs(1);

const NOT_WIRED: &str = "it does not ask this claimward for accounts; its resolver is MEMORY, a URL with \"mem\" in it, \
                         or a URL that points elsewhere or at another cluster's path";

impl Courier {
    /// Says whether it probed.
    pub(super) async fn inspect(&self, session: &Session, id: &str, last_probe: Option<Instant>) -> bool {
        self.try_inspect(session, id, last_probe).await.unwrap_or_else(|error| {
            // The server stays unconfirmed, and status and receipts say so.
            debug!(cluster = self.cluster.name, server = id, %error, "a server could not be inspected");
            false
        })
    }

    async fn try_inspect(&self, session: &Session, id: &str, last_probe: Option<Instant>) -> Result<bool, NatsError> {
        let (link, facts) = (&self.cluster.link, session.facts(id).await?);
        let known = link.update(|link| {
            let member = link.roster.get_mut(id)?;
            if member.facts.as_ref().is_none_or(|known| known.config_load_time != facts.config_load_time) {
                (member.wiring, member.inspected) = (Wiring::Unknown, false);
            }
            let known = (member.wiring.clone(), member.inspected);
            link.roster.learned(id, facts);
            Some(known)
        });
        let Some((before, was_inspected)) = known else { return Ok(false) };
        self.fence(session, id).await?;
        let interval = if matches!(before, Wiring::Broken(_)) { PROBE_BROKEN_EVERY } else { PROBE_WIRED_EVERY };
        if was_inspected && last_probe.is_some_and(|time| time.elapsed() < interval) {
            return Ok(false);
        }

        let (wiring, asks) = match self.probe(session, id).await? {
            // Once may be a stale connection of the server's.
            (Wiring::Broken(_), _) if !matches!(before, Wiring::Broken(_)) => self.probe(session, id).await?,
            seen => seen,
        };
        if wiring == Wiring::Directory {
            let has_full_resolver = session.has_full_resolver(id).await.inspect_err(|error| {
                warn!(cluster = self.cluster.name, %error, "cannot read the servers' directories, so no account is adopted");
            });
            link.update(|link| link.has_full_resolver = has_full_resolver.ok());
        }
        if !was_inspected {
            // A server's confirmation counts only once a restart of ours cannot forget the server.
            self.save_roster().await;
        }
        let name = link.update(|link| {
            let member = link.roster.get_mut(id)?;
            (member.wiring, member.asks, member.inspected) = (wiring.clone(), asks, true);
            Some(member.name.clone())
        });
        if wiring != before {
            match &wiring {
                Wiring::Broken(reason) => {
                    error!(cluster = self.cluster.name, server = name, reason, "a server is not wired")
                }
                _ => info!(cluster = self.cluster.name, server = name, resolver = ?wiring, "a server is wired"),
            }
        }
        if wiring != before || !was_inspected {
            self.catch_up().await;
            self.retry_soon();
        }
        if matches!(before, Wiring::Broken(_)) != matches!(wiring, Wiring::Broken(_)) {
            // It may have loaded accounts from elsewhere.
            self.audit_now.notify_one();
        }
        Ok(true)
    }

    /// Closes our earlier connections to the server.
    async fn fence(&self, session: &Session, id: &str) -> Result<(), NatsError> {
        let link = &self.cluster.link;
        let abandoned = link
            .read(|link| link.roster.members().find(|member| member.id == id).map(|member| member.abandoned.clone()));
        for client in abandoned.unwrap_or_default() {
            // Asked first, so that a system user without the right to kick works as long as connections end cleanly.
            if session.is_open(id, client).await? {
                session.kick(id, client).await?;
                warn!(cluster = self.cluster.name, server = id, client, "closed an earlier connection of ours");
                self.audit_returned_server();
            }
            link.update(|link| {
                link.roster.get_mut(id).into_iter().for_each(|member| member.abandoned.retain(|&other| other != client))
            });
        }
        Ok(())
    }

    /// Also returns the replica that the server has asked.
    async fn probe(&self, session: &Session, id: &str) -> Result<(Wiring, Option<String>), NatsError> {
        let (mut probe, replica) = (self.cluster.desk.probe(), self.cluster.replica.as_ref());
        session.load(id, probe.key).await?;
        let seen_elsewhere =
            async { Some(replica?.ask_anyone(Question::Probed { key: probe.key }, PEERS_GRACE).await) };
        let mut seen_elsewhere = std::pin::pin!(seen_elsewhere.fuse());
        let mut seen_here = std::pin::pin!(timeout(GRACE, &mut probe.seen).fuse());
        let mut not_asked = BTreeSet::new();
        loop {
            futures_util::select_biased! {
                seen = seen_here => if let Ok(Ok(wiring)) = seen {
                    let asks = replica.filter(|_| wiring == Wiring::Url).map(|replica| replica.name.clone());
                    return Ok((wiring, asks));
                },
                answers = seen_elsewhere => match answers {
                    Some(Ok(name)) => return Ok((Wiring::Url, Some(name))),
                    Some(Err(names)) => not_asked = names,
                    None => {}
                },
                complete => break,
            }
        }
        // If its own replica is silent or has a twin, nothing has been found out.
        let name = self.cluster.link.read(|link| {
            link.roster.members().find(|member| member.id == id).map(|member| member.replica().to_owned())
        });
        let is_heard = |replica: &Replica| {
            replica.twin_problem().is_none()
                && name.is_some_and(|name| name == replica.name || not_asked.contains(&name))
        };
        match replica.is_none_or(|replica| is_heard(replica)) {
            true => Ok((Wiring::Broken(NOT_WIRED.into()), None)),
            false => Err(NatsError::Timeout),
        }
    }
}
