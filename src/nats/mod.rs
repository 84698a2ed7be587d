//! One cluster's link, its roster, and the system requests.

mod connections;
mod link;
mod replies;
mod requests;
mod roster;
mod session;

#[cfg(test)]
mod tests;

pub use link::{Link, LinkState};
pub use replies::{Ack, Facts, Loaded, Presence, Standalone, is_at_least};
pub use requests::{AUTH_REQUESTS, Event, NSC_PUSHES, REPLIES_TO_SERVERS, SYSTEM_PUBLISH, SYSTEM_SUBSCRIBE};
pub use roster::{Member, Roster, Wiring};
pub use session::{Endpoint, NatsError, Replies, Role, Session, log_in};
