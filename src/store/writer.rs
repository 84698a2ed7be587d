//! The thread that writes. Whatever is waiting when it is free goes into one transaction, and shares one sync.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::oneshot;
use tracing::error;

use super::{StoreError, readers::Readers};

const QUEUE: usize = 16_384;
const MAX_GROUP: usize = 1024;

/// How long lazy jobs wait for a commit to share.
const LAZY_DELAY: Duration = Duration::from_millis(100);

/// Under load a group is held open for as long as each pause brings more jobs, since most of a commit's cost is the same
/// for one job as for many.
const GATHER_PAUSE: Duration = Duration::from_micros(500);
const MAX_GATHER_PAUSES: usize = 6;

/// How often to try a write after a failed commit. A load balancer sends none while readiness reports the fault, so
/// nothing else would clear it.
const PROBE_EVERY: Duration = Duration::from_secs(5);

/// A job may return `Conflict` only before it has written. Any other error fails its whole group.
type Work = Box<dyn FnOnce(&Connection) -> Outcome + Send>;
type Outcome = Result<i64, StoreError>;

struct Job {
    work: Work,
    done: Option<oneshot::Sender<Outcome>>,
}

pub struct Writer {
    running: Option<(SyncSender<Job>, JoinHandle<()>)>,
    status: Arc<Status>,
}

#[derive(Default)]
struct Status {
    lazy_jobs: AtomicUsize,
    fault: Mutex<Option<StoreError>>,
}

impl Writer {
    pub fn start(mut connection: Connection, readers: Arc<Readers>) -> Self {
        let (sender, jobs) = mpsc::sync_channel(QUEUE);
        let status = Arc::<Status>::default();
        let shared = status.clone();
        let thread = thread::spawn(move || {
            let mut is_busy = false;
            while let Some(mut group) = next_group(&jobs, &shared) {
                if is_busy {
                    gather(&jobs, &mut group);
                }
                is_busy = awaited(&group) > 1;
                commit_group(&mut connection, group, &shared, &readers);
            }
            readers.close();
        });
        Self { running: Some((sender, thread)), status }
    }

    /// Returns once the work is on disk.
    pub async fn commit(&self, work: impl FnOnce(&Connection) -> Outcome + Send + 'static) -> Outcome {
        let (done, outcome) = oneshot::channel();
        self.send(Job { work: Box::new(work), done: Some(done) })?;
        outcome.await.map_err(|_| stopped())?
    }

    /// For what a crash may lose.
    pub fn commit_lazily(&self, work: impl FnOnce(&Connection) -> Result<(), StoreError> + Send + 'static) {
        self.status.lazy_jobs.fetch_add(1, Ordering::SeqCst);
        if let Err(error) = self.send(Job { work: Box::new(|connection| work(connection).map(|()| 0)), done: None }) {
            self.status.lazy_jobs.fetch_sub(1, Ordering::SeqCst);
            error!(%error, "delivery progress or an audit entry was not stored");
        }
    }

    pub async fn flush_lazy_writes(&self) -> Result<(), StoreError> {
        if self.status.lazy_jobs.load(Ordering::SeqCst) > 0 {
            match self.commit(|_| Ok(0)).await {
                // The writer has reported the loss, and what is stored can still be read.
                Ok(_) | Err(StoreError::Failed(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn fault(&self) -> Option<StoreError> {
        self.status.fault.lock().clone()
    }

    fn send(&self, job: Job) -> Result<(), StoreError> {
        let (sender, _) = self.running.as_ref().ok_or_else(stopped)?;
        sender.try_send(job).map_err(|error| match error {
            TrySendError::Full(_) => StoreError::Busy,
            TrySendError::Disconnected(_) => stopped(),
        })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            drop(sender);
            if thread.join().is_err() {
                error!("the store's writer had crashed");
            }
        }
    }
}

fn stopped() -> StoreError {
    StoreError::failed("its writer has stopped")
}

/// Writes a page, and changes nothing.
fn probe(status: &Status) -> Job {
    const SQL: &str = "UPDATE position SET version = version + 1; UPDATE position SET version = version - 1";
    status.lazy_jobs.fetch_add(1, Ordering::SeqCst);
    Job { work: Box::new(|connection| Ok(connection.execute_batch(SQL).map(|()| 0)?)), done: None }
}

fn next_group(jobs: &Receiver<Job>, status: &Status) -> Option<Vec<Job>> {
    let timeout = if status.fault.lock().is_some() { PROBE_EVERY } else { Duration::MAX };
    let mut group = vec![match jobs.recv_timeout(timeout) {
        Ok(job) => job,
        Err(RecvTimeoutError::Timeout) => probe(status),
        Err(RecvTimeoutError::Disconnected) => return None,
    }];
    let mut until = Instant::now() + LAZY_DELAY;
    while group.len() < MAX_GROUP {
        if group.last().is_some_and(|job| job.done.is_some()) {
            until = Instant::now();
        }
        match jobs.recv_timeout(until.saturating_duration_since(Instant::now())) {
            Ok(job) => group.push(job),
            Err(_) => break,
        }
    }
    Some(group)
}

fn gather(jobs: &Receiver<Job>, group: &mut Vec<Job>) {
    for _ in 0..MAX_GATHER_PAUSES {
        let before = group.len();
        if before < MAX_GROUP {
            thread::sleep(GATHER_PAUSE);
            group.extend(jobs.try_iter().take(MAX_GROUP - before));
        }
        if awaited(&group[before..]) == 0 {
            break;
        }
    }
}

fn awaited(jobs: &[Job]) -> usize {
    jobs.iter().filter(|job| job.done.is_some()).count()
}

fn commit_group(connection: &mut Connection, group: Vec<Job>, status: &Status, readers: &Readers) {
    let (work, waiters): (Vec<_>, Vec<_>) = group.into_iter().map(|job| (job.work, job.done)).unzip();
    let changes_before = connection.total_changes();
    let outcomes = transact(connection, work, readers).unwrap_or_else(|error| {
        error!(%error, writes = waiters.len(), "a commit failed");
        vec![Err(error); waiters.len()]
    });
    // A group that wrote nothing says nothing about the disk.
    let fault =
        outcomes.iter().find_map(|outcome| outcome.clone().err().filter(|error| *error != StoreError::Conflict));
    if fault.is_some() || connection.total_changes() != changes_before {
        *status.fault.lock() = fault;
    }
    status.lazy_jobs.fetch_sub(waiters.iter().filter(|done| done.is_none()).count(), Ordering::SeqCst);
    for (done, outcome) in waiters.into_iter().zip(outcomes) {
        // A caller that has gone needs no answer.
        done.map(|done| done.send(outcome));
    }
}

fn transact(connection: &mut Connection, work: Vec<Work>, readers: &Readers) -> Result<Vec<Outcome>, StoreError> {
    readers.files.check()?;
    readers.cache.begin();
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let mut outcomes = Vec::with_capacity(work.len());
    for work in work {
        match work(&transaction) {
            Err(error) if error != StoreError::Conflict => return Err(error),
            outcome => outcomes.push(outcome),
        }
    }
    readers.around_commit(|| transaction.commit())?;
    Ok(outcomes)
}
