//! Keeps accounts apart in an nsc store.
//!
//! nsc writes a pulled JWT to `accounts/NAME/NAME.jwt`, whichever account was there before. Names need not be unique
//! here, so a pull leaves out an account that could replace another. A `full` resolver answers pulls by itself, so
//! beside one a taken name is refused instead.

use std::collections::{BTreeSet, HashMap};

use icu_normalizer::uts46::Uts46MapperBorrowed;
use sha2::{Digest, Sha256};
use tracing::warn;

use crate::{
    claims::{AccountKey, text::quote},
    clock,
    delivery::Cluster,
    model::{Account, Code, Failure, Lifecycle, PROVISIONAL, State, Version, check_account_name},
    store::Store,
};

const PAGE: u32 = 256;

/// Finds accounts by their folder in an nsc store. A cluster's index is built when it is first needed.
pub struct NameIndex {
    store: Store,
    clusters: tokio::sync::Mutex<HashMap<String, Index>>,
}

/// Of the accounts that want one folder, it goes to the one with the highest rank, or in a tie to none.
#[derive(PartialEq, PartialOrd)]
enum Rank {
    DeletedOrPending,
    Tenant,
    Protected,
    System,
}

impl NameIndex {
    pub fn new(store: Store) -> Self {
        Self { store, clusters: Default::default() }
    }

    /// Reads the accounts that have changed since the last call.
    pub async fn refresh(&self, cluster: &str) -> Result<(), Failure> {
        self.clusters.lock().await.entry(cluster.to_owned()).or_default().refresh(&self.store, cluster).await
    }

    /// Whether nsc may be given the account, as of the last refresh.
    pub async fn check_pull(&self, cluster: &Cluster, account: &Account) -> Result<(), Failure> {
        let (name, rank) = (&account.served.name, Rank::of(cluster, account));
        check_account_name(name)?;
        let rival = self.find(cluster, account.key, name, |other| Rank::of(cluster, other) >= rank).await?;
        rival.map_or(Ok(()), |rival| Err(taken(name, &rival, "rename one of them")))
    }

    /// Refuses a name that a live account has, or one that is being created.
    pub async fn check_free(&self, cluster: &Cluster, key: AccountKey, name: &str) -> Result<(), Failure> {
        self.refresh(&cluster.name).await?;
        let holds_it = |other: &Account| match other.overlay.lifecycle {
            Lifecycle::Pending { until } => clock::now() < until,
            _ => other.state() != State::Deleted,
        };
        match self.find(cluster, key, name, holds_it).await? {
            None => Ok(()),
            Some(rival) if rival.state() == State::Pending => {
                Err(Failure::new(Code::Overloaded, "another account of this name is being created; try again"))
            }
            Some(rival) => Err(taken(name, &rival, "beside a `full` resolver each account needs a name of its own")),
        }
    }

