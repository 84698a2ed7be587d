//! What a server's account report says about a JWT that was pushed to it.
//!
//! A server with a directory says 200 when it has written the file, whether or not it applied the JWT. And it reads
//! files without a lookup that we could see, so a load that began just before the push can end with the older JWT.

use crate::{
    claims::{AccountClaims, UnixTime},
    model::Account,
    nats::{Loaded, RevocationsInForce},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Holding {
    /// It has not loaded the account, or has one that has expired like the pushed one.
    Nothing,
    /// The pushed JWT, or a later one.
    Current,
    /// A JWT that it cannot show, as it could not show the pushed one.
    Unshowable,
    /// One that it cannot show, and that may expire later than the pushed one, which it cannot have applied.
    Unexpired,
    Other,
}

impl Holding {
    /// `latest_iat` is the served JWT's by now, and `confirmed` the last generation that every server has confirmed.
    pub fn of(loaded: Option<&Loaded>, pushed: &Account, latest_iat: UnixTime, confirmed: i64, now: UnixTime) -> Self {
        match loaded {
            None => Self::Nothing,
            Some(Loaded::Opaque) if pushed.has_expired(now) && confirmed < pushed.served.expiry_generation => {
                Self::Unexpired
            }
            Some(Loaded::Opaque) if pushed.has_expired(now) => Self::Nothing,
            Some(loaded @ Loaded::Opaque) if holds(loaded, pushed, now) => Self::Unshowable,
            Some(loaded) if holds(loaded, pushed, now) || is_later(loaded, pushed, latest_iat) => Self::Current,
            Some(_) => Self::Other,
        }
    }
}

/// Whether nothing shows that a server with this differs from the account. Expired is expired, whatever the JWTs say.
pub fn holds(loaded: &Loaded, account: &Account, now: UnixTime) -> bool {
    loaded.may_be(&account.served.jwt)
        || (matches!(loaded, Loaded::Shown { expired: true, .. }) && account.has_expired(now))
}

/// Whether the server has a later generation, or is in the middle of applying one that lifts no revocation.
fn is_later(loaded: &Loaded, pushed: &Account, latest_iat: UnixTime) -> bool {
    let Loaded::Shown { jwt, revoking: RevocationsInForce::AsShown | RevocationsInForce::More, .. } = loaded else {
        return false;
    };
    let later = pushed.served.issued_at.saturating_add(1)..=latest_iat;
    AccountClaims::of_stored(jwt).is_ok_and(|claims| later.contains(&claims.issued_at()))
        || (*jwt == pushed.served.jwt && !later.is_empty())
}
