//! An account's record: what its owner said, what claimward lays over it, and what is served.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::OnceLock,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Code, Enforcement, Failure, OpenConnection, Version, generations::Generations};
use crate::claims::{
    AccountClaims, AccountKey, FAR_FUTURE, FOREVER, OperatorKey, Privileges, Reservation, Revocations, ShareHalves,
    Target, UnixTime, UserKey,
};

/// What is at its default is not written, so that three usual accounts fit a page of the store.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub key: AccountKey,
    pub cluster: String,
    /// Whether the cluster was named, or was the default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub explicit_cluster: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub external_id: Option<String>,
    pub source: Source,
    /// Claimward made its key and dropped the seed, so nobody can sign as the account itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub identity_dropped: bool,
    /// The highest `iat` of a source that was replaced. It is above the source's only after a forced push.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaced_issued_at: UnixTime,
    #[serde(default, skip_serializing_if = "is_default")]
    pub overlay: Overlay,
    pub served: Served,
    /// 0 until there is a served JWT; then it rises by one with each new one.
    pub generation: i64,
    /// The accounts that this or a recent generation imports from. A server loads those before it applies a JWT.
    #[serde(default, skip_serializing_if = "is_default")]
    pub imports: BTreeSet<AccountKey>,
    /// What is left to do before open connections are under the served claims too.
    #[serde(default, skip_serializing_if = "is_default", rename = "sweep")]
    pub enforcement: Option<Enforcement>,
    #[serde(default)]
    pub history: Generations,
    /// Exports that an edit has removed, for their revocations, which hold again if the export comes back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub removed_exports: Vec<serde_json::Value>,
    /// The `owner` that a request has given it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub managed_by: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Pushed {
        jwt: String,
        #[serde(skip)]
        decoded: Decoded,
    },
    Claims {
        claims: AccountClaims,
        edited_at: UnixTime,
    },
}

/// A pushed JWT's claims, which one write asks for many times.
#[derive(Debug, Clone, Default)]
pub struct Decoded(OnceLock<AccountClaims>);

/// The JWT beside it decides.
impl PartialEq for Decoded {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Source {
    pub fn pushed(jwt: impl Into<String>) -> Self {
        Self::Pushed { jwt: jwt.into(), decoded: Decoded::default() }
    }

    pub(super) fn decoded(jwt: &str, claims: &AccountClaims) -> Self {
        Self::Pushed { jwt: jwt.to_owned(), decoded: Decoded(claims.clone().into()) }
    }
}

/// What no later push can undo.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Overlay {
    #[serde(rename = "standing")]
    pub lifecycle: Lifecycle,
    pub revocations: Revocations,
    /// It has had a user that is dated past the year 9999, so no revocation is shortened and a lock-out is for ever.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_far_dated: bool,
    pub own_keys: Vec<OwnKey>,
    /// Each has at least one of the keys.
    #[serde(default, skip_serializing_if = "is_default")]
    pub roles: BTreeMap<String, Privileges>,
    /// The `owner` that a request has given a role. It outlasts the role for as long as a key of that is remembered.
    #[serde(default, skip_serializing_if = "is_default")]
    pub role_owners: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub shares: Shares,
    /// The source's revocations that can stop nobody, and are left out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dropped: Revocations,
    /// When to look for revocations that can stop nobody any more.
    #[serde(default, skip_serializing_if = "is_default")]
    pub review_at: Option<UnixTime>,
    /// The `iat` of the latest JWT from which a revocation was adopted. The store may lack users' JWTs from before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adopted_at: Option<UnixTime>,
    /// Set while the latest edit of `signing_keys` is one that withdrew a key of claimward's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub withdrawal: Option<Withdrawal>,
    /// It is locked out, and may still have connections that the callout approved or, if deleted, logins.
    pub ending: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lifecycle {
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

/// The served JWT, and the facts from it that are needed without decoding it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Served {
    #[serde(default, skip_serializing_if = "is_default")]
    pub jwt: String,
    pub name: String,
    pub issuer: Option<OperatorKey>,
    pub issued_at: UnixTime,
    #[serde(default, skip_serializing_if = "is_default")]
    pub expires_at: Option<UnixTime>,
    /// The generation that first had this expiry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expiry_generation: i64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reservation: Reservation,
    /// When this became the served JWT.
    pub since: UnixTime,
    /// Whether the JWT that it replaced had expired.
    #[serde(default, skip_serializing_if = "is_default")]
    pub renewed: bool,
    /// `None` in a record from before format 3.
    #[serde(default, rename = "marks")]
    pub watermarks: Option<Watermarks>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Watermarks {
    /// The `iat` of the latest JWT that let somebody back in. No later one revokes more than the served one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub relaxed_at: UnixTime,
    /// The `iat` of the latest JWT that changed more than the revocations.
    pub edited_at: UnixTime,
    /// The latest replaced generation that revoked past the year 9999, which a server's account report cannot print, or
    /// 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub opaque_generation: i64,
    /// Set while the latest changes were stored without reading the servers: the `iat` that was served before them, and
    /// the time of the first. This store signed nothing in between, so a JWT of claimward's from then is a lost one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gap: Option<(UnixTime, UnixTime)>,
}

impl Watermarks {
    pub(super) fn is_in_gap(&self, issued_at: UnixTime) -> bool {
        self.gap.is_some_and(|(after, before)| after < issued_at && issued_at < before)
    }
}

/// The latest `signing_keys` list that withdrew claimward's key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Withdrawal {
    /// A digest of the list that made it.
    pub(super) list: String,
    pub(super) at: UnixTime,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Active, Self::Suspended, Self::Deleted];

