//! One cluster's link, its roster, and the system requests.

mod connections;
mod dial;
mod jetstream;
mod link;
mod loaded;
mod muster;
mod replies;
mod requests;
mod roster;
mod session;

#[cfg(test)]
mod tests;

pub use dial::{Route, connect_to_any};
pub use jetstream::{JetStreamError, Stored, Stream, StreamInfo};
pub use link::{Link, LinkState, Listening};
pub use loaded::{Loaded, Revoking};
pub use replies::{Ack, Facts, Presence, Standalone, is_at_least};
pub use requests::{AUTH_REQUESTS, Event, NSC_PUSHES, REPLIES_TO_SERVERS, SYSTEM_PUBLISH, SYSTEM_SUBSCRIBE};
pub use roster::{Member, Roster, Wiring};
pub use session::{Endpoint, NatsError, Replies, Role, Session, is_from_claimward, log_in};
