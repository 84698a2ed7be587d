//! What `claimward dev` shows. It uses the HTTP API and a NATS client, as any program would.

use std::{cell::Cell, path::Path, sync::Arc, time::Duration};

use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions, Event};
use backon::{BackoffBuilder, ConstantBuilder};
use futures_util::StreamExt;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Error,
    files::{self, shell_word},
    init, say,
};
use crate::{
    claims::{
        Credentials,
        text::{self, Secret},
    },
    config::{Config, read_text},
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A cluster that has just started may elect a leader again, and a 503 asks for the same request once more.
const RETRIES: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(3);

pub struct Demo {
    http: reqwest::Client,
    /// Each replica's API. Requests go to them in turn.
    apis: Vec<String>,
    sent: Cell<usize>,
    token: Secret,
    token_file: String,
    nats: Vec<String>,
    sentinel: Credentials,
}

impl Demo {
    pub fn new(replicas: &[Arc<Config>], dir: &Path) -> Result<Self, Error> {
        let cluster = replicas.first().and_then(|config| config.clusters.get(config.default_cluster.as_ref()?));
        let cluster = cluster.ok_or("dev needs a default_cluster")?;
        let path = dir.join(init::TOKEN);
        let read = |path: &Path| read_text(path).map_err(|problem| format!("{} {problem}", path.display()));
        let (token, sentinel) = (read(&path)?, read(&dir.join(init::SENTINEL))?);
        Ok(Self {
            http: http()?,
            apis: replicas.iter().map(|config| format!("http://{}", config.listen.api)).collect(),
            sent: Cell::new(0),
            token: text::piece(&token, |_| true),
            token_file: shell_word(&path),
            sentinel: Credentials::read(&sentinel, &sentinel)?,
            nats: cluster.url.servers().map(str::to_owned).collect(),
        })
    }

    pub async fn run(&self) -> Result<(), Error> {
        if self.apis.len() > 1 {
            say(format!("\nAny replica takes writes. These requests go in turn to {}.", self.apis.join(", ")))?;
        }
        say("\n1. POST /v1/accounts creates a tenant with a user. The receipt:")?;
        let mut tenant =
            self.send(Method::POST, "/v1/accounts".into(), json!({"name": "demo", "user": {"name": "first"}})).await?;
        let user = tenant.as_object_mut().and_then(|tenant| tenant.shift_remove("user")).unwrap_or_default();
        say(format!("{tenant:#}"))?;
        let creds = user["creds"].as_str().unwrap_or_default();
        let credentials = Credentials::read(creds, creds)?;

        let account = credentials.user.account;
        let revoke = self.send(
            Method::POST,
            format!("/v1/accounts/{account}/revocations"),
            json!({"user": credentials.user.key}),
        );
        let greeting = self.connect_until(credentials, None, revoke).await?;
        say(format!("\n2. Its user connected, published on \"greetings\", and received {greeting:?}."))?;
        say("\n3. POST …/revocations revoked the user. The server dropped its connection, and refuses a new one.")?;

        let (path, password) = ("/v1/logins/demo".to_owned(), files::random_secret()?.to_string());
        self.send(Method::PUT, path.clone(), json!({"account": account, "password": password})).await?;
        let greeting = self
            .connect_until(self.sentinel.clone(), Some(password), self.send(Method::DELETE, path, json!({})))
            .await?;
        say(format!(
            "\n4. PUT /v1/logins/demo made a password login. A client logged in with it, and received {greeting:?}."
        ))?;
        say("\n5. DELETE /v1/logins/demo closed that connection, and the password no longer works.")?;

        let (api, token_file) = (&self.apis[0], &self.token_file);
        say(format!(
            r#"
Try next:

  auth="Authorization: Bearer $(cat {token_file})"
  curl -H "$auth" {api}/v1/accounts -d '{{"name": "orders", "user": {{}}}}'
  curl -H "$auth" {api}/v1/accounts/{account}/users -d '{{"name": "second"}}'
  curl -H "$auth" {api}/v1/logins/app -X PUT -d '{{"account": "{account}", "token": true}}'
  curl -H "$auth" {api}/v1/clusters
  curl -H "$auth" {api}/v1/audit
"#
        ))
    }

    async fn send(&self, method: Method, path: String, body: Value) -> Result<Value, Error> {
        let api = &self.apis[self.sent.replace(self.sent.get() + 1) % self.apis.len()];
        let mut delays = RETRIES.build();
        loop {
            let request = self.http.request(method.clone(), format!("{api}{path}")).bearer_auth(&*self.token);
            let response = request.json(&body).send().await?;
            let (status, answer) = (response.status(), response.json::<Value>().await?);
            if status.is_success() {
                return Ok(answer);
            }
            let failure = format!("{path} answered {status}: {}", answer["detail"]);
            let Some(delay) = delays.next().filter(|_| status == StatusCode::SERVICE_UNAVAILABLE) else {
                return Err(failure.into());
            };
            say(format!("{failure}. Repeating the request."))?;
            sleep(delay).await;
        }
    }

    /// Connects and sends itself a message, which it returns. Then it checks that `take_away` shuts it out.
    async fn connect_until(
        &self,
        credentials: Credentials,
        password: Option<String>,
        take_away: impl Future<Output = Result<Value, Error>>,
    ) -> Result<String, Error> {
        let dropped = CancellationToken::new();
        // A busy machine may not hash a password within the server's timeout, and the login is then denied.
        let mut delays = RETRIES.build().filter(|_| password.is_some());
        let client = loop {
            match (self.connect(credentials.clone(), password.clone(), dropped.clone()).await, delays.next()) {
                (Ok(client), _) => break client,
                (Err(error), Some(delay)) => {
                    say(format!("The login failed ({error}). Trying again."))?;
                    sleep(delay).await;
                }
                (Err(error), None) => {
                    return Err(format!("the client could not connect with its new access: {error}").into());
                }
            }
        };
        let mut greetings = client.subscribe("greetings").await?;
        client.publish("greetings", "hello".into()).await?;
        let message = timeout(TIMEOUT, greetings.next()).await.ok().flatten().ok_or("the message did not come back")?;

        take_away.await?;
        timeout(TIMEOUT, dropped.cancelled())
            .await
            .map_err(|_| "the connection stayed open after its access was taken away")?;
        match self.connect(credentials, password, CancellationToken::new()).await {
            Err(error) if error.kind() == ConnectErrorKind::AuthorizationViolation => {
                Ok(String::from_utf8_lossy(&message.payload).into_owned())
            }
            Err(error) => Err(error.into()),
            Ok(_) => Err("the client could connect again after its access was taken away".into()),
        }
    }

    async fn connect(
        &self,
        credentials: Credentials,
        password: Option<String>,
        dropped: CancellationToken,
    ) -> Result<Client, ConnectError> {
        let log_in = move |nonce: Vec<u8>| {
            let mut auth = crate::nats::log_in(&credentials, &nonce);
            (auth.username, auth.password) = (password.as_ref().map(|_| "demo".into()), password.clone());
            std::future::ready(Ok(auth))
        };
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

/// No roots, so that it also works where the system has none. The demonstration speaks plain HTTP.
pub fn http() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(2 * TIMEOUT).build()
}
