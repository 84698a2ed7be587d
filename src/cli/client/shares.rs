//! `claimward shares`.

use clap::{ArgGroup, Args, Subcommand};
use reqwest::Method;
use serde_json::json;

use super::{
    Error,
    api::{Api, Route},
    input::Consent,
    names::{ClusterArg, account_key, optional_account_key},
    output::{self, Output},
};
use crate::claims::text::quote;

#[derive(Subcommand)]
pub enum Command {
    /// List shares
    List {
        /// Only those from or to this account, by name, external id or public key
        #[arg(long)]
        account: Option<String>,
    },
    /// Show a share
    Get {
        /// The share's name
        name: String,
    },
    /// Let one account use a stream or a service of another
    Set(Share),
    /// Withdraw a share
    Delete {
        /// The share's name
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("kind").required(true))]
pub struct Share {
    /// The share's name
    name: String,
    /// The account that publishes or answers, by name, external id or public key
    #[arg(long, value_name = "ACCOUNT")]
    from: String,
    /// The account that gets to use it
    #[arg(long, value_name = "ACCOUNT")]
    to: String,
    /// Share the messages that are published on this subject
    #[arg(long, value_name = "SUBJECT", group = "kind")]
    stream: Option<String>,
    /// Share the service that answers on this subject
    #[arg(long, value_name = "SUBJECT", group = "kind")]
    service: Option<String>,
    /// The subject in --to, if it is another
    #[arg(long = "as", value_name = "SUBJECT")]
    local_subject: Option<String>,
    #[command(flatten)]
    cluster: ClusterArg,
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    let (shares, columns) = (Route::to("shares"), ["name", "state", "kind", "subject", "as", "from", "to"]);
    match command {
        Command::List { account } => {
            output
                .list(api, shares.with("account", optional_account_key(api, account).await?), "shares", &columns)
                .await
        }
        Command::Get { name } => output.show(&api.get(shares.join(name)).await?, |share| {
            output::fields(share, &[&columns[..], &["cluster", "problem"]].concat())
        }),
        Command::Set(Share { name, from, to, stream, service, local_subject, cluster }) => {
            let body = json!({
                "from": account_key(api, &from, cluster.name.as_deref()).await?,
                "to": account_key(api, &to, cluster.name.as_deref()).await?,
                "kind": if stream.is_some() { "stream" } else { "service" },
                "subject": stream.or(service),
                "as": local_subject,
            });
            let receipt = api.call_with(Method::PUT, shares.join(&name), &body).await?;
            output.receipt(&format!("Set share {}", quote(&name)), &receipt)
        }
        Command::Delete { name, consent } => {
            consent.ask(&format!("Withdraw share {}?", quote(&name)))?;
            output.receipt(
                &format!("Withdrew share {}", quote(&name)),
                &api.call(Method::DELETE, shares.join(&name)).await?,
            )
        }
    }
}
