//! Remembers the logins that this process has just approved.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::identity::Identity;
use crate::{
    claims::{AccountKey, AuthRequest},
    model::{Denial, Reason},
    nats::LOOKUP_WINDOW,
};

const MAX_APPROVALS: usize = 100_000;

/// Approvals that a server may not have applied yet, and so cannot find by name.
#[derive(Default)]
pub(super) struct Approvals(Mutex<VecDeque<Approval>>);

pub(super) struct Approval {
    pub at: Instant,
    pub until: Instant,
    pub cluster: String,
    pub server: String,
    pub client: u64,
    pub names: Names,
    pub account: AccountKey,
}

/// The names by which a [`Selector`] finds a connection.
#[derive(Clone)]
pub(super) struct Names {
    pub connection: String,
    pub role: Option<String>,
}

impl Names {
    /// No login or issuer has such a name.
    pub fn of_role(role: &str) -> String {
        format!("role/{role}")
    }

    pub fn include(&self, name: Option<&str>) -> bool {
        name.is_none_or(|name| name == self.connection || Some(name) == self.role.as_deref())
    }
}

/// The connections in some accounts of one cluster: all, or those with a name.
#[derive(Debug, Clone, Copy)]
pub(super) struct Selector<'a> {
    pub accounts: &'a [AccountKey],
    pub name: Option<&'a str>,
}

impl Approval {
    pub fn of(cluster: &str, request: &AuthRequest, identity: &Identity) -> Self {
        let (at, cluster, server) = (Instant::now(), cluster.to_owned(), request.server.clone());
        // An approval takes effect when the server has looked the account up.
        let until = at + request.timeout + LOOKUP_WINDOW;
        Self {
            at,
            until,
            cluster,
            server,
            client: request.client,
            names: Names {
                connection: identity.connection_name.clone(),
                role: identity.access.role.as_deref().map(Names::of_role),
            },
            account: identity.account,
        }
    }
}

impl Approvals {
    pub fn note(&self, approval: Approval) -> Result<(), Denial> {
        let mut approvals = self.0.lock();
        while approvals.front().is_some_and(|oldest| oldest.until < approval.at) {
            approvals.pop_front();
        }
        if approvals.len() >= MAX_APPROVALS {
            return Err(Reason::Overloaded.because("too many logins are being answered"));
        }
        approvals.push_back(approval);
        Ok(())
    }

    /// The server and client of each.
    pub fn of(&self, cluster: &str, selector: Selector, min_age: Duration) -> Vec<(String, u64)> {
        let (approvals, now) = (self.0.lock(), Instant::now());
        let is_meant = |approval: &&Approval| {
            let is_theirs = selector.accounts.contains(&approval.account) && approval.names.include(selector.name);
            is_theirs && approval.cluster == cluster && approval.until >= now && now - approval.at >= min_age
        };
        approvals.iter().filter(is_meant).map(|approval| (approval.server.clone(), approval.client)).collect()
    }
}
