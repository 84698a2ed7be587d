//! The flags that say what a role, a user or a login may do.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use serde_json::{Map, Value, json};

use super::{Error, input};

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct PrivilegeFlags {
    /// JSON with "pub", "sub" and "resp"
    #[arg(long, value_name = "FILE")]
    permissions: Option<PathBuf>,
    /// Such as kv=config,access=read or stream=ORDERS,consumer=billing,access=consume. Repeat it for more. What no
    /// grant or permission names is denied
    #[arg(long = "grant", value_name = "FIELDS", value_parser = grant)]
    grants: Vec<Value>,
    /// With grants, allow _INBOX.> in place of a private inbox
    #[arg(long)]
    shared_inbox: bool,
    /// Such as subs=100,payload=64KiB
    #[arg(long, value_name = "FIELDS", value_parser = limits)]
    limits: Option<Value>,
    /// Let the JWT alone be enough to connect, as MQTT devices and browsers need
    #[arg(long)]
    bearer: bool,
    /// Only these of STANDARD, WEBSOCKET, MQTT, MQTT_WS, LEAFNODE and LEAFNODE_WS
    #[arg(long, value_name = "TYPES", value_delimiter = ',')]
    connection_types: Vec<String>,
    /// Only from these addresses or CIDR blocks
    #[arg(long, value_name = "NETWORKS", value_delimiter = ',')]
    source_networks: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
    /// A role of the account, in place of the other flags here but --tag
    #[arg(long, conflicts_with = "PrivilegeFlags")]
    role: Option<String>,
    /// For the role's {{tag(KEY)}}. Repeat it for more
    #[arg(long = "tag", value_name = "KEY:VALUE")]
    tags: Vec<String>,
    #[command(flatten)]
    privileges: PrivilegeFlags,
}

impl PrivilegeFlags {
    /// Only those that are given.
    pub fn fields(&self) -> Result<Map<String, Value>, Error> {
        Ok(given([
            ("permissions", json!(input::optional_object("--permissions", self.permissions.as_deref())?)),
            ("grants", json!(self.grants)),
            ("shared_inbox", json!(self.shared_inbox)),
            ("limits", json!(self.limits)),
            ("bearer", json!(self.bearer)),
            ("connection_types", json!(self.connection_types)),
            ("source_networks", json!(self.source_networks)),
        ]))
    }
}

impl AccessFlags {
    /// Only those that are given.
    pub fn fields(&self) -> Result<Map<String, Value>, Error> {
        let own = given([("role", json!(self.role)), ("tags", json!(self.tags))]);
        Ok(own.into_iter().chain(self.privileges.fields()?).collect())
    }
}

fn given<const N: usize>(fields: [(&str, Value); N]) -> Map<String, Value> {
    let is_given = |(_, value): &(&str, Value)| !value.is_null() && *value != false && *value != json!([]);
    fields.into_iter().filter(is_given).map(|(name, value)| (name.to_owned(), value)).collect()
}

fn grant(text: &str) -> Result<Value, String> {
    object(text, |value| Ok(value.into()))
}

fn limits(text: &str) -> Result<Value, String> {
    object(text, |value| size(value).map(Value::from))
}

/// Bytes with an optional unit, or -1.
pub fn size(text: &str) -> Result<i64, String> {
    let bytes = text
        .parse()
        .ok()
        .filter(|&bytes| bytes >= -1)
        .or_else(|| text.parse::<ByteSize>().ok()?.as_u64().try_into().ok());
    bytes.ok_or_else(|| "write a number, a size such as 64KiB or 10GB, or -1 for unlimited".into())
}

fn object(text: &str, read: impl Fn(&str) -> Result<Value, String>) -> Result<Value, String> {
    let mut fields = Map::new();
    for field in text.split(',') {
        let (name, value) = field.split_once('=').ok_or("write NAME=VALUE, with commas between")?;
        if fields.insert(name.trim().to_owned(), read(value.trim())?).is_some() {
            return Err("a name is given twice".into());
        }
    }
    Ok(fields.into())
}
