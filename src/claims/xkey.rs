//! Curve keys, with which servers seal callout requests.

use std::fmt;

use crypto_box::{
    PublicKey, SalsaBox, SecretKey,
    aead::{Aead, AeadCore, OsRng},
};

use super::{
    ClaimError,
    keys::{Key, mismatch},
    text::{self, Secret},
};

const VERSION: &[u8] = b"xkv1";
const NONCE_BYTES: usize = 24;

pub type CurveKey = Key<'X'>;

#[derive(Clone)]
pub struct CurveSeed {
    secret: SecretKey,
    public: CurveKey,
}

/// The key that two sides share. Deriving it costs far more than using it.
pub struct SharedKey(SalsaBox);

impl CurveSeed {
    /// A new seed, as text.
    pub fn generate() -> Secret {
        nkeys::XKey::new().seed().expect("a new key has a seed").into()
    }

    pub fn read(text: &str) -> Result<Self, ClaimError> {
        let seed = text::piece(text, |piece| piece.starts_with('S'));
        let wrong = |_| mismatch("an xkey seed", &seed);
        let public = nkeys::XKey::from_seed(&seed).map_err(wrong)?.public_key().parse()?;
        Ok(Self { secret: SecretKey::from(nkeys::decode_seed(&seed).map_err(wrong)?.1), public })
    }

    pub fn public(&self) -> CurveKey {
        self.public
    }

    pub fn shared_key(&self, peer: CurveKey) -> SharedKey {
        SharedKey(SalsaBox::new(&PublicKey::from(peer.bytes()), &self.secret))
    }
}

impl SharedKey {
    pub fn open(&self, sealed: &[u8]) -> Option<Secret> {
        let (nonce, ciphertext) = sealed.strip_prefix(VERSION)?.split_first_chunk::<NONCE_BYTES>()?;
        String::from_utf8(self.0.decrypt(nonce.into(), ciphertext).ok()?).ok().map(Secret::new)
    }

    pub fn seal(&self, text: &str) -> Vec<u8> {
        let nonce = SalsaBox::generate_nonce(&mut OsRng);
        [VERSION, &nonce, &self.0.encrypt(&nonce, text.as_bytes()).expect("a box without associated data always seals")]
            .concat()
    }
}

impl fmt::Debug for CurveSeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CurveSeed(for {})", self.public)
    }
}
