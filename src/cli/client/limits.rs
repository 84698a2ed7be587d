//! The flags for a new account's usual limits.

use clap::Args;
use serde_json::{Value, json};

use super::access::size;
use crate::claims::merge_patch;

#[derive(Args)]
#[command(next_help_heading = "The account's limits")]
pub struct LimitFlags {
    /// Turn JetStream on. Its storage is unlimited, unless you name some
    #[arg(long)]
    jetstream: bool,
    /// JetStream's storage on disk, such as 10GiB
    #[arg(long, value_name = "SIZE", value_parser = size, allow_negative_numbers = true)]
    disk_storage: Option<i64>,
    /// JetStream's storage in memory. With only one of the two named, the other is 0
    #[arg(long, value_name = "SIZE", value_parser = size, allow_negative_numbers = true)]
    mem_storage: Option<i64>,
    /// Streams, buckets included
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_streams: Option<u32>,
    /// Consumers of one stream
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_consumers: Option<u32>,
    /// Connections of clients
    #[arg(long, value_name = "N")]
    max_connections: Option<u32>,
    /// Connections of leaf nodes
    #[arg(long, value_name = "N")]
    max_leaf_nodes: Option<u32>,
    /// Subscriptions of one connection
    #[arg(long, value_name = "N")]
    max_subscriptions: Option<u32>,
    /// The largest message, such as 64KiB
    #[arg(long, value_name = "SIZE", value_parser = size, allow_negative_numbers = true)]
    max_payload: Option<i64>,
}

impl LimitFlags {
    /// The claims, with the limits that are given in place of theirs. Any of JetStream's turns it on.
    pub fn applied_to(&self, claims: Option<Value>) -> Option<Value> {
        let mut limits = json!({
            "disk_storage": self.disk_storage, "mem_storage": self.mem_storage, "streams": self.max_streams,
            "consumer": self.max_consumers, "conn": self.max_connections, "leaf": self.max_leaf_nodes,
            "subs": self.max_subscriptions, "payload": self.max_payload,
        });
        let in_file = claims.as_ref().map_or(&Value::Null, |claims| &claims["nats"]["limits"]);
        let is_named = |name| !limits[name].is_null() || !in_file[name].is_null();
        let has_storage = ["disk_storage", "mem_storage", "tiered_limits"].into_iter().any(is_named);
        if (self.jetstream || self.max_streams.or(self.max_consumers).is_some()) && !has_storage {
            (limits["disk_storage"], limits["mem_storage"]) = ((-1).into(), (-1).into());
        }
        limits.as_object_mut()?.retain(|_, limit| !limit.is_null());
        if limits == json!({}) {
            return claims;
        }
        let mut claims = claims.unwrap_or_default();
        merge_patch(&mut claims, &json!({"nats": {"limits": limits}}));
        Some(claims)
    }
}
