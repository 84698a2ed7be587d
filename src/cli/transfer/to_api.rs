//! Imports through the API of a claimward that is running.

use std::{env, path::Path, time::Duration};

use reqwest::{Client, RequestBuilder, StatusCode, redirect::Policy};
use serde_json::Value;
use url::Url;

use super::report::Outcome;
use crate::{
    claims::{
        AccountKey,
        text::{self, Secret},
    },
    cli::Error,
    config::read_text,
    model::is_loopback,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// claimward answers by its own deadline, which is far shorter.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);

pub struct ToApi {
    client: Client,
    base: Url,
    token: Secret,
    cluster: Option<String>,
    dry_run: bool,
}

impl ToApi {
    pub fn new(url: &str, cluster: Option<String>, dry_run: bool) -> Result<Self, Error> {
        let base = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.ok_or("--url must be like http://127.0.0.1:4291")?;
        if !base.username().is_empty() || base.password().is_some() || base.query().is_some() {
            return Err("--url takes no credentials and no query; the token goes in CLAIMWARD_API_TOKEN".into());
        }
        let mut client =
            Client::builder().redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT).timeout(ANSWER_TIMEOUT);
        if is_loopback(&base) {
            client = client.no_proxy();
        }
        if base.scheme() == "http" {
            // A small container image has no trust store, and plain HTTP needs none.
            client = client.tls_certs_only([]);
        }
        Ok(Self { client: client.build().map_err(with_causes)?, base, token: api_token()?, cluster, dry_run })
    }

    pub async fn take(&self, key: AccountKey, jwt: &str) -> Result<Outcome, Error> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/v1/accounts/{key}", self.base.path().trim_end_matches('/')));
        if let Some(cluster) = &self.cluster {
            url.query_pairs_mut().append_pair("cluster", cluster);
        }
        if self.dry_run { self.foresee(url, jwt).await } else { self.push(url, key, jwt).await }
    }

    async fn push(&self, url: Url, key: AccountKey, jwt: &str) -> Result<Outcome, Error> {
        let (status, answer) = self.send(self.client.put(url).body(jwt.to_owned())).await?;
        if status == StatusCode::OK && answer["delivered"] == true && answer["account"] == key.as_str() {
            let warnings = answer["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str);
            return Ok(Outcome::Taken { warnings: warnings.map(str::to_owned).collect() });
        }
        match answer["code"].as_str() {
            Some("stale") => Ok(Outcome::NotNewer),
            Some("deleted") => Ok(Outcome::Deleted),
            _ => refusal(status, &answer),
        }
    }

    async fn foresee(&self, url: Url, jwt: &str) -> Result<Outcome, Error> {
        let (status, answer) = self.send(self.client.get(url)).await?;
        match (answer["state"].as_str(), answer["code"].as_str()) {
            (Some("deleted"), _) => Ok(Outcome::Deleted),
            (Some(_), _) if answer["jwt"] == jwt => Ok(Outcome::Unchanged),
            (Some(_), _) | (_, Some("not_found")) => Ok(Outcome::Taken { warnings: Vec::new() }),
            _ => refusal(status, &answer),
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<(StatusCode, Value), Error> {
        let response = request.bearer_auth(self.token.as_str()).send().await.map_err(with_causes)?;
        let status = response.status();
        let body = response.bytes().await.map_err(with_causes)?;
        Ok((status, serde_json::from_slice(&body).map_err(|_| foreign_answer(status))?))
    }
}

fn refusal(status: StatusCode, answer: &Value) -> Result<Outcome, Error> {
    let (code, detail) =
        answer["code"].as_str().zip(answer["detail"].as_str()).ok_or_else(|| foreign_answer(status))?;
    let stored = if answer["stored"] == true { "stored, but NOT delivered: " } else { "" };
    let reason = format!("{stored}{detail} ({code})");
    match code {
        "unauthenticated" | "not_found" | "store_unavailable" => Err(reason.into()),
        _ => Ok(Outcome::Failed(reason)),
    }
}

fn foreign_answer(status: StatusCode) -> Error {
    format!("the answer, {status}, is not from claimward's API; check --url").into()
}

/// reqwest's own message says only that a request failed.
fn with_causes(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    format!("cannot reach claimward: {}", causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")).into()
}

fn api_token() -> Result<Secret, Error> {
    let variable = |name| env::var_os(name).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty());
    let text = match (variable("CLAIMWARD_API_TOKEN"), variable("CLAIMWARD_API_TOKEN_FILE")) {
        (Some(token), None) => {
            text::decode(token.as_encoded_bytes()).map_err(|error| format!("CLAIMWARD_API_TOKEN: {error}"))?
        }
        (None, Some(file)) => read_text(Path::new(file.to_string_lossy().trim()))
            .map_err(|problem| format!("CLAIMWARD_API_TOKEN_FILE {problem}"))?,
        _ => return Err("--url needs one of CLAIMWARD_API_TOKEN and CLAIMWARD_API_TOKEN_FILE".into()),
    };
    let token = text::piece(&text, |_| true);
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("the API token must be ASCII characters, without spaces".into());
    }
    Ok(token)
}
