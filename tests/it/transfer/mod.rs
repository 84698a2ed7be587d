//! `import`, `export`, `backup` and `restore`.

mod backup;
mod export;
mod import;
mod import_by_api;
mod restore;

use crate::rig::*;

/// Runs a subcommand on the rig's configuration, in the rig's folder.
async fn run(rig: &Rig, subcommand: &str, arguments: &[&str]) -> Finished {
    Finished::run(rig.ward.configured(subcommand).args(arguments).current_dir(rig.folder.path(""))).await
}

/// Puts the account's JWT into a folder, as a `full` resolver would.
fn save(rig: &Rig, folder: &str, account: &Account) {
    rig.folder.write(&format!("{folder}/{}.jwt", account.id), rig.sign(account));
}

#[track_caller]
fn assert_says(output: &str, part: &str) {
    assert!(output.contains(part), "{part:?} is not in:\n{output}");
}
