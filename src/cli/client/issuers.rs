//! `claimward issuers`.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use reqwest::Method;
use serde_json::Value;

use super::{
    Error,
    api::{Api, Route},
    cells::{cell, items},
    input::{self, Consent},
    names::account_ref,
    output::{self, Output},
    say,
};
use crate::claims::text::quote;

#[derive(Subcommand)]
pub enum Command {
    /// List issuers
    List,
    /// Show an issuer and its rules
    Get {
        /// The issuer's name
        name: String,
    },
    /// Create an issuer, or replace the whole of it. A change ends the connections whose outcome it changes
    Set {
        /// The issuer's name
        name: String,
        /// JSON with "issuer", "audience" and "rules", or - for standard input
        file: PathBuf,
    },
    /// Delete an issuer and end its connections
    Delete {
        /// The issuer's name
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    let issuers = Route::to("issuers");
    match command {
        Command::List => {
            output.list(api, issuers, "issuers", &["name", "state", "issuer", "audience", "problems"]).await
        }
        Command::Get { name } => output.show(&api.get(issuers.join(name)).await?, |issuer| {
            output::fields(
                issuer,
                &["name", "state", "issuer", "audience", "subject_claim", "jwks_url", "ca_file", "bearer_token_file"],
            )?;
            say("")?;
            output::table(
                items(&issuer["rules"]),
                &[
                    "account",
                    "account_external_id",
                    "match",
                    "when",
                    "max_connections",
                    "role",
                    "tags",
                    "grants",
                    "permissions",
                ],
            )?;
            let denied = |rule| say(format!("denied, as its account was deleted: {}", cell(rule)));
            items(&issuer["erased_rules"]).iter().try_for_each(denied)?;
            items(&issuer["problems"]).iter().try_for_each(|problem| say(format!("problem: {}", cell(problem))))
        }),
        Command::Set { name, file } => {
            let receipt = api.call_with(Method::PUT, issuers.join(&name), &definition(api, &file).await?).await?;
            output.receipt(&format!("Set issuer {}", quote(&name)), &receipt)
        }
        Command::Delete { name, consent } => {
            consent.ask(&format!("Delete issuer {} and end its connections?", quote(&name)))?;
            let receipt = api.call(Method::DELETE, issuers.join(&name)).await?;
            output.receipt(&format!("Deleted issuer {}", quote(&name)), &receipt)
        }
    }
}

/// The file's JSON, with a key for each account name.
async fn definition(api: &Api, file: &Path) -> Result<Value, Error> {
    let mut definition = input::object("the issuer", file)?;
    // What `get --json` prints can be edited and set again.
    if let Some(fields) = definition.as_object_mut() {
        fields.retain(|field, _| !matches!(field.as_str(), "name" | "state" | "problems"));
    }
    for rule in definition.get_mut("rules").and_then(Value::as_array_mut).into_iter().flatten() {
        let cluster = rule["cluster"].as_str().map(str::to_owned);
        if let Some(Value::String(account)) = rule.get_mut("account") {
            *account = account_ref(api, account, cluster.as_deref()).await?.to_string();
        }
    }
    Ok(definition)
}
