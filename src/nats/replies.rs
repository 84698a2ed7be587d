//! What servers' replies mean. Whatever cannot be understood confirms nothing.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::NatsError;
use crate::{
    claims::{AccountKey, OperatorKey, Release, Reservation, UnixTime, text, trusted_keys},
    model::{Outcome, parse_rfc3339, parse_time},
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
pub struct PingReply {
    pub id: String,
    pub name: String,
    /// The names of the servers that it has routes to.
    pub peers: Vec<String>,
    /// How many servers it has heard of. Dead ones stay in this count for minutes.
    pub known_servers: usize,
    /// What its clock says.
    pub time: Option<UnixTime>,
    /// By that clock, in Unix milliseconds.
    pub started: Option<i64>,
}

impl PingReply {
    pub fn read(reply: &[u8]) -> Option<Self> {
        let reply = parse(reply);
        let id = server_id(&reply["server"])?;
        let name = |holder: &Value| Some(clean(&holder["name"])).filter(|name| !name.is_empty());
        let started = reply["statsz"]["start"].as_str().and_then(parse_rfc3339);
        Some(Self {
            name: name(&reply["server"]).unwrap_or_else(|| id.clone()),
            peers: reply["statsz"]["routes"].as_array().into_iter().flatten().filter_map(name).collect(),
            known_servers: reply["statsz"]["active_servers"].as_u64().unwrap_or(1) as usize,
            time: reply["server"]["time"].as_str().and_then(|time| parse_time(time).ok()),
            started: started.and_then(|time| (time.unix_timestamp_nanos() / 1_000_000).try_into().ok()),
            id,
        })
    }
}

/// What a server says about itself in VARZ.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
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
    pub takes_leaf_nodes: bool,
    /// Whether JetStream has each write on disk before it acknowledges it.
    pub syncs_always: bool,
    /// Set if it has JetStream and no peers. Only such a server reserves storage for accounts.
    pub standalone: Option<StandaloneStorage>,
    /// It has answered a cluster in config mode, and so needs no operator.
    #[serde(default)]
    pub is_in_config_mode: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct StandaloneStorage {
    pub capacity: Reservation,
    pub reserved_by_streams: Reservation,
}

impl Facts {
    pub fn read(reply: &[u8]) -> Result<Self, NatsError> {
        let varz = data(reply)?;
        let (Some(loaded), Some(max_payload)) = (varz["config_load_time"].as_str(), varz["max_payload"].as_u64())
        else {
            return Err(NatsError::BadReply("a VARZ without config_load_time or max_payload".into()));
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
            is_in_config_mode: false,
            takes_leaf_nodes: varz["leaf"]["port"].as_i64().is_some_and(|port| port != 0),
            syncs_always: config["sync_always"] == true,
            standalone: (config.is_object() && !clustered).then(|| StandaloneStorage {
                capacity: bytes(&config["max_memory"], &config["max_storage"]),
                reserved_by_streams: bytes(&stats["reserved_memory"], &stats["reserved_storage"]),
            }),
        })
    }

    /// Beside servers with an operator, one without holds no JWTs. A leaf node that is linked for monitoring is such a one.
    pub fn takes_part(&self) -> bool {
        self.is_in_config_mode || !self.trusted.is_empty() || self.system_account.is_some()
    }

    pub fn release(&self) -> Release {
        match &self.version {
            version if is_at_least(version, &[2, 15, 1]) => Release::V2_15_1,
            version if is_at_least(version, &[2, 12]) => Release::V2_12,
            version if is_at_least(version, &[2, 11]) => Release::V2_11,
            _ => Release::V2_10,
        }
    }

    /// See `claims/wildcard_gaps.rs`.
    pub fn has_wildcard_gaps(&self) -> bool {
        is_at_least(&self.version, &[2, 10, 22]) && !has_fix(&self.version, [2, 11, 12], [2, 12, 4])
    }

    pub fn limits_leaf_payload(&self) -> bool {
        has_fix(&self.version, [2, 11, 16], [2, 12, 7])
    }

    /// Whether it gives connected clients the account's new `default_permissions`.
    pub fn updates_default_permissions(&self) -> bool {
        has_fix(&self.version, [2, 12, 12], [2, 14, 3])
    }

    /// Older ones close JetStream's internal clients with the account's others, and never make new ones.
    pub fn spares_internal_clients(&self) -> bool {
        has_fix(&self.version, [2, 10, 28], [2, 11, 2])
    }

    /// Older single servers miss a tier's limit on streams if the request has no `num_replicas`.
    pub fn limits_streams_in_a_tier(&self) -> bool {
        self.standalone.is_none() || is_at_least(&self.version, &[2, 12, 5])
    }

    /// Whether a second CONNECT ends a connection's subscriptions. It takes the version that a callout's request names,
    /// as that server may not have been inspected.
    pub fn drops_subscriptions_at_connect(version: &str) -> bool {
        has_fix(version, [2, 11, 17], [2, 12, 8])
    }

    /// Releases before 2.14 are not known to load an account that imports one service from two accounts.
    pub fn allows_overlapping_service_imports(&self) -> bool {
        is_at_least(&self.version, &[2, 14])
    }
}

/// Why a server of this version is not supported, if it is not.
pub fn unsupported(version: &str) -> Option<String> {
    (!is_at_least(version, &[2, 10, 17])).then(|| {
        format!("it runs {version}, which cannot be trusted to close a connection; upgrade it to 2.10.17 or later")
    })
}

/// Compares a server's version, such as `2.11.2-RC.1`.
pub fn is_at_least(version: &str, oldest: &[u32]) -> bool {
    let numbers: Vec<u32> = version.trim().split(['.', '-']).map_while(|number| number.parse().ok()).collect();
    numbers[..] >= *oldest
}

/// For a fix that every release has from `fixed` on, and one earlier series from `backported` on.
fn has_fix(version: &str, backported: [u32; 3], fixed: [u32; 3]) -> bool {
    let next_series = [backported[0], backported[1] + 1];
    is_at_least(version, &fixed) || (is_at_least(version, &backported) && !is_at_least(version, &next_series))
}

/// The `data` of a reply that has no `error`.
pub(super) fn data(reply: &[u8]) -> Result<Value, NatsError> {
    match without_error(reply)?.get_mut("data").map(Value::take) {
        Some(data @ Value::Object(_)) => Ok(data),
        _ => Err(NatsError::BadReply("a reply without data".into())),
    }
}

pub(super) fn without_error(reply: &[u8]) -> Result<Value, NatsError> {
    match parse(reply) {
        reply if !reply.is_object() => Err(NatsError::BadReply("a reply that is not a JSON object".into())),
        reply if !reply["error"].is_null() => Err(classify(error_text(&reply["error"]))),
        reply => Ok(reply),
    }
}

/// The system requests have no error codes, so only the text tells their errors apart.
fn classify(text: String) -> NatsError {
    match text {
        _ if text.contains("no such client") => NatsError::NoSuchClient(text),
        _ if text.ends_with("does not exist") => NatsError::NoSuchAccount(text),
        _ => NatsError::BadReply(text),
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
