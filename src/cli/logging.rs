//! Logs go to standard error, as text or JSON.

use std::io::{IsTerminal, Write, stderr};

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use super::Error;

#[derive(Args)]
pub struct Options {
    /// How log lines are written
    #[arg(long, env = "CLAIMWARD_LOG_FORMAT", default_value = "text", value_parser = trimmed_format)]
    log_format: Format,
    /// error, warn, info, debug or trace
    #[arg(long, env = "CLAIMWARD_LOG", default_value = "info", value_parser = |text: &str| text.trim().parse::<Level>())]
    log_level: Level,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

fn trimmed_format(text: &str) -> Result<Format, &'static str> {
    Format::from_str(text.trim(), true).map_err(|_| "it must be text or json")
}

impl Options {
    pub fn text(log_level: Level) -> Self {
        Self { log_format: Format::Text, log_level }
    }

    pub fn install(self) {
        // Only our own lines: libraries log what they send and receive, and that includes credentials.
        let registry = tracing_subscriber::registry().with(Targets::new().with_target("claimward", self.log_level));
        let lines = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
        match self.log_format {
            Format::Text => registry.with(lines.with_ansi(stderr().is_terminal())).init(),
            Format::Json => registry.with(lines.json().flatten_event(true)).init(),
        }
    }
}

/// Reports why a command failed: as a log line if there are logs, so that a JSON log stays JSON.
pub fn report(error: &Error) {
    if tracing::dispatcher::has_been_set() {
        tracing::error!("{error}");
    } else {
        // There is nowhere left to report a failure of this.
        writeln!(stderr(), "claimward: {error}").ok();
    }
}
