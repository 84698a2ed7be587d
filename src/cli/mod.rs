//! The commands.

mod client;
mod config_arg;
mod demo;
mod dev;
mod doctor;
mod files;
mod init;
mod logging;
mod output;
#[cfg(test)]
mod reference;
mod rekey;
mod serve;
mod transfer;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::{Parser, Subcommand};

use self::{
    config_arg::ConfigArg,
    output::{Error, say},
};

/// A sidecar for nats-server that answers 200 only when every server enforces the change
#[derive(Parser)]
#[command(
    version,
    after_help = "New here? Run `claimward dev` for a demonstration, or `claimward init site` to set up your own."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service
    Serve {
        #[command(flatten)]
        config: ConfigArg,
        #[command(flatten)]
        logging: logging::Options,
    },
    /// Write keys, a claimward.toml and a nats-server.conf that work together
    Init {
        /// The folder to write to. No file in it is overwritten
        dir: PathBuf,
        #[command(flatten)]
        options: init::Options,
    },
    /// Run claimward beside a nats-server, and show a tenant, a client and a revocation
    Dev(dev::Options),
    /// Change the master key. claimward must be stopped
    Rekey(rekey::Options),
    #[command(flatten)]
    Transfer(transfer::Command),
    #[command(flatten)]
    Doctor(doctor::Command),
    #[command(flatten)]
    Client(client::Command),
}

pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(async {
            match command {
                Command::Serve { config, logging } => serve::run(config.source(), logging).await,
                Command::Init { dir, options } => init::run(&dir, &options),
                Command::Dev(options) => dev::run(options).await,
                Command::Rekey(options) => rekey::run(options).await,
                Command::Transfer(command) => transfer::run(command).await,
                Command::Doctor(command) => doctor::run(command).await,
                Command::Client(command) => client::run(command).await,
            }
        });
        runtime.shutdown_timeout(Duration::from_secs(2));
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    logging::report(&error);
    ExitCode::FAILURE
}
