//! Which accounts a rotation need not mark as undelivered. Marking and confirming one costs more than signing it.
//!
//! Under URL resolvers, an account that no server has loaded is delivered by being stored. But a server may have looked
//! it up just before. So it stays under watch until a list that was asked for after that lookup's time lacks it too.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{claims::AccountKey, model::Account};

const LIST_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Unloaded {
    /// What the servers have loaded. `None` while that does not settle what they hold.
    loaded: Option<Arc<HashSet<AccountKey>>>,
    listed_at: Option<Instant>,
    /// Each batch, with the time after which no server can apply its earlier JWTs.
    watched: Vec<(Instant, Vec<AccountKey>)>,
}

impl Unloaded {
    pub fn wants_list(&self, now: Instant) -> bool {
        self.listed_at.is_none_or(|time| now >= time + LIST_EVERY)
    }

    /// Which accounts need no mark, by the present list. A server applies an importer's JWT only after further lookups,
    /// which have no bound.
    pub fn coverage(&self) -> impl Fn(&Account) -> bool + use<> {
        let loaded = self.loaded.clone();
        move |account| {
            account.imports.is_empty() && loaded.as_ref().is_some_and(|loaded| !loaded.contains(&account.key))
        }
    }

    /// For accounts that were just stored without a mark.
    pub fn watch(&mut self, keys: Vec<AccountKey>, settled_at: Instant) {
        if !keys.is_empty() {
            self.watched.push((settled_at, keys));
        }
    }

    /// From when a list would end the watch. `None` if nothing is watched.
    pub fn settled_at(&self) -> Option<Instant> {
        self.watched.iter().map(|(time, _)| *time).max()
    }

    /// The accounts that have to be marked before [`Self::note_list`].
    pub fn to_mark(&self, loaded: Option<&HashSet<AccountKey>>) -> Vec<AccountKey> {
        let watched = self.watched.iter().flat_map(|(_, keys)| keys);
        watched.filter(|key| loaded.is_none_or(|loaded| loaded.contains(key))).copied().collect()
    }

    pub fn note_list(&mut self, loaded: Option<HashSet<AccountKey>>, asked_at: Instant) {
        self.watched.retain_mut(|(settled_at, keys)| {
            keys.retain(|key| loaded.as_ref().is_some_and(|loaded| !loaded.contains(key)));
            asked_at < *settled_at && !keys.is_empty()
        });
        (self.loaded, self.listed_at) = (loaded.map(Arc::new), Some(asked_at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{claims::AccountSeed, model::Source, nats::LOOKUP_WINDOW};

    #[test]
    fn only_a_list_that_lacks_an_account_without_imports_covers_it() {
        let account = || Account::new(AccountSeed::generate().public(), "main", false, Source::pushed("a.b.c"));
        let (idle, loaded, mut importer, mut unloaded) = (account(), account(), account(), Unloaded::default());
        importer.imports.insert(idle.key);
        assert!(!unloaded.coverage()(&idle));

        unloaded.note_list(Some([loaded.key].into()), Instant::now());
        assert_eq!([&idle, &loaded, &importer].map(unloaded.coverage()), [true, false, false]);

        unloaded.note_list(None, Instant::now());
        assert!(!unloaded.coverage()(&idle));
    }

    #[test]
    fn an_account_is_marked_if_a_server_loads_it_before_its_lookups_have_settled() {
        let ([early, late, never], start) = ([(); 3].map(|()| AccountSeed::generate().public()), Instant::now());
        let mut unloaded = Unloaded::default();
        unloaded.watch(vec![early, late, never], start + LOOKUP_WINDOW);
        assert_eq!(unloaded.to_mark(None), [early, late, never]);

        for (loaded, asked_at, marked, is_watching) in [
            (vec![early], start + LOOKUP_WINDOW / 2, vec![early], true),
            (vec![early, late], start + LOOKUP_WINDOW, vec![late], false),
            (vec![early, late, never], start + LOOKUP_WINDOW * 2, vec![], false),
        ] {
            let loaded = HashSet::from_iter(loaded);
            assert_eq!(unloaded.to_mark(Some(&loaded)), marked);
            unloaded.note_list(Some(loaded), asked_at);
            assert_eq!(unloaded.settled_at().is_some(), is_watching);
        }
    }
}
