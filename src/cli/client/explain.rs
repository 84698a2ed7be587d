//! `claimward explain`.

use std::{
    io::{IsTerminal, stdin},
    net::IpAddr,
    path::{Path, PathBuf},
};

use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Error,
    api::{Api, Route},
    cells::{cell, escape},
    input,
    output::{self, Output},
    say,
    usage::wrong_call,
};
use crate::claims::{is_nats_jwt, looks_like_token, text};

#[derive(Args)]
pub struct Login {
    /// A creds file, a token or a client certificate. Without it, a token is read from standard input. A seed is never sent
    #[arg(conflicts_with = "name")]
    file: Option<PathBuf>,
    /// A login's name, to go with its password
    #[arg(long, requires = "password_file")]
    name: Option<String>,
    /// The file with that password, or - for standard input
    #[arg(long, value_name = "FILE", requires = "name")]
    password_file: Option<PathBuf>,
    /// Say whether it may publish to this subject. Repeat it for more
    #[arg(long, value_name = "SUBJECT")]
    publish: Vec<String>,
    /// Say whether it may subscribe to this subject. Repeat it for more
    #[arg(long, value_name = "SUBJECT")]
    subscribe: Vec<String>,
    /// The client's IP address
    #[arg(long)]
    address: Option<IpAddr>,
    /// How the client connects
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = ["standard", "websocket", "mqtt", "mqtt_ws", "leafnode", "leafnode_ws"])]
    connection_type: Option<String>,
    /// The cluster, if it is neither the default one nor that of the creds file's account
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
}

pub async fn run(login: Login, api: &Api, output: Output) -> Result<(), Error> {
    let mut body = match (login.file, login.password_file) {
        (_, Some(path)) => json!({"name": login.name, "password": *input::password("--password-file", &path)?}),
        (None, None) if stdin().is_terminal() => return Err(wrong_call("name a creds file, or pipe a token in")),
        (file, None) => input::parse("the credential", file.as_deref().unwrap_or(Path::new("-")), credential)?,
    };
    (body["publish"], body["subscribe"]) = (json!(login.publish), json!(login.subscribe));
    (body["address"], body["connection_type"]) =
        (json!(login.address), json!(login.connection_type.map(|it| it.to_uppercase())));
    let answer = api.call_with(Method::POST, Route::to("explain").with("cluster", login.cluster), &body).await?;
    output.show(&answer, |answer| {
        match answer["admitted"].as_bool().ok_or("the answer is no explanation of claimward's; check --url")? {
            true => say("Admitted.")?,
            false => say(format!("Refused ({}): {}.", cell(&answer["reason"]), cell(&answer["detail"])))?,
        }
        let shown =
            ["remedy", "identity", "key", "account", "cluster", "issuer", "rule", "role", "inbox_prefix", "expires_at"];
        output::fields(answer, &shown)?;
        for action in ["publish", "subscribe"] {
            for (subject, is_allowed) in answer[action].as_object().into_iter().flatten() {
                say(format!(
                    "{action} {}: {}",
                    escape(subject),
                    if *is_allowed == true { "allowed" } else { "denied" }
                ))?;
            }
        }
        Ok(())
    })
}

/// Takes only the public part of a file that has a seed or a private key too.
fn credential(file: &str) -> Result<Value, String> {
    const END: &str = "-----END CERTIFICATE-----";
    if let Some(start) = file.find("-----BEGIN CERTIFICATE-----") {
        let length = file[start..].find(END).ok_or("its certificate is cut short")? + END.len();
        return Ok(json!({"certificate": file[start..start + length].replace('\r', "\n").replace("\n\n", "\n")}));
    }
    let token = text::piece(file, looks_like_token);
    match token.as_str() {
        token if token.contains(char::is_whitespace) => Err("it has more than one word, and is no creds file".into()),
        token if is_nats_jwt(token) => Ok(json!({"jwt": token})),
        token if looks_like_token(token) => Ok(json!({"token": token})),
        other => Err(format!("expected a creds file, a token or a certificate, found {}", text::describe(other))),
    }
}
