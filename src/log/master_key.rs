//! Holds the master key. A wrong or missing one fails only what needs it.

use parking_lot::RwLock;

use super::Log;
use crate::{
    config::{Config, ConfigError, MasterKey},
    model::{Code, Failure, MasterKeyRecord},
    store::{Store, Vault},
};

type Setting = Option<Result<MasterKey, ConfigError>>;

pub struct MasterKeyProvider {
    store: Store,
    log: Log,
    setting: RwLock<Setting>,
}

impl MasterKeyProvider {
    pub fn new(store: Store, log: Log) -> Self {
        Self { store, log, setting: RwLock::default() }
    }

    pub fn configure(&self, config: &Config) {
        self.setting.write().clone_from(&config.master_key);
    }

    /// What is wrong with the key in force. Having none is in order while nothing is sealed.
    pub fn problem(&self) -> Option<Failure> {
        self.problem_with(&self.setting.read())
    }

    pub fn problem_with(&self, setting: &Setting) -> Option<Failure> {
        let is_unused =
            setting.is_none() && matches!(self.store.record::<MasterKeyRecord>(MasterKeyRecord::ID), Ok(None));
        self.checked(setting).err().filter(|_| !is_unused)
    }

    /// For opening secrets only, which needs no write.
    pub fn opener(&self) -> Result<Vault, Failure> {
        self.checked(&self.setting.read())
    }

    /// The first use ties the store to this key.
    pub async fn vault(&self) -> Result<Vault, Failure> {
        let vault = self.opener()?;
        let record =
            self.log.update(MasterKeyRecord::ID, None, |stored| Ok(stored.unwrap_or_else(|| vault.record()))).await?;
        if record == vault.record() { Ok(vault) } else { Err(wrong_key()) }
    }

    fn checked(&self, setting: &Setting) -> Result<Vault, Failure> {
        let vault = match setting {
            Some(Ok(key)) => Vault::new(key.clone()),
            Some(Err(error)) => {
                return Err(Failure::new(Code::NoMasterKey, format!("the master key cannot be used: {error}")));
            }
            None => {
                return Err(Failure::new(
                    Code::NoMasterKey,
                    "there is no master key to seal seeds with; set master_key_file or CLAIMWARD_MASTER_KEY",
                ));
            }
        };
        match self.store.record::<MasterKeyRecord>(MasterKeyRecord::ID)? {
            Some(stored) if stored.value != vault.record() => Err(wrong_key()),
            _ => Ok(vault),
        }
    }
}

fn wrong_key() -> Failure {
    let detail = "the master key is not the one that this store's seeds are sealed with; put that one back, and change keys with `claimward rekey`";
    Failure::new(Code::NoMasterKey, detail)
}
