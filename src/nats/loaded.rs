//! What a server's ACCOUNTZ says about an account.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{NatsError, replies::data};
use crate::{
    claims::{AccountClaims, UnixTime},
    model::{LATEST_DATE, parse_rfc3339},
};

/// An account as a server holds it in memory.
#[derive(Debug, Clone, PartialEq)]
pub enum Loaded {
    Shown {
        jwt: String,
        expired: bool,
        revoking: RevocationsInForce,
    },
    /// The server sent an empty reply. It does so for an account with a revocation past the year 9999, which its
    /// JSON encoder cannot write.
    Opaque,
}

/// The user revocations in force, beside those of the JWT that is shown. A server applies a JWT and then notes it,
/// with no lock around the two. So they differ while it applies one, and may for good if it applied two at once.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RevocationsInForce {
    AsShown,
    More,
    /// At least one is missing or has an earlier time.
    Less,
}

impl Loaded {
    /// `None` if the server has not loaded the account.
    pub fn read(reply: &[u8]) -> Result<Option<Self>, NatsError> {
        if reply.is_empty() {
            return Ok(Some(Self::Opaque));
        }
        match data(reply) {
            Err(NatsError::NoSuchAccount(_)) => Ok(None),
            Err(error) => Err(error),
            Ok(data) => {
                let detail = &data["account_detail"];
                let jwt = detail["jwt"].as_str().unwrap_or_default().to_owned();
                let (expired, revoking) = (detail["expired"] == true, RevocationsInForce::read(detail));
                // A server that only routes for an account has an expired placeholder, and fetches the JWT when needed.
                Ok((!jwt.is_empty() || !expired).then_some(Self::Shown { jwt, expired, revoking }))
            }
        }
    }

    /// Whether that JWT is in force, as far as the server lets us tell.
    pub fn may_be(&self, token: &str) -> bool {
        match self {
            Self::Shown { jwt, .. } => jwt == token && !self.is_torn(),
            Self::Opaque => AccountClaims::of_stored(token).is_ok_and(|claims| claims.revokes_beyond_the_calendar()),
        }
    }

    /// Whether it shows one JWT and enforces another.
    pub fn is_torn(&self) -> bool {
        matches!(self, Self::Shown { revoking: RevocationsInForce::More | RevocationsInForce::Less, .. })
    }
}

impl RevocationsInForce {
    fn read(detail: &Value) -> Self {
        let in_force =
            revocations(&detail["revoked_user"], |time| Some(parse_rfc3339(time.as_str()?)?.unix_timestamp()));
        let shown = &detail["decoded_jwt"]["nats"]["revocations"];
        let shown = revocations(shown, Value::as_i64);
        if in_force == shown {
            Self::AsShown
        } else if shown.iter().all(|(user, time)| in_force.get(user) >= Some(time)) {
            Self::More
        } else {
            Self::Less
        }
    }
}

/// `None` stands for a time that cannot be compared: one after [`LATEST_DATE`], which stands for "for ever", or
/// one before 1973. A server writes times in its own zone, and cuts the seconds off the offsets that zones had then.
fn revocations(listed: &Value, read: impl Fn(&Value) -> Option<UnixTime>) -> BTreeMap<&str, Option<UnixTime>> {
    const START_OF_1973: UnixTime = 94_694_400;
    let seconds = |time| read(time).filter(|time| (START_OF_1973..=LATEST_DATE).contains(time));
    listed.as_object().into_iter().flatten().map(|(user, time)| (user.as_str(), seconds(time))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_servers_own_word_means_that_an_account_is_not_loaded() {
        assert_eq!(Loaded::read(br#"{"data":null,"error":{"description":"Account A does not exist"}}"#), Ok(None));
        for reply in [&br#"{"error":{"description":"busy"}}"#[..], br#"{"data":null}"#, b"[]"] {
            assert!(Loaded::read(reply).is_err());
        }
    }

    #[test]
    fn the_revocations_in_force_are_compared_with_those_of_the_shown_jwt() {
        let (seconds, written) = (1_800_000_000, "2027-01-15T08:00:00Z");
        for (shown, in_force, expected) in [
            (Value::Null, Value::Null, RevocationsInForce::AsShown),
            (json!({"U": seconds}), json!({"U": written}), RevocationsInForce::AsShown),
            (json!({"U": seconds}), json!({"U": "2027-01-15T13:30:00+05:30"}), RevocationsInForce::AsShown),
            (json!({"U": 1}), json!({"U": "1969-12-31T23:15:31-00:44"}), RevocationsInForce::AsShown),
            (json!({"U": 253_402_300_799_i64}), json!({"U": "9999-12-31T23:59:59Z"}), RevocationsInForce::AsShown),
            (Value::Null, json!({"U": written}), RevocationsInForce::More),
            (json!({"U": seconds - 1}), json!({"U": written}), RevocationsInForce::More),
            (json!({"U": seconds}), Value::Null, RevocationsInForce::Less),
            (json!({"U": 253_402_300_799_i64}), Value::Null, RevocationsInForce::Less),
            (json!({"U": seconds + 1}), json!({"U": written}), RevocationsInForce::Less),
            (json!({"U": seconds}), json!({"V": written}), RevocationsInForce::Less),
        ] {
            let detail = json!({"jwt": "J", "decoded_jwt": {"nats": {"revocations": shown}}, "revoked_user": in_force});
            let reply = json!({"data": {"account_detail": detail}}).to_string();
            let loaded = Loaded::read(reply.as_bytes()).unwrap().unwrap();
            assert_eq!(loaded, Loaded::Shown { jwt: "J".into(), expired: false, revoking: expected }, "{detail}");
            assert_eq!(loaded.may_be("J"), expected == RevocationsInForce::AsShown, "{detail}");
        }
    }
}
