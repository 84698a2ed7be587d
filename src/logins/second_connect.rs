//! Denies a connection that logs in again with subscriptions, which older servers would let it keep.
//!
//! It would be renamed, so ending its first login would not find it. Before its first login it can have none.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::{
    claims::{AccountKey, AuthRequest},
    delivery::Cluster,
    model::{Denial, Reason},
    nats::{Filter, NatsError, Session},
};

/// By server id. Logins that wait at the same time share one request, so a crowd costs the server little.
#[derive(Default)]
pub(super) struct SecondConnects(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Listing>>>>>);

struct Listing {
    asked_at: Instant,
    subscribers: Result<Option<HashSet<u64>>, NatsError>,
}

impl SecondConnects {
    pub async fn refuse(&self, cluster: &Cluster, request: &AuthRequest, deadline: Instant) -> Result<(), Denial> {
        let unknown = |cause: &dyn std::fmt::Display| {
            Reason::Internal.because(format!("its server did not say whether it has logged in before: {cause}"))
        };
        let callout = cluster.settings().config.callout_account();
        let session = cluster.link.wait(deadline, |link| link.session.clone().ok().filter(|open| !open.is_closed()));
        let session = session.await.ok_or_else(|| unknown(&"there is no system connection"))?;
        match timeout_at(deadline, self.is_fresh(&session, callout, request)).await.unwrap_or(Err(NatsError::Timeout)) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Reason::InvalidRequest.because("it may have subscriptions from an earlier login")),
            Err(error) => Err(unknown(&error)),
        }
    }

    async fn is_fresh(
        &self,
        session: &Session,
        callout: Option<AccountKey>,
        request: &AuthRequest,
    ) -> Result<bool, NatsError> {
        // Without an operator, a connection waits in the account that it is in.
        let callout = match callout {
            Some(account) => account,
            None if request.is_leaf_node() => {
                let open = session.list(&request.server, Filter::default()).all().await?;
                return Ok(open.iter().all(|one| one.id != request.client));
            }
            None => return session.has_no_subscriptions(&request.server, request.client).await,
        };
        let (needed_from, shared) = (Instant::now(), self.listing_of(&request.server));
        let mut latest = shared.lock().await;
        // An earlier listing may be from before this connection's CONNECT.
        let listing = match &*latest {
            Some(listing) if listing.asked_at > needed_from => listing,
            _ => {
                let asked_at = Instant::now();
                let subscribers = session.subscribers_in(&request.server, callout).await;
                latest.insert(Listing { asked_at, subscribers })
            }
        };
        if let Some(subscribers) = listing.subscribers.as_ref().map_err(NatsError::clone)? {
            return Ok(!subscribers.contains(&request.client));
        }
        drop(latest);
        session.has_no_subscriptions(&request.server, request.client).await
    }

    fn listing_of(&self, server: &str) -> Arc<tokio::sync::Mutex<Option<Listing>>> {
        let mut servers = self.0.lock();
        servers.retain(|_, listing| Arc::strong_count(listing) > 1);
        servers.entry(server.to_owned()).or_default().clone()
    }
}
