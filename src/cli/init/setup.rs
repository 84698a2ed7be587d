//! The options that say which servers to set up.

use std::path::PathBuf;

use clap::Args;

use super::ports::PortOptions;
use crate::config::Mode;

pub const REPLICAS: [usize; 3] = [1, 3, 5];

#[derive(Args)]
#[group(skip)]
pub struct Setup {
    /// Where the accounts are
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
    /// How many servers there are, each with a claimward beside it: 1, 3 or 5
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = replicas)]
    pub replicas: usize,
    /// The nats-server that will run, 2.10.17 or later. Its version decides whether `default_sentinel` is set
    #[arg(long, value_name = "PATH", default_value = "nats-server")]
    pub nats_server: PathBuf,
    #[command(flatten)]
    pub(super) ports: PortOptions,
}

fn replicas(text: &str) -> Result<usize, &'static str> {
    let count = text.parse().ok().filter(|count| REPLICAS.contains(count));
    count.ok_or(
        "it must be 1, 3 or 5: JetStream keeps at most five copies, and an even number outlasts no more failures",
    )
}
