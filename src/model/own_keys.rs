//! The signing keys that claimward keeps for an account: one without a role, one for each role, and those that a
//! rotation is about to retire.

use std::collections::BTreeSet;

use super::{Account, Code, Failure, IssuedUser, Sealed, account::OwnKey, etag_of};
use crate::claims::{AccountClaims, AccountKey, Inbox, Privileges, UnixTime, UserAccess, text::quote};

pub const MAX_ROLES: usize = 256;

/// Past this many, the oldest withdrawn keys are forgotten.
const MAX_REMEMBERED: usize = 1024;

pub fn check_role_name(name: &str) -> Result<(), Failure> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if is_plain && name.len() <= 64 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Ok(());
    }
    let detail =
        format!("{} is no role's name: one has 1 to 64 letters, digits and _.- and begins with no mark", quote(name));
    Err(Failure::new(Code::Malformed, detail))
}

impl OwnKey {
    fn new(key: AccountKey, seed: Option<Sealed>, role: Option<String>) -> Self {
        Self { key, seed, withdrawn: false, withdrawn_elsewhere: false, role, retires_at: None }
    }

    pub fn withdraw(&mut self) {
        (self.seed, self.withdrawn, self.retires_at) = (None, true, None);
    }

    /// Whether it is in force for this role, or for users without one.
    pub fn is_for(&self, role: Option<&str>) -> bool {
        !self.withdrawn && self.role.as_deref() == role
    }
}

impl Account {
    pub fn add_own_key(&mut self, key: AccountKey, seed: Sealed, role: Option<&str>) -> Result<(), Failure> {
        if self.overlay.own_keys.len() >= MAX_REMEMBERED {
            // One that the source has would come back.
            let source = self.source_claims()?;
            let oldest = self.overlay.own_keys.iter().position(|own| own.withdrawn && !source.has_signing_key(own.key));
            oldest.map(|place| self.overlay.own_keys.remove(place));
        }
        let role = role.map(str::to_owned);
        self.overlay.own_keys.push(OwnKey::new(key, Some(seed), role));
        Ok(())
    }

    /// The sealed seed with which claimward issues users.
    pub fn own_seed(&self, role: Option<&str>) -> Option<&Sealed> {
        let current = self.overlay.own_keys.iter().filter(|own| own.is_for(role) && own.retires_at.is_none());
        current.into_iter().find_map(|own| own.seed.as_ref())
    }

    /// The seed of the oldest key in force, which every server has had for longest.
    pub fn oldest_seed(&self, role: Option<&str>) -> Option<&Sealed> {
        self.overlay.own_keys.iter().filter(|own| own.is_for(role)).find_map(|own| own.seed.as_ref())
    }

    /// The signing keys of the source, of which claimward has no seed.
    pub fn foreign_keys(&self) -> Result<Vec<AccountKey>, Failure> {
        Ok(self.without_overlay(&self.source_claims()?).signing_keys().map(|(key, _)| key).collect())
    }

    pub fn has_withdrawn(&self, key: AccountKey) -> bool {
        self.overlay.own_keys.iter().any(|own| own.key == key && own.withdrawn)
    }

    /// A revocation that could stop nobody has left the servers' JWT, so a restored store cannot learn of it there.
    pub fn may_have_lost_revocation_of(&self, user: &IssuedUser, restored_at: Option<UnixTime>) -> bool {
        let had_ended = |issuer| self.overlay.own_keys.iter().any(|own| own.key == issuer && own.withdrawn_elsewhere);
        let last = user.longest_lasting(|jwt| had_ended(jwt.issuer));
        last.is_none_or(|jwt| jwt.expires_at.is_some() && jwt.expires_at <= restored_at)
    }

    /// The roles that a pulled JWT has in another form than they are served, or has lost.
    pub fn roles_differing_in(&self, pushed: &AccountClaims) -> Result<BTreeSet<&str>, Failure> {
        if !self.overlay.own_keys.iter().any(|own| pushed.has_signing_key(own.key)) {
            return Ok(BTreeSet::new());
        }
        let served = self.served_claims()?;
        let differing =
            self.overlay.own_keys.iter().filter(|own| served.template_of(own.key) != pushed.template_of(own.key));
        Ok(differing.filter_map(|own| own.role.as_deref()).collect())
    }

    pub fn role(&self, name: &str) -> Result<&Privileges, Failure> {
        let missing = || Failure::new(Code::NotFound, format!("account {} has no role {}", self.key, quote(name)));
        self.overlay.roles.get(name).ok_or_else(missing)
    }

    pub fn role_etag(&self, name: &str) -> Option<String> {
        self.overlay.roles.get(name).map(|role| etag_of(&(role, self.overlay.role_owners.get(name))))
    }

