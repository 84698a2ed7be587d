//! Black-box tests: the claimward binary beside real nats-servers.

#![allow(clippy::unwrap_used, clippy::panic)]

mod client;
mod doctor;
mod rig;
mod shipping;
mod transfer;

mod access;
mod adoption;
mod callout;
mod clusters;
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
mod outages;
mod overlaps;
mod protection;
mod reading;
mod refusals;
mod reload;
mod replicas;
mod revocation;
mod roster;
mod rotation;
mod secrets;
mod stores;
mod stragglers;
mod tenants;
mod users;
