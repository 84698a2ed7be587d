//! `claimward import`: finds the newest JWT of each account, and hands it to a store or to a running claimward.

use std::path::PathBuf;

use clap::Args;
use futures_util::{StreamExt, stream};

use super::{
    catalog::{AccountFile, Catalog},
    report::{Counts, Outcome, Report},
    shown,
    to_api::ToApi,
    to_store::ToStore,
};
use crate::cli::{ConfigArg, Error, say};

/// Enough for commits to be grouped, and for deliveries to overlap.
const AT_ONCE: usize = 32;

#[derive(Args)]
pub struct Options {
    /// Resolver directories, nsc stores, server configurations with resolver_preload, or JWT files
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    config: ConfigArg,
    /// Push to the API of a running claimward, with CLAIMWARD_API_TOKEN. Without it, claimward must be stopped
    #[arg(long, conflicts_with = "config")]
    url: Option<String>,
    /// The cluster of the accounts. Without it, a known account keeps its own, and a new one gets the default
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Say what would happen, and change nothing
    #[arg(long)]
    dry_run: bool,
}

enum Destination {
    Store(Box<ToStore>),
    Api(ToApi),
}

pub async fn run(Options { paths, config, url, cluster, dry_run }: Options) -> Result<(), Error> {
    let destination = match url {
        Some(url) => Destination::Api(ToApi::new(&url, cluster, dry_run)?),
        None => Destination::Store(ToStore::open(&config.source().read().config?, cluster, dry_run).await?.into()),
    };
    let mut report = Report::start_reading()?;
    let catalog = Catalog::scan(&paths, &mut report)?;
    let accounts = catalog.accounts();
    if accounts == 0 {
        return Err("found no account JWT; in a folder, only files named *.jwt are read".into());
    }

    report.start_importing(accounts)?;
    let ended = destination.take_all(catalog, &mut report).await;
    let counts = report.finish();
    say(destination.summary(accounts, &counts, dry_run))?;
    ended.map_err(|error| format!("the import stopped early, and can be run again: {error}"))?;
    match counts.failed {
        0 => Ok(()),
        failed => Err(format!("{failed} failed; each is named above").into()),
    }
}

impl Destination {
    async fn take_all(&self, catalog: Catalog, report: &mut Report) -> Result<(), Error> {
        let take = async |found: AccountFile| (self.take(&found).await, found);
        let mut outcomes = stream::iter(catalog.into_tokens()).map(take).buffer_unordered(AT_ONCE);
        while let Some((outcome, found)) = outcomes.next().await {
            report.account(&found, outcome?)?;
        }
        Ok(())
    }

    /// An error is one that every other account would meet too.
    async fn take(&self, found: &AccountFile) -> Result<Outcome, Error> {
        match (&found.token, self) {
            (Err(problem), _) => Ok(Outcome::Failed(problem.clone())),
            (Ok(token), Self::Store(store)) => store.take(token).await,
            (Ok(token), Self::Api(api)) => api.take(found.key, token).await,
        }
    }

    fn summary(&self, accounts: usize, counts: &Counts, dry_run: bool) -> String {
        let Counts { taken, unchanged, skipped, failed } = counts;
        let (verb, remark) = match (self, dry_run) {
            (Self::Store(_), true) => ("to store", "\nThis was a dry run: nothing was changed."),
            (Self::Store(_), false) if *taken == 0 => ("stored", "\nNothing was delivered: no server has been told."),
            (Self::Store(_), false) => (
                "stored",
                "\nThey are stored and NOT yet delivered: no server has been told. claimward delivers them once it is started.",
            ),
            (Self::Api(_), true) => (
                "to push",
                "\nThis was a dry run: nothing was changed. Issuers and dates are checked only by the push.",
            ),
            (Self::Api(_), false) => ("delivered", ""),
        };
        let unchanged = if *unchanged > 0 { format!(", {unchanged} unchanged") } else { String::new() };
        format!(
            "Found {}: {taken} {verb}{unchanged}, {skipped} skipped, {failed} failed.{remark}",
            shown::accounts(accounts)
        )
    }
}
