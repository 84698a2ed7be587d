//! An OIDC provider on loopback, with real keys.

use std::sync::Arc;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P521_SHA512_FIXED_SIGNING, EcdsaKeyPair, KeyPair as _};
use data_encoding::BASE64URL_NOPAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::{Mutex, MutexGuard};
use rcgen::{KeyPair, SigningKey};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{Wire, merged};
use crate::rig::*;

pub const DISCOVERY: &str = "/.well-known/openid-configuration";

/// It serves until the test's runtime ends.
pub struct Provider {
    pub url: String,
    pub key: TokenKey,
    state: Arc<Mutex<ProviderState>>,
}

#[derive(Default)]
pub struct ProviderState {
    pub published: Vec<Value>,
    /// Takes requests and never answers.
    pub hangs: bool,
    pub required_bearer: Option<&'static str>,
    /// The path of each request so far.
    pub requests: Vec<String>,
    /// The header lines of all requests so far, in lower case.
    pub headers: String,
    /// Where discovery and `/moved` lead, in place of this provider.
    pub keys_at: Option<String>,
}

impl Provider {
    pub async fn start(tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
        let key = TokenKey::generate(Algorithm::ES256, "first");
        let state = Arc::new(Mutex::new(ProviderState { published: vec![key.jwk()], ..Default::default() }));
        let provider = Self { url: url.clone(), key, state: state.clone() };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (tls, url, state) = (tls.clone(), url.clone(), state.clone());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => answer(tls.accept(stream).await.ok()?, &url, &state).await,
                        None => answer(stream, &url, &state).await,
                    }
                });
            }
        });
        provider
    }

    pub fn state(&self) -> MutexGuard<'_, ProviderState> {
        self.state.lock()
    }

    pub fn requests_for(&self, path: &str) -> usize {
        self.state().requests.iter().filter(|asked| *asked == path).count()
    }

    /// The body of an issuer that lets this provider's usual tokens into an account.
    pub fn issuer_for(&self, account: &str) -> Value {
        json!({"issuer": self.url, "audience": "nats", "rules": [{"match": {"sub": "alice"}, "account": account}]})
    }

    pub fn issuer_with(&self, rules: Value) -> Value {
        json!({"issuer": self.url, "audience": "nats", "rules": rules})
    }

    /// The body of an issuer that lets the team `ops` into an account.
    pub fn issuer_for_ops(&self, account: &str) -> Value {
        self.issuer_with(json!([{"match": {"team": "ops"}, "account": account}]))
    }

    /// Valid claims, with some changed or, by null, removed.
    pub fn claims(&self, changes: Value) -> Value {
        merged(json!({"iss": self.url, "aud": "nats", "sub": "alice", "iat": now(), "exp": now() + 600}), changes)
    }

    pub fn token(&self, changes: Value) -> String {
        self.key.sign(&self.claims(changes))
    }
}

async fn answer(wire: impl Wire, url: &str, state: &Mutex<ProviderState>) -> Option<()> {
    let (mut wire, mut head) = (BufReader::new(wire), String::new());
    while wire.read_line(&mut head).await.ok()? > 2 {}
    let path = head.split(' ').nth(1)?;
    let response = {
        let mut state = state.lock();
        state.requests.push(path.to_owned());
        state.headers += &head.to_lowercase();
        let keys = format!("{}/keys", state.keys_at.as_deref().unwrap_or(url));
        let moved = format!("302 Found\r\nLocation: {keys}");
        let refused = state.required_bearer.is_some_and(|token| !head.contains(&format!(": Bearer {token}\r\n")));
        let (status, body) = match path {
            _ if refused => ("401 Unauthorized", json!({})),
            DISCOVERY => ("200 OK", json!({"issuer": url, "jwks_uri": keys})),
            "/keys" => ("200 OK", json!({"keys": state.published})),
            "/moved" => (moved.as_str(), json!({})),
            _ => ("404 Not Found", json!({})),
        };
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.to_string().len());
        (!state.hangs).then(|| format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}"))
    };
    let Some(response) = response else { return std::future::pending().await };
    wire.write_all(response.as_bytes()).await.ok()?;
    wire.shutdown().await.ok()
}

