//! What `claimward dev` shows. It uses the HTTP API and a NATS client, as any program would.

use std::{
    cell::Cell,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_nats::{Auth, Client, ConnectError, ConnectErrorKind, ConnectOptions, Event};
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
    config::{Config, Mode, OwnUser, read_text},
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
    dir: PathBuf,
    mode: Mode,
    /// Nothing runs afterwards, so there is nothing to try next.
    once: bool,
}

impl Demo {
    pub fn new(replicas: &[Arc<Config>], dir: &Path, once: bool) -> Result<Self, Error> {
        let cluster = replicas.first().and_then(|config| config.clusters.get(config.default_cluster.as_ref()?));
        let cluster = cluster.ok_or("dev needs a default_cluster")?;
        let path = dir.join(init::TOKEN);
        Ok(Self {
            http: http()?,
            apis: replicas.iter().map(|config| format!("http://{}", config.listen.api)).collect(),
            sent: Cell::new(0),
            token: text::piece(&read(&path)?, |_| true),
            token_file: shell_word(&path),
            dir: dir.to_owned(),
            mode: cluster.mode(),
            once,
            nats: cluster.url.servers().map(str::to_owned).collect(),
        })
    }

    /// Returns the client that stays logged in, if one does.
    pub async fn run(&self) -> Result<Option<Client>, Error> {
        if self.apis.len() > 1 {
            say(format!("\nAny replica takes writes. These requests go in turn to {}.", self.apis.join(", ")))?;
        }
        match self.mode {
            Mode::Operator => self.with_operator().await.map(|()| None),
            Mode::Config => self.without_operator().await.map(Some),
        }
    }

    async fn without_operator(&self) -> Result<Client, Error> {
        let file = self.dir.join("demo.password");
        if !file.exists() {
            files::create(&file, files::PRIVATE, &files::random_secret()?)?;
        }
        let password = text::piece(&read(&file)?, |_| true).to_string();
        let (path, login) = ("/v1/logins/demo", json!({"account": "APP", "password": password}));
        say("\n1. PUT /v1/logins/demo makes a password login for the account APP of nats.conf. The receipt:")?;
        say(format!("{:#}", self.send(Method::PUT, path.into(), login.clone()).await?))?;
        let delete = self.send(Method::DELETE, path.into(), json!({}));
        let greeting = self.connect_until(None, Some(password.clone()), delete).await?;
        say(format!("\n2. A client logged in with it, published on \"greetings\", and received {greeting:?}."))?;
        say("\n3. DELETE /v1/logins/demo closed that connection, and the password no longer worked.")?;

        self.send(Method::PUT, path.into(), login).await?;
        let client = self.log_in(None, Some(password), CancellationToken::new()).await?;
        let (api, url, token_file, file) = (&self.apis[0], &self.nats[0], &self.token_file, shell_word(&file));
        say("\n4. The login is back, and a client is logged in as demo.")?;
        self.suggest(format!(
            r#"
Try next:

  claimward connect --server {url} --name demo --password-file {file} --echo greetings
  auth="Authorization: Bearer $(cat {token_file})"
  curl -H "$auth" {api}/v1/connections?account=APP
  curl -H "$auth" {api}/v1/logins/app -X PUT -d '{{"account": "APP", "token": true}}'
"#
        ))?;
        Ok(client)
    }

    async fn with_operator(&self) -> Result<(), Error> {
        let sentinel = read(&self.dir.join(init::SENTINEL))?;
        let sentinel = Credentials::read(&sentinel, &sentinel)?;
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
        let greeting = self.connect_until(Some(credentials), None, revoke).await?;
        say(format!("\n2. Its user connected, published on \"greetings\", and received {greeting:?}."))?;
        say("\n3. POST …/revocations revoked the user. The server dropped its connection, and refuses a new one.")?;

        let (path, password) = ("/v1/logins/demo".to_owned(), files::random_secret()?.to_string());
        self.send(Method::PUT, path.clone(), json!({"account": account, "password": password})).await?;
        let greeting =
            self.connect_until(Some(sentinel), Some(password), self.send(Method::DELETE, path, json!({}))).await?;
        say(format!(
            "\n4. PUT /v1/logins/demo made a password login. A client logged in with it, and received {greeting:?}."
        ))?;
        say("\n5. DELETE /v1/logins/demo closed that connection, and the password no longer works.")?;

        let (api, token_file) = (&self.apis[0], &self.token_file);
        self.suggest(format!(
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

    fn suggest(&self, commands: String) -> Result<(), Error> {
        say(if self.once { "\nTo keep both running and try your own requests, leave out --once." } else { &commands })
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
        credentials: Option<Credentials>,
        password: Option<String>,
        take_away: impl Future<Output = Result<Value, Error>>,
    ) -> Result<String, Error> {
        let dropped = CancellationToken::new();
        let client = self.log_in(credentials.clone(), password.clone(), dropped.clone()).await?;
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

    async fn log_in(
        &self,
        credentials: Option<Credentials>,
        password: Option<String>,
        dropped: CancellationToken,
    ) -> Result<Client, Error> {
        // A busy machine may not hash a password within the server's timeout, and the login is then denied.
        let mut delays = RETRIES.build().filter(|_| password.is_some());
        loop {
            match (self.connect(credentials.clone(), password.clone(), dropped.clone()).await, delays.next()) {
                (Ok(client), _) => return Ok(client),
                (Err(error), Some(delay)) => {
                    say(format!("The login failed ({error}). Trying again."))?;
                    sleep(delay).await;
                }
                (Err(error), None) => {
                    return Err(format!("the client could not connect with its new access: {error}").into());
                }
            }
        }
    }

    async fn connect(
        &self,
        credentials: Option<Credentials>,
        password: Option<String>,
        dropped: CancellationToken,
    ) -> Result<Client, ConnectError> {
        let log_in = move |nonce: Vec<u8>| {
            let mut auth =
                credentials.clone().map_or_else(Auth::new, |it| crate::nats::log_in(&OwnUser::Jwt(it), &nonce));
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

fn read(path: &Path) -> Result<Secret, String> {
    read_text(path).map_err(|problem| format!("{} {problem}", path.display()))
}

/// No roots, so that it also works where the system has none. The demonstration speaks plain HTTP.
pub fn http() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(2 * TIMEOUT).build()
}
