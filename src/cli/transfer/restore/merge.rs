//! Carries what the replaced store knows better into the restored one.

use std::collections::HashSet;

use tokio::{runtime::Handle, task::block_in_place};

use super::report::Report;
use crate::{
    claims::MAX_JWT_BYTES,
    cli::Error,
    clock,
    config::Config,
    model::{
        Account, ApiToken, AuthPolicy, AuthRecord, Ban, Change, Idempotency, Issuer, Lease, LegacyRoster, Login,
        MasterKeyRecord, NamedRole, ObservedJwt, RawRecord, Record, Share, Signing, SizeLimit, Version,
    },
    store::{RowName, Salvaged, Snapshot, Store, StoreError},
};

const BATCH: usize = 256;

pub struct Merge<'a> {
    pub report: Report,
    store: &'a Store,
    config: &'a Config,
    backup: &'a Snapshot,
    /// The replaced store went on from the backup, so where they differ it is the later.
    is_successor: bool,
    position: Version,
    /// The logins, issuers, roles, shares and tokens that the replaced store has, by kind and name.
    seen: HashSet<(String, String)>,
    changes: Vec<Change>,
}

impl<'a> Merge<'a> {
    pub fn new(store: &'a Store, config: &'a Config, backup: &'a Snapshot) -> Result<Self, Error> {
        let report = Report { backup_ends: backup.span()?.map(|(_, last)| last), ..Report::default() };
        let (seen, changes) = Default::default();
        Ok(Self { report, store, config, backup, is_successor: false, position: 0, seen, changes })
    }

    pub fn take_from(&mut self, replaced: &Snapshot) -> Result<(), Error> {
        // Whatever cannot be read of it counts as no evidence, and the report says so.
        let (place, span) = (replaced.log_position().ok(), replaced.span().ok().flatten());
        self.is_successor =
            place.as_ref().zip(self.backup.log_position().ok()).is_some_and(|(own, backup)| own.includes(&backup));
        self.position = place.map_or(0, |place| place.holds.version);
        let is_whole = replaced.salvage(|found| self.take(found))?;
        if !is_whole {
            self.report.unreadable = Some("some of its pages are damaged".into());
        } else if self.is_successor {
            // A deleted one is remembered for a day only.
            self.delete_unseen::<Login>()?;
            self.delete_unseen::<Issuer>()?;
            self.delete_unseen::<Share>()?;
            self.delete_unseen::<NamedRole>()?;
            self.delete_unseen::<ApiToken>()?;
        }
        self.report.evidence =
            span.filter(|_| is_whole).map(|(first, last)| ((!self.is_successor).then_some(first), last));
        self.write()
    }

    fn take(&mut self, found: Salvaged) -> Result<(), Error> {
        match found {
            Salvaged::Account(account) => self.take_account(*account)?,
            Salvaged::Record(record) if record.kind == Ban::KIND => self.take_ban(&record)?,
            Salvaged::Record(record) => {
                if !self.take_if_auth_record(&record.kind, &record.id, Some(&record))? {
                    self.take_record(record)?;
                }
            }
            Salvaged::Damaged { row, served } => {
                match &row {
                    RowName::Account { cluster, .. } => self.take_jwt(cluster, served.as_deref())?,
                    RowName::Record { kind, id } => _ = self.take_if_auth_record(kind, id, None)?,
                }
                self.report.damaged.push(row);
            }
        }
        if self.changes.len() >= BATCH { self.write() } else { Ok(()) }
    }

    /// Its later claims are kept too, since an edit can take access away, and the servers have them anyway.
    fn take_account(&mut self, mut theirs: Account) -> Result<(), Error> {
        if self.report.has_other_master_key {
            theirs.overlay.own_keys.iter_mut().for_each(|own| own.seed = None);
        }
        let ours = sound(self.store.account(&theirs.cluster, theirs.key))?.map(|found| found.value);
        let merged = ours.clone().map_or_else(|| Ok(theirs.clone()), |ours| ours.merged(theirs.clone()))?;
        self.keep(ours, merged, &[])
    }

    /// All that is left of a damaged record.
    fn take_jwt(&mut self, cluster: &str, served: Option<&str>) -> Result<(), Error> {
        let (Some(found), Some(signing)) =
            (served.and_then(|jwt| ObservedJwt::read(jwt).ok()), signing(self.config, cluster))
        else {
            return Ok(());
        };
        if !found.issuer().is_some_and(|issuer| signing.operator.trusts(issuer)) {
            return Ok(());
        }
        let ours = sound(self.store.account(cluster, found.key))?.map(|found| found.value);
        let mut account = ours.clone().map_or_else(|| found.to_account(cluster, &signing), Ok)?;
        account.adopt(&found, clock::now())?;
        self.keep(ours, account, &[found])
    }

