//! Throttles password guessing by the client's address. Throttling by name would let anybody lock a user out.
//!
//! It is a GCRA limiter that is asked before a check and charged after a failed one. The crates for rate limits can
//! only do both in one call, which would charge right passwords too.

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
    forgiven_at: Mutex<HashMap<IpAddr, Instant>>,
}

impl Throttle {
    pub fn new(allowed: u32, forgive_every: Duration) -> Self {
        Self { allowed, forgive_every, forgiven_at: Mutex::default() }
    }

    pub fn is_throttled(&self, address: &str, now: Instant) -> bool {
        self.forgiven_at
            .lock()
            .get(&bucket_of(address))
            .is_some_and(|&forgiven_at| forgiven_at > now + self.forgive_every * (self.allowed - 1))
    }

    pub fn count_failure(&self, address: &str, now: Instant) {
        let (mut addresses, bucket) = (self.forgiven_at.lock(), bucket_of(address));
        if addresses.len() >= MAX_ADDRESSES && !addresses.contains_key(&bucket) {
            addresses.retain(|_, forgiven_at| *forgiven_at > now);
            if addresses.len() >= MAX_ADDRESSES {
                return;
            }
        }
        let forgiven_at = addresses.entry(bucket).or_insert(now);
        // Checks that were already running can overdraw the allowance. The cap keeps that from locking an address out for long.
        *forgiven_at = (now.max(*forgiven_at) + self.forgive_every).min(now + self.forgive_every * self.allowed * 2);
    }
}

/// An IPv6 host can use any address of its /64, so those count as one.
fn bucket_of(address: &str) -> IpAddr {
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
