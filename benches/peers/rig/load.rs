//! Keeps some operations in flight, and notes what they take.

use std::{
    cell::{Cell, RefCell},
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;

use super::process::Process;
use crate::{Result, report::quantile};

pub const RATE: &str = "per second";
pub const CPU: &str = "CPU µs each";
pub const SERVER_CPU: &str = "nats-server's CPU µs each";
pub const P99: &str = "p99 ms";

#[derive(Clone, Copy)]
pub enum Until {
    Elapsed(Duration),
    Done(usize),
}

pub struct Turn {
    elapsed: Duration,
    milliseconds: Vec<f64>,
    cpu: Vec<(&'static str, Duration)>,
}

/// Each client runs one operation at a time, and gets its number. The first failure ends the turn.
pub async fn drive<C>(
    clients: Vec<C>,
    until: Until,
    watched: &[(&'static str, &Process)],
    operation: impl AsyncFn(&mut C, usize) -> Result,
) -> Result<Turn> {
    let before = watched.iter().map(|(_, process)| process.cpu()).collect::<Result<Vec<_>>>()?;
    let (next, milliseconds, started) = (Cell::new(0), RefCell::new(Vec::new()), Instant::now());
    let run = async |mut client: C| -> Result {
        loop {
            let (number, now) = (next.replace(next.get() + 1), Instant::now());
            match until {
                Until::Elapsed(limit) if now - started >= limit => return Ok(()),
                Until::Done(count) if number >= count => return Ok(()),
                _ => operation(&mut client, number).await?,
            }
            milliseconds.borrow_mut().push(millis(now.elapsed()));
        }
    };
    try_join_all(clients.into_iter().map(run)).await?;
    let elapsed = started.elapsed();
    let cpu = watched.iter().zip(before).map(|((name, process), before)| Ok((*name, process.cpu()? - before)));
    Ok(Turn { elapsed, milliseconds: milliseconds.take(), cpu: cpu.collect::<Result<_>>()? })
}

impl Turn {
    pub fn figures(&self) -> Vec<(&'static str, f64)> {
        let count = self.milliseconds.len() as f64;
        // Several processes may count under one name.
        let alike = self.cpu.chunk_by(|one, other| one.0 == other.0);
        let cpu = alike.map(|alike| (alike[0].0, micros(alike.iter().map(|(_, time)| time).sum()) / count));
        cpu.chain([(RATE, count / self.elapsed.as_secs_f64()), (P99, quantile(&self.milliseconds, 0.99))]).collect()
    }
}

pub fn any_of<T>(items: &[T]) -> &T {
    &items[RandomState::new().hash_one(()) as usize % items.len()]
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
