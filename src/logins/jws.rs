//! Providers' public keys (RFC 7517) and the tokens that they sign (RFC 7515). Pure.
//!
//! This calls aws-lc directly, since the JWT crates that use it have no ES512.

use aws_lc_rs::signature::{self, ParsedPublicKey, RsaParameters, RsaPublicKeyComponents, VerificationAlgorithm};
use data_encoding::BASE64URL_NOPAD;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::claims::text::quote;

static RSA: [(&str, &RsaParameters); 6] = [
    ("RS256", &signature::RSA_PKCS1_2048_8192_SHA256),
    ("RS384", &signature::RSA_PKCS1_2048_8192_SHA384),
    ("RS512", &signature::RSA_PKCS1_2048_8192_SHA512),
    ("PS256", &signature::RSA_PSS_2048_8192_SHA256),
    ("PS384", &signature::RSA_PSS_2048_8192_SHA384),
    ("PS512", &signature::RSA_PSS_2048_8192_SHA512),
];

/// Each with its curve, and the bytes of a coordinate.
static ECDSA: [(&str, &str, usize, &dyn VerificationAlgorithm); 3] = [
    ("ES256", "P-256", 32, &signature::ECDSA_P256_SHA256_FIXED),
    ("ES384", "P-384", 48, &signature::ECDSA_P384_SHA384_FIXED),
    ("ES512", "P-521", 66, &signature::ECDSA_P521_SHA512_FIXED),
];

const EDDSA: &str = "EdDSA";

/// A token whose signature has not been checked. It has no `Debug`.
pub struct Token<'a> {
    algorithm: &'static str,
    key_id: Option<String>,
    pub claims: Value,
    signed: &'a str,
    signature: Vec<u8>,
}

impl<'a> Token<'a> {
    pub fn read(text: &'a str) -> Result<Self, String> {
        let parts = || {
            let (signed, signature) = text.rsplit_once('.')?;
            let (header, claims) = signed.split_once('.')?;
            let signature = BASE64URL_NOPAD.decode(signature.as_bytes()).ok()?;
            Some((json_part::<Value>(header)?, json_part(claims)?, signed, signature))
        };
        let (header, claims, signed, signature) = parts().ok_or("it is not a signed JWT")?;
        if !header["crit"].is_null() {
            return Err("its header has crit, and no extension is supported".into());
        }
        let Some(algorithm) = algorithms().find(|known| header["alg"] == *known) else {
            let (found, known) = (quote(header["alg"].as_str().unwrap_or_default()), Vec::from_iter(algorithms()));
            return Err(format!("its algorithm {found} is not supported; these are: {}", known.join(", ")));
        };
        Ok(Self { algorithm, key_id: header["kid"].as_str().map(str::to_owned), claims, signed, signature })
    }

    /// Whether its signature is right. `None` if none of the keys is the token's.
    pub fn verify(&self, keys: &[PublicKey]) -> Option<bool> {
        let mut outcome = None;
        for key in keys.iter().filter(|key| key.id.is_none() || self.key_id.is_none() || key.id == self.key_id) {
            let Some((_, verifier)) = key.verifiers.iter().find(|(name, _)| *name == self.algorithm) else { continue };
            if verifier.verify_sig(self.signed.as_bytes(), &self.signature).is_ok() {
                return Some(true);
            }
            if key.id.is_some() && key.id == self.key_id {
                outcome = Some(false);
            }
        }
        outcome
    }
}

