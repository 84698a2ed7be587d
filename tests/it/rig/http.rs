//! An HTTP client, and assertions on its answers.

use std::fmt;
use std::time::{Duration, Instant};

use reqwest::header::HeaderMap;
use reqwest::{Certificate, RequestBuilder};
use serde_json::Value;

use super::{PATIENCE, Port};

#[derive(Clone)]
pub struct Http {
    client: reqwest::Client,
    base: String,
    token: Option<String>,
}

impl Http {
    pub fn at(port: &Port) -> Self {
        Self::new(format!("http://{}", port.address()), Vec::new())
    }

    /// Trusts this certificate alone.
    pub fn tls(port: &Port, pem: &str) -> Self {
        Self::new(format!("https://{}", port.address()), vec![Certificate::from_pem(pem.as_bytes()).unwrap()])
    }

    fn new(base: String, roots: Vec<Certificate>) -> Self {
        #[allow(deprecated, reason = "ring is the one TLS provider in this tree")]
        // No pool: a kept connection would outlive a restart of its peer.
        let builder = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0);
        let client = builder.tls_certs_only(roots).timeout(PATIENCE).build().unwrap();
        Self { client, base, token: None }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: Some(token.to_owned()), ..self.clone() }
    }

    pub fn anonymous(&self) -> Self {
        Self { token: None, ..self.clone() }
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let request = self.client.request(method.parse().unwrap(), format!("{}{path}", self.base));
        match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request("GET", path)).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        Reply::to(self.request("DELETE", path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, body).await
    }

    /// Null stands for no body.
    pub async fn send(&self, method: &str, path: &str, body: Value) -> Reply {
        let request = self.request(method, path);
        Reply::to(if body.is_null() { request } else { request.json(&body) }).await
    }

    pub async fn put(&self, path: &str, body: impl AsRef<[u8]>) -> Reply {
        Reply::to(self.request("PUT", path).body(body.as_ref().to_vec())).await
    }

    /// Whether a GET is answered with 200. Unlike the others, it tolerates a failed connection.
    pub async fn answers(&self, path: &str) -> bool {
        Reply::attempt(self.request("GET", path)).await.is_ok_and(|reply| reply.status == 200)
    }
}

pub struct Reply {
    pub status: u16,
    pub text: String,
    /// Null unless the body is JSON.
    pub json: Value,
    pub took: Duration,
    headers: HeaderMap,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        Self::attempt(request).await.unwrap()
    }

    pub async fn attempt(request: RequestBuilder) -> reqwest::Result<Self> {
        let started = Instant::now();
        let response = request.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let text = response.text().await?;
        let json = serde_json::from_str(&text).unwrap_or_default();
        Ok(Self { status, text, json, took: started.elapsed(), headers })
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let Some(value) = self.headers.get(name) else { panic!("no {name} in {self}") };
        value.to_str().unwrap()
    }

    #[track_caller]
    pub fn has_status(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self}");
        self.json.clone()
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        self.has_status(200)
    }

    #[track_caller]
    pub fn created(&self) -> Value {
        self.has_status(201)
    }

    /// A 200 with a receipt that says stored and delivered.
    #[track_caller]
    pub fn delivered(&self) -> Value {
        let receipt = self.ok();
        assert!(receipt["stored"] == true && receipt["delivered"] == true, "{self}");
        receipt
    }

    #[track_caller]
    pub fn problem(&self, status: u16, code: &str) -> Value {
        let problem = self.has_status(status);
        assert!(problem["code"] == code && problem["status"] == status, "expected {code}: {self}");
        assert!(self.header("content-type").starts_with("application/problem+json"));
        assert!(!text(&problem["title"]).is_empty() && !text(&problem["detail"]).is_empty(), "{self}");
        problem
    }

    /// A 503 on a write, which came about when the deadline passed or sooner.
    #[track_caller]
    pub fn unavailable(&self, code: &str, deadline: Duration) -> Value {
        let problem = self.problem(503, code);
        assert_eq!(problem["delivered"], false, "{self}");
        self.header("retry-after").parse::<u32>().unwrap();
        assert!(self.took < deadline + Duration::from_secs(4), "took {:?}", self.took);
        problem
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.2000}", self.status, self.text)
    }
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    let Some(text) = value.as_str() else { panic!("not a string: {value}") };
    text
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    let Some(items) = value.as_array() else { panic!("not a list: {value}") };
    items
}

/// One field of each object in a list.
#[track_caller]
pub fn column<'a>(objects: &'a Value, field: &str) -> Vec<&'a str> {
    list(objects).iter().map(|object| text(&object[field])).collect()
}

#[track_caller]
pub fn assert_mentions(value: &Value, part: &str) {
    assert!(value.to_string().contains(part), "no {part:?} in {value}");
}
