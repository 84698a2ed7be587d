//! Remembers admitted connections for as long as they are open, where the servers' lists are not enough to end them.
//!
//! On older servers a connection can keep its subscriptions under another name: a second CONNECT with a user's own JWT
//! never reaches the callout, and after it only the connection's id leads from the login to it. And no server knows
//! the claims of a token, which decide whether an edit of its issuer concerns it.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tracing::warn;

use super::approvals::{Approval, Holder};
use crate::{
    claims::AccountRef,
    delivery::Clusters,
    model::{Failure, Selector},
};

const MAX_CONNECTIONS: usize = 1_000_000;

/// An account's connections are listed when it has twice as many notes as the last time, and this many more.
const SLACK: usize = 16;
const TIDY_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Admitted {
    notes: Mutex<Notes>,
    added: Notify,
}

#[derive(Default)]
struct Notes {
    by_location: BTreeMap<Location, Connections>,
    count: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Location {
    account: AccountRef,
    cluster: String,
    server: String,
}

#[derive(Default)]
struct Connections {
    by_id: BTreeMap<u64, Note>,
    open_when_listed: usize,
}

struct Note {
    holder: Arc<Holder>,
    at: Instant,
    /// By then the connection is in its account, or will never be.
    applied_by: Instant,
}

impl Admitted {
    /// False if too many are remembered.
    pub fn note(&self, approval: &Approval) -> bool {
        let mut notes = self.notes.lock();
        if notes.count >= MAX_CONNECTIONS {
            return false;
        }
        let location =
            Location { cluster: approval.cluster.clone(), server: approval.server.clone(), account: approval.account };
        let note = Note { holder: approval.holder.clone(), at: approval.at, applied_by: approval.until };
        let is_new = notes.by_location.entry(location).or_default().by_id.insert(approval.client, note).is_none();
        notes.count += usize::from(is_new);
        self.added.notify_one();
        true
    }

    pub fn found_by(&self, cluster: &str, selector: &Selector) -> Vec<Approval> {
        let notes = self.notes.lock();
        let locations = notes.by_location.iter().filter(|(at, _)| at.cluster == cluster && selector.covers(at.account));
        let all =
            locations.flat_map(|(at, connections)| connections.by_id.iter().map(move |(&id, note)| (at, id, note)));
        let approval = |(Location { cluster, server, account }, client, note): (&Location, u64, &Note)| Approval {
            at: note.at,
            until: note.applied_by,
            cluster: cluster.clone(),
            server: server.clone(),
            client,
            account: *account,
            holder: note.holder.clone(),
        };
        all.filter(|(_, _, note)| note.holder.is_found_by(&selector.search)).map(approval).collect()
    }

    /// Those of a server's connections that are remembered.
    pub fn holders_of(&self, cluster: &str, server: &str, clients: &[(AccountRef, u64)]) -> Vec<(u64, Arc<Holder>)> {
        let notes = self.notes.lock();
        let holder = |&(account, id): &(AccountRef, u64)| {
            let connections =
                notes.by_location.get(&Location { account, cluster: cluster.into(), server: server.into() })?;
            Some((id, connections.by_id.get(&id)?.holder.clone()))
        };
        clients.iter().filter_map(holder).collect()
    }

    /// For connections that are known to be closed.
    pub fn forget(&self, cluster: &str, server: &str, account: AccountRef, ids: &[u64]) {
        let (mut notes, location) =
            (self.notes.lock(), Location { account, cluster: cluster.into(), server: server.into() });
        let Some(connections) = notes.by_location.get_mut(&location) else { return };
        let removed = ids.iter().filter(|id| connections.by_id.remove(id).is_some()).count();
        connections.open_when_listed = connections.open_when_listed.min(connections.by_id.len());
        if connections.by_id.is_empty() {
            notes.by_location.remove(&location);
        }
        notes.count -= removed;
    }

