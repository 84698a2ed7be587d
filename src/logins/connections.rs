//! Who is connected, from every server.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};
use utoipa::ToSchema;

use super::records::Records;
use crate::{
    claims::{AccountKey, AccountRef, ConnectionType, UserKey},
    delivery::Cluster,
    model::{Failure, IssuedUser, Login, OpenConnection, check_auth_name, rfc3339, split_issuer_identity},
    nats::{Cursor, Filter, NatsError, Session},
    protocol::Member,
    store::Store,
};

pub struct ConnectionQuery {
    pub account: Option<AccountRef>,
    /// An identity, or the key of a user with credentials.
    pub identity: Option<String>,
    pub after: Option<Position>,
    pub limit: usize,
}

/// Connections are in the order of their servers' ids, and then of their own.
pub struct Position(String, Cursor);

#[derive(Default, Serialize, ToSchema)]
pub struct ConnectionPage {
    connections: Vec<ConnectionView>,
    /// The servers whose connections are missing from this page.
    unanswered: Vec<Unanswered>,
    /// The `after` of the next page, or null on the last.
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Connection)]
struct ConnectionView {
    /// A login's name, `issuer/NAME/SUBJECT`, or a user's name or else its key. Null if the server does not tell.
    identity: Option<String>,
    /// Null if it has none, or in config mode for a client of an issuer.
    role: Option<String>,
    /// Of a user with credentials.
    #[schema(value_type = Option<String>)]
    key: Option<UserKey>,
    #[schema(value_type = String)]
    account: AccountRef,
    cluster: String,
    server: String,
    /// The server's `cid`.
    id: u64,
    address: String,
    /// `client` or `leafnode`.
    kind: &'static str,
    connection_type: ConnectionType,
    /// Of its client certificate, as a ban takes it.
    certificate_sha256: Option<String>,
    since: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Unanswered {
    cluster: String,
    server: String,
    reason: String,
}

pub struct Connections {
    pub(super) store: Store,
    pub(super) records: Arc<Records>,
}

impl Connections {
    pub async fn list(&self, clusters: &[&Cluster], query: &ConnectionQuery) -> Result<ConnectionPage, Failure> {
        let (mut page, mut searches) = (ConnectionPage::default(), Vec::new());
        for &cluster in clusters {
            let deadline = cluster.deadline();
            let session = cluster.session(deadline).await?;
            let (present, absent) = cluster.link.read(|link| {
                (Vec::from_iter(link.roster.present(Instant::now()).cloned()), link.roster.absent(Instant::now()))
            });
            let unanswered =
                |server| Unanswered { cluster: cluster.name.clone(), server, reason: "it is absent".into() };
            page.unanswered.extend(absent.into_iter().map(unanswered));
            let is_ahead =
                |server: &Member| server.id.is_empty() || query.after.as_ref().is_none_or(|after| server.id >= after.0);
            searches.extend(
                present.into_iter().filter(is_ahead).map(|server| (cluster, session.clone(), server, deadline)),
            );
        }
        searches.sort_by(|one, other| one.2.id.cmp(&other.2.id));
        let found = searches.iter().map(|(cluster, session, server, deadline)| async move {
            let found = timeout_at(*deadline, self.on_server(cluster, session, server, query)).await;
            found.unwrap_or_else(|_| Err(NatsError::Timeout.into()))
        });
        let mut all = Vec::new();
        for ((cluster, _, server, _), found) in searches.iter().zip(join_all(found.collect::<Vec<_>>()).await) {
            match found {
                Ok(found) => {
                    all.extend(found.into_iter().map(|(cursor, view)| (Position(server.id.clone(), cursor), view)))
                }
                Err(failure) => page.unanswered.push(Unanswered {
                    cluster: cluster.name.clone(),
                    server: server.name.clone(),
                    reason: failure.detail,
                }),
            }
        }
        page.next = all.get(query.limit).and(all.get(query.limit - 1)).map(|(position, _)| position.to_string());
        page.connections = all.into_iter().take(query.limit).map(|(_, view)| view).collect();
        Ok(page)
    }

