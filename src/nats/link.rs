//! The state of a cluster's connection and servers, shared with everything that waits on it.

use std::{collections::HashSet, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{Member, NatsError, Presence, Roster, Session, Wiring};
use crate::model::{Code, Failure};

const CALL_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Link(watch::Sender<LinkState>);

pub struct LinkState {
    /// The error says why there is none.
    pub session: Result<Session, String>,
    /// Whether every server has had the time to answer over this session.
    pub surveyed: bool,
    pub roster: Roster,
    /// How many servers they count themselves. Dead ones stay in that count for minutes.
    pub known_servers: usize,
    /// Whether the directories are those of `full` resolvers rather than caches, if that is known.
    pub has_full_resolver: Option<bool>,
    pub listening: Listening,
    /// Whether auth callouts are being answered, or why not.
    pub responder: Result<(), String>,
    /// The latest connection over which they were answered.
    pub responder_connection: Option<(String, u64)>,
}

/// What the servers pass on to the session, of that which nsc and other programs send them.
#[derive(Default)]
pub struct Listening {
    pub for_pushes: bool,
    pub for_packs: bool,
}

impl Link {
    pub fn new(roster: Roster) -> Self {
        Self(watch::Sender::new(LinkState {
            session: Err("not connected to NATS yet".into()),
            surveyed: false,
            known_servers: 0,
            has_full_resolver: None,
            listening: Listening::default(),
            responder: Err("not connected to NATS yet".into()),
            responder_connection: None,
            roster,
        }))
    }

    pub fn read<T>(&self, read: impl FnOnce(&LinkState) -> T) -> T {
        read(&self.0.borrow())
    }

    pub fn update<T>(&self, update: impl FnOnce(&mut LinkState) -> T) -> T {
        let mut result = None;
        self.0.send_modify(|state| result = Some(update(state)));
        result.expect("send_modify runs its closure")
    }

    pub fn changes(&self) -> watch::Receiver<LinkState> {
        self.0.subscribe()
    }

    /// Waits until `ready` gives a value, or until the deadline.
    pub async fn wait<T>(&self, deadline: Instant, mut ready: impl FnMut(&LinkState) -> Option<T>) -> Option<T> {
        let mut changes = self.changes();
        loop {
            if let Some(value) = ready(&changes.borrow_and_update()) {
                return Some(value);
            }
            timeout_at(deadline, changes.changed()).await.ok()?.ok()?;
        }
    }

    /// Notes a new subscription once every present server knows of it. A session that cannot tell is closed.
    pub async fn note_subscription(&self, session: &Session, note: fn(&mut Listening)) {
        if self.hear_from_all(session).await.is_err() {
            session.close();
        }
        self.update(|link| {
            if !session.is_closed() {
                note(&mut link.listening);
            }
        });
    }

    /// A server that answers has had all that the session sent before the call.
    async fn hear_from_all(&self, session: &Session) -> Result<(), NatsError> {
        let (mut replies, mut answered) = (session.inbox(), HashSet::new());
        loop {
            replies.roll_call().await?;
            let call_again = Instant::now() + CALL_AGAIN_AFTER;
            while let Ok(reply) = timeout_at(call_again, replies.next()).await {
                answered.extend(Presence::read(&reply?).map(|presence| presence.id));
                if self.read(|link| link.roster.present(Instant::now()).all(|member| answered.contains(&member.id))) {
                    return Ok(());
                }
            }
        }
    }
}

impl LinkState {
    /// The session, once the roster is complete and at least one server has been inspected over it.
    pub fn usable(&self) -> Result<&Session, Failure> {
        let reason = match &self.session {
            Ok(session) if session.is_closed() => "the connection to NATS was lost".into(),
            Ok(session) if self.surveyed && self.roster.members().any(|member| member.inspected) => return Ok(session),
            Ok(session) => session.explain_silence(),
            Err(reason) => reason.clone(),
        };
        Err(Failure::new(Code::ClusterUnavailable, reason))
    }

    pub fn has_directories(&self) -> bool {
        self.roster.members().any(|member| member.wiring == Wiring::Directory)
    }

    /// Whether nsc would be heard now. Servers with a directory answer its pulls themselves.
    pub fn hears_nsc(&self) -> Result<(), Failure> {
        if self.listening.for_pushes && (self.listening.for_packs || self.has_directories()) {
            return Ok(());
        }
        Err(Failure::new(Code::ClusterUnavailable, "the servers do not pass on nsc's requests yet"))
    }

    /// The present servers that can be asked things.
    pub fn reachable(&self) -> Vec<Member> {
        self.roster.present(Instant::now()).filter(|member| member.inspected).cloned().collect()
    }

    /// Whether a write could be confirmed now. An absent server fails some writes only, and so does not count.
    pub fn writable(&self) -> Result<(), Failure> {
        self.usable()?;
        let mut present = self.roster.present(Instant::now()).peekable();
        present.peek().ok_or_else(|| Failure::new(Code::ClusterUnavailable, "no server answers"))?;
        present.try_for_each(|member| match &member.wiring {
            Wiring::Broken(reason) => Err(Failure::new(Code::ResolverNotWired, format!("{}: {reason}", member.name))),
            _ if member.inspected => Ok(()),
            _ => Err(Failure::new(
                Code::ClusterUnavailable,
                format!("{} has not answered the wiring probe yet", member.name),
            )),
        })
    }
}