    /// The prefix that a user or a login of this account has to set for its replies, if it has to set one.
    pub fn inbox_prefix(&self, access: &UserAccess, identity: &str) -> Option<String> {
        let privileges = access.role.as_ref().map_or(Some(&access.privileges), |role| self.overlay.roles.get(role))?;
        privileges.inbox_prefix(&Inbox::of(identity))
    }

    /// A new role needs a key before it is rendered.
    pub fn put_role(&mut self, name: &str, privileges: Privileges) -> Result<(), Failure> {
        self.require_not_deleted()?;
        let source = self.without_overlay(&self.source_claims()?);
        // Its users would keep what they have, though the role seemed to have changed.
        if let Some((key, _)) = source.signing_keys().find(|(_, role)| *role == Some(name)) {
            let detail = format!("the account's own signing key {key} has the role {name}; choose another name");
            return Err(Failure::new(Code::NameTaken, detail));
        }
        if privileges.bearer && source.refuses_bearers() {
            return Err(Failure::new(Code::InvalidClaims, "bearer: the account's limits have disallow_bearer"));
        }
        if self.overlay.roles.len() >= MAX_ROLES && !self.overlay.roles.contains_key(name) {
            return Err(Failure::new(Code::TooLarge, format!("an account may have {MAX_ROLES} roles")));
        }
        if self.overlay.roles.insert(name.to_owned(), privileges).is_none() {
            self.overlay.role_owners.remove(name);
        }
        Ok(())
    }

    /// Repeating it is no error, so that a 503 can end in a 200.
    pub fn delete_role(&mut self, name: &str) -> Result<(), Failure> {
        self.require_not_deleted()?;
        if !self.overlay.own_keys.iter().any(|own| own.role.as_deref() == Some(name)) {
            self.role(name)?;
        }
        self.withdraw_keys(|own| own.is_for(Some(name)));
        Ok(())
    }

    /// Makes a key the one that signs, and has the role's others retire by a time. No key gets longer than it had.
    pub fn rotate_key(
        &mut self,
        (key, seed): (AccountKey, Sealed),
        role: Option<&str>,
        retires_at: UnixTime,
    ) -> Result<(), Failure> {
        self.require_not_deleted()?;
        role.map(|name| self.role(name)).transpose()?;
        for own in self.overlay.own_keys.iter_mut().filter(|own| own.is_for(role)) {
            own.retires_at = Some(own.retires_at.map_or(retires_at, |earlier| earlier.min(retires_at)));
        }
        self.add_own_key(key, seed, role)
    }

    pub fn next_retirement(&self) -> Option<UnixTime> {
        self.overlay.own_keys.iter().filter_map(|own| own.retires_at).min()
    }

    pub fn retire_due_keys(&mut self, now: UnixTime) {
        self.withdraw_keys(|own| own.retires_at.is_some_and(|time| time <= now));
    }

    /// A role goes with its last key.
    pub(super) fn withdraw_keys(&mut self, is_meant: impl Fn(&OwnKey) -> bool) {
        let overlay = &mut self.overlay;
        for own in overlay.own_keys.iter_mut().filter(|own| !own.withdrawn && is_meant(own)) {
            own.withdraw();
            // The revocations of its users may be of no use now.
            overlay.review_at = Some(0);
        }
        overlay.roles.retain(|name, _| overlay.own_keys.iter().any(|own| own.is_for(Some(name))));
        overlay.role_owners.retain(|name, _| overlay.own_keys.iter().any(|own| own.role.as_ref() == Some(name)));
    }

    /// Takes over the roles of a JWT that a claimward has signed. A key that is new here has no seed.
    pub(super) fn take_roles(&mut self, claims: &AccountClaims) {
        for (key, name, privileges) in claims.role_keys().filter(|(_, name, _)| check_role_name(name).is_ok()) {
            match self.overlay.own_keys.iter().find(|own| own.key == key) {
                Some(own) if !own.is_for(Some(name)) => continue,
                Some(_) => {}
                None => {
                    let role = Some(name.to_owned());
                    self.overlay.own_keys.push(OwnKey::new(key, None, role));
                }
            }
            let known = self.overlay.roles.get(name).and_then(|role| role.template().ok());
            if known.as_ref() != Some(claims.template_of(key)) {
                self.overlay.roles.insert(name.to_owned(), privileges);
            }
        }
    }

    pub(super) fn add_own_keys_to(&self, claims: &mut AccountClaims) {
        for own in &self.overlay.own_keys {
            let template = |name: &String| self.overlay.roles.get(name)?.template().ok();
            match own.role.as_ref().map(|name| (name, template(name))) {
                Some((name, Some(template))) if !own.withdrawn => claims.set_role_key(own.key, name, template),
                // Without its template a role's key would allow everything.
                role => {
                    claims.remove_signing_key(own.key);
                    if role.is_none() && !own.withdrawn {
                        claims.add_signing_key(own.key);
                    }
                }
            }
        }
    }
}
