//! `claimward rekey`: seals every stored secret with a new master key.

use std::path::PathBuf;

use clap::Args;

use super::{ConfigArg, Error, files, say};
use crate::{
    clock,
    config::{MasterKey, read_text},
    log::{Log, MasterKeyProvider},
    model::{Action, AuditEntry, MasterKeyRecord},
    store::{Store, Vault},
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    config: ConfigArg,
    /// The new master key. If the file does not exist, it is created with a random key
    #[arg(long, value_name = "FILE")]
    new_key_file: PathBuf,
    /// The old key is lost: erase what it sealed. Issued users keep working, and accounts get new signing keys
    #[arg(long)]
    old_key_lost: bool,
}

pub async fn run(options: Options) -> Result<(), Error> {
    let (config, path) = (options.config.source().read().config?, &options.new_key_file);
    let store = Store::open(&config.data_dir)?;
    let master_keys = MasterKeyProvider::new(store.clone(), Log::local(store.clone()));
    master_keys.configure(&config);
    let read_new = || {
        read_text(path)
            .and_then(|text| MasterKey::read(&text))
            .map(Vault::new)
            .map_err(|problem| format!("--new-key-file {problem}"))
    };
    let next = format!("Make the configuration name {} before you start claimward.", path.display());

    // After a crash it is not known whether the last run got through, so running it again must be harmless.
    let in_force = store.record::<MasterKeyRecord>(MasterKeyRecord::ID)?.map(|record| record.value);
    if path.exists() && in_force == Some(read_new()?.record()) {
        return say(format!("The secrets are sealed with this key already. {next}"));
    }
    let old = match (master_keys.opener(), options.old_key_lost) {
        (Ok(_), true) => {
            return Err("the configured master key works, so nothing was erased; leave out --old-key-lost".into());
        }
        (Err(_), true) => None,
        (vault, false) => Some(vault?),
    };
    if !path.exists() {
        files::create(path, files::PRIVATE, &files::random_secret()?)?;
    }
    Log::alone(store.clone()).await?;
    let what = if old.is_some() { "sealed with the new key" } else { "erased" };
    let secrets = store
        .rekey(old, read_new()?, AuditEntry::own(clock::now(), Action::Rekey).detail(format!("secrets {what}")))
        .await?;
    say(format!("{secrets} secrets were {what}. {next}\nBackups made until now still need the old key."))
}
