//! What breaks around claimward: the disk, the clock, the load, and the claims. CONTRIBUTING.md has the long runs.

// They read /proc, and set another process's limits.
#![cfg(target_os = "linux")]

mod generator;
mod harness;

mod clock;
mod differential;
mod disk;
mod load;
mod scaling;
mod soak;
