//! When each account was last looked up. An answer can be applied after a push that was sent later, and undo it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    mem,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::claims::AccountKey;

/// A server gives up on a lookup after 1.9 s.
const IN_FLIGHT: Duration = Duration::from_secs(2);

/// Past this many accounts in one period, every account counts as just looked up.
const MAX_ACCOUNTS: usize = 50_000;

pub struct Recent {
    periods: Mutex<Periods>,
    /// A hash takes a seventh of a key's room. It is keyed, so nobody can make two accounts share one.
    hasher: RandomState,
}

/// Two periods of `IN_FLIGHT` each, so that old entries go in one piece.
struct Periods {
    current: HashMap<u64, Instant>,
    previous: HashMap<u64, Instant>,
    current_since: Instant,
    /// The latest lookup whose account is not known.
    untracked: Option<Instant>,
}

impl Recent {
    /// `restarted` says that an earlier process may have answered lookups until now.
    pub fn new(now: Instant, restarted: bool) -> Self {
        let untracked = restarted.then_some(now);
        let periods = Periods { current: HashMap::new(), previous: HashMap::new(), current_since: now, untracked };
        Self { periods: Mutex::new(periods), hasher: RandomState::new() }
    }

    pub fn note(&self, key: AccountKey, now: Instant) {
        let key = self.hasher.hash_one(key);
        let mut periods = self.periods.lock();
        if now >= periods.current_since + IN_FLIGHT {
            let Periods { current, previous, .. } = &mut *periods;
            mem::swap(current, previous);
            current.clear();
            periods.current_since = now;
        }
        if periods.current.len() < MAX_ACCOUNTS {
            periods.current.insert(key, now);
        } else {
            periods.untracked = Some(now);
        }
    }

    pub fn has(&self, key: AccountKey) -> bool {
        let (key, periods) = (self.hasher.hash_one(key), self.periods.lock());
        periods.current.contains_key(&key) || periods.previous.contains_key(&key)
    }

    pub fn settled_at(&self, keys: impl IntoIterator<Item = AccountKey>, now: Instant) -> Option<Instant> {
        let periods = self.periods.lock();
        let latest = |key| periods.current.get(&key).or(periods.previous.get(&key)).copied().max(periods.untracked);
        keys.into_iter()
            .map(|key| self.hasher.hash_one(key))
            .filter_map(latest)
            .max()
            .map(|time| time + IN_FLIGHT)
            .filter(|&time| time > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::AccountSeed;

    #[test]
    fn a_lookup_is_remembered_for_as_long_as_it_can_land() {
        let [asked, other, never] = [(); 3].map(|()| AccountSeed::generate().public());
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let recent = Recent::new(start, false);
        recent.note(asked, at(1900));
        recent.note(other, at(2100));
        assert_eq!(recent.settled_at([asked], at(3800)), Some(at(3900)));
        assert_eq!(recent.settled_at([asked, other], at(3800)), Some(at(4100)));
        assert_eq!(recent.settled_at([asked], at(3900)), None);
        assert_eq!(recent.settled_at([never], at(2100)), None);
        assert_eq!(Recent::new(start, true).settled_at([never], at(100)), Some(at(2000)));
    }
}
