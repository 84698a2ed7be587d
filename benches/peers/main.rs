//! Runs claimward and its peers on the same work, in turns, and prints their figures and ratios.
//!
//! `scripts/bench` starts it, and docs/performance.md explains the method.

// The library exports none of this. The bare cost of a signature must be that of the code which claimward signs with.
mod chart;
#[allow(dead_code, unused_imports)]
#[path = "../../src/claims/mod.rs"]
mod claims;
mod report;
mod rig;
mod rows;

use std::{env, path::PathBuf, process::ExitCode, time::Duration};

use clap::{Parser, ValueEnum, value_parser};

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T = ()> = std::result::Result<T, Error>;

/// Measures claimward beside its peers. A goal that is not met is reported, and is no failure
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
struct Options {
    /// What to measure. Without any, everything
    rows: Vec<Row>,
    /// The accounts for lookups, and the larger store for start-up
    #[arg(long, default_value_t = 1_000_000, value_parser = count)]
    many: usize,
    /// The accounts for start-up and rotation, and in the peers' directory
    #[arg(long, default_value_t = 100_000, value_parser = count)]
    accounts: usize,
    /// How many turns each side takes. Start-up and rotation take three at most
    #[arg(long, default_value_t = 5, value_parser = count)]
    rounds: usize,
    /// How long a turn of lookups or logins lasts, in seconds
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u64).range(1..))]
    seconds: u64,
    /// The pushes in a turn
    #[arg(long, default_value_t = 5000, value_parser = count)]
    pushes: usize,
    /// The revocations in a turn
    #[arg(long, default_value_t = 20, value_parser = count)]
    revocations: usize,
    /// Draw the goals into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Another build of claimward to measure
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_claimward"), hide_default_value = true)]
    claimward: PathBuf,
    /// A nats-account-server binary, as one more peer for lookups
    #[arg(long, value_name = "PATH")]
    account_server: Option<PathBuf>,
    /// Where prepared stores are kept between runs, and where the logs go [default: target/tmp/peers]
    #[arg(long, value_name = "DIR", default_value = concat!(env!("CARGO_TARGET_TMPDIR"), "/peers"), hide_default_value = true)]
    dir: PathBuf,
    #[arg(long, env = "BENCH_NATS_SERVER", hide = true)]
    nats_server: PathBuf,
    #[arg(long, env = "BENCH_GO_RESPONDER", hide = true)]
    go_responder: Option<PathBuf>,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Row {
    Lookup,
    Push,
    Replicas,
    Callout,
    Start,
    Rotation,
    Revocation,
    Store,
}

fn main() -> ExitCode {
    let outcome = if let Ok(program) = env::var(rig::bare::PROGRAM) {
        serde_json::from_str(&program).map_err(Error::from).and_then(rig::bare::Program::run)
    } else if env::var_os("BENCH_NATS_SERVER").is_some() {
        measure(Options::parse())
    } else {
        println!("scripts/bench runs the comparison with the peers");
        Ok(())
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("bench: {error}");
    ExitCode::FAILURE
}

/// On one thread, which leaves the other cores to what is measured.
#[tokio::main(flavor = "current_thread")]
async fn measure(mut options: Options) -> Result {
    // The programs run in folders of their own.
    let optional = options.account_server.iter_mut().chain(&mut options.go_responder);
    for path in optional.chain([&mut options.claimward, &mut options.nats_server, &mut options.dir]) {
        *path = std::path::absolute(&*path)?;
    }
    let options = &options;
    for row in if options.rows.is_empty() { Row::value_variants() } else { &options.rows } {
        match row {
            Row::Lookup => rows::lookup::measure(options).await?,
            Row::Push => rows::push::measure(options).await?,
            Row::Replicas => rows::replicas::measure(options).await?,
            Row::Store => rows::store::measure(options).await?,
            Row::Callout => rows::callout::measure(options).await?,
            Row::Start => rows::start::measure(options).await?,
            Row::Rotation => rows::rotation::measure(options).await?,
            Row::Revocation => rows::revocation::measure(options).await?,
        }
    }
    options.chart.iter().try_for_each(|file| Ok(std::fs::write(file, chart::draw(&report::judged()))?))
}

impl Options {
    fn turn(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }

    fn slow_rounds(&self) -> usize {
        self.rounds.min(3)
    }
}

fn count(text: &str) -> std::result::Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("it must be a number above 0")
}
