//! `claimward logins`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use reqwest::Method;
use serde_json::json;

use super::{
    Error,
    api::{Api, Route},
    checked,
    credentials::Destination,
    input::{self, Consent},
    names::account_key,
    output::{self, Output, receipt_line},
};
use crate::{
    claims::{UserKey, text::quote},
    model::parse_duration,
};

#[derive(Subcommand)]
pub enum Command {
    /// List logins
    List {
        /// Only those of this account, by name or public key
        #[arg(long)]
        account: Option<String>,
    },
    /// Show a login, without its secret
    Get { name: String },
    /// Create or replace a login. A change ends its connections
    Set(Login),
    /// Delete a login and end its connections
    Delete {
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("credential").required(true))]
pub struct Login {
    name: String,
    /// The account that clients enter, by name or public key
    #[arg(long)]
    account: String,
    /// Log in with the password in this file
    #[arg(long, value_name = "FILE", group = "credential")]
    password_file: Option<PathBuf>,
    /// Log in with the password whose Argon2 or bcrypt hash is in this file
    #[arg(long, value_name = "FILE", group = "credential")]
    password_hash_file: Option<PathBuf>,
    /// Log in with a new token, which is written to --out
    #[arg(long, group = "credential", requires = "out")]
    generate_token: bool,
    /// Log in with the seed of this public user key
    #[arg(long, value_name = "KEY", group = "credential")]
    nkey: Option<String>,
    /// Log in with a client certificate that has this subject or alternative name
    #[arg(long, value_name = "NAME", group = "credential")]
    certificate: Option<String>,
    /// A new file for the token, or - for standard output
    #[arg(long, value_name = "FILE", conflicts_with_all = ["password_file", "password_hash_file", "nkey", "certificate"])]
    out: Option<PathBuf>,
    /// JSON with "pub", "sub" and "resp". Without it clients may do everything in the account
    #[arg(long, value_name = "FILE")]
    permissions: Option<PathBuf>,
    /// End a connection after this long, such as 8h
    #[arg(long, value_name = "DURATION")]
    session: Option<String>,
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    let logins = Route::to("logins");
    match command {
        Command::List { account } => {
            let key = match account {
                Some(account) => Some(account_key(api, &account, None).await?),
                None => None,
            };
            let columns = ["name", "state", "method", "account", "cluster", "session"];
            output.list(api, logins.with("account", key), "logins", &columns).await
        }
        Command::Get { name } => output.show(&api.get(logins.join(name)).await?, |login| {
            let fields =
                ["name", "state", "method", "nkey", "certificate", "account", "cluster", "session", "permissions"];
            output::fields(login, &fields)
        }),
        Command::Set(login) => login.set(api, output).await,
        Command::Delete { name, consent } => {
            consent.ask(&format!("Delete login {} and end its connections?", quote(&name)))?;
            let receipt = api.call(Method::DELETE, logins.join(&name)).await?;
            output.receipt(&format!("Deleted login {}", quote(&name)), &receipt)
        }
    }
}

impl Login {
    async fn set(self, api: &Api, output: Output) -> Result<(), Error> {
        checked("--session", self.session.as_deref().map(parse_duration).transpose())?;
        let nkey = checked("--nkey", self.nkey.map(|key| key.trim().parse::<UserKey>()).transpose())?;
        let password = self.password_file.map(|path| input::password("--password-file", &path)).transpose()?;
        let hash = self.password_hash_file.map(|path| input::password("--password-hash-file", &path)).transpose()?;
        let body = json!({
            "password": password.as_deref(),
            "password_hash": hash.as_ref().map(|hash| hash.trim()),
            "token": self.generate_token,
            "nkey": nkey,
            "certificate": self.certificate,
            "session": self.session,
            "permissions": input::optional_object("--permissions", self.permissions.as_deref())?,
            "account": account_key(api, &self.account, None).await?,
        });
        let destination = self.out.as_deref().map(Destination::reserve).transpose()?;

        let answer = api.call_with(Method::PUT, Route::to("logins").join(&self.name), &body).await?;
        let what = format!("Set login {}", quote(&self.name));
        let Some(destination) = destination else { return output.receipt(&what, &answer) };
        let summary = receipt_line(&what, &answer);
        destination.save(answer, "/token", &summary, output)
    }
}
