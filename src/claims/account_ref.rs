//! What servers call an account: its public key or, without an operator, its name in nats.conf.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{AccountKey, ClaimError, keys::mismatch, text};

const MAX_BYTES: usize = 64;

/// It has no whitespace or control characters, and is no secret. Unlike a key, it is not safe in a subject.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AccountRef {
    bytes: [u8; MAX_BYTES],
    length: u8,
    is_key: bool,
}

impl AccountRef {
    /// The account of every user that nats.conf puts in no other.
    pub fn global() -> Self {
        Self::of("$G", false)
    }

    fn of(text: &str, is_key: bool) -> Self {
        let mut bytes = [0; MAX_BYTES];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        Self { bytes, length: text.len() as u8, is_key }
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length.into()]).expect("it is made from text")
    }

    pub fn key(&self) -> Option<AccountKey> {
        self.is_key.then(|| AccountKey::checked_before(self.as_str()))?
    }
}

impl From<AccountKey> for AccountRef {
    fn from(key: AccountKey) -> Self {
        Self::of(key.as_str(), true)
    }
}

impl PartialEq<AccountKey> for AccountRef {
    fn eq(&self, key: &AccountKey) -> bool {
        self.as_str() == key.as_str()
    }
}

impl FromStr for AccountRef {
    type Err = ClaimError;

    fn from_str(text: &str) -> Result<Self, ClaimError> {
        // A mistyped key is no name, and a seed must not be kept as one.
        if text.len() >= 56 && text.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit()) {
            return text.parse::<AccountKey>().map(Self::from);
        }
        let is_plain = !text.contains(|c: char| c.is_whitespace() || c.is_control());
        match is_plain && (1..=MAX_BYTES).contains(&text.len()) && !text::looks_like_jwt(text) {
            true => Ok(Self::of(text, false)),
            false => Err(mismatch("an account's public key, or a name of 1 to 64 bytes without spaces", text)),
        }
    }
}

impl fmt::Display for AccountRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for AccountRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for AccountRef {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for AccountRef {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.trim().parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::AccountSeed;

    #[test]
    fn a_name_or_a_key_is_read_and_a_secret_or_a_mistyped_key_is_not() {
        let seed = AccountSeed::generate();
        let key = seed.public();
        assert_eq!(key.as_str().parse::<AccountRef>().unwrap().key(), Some(key));
        for name in ["APP", "$G", "eu.west", "größe", &"x".repeat(64)] {
            let account: AccountRef = name.parse().unwrap();
            assert_eq!((account.as_str(), account.key()), (name, None));
        }
        for text in
            ["", "a b", "a\n", &"x".repeat(65), &seed.expose(), &format!("{key}A"), &format!("{}B", "A".repeat(55))]
        {
            let error = text.parse::<AccountRef>().unwrap_err().to_string();
            assert!(!error.contains(&**seed.expose()), "{error}");
        }
    }
}
