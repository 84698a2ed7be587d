//! Lookups over NATS: from `full` and `cache` resolvers, and from nsc.

use async_nats::Subscriber;
use bytes::Bytes;
use futures_util::StreamExt;

use super::{Answer, LookupService, Via};
use crate::nats::{Session, is_from_claimward};

const MAX_PEERS: usize = 256;

/// Runs until the session ends.
pub async fn answer_lookups(lookup: &LookupService, session: &Session, requests: Subscriber) {
    let mut requests = std::pin::pin!(requests.take_until(session.closed()));
    while let Some(request) = requests.next().await {
        let Some(key) = request.subject.split('.').nth(3).and_then(|key| key.parse().ok()) else { continue };
        // The lease holder asks what the servers' directories have.
        let Some(link) = lookup.link.as_ref().filter(|_| !is_from_claimward(&request)) else { continue };
        // A server takes one empty reply for each of its peers as "not found".
        let (peers, no_peer_answers) = link.read(|link| {
            let peers = link.roster.members().count().max(link.roster.known_servers).clamp(1, MAX_PEERS) - 1;
            let all_inspected = link.roster.members().all(|member| member.inspected);
            (
                peers,
                peers == 0
                    || link.roster.has_full_resolver == Some(false)
                    || (all_inspected && !link.has_directories()),
            )
        });
        let replies = match lookup.look_up(key, Via::Nats) {
            // The first answer counts, so it is left to a replica that has caught up.
            Ok(Answer::Jwt(_)) if lookup.log.is_behind_another() => Vec::new(),
            Ok(Answer::Jwt(jwt)) => vec![Bytes::from(jwt)],
            Ok(Answer::Probe) => vec![Bytes::new(); peers.max(1)],
            Ok(Answer::Unknown) if no_peer_answers => vec![Bytes::new(); peers.max(1)],
            // An empty reply of ours would count against a peer that has the account.
            Ok(Answer::Unknown | Answer::Unsure) | Err(_) => Vec::new(),
        };
        for reply in replies {
            if let Err(error) = session.reply(&request, reply).await {
                tracing::warn!(account = %key, %error, "a lookup could not be answered");
            }
        }
    }
}
