//! Signs many accounts again, on all cores but one, and behind the threads that answer lookups and logins.

use std::{
    sync::{Arc, LazyLock},
    thread,
};

use tracing::{debug, warn};

use crate::{
    claims::{AccountKey, OperatorKey},
    delivery::Cluster,
    log::history_room,
    model::{Account, AuditEntry, Code, Failure},
    store::{EncodedAccount, SignedAgain, StoreError},
};

const MAX_THREADS: usize = 8;
const NICENESS: i32 = 10;

/// Counting the cores reads several files.
static THREADS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).clamp(1, MAX_THREADS)));

/// Signs the accounts whose issuer is `chosen`, and returns those that could be signed.
pub(super) async fn sign_batch(
    cluster: Arc<Cluster>,
    batch: Vec<EncodedAccount>,
    key: OperatorKey,
    chosen: impl Fn(OperatorKey) -> bool + Send + Sync + 'static,
    is_delivered: impl Fn(&Account) -> bool + Send + Sync + 'static,
) -> Result<Vec<SignedAgain>, Failure> {
    let sign = move || {
        // Worked out here, and failures logged here, so that no thread with a low priority holds a lock.
        let (settings, room) = (cluster.settings(), history_room(cluster.max_jwt_bytes()));
        let signing = cluster.signing(&settings)?;
        if signing.seed.as_ref().is_none_or(|seed| seed.public() != key) {
            return Err(Failure::new(Code::SigningKeyUntrusted, "the signing key has changed meanwhile"));
        }
        let outcomes = in_parallel(&batch, |found| {
            let mut account = found.decode()?;
            if !account.served.issuer.is_some_and(&chosen) {
                return Ok::<_, StoreError>(Outcome::NotChosen);
            } else if let Err(error) = account.sign_again(&signing) {
                return Ok(Outcome::Refused(account.key, error));
            }
            account.note_new_issuer(AuditEntry::OWN_ACTOR, signing.now, room);
            let is_delivered = is_delivered(&account);
            found.replace(account, is_delivered).map(Outcome::Signed)
        })?;
        let mut signed = Vec::with_capacity(batch.len());
        for outcome in outcomes {
            match outcome? {
                Outcome::Signed(account) => signed.push(account),
                Outcome::Refused(key, error) => warn_of_old_signature(&cluster.name, key, &error),
                Outcome::NotChosen => {}
            }
        }
        Ok(signed)
    };
    tokio::task::spawn_blocking(sign).await.map_err(cannot_sign)?
}

enum Outcome {
    Signed(SignedAgain),
    Refused(AccountKey, Failure),
    NotChosen,
}

pub(super) fn warn_of_old_signature(cluster: &str, account: AccountKey, error: &Failure) {
    warn!(cluster, %account, %error, "an account could not be signed with the new key, and keeps its old signature");
}

/// The threads are new ones, as a thread's priority cannot be raised again.
fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Result<impl Iterator<Item = R>, Failure> {
    let run = &|chunk: &[T]| {
        // Elsewhere it would hold for the whole process.
        if cfg!(target_os = "linux")
            && let Err(error) = rustix::process::nice(NICENESS)
        {
            debug!(%error, "accounts are signed at the usual priority");
        }
        Vec::from_iter(chunk.iter().map(&work))
    };
    let results: Result<Vec<_>, _> = thread::scope(|scope| {
        let chunks = items.chunks(items.len().div_ceil(*THREADS).max(1));
        let threads =
            Vec::from_iter(chunks.map(|chunk| thread::Builder::new().spawn_scoped(scope, move || run(chunk))));
        let join = |thread: std::io::Result<thread::ScopedJoinHandle<_>>| {
            thread.map_err(cannot_sign)?.join().map_err(|_| cannot_sign("a thread has crashed"))
        };
        threads.into_iter().map(join).collect()
    });
    Ok(results?.into_iter().flatten())
}

fn cannot_sign(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Code::Overloaded, format!("a batch of accounts was not signed: {cause}"))
}
