//! The system requests and events that claimward uses.

use std::{collections::HashSet, time::Duration};

use async_nats::{Message, Subscriber};
use futures_util::{Stream, StreamExt, stream::select_all};
use serde_json::json;
use tokio::time::timeout;

use super::{Facts, Loaded, NatsError, Replies, Session, replies};
use crate::claims::{AccountKey, AccountSeed};

/// All that the system user has to be allowed.
pub const SYSTEM_PUBLISH: &[&str] = &[
    PUSHES,
    LOOKUPS,
    LISTS,
    "$SYS.REQ.SERVER.*.STATSZ",
    "$SYS.REQ.SERVER.*.VARZ",
    "$SYS.REQ.SERVER.*.ACCOUNTZ",
    "$SYS.REQ.SERVER.*.CONNZ",
    "$SYS.REQ.SERVER.*.JSZ",
    "$JS.API.ACCOUNT.PURGE.*",
    "$SYS.REQ.SERVER.*.KICK",
    REPLIES_TO_SERVERS,
    // Replies to nsc.
    "_INBOX.>",
];
pub const SYSTEM_SUBSCRIBE: &[&str] =
    &["_INBOX.claimward.>", LOOKUPS, HEARTBEATS, SHUTDOWNS, LAME_DUCKS, PUSHES, OLD_PUSHES, NSC_PUSHES, PACKS];

/// These two are all that the callout user has to be allowed.
pub const AUTH_REQUESTS: &str = "$SYS.REQ.USER.AUTH";
pub const REPLIES_TO_SERVERS: &str = "$SYS._INBOX.>";

const LOOKUPS: &str = "$SYS.REQ.ACCOUNT.*.CLAIMS.LOOKUP";
const PUSHES: &str = "$SYS.REQ.ACCOUNT.*.CLAIMS.UPDATE";
const OLD_PUSHES: &str = "$SYS.ACCOUNT.*.CLAIMS.UPDATE";
pub const NSC_PUSHES: &str = "$SYS.REQ.CLAIMS.UPDATE";
const LISTS: &str = "$SYS.REQ.CLAIMS.LIST";
const PACKS: &str = "$SYS.REQ.CLAIMS.PACK";
const HEARTBEATS: &str = "$SYS.SERVER.*.STATSZ";
const SHUTDOWNS: &str = "$SYS.SERVER.*.SHUTDOWN";
const LAME_DUCKS: &str = "$SYS.SERVER.*.LAMEDUCK";

/// A server's system requests can be stuck behind one of its lookups, which gives up after 1.9 s.
const PATIENCE: Duration = Duration::from_secs(3);

/// Something that the server with this id announced.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Heartbeat(String),
    LameDuck(String),
    Shutdown(String),
}

impl Replies {
    /// Every server answers, also while its other requests are stuck.
    pub async fn roll_call(&self) -> Result<(), NatsError> {
        self.ask("$SYS.REQ.SERVER.PING.STATSZ".into(), String::new()).await
    }

    /// Every kind of resolver listens on this subject, for the bare JWT.
    pub async fn push(&self, account: AccountKey, jwt: &str) -> Result<(), NatsError> {
        self.ask(format!("$SYS.REQ.ACCOUNT.{account}.CLAIMS.UPDATE"), jwt.to_owned()).await
    }
}

impl Session {
    pub async fn events(&self) -> Result<impl Stream<Item = Event> + Unpin + use<>, NatsError> {
        let subscriptions =
            [self.listen(HEARTBEATS).await?, self.listen(SHUTDOWNS).await?, self.listen(LAME_DUCKS).await?];
        Ok(select_all(subscriptions).map(|message: Message| {
            let id = message.subject.split('.').nth(2).unwrap_or_default().to_owned();
            match message.subject.rsplit('.').next() {
                Some("SHUTDOWN") => Event::Shutdown(id),
                Some("LAMEDUCK") => Event::LameDuck(id),
                _ => Event::Heartbeat(id),
            }
        }))
    }

    /// What others push straight to the servers. Our own pushes are not among it, and one replica gets each of nsc's.
    pub async fn direct_pushes(&self) -> Result<impl Stream<Item = Message> + Unpin + use<>, NatsError> {
        Ok(select_all([
            self.listen(PUSHES).await?,
            self.listen(OLD_PUSHES).await?,
            self.queue_subscribe(NSC_PUSHES, "claimward").await?,
        ]))
    }

    /// In the queue group in which `full` resolvers answer.
    pub async fn pack_requests(&self) -> Result<Subscriber, NatsError> {
        self.queue_subscribe(PACKS, "responder").await
    }

    /// In a queue group, so that each request has one responder.
    pub async fn auth_requests(&self) -> Result<Subscriber, NatsError> {
        self.queue_subscribe(AUTH_REQUESTS, "claimward").await
    }

