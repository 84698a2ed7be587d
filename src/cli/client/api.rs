//! Requests to the API, and what its failures say.

use std::{collections::HashSet, env, fmt, path::PathBuf, time::Duration};

use clap::Args;
use reqwest::{Certificate, Method, RequestBuilder, redirect};
use serde_json::Value;
use url::Url;

use super::{
    Error,
    cells::{cell, items},
    input,
    usage::{checked, wrong_call},
};
use crate::{
    claims::text::{self, Secret},
    model::is_loopback,
};

const TOKEN: &str = "CLAIMWARD_API_TOKEN";
const TOKEN_FILE: &str = "CLAIMWARD_API_TOKEN_FILE";
const CA_FILE: &str = "CLAIMWARD_CA_FILE";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A cluster's deadline can be a minute, and a write may first wait for an earlier one like it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(150);
/// Above a page of the largest logins.
const MAX_ANSWER_BYTES: usize = 128 * 1024 * 1024;

#[derive(Args)]
pub struct Endpoint {
    /// The address of claimward's API
    #[arg(long, global = true, env = "CLAIMWARD_URL", hide_env_values = true, default_value = "http://127.0.0.1:4291")]
    url: String,
    /// The API token. By default from CLAIMWARD_API_TOKEN or CLAIMWARD_API_TOKEN_FILE
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// PEM certificates to trust for an https URL, in place of the system's. By default from CLAIMWARD_CA_FILE
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

impl Endpoint {
    /// With the token and the certificates to trust from the environment.
    pub fn at(url: &str) -> Self {
        Self { url: url.to_owned(), token_file: None, ca_file: None }
    }
}

pub struct Api {
    http: reqwest::Client,
    base: Url,
    token: Secret,
}

impl Api {
    pub fn new(endpoint: Endpoint) -> Result<Self, Error> {
        let base = checked("--url or CLAIMWARD_URL", base_url(&endpoint.url))?;
        let token = token(endpoint.token_file)?;
        let mut http = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT);
        if is_loopback(&base) {
            http = http.no_proxy();
        }
        let from_environment = || Some((CA_FILE, env::var_os(CA_FILE).filter(|path| !path.is_empty())?.into()));
        http = match (base.scheme(), endpoint.ca_file.map(|path| ("--ca-file", path)).or_else(from_environment)) {
            // No roots, so that it also works where the system has none.
            ("http", None) => http.tls_certs_only([]),
            ("http", Some((source, _))) => return Err(wrong_call(format!("{source} needs an https URL"))),
            (_, None) => http,
            (_, Some((source, path))) => http.tls_certs_only(input::parse(source, &path, certificates)?),
        };
        let http = http.build().map_err(|error| format!("cannot set up TLS: {}", causes(&error)))?;
        Ok(Self { http, base, token })
    }

    pub async fn get(&self, route: Route) -> Result<Value, Error> {
        self.call(Method::GET, route).await
    }

    pub async fn call(&self, method: Method, route: Route) -> Result<Value, Error> {
        self.send(self.request(method, &route)?).await
    }

    pub async fn call_with(&self, method: Method, route: Route, body: &Value) -> Result<Value, Error> {
        self.send(self.request(method, &route)?.json(body)).await
    }

    /// Hands over the `field` of each page as it comes.
    pub async fn each_page(
        &self,
        route: Route,
        field: &str,
        mut take: impl FnMut(Vec<Value>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.each_whole_page(route, |page| match page[field].take() {
            Value::Array(rows) => take(rows),
            _ => Err(format!("the answer has no list of {field}").into()),
        })
        .await
    }

    pub async fn each_whole_page(
        &self,
        route: Route,
        mut take: impl FnMut(&mut Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut seen, mut route) = (HashSet::new(), route.with("limit", Some(1000)));
        loop {
            let mut page = self.get(route.clone()).await?;
            take(&mut page)?;
            route = match page["next"].as_str() {
                None => return Ok(()),
                Some(next) if seen.insert(next.to_owned()) => route.with("after", Some(next)),
                Some(_) => return Err("the pages repeat; does a proxy drop the query?".into()),
            };
        }
    }

    pub fn request(&self, method: Method, route: &Route) -> Result<RequestBuilder, Error> {
        // URL normalisation drops these segments, and the request would then go to another route.
        if route.segments.iter().any(|segment| matches!(segment.as_str(), "" | "." | "..")) {
            return Err(wrong_call("a name cannot be empty, \".\" or \"..\""));
        }
        if route.segments.iter().any(|segment| segment.contains(char::is_control)) {
            return Err(wrong_call("this name cannot hold control characters"));
        }
        // The API reads an empty filter as none, so an unset shell variable would select everything.
        if let Some((name, _)) = route.query.iter().find(|(_, value)| value.is_empty()) {
            return Err(wrong_call(format!("the {name} is empty")));
        }
        let mut url = self.base.clone();
        url.path_segments_mut().map_err(|()| "the URL has no path")?.pop_if_empty().push("v1").extend(&route.segments);
        if !route.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&route.query);
        }
        Ok(self.http.request(method, url).bearer_auth(&*self.token))
    }

    /// The answer, which is always an object.
    pub async fn send(&self, request: RequestBuilder) -> Result<Value, Error> {
        let request = request.build().map_err(|error| causes(&error.without_url()))?;
        let doubt = if request.method() == Method::GET { "" } else { "; the change may have been made" };
        let unanswered = |error: reqwest::Error| {
            let advice = match (error.is_connect(), self.base.scheme()) {
                (true, "http") => "; check --url, and that claimward runs".into(),
                (true, _) => "; check --url and --ca-file, and that claimward runs".into(),
                (false, "http") if !error.is_timeout() => format!("; an API with TLS needs an https URL{doubt}"),
                (false, _) => doubt.to_owned(),
            };
            Unanswered(format!("no answer from {}: {}{advice}", self.base, causes(&error.without_url())))
        };
        let mut response = self.http.execute(request).await.map_err(unanswered)?;
        let (status, mut body) = (response.status(), Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(unanswered)? {
            if body.len() + chunk.len() > MAX_ANSWER_BYTES {
                return Err(Unanswered(format!("{} answered with more than 128 MiB{doubt}", self.base)).into());
            }
            body.extend_from_slice(&chunk);
        }
        match serde_json::from_slice::<Value>(&body) {
            Ok(answer) if status.is_success() && answer.is_object() => Ok(answer),
            Ok(problem) if problem["code"].is_string() && problem["detail"].is_string() => Err(Refusal(problem).into()),
            _ if status.is_redirection() => {
                Err(format!("{} answered {status}; redirects are not followed, so correct --url", self.base).into())
            }
            _ => Err(Unanswered(format!(
                "{} answered {status}, and not as claimward's API does; check --url{doubt}",
                self.base
            ))
            .into()),
        }
    }
}

