//! An account's record: what its owner said, what claimward lays over it, and what is served.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Code, Failure, served::Served};
use crate::claims::{AccountClaims, AccountKey, Revocations, Target, UnixTime};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub key: AccountKey,
    pub cluster: String,
    /// Whether the cluster was named, or was the default.
    pub explicit_cluster: bool,
    pub external_id: Option<String>,
    pub source: Source,
    /// The highest `iat` of a source that was replaced. It is above the source's only after a forced push.
    pub replaced_issued_at: UnixTime,
    pub overlay: Overlay,
    pub served: Served,
    /// 0 until there is a served JWT; then it rises by one with each new one.
    pub generation: i64,
    /// The accounts that this or a recent generation imports from. A server loads those before it applies a JWT.
    pub imports: BTreeSet<AccountKey>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Pushed { jwt: String },
    Claims { claims: AccountClaims, edited_at: UnixTime },
}

/// What no later push can undo.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Overlay {
    pub standing: Standing,
    pub revocations: Revocations,
    pub own_keys: Vec<OwnKey>,
    /// It is locked out, and may still have connections that the callout approved or, if deleted, logins.
    pub ending: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// Being created. After `until` it is torn down.
    Pending {
        until: UnixTime,
    },
    #[default]
    Active,
    Suspended,
    /// `abandoned` marks a creation that failed: nobody ever got credentials.
    Deleted {
        purge: Purge,
        abandoned: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purge {
    NotAsked,
    Asked,
    Done,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Active,
    Suspended,
    Deleted,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Active, Self::Suspended, Self::Deleted];

    pub fn name(self) -> String {
        super::audit::wire_name(self)
    }
}

/// A signing key that claimward made for the account's users.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OwnKey {
    pub key: AccountKey,
    pub seed: Option<Sealed>,
    /// A withdrawn key is remembered, so that a JWT pulled earlier cannot bring it back.
    pub withdrawn: bool,
}

/// A secret, encrypted with the master key and bound to its record.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sealed(pub String);

impl Account {
    pub fn new(key: AccountKey, cluster: &str, explicit_cluster: bool, source: Source) -> Self {
        Self {
            key,
            cluster: cluster.to_owned(),
            explicit_cluster,
            external_id: None,
            source,
            replaced_issued_at: 0,
            overlay: Overlay::default(),
            served: Served::default(),
            generation: 0,
            imports: BTreeSet::new(),
        }
    }

    pub fn state(&self) -> State {
        match self.overlay.standing {
            Standing::Pending { .. } => State::Pending,
            Standing::Active => State::Active,
            Standing::Suspended => State::Suspended,
            Standing::Deleted { .. } => State::Deleted,
        }
    }

    /// From when the record has a step left that claimward must finish by itself.
    pub fn unfinished_from(&self) -> Option<UnixTime> {
        match self.overlay.standing {
            Standing::Pending { until } => Some(until),
            Standing::Deleted { purge: Purge::Asked, .. } => Some(0),
            _ => self.overlay.ending.then_some(0),
        }
    }

    pub fn source_claims(&self) -> Result<AccountClaims, Failure> {
        match &self.source {
            Source::Pushed { jwt } => self.claims_of(jwt),
            Source::Claims { claims, .. } => Ok(claims.clone()),
        }
    }

    pub fn served_claims(&self) -> Result<AccountClaims, Failure> {
        self.claims_of(&self.served.jwt)
    }

    /// The JWT was good when it was stored, so this is no fault of a request.
    fn claims_of(&self, jwt: &str) -> Result<AccountClaims, Failure> {
        AccountClaims::of_stored(jwt).map_err(|error| {
            let detail = format!("the record of account {} is damaged ({error}); restore a backup", self.key);
            Failure::new(Code::StoreUnavailable, detail)
        })
    }

    pub fn source_issued_at(&self) -> Result<UnixTime, Failure> {
        match &self.source {
            Source::Pushed { .. } => Ok(self.source_claims()?.issued_at()),
            Source::Claims { edited_at, .. } => Ok(*edited_at),
        }
    }