    pub fn name(self) -> String {
        super::audit::wire_name(self)
    }
}

/// An account's part of the shares.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Shares {
    pub halves: ShareHalves,
    /// Those whose half came or went by an adoption or a deletion, so that the other account has to follow.
    pub unchecked: BTreeSet<String>,
    /// The version of the latest share's record for which halves were removed. Writing it makes a request that is about
    /// to add an outdated half lose its compare-and-set.
    pub as_of: Version,
}

/// A signing key that claimward made for the account's users.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OwnKey {
    pub key: AccountKey,
    pub seed: Option<Sealed>,
    /// A withdrawn key is remembered, so that a JWT pulled earlier cannot bring it back.
    pub withdrawn: bool,
    /// Its withdrawal was adopted, so the store may lack what else happened to its users.
    #[serde(default, skip_serializing_if = "is_default")]
    pub withdrawn_elsewhere: bool,
    /// It is scoped to this role.
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Option<String>,
    /// Set once it is rotated: it signs no more users, and is withdrawn then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retires_at: Option<UnixTime>,
}

/// A secret, encrypted with the master key and bound to its record.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sealed(pub String);

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Account {
    pub fn new(key: AccountKey, cluster: &str, explicit_cluster: bool, source: Source) -> Self {
        Self {
            key,
            cluster: cluster.to_owned(),
            explicit_cluster,
            external_id: None,
            identity_dropped: matches!(source, Source::Claims { .. }),
            source,
            replaced_issued_at: 0,
            overlay: Overlay::default(),
            served: Served::default(),
            generation: 0,
            imports: BTreeSet::new(),
            enforcement: None,
            history: Generations::default(),
            removed_exports: Vec::new(),
            managed_by: None,
        }
    }

    pub fn state(&self) -> State {
        match self.overlay.lifecycle {
            Lifecycle::Pending { .. } => State::Pending,
            Lifecycle::Active => State::Active,
            Lifecycle::Suspended => State::Suspended,
            Lifecycle::Deleted { .. } => State::Deleted,
        }
    }

    pub fn etag(&self) -> String {
        self.generation.to_string()
    }

    /// From when the record has a step left that claimward must finish by itself.
    pub fn unfinished_from(&self) -> Option<UnixTime> {
        match self.overlay.lifecycle {
            Lifecycle::Pending { until } => Some(until),
            Lifecycle::Deleted { purge: Purge::Asked, .. } => Some(0),
            _ if self.overlay.ending || self.enforcement.is_some() || !self.overlay.shares.unchecked.is_empty() => {
                Some(0)
            }
            Lifecycle::Deleted { .. } => None,
            _ => self.next_retirement().into_iter().chain(self.overlay.review_at).min(),
        }
    }

    pub fn source_claims(&self) -> Result<AccountClaims, Failure> {
        self.claims_in(&self.source)
    }

    pub fn claims_in(&self, source: &Source) -> Result<AccountClaims, Failure> {
        match source {
            Source::Pushed { jwt, decoded: Decoded(known) } => match known.get() {
                Some(claims) => Ok(claims.clone()),
                None => self.claims_of(jwt).map(|claims| known.get_or_init(|| claims).clone()),
            },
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
        claims.remove_shares();
        before.remove_shares();
        let authority = claims.differs_in_authority(&before);
        if !claims.says_the_same_as(&before) {
            // Later than a pushed JWT even within its second, so that pushing that again cannot undo the edit.
            let lead = UnixTime::from(matches!(self.source, Source::Pushed { .. }));
            self.source = Source::Claims { claims, edited_at: now.max(self.source_issued_at()?.saturating_add(lead)) };
        }
        Ok(authority)
    }

    pub fn revoke(&mut self, target: Target, until: UnixTime) -> Result<(), Failure> {
        self.require_not_deleted()?;
        self.overlay.has_far_dated |= until > FAR_FUTURE;
        let revocations = &mut self.overlay.revocations;
        if target == Target::Everyone {
            revocations.retain(|_, time| *time > until);
        }
        revocations.entry(target).and_modify(|time| *time = until.max(*time)).or_insert(until);
        Ok(())
    }

    /// Leaves out a user's revocations until a time, whether they are the overlay's or the source's.
    pub fn drop_revocations(&mut self, users: &[(UserKey, UnixTime)]) -> Result<(), Failure> {
        let in_source = self.source_claims()?.revocations();
        for (target, until) in users.iter().map(|&(user, until)| (Target::User(user), until)) {
            if self.overlay.revocations.get(&target) <= Some(&until) {
                self.overlay.revocations.remove(&target);
            }
            self.overlay
                .dropped
                .extend(in_source.get(&target).filter(|&&time| time <= until).map(|&time| (target, time)));
        }
        Ok(())
    }

    /// The users that are still connected after servers have applied a revocation of `*` until a time, each with the
    /// time that revokes it. What claimward has signed is dated after that revocation only if it was issued after it.
    pub fn users_missed_by<'a>(
        &self,
        until: UnixTime,
        open: impl Iterator<Item = &'a OpenConnection>,
    ) -> BTreeMap<UserKey, UnixTime> {
        let mut missed = BTreeMap::new();
        for one in open.filter(|one| !self.overlay.own_keys.iter().any(|own| Some(own.key) == one.signing_key)) {
            // Newer servers show no bearer's JWT, so its date is unknown.
            let issued_at = one.issued_at.unwrap_or(FAR_FUTURE);
            if let Some(user) = one.key.filter(|_| issued_at > until) {
                missed.entry(user).and_modify(|time| *time = issued_at.max(*time)).or_insert(issued_at);
            }
        }
        missed
    }

    /// Makes what shuts the user out until the year 9999 last for ever. For a user whose JWT is dated later.
    pub fn extend_denials_of(&mut self, user: UserKey) {
        let is_locked_out = matches!(self.state(), State::Suspended | State::Deleted);
        let revocation = self.overlay.revocations.get_mut(&Target::User(user)).filter(|time| **time == FAR_FUTURE);
        self.overlay.has_far_dated |= is_locked_out || revocation.is_some();
        revocation.into_iter().for_each(|time| *time = FOREVER);
    }

    /// Whether the user, or without one anybody, is meant to be out for all time and is revoked only until the year 9999.
    pub fn is_denied_until_9999(&self, served: &AccountClaims, user: Option<UserKey>) -> bool {
        let is_locked_out = matches!(self.state(), State::Suspended | State::Deleted);
        let ends_then = |target| served.reach_of(target) == Some(FAR_FUTURE);
        let is_for_all_time = |target| self.overlay.revocations.get(&target) == Some(&FAR_FUTURE);
        match user.map(Target::User) {
            Some(user) => (is_locked_out || is_for_all_time(user)) && ends_then(user),
            None if is_locked_out => ends_then(Target::Everyone),
            None => self.overlay.revocations.keys().any(|&user| is_for_all_time(user) && ends_then(user)),
        }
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
        self.overlay.ending |= self.overlay.lifecycle != Lifecycle::Suspended;
        self.overlay.lifecycle = Lifecycle::Suspended;
        Ok(())
    }

    pub fn resume(&mut self, now: UnixTime) -> Result<(), Failure> {
        self.require_not_deleted()?;
        if self.overlay.lifecycle == Lifecycle::Suspended {
            // Servers would not apply an expired JWT, and would stay locked.
            super::push::check_validity(&self.source_claims()?, now)?;
            (self.overlay.lifecycle, self.overlay.ending) = (Lifecycle::Active, false);
        }
        Ok(())
    }

    /// Locks the account out for good and erases its seeds. A purge never goes back a step.
    pub fn delete(&mut self, purge: Purge) {
        self.overlay.ending |= matches!(self.overlay.lifecycle, Lifecycle::Active | Lifecycle::Suspended);
        self.overlay.lifecycle = match self.overlay.lifecycle {
            Lifecycle::Deleted { purge: earlier, abandoned } => {
                Lifecycle::Deleted { purge: purge.max(earlier), abandoned }
            }
            lifecycle => Lifecycle::Deleted { purge, abandoned: matches!(lifecycle, Lifecycle::Pending { .. }) },
        };
        self.overlay.own_keys.iter_mut().for_each(OwnKey::withdraw);
        self.overlay.roles.clear();
        self.replace_shares(ShareHalves::new());
    }

    /// What this account's seeds are bound to when they are sealed.
    pub fn seal_context(&self) -> String {
        format!("account {}", self.key)
    }
}