    /// Stops once it has more than a page.
    async fn on_server(
        &self,
        cluster: &Cluster,
        session: &Session,
        server: &Member,
        query: &ConnectionQuery,
    ) -> Result<Vec<(Cursor, ConnectionView)>, Failure> {
        if server.id.is_empty() {
            return Err(NatsError::NoResponders.into());
        }
        let after = query.after.as_ref().filter(|after| after.0 == server.id).map(|after| after.1).unwrap_or_default();
        let (mut listing, mut found) =
            (session.list(&server.id, Filter { account: query.account, shown_as: None }).after(after), Vec::new());
        let callout = cluster.settings().config.callout.as_ref().and_then(|callout| callout.user.jwt().cloned());
        while found.len() <= query.limit
            && let Some(page) = listing.next_page().await?
        {
            for (cursor, one) in page {
                // The others in the callout account are still logging in.
                if found.len() > query.limit
                    || callout.as_ref().is_some_and(|own| one.account == own.account && Some(own.key) != one.key)
                {
                    continue;
                }
                let identity = self.identity_of(&one)?;
                let is_wanted = |wanted: &String| {
                    identity.as_ref() == Some(wanted) || one.key.is_some_and(|key| key.as_str() == wanted)
                };
                if query.identity.as_ref().is_none_or(is_wanted) {
                    let role = self.role_of(cluster, &one, identity.as_deref())?;
                    found.push((cursor, ConnectionView { role, ..ConnectionView::of(cluster, server, one, identity) }));
                }
            }
        }
        Ok(found)
    }

    fn role_of(
        &self,
        cluster: &Cluster,
        connection: &OpenConnection,
        identity: Option<&str>,
    ) -> Result<Option<String>, Failure> {
        struct RoleKeys(String, BTreeMap<AccountKey, String>);
        if let Some((account, signer)) = connection.account.key().zip(connection.signing_key) {
            let read = || {
                let keys =
                    self.store.account(&cluster.name, account)?.into_iter().flat_map(|it| it.value.overlay.own_keys);
                Ok::<_, Failure>(RoleKeys(
                    cluster.name.clone(),
                    keys.filter_map(|own| Some((own.key, own.role?))).collect(),
                ))
            };
            return Ok(self
                .store
                .derived(account, |known: &RoleKeys| known.0 == cluster.name, read)?
                .1
                .get(&signer)
                .cloned());
        }
        let name = identity.filter(|_| !cluster.has_operator() && !connection.is_static);
        let login = name.map(|name| self.records.record::<Login>(name)).transpose()?.flatten();
        Ok(login.and_then(|record| record.value.policy?.access.role))
    }

    /// A server shows whatever a bearer has typed as its user name, which may be a secret or another's name.
    fn identity_of(&self, connection: &OpenConnection) -> Result<Option<String>, Failure> {
        let OpenConnection { account, shown_as, .. } = connection;
        // The server has found this name in its nats.conf.
        if connection.is_static {
            return Ok(Some(shown_as.to_string()));
        } else if let Some((key, account)) = connection.key.zip(account.key()) {
            let issued = || {
                Ok::<_, Failure>(
                    self.store.record::<IssuedUser>(&IssuedUser::id(account, key))?.map(|user| user.value.name),
                )
            };
            let name = connection.name.clone().map_or_else(issued, |name| Ok(Some(name)))?;
            return Ok(name.filter(|name| !name.is_empty()).or_else(|| Some(key.to_string())));
        }
        let is_login = || {
            let record = self.records.record::<Login>(shown_as)?.map(|record| record.value);
            Ok::<_, Failure>(record.is_some_and(|record| {
                record.policy.is_some_and(|login| login.account == *account)
                    || record.ending.iter().any(|(_, key)| key == account)
            }))
        };
        let is_known = split_issuer_identity(shown_as).is_some() || (check_auth_name(shown_as).is_ok() && is_login()?);
        Ok(is_known.then(|| shown_as.to_string()))
    }
}

impl ConnectionView {
    fn of(cluster: &Cluster, server: &Member, connection: OpenConnection, identity: Option<String>) -> Self {
        let kind = if connection.is_leaf() { "leafnode" } else { "client" };
        let OpenConnection { id, account, connection_type, address, certificate_sha256, started, key, .. } = connection;
        let (cluster, server, since) = (cluster.name.clone(), server.name.clone(), rfc3339(started.unix_timestamp()));
        Self {
            identity,
            role: None,
            key,
            account,
            cluster,
            server,
            id,
            address,
            kind,
            connection_type,
            certificate_sha256,
            since,
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1.id, self.1.offset)
    }
}

impl FromStr for Position {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let [server, id, offset] = text.split('.').collect::<Vec<_>>().try_into().ok()?;
            Some(Self(server.to_owned(), Cursor { id: id.parse().ok()?, offset: offset.parse::<u32>().ok()? as usize }))
        };
        read().ok_or("it must be the `next` of a page")
    }
}
