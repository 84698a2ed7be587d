//! The audit trail's entries: who did what, when, and how it ended.

use serde::{Deserialize, Serialize};

use crate::claims::{AccountRef, UnixTime};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AuditEntry {
    pub time: UnixTime,
    pub actor: String,
    pub action: String,
    pub account: Option<AccountRef>,
    pub cluster: Option<String>,
    pub outcome: String,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Push,
    Create,
    Patch,
    ReplaceClaims,
    IssueUser,
    Revoke,
    Lift,
    Suspend,
    Resume,
    Delete,
    Purge,
    Move,
    ForgetServer,
    Preload,
    Adopt,
    Rotate,
    Repair,
    TearDown,
    Rekey,
    Reseed,
    Restore,
    PutLogin,
    DeleteLogin,
    PutIssuer,
    DeleteIssuer,
    PutRole,
    DeleteRole,
    PutShare,
    DeleteShare,
    RotateKey,
    RetireKey,
    ReissueUser,
    DropRevocations,
    PutBan,
    DeleteBan,
    Explain,
    PutToken,
    DeleteToken,
    Rollback,
    /// One that a tenant's token was refused, before it was looked at.
    Request,
}

impl Action {
    pub fn is_on_an_account(self) -> bool {
        !matches!(
            self,
            Self::Move
                | Self::Reseed
                | Self::ForgetServer
                | Self::PutLogin
                | Self::DeleteLogin
                | Self::PutIssuer
                | Self::DeleteIssuer
                | Self::PutBan
                | Self::DeleteBan
                | Self::PutToken
                | Self::DeleteToken
        )
    }

    /// Whether its `If-Match` is about the account's ETag.
    pub fn has_the_accounts_etag(self) -> bool {
        use Action::*;
        let on_claims = matches!(self, Push | Patch | ReplaceClaims | Rollback | RotateKey | IssueUser | Revoke | Lift);
        on_claims || matches!(self, Suspend | Resume | Delete | Purge)
    }

    pub fn has_no_etag(self) -> bool {
        matches!(self, Self::Create | Self::Move | Self::ForgetServer | Self::Reseed)
    }

    /// The names of those whose entries a tenant sees. The others can tell of another account.
    pub fn shown_to_tenants() -> Vec<String> {
        use Action::*;
        let on_users = [IssueUser, ReissueUser, Revoke, Lift, Suspend, Resume];
        on_users.into_iter().chain([PutLogin, DeleteLogin, PutRole, DeleteRole, Explain]).map(wire_name).collect()
    }
}

impl AuditEntry {
    /// The actor of what claimward does on its own. No token can have this name.
    pub const OWN_ACTOR: &str = "claimward";

    /// The actor of pushes that came over NATS.
    pub const NATS_ACTOR: &str = "$SYS";

    pub fn new(time: UnixTime, actor: &str, action: Action) -> Self {
        let (actor, action) = (actor.to_owned(), wire_name(action));
        Self { time, actor, action, account: None, cluster: None, outcome: "stored".into(), detail: String::new() }
    }

    pub fn own(time: UnixTime, action: Action) -> Self {
        Self::new(time, Self::OWN_ACTOR, action)
    }

    pub fn on(self, cluster: &str, account: Option<AccountRef>) -> Self {
        Self { cluster: Some(cluster.to_owned()), account, ..self }
    }

    pub fn outcome(self, outcome: impl Into<String>) -> Self {
        Self { outcome: outcome.into(), ..self }
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }
}

/// The name that serde gives a unit variant, so that it is written down once.
pub(super) fn wire_name(variant: impl Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(serde_json::Value::String(name)) => name,
        _ => unreachable!("unit variants serialize as strings"),
    }
}
