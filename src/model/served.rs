//! From source and overlay to the JWT that is served.

use super::{
    Account, Code, Enforcement, Failure, Lifecycle, Purge, Source,
    account::{Served, is_default},
};
use crate::claims::{AccountClaims, FAR_FUTURE, FOREVER, Operator, OperatorKey, OperatorSeed, Target, UnixTime};

/// A cluster's facts that decide whether and how an account is signed.
#[derive(Debug, Clone)]
pub struct Signing<'a> {
    pub operator: &'a Operator,
    pub seed: Option<OperatorSeed>,
    /// Keys that a rotation has replaced.
    pub retired: Vec<OperatorKey>,
    /// The keys that every known server trusts. `None` if no server is known.
    pub trusted_by_servers: Option<Vec<OperatorKey>>,
    pub max_bytes: usize,
    pub now: UnixTime,
}

/// How much of the servers' `max_payload` a change may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SizeLimit {
    /// It leaves enough that the account can still be locked out.
    KeepReserve,
    Full,
}

/// Enough for a `*` revocation, and for a `jti` and `iat` that the source lacked.
const RESERVED_BYTES: usize = 256;

const SIZE_REMEDY: &str = "if revocations fill it, rotate its signing keys and reissue the users that are left, or revoke \"*\" \
                           and lift the entries of single users";

/// For this long a server may still be loading the imports of a replaced generation.
const IMPORT_MEMORY: UnixTime = 120;

impl Signing<'_> {
    /// From this size on a JWT counts as nearly full.
    pub fn nearly_full_from(&self) -> usize {
        self.max_bytes / 10 * 7
    }

    pub fn size_warning(&self, account: &Account) -> Option<String> {
        let (bytes, limit) = (account.served.jwt.len(), self.max_bytes);
        (bytes >= self.nearly_full_from()).then(|| {
            format!("the account's JWT has {bytes} of {limit} bytes, and no user can be revoked once it is full; {SIZE_REMEDY}")
        })
    }

    pub fn should_replace(&self, issuer: Option<OperatorKey>) -> bool {
        issuer.is_none_or(|issuer| {
            let is_ours = self.seed.as_ref().is_some_and(|seed| seed.public() == issuer);
            let only_ours_works = self
                .trusted_by_servers
                .as_ref()
                .zip(self.seed.as_ref())
                .is_some_and(|(trusted, seed)| trusted.contains(&seed.public()) && !trusted.contains(&issuer));
            !is_ours && (self.retired.contains(&issuer) || !self.operator.trusts(issuer) || only_ours_works)
        })
    }
}

impl Account {
    /// Brings the served JWT in line with source and overlay. The generation stays if it already is.
    pub fn render(&mut self, signing: &Signing, size_limit: SizeLimit) -> Result<(), Failure> {
        let source = self.source_claims()?;
        if !self.overlay.dropped.is_empty() {
            let in_source = source.revocations();
            self.overlay.dropped.retain(|target, time| in_source.get(target) == Some(time));
        }
        let mut claims = self.with_overlay(source.clone(), signing.operator);
        // The first generation replaces nothing.
        let replaced = (self.generation > 0).then(|| self.served_claims()).transpose()?;
        let replaced = replaced.as_ref();
        let limit = signing.max_bytes.saturating_sub(if size_limit == SizeLimit::Full { 0 } else { RESERVED_BYTES });

        if let Source::Pushed { jwt, .. } = &self.source {
            let issuer = source.issuer();
            let is_newer = self.generation == 0 || source.issued_at() > self.served.issued_at;
            // Only claimward's signature tells a restored store which keys, roles and shares are gone.
            let has_had_keys = !self.overlay.own_keys.is_empty() || !is_default(&self.overlay.shares);
            let needs_signature = has_had_keys && self.generation > 0 && signing.seed.is_some();
            if claims == source && is_newer && !needs_signature && !signing.should_replace(issuer) {
                check_size(jwt, limit)?;
                self.serve(jwt.clone(), &claims, replaced, issuer, source.issued_at(), signing.now);
                return Ok(());
            }
        }
        if !signing.should_replace(self.served.issuer)
            && replaced.is_some_and(|served| served.differs_only_in_signature(&claims))
        {
            return Ok(());
        }
        match self.sign(&claims, replaced, signing, limit) {
            // The lock-out covers the other entries, and the record keeps them.
            Err(failure) if failure.code == Code::TooLarge && claims.is_locked_out() => {
                claims.retain_revocations(|target, _| target == Target::Everyone);
                self.sign(&claims, replaced, signing, signing.max_bytes)
            }
            // An account that is too large already, as after max_payload was lowered, must be able to shrink.
            Err(failure) if failure.code == Code::TooLarge && self.served.jwt.len() > limit => {
                self.sign(&claims, replaced, signing, self.served.jwt.len() - 1).map_err(|_| failure)
            }
            result => result,
        }
    }

    pub fn has_expired(&self, now: UnixTime) -> bool {
        self.served.expires_at.is_some_and(|time| time <= now)
    }

    /// Whether the served JWT is claimward's signature on claims that had one before.
    pub fn is_signed_again(&self) -> bool {
        match &self.source {
            Source::Pushed { jwt, .. } => *jwt != self.served.jwt,
            Source::Claims { .. } => self.generation > 1,
        }
    }

