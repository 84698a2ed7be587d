//! One cluster's link, its roster, and the system requests.

mod link;
mod replies;
mod requests;
mod roster;
mod session;

#[cfg(test)]
mod tests;

pub use link::{Link, LinkState};
pub use replies::{Ack, Facts, Loaded, Presence, Standalone};
pub use requests::{Event, SYSTEM_PUBLISH, SYSTEM_SUBSCRIBE};
pub use roster::{Member, Roster, Wiring};
pub use session::{Endpoint, NatsError, Replies, Session, log_in};
