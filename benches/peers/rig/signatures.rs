//! The bare cost of signatures, with the keys ready and nothing around them.

use std::{hint::black_box, time::Duration};

use rustix::time::{ClockId, clock_gettime};

use super::{load::micros, process::ensure};
use crate::{Result, claims::UserSeed};

const REPEATS: u32 = 2000;

/// Microseconds of CPU to verify and to sign messages of these lengths.
pub fn cost(verified: &[usize], signed: &[usize]) -> Result<f64> {
    let (seed, message) = (UserSeed::generate(), |length: &usize| "x".repeat(*length));
    let verified: Vec<_> = verified.iter().map(message).map(|text| (seed.sign(text.as_bytes()), text)).collect();
    let signed: Vec<_> = signed.iter().map(message).collect();
    let before = thread_cpu()?;
    for _ in 0..REPEATS {
        for (signature, text) in &verified {
            ensure(seed.public().has_signed_nonce(black_box(text), signature), "a good signature was refused")?;
        }
        for text in &signed {
            black_box(seed.sign(black_box(text.as_bytes())));
        }
    }
    Ok(micros(thread_cpu()? - before) / f64::from(REPEATS))
}

pub fn thread_cpu() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ThreadCPUTime).try_into()?)
}
