//! claimward runs beside nats-server. It stores, serves and revokes account JWTs, and answers 200 only when every
//! server enforces the change.
//!
//! Programs use it through its HTTP API and its command line. This library only lets one embed the latter.

// Each module uses only those before it.
mod claims;

mod clock;
mod model;

mod config;
mod metrics;

mod nats;
mod store;

mod protocol;

#[cfg(test)]
mod simulator;

mod link;
mod log;

mod lookup;

mod delivery;

mod logins;
mod nsc;

mod accounts;

mod reconcile;

mod callout;
mod direct;
mod http;

mod cli;

/// Runs the `claimward` command line with this process's arguments.
///
/// It starts an async runtime of its own, so it must not be called from within one.
pub fn run() -> std::process::ExitCode {
    cli::run()
}
