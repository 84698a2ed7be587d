//! The fields that nats-server knows, and their types. A server cannot decode a JWT in which one has another type.

use std::fmt;

use serde_json::{Map as Members, Value, json};

use super::{ClaimError, text::quote};

#[derive(Clone, Copy, PartialEq)]
pub enum Unknown {
    /// A signed JWT may come from a newer producer.
    Kept,
    /// In a request an unknown field is a typo, and a missed limit must not go unnoticed.
    Refused,
}

/// Well below the parser's 128, since a record wraps the claims and has to be read again.
const MAX_DEPTH: usize = 64;

pub fn check_envelope(claims: &Value) -> Result<(), ClaimError> {
    check(
        claims,
        &Object(&[STANDARD, &[("issuer_account", Text), ("nats", Object(&[GENERIC]))]]),
        &Place::Top,
        Unknown::Kept,
    )
}

pub fn check_activation(claims: &Value, at: &str) -> Result<(), ClaimError> {
    check(&claims["nats"], &ACTIVATION, &Place::Field(&Place::Field(&Place::Top, at), "nats"), Unknown::Kept)
}

pub fn check_account(claims: &Value, unknown: Unknown) -> Result<(), ClaimError> {
    if depth(claims) > MAX_DEPTH {
        return Err(ClaimError::invalid("claims", format!("may be nested {MAX_DEPTH} deep")));
    }
    check(claims, &Object(&[STANDARD, &[("nats", ACCOUNT)]]), &Place::Top, unknown)
}

pub fn check_permissions(permissions: &Value) -> Result<(), ClaimError> {
    check(permissions, &Object(&[PERMISSIONS]), &Place::Field(&Place::Top, "permissions"), Unknown::Refused)
}

/// The JSON Schema of an account's claims in a request.
pub fn claims_schema() -> Value {
    schema(&Object(&[STANDARD, &[("nats", ACCOUNT)]]))
}

pub fn permissions_schema() -> Value {
    schema(&Object(&[PERMISSIONS]))
}

fn schema(shape: &Shape) -> Value {
    match shape {
        Text => json!({"type": ["string", "null"]}),
        Flag => json!({"type": ["boolean", "null"]}),
        Integer => json!({"type": ["integer", "null"]}),
        TextOr(other) => {
            let mut either = schema(other);
            either["type"] = json!(["string", either["type"][0], "null"]);
            either
        }
        List(item) => json!({"type": ["array", "null"], "items": schema(item)}),
        Map(item) => json!({"type": ["object", "null"], "additionalProperties": schema(item)}),
        Object(groups) => {
            let fields = groups.iter().copied().flatten().map(|(name, shape)| ((*name).to_owned(), schema(shape)));
            json!({"type": ["object", "null"], "properties": Members::from_iter(fields), "additionalProperties": false})
        }
    }
}

fn check(value: &Value, shape: &Shape, at: &Place, unknown: Unknown) -> Result<(), ClaimError> {
    let expected = match (shape, value) {
        (_, Value::Null) | (Text, Value::String(_)) | (Flag, Value::Bool(_)) => return Ok(()),
        (Integer, value) if value.is_i64() => return Ok(()),
        (TextOr(_), Value::String(_)) => return Ok(()),
        (TextOr(other), value) => return check(value, other, at, unknown),
        (List(item), Value::Array(items)) => {
            let mut items = items.iter().enumerate();
            return items.try_for_each(|(index, value)| check(value, item, &Place::Item(at, index), unknown));
        }
        (Map(item), Value::Object(members)) => {
            let mut members = members.iter();
            return members.try_for_each(|(name, value)| check(value, item, &Place::Entry(at, name), unknown));
        }
        (Object(groups), Value::Object(members)) => {
            return members.iter().try_for_each(|(name, value)| check_field(name, value, groups, at, unknown));
        }
        (Text, _) => "a string",
        (Flag, _) => "true or false",
        (Integer, _) => "a whole number that fits 64 bits",
        (List(_), _) => "a list",
        (Map(_) | Object(_), _) => "an object",
    };
    Err(ClaimError::invalid(&at.to_string(), format!("must be {expected}")))
}

fn check_field(name: &str, value: &Value, groups: &[Fields], at: &Place, unknown: Unknown) -> Result<(), ClaimError> {
    let fields = || groups.iter().copied().flatten();
    if let Some((_, shape)) = fields().find(|(known, _)| *known == name) {
        return check(value, shape, &Place::Field(at, name), unknown);
    }
    // Go matches names in any case, so `Revocations` could override the `revocations` that we write.
    let folded = name.to_uppercase().to_lowercase();
    if let Some((known, _)) = fields().find(|(known, _)| *known == folded) {
        return Err(ClaimError::invalid(&at.to_string(), format!("{} must be spelled {known:?}", quote(name))));
    }
    if unknown == Unknown::Refused {
        let known = fields().map(|(known, _)| *known).collect::<Vec<_>>().join(", ");
        return Err(ClaimError::invalid(&at.to_string(), format!("unknown field {}; known are {known}", quote(name))));
    }
    Ok(())
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Where a value is. It is spelled out only for an error.
enum Place<'a> {
    Top,
    Field(&'a Self, &'a str),
    Item(&'a Self, usize),
    Entry(&'a Self, &'a str),
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Top => f.write_str("claims"),
            Self::Field(Self::Top, name) => f.write_str(name),
            Self::Field(parent, name) => write!(f, "{parent}.{name}"),
            Self::Item(parent, index) => write!(f, "{parent}[{index}]"),
            Self::Entry(parent, name) => write!(f, "{parent}[{}]", quote(name)),
        }
    }
}

