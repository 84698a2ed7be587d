//! Lists a server's connections page by page, while they come and go.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use time::OffsetDateTime;
use tokio::time::{Instant, sleep};

use super::{NatsError, Session, is_at_least, replies};
use crate::{
    claims::{AccountRef, ConnectionType, ShownUser},
    model::{OpenConnection, parse_rfc3339},
};

/// A server goes through all of its connections for each page, so pages are large.
const PAGE: usize = 2048;
const LONGEST_LOGIN: Duration = Duration::from_secs(60);
/// The servers' default. A login that takes longer is taken for one that has skipped the callout.
const USUAL_LOGIN: Duration = Duration::from_secs(2);
const OVERLAP: usize = 32;
const ACCOUNTS_AT_ONCE: usize = 16;

#[derive(Clone, Copy, Default)]
pub struct Filter<'a> {
    pub account: Option<AccountRef>,
    pub shown_as: Option<&'a str>,
}

/// A connection's id, and about where it stands in its server's list.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cursor {
    pub id: u64,
    pub offset: usize,
}

pub type Page = Vec<(Cursor, OpenConnection)>;

/// The clients and leaf nodes that have logged in to an account, oldest first. It lacks none that is open all the while.
pub struct Listing<'a> {
    session: &'a Session,
    server: &'a str,
    filter: Filter<'a>,
    last: Cursor,
    /// The server's time at the first page, and how many of the connections that it had then may be left.
    first: Option<(OffsetDateTime, usize)>,
    is_done: bool,
    /// Those that were left out, as they may still be logging in.
    undecided: Vec<OpenConnection>,
}

impl Session {
    pub fn list<'a>(&'a self, server: &'a str, filter: Filter<'a>) -> Listing<'a> {
        Listing {
            session: self,
            server,
            filter,
            last: Cursor::default(),
            first: None,
            is_done: false,
            undecided: Vec::new(),
        }
    }

    /// Those that have come in without the callout. An idle one looks like a login under way, so it is watched for a while.
    pub async fn static_connections(&self, server: &str, filter: Filter<'_>) -> Result<Vec<OpenConnection>, NatsError> {
        let (until, mut watched) = (Instant::now() + USUAL_LOGIN, None::<BTreeSet<u64>>);
        loop {
            let (mut listing, mut found) = (self.list(server, filter), Vec::new());
            while let Some(page) = listing.next_page().await? {
                found.extend(page.into_iter().map(|(_, one)| one).filter(|one| one.is_static));
            }
            let watched = watched.get_or_insert_with(|| listing.undecided.iter().map(|one| one.id).collect());
            listing.undecided.retain(|one| watched.contains(&one.id));
            if listing.undecided.is_empty() || Instant::now() >= until {
                return Ok([found, listing.undecided].concat());
            }
            sleep(USUAL_LOGIN / 20).await;
        }
    }
}

