//! Finds a server that answers, among those that a URL names.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::timeout;

use super::{DialTarget, Endpoint, NatsError, Session};
use crate::model::ClusterUrl;

const MAX_ADVERTISED: usize = 256;

/// The next server is tried when an attempt has ended, or after this long, so that a frozen server delays little.
const STAGGER: Duration = Duration::from_millis(200);

/// The first session that `accept` takes. If there is none, the error is a refused login if any server refused one,
/// and else that of the first server.
pub async fn connect_to_any<F: Future<Output = bool>>(
    targets: Vec<DialTarget>,
    endpoint: &Endpoint,
    accept: impl Fn(Session) -> F,
) -> Result<Session, NatsError> {
    let accept = &accept;
    let attempt = |(index, target): (u32, DialTarget)| async move {
        let session = Session::connect_by(target, endpoint).await.map_err(|error| (index, error))?;
        Ok(accept(session.clone()).await.then_some(session))
    };
    let (mut untried, mut attempts) = ((0..).zip(targets).map(attempt), FuturesUnordered::new());
    let mut errors: Vec<(u32, NatsError)> = Vec::new();
    loop {
        attempts.extend(untried.next());
        match timeout(STAGGER, attempts.next()).await {
            Ok(None) => break,
            Ok(Some(Ok(Some(session)))) => return Ok(session),
            Ok(Some(Err(error))) => errors.push(error),
            Ok(Some(Ok(None))) | Err(_) => {}
        }
    }
    let reported = errors.into_iter().min_by_key(|(index, error)| (!error.is_refusal(), *index));
    Err(reported.map_or(NatsError::Closed, |(_, error)| error))
}

/// The addresses that the session's server tells of, beyond those in the URL.
pub fn advertised_by(session: &Session, url: &ClusterUrl) -> Vec<String> {
    let scheme = if url.servers().any(|server| server.starts_with("tls:")) { "tls" } else { "nats" };
    let addresses = session.server().connect_urls.into_iter().map(|address| format!("{scheme}://{address}"));
    addresses.filter(|address| url.servers().all(|own| own != address)).take(MAX_ADVERTISED).collect()
}
