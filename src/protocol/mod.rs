//! The decisions of delivery, as state machines: events and the time go in, and actions come out.
//!
//! Nothing here has a socket, a clock, a task or a lock. `delivery` drives it against servers, and `simulator` against
//! a model of them.

mod attempt;
mod discovery;
mod duplicates;
mod election;
mod events;
mod holding;
mod inspection;
mod lookups;
mod member;
mod membership;
mod peers;
mod retries;
mod roster;
mod verdict;

#[cfg(test)]
mod tests;

pub use attempt::{Attempt, Step, View};
pub use election::HEARTBEAT_EVERY;
pub use events::{Action, Event, Heartbeat, LogView, Probed, StoredLease, Timeouts};
pub use holding::{Holding, holds};
#[cfg(test)]
pub use inspection::ROUTE_DELAY;
pub use lookups::{LookupRace, RecentLookups};
pub use member::{Member, Wiring};
pub use membership::Membership;
pub use peers::{Heard, PeerTable, Relayed};
pub use retries::Retries;
pub use roster::{Roster, Snapshot};
pub use verdict::{Pushed, absence};
