//! `claimward backup`: a consistent copy of the store in one file.

use std::path::PathBuf;

use clap::Args;

use super::{draft::Draft, shown};
use crate::{
    cli::{ConfigArg, Error, say},
    store::Snapshot,
};

#[derive(Args)]
pub struct Options {
    /// The file to write. It must not exist
    file: PathBuf,
    #[command(flatten)]
    config: ConfigArg,
}

pub fn run(Options { file, config }: Options) -> Result<(), Error> {
    let snapshot = Snapshot::open(&config.source().read().config?.data_dir)?;
    if file.symlink_metadata().is_ok() {
        return Err(format!("{} exists, and a backup never overwrites; name a new file", shown::path(&file)).into());
    }
    let unwritable = |error| format!("cannot write {}: {error}", shown::path(&file));
    let draft = Draft::file_beside(&file).map_err(unwritable)?;
    let accounts = snapshot.copy_into(draft.path())?;
    Snapshot::open_file(draft.path())?.verify()?;
    draft.publish(&file).map_err(unwritable)?;
    say(format!(
        "Backed up the store, with {}, to {}.\nThe master key and the configuration are not in it; keep them too.",
        shown::accounts(accounts),
        shown::path(&file)
    ))
}
