//! An account's claims. They are kept as JSON, so that an edit loses no field that a newer producer wrote.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    AccountKey, ClaimError, FOREVER, Jwt, OperatorKey, OperatorSeed, UnixTime, User, UserKey,
    jwt::{self, entries, integer, list, string},
    rules,
    shape::{self, Unknown},
};

/// A JSON object in which every known field has its type.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AccountClaims(Value);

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
        Self(json!({"name": name, "sub": key, "nats": {"limits": limits, "type": "account", "version": 2}}))
    }

    /// The claims of an account JWT, if a server would load them.
    pub fn validate(jwt: &Jwt) -> Result<Self, ClaimError> {
        Self::checked(jwt.claims().clone())
    }

    /// The claims of a token that was validated before it was stored.
    pub fn of_stored(token: &str) -> Result<Self, ClaimError> {
        jwt::payload(token).map(Self)
    }

    fn checked(claims: Value) -> Result<Self, ClaimError> {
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

    pub fn unsigned(mut self) -> Self {
        remove(&mut self.0, ["iss", "iat", "jti"]);
        self
    }

    pub fn sign(&self, issuer: &OperatorSeed, issued_at: UnixTime) -> String {
        jwt::sign(self.0.clone(), issuer, issued_at)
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

    pub fn is_locked_out(&self) -> bool {
        self.0["nats"]["revocations"]["*"] == FOREVER
    }

    fn jetstream_tiers(&self) -> Vec<&Value> {
        let limits = &self.0["nats"]["limits"];
        let tiers: Vec<&Value> = entries(&limits["tiered_limits"]).map(|(_, tier)| tier).collect();
        if tiers.is_empty() { vec![limits] } else { tiers }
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

    /// Why a server that holds these claims would turn the user away, if it would.
    pub fn refusal_of(&self, user: &User, strict_signing_keys: bool) -> Option<&'static str> {
        let nats = &self.0["nats"];
        let signing_key =
            list(&nats["signing_keys"]).iter().rfind(|key| rules::signing_key(key) == user.issuer.as_str());
        if signing_key.is_none() && (strict_signing_keys || self.0["sub"] != user.issuer.as_str()) {
            Some("the key that issued it is not among the signing keys")
        } else if signing_key.is_some_and(Value::is_object) && user.has_own_limits() {
            Some("the key that issued it would be scoped")
        } else if self.revoked_until(user.key).is_some_and(|time| time >= user.jwt.issued_at()) {
            Some("it would be revoked")
        } else if self.closed_limits().next().is_some() {
            Some("the limit on connections, subscriptions or payload would be 0 or below -1, or overflow 32 bits")
        } else if user.is_bearer() && nats["limits"]["disallow_bearer"] == true {
            Some("bearer users would be refused")
        } else if self.has_callout()
            && !list(&nats["authorization"]["auth_users"]).iter().any(|key| key == user.key.as_str())
        {
            Some("it is not among the auth_users, so it would be sent to the auth callout")
        } else {
            None
        }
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

    /// Drops every connection and admits none.
    ///
    /// A connection limit of 0 would break the account's JetStream on 2.10.27. An expired account that owns streams
    /// makes a server unhealthy, hence no `exp`. Imports and exports would go on feeding its streams.
    pub fn lock_out(&mut self) {
        self.revoke(&[(Target::Everyone, FOREVER)].into());
        remove(&mut self.0, ["exp"]);
        remove(&mut self.0["nats"], ["imports", "exports"]);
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

/// RFC 7396.
pub fn merge_patch(target: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else {
        *target = patch.clone();
        return;
    };
    if !target.is_object() {
        *target = Value::Object(Map::new());
    }
    // In one pass, since each removal alone would move all that follow it.
    if let Value::Object(members) = target {
        members.retain(|name, _| !changes.get(name).is_some_and(Value::is_null));
    }
    for (name, change) in changes.iter().filter(|(_, change)| !change.is_null()) {
        merge_patch(&mut target[name], change);
    }
}

fn remove<'a>(object: &mut Value, names: impl IntoIterator<Item = &'a str>) {
    if let Value::Object(members) = object {
        for name in names {
            members.shift_remove(name);
        }
    }
}

/// Whether a server reads this as the zero value of its type.
pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_blank),
        other => other.is_null() || *other == false || *other == 0 || *other == "",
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
