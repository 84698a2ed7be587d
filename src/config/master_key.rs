//! The key that seals seeds in the store.

use std::fmt;

use data_encoding::{BASE64, BASE64_NOPAD, BASE64URL_NOPAD, HEXLOWER_PERMISSIVE};
use zeroize::Zeroizing;

use crate::claims::text;

#[derive(Clone, PartialEq, Eq)]
pub struct MasterKey(pub Zeroizing<[u8; 32]>);

impl MasterKey {
    pub fn read(text: &str) -> Result<Self, String> {
        let text = text::piece(text, |_| true);
        let encodings = [HEXLOWER_PERMISSIVE, BASE64, BASE64_NOPAD];
        let decoded = encodings.iter().filter_map(|encoding| encoding.decode(text.as_bytes()).ok());
        let url_safe = BASE64URL_NOPAD.decode(text.trim_end_matches('=').as_bytes());
        let key = decoded.chain(url_safe).map(Zeroizing::new).find_map(|bytes| bytes.as_slice().try_into().ok());
        key.map(|key| Self(Zeroizing::new(key)))
            .ok_or_else(|| format!("expected 32 bytes as hex or base64, found {}", text::describe(&text)))
    }
}

impl fmt::Debug for MasterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MasterKey(..)")
    }
}
