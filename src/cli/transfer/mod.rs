//! Accounts into and out of claimward: `import`, `export`, `backup` and `restore`.

mod backup;
mod catalog;
mod draft;
mod export;
mod import;
mod preload;
mod report;
mod restore;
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
    /// Put a backup in place, keeping every denial made since that can still be read. claimward must be stopped
    Restore(restore::Options),
}

pub async fn run(command: Command) -> Result<(), Error> {
    let outcome = match command {
        Command::Import(options) => import::run(options).await,
        Command::Export(options) => export::run(options),
        Command::Backup(options) => backup::run(options),
        Command::Restore(options) => restore::run(options).await,
    };
    outcome.map_err(|error| shown::line(&error.to_string()).into())
}
