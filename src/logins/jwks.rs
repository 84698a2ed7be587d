//! Fetches and keeps issuers' public keys. A provider that hangs holds up only its own tokens.

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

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

use super::jws::PublicKey;
use crate::{
    claims::text::{self, scrub},
    config::{IssuerFiles, read_text},
    model::{Provider, is_loopback, key_url},
};

/// After this long keys are fetched again before use, which is how a withdrawn key stops working.
const FRESH_FOR: Duration = Duration::from_secs(300);

/// While the provider is down, its last keys are used for this long.
const USABLE_FOR: Duration = Duration::from_secs(3600);

/// The firewalls of some providers refuse a request without one.
const USER_AGENT: &str = concat!("claimward/", env!("CARGO_PKG_VERSION"));

const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(1);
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
    pub fn refresh(self: &Arc<Self>, files: Arc<IssuerFiles>) -> Option<JoinHandle<Result<(), String>>> {
        let (set, asked_at, permit) = (self.clone(), Instant::now(), self.waiting.clone().try_acquire_owned().ok()?);
        Some(tokio::spawn(async move {
            let (_permit, mut latest) = (permit, set.latest.lock().await);
            match &*latest {
                Some((began, outcome)) if *began >= asked_at => return outcome.clone(),
                Some((began, _)) => sleep_until(*began + MIN_FETCH_INTERVAL).await,
                None => {}
            }
            let began = Instant::now();
            let outcome = fetch_keys(&set.provider, &files).await.and_then(|jwks| {
                // Keys of other kinds or for other uses are passed over, as the standard asks.
                let keys: Arc<[_]> = jwks.iter().filter_map(|jwk| PublicKey::read(jwk).ok()).take(MAX_KEYS).collect();
                // An empty set replaces the old keys too, or keys that the provider has withdrawn would go on working.
                *set.keys.lock() = Some((began, keys.clone()));
                if keys.is_empty() { Err(explain_unusable(&jwks)) } else { Ok(()) }
            });
            if let Err(error) = &outcome {
                warn!(issuer = set.provider.issuer, error, "an issuer's keys could not be loaded");
            }
            latest.insert((began, outcome)).1.clone()
        }))
    }
}

/// The provider's JWKS, as a list.
async fn fetch_keys(provider: &Provider, files: &IssuerFiles) -> Result<Vec<Value>, String> {
    let first = provider.first_url().map_err(|failure| failure.detail)?;
    let mut document = fetch(provider, files, first.clone()).await?;
    if provider.jwks_url.is_none() {
        if document["issuer"] != provider.issuer.as_str() {
            return Err("the discovery document is of another issuer".into());
        }
        // A remote provider's discovery document must not make claimward call ports on its own loopback.
        let url =
            document["jwks_uri"].as_str().and_then(key_url).filter(|url| is_loopback(&first) || !is_loopback(url));
        document = fetch(provider, files, url.ok_or("the discovery document has no jwks_uri with https")?).await?;
    }
    Ok(document["keys"].as_array().ok_or("the JWKS has no list of keys")?.clone())
}

fn explain_unusable(jwks: &[Value]) -> String {
    let problem = |(index, jwk)| Some(format!("; keys[{index}]: {}", PublicKey::read(jwk).err()?));
    let problems: String = jwks.iter().enumerate().take(4).filter_map(problem).collect();
    format!("the JWKS has no usable key{problems}")
}

async fn fetch(provider: &Provider, files: &IssuerFiles, url: Url) -> Result<Value, String> {
    // A discovery document can name any host. Redirects could too, and are not followed.
    let bearer_token_file = provider.bearer_token_file.clone().filter(|path| files.may_send(path, &url));
    let note = match bearer_token_file == provider.bearer_token_file {
        true => "",
        false => " without the token, which issuer_tokens does not pair with that host",
    };
    let (provider, target) = (Provider { bearer_token_file, ..provider.clone() }, url.clone());
    let request = spawn_blocking(move || request(&provider, target)).await.map_err(|error| error.to_string())??;
    let mut response = request.send().await.map_err(|error| describe(&url, &error.without_url()))?;
    if !response.status().is_success() {
        return Err(format!("{url} answered {}{note}", response.status()));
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
    let mut client = Client::builder().user_agent(USER_AGENT).redirect(Policy::none()).timeout(FETCH_TIMEOUT);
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
