//! Finds a server that answers, among those that a URL names.

use std::{net::IpAddr, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::{
    net::lookup_host,
    time::{sleep, timeout},
};
use url::Url;

use super::{Endpoint, NatsError, Session};

/// The next server is tried after this long, beside the earlier ones, so that a frozen one costs little.
const STAGGER: Duration = Duration::from_millis(200);
const RESOLVE_PATIENCE: Duration = Duration::from_secs(1);
const MAX_ADDRESSES: usize = 16;

/// A server's URL, and which address to take if its name has several, as a headless Service's has.
#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    pub server: String,
    address: Option<IpAddr>,
}

impl Route {
    pub fn to(server: &str) -> Self {
        Self { server: server.to_owned(), address: None }
    }

    pub async fn all(servers: impl IntoIterator<Item = String>) -> Vec<Self> {
        let routes_to = async |server: String| match addresses(&server).await {
            Some(addresses) if addresses.len() > 1 => {
                addresses.into_iter().map(|address| Self { server: server.clone(), address: Some(address) }).collect()
            }
            // Connecting reports a name that does not resolve.
            _ => vec![Self::to(&server)],
        };
        join_all(servers.into_iter().map(routes_to)).await.concat()
    }

    /// The URL to dial, and the name that a certificate must have if the URL no longer says it.
    pub(super) fn target(&self) -> (String, Option<String>) {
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
    let found = timeout(RESOLVE_PATIENCE, lookup_host(format!("{}:0", url.host_str()?))).await.ok()?.ok()?;
    Some(found.map(|address| address.ip()).take(MAX_ADDRESSES).collect())
}

/// The first session that `accept` takes. Of the errors a refusal is the most telling, and then the first server's.
pub async fn connect_to_any<F: Future<Output = bool>>(
    routes: Vec<Route>,
    endpoint: &Endpoint,
    accept: impl Fn(Session) -> F,
) -> Result<Session, NatsError> {
    let accept = &accept;
    let attempt = |(index, route): (u32, Route)| async move {
        sleep(STAGGER * index).await;
        let session = Session::connect_by(route, endpoint).await.map_err(|error| (index, error))?;
        Ok(accept(session.clone()).await.then_some(session))
    };
    let mut attempts: FuturesUnordered<_> = (0..).zip(routes).map(attempt).collect();
    let mut errors: Vec<(u32, NatsError)> = Vec::new();
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(Some(session)) => return Ok(session),
            Ok(None) => {}
            Err(error) => errors.push(error),
        }
    }
    let most_telling =
        errors.into_iter().min_by_key(|(index, error)| (!matches!(error, NatsError::Refused(_)), *index));
    Err(most_telling.map_or(NatsError::Closed, |(_, error)| error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_takes_the_place_of_the_name_except_in_the_certificate() {
        let via = |address: &str| Route { server: "tls://nats:4222".into(), address: address.parse().ok() }.target();
        assert_eq!(via("10.0.0.7"), ("tls://10.0.0.7:4222".into(), Some("nats".into())));
        assert_eq!(via("fd00::7"), ("tls://[fd00::7]:4222".into(), Some("nats".into())));
        assert_eq!(via(""), ("tls://nats:4222".into(), None));
    }
}
