//! One module for each kind of work.

pub mod callout;
pub mod lookup;
pub mod push;
pub mod replicas;
pub mod revocation;
pub mod rotation;
pub mod start;
pub mod store;
