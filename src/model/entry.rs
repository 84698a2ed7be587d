//! The entries of a replicated log. Each has a subject, and replaces the entry that had it before.

use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{Account, AuditEntry, Header, Idempotency, IssuedUser, Lease, Record, Version};
use crate::claims::{AccountKey, AccountRef, UnixTime};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    /// Random. By it a writer knows its own entry after a lost acknowledgement.
    pub id: String,
    /// The version that the writer expected the record to have.
    pub replaces: Option<Version>,
    pub change: Change,
    /// It travels with the change, so that another replica can put it into the trail if the writer dies.
    pub audit: Option<AuditEntry>,
    /// Those of further requests that share the change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_audit: Vec<AuditEntry>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// The first entry. Nothing replaces it, so a stream without it has been purged.
    Begin,
    /// The initial entries are complete.
    Open,
    /// Whoever has read their own barrier has read all that was written before it.
    Barrier {
        replica: String,
    },
    Account(Box<Account>),
    Record(RawRecord),
    /// One [`NotedAudit`], which has the entry's id.
    Audit {
        number: Option<i64>,
        entry: AuditEntry,
    },
    /// As many as the header allows.
    Audits(Vec<NotedAudit>),
    /// The audit entries up to this version are removed.
    Trim {
        through: Version,
    },
}

/// An audit entry as replicas pass it around.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NotedAudit {
    /// The same on every replica.
    pub id: String,
    /// An initial entry keeps its number. Any other gets one from its place in the log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<i64>,
    pub entry: AuditEntry,
}

/// A record of any kind, as the store has it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RawRecord {
    pub kind: String,
    pub id: String,
    pub owner: Option<AccountRef>,
    pub expires_at: Option<UnixTime>,
    pub unfinished: bool,
    pub body: String,
}

impl RawRecord {
    pub fn of<R: Record>(id: &str, record: &R) -> serde_json::Result<Self> {
        Ok(Self {
            kind: R::KIND.into(),
            id: id.into(),
            owner: record.owner(),
            expires_at: record.expires_at(),
            unfinished: record.is_unfinished(),
            body: serde_json::to_string(record)?,
        })
    }

    /// It leaves the log when it has expired. Every version of it does, so a replica that misses the last one is no
    /// worse off. One that missed a login's tombstone would keep the login.
    pub const REMOVABLE: &str = Idempotency::KIND;

    pub fn subject(kind: &str, id: &str) -> String {
        format!("record.{}.{}", subject_token(kind), subject_token(id))
    }
}

impl Entry {
    /// Every audit entry's subject starts with it.
    pub const AUDIT: &str = "audit";
    pub const OPEN: &str = "open";

    pub fn new(id: String, change: Change) -> Self {
        Self { id, replaces: None, change, audit: None, more_audit: Vec::new() }
    }

    /// Halves what does not fit into one entry. A single audit entry is not asked about.
    pub fn of_audits(noted: &[NotedAudit], header: &Header, fits: impl Fn(&Self) -> bool) -> Vec<Self> {
        let (mut entries, mut left) =
            (Vec::new(), Vec::from_iter(noted.chunks(header.audits_per_entry.get().into()).rev()));
        while let Some(some) = left.pop() {
            match Self::holding(some) {
                entry if some.len() == 1 || fits(&entry) => entries.push(entry),
                _ => left.extend([&some[some.len() / 2..], &some[..some.len() / 2]]),
            }
        }
        entries
    }

    /// The same audit entries always come to the same id.
    fn holding(noted: &[NotedAudit]) -> Self {
        if let [NotedAudit { id, number, entry }] = noted {
            return Self::new(id.clone(), Change::Audit { number: *number, entry: entry.clone() });
        }
        let ids = Vec::from_iter(noted.iter().map(|noted| noted.id.as_str())).join(" ");
        Self::new(HEXLOWER.encode(&Sha256::digest(ids)[..16]), Change::Audits(noted.to_vec()))
    }

    /// Each with an id that is the same on every replica.
    pub fn audit_entries(&self) -> impl Iterator<Item = (String, &AuditEntry)> {
        let more = self.more_audit.iter().enumerate().map(|(number, entry)| (format!("{}-{number}", self.id), entry));
        self.audit.iter().map(|entry| (self.id.clone(), entry)).chain(more)
    }

    /// As a log of this format has it. The readers of format 1 have no defaults for an account's fields.
    pub fn encode(&self, format: u32) -> serde_json::Result<Vec<u8>> {
        let (Change::Account(account), 1) = (&self.change, format) else { return serde_json::to_vec(self) };
        let mut entry = serde_json::to_value(self)?;
        let written = &mut entry["change"]["account"];
        written["explicit_cluster"] = json!(account.explicit_cluster);
        written["replaced_issued_at"] = json!(account.replaced_issued_at);
        written["overlay"] = json!(account.overlay);
        written["imports"] = json!(account.imports);
        written["served"]["expiry_generation"] = json!(account.served.expiry_generation);
        written["served"]["reservation"] = json!(account.served.reservation);
        serde_json::to_vec(&entry)
    }

    pub fn account_subject(cluster: &str, key: AccountKey) -> String {
        format!("account.{}.{key}", subject_token(cluster))
    }

    pub fn subject(&self) -> String {
        match &self.change {
            Change::Begin => "begin".into(),
            Change::Open => Self::OPEN.into(),
            Change::Barrier { replica } => format!("barrier.{}", subject_token(replica)),
            Change::Account(account) => Self::account_subject(&account.cluster, account.key),
            Change::Record(record) => RawRecord::subject(&record.kind, &record.id),
            Change::Audit { .. } | Change::Audits(_) => format!("{}.{}", Self::AUDIT, subject_token(&self.id)),
            Change::Trim { .. } => "trim".into(),
        }
    }
}

impl Change {
    pub fn is_record(&self) -> bool {
        matches!(self, Self::Account(_) | Self::Record(_))
    }

    pub fn is_lease(&self) -> bool {
        matches!(self, Self::Record(record) if record.kind == Lease::KIND)
    }

    /// When its user's JWTs end. The entry leaves the log `audit_retention` after that.
    pub fn user_expiry(&self) -> Option<UnixTime> {
        match self {
            Self::Record(record) if record.kind == IssuedUser::KIND => record.expires_at,
            _ => None,
        }
    }

    /// Whether another replica may have removed an earlier version of it from the log.
    pub fn may_be_pruned(&self) -> bool {
        !self.is_lasting() || matches!(self, Self::Record(record) if record.kind == IssuedUser::KIND)
    }

    /// Whether its subject has an entry for as long as the log is whole, or until its user is pruned.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::Record(record) => record.kind != RawRecord::REMOVABLE,
            other => matches!(other, Self::Open | Self::Account(_)),
        }
    }
}

/// One token of a subject, whatever the text. `~` keeps a digest apart from every plain text.
pub fn subject_token(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_');
    match is_plain && (1..=32).contains(&text.len()) {
        true => text.to_owned(),
        false => format!("~{}", HEXLOWER.encode(&Sha256::digest(text)[..16])),
    }
}
