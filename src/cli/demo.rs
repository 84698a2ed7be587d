//! What `claimward dev` shows. It uses the HTTP API and a NATS client, as any program would.

use std::{path::Path, time::Duration};

use async_nats::{Auth, Client, ConnectError, ConnectErrorKind, ConnectOptions, Event};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Error, files::shell_word, init, say};
use crate::{
    claims::{
        Credentials,
        text::{self, Secret},
    },
    config::{ClusterConfig, Config, read_text},
};

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Demo {
    http: reqwest::Client,
    api: String,
    token: Secret,
    token_file: String,
    nats: Vec<String>,
}

impl Demo {
    pub fn new(config: &Config, cluster: &ClusterConfig, dir: &Path) -> Result<Self, Error> {
        let path = dir.join(init::TOKEN);
        let token = read_text(&path).map_err(|problem| format!("{} {problem}", path.display()))?;
        Ok(Self {
            // No roots, so that it also works where the system has none. The demonstration speaks plain HTTP.
            http: reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(2 * PATIENCE).build()?,
            api: format!("http://{}", config.listen.api),
            token: text::piece(&token, |_| true),
            token_file: shell_word(&path),
            nats: cluster.url.servers().map(str::to_owned).collect(),
        })
    }

    pub async fn run(&self) -> Result<(), Error> {
        say("\n1. POST /v1/accounts creates a tenant with a user. The receipt:")?;
        let mut tenant = self.post("/v1/accounts", json!({"name": "demo", "user": {"name": "first"}})).await?;
        let user = tenant.as_object_mut().and_then(|tenant| tenant.shift_remove("user")).unwrap_or_default();
        say(format!("{tenant:#}"))?;
        let creds = user["creds"].as_str().unwrap_or_default();
        let credentials = Credentials::read(creds, creds)?;

        let dropped = CancellationToken::new();
        let client = self.connect(credentials.clone(), dropped.clone()).await?;
        let mut greetings = client.subscribe("greetings").await?;
        client.publish("greetings", "hello".into()).await?;
        let message =
            timeout(PATIENCE, greetings.next()).await.ok().flatten().ok_or("the message did not come back")?;
        say(format!(
            "\n2. Its user connected, published on \"greetings\", and received {:?}.",
            String::from_utf8_lossy(&message.payload)
        ))?;

        let account = credentials.user.account;
        let receipt =
            self.post(&format!("/v1/accounts/{account}/revocations"), json!({"user": credentials.user.key})).await?;
        timeout(PATIENCE, dropped.cancelled()).await.map_err(|_| "the connection stayed open after its revocation")?;
        match self.connect(credentials, CancellationToken::new()).await {
            Err(error) if error.kind() == ConnectErrorKind::AuthorizationViolation => {}
            Err(error) => return Err(error.into()),
            Ok(_) => return Err("the user could connect again after its revocation".into()),
        }
        say(format!(
            "\n3. POST …/revocations revoked the user (generation {}). The server dropped its connection, and refuses a new one.",
            receipt["generation"]
        ))?;

        let (api, token_file) = (&self.api, &self.token_file);
        say(format!(
            r#"
Try next:

  auth="Authorization: Bearer $(cat {token_file})"
  curl -H "$auth" {api}/v1/accounts -d '{{"name": "orders", "user": {{}}}}'
  curl -H "$auth" {api}/v1/accounts/{account}/users -d '{{"name": "second"}}'
  curl -H "$auth" {api}/v1/clusters
  curl -H "$auth" {api}/v1/audit
"#
        ))
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value, Error> {
        let response =
            self.http.post(format!("{}{path}", self.api)).bearer_auth(&*self.token).json(&body).send().await?;
        let (status, answer) = (response.status(), response.json::<Value>().await?);
        if status.is_success() {
            Ok(answer)
        } else {
            Err(format!("POST {path} answered {status}: {}", answer["detail"]).into())
        }
    }

    async fn connect(&self, credentials: Credentials, dropped: CancellationToken) -> Result<Client, ConnectError> {
        let log_in = move |nonce: Vec<u8>| std::future::ready(Ok::<Auth, _>(crate::nats::log_in(&credentials, &nonce)));
        let watch = move |event| {
            if event == Event::Disconnected {
                dropped.cancel();
            }
            std::future::ready(())
        };
        ConnectOptions::with_auth_callback(log_in)
            .max_reconnects(self.nats.len())
            .event_callback(watch)
            .connect(&self.nats)
            .await
    }
}