    /// Drops the notes about servers that are gone, and returns the accounts on servers that are due for a listing, with their connections whose approval has been applied.
    fn due(&self, is_known: impl Fn(&Location) -> bool, now: Instant) -> Vec<(Location, Vec<u64>)> {
        let (mut notes, mut due) = (self.notes.lock(), Vec::new());
        notes.by_location.retain(|location, connections| {
            let applied = || connections.by_id.iter().filter(|(_, note)| note.applied_by < now).map(|(&id, _)| id);
            if !is_known(location) {
                // A new server may ask before it is in the roster.
                return applied().count() < connections.by_id.len();
            }
            if connections.by_id.len() >= 2 * connections.open_when_listed + SLACK {
                due.push((location.clone(), applied().collect()));
            }
            true
        });
        notes.count = notes.by_location.values().map(|connections| connections.by_id.len()).sum();
        due
    }

    fn note_listing(&self, location: &Location, open: usize) {
        self.notes
            .lock()
            .by_location
            .get_mut(location)
            .into_iter()
            .for_each(|connections| connections.open_when_listed = open);
    }

    /// Never returns.
    pub async fn keep_forgetting(&self, clusters: &Clusters) {
        let is_known = |location: &Location| {
            let deliverer = clusters.get(Some(&location.cluster));
            deliverer.is_ok_and(|it| {
                it.cluster.link.read(|link| link.usable().is_err() || link.roster.knows(&location.server))
            })
        };
        loop {
            if self.notes.lock().count == 0 {
                self.added.notified().await;
            }
            sleep(TIDY_EVERY).await;
            let mut failed = HashSet::new();
            for (location, ids) in self.due(is_known, Instant::now()) {
                if !failed.contains(&location.server)
                    && let Err(error) = self.forget_closed(clusters, &location, ids).await
                {
                    warn!(cluster = location.cluster, server = location.server, %error, "connections could not be listed");
                    failed.insert(location.server);
                }
            }
        }
    }

    async fn forget_closed(&self, clusters: &Clusters, location: &Location, applied: Vec<u64>) -> Result<(), Failure> {
        let session = clusters.get(Some(&location.cluster))?.cluster.session(Instant::now()).await?;
        let listed: HashSet<u64> =
            session.connections(&location.server, location.account).await?.iter().map(|it| it.id).collect();
        let (open, gone): (Vec<u64>, Vec<u64>) = applied.into_iter().partition(|id| listed.contains(id));
        // One that is not in its account has either closed or moved to another.
        session.kick_each(&location.server, gone.clone()).await?;
        self.forget(&location.cluster, &location.server, location.account, &gone);
        self.note_listing(location, open.len());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{claims::AccountSeed, model::Search};

    #[test]
    fn notes_are_found_by_login_and_go_with_their_connection_or_their_server() {
        let (admitted, account, at) =
            (Admitted::default(), AccountRef::from(AccountSeed::generate().public()), Instant::now());
        let (until, later) = (at + Duration::from_secs(4), at + Duration::from_secs(5));
        for client in 0..SLACK as u64 {
            let (identity, role) = (format!("login-{}", client % 8), (client == 3).then(|| "a".into()));
            let holder = Holder { identity, role, certificate_sha256: None, token: None }.into();
            let (cluster, server) = ("main".into(), "N1".into());
            assert!(admitted.note(&Approval { at, until, cluster, server, client, holder, account }));
        }
        let found = |cluster, search| admitted.found_by(cluster, &Selector::in_account(account, search));
        let ids = |search| Vec::from_iter(found("main", search).iter().map(|found| found.client));
        assert_eq!((ids(Search::Login("login-1".into())), ids(Search::All).len()), (vec![1, 9], SLACK));
        assert_eq!(ids(Search::Role("a".into())), [3]);
        assert!(found("other", Search::All).is_empty());

        assert!(admitted.due(|_| true, at)[0].1.is_empty(), "an approval may still be on its way");
        assert_eq!(admitted.due(|_| true, later)[0].1.len(), SLACK);
        admitted.forget("main", "N1", account, &[1, 1, 99]);
        assert_eq!((ids(Search::Login("login-1".into())), admitted.notes.lock().count), (vec![9], SLACK - 1));
        assert!(admitted.due(|_| true, later).is_empty());

        admitted.due(|_| false, at);
        assert_eq!(ids(Search::All).len(), SLACK - 1);
        admitted.due(|_| false, later);
        assert_eq!((ids(Search::All).len(), admitted.notes.lock().count), (0, 0));
    }
}
