//! A cluster's address, in a form in which order, case and default ports make no difference.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use url::Url;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterUrl(BTreeSet<String>);

impl ClusterUrl {
    pub fn servers(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }
}

impl FromStr for ClusterUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let servers = text.split(',').map(str::trim).filter(|server| !server.is_empty());
        let servers = servers.map(normalise).collect::<Result<BTreeSet<_>, _>>()?;
        if servers.is_empty() { Err("it is empty") } else { Ok(Self(servers)) }
    }
}

fn normalise(server: &str) -> Result<String, &'static str> {
    const FORM: &str = "write each server as nats://host:port or tls://host:port";
    let server = server.to_lowercase();
    let url =
        Url::parse(&if server.contains("://") { server } else { format!("nats://{server}") }).map_err(|_| FORM)?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("it holds a user or password; claimward logs in with the system credentials");
    }
    match (url.scheme(), url.host_str(), url.path(), url.query()) {
        (scheme @ ("nats" | "tls"), Some(host), "" | "/", None) => {
            Ok(format!("{scheme}://{host}:{}", url.port().unwrap_or(4222)))
        }
        _ => Err(FORM),
    }
}

impl fmt::Display for ClusterUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.servers().collect::<Vec<_>>().join(","))
    }
}
