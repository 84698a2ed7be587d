//! Drives `protocol` against a model of servers and replicas, from a seed. CONTRIBUTING.md says how to run it.

mod accounts;
mod network;
mod replica;
mod schedule;
mod servers;
mod world;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering},
};

use tokio::time::Instant;

use self::world::{Constants, World};
use crate::claims::{AccountSeed, OperatorSeed};

#[test]
fn no_200_is_false_and_everything_converges() {
    let setting = |name| std::env::var(name).ok().map(|value: String| value.parse::<u64>().unwrap());
    let (first, count) = (setting("SIMULATOR_SEED").unwrap_or(0), setting("SIMULATOR_SCHEDULES").unwrap_or(2000));
    let (constants, next, confirmations, handovers) =
        (constants(), AtomicU64::new(first), AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        for seed in
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| seed - first < count)
        {
            let mut world = World::new(seed, &constants, count == 1);
            let outcome =
                catch_unwind(AssertUnwindSafe(|| schedule::run(&mut world))).unwrap_or(Err("it panicked".into()));
            if let Err(problem) = outcome {
                next.store(first + count, Ordering::Relaxed);
                panic!("{problem}; replay it with SIMULATOR_SEED={seed} SIMULATOR_SCHEDULES=1");
            }
            confirmations.fetch_add(world.confirmations as u64, Ordering::Relaxed);
            handovers.fetch_add(world.pods[0].replica.store.lease.lease.epoch - 1, Ordering::Relaxed);
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work)))
    });
    let (confirmations, handovers) = (confirmations.into_inner(), handovers.into_inner());
    eprintln!("{count} schedules: {confirmations} confirmations, {handovers} changes of holder");
    assert!(count < 100 || (confirmations > 4 * count && handovers > count / 3), "the schedules exercise too little");
}

#[test]
fn a_seed_replays_exactly() {
    let run = || {
        let constants = constants();
        let mut world = World::new(7, &constants, false);
        schedule::run(&mut world).unwrap();
        (world.net.now - constants.start, world.net.number(), world.net.rng.get_seed(), format!("{:?}", world.log))
    };
    assert_eq!(run(), run());
}

fn constants() -> Constants {
    Constants {
        keys: std::array::from_fn(|_| AccountSeed::generate().public()),
        operator: OperatorSeed::generate().public(),
        url: "nats://127.0.0.1:4222".parse().unwrap(),
        start: Instant::now(),
    }
}
