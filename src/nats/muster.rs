//! What the replicas' rosters have in common, so that one which is new or was away knows who is absent or has left.

use tokio::time::Instant;

use super::{Member, Roster};
use crate::model::{Muster, Mustered};

/// How many servers that have left stay in the record.
const MAX_DEPARTED: usize = 256;

impl Roster {
    /// Takes over what others have changed since the last time. Says whether there was any such change.
    pub fn adopt(&mut self, muster: &Muster, now: Instant) -> bool {
        if muster.url != self.url || muster.servers == self.shared {
            return false;
        }
        for (name, theirs) in &muster.servers {
            if self.shared.get(name) == Some(theirs) {
                continue;
            }
            let is_heard = self.present(now).any(|member| member.name == *name && member.inspected);
            if let Some(member) = self.get_mut(&theirs.id) {
                // One that is in fact there is back at the next roll call.
                member.left = theirs.left || (member.left && member.lame_duck);
                member.behind |= member.left;
            } else if !is_heard {
                let earlier = self.members.extract_if(.., |member| member.name == *name).last();
                let holds_through = earlier.map_or(0, |member| member.holds_through);
                let new = Member::new(theirs.id.clone(), name.clone(), now);
                self.members.push(Member { left: theirs.left, holds_through, settling: 0, ..new });
            }
        }
        self.shared.clone_from(&muster.servers);
        true
    }

    /// The record with what this roster knows better. To be called after [`Self::adopt`].
    pub fn contribute(&self, mut muster: Muster) -> Muster {
        if muster.url != self.url {
            muster = Muster { url: self.url.clone(), ..Muster::default() };
        }
        // The latest server with a name comes last.
        for member in self.members.iter().filter(|member| !member.id.is_empty()) {
            if !member.left || muster.servers.contains_key(&member.name) {
                muster.servers.insert(member.name.clone(), Mustered { id: member.id.clone(), left: member.left });
            }
        }
        let mut excess = muster.servers.values().filter(|server| server.left).count().saturating_sub(MAX_DEPARTED);
        muster.servers.retain(|_, server| {
            let dropped = server.left && excess > 0;
            excess -= usize::from(dropped);
            !dropped
        });
        muster
    }
}
