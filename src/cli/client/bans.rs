//! `claimward bans`.

use clap::{ArgGroup, Subcommand};
use reqwest::Method;
use serde_json::json;

use super::{
    Error,
    api::{Api, Route},
    output::{self, Output},
    usage::checked,
};
use crate::{claims::text::quote, model::parse_duration};

#[derive(Subcommand)]
pub enum Command {
    /// List bans
    List,
    /// Show a ban
    Get {
        /// The ban's name
        name: String,
    },
    /// Close the connections of one person or one device on every server, and keep it out
    #[command(group = ArgGroup::new("whom").required(true))]
    Set {
        /// What the ban is called
        name: String,
        /// The issuer whose tokens the person has
        #[arg(long, value_name = "NAME", group = "whom", requires = "subject")]
        issuer: Option<String>,
        /// The SUBJECT of the identity issuer/NAME/SUBJECT
        #[arg(long, requires = "issuer", conflicts_with = "certificate_sha256")]
        subject: Option<String>,
        /// The fingerprint of the device's client certificate
        #[arg(long, value_name = "HEX", group = "whom")]
        certificate_sha256: Option<String>,
        /// Why, for whoever reads the list
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        /// Lift it after this long, such as 24h
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<String>,
    },
    /// Lift a ban
    Delete {
        /// The ban's name
        name: String,
    },
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    let bans = Route::to("bans");
    let columns = ["name", "state", "issuer", "subject", "certificate_sha256", "since", "expires_at", "reason"];
    match command {
        Command::List => output.list(api, bans, "bans", &columns).await,
        Command::Get { name } => output.show(&api.get(bans.join(name)).await?, |ban| output::fields(ban, &columns)),
        Command::Set { name, issuer, subject, certificate_sha256, reason, expires_in } => {
            checked("--expires-in", expires_in.as_deref().map(parse_duration).transpose())?;
            let body = json!({
                "issuer": issuer, "subject": subject, "certificate_sha256": certificate_sha256,
                "reason": reason, "expires_in": expires_in,
            });
            output.receipt(
                &format!("Set ban {}", quote(&name)),
                &api.call_with(Method::PUT, bans.join(&name), &body).await?,
            )
        }
        Command::Delete { name } => {
            output.receipt(&format!("Lifted ban {}", quote(&name)), &api.call(Method::DELETE, bans.join(&name)).await?)
        }
    }
}
