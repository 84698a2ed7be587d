//! Fetches and keeps issuers' public keys. A provider that hangs holds up only its own tokens.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use jsonwebtoken::{AlgorithmFamily, DecodingKey, jwk::Jwk};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, redirect::Policy};
use serde_json::Value;
use tokio::{
    sync::Semaphore,
    task::{JoinHandle, spawn_blocking},
    time::{Instant, sleep_until},
};
use tracing::warn;
use url::Url;

use crate::{
    claims::text::{self, scrub},
    config::read_text,
    model::{Provider, is_loopback, key_url},
};

/// After this long keys are fetched again before use, which is how a withdrawn key stops working.
const FRESH_FOR: Duration = Duration::from_secs(300);

/// For this long keys outlast a provider that is down.
const USABLE_FOR: Duration = Duration::from_secs(3600);

const BETWEEN_FETCHES: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1024 * 1024;
const MAX_KEYS: usize = 64;

/// Logins of one issuer that may wait for its keys.
const MAX_WAITING: usize = 1024;

/// By the issuer's name.
#[derive(Default)]
pub struct KeySets(Mutex<HashMap<String, Arc<KeySet>>>);

pub struct KeySet {
    provider: Provider,
    keys: Mutex<Option<(Instant, Arc<[PublicKey]>)>>,
    /// Held during a fetch. It has when the latest one began, and how it ended.
    latest: tokio::sync::Mutex<Option<(Instant, Result<(), String>)>>,
    waiting: Arc<Semaphore>,
}

pub struct PublicKey {
    pub id: Option<String>,
    pub key: DecodingKey,
}

impl KeySets {
    pub fn of(&self, name: &str, provider: &Provider) -> Arc<KeySet> {
        let mut sets = self.0.lock();
        if let Some(set) = sets.get(name).filter(|set| set.provider == *provider) {
            return set.clone();
        }
        let waiting = Arc::new(Semaphore::new(MAX_WAITING));
        let set = Arc::new(KeySet {
            provider: provider.clone(),
            keys: Mutex::default(),
            latest: Default::default(),
            waiting,
        });
        sets.insert(name.to_owned(), set.clone());
        set
    }

    pub fn forget(&self, name: &str) {
        self.0.lock().remove(name);
    }
}

impl KeySet {
    /// The keys at hand, without waiting.
    pub fn current(&self) -> Arc<[PublicKey]> {
        self.keys
            .lock()
            .clone()
            .filter(|(fetched_at, _)| fetched_at.elapsed() < USABLE_FOR)
            .map(|(_, keys)| keys)
            .unwrap_or_default()
    }

    /// Whether the keys at hand may include one that has been withdrawn.
    pub fn is_stale(&self) -> bool {
        self.keys.lock().as_ref().is_some_and(|(fetched_at, _)| fetched_at.elapsed() > FRESH_FOR)
    }

    /// Ends with the outcome of a fetch that began after this call. `None` if too many are waiting.
    pub fn refresh(self: &Arc<Self>) -> Option<JoinHandle<Result<(), String>>> {
        let (set, asked_at, place) = (self.clone(), Instant::now(), self.waiting.clone().try_acquire_owned().ok()?);
        Some(tokio::spawn(async move {
            let (_place, mut latest) = (place, set.latest.lock().await);
            match &*latest {
                Some((began, outcome)) if *began >= asked_at => return outcome.clone(),
                Some((began, _)) => sleep_until(*began + BETWEEN_FETCHES).await,
                None => {}
            }
            let began = Instant::now();
            let outcome = fetch_keys(&set.provider).await.map(|keys| *set.keys.lock() = Some((began, keys)));
            if let Err(error) = &outcome {
                warn!(issuer = set.provider.issuer, error, "an issuer's keys could not be fetched");
            }
            latest.insert((began, outcome)).1.clone()
        }))
    }
}

async fn fetch_keys(provider: &Provider) -> Result<Arc<[PublicKey]>, String> {
    let first = provider.first_url().map_err(|failure| failure.detail)?;
    let mut document = fetch(provider, first.clone()).await?;
    if provider.jwks_url.is_none() {
        if document["issuer"] != provider.issuer.as_str() {
            return Err("the discovery document is of another issuer".into());
        }
        // A provider elsewhere must not send us to this machine's ports.
        let url =
            document["jwks_uri"].as_str().and_then(key_url).filter(|url| is_loopback(&first) || !is_loopback(url));
        let url = url.ok_or("the discovery document has no jwks_uri with https")?;
        // The token goes only where the administrator has sent it.
        let bearer_token_file = provider.bearer_token_file.clone().filter(|_| url.origin() == first.origin());
        document = fetch(&Provider { bearer_token_file, ..provider.clone() }, url).await?;
    }
    // Keys of other kinds or for other uses are passed over, as the standard asks.
    let usable = |entry: &Value| {
        let jwk: Jwk =
            serde_json::from_value(entry.clone()).ok().filter(|_| entry["use"].is_null() || entry["use"] == "sig")?;
        let key = DecodingKey::from_jwk(&jwk).ok().filter(|key| key.family() != AlgorithmFamily::Hmac)?;
        Some(PublicKey { id: jwk.common.key_id, key })
    };
    Ok(document["keys"]
        .as_array()
        .ok_or("the JWKS has no list of keys")?
        .iter()
        .filter_map(usable)
        .take(MAX_KEYS)
        .collect())
}

async fn fetch(provider: &Provider, url: Url) -> Result<Value, String> {
    let (provider, target) = (provider.clone(), url.clone());
    let request = spawn_blocking(move || request(&provider, target)).await.map_err(|error| error.to_string())??;
    let mut response = request.send().await.map_err(|error| describe(&url, &error.without_url()))?;
    if !response.status().is_success() {
        return Err(format!("{url} answered {}", response.status()));
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| describe(&url, &error.without_url()))? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_DOCUMENT_BYTES {
            return Err(format!("{url} sent more than 1 MiB"));
        }
    }
    serde_json::from_slice(&body).map_err(|_| format!("{url} sent no JSON"))
}

/// The files are read each time, as Kubernetes replaces them.
fn request(provider: &Provider, url: Url) -> Result<reqwest::RequestBuilder, String> {
    let read = |path: &PathBuf| read_text(path).map_err(|problem| format!("{} {problem}", path.display()));
    let mut client = Client::builder().redirect(Policy::none()).timeout(FETCH_TIMEOUT);
    if is_loopback(&url) {
        client = client.no_proxy();
    }
    if let Some(path) = &provider.ca_file {
        client = client
            .tls_certs_only(Certificate::from_pem_bundle(read(path)?.as_bytes()).map_err(|_| "ca_file is not PEM")?);
    } else if url.scheme() == "http" {
        client = client.tls_certs_only([]);
    }
    let request = client.build().map_err(|error| describe(&url, &error))?.get(url);
    Ok(match &provider.bearer_token_file {
        Some(path) => request.bearer_auth(&*text::piece(&read(path)?, |_| true)),
        None => request,
    })
}

/// reqwest's own message leaves out the cause.
fn describe(url: &Url, error: &dyn std::error::Error) -> String {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    format!("{url}: {}", scrub(&cause.to_string()))
}