enum Shape {
    Text,
    Flag,
    Integer,
    TextOr(&'static Shape),
    List(&'static Shape),
    Map(&'static Shape),
    Object(&'static [Fields]),
}
use Shape::{Flag, Integer, List, Map, Object, Text, TextOr};

type Fields = &'static [(&'static str, Shape)];

const STANDARD: Fields = &[
    ("aud", Text),
    ("exp", Integer),
    ("jti", Text),
    ("iat", Integer),
    ("iss", Text),
    ("name", Text),
    ("nbf", Integer),
    ("sub", Text),
    ("type", Text),
    ("tags", List(&Text)),
];
const GENERIC: Fields = &[("tags", List(&Text)), ("type", Text), ("version", Integer)];
const INFO: Fields = &[("description", Text), ("info_url", Text)];

const ACCOUNT: Shape = Object(&[
    &[
        ("imports", List(&IMPORT)),
        ("exports", List(&EXPORT)),
        ("limits", LIMITS),
        ("signing_keys", List(&TextOr(&SCOPED_KEY))),
        ("revocations", Map(&Integer)),
        ("default_permissions", Object(&[PERMISSIONS])),
        ("mappings", Map(&List(&Object(&[&[("subject", Text), ("weight", Integer), ("cluster", Text)]])))),
        ("authorization", Object(&[&[("auth_users", List(&Text)), ("allowed_accounts", List(&Text)), ("xkey", Text)]])),
        ("trace", Object(&[&[("dest", Text), ("sampling", Integer)]])),
        ("cluster_traffic", Text),
    ],
    INFO,
    GENERIC,
]);

const IMPORT: Shape = Object(&[&[
    ("name", Text),
    ("subject", Text),
    ("account", Text),
    ("token", Text),
    ("to", Text),
    ("local_subject", Text),
    ("type", Text),
    ("share", Flag),
    ("allow_trace", Flag),
]]);

/// The last four are of version 1.
const ACTIVATION: Shape = Object(&[&[
    ("subject", Text),
    ("kind", Text),
    ("issuer_account", Text),
    ("max", Integer),
    ("payload", Integer),
    ("src", Text),
    ("times", TIMES),
]]);
const TIMES: Shape = List(&Object(&[&[("start", Text), ("end", Text)]]));

const EXPORT: Shape = Object(&[
    &[
        ("name", Text),
        ("subject", Text),
        ("type", Text),
        ("token_req", Flag),
        ("revocations", Map(&Integer)),
        ("response_type", Text),
        ("response_threshold", Integer),
        ("service_latency", Object(&[&[("sampling", TextOr(&Integer)), ("results", Text)]])),
        ("account_token_position", Integer),
        ("advertise", Flag),
        ("allow_trace", Flag),
    ],
    INFO,
]);

const LIMITS: Shape = Object(&[
    MESSAGE_LIMITS,
    &[
        ("imports", Integer),
        ("exports", Integer),
        ("wildcards", Flag),
        ("disallow_bearer", Flag),
        ("conn", Integer),
        ("leaf", Integer),
        ("tiered_limits", Map(&Object(&[JETSTREAM_LIMITS]))),
    ],
    JETSTREAM_LIMITS,
]);
const MESSAGE_LIMITS: Fields = &[("subs", Integer), ("data", Integer), ("payload", Integer)];
const JETSTREAM_LIMITS: Fields = &[
    ("mem_storage", Integer),
    ("disk_storage", Integer),
    ("streams", Integer),
    ("consumer", Integer),
    ("max_ack_pending", Integer),
    ("mem_max_stream_bytes", Integer),
    ("disk_max_stream_bytes", Integer),
    ("max_bytes_required", Flag),
];

pub fn jetstream_limit_names() -> impl Iterator<Item = &'static str> {
    JETSTREAM_LIMITS.iter().map(|(name, _)| *name).chain(["tiered_limits"])
}

const SCOPED_KEY: Shape =
    Object(&[&[("kind", Text), ("key", Text), ("role", Text), ("description", Text), ("template", TEMPLATE)]]);
const TEMPLATE: Shape = Object(&[PERMISSIONS, MESSAGE_LIMITS, USER_LIMITS]);
const USER_LIMITS: Fields = &[
    ("src", TextOr(&List(&Text))),
    ("times", TIMES),
    ("times_location", Text),
    ("bearer_token", Flag),
    ("proxy_required", Flag),
    ("allowed_connection_types", List(&Text)),
];

/// The fields that a user of a scoped signing key must leave empty.
pub fn scoped_user_field_names() -> impl Iterator<Item = &'static str> {
    [PERMISSIONS, MESSAGE_LIMITS, USER_LIMITS].into_iter().flatten().map(|(name, _)| *name)
}

const PERMISSIONS: Fields =
    &[("pub", PERMISSION), ("sub", PERMISSION), ("resp", Object(&[&[("max", Integer), ("ttl", Integer)]]))];
const PERMISSION: Shape = Object(&[&[("allow", List(&Text)), ("deny", List(&Text))]]);
