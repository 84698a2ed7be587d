//! When replicas have agreed for long enough to take a step back.

use std::time::Duration;

use tokio::time::Instant;

use crate::model::ClusterRecord;

/// A replica's change reaches the log before its word reaches the others.
const SHORTEST: Duration = Duration::from_secs(3);

/// A pod that has stopped may be the one that was updated first.
const WITHOUT_A_POD: Duration = Duration::from_secs(600);

/// The configuration that all replicas were heard to have, and the record meanwhile. An agreement from before the
/// record changed is void, since the replica that changed it may no longer be part of it.
pub type Consensus = (String, ClusterRecord);

#[derive(Default)]
pub struct Agreement(Option<(Consensus, Instant)>);

impl Agreement {
    /// `None` says that the replicas differ, or that it is not known.
    pub fn observe(&mut self, consensus: Option<Consensus>, now: Instant) {
        if self.0.as_ref().map(|(known, _)| known) != consensus.as_ref() {
            self.0 = consensus.map(|consensus| (consensus, now));
        }
    }

    pub fn holds(&self, is_a_pod_away: bool, now: Instant) -> bool {
        let needed = if is_a_pod_away { WITHOUT_A_POD } else { SHORTEST };
        self.0.as_ref().is_some_and(|(_, since)| now - *since > needed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claims::OperatorSeed;

    #[test]
    fn an_agreement_starts_again_when_the_record_or_the_configuration_changes() {
        let before = ClusterRecord::new("nats://127.0.0.1:4222".parse().unwrap(), String::new());
        let after = ClusterRecord { signing_key: Some(OperatorSeed::generate().public()), ..before.clone() };
        let (mut agreement, start) = (Agreement::default(), Instant::now());
        for (second, consensus, expected) in [
            (0, Some(("old", &before)), (false, false)),
            (4, Some(("old", &before)), (true, false)),
            (601, Some(("old", &before)), (true, true)),
            (602, Some(("old", &after)), (false, false)),
            (606, Some(("old", &after)), (true, false)),
            (607, Some(("new", &after)), (false, false)),
            (611, None, (false, false)),
            (612, Some(("new", &after)), (false, false)),
        ] {
            let now = start + Duration::from_secs(second);
            agreement.observe(consensus.map(|(configuration, record)| (configuration.into(), record.clone())), now);
            assert_eq!((agreement.holds(false, now), agreement.holds(true, now)), expected, "at {second} s");
        }
    }
}
