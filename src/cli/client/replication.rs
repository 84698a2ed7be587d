//! `claimward replication`.

use clap::Subcommand;
use reqwest::Method;
use serde_json::json;

use super::{
    Error,
    api::{Api, Route},
    clusters,
    input::Consent,
    output::Output,
};

#[derive(Subcommand)]
pub enum Command {
    /// Rebuild a lost stream from the replica that is furthest ahead. A healthy stream is left alone
    Reseed {
        /// Seed from the replica at --url, whatever the others hold. Those that hold more stop following
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(Command::Reseed { force, consent }: Command, api: &Api, output: Output) -> Result<(), Error> {
    if force {
        consent.ask("Replace the log with this replica's data, although another may hold later changes?")?;
    }
    let status = api.call_with(Method::POST, Route::to("replication").join("reseed"), &json!({"force": force})).await?;
    output.show(&status, clusters::describe)
}
