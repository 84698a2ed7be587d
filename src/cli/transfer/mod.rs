//! Accounts into and out of claimward: `import`, `export` and `backup`.

mod backup;
mod catalog;
mod draft;
mod export;
mod import;
mod preload;
mod report;
mod shown;
mod sources;
mod to_api;
mod to_store;

use super::Error;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take accounts from a resolver directory, an nsc store, a resolver_preload block or JWT files
    Import(import::Options),
    /// Write the served JWTs as a directory that a `full` resolver starts from
    Export(export::Options),
    /// Copy the store to a new file, also while claimward serves
    Backup(backup::Options),
}

pub async fn run(command: Command) -> Result<(), Error> {
    let outcome = match command {
        Command::Import(options) => import::run(options).await,
        Command::Export(options) => export::run(options),
        Command::Backup(options) => backup::run(options),
    };
    outcome.map_err(|error| shown::line(&error.to_string()).into())
}
