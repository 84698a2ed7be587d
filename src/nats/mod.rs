//! Connections to servers, the system requests, and what the replies mean.

mod callout_probe;
mod connections;
mod dial;
mod dial_target;
mod error;
mod jetstream;
mod listing;
mod loaded;
mod log_throttle;
mod named_accounts;
mod refusals;
mod replies;
mod requests;
mod roll_call;
mod session;

#[cfg(test)]
mod tests;

pub use callout_probe::{CalloutFault, CalloutWiring, PROBE_NAME, probe_callout};
pub use dial::{advertised_by, connect_to_any};
pub use dial_target::DialTarget;
pub use error::NatsError;
pub use jetstream::{Delivered, JetStreamError, PullConsumer, StoredMessage, Stream, StreamInfo};
pub use listing::{Cursor, Filter};
pub use loaded::{Loaded, RevocationsInForce};
pub use log_throttle::LogThrottle;
pub use refusals::ServerRefusal;
pub use replies::{Ack, Facts, PingReply, StandaloneStorage, is_at_least, unsupported};
pub use requests::{
    AUTH_ERRORS, AUTH_REQUESTS, Announcement, CONFIG_MODE_PUBLISH, CONFIG_MODE_SUBSCRIBE, CONNECTS, DISCONNECTS,
    LOOKUP_WINDOW, NSC_PUSHES, REPLIES_TO_SERVERS, SYSTEM_PUBLISH, SYSTEM_SUBSCRIBE, sender_xkey,
};
pub use roll_call::RollCall;
pub use session::{Endpoint, Replies, Role, Session, is_from_claimward, log_in};
