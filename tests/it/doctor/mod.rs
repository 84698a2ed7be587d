//! `claimward doctor`, with each fault set up for real.

pub mod report;

mod callout;
mod files;
mod servers;
mod wiring;
