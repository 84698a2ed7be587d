//! Black-box tests: the claimward binary beside real nats-servers.

#![allow(clippy::unwrap_used, clippy::panic)]

mod client;
mod doctor;
mod rig;
mod shipping;
mod tls;
mod transfer;

mod access;
mod adoption;
mod callout;
mod claims;
mod clusters;
mod compaction;
mod configuration;
mod delivery;
mod drift;
mod durability;
mod faults;
mod first_run;
mod listeners;
mod lock_out;
mod master_key;
mod model;
mod moves;
mod names;
mod outages;
mod overlaps;
mod protection;
mod reading;
mod refusals;
mod reload;
mod replicas;
mod revocation;
mod roles;
mod roster;
mod rotation;
mod secrets;
mod server_model;
mod shares;
mod signing_keys;
mod stores;
mod stragglers;
mod tenants;
mod users;
