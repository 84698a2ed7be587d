//! Wires the parts together, and takes them down in the order that finishes every write.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    response::{IntoResponse, Response},
};
use hyper::{Request, body::Incoming, service::Service as _};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    signal::unix::{Signal, SignalKind, signal},
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use super::{Error, logging};
use crate::{
    accounts::Accounts,
    callout,
    config::{ConfigSource, LoadedConfig},
    delivery::Clusters,
    direct::Direct,
    http::{
        Listener,
        api::{self, Api},
        ops::{self, Ops},
        resolver,
    },
    log::{Log, MasterKeyProvider},
    logins::Logins,
    metrics::Metrics,
    reconcile::{Reconciler, Services},
    store::Store,
};

/// How long connections may take to get their answers once every write has ended.
const LAST_ANSWERS: Duration = Duration::from_secs(2);
const TIDY_EVERY: Duration = Duration::from_secs(60);

/// Three listeners with the most connections that can be configured, and some to spare.
const MAX_FILES: u64 = 200_000;

pub async fn run(source: ConfigSource, logging: logging::Options) -> Result<(), Error> {
    logging.install();
    let mut signals = Signals::listen()?;
    let mut service = Service::start(source).await?;
    let outcome = service.run_until_stopped(&mut signals).await;
    tokio::select! {
        stopped = service.stop() => outcome.and(stopped),
        () = signals.stop() => Err("stopped at once by a second signal; stored writes are delivered after the next start".into()),
    }
}

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Signals {
    pub fn listen() -> Result<Self, Error> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    pub async fn stop(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

pub struct Service {
    pub reconciler: Arc<Reconciler>,
    store: Store,
    reload: Arc<Notify>,
    writes: TaskTracker,
    stop_api: CancellationToken,
    stop_rest: CancellationToken,
    tasks: JoinSet<()>,
    _threads: [Threads; 2],
}

/// A runtime for one kind of work, so that a flood of another kind cannot queue up ahead of it.
struct Threads {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Threads {
    fn new(name: &str, count: usize) -> std::io::Result<Self> {
        let runtime =
            Builder::new_multi_thread().worker_threads(count.clamp(1, 8)).thread_name(name).enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for Threads {
    /// A runtime's own `drop` blocks, which async code must not.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Service {
    /// Returns when all three listeners serve.
    pub async fn start(source: ConfigSource) -> Result<Self, Error> {
        let LoadedConfig { config, fingerprint, .. } = source.read();
        let config = config?;
        info!(version = env!("CARGO_PKG_VERSION"), "starting");
        raise_file_limit();
        let (store, metrics, listen) = (Store::open(&config.data_dir)?, Arc::new(Metrics::new()), config.listen);
        let resolver_listener = Listener::bind("resolver", listen.resolver, listen, &metrics).await?;
        let api_listener = Listener::bind("api", listen.api, listen, &metrics).await?;
        let ops_listener = Listener::bind("ops", listen.ops, listen, &metrics).await?;

        let (log, clusters) = (Log::open(store.clone(), &config).await?, Arc::<Clusters>::default());
        let master_keys = Arc::new(MasterKeyProvider::new(store.clone(), log.clone()));
        let logins = Arc::new(Logins::new(store.clone(), log.clone(), clusters.clone(), master_keys.clone()));
        let accounts =
            Arc::new(Accounts::new(store.clone(), log.clone(), clusters.clone(), master_keys.clone(), logins.clone()));
        let parts = Services {
            store: store.clone(),
            log,
            clusters,
            resolver: Arc::default(),
            master_keys,
            logins,
            accounts,
            metrics,
        };
        let reconciler = Arc::new(Reconciler::start(parts.clone(), config).await?);
        let Services { clusters, resolver, logins, metrics, accounts, log, .. } = parts.clone();
        let direct = Direct { accounts, clusters: clusters.clone(), store: store.clone(), log: log.clone() };

        let (writes, reload, mut tasks) = (TaskTracker::new(), Arc::new(Notify::new()), JoinSet::new());
        let (stop_api, stop_rest) = (CancellationToken::new(), CancellationToken::new());
        let api = api::router(Api::new(parts, reconciler.clone(), writes.clone()), metrics.clone());
        // Lookups get every core, as each may wait for the disk. Logins mostly find their records cached, and their
        // server spends five times as much CPU on them.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (lookup_threads, callout_threads) = (Threads::new("lookups", cores)?, Threads::new("callouts", cores / 2)?);
        let runtimes = vec![Handle::current(), lookup_threads.handle.clone(), callout_threads.handle.clone()];
        let ops = ops::router(Ops {
            reconciler: reconciler.clone(),
            store: store.clone(),
            log: log.clone(),
            metrics,
            runtimes,
        });

        let lookups = move |request, _| resolver::answer(resolver.clone(), request);
        tasks.spawn_on(resolver_listener.serve(|| None, lookups, stop_rest.clone()), &lookup_threads.handle);
        let current = reconciler.clone();
        let tls = move || current.config().tls.clone();
        tasks.spawn(api_listener.serve(tls, move |request, peer| route(api.clone(), request, peer), stop_api.clone()));
        tasks.spawn(ops_listener.serve(
            || None,
            move |request, peer| route(ops.clone(), request, peer),
            stop_rest.clone(),
        ));

        let (all, witnesses, checker) = (clusters.clone(), clusters.clone(), logins.clone());
        let callouts = async move { all.for_each(|deliverer| callout::serve(deliverer, checker.clone())).await };
        tasks.spawn_on(until(&stop_rest, callouts), &callout_threads.handle);
        tasks.spawn(until(
            &stop_rest,
            async move { clusters.for_each(|deliverer| direct.clone().serve(deliverer)).await },
        ));

        let (current, asked) = (reconciler.clone(), reload.clone());
        tasks.spawn(until(&stop_api, async move {
            tokio::join!(
                current.follow(source, fingerprint, &asked),
                keep_pruning(&log, &current, &witnesses),
                logins.finisher.run()
            );
        }));
        Ok(Self {
            reconciler,
            store,
            reload,
            writes,
            stop_api,
            stop_rest,
            tasks,
            _threads: [lookup_threads, callout_threads],
        })
    }

    pub async fn run_until_stopped(&mut self, signals: &mut Signals) -> Result<(), Error> {
        loop {
            tokio::select! {
                _ = signals.hang_up.recv() => self.reload.notify_one(),
                _ = signals.terminate.recv() => return Ok(()),
                _ = signals.interrupt.recv() => return Ok(()),
                // Half a claimward would answer lookups and never deliver. A restart mends that.
                _ = self.tasks.join_next() => return Err("a listener or a responder has crashed".into()),
                () = self.reconciler.crashed() => return Err("a cluster's background work has crashed".into()),
            }
        }
    }

    /// Lookups and the system connections outlast the writes, whose delivery needs them.
    pub async fn stop(mut self) -> Result<(), Error> {
        info!(writes = self.writes.len(), "stopping");
        self.stop_api.cancel();
        self.writes.close();
        self.writes.wait().await;
        self.reconciler.stop().await;
        self.stop_rest.cancel();
        if timeout(LAST_ANSWERS, async { while self.tasks.join_next().await.is_some() {} }).await.is_err() {
            warn!("closed connections that had not read their answers");
        }
        self.store.flush_lazy_writes().await?;
        info!("stopped");
        Ok(())
    }
}

fn until<F: Future<Output = ()>>(stop: &CancellationToken, work: F) -> impl Future<Output = ()> + use<F> {
    let stopped = stop.clone().run_until_cancelled_owned(work);
    async { stopped.await.unwrap_or_default() }
}

/// The usual soft limit of 1024 is less than the listeners may take, and the store and lookups need files too.
fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(MAX_FILES);
    if limit.current.is_some_and(|current| current < wanted)
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit })
    {
        warn!(%error, limit = limit.current, "cannot raise the limit on open files");
    }
}

async fn route(router: Router, mut request: Request<Incoming>, peer: IpAddr) -> Response {
    request.extensions_mut().insert(peer);
    TowerToHyperService::new(router).call(request).await.into_response()
}

async fn keep_pruning(log: &Log, reconciler: &Reconciler, clusters: &Clusters) {
    loop {
        let retention = reconciler.config().audit_retention;
        sleep(retention.map_or(TIDY_EVERY, |retention| TIDY_EVERY.min(retention))).await;
        // A clock that has jumped ahead would erase them all, so some cluster has to vouch for it.
        let deliverers: Vec<_> = clusters.names().iter().filter_map(|name| clusters.get(Some(name)).ok()).collect();
        let mut known =
            deliverers.iter().map(|deliverer| &deliverer.cluster).filter(|one| !one.server_clocks().is_empty());
        if !known.any(|cluster| cluster.check_clocks(TIDY_EVERY).is_ok()) {
            warn!("old entries are kept for now, as no cluster's clocks are known to agree with claimward's");
        } else if let Err(error) = log.prune(reconciler.config().audit_retention).await {
            warn!(%error, "old entries could not be removed; will try again");
        }
    }
}
