//! Slows down password guessing by the client's address. By name, anybody could lock a user out.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Further addresses go uncounted. The bound on hashing still holds for them.
const MAX_ADDRESSES: usize = 50_000;

pub struct Throttle {
    allowed: u32,
    forgive_every: Duration,
    /// For each address, when all of its failures will be forgiven.
    clean_at: Mutex<HashMap<IpAddr, Instant>>,
}

impl Throttle {
    pub fn new(allowed: u32, forgive_every: Duration) -> Self {
        Self { allowed, forgive_every, clean_at: Mutex::default() }
    }

    pub fn is_throttled(&self, address: &str, now: Instant) -> bool {
        self.clean_at
            .lock()
            .get(&source(address))
            .is_some_and(|&clean_at| clean_at > now + self.forgive_every * (self.allowed - 1))
    }

    pub fn count_failure(&self, address: &str, now: Instant) {
        let (mut addresses, source) = (self.clean_at.lock(), source(address));
        if addresses.len() >= MAX_ADDRESSES && !addresses.contains_key(&source) {
            addresses.retain(|_, clean_at| *clean_at > now);
            if addresses.len() >= MAX_ADDRESSES {
                return;
            }
        }
        let clean_at = addresses.entry(source).or_insert(now);
        // Twice the allowance at most, so that an address recovers soon after a burst.
        *clean_at = (now.max(*clean_at) + self.forgive_every).min(now + self.forgive_every * self.allowed * 2);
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

    const FORGIVE_EVERY: Duration = Duration::from_secs(2);

    #[test]
    fn an_address_is_throttled_after_its_allowance_and_alone_and_not_for_ever() {
        let (throttle, now) = (Throttle::new(20, FORGIVE_EVERY), Instant::now());
        for host in 0..20 {
            assert!(!throttle.is_throttled("2001:db8::ffff", now));
            throttle.count_failure(&format!("2001:db8::{host}"), now);
        }
        assert!(throttle.is_throttled("2001:db8::ffff", now));
        assert!(!throttle.is_throttled("2001:db8:0:1::1", now));
        assert!(!throttle.is_throttled("2001:db8::ffff", now + FORGIVE_EVERY));
    }
}
