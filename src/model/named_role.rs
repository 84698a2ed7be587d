//! A role of an account in nats.conf. With an operator, a role is part of its account's record instead.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{AuthPolicy, CalloutPolicy, Search};
use crate::claims::{AccountRef, Privileges};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NamedRole {
    pub cluster: String,
    pub account: AccountRef,
    pub privileges: Privileges,
}

impl NamedRole {
    /// None of the three has a space. With an empty `name` it is what all ids of the account's roles begin with.
    pub fn id(cluster: &str, account: AccountRef, name: &str) -> String {
        format!("{cluster} {account} {name}")
    }

    pub fn name_in(id: &str) -> &str {
        id.rsplit(' ').next().unwrap_or_default()
    }
}

impl AuthPolicy for NamedRole {
    const KIND: &str = "role";

    fn accounts(&self) -> BTreeSet<(String, AccountRef)> {
        [(self.cluster.clone(), self.account)].into()
    }

    fn owner(&self) -> Option<AccountRef> {
        Some(self.account)
    }
}

impl CalloutPolicy for NamedRole {
    fn search(id: &str, _: Option<&Self>) -> Option<Search> {
        Some(Search::Role(Self::name_in(id).to_owned()))
    }
}