    pub fn require_not_deleted(&self) -> Result<(), Failure> {
        if self.state() != State::Deleted {
            return Ok(());
        }
        let detail = format!("account {} is deleted; an administrator can push it with ?restore=true", self.key);
        Err(Failure::new(Code::Deleted, detail))
    }

    /// Makes edited claims the source, and says whether the edit changes who has authority over the account.
    pub fn replace_claims(&mut self, mut claims: AccountClaims, now: UnixTime) -> Result<bool, Failure> {
        self.require_not_deleted()?;
        super::push::refuse_lock_out(&claims)?;
        let mut before = self.source_claims()?.unsigned();
        // The claims may be a copy of the served ones. What the overlay put there stays the overlay's.
        let in_source = before.revocations();
        claims.retain_revocations(|target, time| {
            self.overlay.revocations.get(&target) != Some(&time) || in_source.get(&target) == Some(&time)
        });
        for own in &self.overlay.own_keys {
            claims.remove_signing_key(own.key);
            before.remove_signing_key(own.key);
        }
        let authority = claims.differs_in_authority(&before);
        if claims != before {
            self.source = Source::Claims { claims, edited_at: now.max(self.source_issued_at()?) };
        }
        Ok(authority)
    }

    pub fn revoke(&mut self, target: Target, until: UnixTime) -> Result<(), Failure> {
        self.require_not_deleted()?;
        let revocations = &mut self.overlay.revocations;
        if target == Target::Everyone {
            revocations.retain(|_, time| *time > until);
        }
        revocations.entry(target).and_modify(|time| *time = until.max(*time)).or_insert(until);
        Ok(())
    }

    /// Says whether there was an entry to lift.
    pub fn lift(&mut self, target: Target) -> Result<bool, Failure> {
        self.require_not_deleted()?;
        let in_source = self.source_claims()?.revocations().get(&target).copied();
        if in_source.is_some() && in_source >= self.overlay.revocations.get(&target).copied() {
            let detail =
                format!("the account's own claims revoke {target}; push or patch them without that entry first");
            return Err(Failure::new(Code::RevokedInSource, detail));
        }
        Ok(self.overlay.revocations.remove(&target).is_some())
    }

    pub fn suspend(&mut self) -> Result<(), Failure> {
        self.require_not_deleted()?;
        self.overlay.ending |= self.overlay.standing != Standing::Suspended;
        self.overlay.standing = Standing::Suspended;
        Ok(())
    }

    pub fn resume(&mut self, now: UnixTime) -> Result<(), Failure> {
        self.require_not_deleted()?;
        if self.overlay.standing == Standing::Suspended {
            // Servers would not apply an expired JWT, and would stay locked.
            super::push::check_validity(&self.source_claims()?, now)?;
            (self.overlay.standing, self.overlay.ending) = (Standing::Active, false);
        }
        Ok(())
    }

    /// Locks the account out for good and erases its seeds. A purge never goes back a step.
    pub fn delete(&mut self, purge: Purge) {
        self.overlay.ending |= matches!(self.overlay.standing, Standing::Active | Standing::Suspended);
        self.overlay.standing = match self.overlay.standing {
            Standing::Deleted { purge: earlier, abandoned } => {
                Standing::Deleted { purge: purge.max(earlier), abandoned }
            }
            standing => Standing::Deleted { purge, abandoned: matches!(standing, Standing::Pending { .. }) },
        };
        for own in &mut self.overlay.own_keys {
            (own.seed, own.withdrawn) = (None, true);
        }
    }

    pub fn add_own_key(&mut self, key: AccountKey, seed: Sealed) {
        self.overlay.own_keys.push(OwnKey { key, seed: Some(seed), withdrawn: false });
    }

    /// The sealed seed with which claimward issues this account's users.
    pub fn own_seed(&self) -> Option<&Sealed> {
        self.overlay.own_keys.iter().find_map(|own| own.seed.as_ref())
    }

    /// What this account's seeds are bound to when they are sealed.
    pub fn seal_context(&self) -> String {
        format!("account {}", self.key)
    }
}
