//! What only one account may have has a record. A write claims it for a limited time before it stores the account, and
//! releases it if it no longer needs it.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::{
    claims::{AccountKey, UnixTime},
    clock,
    log::Log,
    model::{Claiming, Code, Creation, Failure, Versioned},
    store::Store,
};

/// A write has this long past its deadline for its last commits.
pub(super) const GRACE: Duration = Duration::from_secs(2);

/// Repeats `try_claim` for as long as it answers "not yet", since another write holds the claim.
pub(super) async fn keep_claiming<T, F: Future<Output = Result<Option<T>, Failure>>>(
    log: &Log,
    what: &str,
    (account, cluster): (AccountKey, &str),
    lifetime: Duration,
    give_up: Instant,
    try_claim: impl Fn(Creation, UnixTime) -> F,
) -> Result<T, Failure> {
    loop {
        let mut changes = log.changes();
        let now = clock::now();
        let until = now + lifetime.as_secs() as UnixTime + 1;
        let creation = Creation { account, cluster: cluster.to_owned(), until, reported: false };
        if let Some(claim) = try_claim(creation, now).await? {
            return Ok(claim);
        }
        if Instant::now() >= give_up {
            return Err(Failure::new(
                Code::Overloaded,
                format!("another request with {what} is still running; try again"),
            ));
        }
        // The other write ends its claim by a commit, or the claim runs out at a whole second.
        tokio::select! {
            Ok(()) = changes.changed() => {}
            () = clock::next_second() => {}
            () = sleep_until(give_up) => {}
        }
    }
}

/// Lets the account's claim run out now.
pub(super) async fn end_claim<R: Claiming>(store: &Store, log: &Log, id: &str, key: AccountKey) -> Result<(), Failure> {
    if let Some(Versioned { version, mut value }) = store.record::<R>(id)?
        && value.creation().account == key
    {
        value.creation().until = clock::now();
        log.compare_and_set(id, Some(version), value, None).await?;
    }
    Ok(())
}