    fn keep(&mut self, before: Option<Account>, mut account: Account, outdated: &[ObservedJwt]) -> Result<(), Error> {
        if before.as_ref() == Some(&account) {
            return Ok(());
        }
        if let Some(signing) = signing(self.config, &account.cluster) {
            let signed = account.render(&signing, SizeLimit::Full).and_then(|()| account.supersede(outdated, &signing));
            signed.map_err(|failure| format!("nothing was restored, as account {} fails: {failure}", account.key))?;
        }
        self.report.note_account(before.as_ref(), &account)?;
        self.changes.push(Change::Account(account.into()));
        Ok(())
    }

    /// False for a record of another kind.
    fn take_if_auth_record(&mut self, kind: &str, name: &str, theirs: Option<&RawRecord>) -> Result<bool, Error> {
        match kind {
            Login::KIND => self.take_auth_record::<Login>(name, theirs)?,
            Issuer::KIND => self.take_auth_record::<Issuer>(name, theirs)?,
            Share::KIND => self.take_auth_record::<Share>(name, theirs)?,
            NamedRole::KIND => self.take_auth_record::<NamedRole>(name, theirs)?,
            ApiToken::KIND => self.take_auth_record::<ApiToken>(name, theirs)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// One that cannot be read may have been changed, and so goes like one that has been deleted.
    fn take_auth_record<T: AuthPolicy>(&mut self, name: &str, theirs: Option<&RawRecord>) -> Result<(), Error> {
        self.seen.insert((T::KIND.to_owned(), name.to_owned()));
        let theirs: Option<AuthRecord<T>> = theirs.and_then(|record| serde_json::from_str(&record.body).ok());
        let ours = sound(self.store.record::<AuthRecord<T>>(name))?.map(|found| found.value);
        let Some((restored, outcome)) = AuthRecord::restored(ours, theirs, clock::now()) else { return Ok(()) };
        self.report.auth_records.push((outcome, format!("{} {name}", T::KIND)));
        self.changes.push(Change::Record(RawRecord::of(name, &restored)?));
        Ok(())
    }

    fn take_ban(&mut self, theirs: &RawRecord) -> Result<(), Error> {
        let ours = sound(self.store.record::<AuthRecord<Ban>>(&theirs.id))?.map(|found| found.value);
        if let Some((restored, outcome)) = AuthRecord::restored_ban(ours, serde_json::from_str(&theirs.body)?) {
            self.report.auth_records.push((outcome, format!("ban {}", theirs.id)));
            self.changes.push(Change::Record(RawRecord::of(&theirs.id, &restored)?));
        }
        Ok(())
    }

    fn delete_unseen<T: AuthPolicy>(&mut self) -> Result<(), Error> {
        let mut after = String::new();
        while let page @ [.., (last, _)] = &self.store.page::<AuthRecord<T>>(&after, BATCH as u32)?[..] {
            for (name, _) in page
                .iter()
                .filter(|(name, _)| !self.seen.contains(&(T::KIND.to_owned(), name.clone())))
                .collect::<Vec<_>>()
            {
                self.take_auth_record::<T>(name, None)?;
            }
            after.clone_from(last);
        }
        Ok(())
    }

    /// Issued users, external ids, the servers that have to confirm, and how far a rotation or a move has come.
    fn take_record(&mut self, theirs: RawRecord) -> Result<(), Error> {
        let name = RowName::Record { kind: theirs.kind.clone(), id: theirs.id.clone() };
        let is_wanted = match sound(self.store.change_named(&name))? {
            // It may be sealed with another key, and is only an answer to repeat.
            _ if theirs.kind == Idempotency::KIND => false,
            Some((_, Change::Record(ours))) if ours.body == theirs.body => false,
            Some(_) if theirs.kind == MasterKeyRecord::KIND => {
                self.report.has_other_master_key = true;
                false
            }
            Some(_) => self.is_successor || [Lease::KIND, LegacyRoster::KIND].contains(&theirs.kind.as_str()),
            None => true,
        };
        self.changes.extend(is_wanted.then_some(Change::Record(theirs)));
        Ok(())
    }

    fn write(&mut self) -> Result<(), Error> {
        let written = self.store.overwrite(std::mem::take(&mut self.changes), self.position);
        Ok(block_in_place(|| Handle::current().block_on(written))?)
    }
}

/// Delivery signs again what a server turns out not to trust.
fn signing<'a>(config: &'a Config, cluster: &str) -> Option<Signing<'a>> {
    let cluster = config.clusters.get(cluster)?;
    Some(Signing {
        operator: cluster.operator.as_ref()?,
        seed: cluster.seed.clone(),
        retired: Vec::new(),
        trusted_by_servers: None,
        max_bytes: MAX_JWT_BYTES,
        now: clock::now(),
    })
}

/// A row that is damaged in the backup is replaced like a missing one.
fn sound<T>(found: Result<Option<T>, StoreError>) -> Result<Option<T>, StoreError> {
    if matches!(found, Err(StoreError::Damaged(_))) { Ok(None) } else { found }
}
