//! Counts repeats of refused requests in place of logging each, so that no API token can flood the audit log.

use std::collections::BTreeMap;

use super::{AuditEntry, rfc3339};
use crate::claims::UnixTime;

/// How many different refusals of one actor get entries of their own in a period.
const MAX_KINDS: usize = 10;

/// One period's refusals, by actor. Actors are the names of tokens, so the configuration bounds them.
#[derive(Default)]
pub struct Refusals(BTreeMap<String, ActorRefusals>);

#[derive(Default)]
struct ActorRefusals {
    /// Each refusal that is in the trail, and its repeats.
    kinds: Vec<(AuditEntry, Option<Count>)>,
    others: Option<Count>,
}

struct Count {
    requests: u64,
    since: UnixTime,
    last: AuditEntry,
}

impl Refusals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the entry if it is to go into the trail now. Otherwise it is counted.
    pub fn add(&mut self, entry: AuditEntry) -> Option<AuditEntry> {
        let ActorRefusals { kinds, others } = self.0.entry(entry.actor.clone()).or_default();
        let count = match kinds.iter().position(|(first, _)| is_repeat(first, &entry)) {
            Some(kind) => &mut kinds[kind].1,
            None if kinds.len() < MAX_KINDS => {
                kinds.push((entry.clone(), None));
                return Some(entry);
            }
            None => others,
        };
        let (requests, since) = count.as_ref().map_or((0, entry.time), |count| (count.requests, count.since));
        *count = Some(Count { requests: requests + 1, since, last: entry });
        None
    }

    /// The entries that end the period.
    pub fn into_counts(self) -> impl Iterator<Item = AuditEntry> {
        self.0.into_values().flat_map(|ActorRefusals { kinds, others }| {
            let repeats = kinds.into_iter().filter_map(|(_, repeats)| Some(repeats?.into_entry("like this one")));
            repeats.chain(others.map(|others| others.into_entry("of various kinds, the last being this one")))
        })
    }
}

impl Count {
    fn into_entry(self, which: &str) -> AuditEntry {
        let since = rfc3339(self.since).unwrap_or_else(|| self.since.to_string());
        let detail = format!("{} more since {since}, {which}: {}", self.requests, self.last.detail);
        self.last.detail(detail)
    }
}

fn is_repeat(first: &AuditEntry, entry: &AuditEntry) -> bool {
    (&first.action, first.account, &first.cluster, &first.outcome, &first.detail)
        == (&entry.action, entry.account, &entry.cluster, &entry.outcome, &entry.detail)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Action;

    #[test]
    fn every_refusal_is_shown_or_counted_and_one_actor_hides_no_other() {
        let refusal = |time, actor, detail: String| AuditEntry::new(time, actor, Action::Push).detail(detail);
        let mut refusals = Refusals::default();

        let shown = (0..1000).filter_map(|n| refusals.add(refusal(n, "noisy", format!("kind {}", n % 100)))).count();

        assert_eq!(shown, MAX_KINDS);
        assert!(refusals.add(refusal(1000, "quiet", "kind 0".into())).is_some());
        let counts: Vec<_> = refusals.into_counts().map(|entry| (entry.time, entry.detail)).collect();
        assert_eq!(counts.len(), MAX_KINDS + 1);
        assert_eq!(counts[0], (900, "9 more since 1970-01-01T00:01:40Z, like this one: kind 0".into()));
        let others = "900 more since 1970-01-01T00:00:10Z, of various kinds, the last being this one: kind 99";
        assert_eq!(counts[MAX_KINDS], (999, others.into()));
    }
}