    async fn find(
        &self,
        cluster: &Cluster,
        except: AccountKey,
        name: &str,
        wanted: impl Fn(&Account) -> bool,
    ) -> Result<Option<Account>, Failure> {
        let Some(folder) = Folder::of(name) else { return Ok(None) };
        let clusters = self.clusters.lock().await;
        let Some(index) = clusters.get(&cluster.name) else { return Ok(None) };
        for key in index.keys_in(folder).filter(|&key| key != except) {
            let other = self.store.account(&cluster.name, key)?.map(|found| found.value);
            if let Some(other) = other.filter(|other| Folder::of(&other.served.name) == Some(folder) && wanted(other)) {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }
}

/// Refuses a name with which a tenant would take another account's folder.
pub fn check_apart(name: &str, other: &Account) -> Result<(), Failure> {
    match Folder::of(name) {
        Some(folder) if Folder::of(&other.served.name) == Some(folder) => Err(taken(name, other, "choose another")),
        _ => Ok(()),
    }
}

/// The id of the record by which a name is claimed. Names that share a folder share it.
pub fn claim_id(cluster: &str, name: &str) -> Option<String> {
    Folder::of(name).map(|Folder(digest)| format!("{cluster} {}", data_encoding::HEXLOWER.encode(&digest)))
}

fn taken(name: &str, rival: &Account, remedy: &str) -> Failure {
    let detail = format!(
        "the name {} would replace account {} in an nsc store at the next pull; {remedy}",
        quote(name),
        rival.key
    );
    Failure::new(Code::NameTaken, detail)
}

impl Rank {
    fn of(cluster: &Cluster, account: &Account) -> Self {
        match account.state() {
            _ if cluster.is_system_account(account.key) => Self::System,
            _ if cluster.is_protected(account.key) => Self::Protected,
            State::Active | State::Suspended => Self::Tenant,
            State::Deleted | State::Pending => Self::DeletedOrPending,
        }
    }
}

#[derive(Default)]
struct Index {
    read_through: Option<Version>,
    folders: HashMap<AccountKey, Folder>,
    /// An entry's key is never `None`. That value only serves as the start of a range.
    keys: BTreeSet<(Folder, Option<AccountKey>)>,
    /// Tried again at each refresh, so that one damaged record does not stop all others.
    unreadable: BTreeSet<AccountKey>,
}

impl Index {
    async fn refresh(&mut self, store: &Store, cluster: &str) -> Result<(), Failure> {
        for key in std::mem::take(&mut self.unreadable) {
            self.read(store, cluster, key).ok();
        }
        loop {
            let changed = store.changed_after(cluster, self.read_through.unwrap_or(PROVISIONAL - 1), PAGE).await?;
            for account in &changed {
                if let Err(error) = self.read(store, cluster, account.value) {
                    warn!(cluster, account = %account.value, %error, "an account's name cannot be read");
                }
                self.read_through = Some(account.version);
            }
            if changed.len() < PAGE as usize {
                return Ok(());
            }
        }
    }

    fn read(&mut self, store: &Store, cluster: &str, key: AccountKey) -> Result<(), Failure> {
        if let Some(before) = self.folders.remove(&key) {
            self.keys.remove(&(before, Some(key)));
        }
        let account = store.account(cluster, key).inspect_err(|_| _ = self.unreadable.insert(key))?;
        if let Some(folder) = account.and_then(|account| Folder::of(&account.value.served.name)) {
            self.folders.insert(key, folder);
            self.keys.insert((folder, Some(key)));
        }
        Ok(())
    }

    fn keys_in(&self, folder: Folder) -> impl Iterator<Item = AccountKey> {
        self.keys.range((folder, None)..).take_while(move |(found, _)| *found == folder).filter_map(|(_, key)| *key)
    }
}

/// A digest that is the same for names that some disk takes for the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Folder([u8; 32]);

impl Folder {
    /// nsc stores no account without a name.
    fn of(name: &str) -> Option<Self> {
        let digest =
            |folded: &str| (!name.is_empty()).then(|| Self(Sha256::digest(folded.trim_end_matches(['.', ' '])).into()));
        if name.is_ascii() {
            return digest(&name.to_ascii_lowercase());
        }
        // macOS ignores case, Unicode's forms and invisible characters. Windows ignores case, and dots and spaces at
        // the end. UTS 46 is Unicode's caseless form, but it keeps ß, ς and the joiners, so those are dealt with first.
        let cased = name.to_lowercase().to_uppercase().replace(['\u{200C}', '\u{200D}'], "");
        digest(&Uts46MapperBorrowed::new().map_normalize(cased.chars()).collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ascii_name_is_folded_as_any_other() {
        for character in (0..128).map(char::from) {
            let name = format!("a{character}");
            assert!(Folder::of(&name) == Folder::of(&format!("\u{200D}{name}")), "{name:?}");
        }
    }

    #[test]
    fn names_share_a_folder_if_some_disk_takes_them_for_the_same() {
        for (one, other) in [
            ("SYS", "sys"),
            ("SYS", "\u{17F}ys"),
            ("SYS", "S\u{200D}YS"),
            ("SYS", "SYS. "),
            ("café", "CAFE\u{301}"),
            ("straße", "STRA\u{1E9E}E"),
            ("οδος", "ΟΔΟΣ"),
        ] {
            assert_eq!(Folder::of(one), Folder::of(other), "{one} {other}");
        }
        for (one, other) in
            [("cafe", "café"), ("a b", "a_b"), ("a:1", "a+1"), ("a.b", "ab"), ("東京", "京都"), ("🍎", "🍐")]
        {
            assert_ne!(Folder::of(one), Folder::of(other), "{one} {other}");
        }
        assert_eq!(Folder::of(""), None);
    }
}
