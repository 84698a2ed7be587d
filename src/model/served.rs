//! From source and overlay to the JWT that is served.

use serde::{Deserialize, Serialize};

use super::{Account, Code, Failure, Purge, Source, Standing};
use crate::claims::{AccountClaims, FOREVER, Operator, OperatorKey, OperatorSeed, Reservation, Target, UnixTime};

/// The served JWT, and the facts from it that are needed without decoding it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Served {
    pub jwt: String,
    pub name: String,
    pub issuer: Option<OperatorKey>,
    pub issued_at: UnixTime,
    pub expires_at: Option<UnixTime>,
    /// The generation that first had this expiry.
    pub expiry_generation: i64,
    pub reservation: Reservation,
    /// When this became the served JWT.
    pub since: UnixTime,
}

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

/// How much of the size limit a change may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Room {
    /// It leaves enough that the account can still be locked out.
    Ordinary,
    All,
}

/// Enough for a `*` revocation, and for a `jti` and `iat` that the source lacked.
const RESERVED_BYTES: usize = 256;

/// For this long a server may still be loading the imports of a replaced generation.
const IMPORT_MEMORY: UnixTime = 120;

impl Signing<'_> {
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
    pub fn render(&mut self, signing: &Signing, room: Room) -> Result<(), Failure> {
        let source = self.source_claims()?;
        let mut claims = self.with_overlay(source.clone());
        let limit = signing.max_bytes.saturating_sub(if room == Room::All { 0 } else { RESERVED_BYTES });

        if let Source::Pushed { jwt } = &self.source {
            let issuer = source.issuer();
            let is_newer = self.generation == 0 || source.issued_at() > self.served.issued_at;
            if claims == source && is_newer && !signing.should_replace(issuer) {
                check_size(jwt, limit)?;
                self.serve(jwt.clone(), &claims, issuer, source.issued_at(), signing.now);
                return Ok(());
            }
        }
        if self.generation > 0
            && !signing.should_replace(self.served.issuer)
            && claims.clone().unsigned() == self.served_claims()?.unsigned()
        {
            return Ok(());
        }
        match self.sign(&claims, signing, limit) {
            // The lock-out covers the other entries, and the record keeps them.
            Err(failure) if failure.code == Code::TooLarge && claims.is_locked_out() => {
                claims.retain_revocations(|target, _| target == Target::Everyone);
                self.sign(&claims, signing, signing.max_bytes)
            }
            // An account that is too large already, as after max_payload was lowered, must be able to shrink.
            Err(failure) if failure.code == Code::TooLarge && self.served.jwt.len() > limit => {
                self.sign(&claims, signing, self.served.jwt.len() - 1).map_err(|_| failure)
            }
            result => result,
        }
    }

    /// Whether the served JWT is claimward's signature on claims that had one before.
    pub fn is_signed_again(&self) -> bool {
        match &self.source {
            Source::Pushed { jwt } => *jwt != self.served.jwt,
            Source::Claims { .. } => self.generation > 1,
        }
    }

    /// A new generation with the same claims.
    pub fn sign_again(&mut self, signing: &Signing) -> Result<(), Failure> {
        self.sign(&self.served_claims()?, signing, signing.max_bytes)
    }

    /// The served JWT as a lock-out, for a cluster that the account has left. The record does not change.
    pub fn locked_jwt(&self, signing: &Signing) -> Result<String, Failure> {
        let mut locked = self.clone();
        locked.overlay.standing = Standing::Suspended;
        locked.render(signing, Room::All)?;
        Ok(locked.served.jwt)
    }

    /// The claims as they are served while the account is not locked out.
    pub fn unlocked_claims(&self, mut claims: AccountClaims) -> AccountClaims {
        for own in &self.overlay.own_keys {
            claims.remove_signing_key(own.key);
            if !own.withdrawn {
                claims.add_signing_key(own.key);
            }
        }
        claims.revoke(&self.overlay.revocations);
        if let Some(&everyone) = self.overlay.revocations.get(&Target::Everyone).filter(|&&time| time < FOREVER) {
            claims.retain_revocations(|target, time| target == Target::Everyone || time > everyone);
        }
        claims
    }

    fn with_overlay(&self, source: AccountClaims) -> AccountClaims {
        let mut claims = self.unlocked_claims(source);
        if matches!(self.overlay.standing, Standing::Suspended | Standing::Deleted { .. }) {
            claims.lock_out();
        }
        if matches!(self.overlay.standing, Standing::Deleted { purge: Purge::Done, .. }) {
            claims.remove_jetstream();
        }
        claims
    }

    fn sign(&mut self, claims: &AccountClaims, signing: &Signing, limit: usize) -> Result<(), Failure> {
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
        self.serve(jwt, claims, Some(seed.public()), issued_at, signing.now);
        Ok(())
    }

    fn serve(
        &mut self,
        jwt: String,
        claims: &AccountClaims,
        issuer: Option<OperatorKey>,
        issued_at: UnixTime,
        now: UnixTime,
    ) {
        if now.saturating_sub(self.served.since) > IMPORT_MEMORY {
            self.imports = self.served_claims().map(|replaced| replaced.imported_accounts()).unwrap_or_default();
        }
        self.imports.extend(claims.imported_accounts());
        self.generation += 1;
        self.served = Served {
            jwt,
            name: claims.name().to_owned(),
            issuer,
            issued_at,
            expires_at: claims.expires_at(),
            expiry_generation: match claims.expires_at() == self.served.expires_at {
                true => self.served.expiry_generation,
                false => self.generation,
            },
            reservation: claims.reservation(),
            since: now,
        };
    }
}

fn check_size(jwt: &str, limit: usize) -> Result<(), Failure> {
    if jwt.len() <= limit {
        return Ok(());
    }
    let detail = format!(
        "the account's JWT would have {} bytes, and the servers' max_payload leaves room for {limit}; if revocations \
         fill it, revoke \"*\", then lift the entries of single users",
        jwt.len()
    );
    Err(Failure::new(Code::TooLarge, detail))
}
