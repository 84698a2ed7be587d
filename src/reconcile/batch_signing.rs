//! Signs many accounts again, on all cores but one, and behind the threads that answer lookups and logins.

use std::{sync::Arc, thread};

use tracing::{debug, warn};

use crate::{
    claims::{AccountKey, OperatorKey},
    delivery::Cluster,
    model::{Account, Code, Failure, Versioned},
};

const MAX_THREADS: usize = 8;
const NICENESS: i32 = 10;

type Batch = Vec<Versioned<Account>>;

/// Returns the accounts that could be signed, each with the version that it was read at.
pub(super) async fn sign_batch(cluster: Arc<Cluster>, mut batch: Batch, key: OperatorKey) -> Result<Batch, Failure> {
    let sign = move || {
        let settings = cluster.settings();
        let signing = cluster.signing(&settings)?;
        if signing.seed.as_ref().is_none_or(|seed| seed.public() != key) {
            return Err(Failure::new(Code::SigningKeyUntrusted, "the signing key has changed meanwhile"));
        }
        // Worked out here, so that no thread with a low priority holds a lock.
        let mut work =
            Vec::from_iter(batch.iter_mut().map(|found| (cluster.id(found.value.key), &mut found.value, Ok(()))));
        in_parallel(&mut work, |(id, account, outcome)| {
            *outcome = account.sign_again(&signing).map(|()| id.note_new_issuer(account));
        })?;
        let outcomes = Vec::from_iter(work.into_iter().map(|(.., outcome)| outcome));
        let signed = batch.into_iter().zip(outcomes).filter_map(|(found, outcome)| {
            outcome.inspect_err(|error| warn_of_old_signature(&cluster.name, found.value.key, error)).ok()?;
            Some(found)
        });
        Ok(signed.collect())
    };
    tokio::task::spawn_blocking(sign).await.map_err(cannot_sign)?
}

pub(super) fn warn_of_old_signature(cluster: &str, account: AccountKey, error: &Failure) {
    warn!(cluster, %account, %error, "an account could not be signed with the new key, and keeps its old signature");
}

/// The threads are new ones, as a thread's priority cannot be raised again.
fn in_parallel<T: Send>(items: &mut [T], work: impl Fn(&mut T) + Sync) -> Result<(), Failure> {
    let threads = thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).clamp(1, MAX_THREADS));
    let run = &|chunk: &mut [T]| {
        // Elsewhere it would hold for the whole process.
        if cfg!(target_os = "linux")
            && let Err(error) = rustix::process::nice(NICENESS)
        {
            debug!(%error, "accounts are signed at the usual priority");
        }
        chunk.iter_mut().for_each(&work);
    };
    thread::scope(|scope| {
        let mut chunks = items.chunks_mut(items.len().div_ceil(threads).max(1));
        chunks.try_for_each(|chunk| thread::Builder::new().spawn_scoped(scope, move || run(chunk)).map(drop))
    })
    .map_err(cannot_sign)
}

fn cannot_sign(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Code::Overloaded, format!("a batch of accounts was not signed: {cause}"))
}
