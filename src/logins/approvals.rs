//! Remembers the logins that this process has just approved.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    identity::{Identity, Source},
    token_login::TokenLogin,
};
use crate::{
    claims::{AccountRef, AuthRequest},
    model::{BanTarget, Denial, Reason, Search, issuer_identity},
    nats::LOOKUP_WINDOW,
};

const MAX_APPROVALS: usize = 100_000;

/// A server's refusal follows the approval at once, so a search for that need not go far back.
const LATEST: usize = 4096;

/// Approvals that a server may not have applied yet, and so cannot find by name.
#[derive(Default)]
pub(super) struct Approvals(Mutex<VecDeque<Approval>>);

#[derive(Clone)]
pub(super) struct Approval {
    pub at: Instant,
    /// By then the connection is in its account, or will never be.
    pub until: Instant,
    pub cluster: String,
    pub server: String,
    pub client: u64,
    pub account: AccountRef,
    pub holder: Arc<Holder>,
}

/// Whose a connection is.
pub(super) struct Holder {
    pub identity: String,
    pub role: Option<String>,
    pub certificate_sha256: Option<String>,
    pub token: Option<Arc<TokenLogin>>,
}

impl Holder {
    /// Of an issuer's connections this takes all, also those that are up to date.
    pub fn is_found_by(&self, search: &Search) -> bool {
        match search {
            Search::All => true,
            Search::Role(role) => self.role.as_ref() == Some(role),
            Search::Login(name) => self.identity == *name,
            Search::Issuer(name) => self.token.as_ref().is_some_and(|token| token.issuer == *name),
            Search::Banned(BanTarget::Subject { issuer, subject, .. }) => {
                self.identity == issuer_identity(issuer, subject)
            }
            Search::Banned(BanTarget::Certificate(sha256)) => self.certificate_sha256.as_ref() == Some(sha256),
        }
    }
}

impl Approval {
    pub fn of(cluster: &str, request: &AuthRequest, identity: &Identity) -> Self {
        let (at, cluster, server) = (Instant::now(), cluster.to_owned(), request.server.clone());
        let holder = Holder {
            identity: identity.name.clone(),
            role: identity.access.role.clone(),
            certificate_sha256: identity.certificate_sha256.clone(),
            token: if let Source::Issuer { login, .. } = &identity.source { Some(login.clone()) } else { None },
        };
        // An approval takes effect when the server has looked the account up.
        let until = at + request.timeout + LOOKUP_WINDOW;
        Self { at, until, cluster, server, client: request.client, account: identity.account, holder: holder.into() }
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

    pub fn found_by(&self, cluster: &str, search: &Search) -> Vec<Approval> {
        let now = Instant::now();
        let is_meant = |it: &&Approval| it.until >= now && it.cluster == cluster && it.holder.is_found_by(search);
        self.0.lock().iter().filter(is_meant).cloned().collect()
    }

    pub fn of_connection(&self, server: &str, client: u64) -> Option<Approval> {
        self.0.lock().iter().rev().take(LATEST).find(|it| it.client == client && it.server == server).cloned()
    }
}
