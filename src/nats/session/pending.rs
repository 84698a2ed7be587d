//! What a server says about connections whose logins are being answered.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{NatsError, Session};
use crate::{claims::AccountKey, nats::replies};

/// Usually only the replicas' responders have subscriptions in the callout account.
const MAX_SUBSCRIBERS: usize = 32;

impl Session {
    /// The connections in the callout account that have subscriptions, or `None` if there are too many to list.
    /// Clients and leaf nodes are in that account while they wait for an answer.
    pub async fn subscribers_in(&self, server: &str, callout: AccountKey) -> Result<Option<HashSet<u64>>, NatsError> {
        let options = json!({"acc": callout, "sort": "subs", "limit": MAX_SUBSCRIBERS});
        let listed = self.subscription_counts(server, options).await?;
        let subscribers: HashSet<u64> = listed.iter().filter(|(_, count)| *count > 0).map(|&(id, _)| id).collect();
        Ok((subscribers.len() < MAX_SUBSCRIBERS).then_some(subscribers))
    }

    /// False also if the server does not list it, as 2.10 does not list a leaf node by its id.
    pub async fn has_no_subscriptions(&self, server: &str, client: u64) -> Result<bool, NatsError> {
        Ok(self.subscription_counts(server, json!({"cid": client})).await? == [(client, 0)])
    }

    async fn subscription_counts(&self, server: &str, options: Value) -> Result<Vec<(u64, u64)>, NatsError> {
        let page = replies::data(&self.request_server(server, "CONNZ", options.to_string()).await?)?;
        let count = |connection: &Value| connection["cid"].as_u64().zip(connection["subscriptions"].as_u64());
        let counts = page["connections"].as_array().and_then(|listed| listed.iter().map(count).collect());
        counts.ok_or_else(|| NatsError::BadReply("a CONNZ that cannot be read".into()))
    }
}
