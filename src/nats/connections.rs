//! Finding and closing clients' connections.

use std::borrow::Cow;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{CONNECTS, Filter, Loaded, NatsError, Session, replies};
use crate::{
    claims::{AccountKey, AccountRef, FAR_FUTURE, ShareTerms, ShownUser, UserKey},
    model::OpenConnection,
};

const PAGE: usize = 512;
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
    pub async fn connections(
        &self,
        server: &str,
        account: impl Into<AccountRef>,
    ) -> Result<Vec<OpenConnection>, NatsError> {
        self.list(server, Filter { account: Some(account.into()), shown_as: None }).all().await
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
            Some(jwt) => ShownUser::read(jwt).is_some_and(|user| user.issued_at > Some(FAR_FUTURE)),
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
    let user = ShownUser::read(&jwt).filter(|user| user.issued_at > Some(FAR_FUTURE))?;
    Some((acc.parse().ok()?, user.key))
}
