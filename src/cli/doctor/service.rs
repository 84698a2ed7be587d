//! What a running claimward tells anyone, on its ops and resolver listeners.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use reqwest::{Client, StatusCode, redirect::Policy};
use serde::Deserialize;

use super::finding::Verdict;
use crate::{
    claims::{AccountClaims, AccountKey, MAX_JWT_BYTES, Operator, OperatorKey},
    config::Listen,
    model::Push,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Service {
    pub resolver: SocketAddr,
    ops: SocketAddr,
    client: Client,
    /// The error says why claimward is not taken to be running.
    readiness: Result<Readiness, String>,
}

#[derive(Deserialize)]
struct Readiness {
    /// By cluster, why it is not writable.
    reasons: BTreeMap<String, String>,
    /// By cluster, the server whose failed wiring probe is the reason. Earlier releases do not send it.
    #[serde(default)]
    unwired: BTreeMap<String, String>,
}

/// Whether the running claimward can write to a cluster. It can only once it has proven every server's wiring.
pub enum Writes {
    Possible,
    NotWired {
        server: String,
        reason: String,
    },
    /// For any other reason.
    Refused(String),
    Unknown(String),
}

impl Service {
    pub async fn find(listen: &Listen) -> Result<Self, reqwest::Error> {
        let builder = Client::builder().no_proxy().redirect(Policy::none()).timeout(REQUEST_TIMEOUT);
        // These listeners speak plain HTTP, so a system without root certificates will do.
        let (client, ops) = (builder.tls_certs_only([]).build()?, dialable(listen.ops));
        let readiness = get(&client, ops, "/readyz/writes").await.and_then(|(_, body)| {
            serde_json::from_str(&body).map_err(|_| format!("what answers at {ops} is not claimward's ops listener"))
        });
        Ok(Self { resolver: dialable(listen.resolver), ops, client, readiness })
    }

    pub fn verdict(&self) -> Verdict {
        match &self.readiness {
            Ok(_) => Verdict::ok(format!("claimward answers at {}", self.ops)),
            Err(reason) => Verdict::warn(
                format!("claimward does not seem to be running: {reason}"),
                "start it, and run doctor on the same host or in the same pod",
            ),
        }
    }

    pub async fn writes(&self, cluster: &str, operator: Option<OperatorKey>) -> Writes {
        let Ok(readiness) = &self.readiness else { return Writes::Unknown("claimward is not running".into()) };
        if let Some(reason) = readiness.reasons.get(cluster).cloned() {
            return match readiness.unwired.get(cluster).cloned() {
                Some(server) => Writes::NotWired { server, reason },
                None => Writes::Refused(reason),
            };
        }
        // claimward lists no reason for a cluster that it has not loaded either, so check that it serves this one.
        match self.resolve(cluster, "operator").await {
            // A cluster in config mode serves an empty one.
            Ok(Some(jwt)) if Operator::read(&jwt).ok().map(|served| served.key) == operator => Writes::Possible,
            Ok(_) => Writes::Unknown("the running claimward has not loaded this cluster and operator".into()),
            Err(reason) => Writes::Unknown(reason),
        }
    }

    /// `None` if claimward runs and does not have the account.
    pub async fn account(&self, cluster: &str, key: AccountKey) -> Result<Option<AccountClaims>, String> {
        self.readiness.as_ref().map_err(|_| "claimward is not running")?;
        let Some(jwt) = self.resolve(cluster, &format!("accounts/{key}")).await? else { return Ok(None) };
        let served = Push::read(&jwt).map_err(|failure| format!("the served JWT is unusable: {}", failure.detail))?;
        Ok(Some(served.claims))
    }

    async fn resolve(&self, cluster: &str, path: &str) -> Result<Option<String>, String> {
        match get(&self.client, self.resolver, &format!("/clusters/{cluster}/jwt/v1/{path}")).await? {
            (StatusCode::OK, jwt) => Ok(Some(jwt)),
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, _) => Err(format!("the resolver listener at {} answers {status}", self.resolver)),
        }
    }
}

async fn get(client: &Client, address: SocketAddr, path: &str) -> Result<(StatusCode, String), String> {
    let explain = |error: reqwest::Error| {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        format!("no answer from {address}: {}", causes.last().unwrap_or(&error))
    };
    let mut response = client.get(format!("http://{address}{path}")).send().await.map_err(explain)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(explain)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_JWT_BYTES {
            return Err(format!("the answer from {address} is too long"));
        }
    }
    Ok((response.status(), String::from_utf8_lossy(&body).into_owned()))
}

fn dialable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}
