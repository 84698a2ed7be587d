//! The auth callout: logins, issuers, and the end of their connections.

pub mod harness;

mod account;
mod certificates;
mod ending;
mod first_run;
mod issuers;
mod leaf_nodes;
mod load;
mod logins;
mod providers;
mod reach;
mod routes;
mod rules;
