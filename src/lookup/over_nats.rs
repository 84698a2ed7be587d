//! Lookups that `full` and `cache` resolvers send over NATS.

use async_nats::Subscriber;
use bytes::Bytes;
use futures_util::StreamExt;

use super::{Answer, Desk, Via};
use crate::nats::Session;

/// Runs until the session ends.
pub async fn answer_lookups(desk: &Desk, session: &Session, requests: Subscriber) {
    let mut requests = std::pin::pin!(requests.take_until(session.closed()));
    while let Some(request) = requests.next().await {
        let Some(key) = request.subject.split('.').nth(3).and_then(|key| key.parse().ok()) else { continue };
        // A server takes one empty reply for each of its peers as "not found".
        let peers = desk.link.read(|link| link.roster.members().count().saturating_sub(1));
        let replies = match desk.look_up(key, Via::Nats) {
            Ok(Answer::Jwt(jwt)) => vec![Bytes::from(jwt)],
            Ok(Answer::Probe) => vec![Bytes::new(); peers.max(1)],
            Ok(Answer::Unknown) if peers == 0 => vec![Bytes::new()],
            // An empty reply of ours would count against a peer that has the account.
            Ok(Answer::Unknown) | Err(_) => Vec::new(),
        };
        for reply in replies {
            if let Err(error) = session.reply(&request, reply).await {
                tracing::warn!(account = %key, %error, "a lookup could not be answered");
            }
        }
    }
}
