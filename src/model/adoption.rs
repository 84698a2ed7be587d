//! What an account takes over from a JWT that was found outside the store: on a server, or in a folder that a restore
//! replaces. It only ever adds denials, so a store that has gone back in time lets nobody in again.

use super::{Account, Failure, Lifecycle, Push, PushOptions, Signing, SizeLimit, Source, State};
use crate::claims::{
    AccountClaims, AccountKey, ClaimError, FAR_FUTURE, FOREVER, Jwt, Kind, OperatorKey, Target, UnixTime, UserKey,
};

/// An account JWT with a good signature. Its claims are not checked: what it denies counts even if a push of it would
/// be refused.
#[derive(Debug, Clone)]
pub struct ObservedJwt {
    pub key: AccountKey,
    pub claims: AccountClaims,
    jwt: Jwt,
}

impl ObservedJwt {
    /// Marks the lock-out that a lookup gets while the store may be behind.
    pub const PROVISIONAL_IAT: UnixTime = 1;

    pub fn read(token: &str) -> Result<Self, ClaimError> {
        let jwt = Jwt::read(token, Kind::Account)?;
        Ok(Self { key: jwt.subject()?, claims: AccountClaims::of_stored(jwt.token())?, jwt })
    }

    pub fn issuer(&self) -> Option<OperatorKey> {
        self.claims.issuer()
    }

    /// Whether it is the placeholder lock-out that a lookup gets while the store may be behind. That must not be
    /// adopted.
    pub fn is_provisional(&self) -> bool {
        self.claims.issued_at() == Self::PROVISIONAL_IAT && self.claims.is_locked_out()
    }

    /// The record of an account that the store lacks. It serves these very bytes, so no server has to change.
    pub fn to_account(&self, cluster: &str, signing: &Signing) -> Result<Account, Failure> {
        let mut account = Account::new(self.key, cluster, true, Source::pushed(self.jwt.token()));
        account.take_roles_and_shares(&self.claims);
        account.render(signing, SizeLimit::Full)?;
        let is_locked_out = self.claims.is_locked_out();
        if is_locked_out || (self.jwt.is_signed_by_claimward() && !self.claims.revocations().is_empty()) {
            // A lock-out lacks the imports and exports, so any push of the account is to count as later.
            let edited_at = if is_locked_out { 0 } else { self.claims.issued_at() };
            account.source = Source::Claims { claims: account.without_overlay(&self.claims), edited_at };
            account.add_denials(&self.claims)?;
        }
        Ok(account)
    }
}

impl Account {
    /// For a JWT that a claimward has served, and that this store has no record of.
    pub fn take_roles_and_shares(&mut self, claims: &AccountClaims) {
        self.take_roles(claims);
        self.take_shares(claims);
    }

    /// Takes over the claims of a later JWT than any edit here, and the denials of a later one than any relaxation.
    /// Nothing is signed yet.
    pub fn adopt(&mut self, found: &ObservedJwt, now: UnixTime) -> Result<(), Failure> {
        let (watermarks, issued_at) = (self.watermarks(), found.claims.issued_at());
        if found.jwt.token() == self.served.jwt || self.state() == State::Pending {
            return Ok(());
        }
        let is_lost = found.jwt.is_signed_by_claimward() && watermarks.is_in_gap(issued_at);
        let edited_at = if is_lost { watermarks.edited_at.min(self.source_issued_at()?) } else { watermarks.edited_at };
        let mut relaxed_at = watermarks.relaxed_at;
        if !found.jwt.is_signed_by_claimward() {
            // Its owner may have dropped a revocation on purpose, by a later push or a forced one.
            if let Source::Pushed { .. } = self.source {
                relaxed_at = relaxed_at.max(self.source_issued_at()?).max(self.replaced_issued_at);
            }
            // One that a push would refuse, as for its expiry, still has its denials taken.
            if let Ok(push) = Push::read(found.jwt.token())
                && push.is_news_to(self)?
                && let Ok(pushed) = push.apply(self.clone(), PushOptions::default(), now)
            {
                *self = pushed;
                return Ok(());
            }
        } else if issued_at > edited_at && self.state() != State::Deleted {
            self.take_claims(found)?;
        }
        if issued_at <= relaxed_at && !is_lost {
            return Ok(());
        }
        // A lock-out under another's signature was pulled during a suspension, which may be long over.
        let mut claims = found.claims.clone();
        if claims.is_locked_out() && !found.jwt.is_signed_by_claimward() {
            claims.retain_revocations(|target, _| target != Target::Everyone);
        }
        self.add_denials(&claims)
    }

    /// Brings the served JWT in line after [`Self::adopt`], with an `iat` above theirs, since `full` resolvers sync by it.
    pub fn supersede(&mut self, found: &[ObservedJwt], signing: &Signing) -> Result<(), Failure> {
        let mut rendered = self.clone();
        rendered.render(signing, SizeLimit::Full)?;
        let others = found.iter().filter(|found| found.jwt.token() != rendered.served.jwt);
        match others.map(|found| found.claims.issued_at()).max() {
            Some(latest) if latest >= rendered.served.issued_at && signing.seed.is_some() => {
                let (generation, watermarks) = (self.generation, self.watermarks());
                (self.served.issued_at, self.served.watermarks) = (latest, Some(watermarks));
                self.render(signing, SizeLimit::Full)?;
                if self.generation == generation { self.sign_again(signing) } else { Ok(()) }
            }
            _ => {
                *self = rendered;
                Ok(())
            }
        }
    }

