//! Shares: the record that says which one a name stands for, and its halves in the two accounts.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Account, AuthPolicy, Code, Failure, Version};
use crate::claims::{AccountClaims, AccountKey, AccountRef, ClaimError, ShareHalf, ShareHalves, ShareTerms};

const MAX_SHARES: usize = 1000;

/// In its record, `ending` has the accounts that may have another half of this name, or have not delivered theirs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub cluster: String,
    pub terms: ShareTerms,
    /// It is new each time that the share is made.
    pub signer: AccountKey,
}

impl Share {
    pub fn of(cluster: &str, half: &ShareHalf) -> Self {
        Self { cluster: cluster.to_owned(), terms: half.terms.clone(), signer: half.signer }
    }

    pub fn is_in(&self, account: &Account, name: &str) -> bool {
        account.overlay.shares.halves.get(name).is_some_and(|half| *self == Self::of(&account.cluster, half))
    }
}

impl AuthPolicy for Share {
    const KIND: &str = "share";

    fn accounts(&self) -> BTreeSet<(String, AccountRef)> {
        [self.terms.from, self.terms.to].map(|key| (self.cluster.clone(), key.into())).into()
    }

    fn owner(&self) -> Option<AccountRef> {
        None
    }
}

impl Account {
    pub fn add_share(&mut self, name: &str, half: &ShareHalf) -> Result<(), Failure> {
        let broken = self.broken_shares()?;
        self.overlay.shares.halves.remove(name);
        if self.overlay.shares.halves.len() >= MAX_SHARES {
            return Err(Failure::new(Code::TooLarge, format!("an account may have {MAX_SHARES} shares")));
        }
        self.overlay.shares.halves.insert(name.to_owned(), half.clone());
        self.refuse_broken_shares(|other| other == name || !broken.contains_key(other))
    }

    /// Removes the half of this name, unless it belongs to the share that the record has at `version`.
    pub fn drop_other_share(&mut self, name: &str, wanted: Option<&Share>, version: Version) {
        if !wanted.is_some_and(|share| share.is_in(self, name)) {
            self.overlay.shares.halves.remove(name);
            self.overlay.shares.as_of = self.overlay.shares.as_of.max(version);
        }
    }

    /// Refuses claims that leave no room for one of the shares that `counts`.
    pub fn refuse_broken_shares(&self, counts: impl Fn(&str) -> bool) -> Result<(), Failure> {
        let Some((name, problem)) = self.broken_shares()?.into_iter().find(|(name, _)| counts(name)) else {
            return Ok(());
        };
        Err(Failure::new(
            Code::ShareConflict,
            format!("share {name} would not fit into account {}: {problem}", self.key),
        ))
    }

    /// The shares that are left out of the served claims, and why. Only an adoption brings claims that clash with one.
    pub fn broken_shares(&self) -> Result<BTreeMap<String, ClaimError>, Failure> {
        Ok(if self.overlay.shares.halves.is_empty() {
            BTreeMap::new()
        } else {
            self.add_shares_to(&mut self.source_claims()?)
        })
    }

    /// A share that does not fit is left out, as it must not stand in the way of a revocation.
    pub(super) fn add_shares_to(&self, claims: &mut AccountClaims) -> BTreeMap<String, ClaimError> {
        claims.remove_shares();
        let (halves, mut broken) = (Vec::from_iter(&self.overlay.shares.halves), BTreeMap::new());
        // Halving finds the few that do not fit, without a check of all the claims for each.
        let mut untried = vec![&halves[..]];
        while let Some(some) = untried.pop() {
            match (some, (!some.is_empty()).then(|| claims.with_shares(some))) {
                (_, None) => {}
                (_, Some(Ok(with_them))) => *claims = with_them,
                ([(name, _)], Some(Err(problem))) => drop(broken.insert((*name).clone(), problem)),
                _ => untried.extend([&some[some.len() / 2..], &some[..some.len() / 2]]),
            }
        }
        broken
    }

    pub(super) fn replace_shares(&mut self, halves: ShareHalves) {
        let shares = &mut self.overlay.shares;
        let differing =
            shares.halves.keys().chain(halves.keys()).filter(|name| shares.halves.get(*name) != halves.get(*name));
        shares.unchecked.extend(differing.cloned());
        shares.halves = halves;
    }

    /// Takes over the shares of a JWT that a claimward has signed. A lock-out has no imports, so those stay.
    pub(super) fn take_shares(&mut self, claims: &AccountClaims) {
        let mut halves = claims.shares();
        halves.retain(|name, half| {
            let own_side = if half.token.is_some() { half.terms.to } else { half.terms.from };
            own_side == self.key && super::check_auth_name(name).is_ok() && half.terms.check().is_ok()
        });
        let imported =
            self.overlay.shares.halves.iter().filter(|(_, half)| half.token.is_some() && claims.is_locked_out());
        halves.extend(imported.map(|(name, half)| (name.clone(), half.clone())));
        self.replace_shares(halves);
    }
}
