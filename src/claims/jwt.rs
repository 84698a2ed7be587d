//! The JWT envelope, in versions 1 and 2.

use std::{borrow::Cow, fmt};

use data_encoding::{BASE32_NOPAD, BASE64URL_NOPAD};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use sha2::{Digest, Sha512_256};

use super::{
    ClaimError, MAX_JWT_BYTES, UnixTime,
    keys::{Key, Seed, is_signature_of},
    shape, text,
    values::SharedJson,
};

/// `{"typ":"JWT","alg":"ed25519-nkey"}`
const HEADER: &str = "eyJ0eXAiOiJKV1QiLCJhbGciOiJlZDI1NTE5LW5rZXkifQ";

/// An encoded signature and the two dots.
const SIGNATURE_ROOM: usize = 88;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Operator,
    Account,
    User,
    Activation,
    Other,
}

impl Kind {
    fn describe(self) -> &'static str {
        match self {
            Self::Operator => "an operator JWT",
            Self::Account => "an account JWT",
            Self::User => "a user JWT",
            Self::Activation => "an activation JWT",
            Self::Other => "a JWT of another type",
        }
    }
}

/// A JWT whose signature matches the issuer that it names. Whether that issuer is trusted is the caller's question.
#[derive(Clone)]
pub struct Jwt {
    token: String,
    pub(super) claims: SharedJson,
}

impl Jwt {
    /// Reads a bare or decorated JWT of one kind.
    pub fn read(text: &str, kind: Kind) -> Result<Self, ClaimError> {
        let token = text::piece(text, text::looks_like_jwt);
        if !text::looks_like_jwt(&token) {
            let found = text::describe(&token);
            return Err(ClaimError::Malformed(format!("expected {}, found {found}", kind.describe())));
        }
        let jwt = Self::verify(&token)?;
        if jwt.kind() != kind {
            return Err(ClaimError::WrongKind { expected: kind.describe(), found: jwt.kind().describe() });
        }
        Ok(jwt)
    }

    pub fn verify(token: &str) -> Result<Self, ClaimError> {
        if token.len() > MAX_JWT_BYTES {
            return Err(ClaimError::TooLarge(token.len()));
        }
        let [header, payload, signature] = parts(token)?;
        if header != HEADER {
            check_header(&json(&base64(header, "header")?, "header")?)?;
        }
        let bytes = base64(payload, "payload")?;
        let jwt = Self { token: token.to_owned(), claims: json(&bytes, "payload")?.into() };

        let signed = if jwt.is_version_1() { payload } else { &token[..header.len() + 1 + payload.len()] };
        let (_, issuer) = nkeys::from_public_key(jwt.issuer())
            .map_err(|_| ClaimError::Malformed("the JWT's iss is not a public nkey".into()))?;
        if !is_signature_of(&issuer, signed.as_bytes(), &base64(signature, "signature")?) {
            return Err(ClaimError::BadSignature);
        }

        // Go merges the values of a repeated name and serde keeps the last, so we would check what no server sees.
        serde_json::from_slice::<NoRepeatedNames>(&bytes).map_err(|error| ClaimError::Invalid(error.to_string()))?;
        shape::check_envelope(&jwt.claims)?;
        if !jwt.is_version_1() && jwt.claims["nats"]["version"] != 2 {
            return Err(ClaimError::invalid("nats.version", "must be 2"));
        }
        Ok(jwt)
    }

    /// A `type` at the top is what selects version 1; servers do not go by `alg`.
    pub fn is_version_1(&self) -> bool {
        is_version_1(&self.claims)
    }

    pub fn kind(&self) -> Kind {
        let holder = if self.is_version_1() { &self.claims } else { &self.claims["nats"] };
        match string(&holder["type"]) {
            "operator" => Kind::Operator,
            "account" => Kind::Account,
            "user" => Kind::User,
            "activation" => Kind::Activation,
            _ => Kind::Other,
        }
    }

    /// Whether a claimward signed exactly these claims, going by the form of the `jti`.
    pub fn is_signed_by_claimward(&self) -> bool {
        let empty = Value::from("");
        let members =
            entries(&self.claims).map(|(name, value)| (name.as_str(), if name == "jti" { &empty } else { value }));
        self.claims["jti"] == id_of(&serialize(members).0)
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn claims(&self) -> &Value {
        &self.claims
    }

    pub fn issuer(&self) -> &str {
        string(&self.claims["iss"])
    }

    pub fn subject<const ROLE: char>(&self) -> Result<Key<ROLE>, ClaimError> {
        string(&self.claims["sub"]).parse().map_err(|error| ClaimError::invalid("sub", error))
    }

    pub fn issued_at(&self) -> UnixTime {
        integer(&self.claims["iat"])
    }

    /// The account on whose behalf a user or activation was issued.
    pub(super) fn issuer_account(&self) -> &str {
        let holder = if self.is_version_1() { &self.claims } else { &self.claims["nats"] };
        match string(&holder["issuer_account"]) {
            "" => self.issuer(),
            account => account,
        }
    }
}

/// Whether it is meant for NATS itself, unlike an OIDC token. Nothing is verified.
pub fn is_nats_jwt(token: &str) -> bool {
    payload(token).is_ok_and(|claims| nkeys::from_public_key(string(&claims["iss"])).is_ok())
}

/// A bearer user's JWT is a credential, so the token is not shown.
impl fmt::Debug for Jwt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Jwt({:?} by {})", self.kind(), self.issuer())
    }
}

