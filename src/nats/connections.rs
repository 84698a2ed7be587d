//! Finding and closing clients' connections.

use std::{collections::HashSet, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{NatsError, Session, replies};
use crate::claims::AccountKey;

const PAGE: usize = 512;
const KICKS_AT_ONCE: usize = 32;

impl Session {
    /// Also closes a connection whose login is still being answered. One that has gone is no error.
    pub async fn kick(&self, server: &str, client: u64) -> Result<(), NatsError> {
        match replies::without_error(&self.ask_server(server, "KICK", json!({"cid": client}).to_string()).await?) {
            Err(NatsError::Answered(error)) if error.contains("no such client") => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub async fn is_open(&self, server: &str, client: u64) -> Result<bool, NatsError> {
        let page = replies::data(&self.ask_server(server, "CONNZ", json!({"cid": client}).to_string()).await?)?;
        Ok(page["connections"].as_array().is_some_and(|connections| !connections.is_empty()))
    }

    /// Closes an account's connections that exist now and are at least `min_age` old, or only those with a user name.
    /// Says how many there were. Without the account, 2.10 would not list leaf nodes.
    pub async fn kick_all(
        &self,
        server: &str,
        account: AccountKey,
        name: Option<&str>,
        min_age: Duration,
    ) -> Result<usize, NatsError> {
        // Asking for an account's connections would make the server load it.
        if self.read_back(server, account).await?.is_none() {
            return Ok(0);
        }
        let options = json!({"acc": account, "user": name, "sort": "cid", "limit": PAGE});
        // Ids rise, so the oldest come first, and clients that reconnect meanwhile cannot keep this going.
        let (mut kicked, mut at_first) = (HashSet::new(), None);
        loop {
            let page = replies::data(&self.ask_server(server, "CONNZ", options.to_string()).await?)?;
            let unreadable = || NatsError::Answered("a CONNZ that cannot be read".into());
            let total = *at_first.get_or_insert(page["total"].as_u64().ok_or_else(unreadable)? as usize);
            let listed = page["connections"].as_array().map_or(&[][..], Vec::as_slice);
            let old = listed
                .iter()
                .filter(|connection| age(&page["now"], &connection["start"]).is_none_or(|age| age >= min_age));
            let ids = old
                .map(|connection| connection["cid"].as_u64().ok_or_else(unreadable))
                .collect::<Result<Vec<_>, _>>()?;
            let is_last = ids.len() < PAGE;
            let fresh: Vec<u64> = ids.into_iter().filter(|&id| kicked.insert(id)).collect();
            stream::iter(fresh).map(Ok).try_for_each_concurrent(KICKS_AT_ONCE, |id| self.kick(server, id)).await?;
            if is_last || kicked.len() >= total {
                return Ok(kicked.len());
            }
        }
    }
}

/// By the server's own clock, which may differ from ours.
fn age(now: &Value, start: &Value) -> Option<Duration> {
    let time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
    time(now)?.duration_since(time(start)?).try_into().ok()
}
