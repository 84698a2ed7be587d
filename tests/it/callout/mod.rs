//! The auth callout: logins, issuers, and the end of their connections.

pub mod harness;

mod account;
mod bans;
mod certificates;
mod connections;
mod denials;
mod ending;
mod explain;
mod first_run;
mod identities;
mod issuers;
mod leaf_nodes;
mod load;
mod logins;
mod max_connections;
mod providers;
mod reach;
mod routes;
mod rules;
mod tenant_rules;
mod token_fields;
