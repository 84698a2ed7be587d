//! The system requests and events that claimward uses.

use std::{collections::HashSet, time::Duration};

use async_nats::{Message, Subscriber};
use futures_util::{
    Stream, StreamExt,
    stream::{BoxStream, select_all},
};
use serde_json::json;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Facts, Loaded, NatsError, PingReply, Replies, RollCall, Session, replies};
use crate::claims::{AccountKey, AccountRef, AccountSeed};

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
pub const SYSTEM_SUBSCRIBE: &[&str] = &[
    "_INBOX.claimward.>",
    LOOKUPS,
    STATISTICS,
    SHUTDOWNS,
    LAME_DUCKS,
    PUSHES,
    OLD_PUSHES,
    NSC_PUSHES,
    PACKS,
    CONNECTS,
    DISCONNECTS,
    AUTH_ERRORS,
];

/// The same without an operator.
pub const CONFIG_MODE_PUBLISH: &[&str] = &[
    "$SYS.REQ.SERVER.*.LEAFZ",
    "$SYS.REQ.SERVER.*.STATSZ",
    "$SYS.REQ.SERVER.*.VARZ",
    "$SYS.REQ.SERVER.*.ACCOUNTZ",
    "$SYS.REQ.SERVER.*.CONNZ",
    "$SYS.REQ.SERVER.*.KICK",
];
pub const CONFIG_MODE_SUBSCRIBE: &[&str] =
    &["_INBOX.claimward.>", STATISTICS, SHUTDOWNS, LAME_DUCKS, DISCONNECTS, AUTH_ERRORS];

/// claimward can do without these three. Clients and leaf nodes are both announced here.
pub const CONNECTS: &str = "$SYS.ACCOUNT.*.CONNECT";
pub const DISCONNECTS: &str = "$SYS.ACCOUNT.*.DISCONNECT";
pub const AUTH_ERRORS: &str = "$SYS.SERVER.*.CLIENT.AUTH.ERR";

/// These two are all that the callout user has to be allowed.
pub const AUTH_REQUESTS: &str = "$SYS.REQ.USER.AUTH";
pub const REPLIES_TO_SERVERS: &str = "$SYS._INBOX.>";

const LOOKUPS: &str = "$SYS.REQ.ACCOUNT.*.CLAIMS.LOOKUP";
const PUSHES: &str = "$SYS.REQ.ACCOUNT.*.CLAIMS.UPDATE";
const OLD_PUSHES: &str = "$SYS.ACCOUNT.*.CLAIMS.UPDATE";
pub const NSC_PUSHES: &str = "$SYS.REQ.CLAIMS.UPDATE";
const LISTS: &str = "$SYS.REQ.CLAIMS.LIST";
const PACKS: &str = "$SYS.REQ.CLAIMS.PACK";
const STATISTICS: &str = "$SYS.SERVER.*.STATSZ";
const SHUTDOWNS: &str = "$SYS.SERVER.*.SHUTDOWN";
const LAME_DUCKS: &str = "$SYS.SERVER.*.LAMEDUCK";

/// For how long after it has asked a server can apply the answer to a lookup. It gives up after 1.9 s.
pub const LOOKUP_WINDOW: Duration = Duration::from_secs(2);

/// A server's system requests can be stuck behind one of its lookups.
const REQUEST_TIMEOUT: Duration = LOOKUP_WINDOW.saturating_add(Duration::from_secs(1));

/// Something that the server with this id announced.
#[derive(Debug, Clone, PartialEq)]
pub enum Announcement {
    Stats(String),
    LameDuck(String),
    Shutdown(String),
}

impl Replies {
    /// Every server answers, also while its other requests are stuck.
    pub async fn roll_call(&self) -> Result<(), NatsError> {
        self.request("$SYS.REQ.SERVER.PING.STATSZ".into(), String::new()).await
    }

    /// The same, to the server that the session is connected to.
    pub async fn ping(&self) -> Result<(), NatsError> {
        self.request(format!("$SYS.REQ.SERVER.{}.STATSZ", self.session().server().server_id), String::new()).await
    }

    /// Every kind of resolver listens on this subject, for the bare JWT.
    pub async fn push(&self, account: AccountKey, jwt: &str) -> Result<(), NatsError> {
        self.request(format!("$SYS.REQ.ACCOUNT.{account}.CLAIMS.UPDATE"), jwt.to_owned()).await
    }
}

impl Session {
    pub async fn departures(&self) -> Result<impl Stream<Item = Announcement> + Unpin + use<>, NatsError> {
        let subscriptions = [self.listen(SHUTDOWNS).await?, self.listen(LAME_DUCKS).await?];
        Ok(select_all(subscriptions).map(|message| match message.subject.ends_with(".SHUTDOWN") {
            true => Announcement::Shutdown(announcer(&message)),
            false => Announcement::LameDuck(announcer(&message)),
        }))
    }

