//! Finding and closing clients' connections.

use std::{borrow::Cow, collections::HashSet, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{CONNECTS, Loaded, NatsError, Session, replies};
use crate::{
    claims::{AccountKey, FAR_FUTURE, ShareTerms, UserKey, shown_issue_time, shown_user},
    model::{OpenConnection, parse_rfc3339},
};

const PAGE: usize = 512;
const OVERLAP: usize = 32;
const KICKS_AT_ONCE: usize = 32;

impl Session {
    /// Also closes a connection whose login is still being answered. One that has gone is no error.
    pub async fn kick(&self, server: &str, client: u64) -> Result<(), NatsError> {
        match replies::without_error(&self.request_server(server, "KICK", json!({"cid": client}).to_string()).await?) {
            Err(NatsError::NoSuchClient(_)) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub async fn kick_each(&self, server: &str, clients: Vec<u64>) -> Result<(), NatsError> {
        stream::iter(clients).map(Ok).try_for_each_concurrent(KICKS_AT_ONCE, |id| self.kick(server, id)).await
    }

    /// An account's clients and leaf nodes, oldest first. It lacks none that is open all the while.
    pub async fn connections(&self, server: &str, account: AccountKey) -> Result<Vec<OpenConnection>, NatsError> {
        // Asking for an account's connections would make the server load it.
        if self.read_back(server, account).await?.is_none() {
            return Ok(Vec::new());
        }
        let (mut all, mut offset) = (Vec::<OpenConnection>::new(), 0);
        loop {
            let options = json!({"acc": account, "auth": true, "sort": "cid", "offset": offset, "limit": PAGE});
            let page = replies::data(&self.request_server(server, "CONNZ", options.to_string()).await?)?;
            let listed = page["connections"].as_array().into_iter().flatten().map(|one| connection(account, one));
            let listed: Vec<OpenConnection> = listed.collect::<Option<_>>().ok_or_else(unreadable)?;
            // Pages overlap, as each connection that closes moves the later ones forward. Too many leave a gap.
            let last_seen = all.last().map(|last| last.id);
            if offset > 0 && listed.first().is_none_or(|first| Some(first.id) > last_seen) {
                offset -= PAGE - OVERLAP;
                continue;
            }
            let is_last = listed.len() < PAGE;
            all.extend(listed.into_iter().filter(|one| Some(one.id) > last_seen));
            if is_last {
                return Ok(all);
            }
            offset += PAGE - OVERLAP;
        }
    }

    /// Whether the server has loaded the account without all of its imports, or cannot tell.
    pub async fn has_refused_imports(&self, server: &str, account: AccountKey) -> Result<bool, NatsError> {
        let reply = self.request_server(server, "ACCOUNTZ", json!({"account": account}).to_string()).await?;
        Ok(match Loaded::read(&reply)? {
            None => false,
            Some(Loaded::Opaque) => true,
            Some(Loaded::Shown { .. }) => replies::data(&reply)?["account_detail"]["complete"] != true,
        })
    }

    /// Whether the importer, as the server has loaded it, has a valid import for the share. `None` if it cannot tell.
    pub async fn has_valid_import(&self, server: &str, share: &ShareTerms) -> Result<Option<bool>, NatsError> {
        self.load(server, share.to).await?;
        let reply = self.request_server(server, "ACCOUNTZ", json!({"account": share.to}).to_string()).await?;
        let is_it = |import: &Value| {
            // A server numbers the `*` of a renamed service.
            let tokens = import["subject"].as_str().unwrap_or_default().split('.');
            let is_same = |(shown, shared): (&str, &str)| shown == shared || (shared == "*" && shown.starts_with('$'));
            import["account"] == share.from.as_str()
                && import["type"] == json!(share.kind)
                && tokens.clone().count() == share.subject.split('.').count()
                && tokens.zip(share.subject.split('.')).all(is_same)
        };
        Ok(match Loaded::read(&reply)? {
            None => Some(false),
            Some(Loaded::Opaque) => None,
            Some(Loaded::Shown { .. }) => {
                let imports = replies::data(&reply)?["account_detail"]["imports"].take();
                Some(imports.as_array().into_iter().flatten().any(|import| is_it(import) && import["invalid"] == false))
            }
        })
    }

    /// Whether the server has seen a JWT of this user that is dated past the year 9999, as when its `iat` is in
    /// milliseconds. Where it shows no JWT, a connection that has outlived the user's revocation says so.
    pub async fn has_far_dated(&self, server: &str, account: AccountKey, user: UserKey) -> Result<bool, NatsError> {
        const OPEN_AND_CLOSED: u8 = 2;
        let options = json!({"user": user, "state": OPEN_AND_CLOSED, "auth": true, "limit": PAGE});
        let page = replies::data(&self.request_server(server, "CONNZ", options.to_string()).await?)?;
        Ok(page["connections"].as_array().into_iter().flatten().any(|one| match one["jwt"].as_str() {
            Some(jwt) => shown_issue_time(jwt) > Some(FAR_FUTURE),
            None => one["stop"].is_null() && one["account"] == account.as_str(),
        }))
    }

    /// The users that connect from now on with a JWT that is dated past the year 9999. One replica gets each.
    pub async fn far_dated_logins(&self) -> Result<impl Stream<Item = (AccountKey, UserKey)> + use<>, NatsError> {
        let events = self.queue_subscribe(CONNECTS, "claimward").await?;
        Ok(events.filter_map(|event| std::future::ready(far_dated_login(&event.payload))))
    }

    pub async fn is_open(&self, server: &str, client: u64) -> Result<bool, NatsError> {
        let page = replies::data(&self.request_server(server, "CONNZ", json!({"cid": client}).to_string()).await?)?;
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
            let page = replies::data(&self.request_server(server, "CONNZ", options.to_string()).await?)?;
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
            self.kick_each(server, fresh).await?;
            if is_last || kicked.len() >= total {
                return Ok(kicked.len());
            }
        }
    }
}

fn connection(account: AccountKey, listed: &Value) -> Option<OpenConnection> {
    let (key, has_permissions) = listed["jwt"].as_str().and_then(shown_user).unzip();
    Some(OpenConnection {
        id: listed["cid"].as_u64()?,
        account,
        is_leaf: listed["kind"] == "Leafnode",
        started: parse_rfc3339(listed["start"].as_str()?)?,
        has_permissions,
        issued_at: listed["jwt"].as_str().and_then(shown_issue_time),
        key: key.or_else(|| listed["authorized_user"].as_str()?.parse().ok()),
        signing_key: listed["issuer_key"].as_str().and_then(|key| key.parse().ok()),
    })
}

/// Goes by the JWT, which an event has of a bearer too. The user's name in it is whatever the client has sent.
fn far_dated_login(event: &[u8]) -> Option<(AccountKey, UserKey)> {
    #[derive(Deserialize)]
    struct Event<'a> {
        #[serde(borrow)]
        client: Client<'a>,
    }
    #[derive(Deserialize)]
    struct Client<'a> {
        acc: &'a str,
        #[serde(borrow)]
        jwt: Cow<'a, str>,
    }
    // A client that came through a callout has no JWT.
    let Client { acc, jwt } = serde_json::from_slice::<Event>(event).ok()?.client;
    shown_issue_time(&jwt).filter(|&time| time > FAR_FUTURE)?;
    Some((acc.parse().ok()?, shown_user(&jwt)?.0))
}

fn unreadable() -> NatsError {
    NatsError::BadReply("a CONNZ that cannot be read".into())
}

/// By the server's own clock, which may differ from ours.
fn age(now: &Value, start: &Value) -> Option<Duration> {
    let time = |value: &Value| parse_rfc3339(value.as_str()?);
    (time(now)? - time(start)?).try_into().ok()
}