/// A path below `/v1`, and its query.
#[derive(Clone)]
pub struct Route {
    segments: Vec<String>,
    query: Vec<(&'static str, String)>,
}

impl Route {
    pub fn to(collection: &str) -> Self {
        Self { segments: vec![collection.to_owned()], query: Vec::new() }
    }

    pub fn join(mut self, segment: impl ToString) -> Self {
        self.segments.push(segment.to_string());
        self
    }

    pub fn with(mut self, name: &'static str, value: Option<impl ToString>) -> Self {
        self.query.retain(|(other, _)| *other != name);
        self.query.extend(value.map(|value| (name, value.to_string())));
        self
    }

    pub fn flag(self, name: &'static str, set: bool) -> Self {
        self.with(name, set.then_some(true))
    }
}

/// claimward was not reached, or something else answered in its place.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unanswered(String);

/// An `application/problem+json` answer.
#[derive(Debug, thiserror::Error)]
pub struct Refusal(pub Value);

impl Refusal {
    pub fn code_of(error: &Error) -> Option<&str> {
        error.downcast_ref::<Self>()?.0["code"].as_str()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(problem) = self;
        write!(f, "{} ({} {})", cell(&problem["detail"]), cell(&problem["status"]), cell(&problem["code"]))?;
        for server in items(&problem["servers"]).iter().filter(|server| server["outcome"] != "confirmed") {
            write!(f, "\n  {} did not confirm: {}", cell(&server["name"]), cell(&server["outcome"]))?;
            if !server["reason"].is_null() {
                write!(f, " ({})", cell(&server["reason"]))?;
            }
        }
        for name in items(&problem["absent"]) {
            write!(f, "\n  {} is absent", cell(name))?;
        }
        if problem["stored"] == true {
            write!(f, "\n  The change is stored, and claimward keeps trying to deliver it.")?;
        }
        Ok(())
    }
}

fn base_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.filter(|url| url.query().is_none() && url.fragment().is_none());
    match url.ok_or("write it like http://127.0.0.1:4291")? {
        url if url.username().is_empty() && url.password().is_none() => Ok(url),
        _ => Err("it holds a user or password; give the token in CLAIMWARD_API_TOKEN or --token-file"),
    }
}

fn token(file: Option<PathBuf>) -> Result<Secret, Error> {
    let variable = |name| match env::var(name) {
        Ok(value) => Ok(Some(Secret::new(value)).filter(|value| !value.trim().is_empty())),
        Err(env::VarError::NotPresent) => Ok(None),
        Err(env::VarError::NotUnicode(_)) => Err(wrong_call(format!("{name} is not UTF-8"))),
    };
    let read = |text: &str| {
        let token = text::piece(text, |_| true);
        let is_word = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        is_word.then_some(token).ok_or("a token is one word of ASCII characters")
    };
    if let Some(path) = file {
        return input::parse("--token-file", &path, read);
    }
    match (variable(TOKEN)?, variable(TOKEN_FILE)?) {
        (Some(token), None) => checked(TOKEN, read(&token)),
        (None, Some(path)) => input::parse(TOKEN_FILE, path.trim().as_ref(), read),
        (Some(_), Some(_)) => Err(wrong_call(format!("both {TOKEN} and {TOKEN_FILE} are set; unset one"))),
        (None, None) => {
            Err(wrong_call(format!("an API token is needed: set {TOKEN} or {TOKEN_FILE}, or give --token-file")))
        }
    }
}

fn certificates(pem: &str) -> Result<Vec<Certificate>, String> {
    match Certificate::from_pem_bundle(pem.as_bytes()) {
        Ok(certificates) if certificates.is_empty() => Err("it holds no PEM certificate".into()),
        parsed => parsed.map_err(|error| text::scrub(&causes(&error))),
    }
}

/// reqwest's own message says only that a request failed.
fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    cell(&chain.map(ToString::to_string).collect::<Vec<_>>().join(": ").into())
}
