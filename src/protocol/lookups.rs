//! When each account was last looked up. An answer can be applied after a push that was sent later, and undo it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    mem,
};

use tokio::time::Instant;

use crate::{claims::AccountKey, nats::LOOKUP_WINDOW};

/// Past this many accounts in one period, every account counts as just looked up.
const MAX_ACCOUNTS: usize = 50_000;

/// Two periods of `LOOKUP_WINDOW` each, so that old entries go in one piece.
pub struct RecentLookups {
    /// A hash takes a seventh of a key's room. It is keyed, so nobody can make two accounts share one.
    hasher: RandomState,
    current: HashMap<u64, Instant>,
    previous: HashMap<u64, Instant>,
    current_since: Instant,
    /// The latest lookup whose account is not known.
    untracked: Option<Instant>,
}

impl RecentLookups {
    /// `restarted` says that an earlier process may have answered lookups until now.
    pub fn new(now: Instant, restarted: bool) -> Self {
        let (current, previous) = Default::default();
        Self { hasher: RandomState::new(), current, previous, current_since: now, untracked: restarted.then_some(now) }
    }

    pub fn note(&mut self, key: AccountKey, now: Instant) {
        if now >= self.current_since + LOOKUP_WINDOW {
            mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
            self.current_since = now;
        }
        if self.current.len() < MAX_ACCOUNTS {
            self.current.insert(self.hasher.hash_one(key), now);
        } else {
            self.untracked = Some(now);
        }
    }

    pub fn has(&self, key: AccountKey) -> bool {
        self.latest(key).is_some()
    }

    /// When no lookup so far of any of these accounts can still be applied, if that is yet to come.
    pub fn settled_at(&self, keys: impl IntoIterator<Item = AccountKey>, now: Instant) -> Option<Instant> {
        let latest = keys.into_iter().filter_map(|key| self.latest(key).max(self.untracked)).max();
        latest.map(|time| time + LOOKUP_WINDOW).filter(|&time| time > now)
    }

    fn latest(&self, key: AccountKey) -> Option<Instant> {
        let key = self.hasher.hash_one(key);
        self.current.get(&key).or(self.previous.get(&key)).copied()
    }
}

/// Until when a server may still apply an older generation that it has looked up here.
///
/// Lookups from now on serve the new generation, so only earlier ones count. But a server applies a JWT only after it
/// has fetched each account that it imports from, and those lookups may go on. Each counts once, or a client that keeps
/// asking for one of them would hold up every write.
#[derive(Default)]
pub struct LookupRace {
    until: Option<Instant>,
    /// The accounts that it imports from, until a lookup of each has been counted.
    uncounted: Vec<AccountKey>,
}

impl LookupRace {
    /// To be made once the store serves the new generation.
    pub fn new(recent: &RecentLookups, account: AccountKey, imports: Vec<AccountKey>, now: Instant) -> Self {
        Self { until: recent.settled_at([account], now), uncounted: imports }
    }

    pub fn lasts_until(&mut self, recent: &RecentLookups, now: Instant) -> Option<Instant> {
        self.uncounted.retain(|&import| {
            let settled_at = recent.settled_at([import], now);
            self.until = self.until.max(settled_at);
            settled_at.is_none()
        });
        self.until.filter(|&time| time > now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::claims::AccountSeed;

    #[test]
    fn a_lookup_is_remembered_for_as_long_as_it_can_land() {
        let [asked, other, never] = [(); 3].map(|()| AccountSeed::generate().public());
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut recent = RecentLookups::new(start, false);
        recent.note(asked, at(1900));
        recent.note(other, at(2100));
        assert_eq!(recent.settled_at([asked], at(3800)), Some(at(3900)));
        assert_eq!(recent.settled_at([asked, other], at(3800)), Some(at(4100)));
        assert_eq!(recent.settled_at([asked], at(3900)), None);
        assert_eq!(recent.settled_at([never], at(2100)), None);
        assert_eq!(RecentLookups::new(start, true).settled_at([never], at(100)), Some(at(2000)));
    }
}