pub struct PublicKey {
    id: Option<String>,
    /// By algorithm. The key's type decides which there are, so a token cannot choose how the key is read.
    verifiers: Vec<(&'static str, ParsedPublicKey)>,
}

impl PublicKey {
    /// The error says why this JWK is of no use.
    pub fn read(jwk: &Value) -> Result<Self, String> {
        let field = |name: &str| jwk[name].as_str().unwrap_or_default();
        // `jwt-svid` is from the SPIFFE trust bundle format.
        if !jwk["use"].is_null() && !matches!(field("use"), "sig" | "jwt-svid") {
            return Err(format!("its use is {}", quote(field("use"))));
        }
        let bytes = |name: &str| {
            let decoded = BASE64URL_NOPAD.decode(field(name).trim_end_matches('=').as_bytes());
            decoded.ok().filter(|bytes| !bytes.is_empty()).ok_or_else(|| format!("its {name} is not base64url"))
        };
        // Some providers put a zero before a number to mark it as positive, and some drop zeros that belong to it.
        let number = |name: &str, width: usize| {
            let digits: Vec<u8> = bytes(name)?.into_iter().skip_while(|&byte| byte == 0).collect();
            Ok::<_, String>([vec![0; width.saturating_sub(digits.len())], digits].concat())
        };
        let unknown_curve = || format!("its curve {} is not supported", quote(field("crv")));
        let parsed = match field("kty") {
            "RSA" => {
                let key = RsaPublicKeyComponents { n: number("n", 0)?, e: number("e", 0)? };
                let bits = key.n.first().map_or(0, |first| key.n.len() * 8 - first.leading_zeros() as usize);
                if !(2048..=8192).contains(&bits) {
                    return Err(format!("it has {bits} bits, and an RSA key needs 2048 to 8192"));
                }
                RSA.iter().map(|&(name, padding)| (name, key.to_parsed_public_key(padding))).collect()
            }
            "EC" => {
                let curve = ECDSA.iter().find(|(_, curve, ..)| *curve == field("crv"));
                let &(name, _, width, algorithm) = curve.ok_or_else(unknown_curve)?;
                // SEC 1's uncompressed form.
                let point = [vec![4], number("x", width)?, number("y", width)?].concat();
                vec![(name, ParsedPublicKey::new(algorithm, point))]
            }
            "OKP" if field("crv") == "Ed25519" => vec![(EDDSA, ParsedPublicKey::new(&signature::ED25519, bytes("x")?))],
            "OKP" => return Err(unknown_curve()),
            other => return Err(format!("its type {} is not supported", quote(other))),
        };
        let verifiers = parsed.into_iter().map(|(name, key)| Some((name, key.ok()?))).collect::<Option<_>>();
        Ok(Self { id: jwk["kid"].as_str().map(str::to_owned), verifiers: verifiers.ok_or("it is not a valid key")? })
    }
}

fn algorithms() -> impl Iterator<Item = &'static str> {
    RSA.iter().map(|rsa| rsa.0).chain(ECDSA.iter().map(|ecdsa| ecdsa.0)).chain([EDDSA])
}

/// A JWT's header or payload.
pub fn json_part<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&BASE64URL_NOPAD.decode(part.as_bytes()).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
    use rcgen::KeyPair;
    use serde_json::json;

    use super::*;

    #[test]
    fn another_librarys_tokens_verify_with_their_own_key_only() {
        let pem = |kind| KeyPair::generate_for(kind).unwrap().serialize_pem();
        let rsa = EncodingKey::from_rsa_pem(pem(&rcgen::PKCS_RSA_SHA256).as_bytes()).unwrap();
        let ec = |kind| EncodingKey::from_ec_pem(pem(kind).as_bytes()).unwrap();
        let (p256, p384) = (ec(&rcgen::PKCS_ECDSA_P256_SHA256), ec(&rcgen::PKCS_ECDSA_P384_SHA384));
        let public = |key, algorithm| PublicKey::read(&json!(Jwk::from_encoding_key(key, algorithm).unwrap())).unwrap();
        let stranger = ec(&rcgen::PKCS_ECDSA_P256_SHA256);

        for (name, key) in RSA.iter().map(|(name, _)| (*name, &rsa)).chain([("ES256", &p256), ("ES384", &p384)]) {
            let algorithm: Algorithm = name.parse().unwrap();
            let text = jsonwebtoken::encode(&Header::new(algorithm), &json!({"sub": "a"}), key).unwrap();
            let mut token = Token::read(&text).unwrap();
            assert_eq!(token.verify(&[public(key, algorithm)]), Some(true), "{name}");
            assert_eq!(token.verify(&[public(&stranger, Algorithm::ES256)]), None, "{name}");
            token.signed = &token.signed[1..];
            assert_eq!(token.verify(&[public(key, algorithm)]), None, "{name}");
        }
    }

    #[test]
    fn a_header_that_cannot_be_honoured_is_named() {
        for (header, expected) in [
            (json!({"alg": "none"}), "\"none\" is not supported"),
            (json!({"alg": "HS256"}), "\"HS256\" is not supported"),
            (json!({"alg": "RS256", "crit": ["b64"]}), "crit"),
            (json!([]), "\"\" is not supported"),
        ] {
            let text = format!("{}.e30.", BASE64URL_NOPAD.encode(header.to_string().as_bytes()));
            assert!(Token::read(&text).err().unwrap().contains(expected), "{header}");
        }
    }
}
