//! `claimward restore`: puts a backup in place, and keeps what the folder that it replaces has denied since.

mod folder;
mod merge;
mod report;

use std::path::PathBuf;

use clap::Args;

use self::{folder::DataFolder, merge::Merge};
use super::shown;
use crate::{
    cli::{ConfigArg, Error, say},
    clock,
    log::Log,
    model::{Action, AuditEntry},
    store::{OpenError, Snapshot, SnapshotError, Store},
};

#[derive(Args)]
pub struct Options {
    /// A file that `claimward backup` wrote
    file: PathBuf,
    #[command(flatten)]
    config: ConfigArg,
}

pub async fn run(Options { file, config }: Options) -> Result<(), Error> {
    let config = config.source().read().config?;
    if !file.is_file() {
        return Err(format!("there is no backup at {}", shown::path(&file)).into());
    }
    let backup = Snapshot::open_file(&file)?;
    let folder = DataFolder::lock(&config.data_dir)?;
    let draft = folder.draft()?;
    let accounts = backup.copy_into(&draft.path().join(Snapshot::FILE))?;

    let store = Store::open(draft.path())?;
    let was_a_replicas = backup.is_a_replicas()?;
    let log = Log::alone(store.clone()).await?;
    let mut merge = Merge::new(&store, &config, &backup)?;
    match Snapshot::open(&folder.replaced()?) {
        Ok(replaced) => merge.take_from(&replaced)?,
        Err(error @ SnapshotError::Open(OpenError::Newer { .. })) => return Err(error.into()),
        Err(error) => merge.report.unreadable = Some(error.to_string()),
    }
    let report = merge.report;
    log.note(AuditEntry::own(clock::now(), Action::Restore).detail(report.summary()));
    store.flush().await?;
    drop((log, store));

    let kept_in = folder.replace_with(draft)?;
    say(format!("Restored {} from {}.\n{report}", shown::accounts(accounts), shown::path(&file)))?;
    if let Some(path) = kept_in {
        say(format!("The replaced files are in {}. Remove them once all is well.", shown::path(&path)))?;
    }
    match was_a_replicas || config.replication().is_some() {
        true => say("Start the other replicas with empty data folders, and run `claimward replication reseed`."),
        false => say("Start claimward with every server up. It also keeps the denials that it finds on them."),
    }
}
