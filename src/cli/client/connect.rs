//! `claimward connect`: tries a credential on a real server.

use std::{path::PathBuf, time::Duration};

use async_nats::{Auth, Client, ConnectErrorKind, ConnectOptions, Event};
use clap::{ArgGroup, Args};
use futures_util::StreamExt;
use tokio::{
    sync::mpsc::{self, Receiver},
    time::timeout,
};

use super::{Error, cells::escape, input, say, usage::wrong_call};
use crate::{
    claims::{Credentials, text},
    config::OwnUser,
    model::ClusterUrl,
};

const TIMEOUT: Duration = Duration::from_secs(5);
const WAITING_EVENTS: usize = 16;

#[derive(Args)]
#[command(group = ArgGroup::new("credential").required(true).multiple(true))]
pub struct Attempt {
    /// A creds file. Beside a token or a password, the sentinel's
    #[arg(long, value_name = "FILE", group = "credential")]
    creds: Option<PathBuf>,
    /// A login's token, or an OIDC token
    #[arg(long, value_name = "FILE", group = "credential", conflicts_with = "name")]
    login_token_file: Option<PathBuf>,
    /// A login's name, to go with its password
    #[arg(long, group = "credential", requires = "password_file")]
    name: Option<String>,
    /// The file with that password, or - for standard input
    #[arg(long, value_name = "FILE", requires = "name")]
    password_file: Option<PathBuf>,
    /// The nats-server
    #[arg(long, value_name = "URL", env = "NATS_URL", hide_env_values = true, default_value = "nats://127.0.0.1:4222")]
    server: String,
    /// PEM certificates to trust for TLS, in place of the system's
    #[arg(long, value_name = "FILE")]
    server_ca_file: Option<PathBuf>,
    /// Subscribe to this subject, publish "hello" there, and wait for it. Other subscribers get it too
    #[arg(long, value_name = "SUBJECT")]
    echo: Option<String>,
    /// Stay connected until the server closes the connection
    #[arg(long)]
    stay: bool,
}

pub async fn run(attempt: Attempt) -> Result<(), Error> {
    let (client, mut troubles) = attempt.connect().await?;
    say(format!("Connected to {}.", escape(&client.server_info().server_name)))?;
    if let Some(subject) = attempt.echo {
        let shown = escape(&subject);
        tokio::select! {
            biased;
            Some(trouble) = troubles.recv() => return Err(format!("{trouble}; `claimward explain` says what it may do").into()),
            echoed = timeout(TIMEOUT, echo(&client, subject)) => {
                echoed.map_err(|_| format!("the message on {shown} did not come back within {TIMEOUT:?}"))??
            }
        }
        say(format!("Published \"hello\" on {shown}, and received it."))?;
    }
    if attempt.stay {
        say(format!("Disconnected: {}.", troubles.recv().await.unwrap_or_default()))?;
    }
    Ok(())
}

async fn echo(client: &Client, subject: String) -> Result<(), Error> {
    let mut messages = client.subscribe(subject.clone()).await?;
    client.publish(subject, "hello".into()).await?;
    messages.next().await.map(drop).ok_or_else(|| "the server closed the connection".into())
}

impl Attempt {
    /// Also returns the server's errors, and the connection's end.
    async fn connect(&self) -> Result<(Client, Receiver<String>), Error> {
        let url: ClusterUrl = self.server.parse().map_err(|problem| wrong_call(format!("--server: {problem}")))?;
        let creds = self.creds.as_ref().map(|path| {
            input::parse("--creds", path, |it| {
                Credentials::read(it, it)
                    .map_err(|error| format!("{error}; give a creds file, as `users issue` writes it"))
            })
        });
        let token = self
            .login_token_file
            .as_ref()
            .map(|path| input::parse("--login-token-file", path, |file| Ok::<_, Error>(text::piece(file, |_| true))));
        let password = self.password_file.as_ref().map(|path| input::password("--password-file", path));
        let (user, name) = (creds.transpose()?.map(OwnUser::Jwt), self.name.clone());
        let (token, password) = (token.transpose()?, password.transpose()?);
        let log_in = move |nonce: Vec<u8>| {
            let mut auth = user.as_ref().map_or_else(Auth::new, |user| crate::nats::log_in(user, &nonce));
            (auth.username, auth.password) = (name.clone(), password.as_deref().cloned());
            auth.token = token.as_deref().cloned();
            std::future::ready(Ok(auth))
        };
        let (sender, troubles) = mpsc::channel(WAITING_EVENTS);
        let watch = move |event| {
            let trouble = match event {
                Event::ServerError(error) => Some(escape(text::scrub(&error.to_string()).trim_start_matches("nats: "))),
                Event::Disconnected | Event::Closed => Some("the server closed the connection".to_owned()),
                _ => None,
            };
            // Only the first one is read.
            trouble.into_iter().for_each(|trouble| drop(sender.try_send(trouble)));
            std::future::ready(())
        };
        let mut options = ConnectOptions::with_auth_callback(log_in)
            .name("claimward connect")
            .connection_timeout(TIMEOUT)
            .ignore_discovered_servers()
            .event_callback(watch);
        if let Some(path) = &self.server_ca_file {
            options = options.add_root_certificates(path.clone()).require_tls(true);
        }
        match options.connect(Vec::from_iter(url.servers())).await {
            Ok(client) => Ok((client, troubles)),
            Err(error) if error.kind() == ConnectErrorKind::AuthorizationViolation => {
                Err("the server refused the login; `claimward denials` says why".into())
            }
            Err(error) => Err(format!(
                "cannot connect to {url}: {}; check --server, and that nats-server runs",
                escape(&text::scrub(&error.to_string()))
            )
            .into()),
        }
    }
}
