//! The commands that are clients of the HTTP API.

mod access;
mod accounts;
pub(super) mod api;
mod audit;
mod bans;
mod cells;
mod clusters;
mod connect;
mod connections;
mod credentials;
mod declared;
mod explain;
mod input;
mod issuers;
mod limits;
mod logins;
mod logins_import;
mod names;
mod nats_conf;
mod output;
mod replication;
mod roles;
mod shares;
mod tokens;
mod usage;
mod users;
mod watch;

use std::io;

use clap::{Args, CommandFactory, Subcommand};

use self::{
    api::{Api, Refusal},
    output::Output,
    usage::{WrongCall, wrong_call},
};
use super::{Cli, Error, logging, say};

#[derive(Subcommand)]
pub enum Command {
    /// List, push, create, edit, suspend and delete accounts
    Accounts(Call<accounts::Command>),
    /// Issue and revoke users
    Users(Call<users::Command>),
    /// Say what a kind of user may do, and change it later
    Roles(Call<roles::Command>),
    /// Let one account use a stream or a service of another
    Shares(Call<shares::Command>),
    /// Manage the auth callout's logins
    Logins(Call<logins::Command>),
    /// Manage the auth callout's OIDC issuers
    Issuers(Call<issuers::Command>),
    /// Keep one person or one device out, everywhere
    Bans(Call<bans::Command>),
    /// Make API tokens, for programs and for tenants
    Tokens(Call<tokens::Command>),
    /// Make the server match YAML or JSON documents
    Apply {
        #[command(flatten)]
        files: declared::Files,
        #[command(flatten)]
        options: Options,
    },
    /// Show what apply would do. Exits with 0 for no change, 1 for changes, and 2 for an error
    Diff {
        #[command(flatten)]
        files: declared::Files,
        #[command(flatten)]
        options: Options,
    },
    /// Print what the server has, as documents for apply
    Dump {
        /// Only what is this owner's
        #[arg(long, value_name = "NAME")]
        owner: Option<String>,
        #[command(flatten)]
        options: Options,
    },
    /// Print the JSON Schema of the documents, for editors
    Schema,
    /// Connect to nats-server as a client, to try a credential
    Connect(connect::Attempt),
    /// Show who is connected, on every server
    Connections {
        #[command(flatten)]
        filter: connections::Filter,
        #[command(flatten)]
        options: Options,
    },
    /// Show the latest refused logins, newest first
    Denials {
        #[command(flatten)]
        filter: connections::Filter,
        /// How many to show, up to 1000
        #[arg(long, default_value_t = 100)]
        limit: u32,
        #[command(flatten)]
        options: Options,
    },
    /// Say whether a client would be admitted, why not, and which subjects it may use
    Explain {
        #[command(flatten)]
        login: explain::Login,
        #[command(flatten)]
        options: Options,
    },
    /// Show clusters, confirm a move, forget a server
    Clusters(Call<clusters::Command>),
    /// Rebuild the stream that replicas share
    Replication(Call<replication::Command>),
    /// Show who did what, oldest first
    Audit {
        #[command(flatten)]
        filter: audit::Filter,
        #[command(flatten)]
        options: Options,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct Call<C: Subcommand> {
    #[command(subcommand)]
    command: Box<C>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
#[command(next_help_heading = "Client options")]
pub struct Options {
    #[command(flatten)]
    endpoint: api::Endpoint,
    /// Print the API's answer as JSON
    #[arg(long, global = true)]
    json: bool,
}

pub async fn run(command: Command) -> Result<(), Error> {
    let outcome = match command {
        Command::Accounts(Call { command, options }) => options.run(*command, accounts::run).await,
        Command::Users(Call { command, options }) => options.run(*command, users::run).await,
        Command::Roles(Call { command, options }) => options.run(*command, roles::run).await,
        Command::Shares(Call { command, options }) => options.run(*command, shares::run).await,
        Command::Logins(Call { command, options }) => match *command {
            logins::Command::Import(import) if import.dry_run => import.run(None, Output { json: options.json }).await,
            command => options.run(command, logins::run).await,
        },
        Command::Issuers(Call { command, options }) => options.run(*command, issuers::run).await,
        Command::Bans(Call { command, options }) => options.run(*command, bans::run).await,
        Command::Tokens(Call { command, options }) => options.run(*command, tokens::run).await,
        Command::Apply { files, options } => options.run(files, declared::apply).await,
        Command::Diff { files, options } => match options.run(files, declared::diff).await {
            Ok(differs) => std::process::exit(differs.into()),
            Err(error) => Err(wrong_call(error.to_string())),
        },
        Command::Dump { owner, options } => options.run(owner, declared::dump).await,
        Command::Schema => declared::print_schema(),
        Command::Connect(attempt) => connect::run(attempt).await,
        Command::Connections { filter, options } => options.run(filter, connections::list).await,
        Command::Denials { filter, limit, options } => options.run((filter, limit), connections::denials).await,
        Command::Explain { login, options } => options.run(login, explain::run).await,
        Command::Clusters(Call { command, options }) => options.run(*command, clusters::run).await,
        Command::Replication(Call { command, options }) => options.run(*command, replication::run).await,
        Command::Audit { filter, options } => options.run(filter, audit::run).await,
        Command::Completions { shell } => completions(shell),
    };
    match outcome {
        Err(error) if error.is::<WrongCall>() => {
            logging::report(&error);
            std::process::exit(2)
        }
        Err(error) if is_closed_pipe(&error) => Ok(()),
        outcome => outcome,
    }
}

impl Options {
    async fn run<C, T>(
        self,
        command: C,
        run: impl AsyncFnOnce(C, &Api, Output) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let output = Output { json: self.json };
        let error = match run(command, &Api::new(self.endpoint)?, output).await {
            Ok(outcome) => return Ok(outcome),
            Err(error) => error,
        };
        if let Some(Refusal(problem)) = error.downcast_ref() {
            // The refusal decides the exit status, also if nobody reads its JSON.
            match output.show(problem, |_| Ok(())) {
                Err(unprinted) if !is_closed_pipe(&unprinted) => logging::report(&unprinted),
                _ => {}
            }
        }
        Err(error)
    }
}

fn completions(shell: clap_complete::Shell) -> Result<(), Error> {
    // The generator panics if its writer fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "claimward", &mut script);
    say(String::from_utf8(script)?.trim_end())
}

/// A reader such as `head` closes the pipe early, which is no failure.
fn is_closed_pipe(error: &Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
