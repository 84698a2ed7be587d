//! Three servers, each with a claimward of its own, and one log.

pub mod pods;

mod booting;
mod bounds;
mod changes;
mod creating;
mod damage;
mod failures;
mod fault_run;
mod freshness;
mod identities;
mod lease;
mod logins;
mod measurements;
mod seeding;
mod writes;