/// Signs an object of version 2 claims, setting `iss`, `iat` and `jti` and nothing else.
pub(super) fn sign<const ROLE: char>(claims: &Value, issuer: &Seed<ROLE>, issued_at: UnixTime) -> String {
    let own = [("jti", Value::from("")), ("iat", issued_at.into()), ("iss", issuer.public().as_str().into())];
    let own_value = |name: &str| own.iter().find(|(own, _)| *own == name).map(|(_, value)| value);
    let present = entries(claims).map(|(name, value)| (name.as_str(), own_value(name).unwrap_or(value)));
    let missing = own.iter().filter(|(name, _)| claims.get(name).is_none()).map(|(name, value)| (*name, value));
    let (mut payload, id_at) = serialize(present.chain(missing));
    // Unlike the `jti` of other producers this one covers all claims, so different JWTs never share one.
    let id = id_of(&payload);
    payload.splice(id_at..id_at, id.into_bytes());
    let mut token = String::with_capacity(HEADER.len() + BASE64URL_NOPAD.encode_len(payload.len()) + SIGNATURE_ROOM);
    token.extend([HEADER, "."]);
    BASE64URL_NOPAD.encode_append(&payload, &mut token);
    let signature = issuer.sign(token.as_bytes());
    token.push('.');
    BASE64URL_NOPAD.encode_append(&signature, &mut token);
    token
}

/// `payload` has an empty `jti`.
fn id_of(payload: &[u8]) -> String {
    BASE32_NOPAD.encode(&Sha512_256::digest(payload))
}

/// An object with these members, and the place in it where the text of its `jti` ends.
fn serialize<'a>(members: impl Iterator<Item = (&'a str, &'a Value)>) -> (Vec<u8>, usize) {
    let (mut bytes, mut id_at) = (Vec::with_capacity(2048), 0);
    for (name, value) in members {
        bytes.push(if bytes.is_empty() { b'{' } else { b',' });
        let written = serde_json::to_writer(&mut bytes, name).and_then(|()| {
            bytes.push(b':');
            serde_json::to_writer(&mut bytes, value)
        });
        written.expect("a Value is JSON, and a Vec takes every byte");
        id_at = if name == "jti" { bytes.len() - 1 } else { id_at };
    }
    bytes.push(b'}');
    (bytes, id_at)
}

/// The claims of a token, without a look at its signature.
pub(super) fn payload(token: &str) -> Result<Value, ClaimError> {
    json(&base64(parts(token)?[1], "payload")?, "payload")
}

pub(super) fn is_version_1(claims: &Value) -> bool {
    !string(&claims["type"]).is_empty()
}

// Servers read a missing or null field as its zero value, and so do these.

pub(super) fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn integer(value: &Value) -> i64 {
    value.as_i64().unwrap_or_default()
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

pub(super) fn expiry(claims: &Value) -> Option<UnixTime> {
    Some(integer(&claims["exp"])).filter(|&time| time > 0)
}

fn parts(token: &str) -> Result<[&str; 3], ClaimError> {
    let parts: Vec<&str> = token.splitn(4, '.').collect();
    parts.try_into().map_err(|_| ClaimError::Malformed("a JWT has three parts, separated by dots".into()))
}

fn base64(text: &str, part: &str) -> Result<Vec<u8>, ClaimError> {
    BASE64URL_NOPAD.decode(text.as_bytes()).map_err(|error| match part {
        // A changed last character is a changed signature, not another encoding.
        "signature" if error.kind == data_encoding::DecodeKind::Trailing => ClaimError::BadSignature,
        _ => ClaimError::Malformed(format!("the JWT's {part} is not base64url without padding: {error}")),
    })
}

fn json(bytes: &[u8], part: &str) -> Result<Value, ClaimError> {
    match serde_json::from_slice(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ClaimError::Malformed(format!("the JWT's {part} is not a JSON object"))),
        Err(error) => Err(ClaimError::Malformed(format!("the JWT's {part} is not JSON: {error}"))),
    }
}

fn check_header(header: &Value) -> Result<(), ClaimError> {
    let is = |field, expected| string(&header[field]).eq_ignore_ascii_case(expected);
    if is("typ", "jwt") && (is("alg", "ed25519") || is("alg", "ed25519-nkey")) {
        return Ok(());
    }
    Err(ClaimError::Malformed("this is not a NATS JWT: its header needs typ JWT and alg ed25519-nkey".into()))
}

/// Any JSON in which no object has a name twice.
struct NoRepeatedNames;

impl<'de> Deserialize<'de> for NoRepeatedNames {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($scalar:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $scalar)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for NoRepeatedNames {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self, A::Error> {
        /// Borrowed, unless it has an escape.
        #[derive(serde::Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

        let mut names = Vec::with_capacity(16);
        while let Some((Name(name), Self)) = members.next_entry()? {
            names.push(name);
        }
        names.sort_unstable();
        match names.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(de::Error::custom(format!("the name {} is repeated", text::quote(&pair[0])))),
            None => Ok(self),
        }
    }
}
