//! Whether a pushed JWT may become an account's source.

use super::{Account, Code, Failure, Lifecycle, Purge, Source, rfc3339};
use crate::claims::{AccountClaims, AccountKey, Jwt, Kind, Operator, OperatorKey, UnixTime};

/// How far a producer's clock may be ahead. A later `iat` would make every honest push after it stale.
const MAX_CLOCK_LEAD: UnixTime = 5 * 60;

/// An account JWT with a good signature and claims that a server would load.
#[derive(Debug, Clone)]
pub struct Push {
    pub key: AccountKey,
    pub claims: AccountClaims,
    jwt: Jwt,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct PushOptions {
    /// Take a JWT that is older than the stored one.
    pub force: bool,
    /// Lift a tombstone.
    pub restore: bool,
}

impl Push {
    pub fn read(text: &str) -> Result<Self, Failure> {
        let jwt = Jwt::read(text, Kind::Account)?;
        let key = jwt.subject().map_err(|error| Failure::new(Code::WrongSubject, error.to_string()))?;
        Ok(Self { key, claims: AccountClaims::validate(&jwt)?, jwt })
    }

    pub fn trusted_issuer(&self, operator: &Operator) -> Result<OperatorKey, Failure> {
        let issuer = self.jwt.issuer();
        issuer.parse().ok().filter(|&key| operator.trusts(key)).ok_or_else(|| {
            let reason = if issuer == operator.key.as_str() {
                "the operator's identity key, and the operator is in strict signing-key mode"
            } else {
                "which the operator JWT does not list"
            };
            Failure::new(
                Code::UntrustedIssuer,
                format!("the JWT is signed by {issuer}, {reason}; sign it with a listed key"),
            )
        })
    }

    /// The account with this JWT as its source. Nothing is signed yet.
    pub fn apply(&self, mut account: Account, options: PushOptions, now: UnixTime) -> Result<Account, Failure> {
        if !options.restore {
            account.require_not_deleted()?;
        }
        refuse_lock_out(&self.claims)?;
        check_validity(&self.claims, now)?;
        if let Lifecycle::Deleted { purge, .. } = account.overlay.lifecycle {
            if purge == Purge::Asked || account.overlay.ending {
                return Err(Failure::new(
                    Code::Deleted,
                    "the account's deletion or purge has not finished; restore it after that",
                ));
            }
            account.overlay.lifecycle = Lifecycle::Active;
            // The JWT that was last served is older than the source, if a later change left it as it was.
            let (source, pushed) = (account.source_claims()?, self.claims.clone());
            let is_older = pushed.issued_at() < account.source_issued_at()?;
            if is_older && account.unlocked_claims(pushed).says_the_same_as(&account.unlocked_claims(source)) {
                return Ok(account);
            }
        }
        if account.served.jwt == self.jwt.token() {
            return Ok(account);
        }
        let issued_at = self.claims.issued_at();
        if issued_at > now.saturating_add(MAX_CLOCK_LEAD) {
            let detail =
                format!("the JWT's iat, {}, is more than 5 minutes ahead; check the signer's clock", shown(issued_at));
            return Err(Failure::new(Code::NotYetValid, detail));
        }
        if account.source == self.source() {
            return Ok(account);
        }
        // Our own `iat` runs ahead of the clock after a burst of changes, so a JWT that was served before the latest
        // edit can look newer than that edit.
        let was_served = !options.restore && self.jwt.is_signed_by_claimward();
        let stored = account.source_issued_at()?.max(if was_served { account.served.issued_at } else { 0 });
        if issued_at < stored && !options.force {
            let detail = format!(
                "the JWT is from {}, and the stored one from {}; sign it again, or as an administrator use ?force=true",
                shown(issued_at),
                shown(stored)
            );
            return Err(Failure::new(Code::Stale, detail));
        }
        account.replaced_issued_at = account.replaced_issued_at.max(account.source_issued_at()?);
        account.source = self.source();
        Ok(account)
    }

    /// Whether a JWT that was found on a server is later than every one that the account has had.
    pub fn is_news_to(&self, account: &Account) -> Result<bool, Failure> {
        let served = if self.jwt.is_signed_by_claimward() { account.served.issued_at } else { 0 };
        Ok(self.claims.issued_at() > account.source_issued_at()?.max(account.replaced_issued_at).max(served))
    }

    pub fn source(&self) -> Source {
        Source::decoded(self.jwt.token(), &self.claims)
    }
}

impl Account {
    /// Refuses a source that servers would not apply now.
    pub fn check_validity(&self, now: UnixTime) -> Result<(), Failure> {
        check_validity(&self.source_claims()?, now)
    }
}

pub fn check_validity(claims: &AccountClaims, now: UnixTime) -> Result<(), Failure> {
    if let Some(time) = claims.expires_at().filter(|&time| time <= now) {
        let detail = format!("the account expired at {}; give it a later exp, or none", shown(time));
        return Err(Failure::new(Code::Expired, detail));
    }
    if claims.not_before() > now {
        let detail = format!("the account's nbf is {}, and servers refuse it until then", shown(claims.not_before()));
        return Err(Failure::new(Code::NotYetValid, detail));
    }
    Ok(())
}

/// As a source, a lock-out would outlive the resume, and its imports and exports would be lost.
pub(super) fn refuse_lock_out(claims: &AccountClaims) -> Result<(), Failure> {
    if !claims.is_locked_out() {
        return Ok(());
    }
    let detail = "these claims carry a lock-out, so they were read while the account was suspended or deleted; start from its own claims";
    Err(Failure::new(Code::Suspended, detail))
}

fn shown(time: UnixTime) -> String {
    rfc3339(time).unwrap_or_else(|| time.to_string())
}
