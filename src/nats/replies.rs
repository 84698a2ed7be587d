//! What servers' replies mean. Whatever cannot be understood confirms nothing.

use serde_json::Value;

use super::NatsError;
use crate::{
    claims::{AccountKey, OperatorKey, Reservation, UnixTime, text, trusted_keys},
    model::{Outcome, parse_time},
};

/// A reply to a push.
#[derive(Debug, Clone, PartialEq)]
pub struct Ack {
    /// `None` if the reply does not say who sent it.
    pub server: Option<String>,
    pub outcome: Outcome,
    pub reason: Option<String>,
    /// A `cache` resolver did not apply the JWT, and may have an older one on disk.
    pub cache_skipped: bool,
}

impl Ack {
    pub fn read(reply: &[u8], account: AccountKey) -> Self {
        let reply = parse(reply);
        let (server, data) = (server_id(&reply["server"]), &reply["data"]);
        let (outcome, reason) = if server.is_none() {
            (Outcome::Malformed, Some("the reply does not say which server sent it".into()))
        } else if !reply["error"].is_null() {
            (Outcome::Refused, Some(error_text(&reply["error"])))
        } else {
            match (data["code"].as_i64(), data["account"].as_str()) {
                (None, _) => (Outcome::Malformed, Some("the reply has no code".into())),
                (Some(200..=299), None) => (Outcome::Malformed, Some("the reply names no account".into())),
                (Some(200..=299), Some(key)) if key == account.as_str() => (Outcome::Confirmed, None),
                (Some(200..=299), Some(_)) => {
                    (Outcome::WrongAccount, Some("the reply is about another account".into()))
                }
                (Some(code), _) => (Outcome::Refused, Some(format!("{code} {}", clean(&data["message"])))),
            }
        };
        let message = data["message"].as_str().unwrap_or_default();
        Self { server, outcome, reason, cache_skipped: message.contains("cache") && message.contains("skipped") }
    }
}

/// A server's answer to the roll call.
#[derive(Debug, Clone, PartialEq)]
pub struct Presence {
    pub id: String,
    pub name: String,
    /// The names of the servers that it has routes to.
    pub peers: Vec<String>,
    /// How many servers it has heard of. Dead ones stay in this count for minutes.
    pub known_servers: usize,
    /// What its clock says.
    pub time: Option<UnixTime>,
}

impl Presence {
    pub fn read(reply: &[u8]) -> Option<Self> {
        let reply = parse(reply);
        let id = server_id(&reply["server"])?;
        let name = |holder: &Value| Some(clean(&holder["name"])).filter(|name| !name.is_empty());
        Some(Self {
            name: name(&reply["server"]).unwrap_or_else(|| id.clone()),
            peers: reply["statsz"]["routes"].as_array().into_iter().flatten().filter_map(name).collect(),
            known_servers: reply["statsz"]["active_servers"].as_u64().unwrap_or(1) as usize,
            time: reply["server"]["time"].as_str().and_then(|time| parse_time(time).ok()),
            id,
        })
    }
}

/// What a server says about itself in VARZ.
#[derive(Debug, Clone, PartialEq)]
pub struct Facts {
    pub version: String,
    pub address: String,
    /// A reload can swap the resolver.
    pub config_load_time: String,
    pub trusted: Vec<OperatorKey>,
    pub system_account: Option<AccountKey>,
    pub max_payload: usize,
    pub max_control_line: usize,
    pub jetstream: bool,
    /// Whether JetStream has each write on disk before it acknowledges it.
    pub syncs_always: bool,
    /// Set if it has JetStream and no peers. Only such a server reserves storage for accounts.
    pub standalone: Option<Standalone>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Standalone {
    pub capacity: Reservation,
    pub reserved_by_streams: Reservation,
}

impl Facts {
    pub fn read(reply: &[u8]) -> Result<Self, NatsError> {
        let varz = data(reply)?;
        let (Some(loaded), Some(max_payload)) = (varz["config_load_time"].as_str(), varz["max_payload"].as_u64())
        else {
            return Err(NatsError::Answered("a VARZ without config_load_time or max_payload".into()));
        };
        let (config, stats) = (&varz["jetstream"]["config"], &varz["jetstream"]["stats"]);
        let bytes = |memory: &Value, disk: &Value| Reservation {
            memory: memory.as_i64().unwrap_or(0),
            disk: disk.as_i64().unwrap_or(0),
        };
        let clustered = [&varz["cluster"]["cluster_port"], &varz["gateway"]["port"], &varz["jetstream"]["meta"]]
            .iter()
            .any(|sign| !sign.is_null());
        Ok(Self {
            version: clean(&varz["version"]),
            address: format!("{}:{}", clean(&varz["host"]), varz["port"].as_i64().unwrap_or(0)),
            config_load_time: loaded.to_owned(),
            trusted: varz["trusted_operators_claim"].as_array().into_iter().flatten().flat_map(trusted_keys).collect(),
            system_account: varz["system_account"].as_str().and_then(|key| key.parse().ok()),
            max_payload: max_payload as usize,
            max_control_line: varz["max_control_line"].as_u64().unwrap_or(4096) as usize,
            jetstream: config.is_object(),
            syncs_always: config["sync_always"] == true,
            standalone: (config.is_object() && !clustered).then(|| Standalone {
                capacity: bytes(&config["max_memory"], &config["max_storage"]),
                reserved_by_streams: bytes(&stats["reserved_memory"], &stats["reserved_storage"]),
            }),
        })
    }

    /// Releases before 2.14 are not known to load an account that imports one service from two accounts.
    pub fn allows_overlapping_service_imports(&self) -> bool {
        is_at_least(&self.version, &[2, 14])
    }
}

/// Compares a server's version, such as `2.11.2-RC.1`.
pub fn is_at_least(version: &str, oldest: &[u32]) -> bool {
    let numbers: Vec<u32> = version.trim().split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    numbers[..] >= *oldest
}

/// The `data` of a reply that has no `error`.
pub(super) fn data(reply: &[u8]) -> Result<Value, NatsError> {
    match without_error(reply)?.get_mut("data").map(Value::take) {
        Some(data @ Value::Object(_)) => Ok(data),
        _ => Err(NatsError::Answered("a reply without data".into())),
    }
}

pub(super) fn without_error(reply: &[u8]) -> Result<Value, NatsError> {
    match parse(reply) {
        reply if !reply.is_object() => Err(NatsError::Answered("a reply that is not a JSON object".into())),
        reply if !reply["error"].is_null() => Err(NatsError::Answered(error_text(&reply["error"]))),
        reply => Ok(reply),
    }
}

fn parse(reply: &[u8]) -> Value {
    serde_json::from_slice(reply).unwrap_or_default()
}

/// Ids go into subjects, so only plain ones are believed.
fn server_id(server: &Value) -> Option<String> {
    let is_plain = |id: &&str| (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    server["id"].as_str().filter(is_plain).map(str::to_owned)
}

fn error_text(error: &Value) -> String {
    match clean(error.get("description").unwrap_or(error)) {
        description if description.is_empty() => text::scrub(&error.to_string()),
        description => description,
    }
}

/// A server's text goes into receipts and logs.
fn clean(text: &Value) -> String {
    text.as_str().unwrap_or_default().chars().take(400).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
