//! A cluster's system connection and what is known of its servers, for everything that waits on them.

use std::{collections::HashSet, ops::Deref, time::Duration};

use futures_util::future::join_all;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    model::{Code, Failure},
    nats::{NatsError, Session},
    protocol::{Member, Membership, Wiring},
};

/// Only reads. The cluster's coordinator has the sender.
#[derive(Clone)]
pub struct Link(watch::Receiver<LinkState>);

pub struct LinkState {
    /// The error says why there is none.
    pub session: Result<Session, String>,
    pub membership: Membership,
}

impl Link {
    pub fn new(membership: Membership) -> (watch::Sender<LinkState>, Self) {
        let (sender, receiver) =
            watch::channel(LinkState { session: Err("not connected to NATS yet".into()), membership });
        (sender, Self(receiver))
    }

    pub fn read<T>(&self, read: impl FnOnce(&LinkState) -> T) -> T {
        read(&self.0.borrow())
    }

    pub fn changes(&self) -> watch::Receiver<LinkState> {
        self.0.clone()
    }

    /// Waits until `ready` gives a value, or until the deadline.
    pub async fn wait<T>(&self, deadline: Instant, ready: impl FnMut(&LinkState) -> Option<T>) -> Option<T> {
        timeout_at(deadline, self.until(ready)).await.ok()
    }

    /// For background work, which waits for as long as it takes.
    pub async fn until<T>(&self, mut ready: impl FnMut(&LinkState) -> Option<T>) -> T {
        let mut changes = self.changes();
        loop {
            if let Some(value) = ready(&changes.borrow_and_update()) {
                return value;
            }
            if changes.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }

    /// Returns when every present server has had all that the session has sent so far.
    pub async fn flush(&self, session: &Session) -> Result<(), NatsError> {
        let mut answered = HashSet::new();
        while !session.is_closed() {
            let present = self.read(|link| Vec::from_iter(link.roster.present(Instant::now()).map(|it| it.id.clone())));
            let asked = present.iter().filter(|server| !server.is_empty() && !answered.contains(*server));
            let reached =
                join_all(asked.map(async |server| (session.reaches(server).await == Ok(true)).then_some(server)));
            let reached: Vec<String> = reached.await.into_iter().flatten().cloned().collect();
            answered.extend(reached);
            if present.iter().all(|server| answered.contains(server)) {
                return Ok(());
            }
            sleep(Duration::from_millis(100)).await;
        }
        Err(NatsError::Closed)
    }
}

impl Deref for LinkState {
    type Target = Membership;

    fn deref(&self) -> &Membership {
        &self.membership
    }
}

impl LinkState {
    /// The session, once the roster is complete and at least one server has been inspected.
    pub fn usable(&self) -> Result<&Session, Failure> {
        let reason = match &self.session {
            Ok(session) if session.is_closed() => NatsError::Closed.to_string(),
            Ok(session) if self.is_complete() && self.roster.members().any(|it| it.inspected) => return Ok(session),
            Ok(session) => session.no_reply_reason(),
            Err(reason) => reason.clone(),
        };
        Err(Failure::new(Code::ClusterUnavailable, reason))
    }

    /// The session and the epoch, while this process may push.
    pub fn pushing(&self) -> Option<(Session, u64)> {
        Some((self.usable().ok()?.clone(), self.pushing_epoch()?))
    }

    pub fn has_directories(&self) -> bool {
        self.roster.has_directories()
    }

    /// The present servers that can be asked things.
    pub fn reachable(&self) -> Vec<Member> {
        self.roster.present(Instant::now()).filter(|member| member.inspected).cloned().collect()
    }

    /// Whether the servers could confirm a write now. An absent one fails some writes only, and so does not count.
    pub fn writable(&self) -> Result<(), Failure> {
        self.usable()?;
        let unavailable = |detail| Failure::new(Code::ClusterUnavailable, detail);
        let mut present = self.roster.present(Instant::now()).peekable();
        present.peek().ok_or_else(|| unavailable("no server answers".to_owned()))?;
        present.try_for_each(|member| match &member.wiring {
            Wiring::Broken(reason) => {
                let is_in_config_mode = member.facts.as_ref().is_some_and(|facts| facts.is_in_config_mode);
                let code = if is_in_config_mode { Code::CalloutNotWired } else { Code::ResolverNotWired };
                Err(Failure::new(code, format!("{}: {reason}", member.name)).on_server(&member.name))
            }
            _ if member.can_confirm() => Ok(()),
            _ if member.inspected => Err(unavailable(format!("{} is not in the stored roster yet", member.name))),
            _ => Err(unavailable(format!("{} has not answered the wiring probe yet", member.name))),
        })
    }
}