    /// The id of each server that sends its statistics, as each does on joining and every 10 s.
    pub async fn statistics(&self) -> Result<BoxStream<'static, String>, NatsError> {
        Ok(self.listen(STATISTICS).await?.map(|message| announcer(&message)).boxed())
    }

    /// One roll call. No reply lists the servers behind gateways and leaf nodes, so it always lasts `at_least`. While a
    /// server with a route is silent, it lasts `at_most`. `inspect` sees each reply as it comes.
    pub async fn call_roll(
        &self,
        at_least: Duration,
        at_most: Duration,
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<RollCall, NatsError> {
        let (mut replies, mut answers, began_at) = (self.inbox(), RollCall::default(), Instant::now());
        replies.roll_call().await?;
        loop {
            let is_complete = !answers.is_empty() && answers.silent_peers().is_empty();
            let ends_at = began_at + if is_complete { at_least } else { at_most };
            match timeout_at(ends_at, replies.next()).await {
                Ok(reply) if Instant::now() <= ends_at => {
                    let reply = reply?;
                    inspect(&reply);
                    PingReply::read(&reply).into_iter().for_each(|answer| answers.add(answer));
                }
                _ if answers.is_empty() => return Err(NatsError::Timeout),
                _ => return Ok(answers),
            }
        }
    }

    /// What others push straight to the servers. This session's own pushes are not among it.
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
        replies.request(LOOKUPS.replace('*', nobody.as_str()), String::new()).await?;
        self.read_back(server, nobody).await?;
        match timeout(REQUEST_TIMEOUT / 30, replies.next()).await {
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
        replies.request(subject, String::new()).await?;
        let mut gathered = vec![timeout(REQUEST_TIMEOUT, replies.next()).await.map_err(|_| NatsError::Timeout)??];
        while gathered.len() < expected
            && let Ok(reply) = timeout(REQUEST_TIMEOUT / 4, replies.next()).await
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
        match self.request_server(server, "STATSZ", String::new()).await {
            Err(NatsError::NoResponders) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    pub async fn facts(&self, server: &str) -> Result<Facts, NatsError> {
        let facts = Facts::read(&self.request_server(server, "VARZ", String::new()).await?)?;
        Ok(Facts { is_in_config_mode: !self.has_operator(), ..facts })
    }

    /// Makes the server ask its resolver for the account, unless it has loaded it.
    pub async fn load(&self, server: &str, account: AccountKey) -> Result<(), NatsError> {
        replies::data(&self.request_server(server, "CONNZ", json!({"acc": account, "limit": 1}).to_string()).await?)
            .map(drop)
    }

    /// Does not make the server load the account.
    pub async fn read_back(&self, server: &str, account: impl Into<AccountRef>) -> Result<Option<Loaded>, NatsError> {
        Loaded::read(&self.request_server(server, "ACCOUNTZ", json!({"account": account.into()}).to_string()).await?)
    }

    pub async fn loaded_accounts(&self, server: &str) -> Result<Vec<AccountKey>, NatsError> {
        Ok(self.accounts_on(server).await?.iter().filter_map(AccountRef::key).collect())
    }

    pub(super) async fn accounts_on(&self, server: &str) -> Result<Vec<AccountRef>, NatsError> {
        let data = replies::data(&self.request_server(server, "ACCOUNTZ", String::new()).await?)?;
        let accounts =
            data["accounts"].as_array().ok_or_else(|| NatsError::BadReply("an ACCOUNTZ without accounts".into()))?;
        Ok(accounts.iter().filter_map(|name| self.account_named(name.as_str())).collect())
    }

    /// The answer says "initiated" whatever comes of it, so check with [`Self::stream_count`].
    pub async fn purge_streams(&self, account: AccountKey) -> Result<(), NatsError> {
        replies::without_error(
            &self.request(format!("$JS.API.ACCOUNT.PURGE.{account}"), String::new(), REQUEST_TIMEOUT).await?,
        )
        .map(drop)
    }

    pub async fn stream_count(&self, server: &str, account: AccountKey) -> Result<usize, NatsError> {
        let options = json!({"account": account, "accounts": true, "streams": true});
        let data = replies::data(&self.request_server(server, "JSZ", options.to_string()).await?)?;
        let details =
            data["account_details"].as_array().into_iter().flatten().filter(|detail| detail["id"] == account.as_str());
        Ok(details.filter_map(|detail| detail["stream_detail"].as_array()).map(Vec::len).sum())
    }

    pub(super) async fn request_server(
        &self,
        server: &str,
        endpoint: &str,
        body: String,
    ) -> Result<bytes::Bytes, NatsError> {
        self.request(format!("$SYS.REQ.SERVER.{server}.{endpoint}"), body, REQUEST_TIMEOUT).await
    }
}

/// The curve key of the server that has sealed a callout request.
pub fn sender_xkey(request: &Message) -> Option<&str> {
    Some(request.headers.as_ref()?.get("Nats-Server-Xkey")?.as_str())
}

fn announcer(message: &Message) -> String {
    message.subject.split('.').nth(2).unwrap_or_default().to_owned()
}
