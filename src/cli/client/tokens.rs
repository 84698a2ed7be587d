//! `claimward tokens`.

use std::path::PathBuf;

use clap::{Subcommand, builder::PossibleValuesParser};
use reqwest::Method;
use serde_json::json;

use super::{
    Error,
    api::{Api, Route},
    credentials::Destination,
    names::{ClusterArg, account_ref},
    output::{self, Output},
    usage::checked,
};
use crate::{claims::text::quote, model::parse_duration};

#[derive(Subcommand)]
pub enum Command {
    /// List the tokens that were made through the API
    List,
    /// Show what a token may do
    Get {
        /// The token's name
        name: String,
    },
    /// Make a token. An earlier one of this name stops working
    Set {
        /// The token's name
        name: String,
        /// What it may do, separated by commas
        #[arg(long, required = true, value_delimiter = ',', value_parser = PossibleValuesParser::new(["read", "push", "issue", "revoke", "purge", "admin"]))]
        scopes: Vec<String>,
        /// Limit it to this account's users, roles, logins and revocations. May be repeated
        #[arg(long = "account", value_name = "ACCOUNT")]
        accounts: Vec<String>,
        /// Let it end after this long, such as 90d
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<String>,
        /// Write it to this new file, or - for standard output
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        #[command(flatten)]
        cluster: ClusterArg,
    },
    /// Delete a token
    Delete {
        /// The token's name
        name: String,
    },
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    let tokens = Route::to("tokens");
    let columns = ["name", "state", "scopes", "expires_at", "last_used_at", "created_by", "accounts"];
    match command {
        Command::List => output.list(api, tokens, "tokens", &columns).await,
        Command::Get { name } => {
            output.show(&api.get(tokens.join(name)).await?, |token| output::fields(token, &columns))
        }
        Command::Set { name, scopes, accounts, expires_in, out, cluster } => {
            checked("--expires-in", expires_in.as_deref().map(parse_duration).transpose())?;
            let mut keys = Vec::new();
            for account in &accounts {
                keys.push(account_ref(api, account, cluster.name.as_deref()).await?);
            }
            let accounts = Some(keys).filter(|keys| !keys.is_empty());
            let body =
                json!({"scopes": scopes, "accounts": accounts, "cluster": cluster.name, "expires_in": expires_in});
            let destination = Destination::reserve(&out)?;
            let answer = api.call_with(Method::PUT, tokens.join(&name), &body).await?;
            destination.save(answer, "/token", &format!("Set token {}", quote(&name)), output)
        }
        Command::Delete { name } => output
            .receipt(&format!("Deleted token {}", quote(&name)), &api.call(Method::DELETE, tokens.join(&name)).await?),
    }
}
