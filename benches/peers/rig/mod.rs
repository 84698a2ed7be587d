//! The processes, keys and clients that the rows share.

pub mod bare;
pub mod http;
pub mod keys;
pub mod load;
pub mod log;
pub mod nats;
pub mod pods;
pub mod prepared;
pub mod process;
pub mod signatures;
pub mod site;
