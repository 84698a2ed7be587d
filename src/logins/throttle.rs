//! Slows down password guessing by the client's address. By name, anybody could lock a user out.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

const FAILURES_ALLOWED: u32 = 20;
const FORGIVE_EVERY: Duration = Duration::from_secs(2);

/// Further addresses go uncounted. The bound on hashing still holds for them.
const MAX_ADDRESSES: usize = 50_000;

/// For each address, when all of its failures will be forgiven.
#[derive(Default)]
pub struct Throttle(Mutex<HashMap<IpAddr, Instant>>);

impl Throttle {
    pub fn is_throttled(&self, address: &str, now: Instant) -> bool {
        self.0
            .lock()
            .get(&source(address))
            .is_some_and(|&clean_at| clean_at > now + FORGIVE_EVERY * (FAILURES_ALLOWED - 1))
    }

    pub fn count_failure(&self, address: &str, now: Instant) {
        let (mut addresses, source) = (self.0.lock(), source(address));
        if addresses.len() >= MAX_ADDRESSES && !addresses.contains_key(&source) {
            addresses.retain(|_, clean_at| *clean_at > now);
            if addresses.len() >= MAX_ADDRESSES {
                return;
            }
        }
        let clean_at = addresses.entry(source).or_insert(now);
        // Twice the allowance at most, so that an address recovers soon after a burst.
        *clean_at = (now.max(*clean_at) + FORGIVE_EVERY).min(now + FORGIVE_EVERY * FAILURES_ALLOWED * 2);
    }
}

/// One IPv6 host has a whole /64 to choose from.
fn source(address: &str) -> IpAddr {
    match address.parse::<IpAddr>().map(|address| address.to_canonical()) {
        Ok(IpAddr::V6(address)) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        Ok(address) => address,
        Err(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_throttled_after_its_allowance_and_alone_and_not_for_ever() {
        let (throttle, now) = (Throttle::default(), Instant::now());
        for host in 0..FAILURES_ALLOWED {
            assert!(!throttle.is_throttled("2001:db8::ffff", now));
            throttle.count_failure(&format!("2001:db8::{host}"), now);
        }
        assert!(throttle.is_throttled("2001:db8::ffff", now));
        assert!(!throttle.is_throttled("2001:db8:0:1::1", now));
        assert!(!throttle.is_throttled("2001:db8::ffff", now + FORGIVE_EVERY));
    }
}