    /// A new generation with the same claims.
    pub fn sign_again(&mut self, signing: &Signing) -> Result<(), Failure> {
        let claims = self.served_claims()?;
        self.sign(&claims, Some(&claims), signing, signing.max_bytes)
    }

    /// The account locked out, for a cluster that it has left. The record does not change.
    pub fn locked_out(&self, signing: &Signing) -> Result<Self, Failure> {
        let mut locked = self.clone();
        locked.overlay.lifecycle = Lifecycle::Suspended;
        locked.render(signing, SizeLimit::Full)?;
        Ok(locked)
    }

    /// The claims as they are served while the account is not locked out.
    pub fn unlocked_claims(&self, mut claims: AccountClaims) -> AccountClaims {
        self.add_own_keys_to(&mut claims);
        self.add_shares_to(&mut claims);
        if !self.overlay.dropped.is_empty() {
            claims.retain_revocations(|target, time| self.overlay.dropped.get(&target) != Some(&time));
        }
        claims.revoke(&self.overlay.revocations);
        if let Some(&everyone) = self.overlay.revocations.get(&Target::Everyone).filter(|&&time| time < FAR_FUTURE) {
            claims.retain_revocations(|target, time| target == Target::Everyone || time > everyone);
        }
        claims
    }

    pub fn only_claimward_signs(&self, source: &AccountClaims, operator: &Operator) -> bool {
        (self.identity_dropped || operator.is_strict()) && !self.without_overlay(source).has_signing_keys()
    }

    fn with_overlay(&self, source: AccountClaims, operator: &Operator) -> AccountClaims {
        // A server's account report can print the year 9999, but not `FOREVER`. The former is enough only if nobody
        // else can sign a user that is dated later.
        let is_enough = self.only_claimward_signs(&source, operator) && !self.overlay.has_far_dated;
        let until = if is_enough { FAR_FUTURE } else { FOREVER };
        let mut claims = self.unlocked_claims(source);
        if matches!(self.overlay.lifecycle, Lifecycle::Suspended | Lifecycle::Deleted { .. }) {
            claims.lock_out(until);
        }
        if matches!(self.overlay.lifecycle, Lifecycle::Deleted { .. }) {
            claims.give_up_name(self.key);
        }
        if matches!(self.overlay.lifecycle, Lifecycle::Deleted { purge: Purge::Done, .. }) {
            claims.remove_jetstream();
        }
        claims
    }

    fn sign(
        &mut self,
        claims: &AccountClaims,
        replaced: Option<&AccountClaims>,
        signing: &Signing,
        limit: usize,
    ) -> Result<(), Failure> {
        if claims.is_version_1() {
            let detail =
                "this needs the JWT signed again, and it is of version 1; run `nsc upgrade-jwt` and push the result";
            return Err(Failure::new(Code::Version1, detail));
        }
        let Some(seed) = &signing.seed else {
            let detail = format!(
                "this needs the account signed, and cluster {} has no operator seed; configure one, or push a JWT that \
                 has the change and a later iat",
                self.cluster
            );
            return Err(Failure::new(Code::NoSigningKey, detail));
        };
        // `full` resolvers sync by iat, and an equal one lets the older JWT win.
        let issued_at = signing.now.max(self.served.issued_at.saturating_add(1)).max(claims.issued_at());
        let jwt = claims.sign(seed, issued_at);
        check_size(&jwt, limit)?;
        self.serve(jwt, claims, replaced, Some(seed.public()), issued_at, signing.now);
        Ok(())
    }

    fn serve(
        &mut self,
        jwt: String,
        claims: &AccountClaims,
        replaced: Option<&AccountClaims>,
        issuer: Option<OperatorKey>,
        issued_at: UnixTime,
        now: UnixTime,
    ) {
        if now.saturating_sub(self.served.since) > IMPORT_MEMORY {
            self.imports = replaced.map(AccountClaims::imported_accounts).unwrap_or_default();
        }
        self.imports.extend(claims.imported_accounts());
        let watermarks = Some(self.watermarks_after(replaced, claims, issued_at));
        self.generation += 1;
        if let Some(replaced) = replaced.filter(|&replaced| replaced != claims) {
            self.enforcement = Enforcement::extend(self.enforcement.take(), replaced, claims, self.generation);
        }
        self.served = Served {
            jwt,
            // A deleted account is still listed under the name that it had.
            name: match self.overlay.lifecycle {
                Lifecycle::Deleted { .. } => self.served.name.clone(),
                _ => claims.name().to_owned(),
            },
            issuer,
            issued_at,
            expires_at: claims.expires_at(),
            expiry_generation: match claims.expires_at() == self.served.expires_at {
                true => self.served.expiry_generation,
                false => self.generation,
            },
            reservation: claims.reservation(),
            since: now,
            renewed: self.served.expires_at.is_some_and(|time| time <= now)
                && claims.expires_at() != self.served.expires_at,
            watermarks,
        };
    }
}

fn check_size(jwt: &str, limit: usize) -> Result<(), Failure> {
    if jwt.len() <= limit {
        return Ok(());
    }
    let detail = format!(
        "the account's JWT would have {} bytes, and the servers' max_payload leaves room for {limit}; {SIZE_REMEDY}",
        jwt.len()
    );
    Err(Failure::new(Code::TooLarge, detail))
}
