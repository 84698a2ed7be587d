//! An account's claims. They are kept as JSON, so that an edit loses no field that a newer producer wrote.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    AccountKey, ClaimError, Jwt, OperatorKey, OperatorSeed, UnixTime, UserKey,
    jwt::{self, entries, integer, list, string},
    merge_patch, rules,
    shape::{self, Unknown},
    values::{SharedJson, is_blank, remove},
};

const SIGNATURE_FIELDS: [&str; 3] = ["iss", "iat", "jti"];

/// A JSON object in which every known field has its type.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AccountClaims(pub(super) SharedJson);

/// Whom a revocation covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Target {
    Everyone,
    User(UserKey),
}

/// Each entry covers its target's JWTs whose `iat` is at or below the time.
pub type Revocations = BTreeMap<Target, UnixTime>;

/// Bytes of JetStream storage that a single server sets aside for an account.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reservation {
    pub memory: i64,
    pub disk: i64,
}

impl AccountClaims {
    /// An account without limits and without JetStream. A missing limit would be 0.
    pub fn unlimited(key: AccountKey, name: &str) -> Self {
        let limits = json!({
            "subs": -1, "data": -1, "payload": -1, "imports": -1, "exports": -1, "wildcards": true, "conn": -1, "leaf": -1,
        });
        Self(json!({"name": name, "sub": key, "nats": {"limits": limits, "type": "account", "version": 2}}).into())
    }

    /// The claims of an account JWT, if a server would load them.
    pub fn validate(jwt: &Jwt) -> Result<Self, ClaimError> {
        Self::checked(jwt.claims.clone())
    }

    /// The claims of a token that was validated before it was stored.
    pub fn of_stored(token: &str) -> Result<Self, ClaimError> {
        Ok(Self(jwt::payload(token)?.into()))
    }

    fn checked(claims: SharedJson) -> Result<Self, ClaimError> {
        shape::check_account(&claims, Unknown::Kept)?;
        rules::check_account(&claims)?;
        Ok(Self(claims))
    }

    /// Applies a JSON merge patch. `iss`, `iat` and `jti` belong to a signature, and are left out.
    pub fn patched(&self, patch: &Value) -> Result<Self, ClaimError> {
        if !patch.is_object() {
            return Err(ClaimError::invalid("claims", "must be an object"));
        }
        shape::check_account(patch, Unknown::Refused)?;
        let mut claims = self.0.clone();
        merge_patch(&mut claims, patch);
        for fixed in ["/sub", "/type", "/nats/type", "/nats/version"] {
            if claims.pointer(fixed) != self.0.pointer(fixed) {
                return Err(ClaimError::invalid(&fixed[1..].replace('/', "."), "cannot be changed"));
            }
        }
        Ok(Self::checked(claims)?.unsigned())
    }

    /// Applies a merge patch to an unlimited account. Leaving a field out must neither let a revoked user in nor
    /// take JetStream from under a stream, so those fields start from what they are here.
    pub fn replaced(&self, key: AccountKey, patch: &Value) -> Result<Self, ClaimError> {
        const STORAGE: [&str; 2] = ["mem_storage", "disk_storage"];
        let (mut base, limits) = (Self::unlimited(key, self.name()), &self.0["nats"]["limits"]);
        if let Some(revocations) = self.0["nats"].get("revocations") {
            base.0["nats"]["revocations"] = revocations.clone();
        }
        // Limits are either flat or in tiers, and a patch that names the other kind starts afresh.
        let (wanted, is_tiered) = (&patch["nats"]["limits"], self.tier_names().next().is_some());
        let wants_tiers = entries(&wanted["tiered_limits"]).next().is_some();
        let wants_flat = !wants_tiers && STORAGE.iter().any(|name| wanted.get(name).is_some());
        let is_explicit =
            wanted.get("tiered_limits").is_some() || STORAGE.iter().all(|name| wanted.get(name).is_some());
        if wants_flat && is_tiered && !is_explicit {
            let problem = "this would drop the tiers' storage; name both mem_storage and disk_storage, or set tiered_limits to null";
            return Err(ClaimError::invalid("nats.limits", problem));
        }
        let is_kept = |name: &&str| match *name {
            "tiered_limits" => !wants_flat,
            _ => !wants_tiers && !is_tiered,
        };
        for name in shape::jetstream_limit_names().filter(is_kept).filter(|name| !limits[name].is_null()) {
            base.0["nats"]["limits"][name] = limits[name].clone();
        }
        base.patched(patch)
    }

