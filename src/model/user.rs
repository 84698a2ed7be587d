//! The users that claimward has issued, and whether one of their JWTs still works.

use serde::{Deserialize, Serialize};

use super::Record;
use crate::claims::{AccountClaims, AccountKey, AccountRef, UnixTime, UserAccess, UserKey};

/// A user that was issued here, with the facts of its latest JWT. Neither its seed nor a JWT is kept.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IssuedUser {
    pub account: AccountKey,
    pub key: UserKey,
    pub issuer: AccountKey,
    pub name: String,
    pub issued_at: UnixTime,
    pub expires_at: Option<UnixTime>,
    /// The key's earlier JWTs that outlast all later ones of their issuer, oldest first. Whatever revokes a JWT revokes
    /// those before it too, so the others never decide how long the key works.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<IssuedJwt>,
    /// What its latest JWT was given. Records from before format 3 lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access: Option<UserAccess>,
    /// When claimward made its key. Only with this does the record know every JWT of the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_made_at: Option<UnixTime>,
    /// The time of a revocation that has left the account's JWT, because it could stop nobody.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_until: Option<UnixTime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct IssuedJwt {
    pub issuer: AccountKey,
    pub issued_at: UnixTime,
    pub expires_at: Option<UnixTime>,
}

impl IssuedJwt {
    fn end(&self) -> UnixTime {
        self.expires_at.unwrap_or(UnixTime::MAX)
    }
}

impl IssuedUser {
    const MAX_EARLIER: usize = 15;

    pub fn id(account: AccountKey, user: UserKey) -> String {
        format!("{account}.{user}")
    }

    /// Adds what is stored of the same key. That may be the later JWT, if two were issued at once.
    pub fn merged_with(self, stored: Option<Self>) -> Self {
        let mut jwts: Vec<IssuedJwt> = stored.iter().chain([&self]).flat_map(Self::jwts).collect();
        jwts.sort_by_key(|jwt| jwt.issued_at);
        let mut earlier = Vec::<IssuedJwt>::new();
        for jwt in jwts {
            earlier.retain(|before| before.issuer != jwt.issuer || before.end() > jwt.end());
            earlier.push(jwt);
        }
        let Some(IssuedJwt { issuer, issued_at, expires_at }) = earlier.pop() else { return self };
        let (key_made_at, revoked_until) =
            stored.map_or((self.key_made_at, None), |it| (it.key_made_at, it.revoked_until));
        let key_made_at = key_made_at.filter(|_| earlier.len() <= Self::MAX_EARLIER);
        // The two oldest are merged with the later expiry, so a user whose JWT still works is never listed as expired.
        while earlier.len() > Self::MAX_EARLIER {
            let oldest = earlier.remove(0);
            earlier[0].expires_at = oldest.expires_at.zip(earlier[0].expires_at).map(|(one, other)| one.max(other));
        }
        Self { issuer, issued_at, expires_at, earlier, key_made_at, revoked_until, ..self }
    }

    /// Of the JWTs that are not revoked, the one that expires last.
    pub fn longest_lasting(&self, is_revoked: impl Fn(&IssuedJwt) -> bool) -> Option<IssuedJwt> {
        self.jwts().filter(|jwt| !is_revoked(jwt)).max_by_key(IssuedJwt::end)
    }

    /// The latest `iat` that is revoked, by the claims or by a revocation that has left them.
    pub fn revoked_in(&self, claims: &AccountClaims) -> Option<UnixTime> {
        claims.revoked_until(self.key).max(self.revoked_until)
    }

    /// Whether the claims refuse one of its JWTs for another reason than its expiry.
    pub fn is_refused(&self, jwt: &IssuedJwt, claims: &AccountClaims) -> bool {
        self.revoked_in(claims) >= Some(jwt.issued_at) || !claims.has_signing_key(jwt.issuer)
    }

    /// The JWTs with which it can connect, oldest first.
    pub fn working_jwts(&self, claims: &AccountClaims, now: UnixTime) -> impl Iterator<Item = IssuedJwt> {
        self.jwts().filter(move |jwt| jwt.end() >= now && !self.is_refused(jwt, claims))
    }

