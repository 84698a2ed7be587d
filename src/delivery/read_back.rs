//! Asks servers what they hold, where their acknowledgement is not enough.
//!
//! A server with a directory says 200 when it has written the file, whether or not it applied the JWT. And it reads
//! files without a lookup that we could see, so a load that began just before the push can end with the older JWT.

use std::collections::HashSet;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::{Courier, attempt::Attempt};
use crate::{
    claims::{AccountClaims, AccountKey},
    clock,
    model::{Account, Action, AuditEntry, Code, Failure, Outcome},
    nats::{Loaded, Member, NatsError, Revoking, Session, Wiring},
};

impl Courier {
    /// The servers with a directory that have loaded an account which they will not be able to show. Asked just
    /// before a push, it tells on which of them no load can have raced it.
    pub(super) async fn loaded_before(
        &self,
        session: &Session,
        account: &Account,
        deadline: Instant,
    ) -> HashSet<String> {
        let mut servers = self.cluster.link.read(|link| link.reachable());
        servers.retain(|server| server.wiring == Wiring::Directory);
        if servers.is_empty() || !Loaded::Opaque.may_be(&account.served.jwt) {
            return HashSet::new();
        }
        let answers = read_all(session, servers, account.key, deadline).await;
        answers.into_iter().filter(|(_, loaded)| matches!(loaded, Ok(Some(_)))).map(|(server, _)| server.id).collect()
    }
}

impl Attempt<'_> {
    /// Takes back the confirmations that do not hold. Says whether only a new signature can settle a doubt.
    pub(super) async fn read_back(
        &mut self,
        session: &Session,
        pushed: &Account,
        loaded_before: &HashSet<String>,
        is_suspected: bool,
    ) -> Result<bool, Failure> {
        let Courier { cluster, store, .. } = self.courier;
        let mut servers = cluster.link.read(|link| link.reachable());
        servers.retain(|server| server.wiring == Wiring::Directory || is_expired(pushed) || is_suspected);
        let mut in_doubt = false;
        for (server, loaded) in read_all(session, servers, pushed.key, self.deadline).await {
            let problem = match loaded {
                Ok(None) => continue,
                Err(error) => {
                    self.verdict.overrule(&server.id, Outcome::Silent, format!("the read-back failed: {error}"));
                    continue;
                }
                Ok(Some(Loaded::Opaque)) if is_expired(pushed) => {
                    // It cannot have applied the push, so what it holds must expire no later.
                    let owed = store.owed(&cluster.name, pushed.key)?;
                    if owed.is_none_or(|owed| owed.observed >= pushed.served.expiry_generation) {
                        continue;
                    }
                    "the account has expired, and it may hold a JWT that has not"
                }
                Ok(Some(_)) if is_suspected && !is_expired(pushed) => {
                    in_doubt = true;
                    "it may have applied two JWTs at once, and cannot show all that is in force"
                }
                Ok(Some(Loaded::Opaque)) if !loaded_before.contains(&server.id) && holds(&Loaded::Opaque, pushed) => {
                    in_doubt = true;
                    "a load may have raced the push, and it cannot show which JWT it took"
                }
                Ok(Some(loaded)) if holds(&loaded, pushed) || self.is_further_on(&loaded, pushed)? => continue,
                Ok(Some(_)) => "it acknowledged the push, and holds another JWT",
            };
            self.verdict.overrule(&server.id, Outcome::Refused, problem.into());
        }
        Ok(in_doubt)
    }

    /// Whether the server has a later generation, or is in the middle of applying one that lifts no revocation.
    fn is_further_on(&self, loaded: &Loaded, pushed: &Account) -> Result<bool, Failure> {
        let Loaded::Shown { jwt, revoking: Revoking::AsShown | Revoking::More, .. } = loaded else { return Ok(false) };
        let later = pushed.served.issued_at.saturating_add(1)..=self.courier.current(pushed.key)?.served.issued_at;
        let is_later = AccountClaims::of_stored(jwt).is_ok_and(|claims| later.contains(&claims.issued_at()));
        Ok(is_later || (*jwt == pushed.served.jwt && !later.is_empty()))
    }

    /// A server ignores a push that equals the JWT that it shows, or a `full` resolver's file, whatever is in force.
    /// Only other bytes make it look again.
    pub(super) async fn sign_again(&mut self, pushed: &Account) -> bool {
        let Courier { cluster, log, overlaps, .. } = self.courier;
        let entry =
            AuditEntry::own(clock::now(), Action::Repair).on(&cluster.name, Some(pushed.key)).detail("signed again");
        let signed = log.update_account(cluster.id(pushed.key), Some(entry), |stored| {
            let mut account = stored.unwrap_or_else(|| pushed.clone());
            account.sign_again(&cluster.signing(&cluster.settings()))?;
            match cluster.is_distrusted(&account) {
                true => Err(Failure::new(Code::UntrustedIssuer, "not every server trusts the signing key")),
                false => Ok(account),
            }
        });
        match signed.await {
            Ok(updated) => {
                cluster.metrics.resigned.inc();
                overlaps.note_signed_again(&updated.account);
                self.settled = None;
                if updated.replaced == self.generation {
                    self.generation = updated.account.generation;
                }
                true
            }
            Err(error) => {
                // Or an account that cannot be signed could never be delivered again.
                if !error.code.is_temporary() {
                    overlaps.acquit(pushed.key);
                }
                warn!(cluster = cluster.name, account = %pushed.key, %error, "cannot sign an account again to repair it");
                false
            }
        }
    }
}

type Answer = (Member, Result<Option<Loaded>, NatsError>);

async fn read_all(session: &Session, servers: Vec<Member>, key: AccountKey, deadline: Instant) -> Vec<Answer> {
    let read = |server: Member| async move {
        let loaded = timeout_at(deadline, session.read_back(&server.id, key)).await;
        (server, loaded.unwrap_or(Err(NatsError::Timeout)))
    };
    join_all(servers.into_iter().map(read)).await
}

pub(super) fn is_expired(account: &Account) -> bool {
    account.served.expires_at.is_some_and(|time| time <= clock::now())
}

/// Whether nothing shows that a server with this differs from the account. Expired is expired, whatever the JWTs say.
pub(super) fn holds(loaded: &Loaded, account: &Account) -> bool {
    loaded.may_be(&account.served.jwt) || (matches!(loaded, Loaded::Shown { expired: true, .. }) && is_expired(account))
}
