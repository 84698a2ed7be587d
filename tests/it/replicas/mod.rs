//! Three servers, each with a claimward of its own, and one log.

mod pods;

mod booting;
mod bounds;
mod changes;
mod failures;
mod fault_run;
mod logins;
mod seeding;
mod writes;
