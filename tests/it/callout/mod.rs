//! The auth callout: logins, issuers, and the end of their connections.

pub mod harness;

mod account;
mod certificates;
mod ending;
mod first_run;
mod issuers;
mod load;
mod logins;
mod reach;
mod routes;