    /// After this time no JWT of its key works, revoked or not. `None` if that time never comes, or if there may be JWTs
    /// that are not recorded: its key is not claimward's, or is from before the records are `complete_since`.
    pub fn harmless_after(
        &self,
        is_withdrawn: impl Fn(AccountKey) -> bool,
        complete_since: Option<UnixTime>,
    ) -> Option<UnixTime> {
        self.key_made_at.filter(|&time| Some(time) > complete_since)?;
        self.longest_lasting(|jwt| is_withdrawn(jwt.issuer)).map_or(Some(0), |jwt| jwt.expires_at)
    }

    fn jwts(&self) -> impl Iterator<Item = IssuedJwt> {
        let Self { issuer, issued_at, expires_at, .. } = *self;
        self.earlier.iter().copied().chain([IssuedJwt { issuer, issued_at, expires_at }])
    }
}

impl Record for IssuedUser {
    const KIND: &str = "user";

    fn owner(&self) -> Option<AccountRef> {
        Some(self.account.into())
    }

    /// It is kept for `audit_retention` after that.
    fn expires_at(&self) -> Option<UnixTime> {
        self.longest_lasting(|_| false)?.expires_at
    }
}

/// When a cluster's store was last restored. It may lack JWTs that were issued before then.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LastRestore {
    pub at: UnixTime,
}

impl Record for LastRestore {
    const KIND: &str = "last_restore";
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::{AccountSeed, UserSeed};

    fn issued(issuer: AccountKey, key: UserKey, issued_at: UnixTime, expires_at: Option<UnixTime>) -> IssuedUser {
        let (name, earlier, access, revoked_until) = Default::default();
        let (account, key_made_at) = (issuer, Some(issued_at));
        IssuedUser { account, key, issuer, name, issued_at, expires_at, earlier, access, key_made_at, revoked_until }
    }

    #[test]
    fn a_key_is_harmless_only_when_every_jwt_of_it_is_known_and_has_ended() {
        let ([old, new], key) = ([(); 2].map(|()| AccountSeed::generate().public()), UserSeed::generate().public());
        let user = issued(new, key, 2, Some(90)).merged_with(Some(issued(old, key, 1, Some(50))));
        let after = |withdrawn: &[AccountKey]| user.harmless_after(|issuer| withdrawn.contains(&issuer), None);
        assert_eq!([after(&[]), after(&[old]), after(&[new]), after(&[old, new])], [90, 90, 50, 0].map(Some));

        assert_eq!(user.harmless_after(|_| true, Some(1)), None, "a restore may have lost a later JWT");
        assert_eq!(issued(old, key, 3, None).merged_with(Some(user)).harmless_after(|it| it == new, None), None);
        let brought = IssuedUser { key_made_at: None, ..issued(old, key, 1, Some(50)) };
        assert_eq!(issued(old, key, 2, Some(60)).merged_with(Some(brought)).harmless_after(|_| true, None), None);
        let many = (1..40).fold(None, |stored, n| Some(issued(old, key, n, Some(100 - n)).merged_with(stored)));
        assert_eq!(many.unwrap().harmless_after(|_| true, None), None);
    }

    #[test]
    fn a_user_is_never_shown_to_end_before_a_jwt_that_works() {
        let (account, key) = (AccountSeed::generate().public(), UserSeed::generate().public());
        let issue = |stored, &(issued_at, expires_at): &(UnixTime, Option<UnixTime>)| {
            Some(issued(account, key, issued_at, expires_at).merged_with(stored))
        };
        let mixed = vec![(1, Some(50)), (2, None), (4, Some(20)), (3, Some(90)), (4, Some(10)), (5, Some(15))];
        let ever_shorter: Vec<_> = (1..40).map(|n| (n, Some(1000 - n))).collect();

        for (jwts, is_exact) in [(mixed, true), (ever_shorter, false)] {
            let user = jwts.iter().fold(None, issue).unwrap();
            assert!(user.earlier.len() <= IssuedUser::MAX_EARLIER);
            for revoked_until in 0..45 {
                let working = jwts.iter().filter(|(issued_at, _)| *issued_at > revoked_until);
                let end = working.map(|(_, expires_at)| expires_at.unwrap_or(UnixTime::MAX)).max();
                let shown = user.longest_lasting(|jwt| jwt.issued_at <= revoked_until).map(|jwt| jwt.end());
                assert!(shown == end || (!is_exact && end.is_some() && shown > end), "{revoked_until}: {shown:?}");
            }
        }
    }
}
