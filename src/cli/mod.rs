//! The commands.

mod client;
mod demo;
mod dev;
mod doctor;
mod files;
mod init;
mod logging;
mod rekey;
mod serve;
mod transfer;

use std::{io::Write, path::PathBuf, process::ExitCode, time::Duration};

use clap::{Args, Parser, Subcommand};

use crate::config::Origin;

/// What a command fails with: a sentence for the person who ran it.
type Error = Box<dyn std::error::Error + Send + Sync>;

/// A sidecar for nats-server that answers 200 only when every server enforces the change
#[derive(Parser)]
#[command(version)]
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
    /// Run claimward beside a nats-server, and show a tenant's life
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

#[derive(Args)]
struct ConfigArg {
    /// The TOML configuration. Without it, the environment describes one cluster
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigArg {
    fn origin(self) -> Origin {
        self.config.map_or(Origin::Environment, Origin::File)
    }
}

pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(async {
            match command {
                Command::Serve { config, logging } => serve::run(config.origin(), logging).await,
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

/// Unlike `println!`, it does not panic when the reader has gone.
fn say(text: impl std::fmt::Display) -> Result<(), Error> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