    /// Whether a JWT that a server cannot show may be one of this account's. `oldest_held` is the earliest generation
    /// that the server may have.
    pub fn explains_opaque(&self, oldest_held: i64) -> Result<bool, Failure> {
        Ok(self.watermarks().opaque_generation >= oldest_held.max(1)
            || self.served_claims()?.revokes_beyond_the_calendar())
    }

    /// Before format 3 every revocation was for ever, which keeps servers from showing the account. That is of no use
    /// for a user that claimward has issued.
    pub fn shorten_revocations<E>(&mut self, is_issued_here: impl Fn(UserKey) -> Result<bool, E>) -> Result<(), E> {
        for (target, time) in self.overlay.revocations.iter_mut().filter(|(_, time)| **time == FOREVER) {
            if let Target::User(user) = target
                && !self.overlay.has_far_dated
                && is_issued_here(*user)?
            {
                *time = FAR_FUTURE;
            }
        }
        Ok(())
    }

    /// Also for a deleted account: that cannot always be told, and a suspension can be undone.
    pub fn adopt_lock_out(&mut self) -> Result<(), Failure> {
        if self.overlay.lifecycle == Lifecycle::Active { self.suspend() } else { Ok(()) }
    }

    /// This record and another of the same account as one. The later is kept, with what the earlier denies unless it
    /// has been relaxed since, and with the seeds of both.
    pub fn merged(self, other: Self) -> Result<Self, Failure> {
        let (mut later, earlier) =
            if other.served.issued_at >= self.served.issued_at { (other, self) } else { (self, other) };
        for theirs in &earlier.overlay.own_keys {
            match later.overlay.own_keys.iter_mut().find(|own| own.key == theirs.key) {
                Some(own) if own.withdrawn || theirs.withdrawn => own.withdraw(),
                Some(own) => {
                    own.seed = own.seed.take().or_else(|| theirs.seed.clone());
                    own.retires_at = own.retires_at.into_iter().chain(theirs.retires_at).min();
                }
                None => {
                    later.overlay.own_keys.push(theirs.clone());
                    if let Some((name, role)) =
                        theirs.role.as_ref().and_then(|it| earlier.overlay.roles.get_key_value(it))
                    {
                        later.overlay.roles.entry(name.clone()).or_insert_with(|| role.clone());
                    }
                }
            }
        }
        // A role whose keys have all been withdrawn goes too.
        later.withdraw_keys(|_| false);
        if earlier.served.issued_at > later.watermarks().relaxed_at {
            later.add_denials(&earlier.served_claims()?)?;
            if let Lifecycle::Deleted { .. } = earlier.overlay.lifecycle {
                // The purge is not repeated: the account may have been restored since, and have new streams.
                later.delete(super::Purge::NotAsked);
            }
        }
        // It was adopted as a lock-out, which lacks some of the claims.
        if let Source::Claims { claims, edited_at: 0 } = &mut later.source {
            claims.unlock_like(&earlier.source_claims()?);
        }
        later.identity_dropped |= earlier.identity_dropped;
        later.external_id = later.external_id.or(earlier.external_id);
        Ok(later)
    }

    /// A signing key that claimward made after the backup stays as one of the account's, so its users keep working.
    fn take_claims(&mut self, found: &ObservedJwt) -> Result<(), Failure> {
        self.take_roles_and_shares(&found.claims);
        let (source, mut claims) = (self.source_claims()?, self.without_overlay(&found.claims));
        if found.claims.is_locked_out() {
            claims.unlock_like(&source);
        }
        if claims != self.without_overlay(&source) {
            claims.revoke(&source.revocations());
            self.source = Source::Claims { claims, edited_at: found.claims.issued_at() };
        }
        for own in self.overlay.own_keys.iter_mut().filter(|own| !own.withdrawn) {
            own.withdrawn_elsewhere = !found.claims.has_signing_key(own.key);
        }
        self.withdraw_keys(|own| !found.claims.has_signing_key(own.key));
        Ok(())
    }

    fn add_denials(&mut self, claims: &AccountClaims) -> Result<(), Failure> {
        let own = self.unlocked_claims(self.source_claims()?);
        for (target, time) in claims.revocations() {
            if target == Target::Everyone && claims.is_locked_out() {
                self.adopt_lock_out()?;
            } else if own.reach_of(target) < Some(time) {
                self.overlay.has_far_dated |= time > FAR_FUTURE;
                self.overlay.revocations.insert(target, time);
                self.overlay.adopted_at = self.overlay.adopted_at.max(Some(claims.issued_at()));
            }
        }
        Ok(())
    }
}
