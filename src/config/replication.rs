//! The `[replication]` table.

use super::{ClusterConfig, ConfigError, Replication, file, inputs::Inputs};
use crate::claims::AccountKey;

const DEFAULT_MAX_BYTES: u64 = 1 << 30;
const MIN_MAX_BYTES: u64 = 1 << 20;

pub(super) fn check(
    settings: &file::Replication,
    cluster: &ClusterConfig,
    inputs: &mut Inputs,
) -> Result<Replication, ConfigError> {
    let user = settings.user_keys().or_creds(&settings.creds_file, cluster.mode(), "replication", inputs)?;
    if let Some(user) = user.jwt() {
        check_account(user.account, cluster)?;
    } else if cluster.own_users().any(|other| other.name() == user.name()) {
        return Err(ConfigError::new("replication", "the log needs a user of its own, in an account of its own"));
    }

    let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let server_name = settings.server_name.clone().unwrap_or_else(host).trim().to_owned();
    if !(1..=256).contains(&server_name.len()) || server_name.contains(|c: char| c.is_control() || c.is_whitespace()) {
        return Err(ConfigError::new("replication.server_name", "a server's name has 1 to 256 bytes, and no spaces"));
    }
    let (replicas, max_bytes) = (settings.replicas.unwrap_or(3), settings.max_bytes.unwrap_or(DEFAULT_MAX_BYTES));
    if !(1..=5).contains(&replicas) {
        return Err(ConfigError::new("replication.replicas", "JetStream keeps a stream on 1 to 5 servers"));
    }
    if max_bytes < MIN_MAX_BYTES {
        return Err(ConfigError::new("replication.max_bytes", format!("must be at least {MIN_MAX_BYTES}")));
    }
    Ok(Replication { server_name, user, replicas, max_bytes })
}

fn check_account(account: AccountKey, cluster: &ClusterConfig) -> Result<(), ConfigError> {
    let named = cluster.operator.as_ref().and_then(|operator| operator.system_account);
    let problem = match cluster.preload.iter().find(|push| push.key == account) {
        _ if [cluster.callout_account(), cluster.system_account(), named].contains(&Some(account)) => {
            "the log needs an account of its own, not the system or callout account".into()
        }
        Some(push) if push.claims.uses_jetstream() => return Ok(()),
        Some(_) => format!("account {account} has no JetStream limits"),
        None => format!("account {account} must be in preload, since servers need it before there is a log"),
    };
    Err(ConfigError::new("replication.creds_file", problem))
}
