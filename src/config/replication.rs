//! The `[replication]` table.

use super::{ClusterConfig, ConfigError, Replication, file, inputs::Inputs};
use crate::claims::Credentials;

const DEFAULT_MAX_BYTES: u64 = 1 << 30;
const MIN_MAX_BYTES: u64 = 1 << 20;

pub(super) fn check(
    settings: &file::Replication,
    cluster: &ClusterConfig,
    inputs: &mut Inputs,
) -> Result<Replication, ConfigError> {
    const CREDS: &str = "replication.creds_file";
    let credentials = inputs.parse(CREDS, &settings.creds_file, |text| Credentials::read(text, text))?;
    let account = credentials.user.account;
    let callout = cluster.callout.as_ref().map(|callout| callout.account());
    let system = cluster.credentials.as_ref().ok().map(|system| system.user.account);
    if [callout, system, cluster.operator.system_account].contains(&Some(account)) {
        return Err(ConfigError::new(CREDS, "the log needs an account of its own, not the system or callout account"));
    }
    match cluster.preload.iter().find(|push| push.key == account) {
        Some(push) if push.claims.uses_jetstream() => {}
        Some(_) => return Err(ConfigError::new(CREDS, format!("account {account} has no JetStream limits"))),
        None => {
            let problem = format!("account {account} must be in preload, since servers need it before there is a log");
            return Err(ConfigError::new(CREDS, problem));
        }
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
    Ok(Replication { server_name, credentials, replicas, max_bytes })
}