impl Listing<'_> {
    pub fn after(self, last: Cursor) -> Self {
        Self { last, ..self }
    }

    pub async fn all(mut self) -> Result<Vec<OpenConnection>, NatsError> {
        let mut all = Vec::new();
        while let Some(page) = self.next_page().await? {
            all.extend(page.into_iter().map(|(_, connection)| connection));
        }
        Ok(all)
    }

    pub async fn next_page(&mut self) -> Result<Option<Page>, NatsError> {
        match self.filter.account {
            _ if self.is_done => Ok(None),
            _ if self.first.is_some() => self.request_page().await.map(Some),
            // Asking for an account's connections would make the server load it.
            Some(account) if self.session.read_back(self.server, account).await?.is_none() => Ok(None),
            None if self.hides_leaf_nodes().await? => self.account_by_account().await.map(Some),
            _ => self.request_page().await.map(Some),
        }
    }

    /// Older servers list a leaf node only when they are asked for its account.
    async fn hides_leaf_nodes(&self) -> Result<bool, NatsError> {
        let varz = replies::data(&self.session.request_server(self.server, "VARZ", String::new()).await?)?;
        Ok(varz["leafnodes"] != 0 && !is_at_least(varz["version"].as_str().unwrap_or_default(), &[2, 11, 8]))
    }

    async fn account_by_account(&mut self) -> Result<Page, NatsError> {
        let (session, server, filter, after) = (self.session, self.server, self.filter, self.last.id);
        let of = |account| async move {
            let (mut listing, mut all) =
                (session.list(server, Filter { account: Some(account), ..filter }), Vec::new());
            while !listing.is_done {
                all.extend(listing.request_page().await?.into_iter().filter(|(cursor, _)| cursor.id > after));
            }
            Ok::<_, NatsError>((all, listing.undecided))
        };
        let lists = stream::iter(session.accounts_on(server).await?).map(of).buffer_unordered(ACCOUNTS_AT_ONCE);
        let (pages, undecided): (Vec<Page>, Vec<_>) = lists.try_collect().await?;
        let mut all = pages.concat();
        self.undecided = undecided.concat();
        all.sort_by_key(|(cursor, _)| cursor.id);
        self.is_done = true;
        Ok(all)
    }

    async fn request_page(&mut self) -> Result<Page, NatsError> {
        let (Filter { account, shown_as }, mut offset) = (self.filter, self.last.offset.saturating_sub(OVERLAP));
        let reply = loop {
            let options =
                json!({"acc": account, "user": shown_as, "auth": true, "sort": "cid", "offset": offset, "limit": PAGE});
            let reply = replies::data(&self.session.request_server(self.server, "CONNZ", options.to_string()).await?)?;
            // Pages overlap, as each connection that closes moves the later ones forward. Too many leave a gap.
            if offset == 0 || reply["connections"][0]["cid"].as_u64().is_some_and(|first| first <= self.last.id) {
                break reply;
            }
            offset = offset.min(total(&reply)?).saturating_sub(PAGE - OVERLAP);
        };
        let (listed, now) = (reply["connections"].as_array().map_or(&[][..], Vec::as_slice), time(&reply["now"])?);
        let ((began_at, mut left), mut page) = (self.first.unwrap_or((now, total(&reply)?)), Vec::new());
        for (index, one) in listed.iter().enumerate() {
            let id = one["cid"].as_u64().ok_or_else(unreadable)?;
            self.last.offset = offset + index;
            if id <= self.last.id {
                continue;
            }
            (self.last.id, left) = (id, left.saturating_sub(1));
            if let Some(account) = account.or_else(|| self.session.account_named(one["account"].as_str())) {
                let connection = connection(id, account, one, now, self.session.has_operator())?;
                match if self.session.has_operator() { (connection, true) } else { in_config_mode(connection, one) } {
                    (connection, true) => page.push((self.last, connection)),
                    (connection, false) => self.undecided.push(connection),
                }
            }
            // Ids rise, so clients that reconnect meanwhile come last, and must not keep this going.
            self.is_done = left == 0 && time(&one["start"])? > began_at;
        }
        self.is_done |= listed.len() < PAGE;
        self.first = Some((began_at, left));
        Ok(page)
    }
}

fn connection(
    id: u64,
    account: AccountRef,
    listed: &Value,
    now: OffsetDateTime,
    has_operator: bool,
) -> Result<OpenConnection, NatsError> {
    let text = |name: &str| listed[name].as_str().unwrap_or_default();
    // Without an operator, a JWT is whatever the client has sent.
    let (user, started) = (ShownUser::read(text("jwt")).filter(|_| has_operator), time(&listed["start"])?);
    Ok(OpenConnection {
        id,
        account,
        connection_type: ConnectionType::as_shown(text("kind"), text("type")).unwrap_or(ConnectionType::Standard),
        address: text("ip").to_owned(),
        shown_as: text("authorized_user").to_owned().into(),
        certificate_sha256: listed["tls_peer_certs"][0]["cert_sha256"].as_str().map(str::to_owned),
        started,
        age: (now - started).try_into().ok(),
        has_permissions: user.as_ref().map(|user| user.has_permissions),
        issued_at: user.as_ref().and_then(|user| user.issued_at),
        key: user.as_ref().map(|user| user.key).or_else(|| text("authorized_user").parse().ok()),
        name: user.map(|user| user.name),
        signing_key: text("issuer_key").parse().ok(),
        is_static: false,
    })
}

/// Also says whether it is sure to have logged in. Until then a server lists it under whatever name it has typed.
fn in_config_mode(connection: OpenConnection, listed: &Value) -> (OpenConnection, bool) {
    // Only users with an nkey and those from the callout have this. The callout gives no name that is a key.
    let has_issuer = listed["issuer_key"].is_string();
    let is_active = ["subscriptions", "in_msgs"].iter().any(|count| listed[count] != 0);
    let is_static = !has_issuer || connection.key.is_some();
    let is_in = !is_static || is_active || connection.age > Some(LONGEST_LOGIN);
    (OpenConnection { is_static, ..connection }, is_in)
}

fn total(reply: &Value) -> Result<usize, NatsError> {
    reply["total"].as_u64().map(|total| total as usize).ok_or_else(unreadable)
}

fn time(text: &Value) -> Result<OffsetDateTime, NatsError> {
    text.as_str().and_then(parse_rfc3339).ok_or_else(unreadable)
}

fn unreadable() -> NatsError {
    NatsError::BadReply("a CONNZ that cannot be read".into())
}
