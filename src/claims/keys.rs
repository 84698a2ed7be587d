//! Public keys and seeds, typed by role, so that one kind cannot stand in for another.

use std::{fmt, str::FromStr, sync::Arc};

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, UnparsedPublicKey};
use nkeys::{KeyPair, KeyPairType};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

use super::{ClaimError, text};

pub type OperatorKey = Key<'O'>;
pub type AccountKey = Key<'A'>;
pub type UserKey = Key<'U'>;
pub type OperatorSeed = Seed<'O'>;
pub type AccountSeed = Seed<'A'>;
pub type UserSeed = Seed<'U'>;

const KEY_LENGTH: usize = 56;

/// A public nkey with a valid checksum. It is safe in subjects, paths and logs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key<const ROLE: char>([u8; KEY_LENGTH]);

impl<const ROLE: char> Key<ROLE> {
    const NAME: &str = match ROLE {
        'O' => "an operator public key",
        'A' => "an account public key",
        'U' => "a user public key",
        _ => "a public xkey",
    };

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("keys are base32")
    }

    /// Without a nonce, one signature would do for every connection.
    pub fn has_signed_nonce(&self, nonce: &str, signature: &[u8]) -> bool {
        !nonce.is_empty() && is_signature_of(&self.bytes(), nonce.as_bytes(), signature)
    }

    /// For the text of a key that has been read before.
    pub(super) fn checked_before(text: &str) -> Option<Self> {
        text.as_bytes().try_into().ok().map(Self)
    }

    pub(super) fn bytes(&self) -> [u8; 32] {
        nkeys::from_public_key(self.as_str()).expect("keys are checked when they are made").1
    }
}

impl<const ROLE: char> FromStr for Key<ROLE> {
    type Err = ClaimError;

    fn from_str(text: &str) -> Result<Self, ClaimError> {
        match text.as_bytes().try_into() {
            Ok(bytes) if text.starts_with(ROLE) && nkeys::from_public_key(text).is_ok() => Ok(Self(bytes)),
            _ => Err(mismatch(Self::NAME, text)),
        }
    }
}

impl<const ROLE: char> fmt::Display for Key<ROLE> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl<const ROLE: char> fmt::Debug for Key<ROLE> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl<const ROLE: char> Serialize for Key<ROLE> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de, const ROLE: char> Deserialize<'de> for Key<ROLE> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.trim().parse().map_err(serde::de::Error::custom)
    }
}

/// A private nkey. It has no `Display` or `Serialize`, and is wiped when the last clone is dropped.
#[derive(Clone)]
pub struct Seed<const ROLE: char> {
    secret: Arc<Pair>,
    public: Key<ROLE>,
}

struct Pair {
    text: text::Secret,
    /// It signs in half the time that nkeys takes, and the signatures are the same.
    signer: Ed25519KeyPair,
}

impl<const ROLE: char> Seed<ROLE> {
    const NAME: &str = match ROLE {
        'O' => "an operator seed",
        'A' => "an account seed",
        _ => "a user seed",
    };

    pub fn generate() -> Self {
        let role = match ROLE {
            'O' => KeyPairType::Operator,
            'A' => KeyPairType::Account,
            _ => KeyPairType::User,
        };
        KeyPair::new(role).ok().and_then(Self::from_pair).expect("nkeys makes keys for each of our roles")
    }

    /// Reads a bare or decorated seed, or the seed of a creds file.
    pub fn read(text: &str) -> Result<Self, ClaimError> {
        let seed = text::piece(text, |piece| piece.starts_with('S'));
        KeyPair::from_seed(&seed).ok().and_then(Self::from_pair).ok_or_else(|| mismatch(Self::NAME, &seed))
    }

    fn from_pair(pair: KeyPair) -> Option<Self> {
        let text = text::Secret::new(pair.seed().ok()?);
        let signer = Ed25519KeyPair::from_seed_unchecked(&*Zeroizing::new(nkeys::decode_seed(&text).ok()?.1)).ok()?;
        Some(Self { public: pair.public_key().parse().ok()?, secret: Arc::new(Pair { text, signer }) })
    }

    pub fn public(&self) -> Key<ROLE> {
        self.public
    }

    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.secret.signer.sign(message).as_ref().to_vec()
    }

    pub fn expose(&self) -> text::Secret {
        self.secret.text.clone()
    }
}

impl<const ROLE: char> fmt::Debug for Seed<ROLE> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Seed(for {})", self.public)
    }
}

/// Agrees with Go's crypto/ed25519, which nats-server uses, except that it may refuse a key that is not encoded
/// canonically. No seed gives such a key.
pub(super) fn is_signature_of(key: &[u8; 32], message: &[u8], signature: &[u8]) -> bool {
    UnparsedPublicKey::new(&ED25519, key).verify(message, signature).is_ok()
}

pub(super) fn mismatch(expected: &'static str, text: &str) -> ClaimError {
    match text::describe(text) {
        found if found == expected => ClaimError::WrongKind { expected, found: "one with a wrong checksum" },
        found => ClaimError::WrongKind { expected, found },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_signs_as_nkeys_does() {
        let seed = AccountSeed::generate();
        let pair = KeyPair::from_seed(&seed.expose()).unwrap();
        assert_eq!((pair.public_key(), pair.sign(b"text").unwrap()), (seed.public().to_string(), seed.sign(b"text")));
    }

    /// Go wants S below the group's order and R encoded canonically, takes keys of small order, and does not multiply
    /// by the cofactor.
    #[test]
    fn edge_cases_are_verified_as_go_verifies_them() {
        let hex =
            |text: &str| -> [u8; 32] { data_encoding::HEXLOWER.decode(text.as_bytes()).unwrap().try_into().unwrap() };
        let order = hex("edd3f55c1a631258d69cf7a2def9de1400000000000000000000000000000010");
        let identity = hex("0100000000000000000000000000000000000000000000000000000000000000");
        let identity_plus_p = hex("eeffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f");
        let of_order_two = hex("ecffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f");
        for (case, r, s, is_good) in [
            ("a key of small order", identity, [0; 32], true),
            ("S is not reduced", identity, order, false),
            ("R is not canonical", identity_plus_p, [0; 32], false),
            ("it holds only times the cofactor", of_order_two, [0; 32], false),
        ] {
            assert_eq!(is_signature_of(&identity, b"text", &[r, s].concat()), is_good, "{case}");
        }
        // With a key of order two, it depends on whether the hash is even.
        let good = (0..64).filter(|&n| is_signature_of(&of_order_two, &[n], &[identity, [0; 32]].concat())).count();
        assert!((1..64).contains(&good), "{good}");
    }
}
