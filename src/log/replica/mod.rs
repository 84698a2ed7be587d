//! The log in JetStream: a write is a compare-and-set there, and every replica applies the stream to its own store.

mod apply;
mod audit;
mod commit;
mod follow;
mod next_write;
mod peers;
mod progress;
mod repair;
mod rpc;
mod seed;
mod stream;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{sync::watch, time::timeout_at};

pub use self::{
    peers::Peers,
    progress::Progress,
    rpc::{Answers, Inquiry, Reply, Rpc},
    stream::LogError,
};

use self::{audit::AuditQueue, commit::Writer, follow::Follower, progress::Settings, repair::Repairer, seed::Seeder};
use crate::{
    config::{ClusterConfig, Replication},
    model::Lease,
    nats::Session,
    store::{Store, StoreError},
};

/// A replica that cannot read the log for this long says ready, since its server may be the one that the quorum lacks.
/// Its lookups go on withholding the tenants.
const READY_ANYWAY_AFTER: Duration = Duration::from_secs(10);

/// While another replica follows the log there is a quorum, and what this one has may be outdated.
const READY_ANYWAY_BESIDE_OTHERS_AFTER: Duration = Duration::from_secs(120);

pub struct Replica {
    pub progress: Arc<Progress>,
    pub peers: Arc<Peers>,
    pub rpc: Rpc,
    pub(super) seeder: Seeder,
    pub(super) writer: Writer,
    pub(super) audit: Arc<AuditQueue>,
    store: Store,
    has_given_up_waiting: AtomicBool,
}

impl Replica {
    pub(super) fn new(
        store: Store,
        cluster: &str,
        config: &ClusterConfig,
        own: &Replication,
        instance: String,
    ) -> Result<Self, StoreError> {
        let progress = Arc::new(Progress::new(store.log_position()?, Settings::of(config, own)));
        let peers = Arc::new(Peers::new(own.server_name.clone(), instance, progress.clone()));
        let audit = Arc::new(AuditQueue::new(store.clone(), progress.clone()));
        Ok(Self {
            rpc: Rpc {
                cluster: cluster.to_owned(),
                progress: progress.clone(),
                peers: peers.clone(),
                asking_applied: Arc::default(),
            },
            seeder: Seeder { store: store.clone(), progress: progress.clone(), peers: peers.clone() },
            writer: Writer::new(store.clone(), progress.clone(), audit.clone()),
            has_given_up_waiting: AtomicBool::new(false),
            progress,
            peers,
            audit,
            store,
        })
    }

    pub(super) fn configure(&self, config: &ClusterConfig, own: &Replication) {
        *self.progress.settings.write() = Settings::of(config, own);
        self.peers.follow_settings();
    }

    /// Follows the log until the session ends. It may be dropped at any point, and has to be followed by
    /// [`Self::disconnected`].
    pub(super) async fn follow(&self, session: &Session, changes: &watch::Sender<()>) {
        self.progress.state.send_modify(|state| state.session = Some(session.clone()));
        let Self { store, progress, peers, seeder, writer, audit, .. } = self;
        let follower = Follower { store, progress, peers, seeder, writer, audit, changes, leads: &|| self.leads() };
        tokio::select! {
            () = session.closed() => {}
            () = self.repairer().serve(session) => {}
            () = follower.run(session) => {}
        }
    }

    pub(super) fn disconnected(&self, reason: String) {
        self.progress.state.send_modify(|state| state.session = None);
        self.progress.stop(LogError::Unreachable(reason));
    }

    /// For a replica that stops, as its data folder may not come back.
    pub async fn send_last_audit_entries(&self) -> Result<(), LogError> {
        let sent = timeout_at(self.progress.step_deadline(), self.audit.send_waiting()).await;
        sent.unwrap_or_else(|_| Err(LogError::Unreachable("JetStream has not answered".into())))
    }

    pub fn repairer(&self) -> Repairer<'_> {
        Repairer { store: &self.store, progress: &self.progress }
    }

    /// Whether it holds the lease, and follows the log.
    pub(super) fn leads(&self) -> bool {
        let lease = self.store.record::<Lease>(&self.rpc.cluster).ok().flatten();
        let holder = lease.and_then(|lease| lease.value.holder);
        self.progress.is_current_since(None) && holder.is_some_and(|holder| holder.instance == self.peers.instance)
    }

    /// Whether its server may start. Once it may, that stays so.
    pub(super) fn readiness(&self) -> Result<(), LogError> {
        let heard_at = self.peers.table.borrow().current_peer_heard_at;
        let state = self.progress.state.borrow();
        let may_yet_catch_up = heard_at.is_some_and(|time| time.elapsed() < READY_ANYWAY_AFTER) && !state.is_stuck();
        let limit = if may_yet_catch_up { READY_ANYWAY_BESIDE_OTHERS_AFTER } else { READY_ANYWAY_AFTER };
        let gives_up = state.advanced_at.elapsed() > limit;
        let has_given_up = self.has_given_up_waiting.fetch_or(gives_up, Ordering::Relaxed) || gives_up;
        if state.has_caught_up || has_given_up { Ok(()) } else { state.current_since(None).map(drop) }
    }
}
