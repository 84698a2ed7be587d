//! The addresses behind a server's URL.

use std::{net::IpAddr, time::Duration};

use futures_util::future::join_all;
use tokio::{net::lookup_host, time::timeout};
use url::Url;

const DNS_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_ADDRESSES: usize = 256;

/// A server's URL, and which address to take if its name has several, as a headless Service's has.
#[derive(Debug, Clone, PartialEq)]
pub struct DialTarget {
    pub server: String,
    address: Option<IpAddr>,
}

impl DialTarget {
    pub fn to(server: &str) -> Self {
        Self { server: server.to_owned(), address: None }
    }

    pub async fn all(servers: impl IntoIterator<Item = String>) -> Vec<Self> {
        let targets_of = async |server: String| match addresses(&server).await {
            Some(addresses) if addresses.len() > 1 => {
                addresses.into_iter().map(|address| Self { server: server.clone(), address: Some(address) }).collect()
            }
            // Connecting reports a name that does not resolve.
            _ => vec![Self::to(&server)],
        };
        join_all(servers.into_iter().map(targets_of)).await.concat()
    }

    /// The URL to dial, and the name that a certificate must have if the URL no longer says it.
    pub(super) fn url_and_tls_name(&self) -> (String, Option<String>) {
        let pinned = || {
            let mut url = Url::parse(&self.server).ok()?;
            let name = url.host_str()?.to_owned();
            url.set_ip_host(self.address?).ok()?;
            Some((url.into(), Some(name)))
        };
        pinned().unwrap_or_else(|| (self.server.clone(), None))
    }
}

async fn addresses(server: &str) -> Option<Vec<IpAddr>> {
    let url = Url::parse(server).ok()?;
    let found = timeout(DNS_TIMEOUT, lookup_host(format!("{}:0", url.host_str()?))).await.ok()?.ok()?;
    Some(found.map(|address| address.ip()).take(MAX_ADDRESSES).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_takes_the_place_of_the_name_except_in_the_certificate() {
        let via = |address: &str| {
            DialTarget { server: "tls://nats:4222".into(), address: address.parse().ok() }.url_and_tls_name()
        };
        assert_eq!(via("10.0.0.7"), ("tls://10.0.0.7:4222".into(), Some("nats".into())));
        assert_eq!(via("fd00::7"), ("tls://[fd00::7]:4222".into(), Some("nats".into())));
        assert_eq!(via(""), ("tls://nats:4222".into(), None));
    }
}