    /// Only `full` resolvers answer a lookup. Replicas listen for it too, so silence is told from slowness by a later
    /// request to a server with a directory.
    pub async fn has_full_resolver(&self, server: &str) -> Result<bool, NatsError> {
        let (nobody, mut replies) = (AccountSeed::generate().public(), self.inbox());
        replies.ask(LOOKUPS.replace('*', nobody.as_str()), String::new()).await?;
        self.read_back(server, nobody).await?;
        match timeout(PATIENCE / 30, replies.next()).await {
            Ok(Err(NatsError::NoResponders)) | Err(_) => Ok(false),
            Ok(file) => file.map(|_| true),
        }
    }

    /// The account's file in each of that many directories. It is empty where there is none.
    pub async fn stored_jwts(&self, account: AccountKey, servers: usize) -> Result<Vec<String>, NatsError> {
        let files = self.gather(LOOKUPS.replace('*', account.as_str()), servers).await?;
        Ok(files.iter().map(|file| String::from_utf8_lossy(file).trim().to_owned()).collect())
    }

    /// The accounts in any of that many directories, and how many of them answered.
    pub async fn stored_accounts(&self, servers: usize) -> Result<(HashSet<AccountKey>, usize), NatsError> {
        let (mut accounts, lists) = (HashSet::new(), self.gather(LISTS.into(), servers).await?);
        for reply in &lists {
            let list = replies::without_error(reply)?;
            accounts.extend(
                list["data"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|key| key.as_str()?.parse::<AccountKey>().ok()),
            );
        }
        Ok((accounts, lists.len()))
    }

    /// Up to `expected` replies, and at least one. The rest get less time, as a server may have just gone.
    async fn gather(&self, subject: String, expected: usize) -> Result<Vec<bytes::Bytes>, NatsError> {
        let mut replies = self.inbox();
        replies.ask(subject, String::new()).await?;
        let mut gathered = vec![timeout(PATIENCE, replies.next()).await.map_err(|_| NatsError::Timeout)??];
        while gathered.len() < expected
            && let Ok(reply) = timeout(PATIENCE / 4, replies.next()).await
        {
            gathered.push(reply?);
        }
        Ok(gathered)
    }

    pub async fn lookups(&self) -> Result<Subscriber, NatsError> {
        self.listen(LOOKUPS).await
    }

    /// Whether the server with this id is on the same system network.
    pub async fn reaches(&self, server: &str) -> Result<bool, NatsError> {
        match self.ask_server(server, "STATSZ", String::new()).await {
            Err(NatsError::NoResponders) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    pub async fn facts(&self, server: &str) -> Result<Facts, NatsError> {
        Facts::read(&self.ask_server(server, "VARZ", String::new()).await?)
    }

    /// Makes the server ask its resolver for the account, unless it has loaded it.
    pub async fn load(&self, server: &str, account: AccountKey) -> Result<(), NatsError> {
        replies::data(&self.ask_server(server, "CONNZ", json!({"acc": account, "limit": 1}).to_string()).await?)
            .map(drop)
    }

    /// Does not make the server load the account.
    pub async fn read_back(&self, server: &str, account: AccountKey) -> Result<Option<Loaded>, NatsError> {
        Loaded::read(&self.ask_server(server, "ACCOUNTZ", json!({"account": account}).to_string()).await?)
    }

    pub async fn loaded_accounts(&self, server: &str) -> Result<Vec<AccountKey>, NatsError> {
        let data = replies::data(&self.ask_server(server, "ACCOUNTZ", String::new()).await?)?;
        let accounts =
            data["accounts"].as_array().ok_or_else(|| NatsError::Answered("an ACCOUNTZ without accounts".into()))?;
        // The global account, `$G`, has no key.
        Ok(accounts.iter().filter_map(|key| key.as_str()?.parse().ok()).collect())
    }

    /// The answer says "initiated" whatever comes of it, so check with [`Self::stream_count`].
    pub async fn purge_streams(&self, account: AccountKey) -> Result<(), NatsError> {
        replies::without_error(
            &self.request(format!("$JS.API.ACCOUNT.PURGE.{account}"), String::new(), PATIENCE).await?,
        )
        .map(drop)
    }

    pub async fn stream_count(&self, server: &str, account: AccountKey) -> Result<usize, NatsError> {
        let options = json!({"account": account, "accounts": true, "streams": true});
        let data = replies::data(&self.ask_server(server, "JSZ", options.to_string()).await?)?;
        let details =
            data["account_details"].as_array().into_iter().flatten().filter(|detail| detail["id"] == account.as_str());
        Ok(details.filter_map(|detail| detail["stream_detail"].as_array()).map(Vec::len).sum())
    }

    pub(super) async fn ask_server(
        &self,
        server: &str,
        endpoint: &str,
        body: String,
    ) -> Result<bytes::Bytes, NatsError> {
        self.request(format!("$SYS.REQ.SERVER.{server}.{endpoint}"), body, PATIENCE).await
    }
}