pub struct TokenKey {
    algorithm: Algorithm,
    id: String,
    pair: KeyPair,
}

impl TokenKey {
    pub fn generate(algorithm: Algorithm, id: &str) -> Self {
        let kind = match algorithm {
            Algorithm::RS256 => &rcgen::PKCS_RSA_SHA256,
            Algorithm::EdDSA => &rcgen::PKCS_ED25519,
            _ => &rcgen::PKCS_ECDSA_P256_SHA256,
        };
        Self { algorithm, id: id.to_owned(), pair: KeyPair::generate_for(kind).unwrap() }
    }

    pub fn jwk(&self) -> Value {
        let (raw, encode) = (self.pair.public_key_raw(), |bytes| BASE64URL_NOPAD.encode(bytes));
        let key = match self.algorithm {
            // Where the DER of a 2048-bit key has its modulus.
            Algorithm::RS256 => json!({"kty": "RSA", "n": encode(&raw[9..265]), "e": "AQAB"}),
            Algorithm::EdDSA => json!({"kty": "OKP", "crv": "Ed25519", "x": encode(raw)}),
            _ => json!({"kty": "EC", "crv": "P-256", "x": encode(&raw[1..33]), "y": encode(&raw[33..])}),
        };
        merged(key, json!({"kid": self.id, "alg": self.algorithm, "use": "sig"}))
    }

    pub fn sign(&self, claims: &Value) -> String {
        if self.algorithm == Algorithm::ES256 {
            // rcgen would write this signature as DER, which a JWT does not take.
            return self.encode(self.algorithm, claims, &EncodingKey::from_ec_der(self.pair.serialized_der()));
        }
        let signed = self.unsigned(json!(self.algorithm), claims);
        format!("{signed}.{}", BASE64URL_NOPAD.encode(&self.pair.sign(signed.as_bytes()).unwrap()))
    }

    /// HS256 with the public key as the secret, which passes wherever the token picks the algorithm.
    pub fn sign_symmetrically(&self, claims: &Value) -> String {
        self.encode(Algorithm::HS256, claims, &EncodingKey::from_secret(self.pair.public_key_raw()).unwrap())
    }

    /// Header and payload.
    pub fn unsigned(&self, algorithm: Value, claims: &Value) -> String {
        let header = json!({"typ": "JWT", "alg": algorithm, "kid": self.id});
        [&header, claims].map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes())).join(".")
    }

    fn encode(&self, algorithm: Algorithm, claims: &Value, key: &EncodingKey) -> String {
        let mut header = Header::new(algorithm);
        header.kid = Some(self.id.clone());
        jsonwebtoken::encode(&header, claims, key).unwrap()
    }
}

/// An ES512 key as a JWK, and a token that it has signed. `jsonwebtoken` has no such algorithm.
pub fn es512(claims: &Value) -> (Value, String) {
    let pair = EcdsaKeyPair::generate(&ECDSA_P521_SHA512_FIXED_SIGNING).unwrap();
    let encode = |bytes: &[u8]| BASE64URL_NOPAD.encode(bytes);
    let (x, y) = pair.public_key().as_ref()[1..].split_at(66);
    let signed =
        [&json!({"alg": "ES512", "kid": "p521"}), claims].map(|part| encode(part.to_string().as_bytes())).join(".");
    let signature = pair.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
    let jwk = json!({"kty": "EC", "crv": "P-521", "kid": "p521", "x": encode(x), "y": encode(y)});
    (jwk, format!("{signed}.{}", encode(signature.as_ref())))
}

/// The claims of somebody in the team `ops`.
pub fn colleague(sub: &str) -> Value {
    json!({"sub": sub, "team": "ops"})
}