    /// Applies a merge patch to an unlimited account, and keeps only the name and the revocations.
    pub fn reset(&self, key: AccountKey, patch: &Value) -> Result<Self, ClaimError> {
        Self::unlimited(key, self.name()).patched(patch).map(|claims| claims.with_revocations_of(self))
    }

    pub fn with_revocations_of(mut self, other: &Self) -> Self {
        self.revoke(&other.revocations());
        self
    }

    /// Whether the two differ only in their signatures, or in how they write that they have no signing keys or
    /// revocations.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        let substance = |claims: &Self| {
            let mut claims = claims.clone().unsigned().0;
            if let Some(Value::Object(nats)) = claims.get_mut("nats") {
                let is_empty = |value: &Value| list(value).is_empty() && entries(value).next().is_none();
                nats.retain(|name, value| {
                    !(matches!(name.as_str(), "signing_keys" | "revocations") && is_empty(value))
                });
            }
            claims
        };
        substance(self) == substance(other)
    }

    pub fn differs_only_in_signature(&self, other: &Self) -> bool {
        let mut fields = entries(&self.0).chain(entries(&other.0)).map(|(name, _)| name.as_str());
        fields.all(|name| SIGNATURE_FIELDS.contains(&name) || self.0.get(name) == other.0.get(name))
    }

    pub fn unsigned(mut self) -> Self {
        remove(&mut self.0, SIGNATURE_FIELDS);
        self
    }

    pub fn sign(&self, issuer: &OperatorSeed, issued_at: UnixTime) -> String {
        jwt::sign(&self.0, issuer, issued_at)
    }

    pub fn json(&self) -> &Value {
        &self.0
    }

    pub fn is_version_1(&self) -> bool {
        jwt::is_version_1(&self.0)
    }

    pub fn name(&self) -> &str {
        string(&self.0["name"])
    }

    /// `None` unless an operator key signed these claims.
    pub fn issuer(&self) -> Option<OperatorKey> {
        string(&self.0["iss"]).parse().ok()
    }

    pub fn issued_at(&self) -> UnixTime {
        integer(&self.0["iat"])
    }

    pub fn expires_at(&self) -> Option<UnixTime> {
        jwt::expiry(&self.0)
    }

    pub fn not_before(&self) -> UnixTime {
        integer(&self.0["nbf"])
    }

    /// The limits that leave a client nothing. Only -1 is unlimited, and a missing one is 0. 2.10 keeps only their
    /// low 32 bits.
    pub fn closed_limits(&self) -> impl Iterator<Item = &'static str> {
        ["conn", "subs", "payload"].into_iter().filter(|name| {
            let limit = integer(&self.0["nats"]["limits"][name]);
            limit < -1 || !matches!(limit as i32, -1 | 1..)
        })
    }

    pub fn imported_accounts(&self) -> BTreeSet<AccountKey> {
        list(&self.0["nats"]["imports"]).iter().filter_map(|import| string(&import["account"]).parse().ok()).collect()
    }

    /// Whether service imports from different accounts overlap, which nats-server 2.10 refuses.
    pub fn service_imports_overlap(&self) -> bool {
        rules::service_imports_overlap(&self.0)
    }

    /// Entries for anything but a user key or `*` revoke nobody, and are not listed.
    pub fn revocations(&self) -> Revocations {
        let revocations = entries(&self.0["nats"]["revocations"]);
        revocations.filter_map(|(target, time)| Some((target.parse().ok()?, integer(time)))).collect()
    }

    /// The latest `iat` with which this user would be refused.
    pub fn revoked_until(&self, user: UserKey) -> Option<UnixTime> {
        ["*", user.as_str()].iter().filter_map(|target| self.0["nats"]["revocations"][target].as_i64()).max()
    }

    /// Whether a revocation of a user or an activation has a time that is not in the years 0 to 9999 in every zone.
    pub fn revokes_beyond_the_calendar(&self) -> bool {
        const CALENDAR: std::ops::Range<UnixTime> = -62_167_132_800..253_402_214_400;
        let holders = list(&self.0["nats"]["exports"]).iter().chain([&self.0["nats"]]);
        holders.flat_map(|holder| entries(&holder["revocations"])).any(|(_, time)| !CALENDAR.contains(&integer(time)))
    }

    fn jetstream_tiers(&self) -> Vec<&Value> {
        let limits = &self.0["nats"]["limits"];
        let tiers: Vec<&Value> = entries(&limits["tiered_limits"]).map(|(_, tier)| tier).collect();
        if tiers.is_empty() { vec![limits] } else { tiers }
    }

    pub fn tier_names(&self) -> impl Iterator<Item = &str> {
        entries(&self.0["nats"]["limits"]["tiered_limits"]).map(|(name, _)| name.as_str())
    }

    pub fn uses_jetstream(&self) -> bool {
        let has_storage = |tier: &&Value| integer(&tier["mem_storage"]) != 0 || integer(&tier["disk_storage"]) != 0;
        self.jetstream_tiers().iter().any(has_storage)
    }

    pub fn reservation(&self) -> Reservation {
        let tiers = self.jetstream_tiers();
        let total = |name| tiers.iter().map(|tier| integer(&tier[name]).max(0)).fold(0, i64::saturating_add);
        Reservation { memory: total("mem_storage"), disk: total("disk_storage") }
    }

    pub fn has_signing_key(&self, key: AccountKey) -> bool {
        list(&self.0["nats"]["signing_keys"]).iter().any(|entry| rules::signing_key(entry) == key.as_str())
    }

    pub fn exports_subject(&self, literal: &str) -> bool {
        list(&self.0["nats"]["exports"])
            .iter()
            .any(|export| super::subject::contains(string(&export["subject"]), literal))
    }

    pub fn has_callout(&self) -> bool {
        !list(&self.0["nats"]["authorization"]["auth_users"]).is_empty()
    }

    pub fn callout_xkey(&self) -> Option<super::CurveKey> {
        string(&self.0["nats"]["authorization"]["xkey"]).parse().ok()
    }

    pub fn callout_may_place(&self, account: AccountKey) -> bool {
        list(&self.0["nats"]["authorization"]["allowed_accounts"])
            .iter()
            .any(|allowed| allowed == "*" || allowed == account.as_str())
    }

    /// Raises each target's revocation to the given time, and never lowers one.
    pub fn revoke(&mut self, revocations: &Revocations) {
        for (target, &time) in revocations {
            let entry = &mut self.0["nats"]["revocations"][target.to_string()];
            *entry = entry.as_i64().map_or(time, |earlier| earlier.max(time)).into();
        }
    }

    pub fn retain_revocations(&mut self, keep: impl Fn(Target, UnixTime) -> bool) {
        if let Some(Value::Object(revocations)) = self.0.pointer_mut("/nats/revocations") {
            revocations.retain(|target, time| target.parse().map_or(true, |target| keep(target, integer(time))));
        }
    }

    pub(super) fn exports_mut(&mut self) -> &mut [Value] {
        self.0.pointer_mut("/nats/exports").and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
    }

    pub fn add_signing_key(&mut self, key: AccountKey) {
        match &mut self.0["nats"]["signing_keys"] {
            Value::Array(keys) => keys.push(key.as_str().into()),
            none => *none = json!([key]),
        }
    }

    pub fn remove_signing_key(&mut self, key: AccountKey) {
        if let Some(Value::Array(keys)) = self.0.pointer_mut("/nats/signing_keys") {
            keys.retain(|entry| rules::signing_key(entry) != key.as_str());
        }
    }

    /// Leaves out whatever can name another account.
    pub fn without_other_accounts(mut self) -> Self {
        self.remove_shares();
        self.take_export_revocations();
        remove(&mut self.0["nats"], ["imports", "authorization"]);
        self
    }

    pub fn remove_jetstream(&mut self) {
        if let Some(limits) = self.0.pointer_mut("/nats/limits") {
            remove(limits, shape::jetstream_limit_names());
        }
    }

    /// Whether the two differ in who may sign for the account, who decides its logins, or who is revoked.
    pub fn differs_in_authority(&self, other: &Self) -> bool {
        ["signing_keys", "authorization", "revocations"].iter().any(|field| {
            let (ours, theirs) = (&self.0["nats"][field], &other.0["nats"][field]);
            ours != theirs && !(is_blank(ours) && is_blank(theirs))
        })
    }
}

impl FromStr for Target {
    type Err = ClaimError;

    fn from_str(text: &str) -> Result<Self, ClaimError> {
        if text == "*" { Ok(Self::Everyone) } else { text.parse().map(Self::User) }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everyone => f.write_str("*"),
            Self::User(key) => key.fmt(f),
        }
    }
}

impl TryFrom<String> for Target {
    type Error = ClaimError;

    fn try_from(text: String) -> Result<Self, ClaimError> {
        text.trim().parse()
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}
