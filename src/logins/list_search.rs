//! Closes the connections in one server's lists that a change has outdated.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::disconnect::Disconnector;
use crate::{
    claims::AccountRef,
    delivery::{Cluster, Replicas},
    model::{
        BanTarget, Failure, Issuer, Login, OpenConnection, Question, Record, Search, Selector, issuer_identity,
        split_issuer_identity,
    },
    nats::{Filter, Session},
};

const ACCOUNTS_AT_ONCE: usize = 16;

type Clients = Vec<(AccountRef, u64)>;

pub(super) struct ListSearch<'a> {
    pub disconnector: &'a Disconnector,
    pub cluster: &'a Cluster,
    pub selector: &'a Selector,
    /// Younger connections are spared.
    pub min_age: Duration,
    pub deadline: Instant,
    pub session: &'a Session,
    pub server: &'a str,
}

impl ListSearch<'_> {
    /// Says how many it has closed.
    pub async fn close_all(&self) -> Result<usize, Failure> {
        let names = match &self.selector.search {
            // There a role is a scoped key, whose users the servers close.
            Search::Role(_) if self.cluster.has_operator() => return Ok(0),
            Search::Login(name) => vec![Some(name.clone())],
            // A connection that has been open since an upgrade may be anybody's.
            Search::Banned(BanTarget::Subject { issuer, subject, .. }) => {
                vec![Some(issuer_identity(issuer, subject)), Some(format!("issuer/{issuer}"))]
            }
            Search::All | Search::Role(_) | Search::Issuer(_) | Search::Banned(BanTarget::Certificate(_)) => vec![None],
        };
        // A request for each of very many accounts would outlast the deadline.
        let accounts = match &self.selector.accounts {
            Some(accounts) if accounts.len() <= ACCOUNTS_AT_ONCE => accounts.iter().copied().map(Some).collect(),
            _ => vec![None],
        };
        let filters =
            names.iter().flat_map(|name| accounts.iter().map(|&account| Filter { account, shown_as: name.as_deref() }));
        Ok(try_join_all(filters.map(|filter| self.close(filter)).collect::<Vec<_>>()).await?.into_iter().sum())
    }

    async fn close(&self, filter: Filter<'_>) -> Result<usize, Failure> {
        let (mut listing, mut closed) = (self.session.list(self.server, filter), 0);
        while let Some(page) = listing.next_page().await? {
            let mut clients = Clients::new();
            for (_, one) in page.iter().filter(|(_, one)| self.selector.covers(one.account)) {
                if one.age.is_none_or(|age| age >= self.min_age) && self.is_meant(one) {
                    clients.push((one.account, one.id));
                }
            }
            let spared = if clients.is_empty() { BTreeSet::new() } else { self.spared(&clients).await? };
            let ids: Vec<u64> = clients.into_iter().map(|(_, id)| id).filter(|id| !spared.contains(id)).collect();
            closed += ids.len();
            self.session.kick_each(self.server, ids).await?;
        }
        if !self.cluster.has_operator() {
            self.check_none_is_missed(filter).await?;
        }
        Ok(closed)
    }

    /// What nats.conf can leave on a server, out of claimward's reach.
    async fn check_none_is_missed(&self, filter: Filter<'_>) -> Result<(), Failure> {
        let Self { session, server, selector, .. } = self;
        if let Search::Login(_) = selector.search
            && session.static_connections(server, filter).await?.iter().any(|one| selector.covers(one.account))
        {
            let detail =
                "a user of its nats.conf has this name and gets in without the callout; take it out of auth_users";
            return Err(Failure::undelivered(detail));
        }
        match session.account_with_lost_leaf_nodes(server, |account| selector.covers(account)).await? {
            None => Ok(()),
            Some(account) => Err(Failure::undelivered(format!(
                "it has kept leaf nodes since a reload removed their account {account}, and they cannot be closed; restart it"
            ))),
        }
    }

    /// For what a filter by name has not settled.
    fn is_meant(&self, one: &OpenConnection) -> bool {
        // claimward's own connections are among these, and no login leads to one.
        if one.is_static || (self.cluster.has_operator() && self.cluster.is_protected(one.account)) {
            return false;
        }
        match &self.selector.search {
            Search::Issuer(name) => split_issuer_identity(&one.shown_as).is_some_and(|(issuer, _)| issuer == name),
            Search::Banned(BanTarget::Certificate(sha256)) => {
                one.may_be_from_callout() && one.certificate_sha256.as_ref() == Some(sha256)
            }
            Search::Role(role) => self.may_have_role(&one.shown_as, role),
            Search::All | Search::Login(_) | Search::Banned(BanTarget::Subject { .. }) => true,
        }
    }

    /// No server shows a connection's role. After an unfinished change, or with a damaged record, it may be any.
    fn may_have_role(&self, identity: &str, role: &str) -> bool {
        let (records, is_it) = (&self.disconnector.records, |own: &Option<String>| own.as_deref() == Some(role));
        let may_have = match split_issuer_identity(identity) {
            Some((issuer, _)) => records.record::<Issuer>(issuer).map(|found| {
                found.is_some_and(|it| {
                    it.value.is_unfinished()
                        || it.value.policy.iter().flat_map(|it| &it.rules).any(|it| is_it(&it.access.role))
                })
            }),
            None => records.record::<Login>(identity).map(|found| {
                found.is_some_and(|it| {
                    it.value.is_unfinished() || it.value.policy.is_some_and(|it| is_it(&it.access.role))
                })
            }),
        };
        may_have.unwrap_or(true)
    }

    /// Those of which some replica knows that the change leaves them as they are. One that nobody remembers may have had
    /// any claims.
    async fn spared(&self, clients: &Clients) -> Result<BTreeSet<u64>, Failure> {
        let (Self { disconnector, cluster, .. }, server) = (self, self.server.to_owned());
        let exists = |issuer| {
            Ok::<_, Failure>(disconnector.records.record::<Issuer>(issuer)?.is_some_and(|it| it.value.policy.is_some()))
        };
        let (own, question) = match &self.selector.search {
            Search::Issuer(issuer) if exists(issuer)? => (
                disconnector.up_to_date(cluster, issuer, &server, clients).await?,
                Question::UpToDate { issuer: issuer.clone(), server, clients: clients.clone() },
            ),
            Search::Role(role) => (
                disconnector.without_role(cluster, role, &server, clients),
                Question::WithoutRole { role: role.clone(), server, clients: clients.clone() },
            ),
            _ => return Ok(BTreeSet::new()),
        };
        let mut spared = BTreeSet::from_iter(own);
        for reply in Replicas::of(cluster).ask(self.deadline, || question.clone()).await?.into_values() {
            spared.extend(reply.read::<Vec<u64>>()?);
        }
        Ok(spared)
    }
}
