//! `claimward dev`: claimward and real nats-servers in one folder.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use clap::Args;
use futures_util::future::{join_all, select_all, try_join_all};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep, timeout},
};
use tracing::Level;

use super::{
    Error,
    demo::{self, Demo},
    init, logging, say,
    serve::{Service, Signals},
};
use crate::config::{ConfigSource, Mode};

const START_TIMEOUT: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);
const SERVER_LOG: &str = "nats-server.log";

/// nats-server 2.10 leaves a server out of about one new JetStream cluster in ten, until it restarts.
const CLUSTER_STARTS: usize = 3;

#[derive(Args)]
pub struct Options {
    /// Where keys, configuration and data are kept. It is set up, with the ports below, if it is not yet
    /// [default: .dev, or a folder in it for another mode or more replicas]
    #[arg(long)]
    dir: Option<PathBuf>,

    /// Exit after the demonstration
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    setup: init::Setup,
}

pub async fn run(options: Options) -> Result<(), Error> {
    let (Options { dir, once, setup }, mut signals) = (options, Signals::listen()?);
    let base = Path::new(if setup.mode == Mode::Config { ".dev/config" } else { ".dev" });
    let dir = dir.unwrap_or_else(|| {
        if setup.replicas == 1 { base.into() } else { base.join(format!("replicas-{}", setup.replicas)) }
    });
    prepare(&dir, &setup)?;
    let mut pods = Vec::new();
    for folder in init::pod_folders(&dir, setup.replicas) {
        let service = Service::start(ConfigSource::File(folder.join(init::CONFIG))).await?;
        pods.push(Pod { service, server: Server { program: setup.nats_server.clone(), folder, child: None } });
    }
    let mut logged_in = None;
    let outcome = tokio::select! {
        () = signals.stop() => Ok(false),
        shown = demonstrate(&mut pods, &dir, once) => shown.map(|client| logged_in = client).map(|()| !once),
    };
    let outcome = match outcome {
        // A signal that came just as the demonstration ended has reached only this listener.
        Ok(true) => tokio::select! {
            () = signals.stop() => Ok(()),
            outcome = keep_running(&mut pods) => outcome,
        },
        ended => ended.map(drop),
    };
    drop(logged_in);
    // Stop every claimward before any server, since its last writes need all the servers.
    let (services, mut servers): (Vec<_>, Vec<_>) = pods.into_iter().map(|pod| (pod.service, pod.server)).unzip();
    let stopped = join_all(services.into_iter().map(Service::stop)).await;
    let servers_stopped = join_all(servers.iter_mut().map(Server::stop)).await;
    [outcome].into_iter().chain(stopped).chain(servers_stopped).collect()
}

fn prepare(dir: &Path, setup: &init::Setup) -> Result<(), Error> {
    let is_set_up = |count| init::pod_folders(dir, count).iter().all(|pod| pod.join(init::CONFIG).exists());
    match init::REPLICAS.into_iter().rfind(|&count| is_set_up(count)) {
        Some(_) if dir.join(init::AUTH_CONFIG).exists() != (setup.mode == Mode::Config) => {
            Err(format!("{} is set up for the other --mode; name another --dir", dir.display()).into())
        }
        Some(count) if count == setup.replicas => Ok(()),
        Some(count) => Err(format!("{} is set up for --replicas {count}; name another --dir", dir.display()).into()),
        None => {
            init::write(dir, setup)?;
            say(format!("Wrote keys and configuration to {}.", dir.display()))
        }
    }
}

/// Returns the client that the demonstration leaves connected, if there is one.
async fn demonstrate(pods: &mut [Pod], dir: &Path, once: bool) -> Result<Option<async_nats::Client>, Error> {
    let mut starts_left = 1;
    if pods.len() > 1 {
        starts_left = CLUSTER_STARTS;
        say("Starting each server when its replica is ready. With no log to read yet, that takes 10 s.")?;
    }
    loop {
        try_join_all(pods.iter_mut().map(Pod::start_server)).await?;
        let Some(reason) = wait_for_writes(pods).await? else { break };
        starts_left -= 1;
        if starts_left == 0 {
            return Err(reason.into());
        }
        say(format!("Restarting the servers, since writes are not possible yet: {reason}"))?;
        try_join_all(pods.iter_mut().map(|pod| pod.server.stop())).await?;
    }
    // Logging starts only now: until the servers are up it would show nothing but failed connections.
    logging::Options::text(Level::ERROR).install();
    let configs: Vec<_> = pods.iter().map(|pod| pod.service.reconciler.config()).collect();
    let demo = Demo::new(&configs, dir, once)?;
    tokio::select! {
        shown = demo.run() => shown,
        (ended, ..) = select_all(pods.iter_mut().map(|pod| Box::pin(pod.server.ended()))) => Err(ended),
    }
}

/// Returns why writes are still not possible at the timeout. A server that ends is an error.
async fn wait_for_writes(pods: &mut [Pod]) -> Result<Option<String>, Error> {
    let (deadline, count) = (Instant::now() + START_TIMEOUT, pods.len());
    let waits = pods.iter_mut().map(async |Pod { service, server }| {
        while let Some(reason) = why_not_ready(service, count).await? {
            if Instant::now() > deadline {
                return Ok(Some(format!("{reason}; see {}", server.log().display())));
            }
            if let Ok(ended) = timeout(POLL, server.ended()).await {
                return Err(ended);
            }
        }
        Ok(None)
    });
    Ok(try_join_all(waits).await?.into_iter().flatten().next())
}

/// A replica is writable with a quorum, but this waits for every server, so that the receipts shown name them all.
async fn why_not_ready(service: &Service, servers: usize) -> Result<Option<String>, Error> {
    let name = service.reconciler.config().default_cluster.clone().ok_or("dev needs a default_cluster")?;
    if let Err(failure) = service.reconciler.writable(&name) {
        return Ok(Some(failure.to_string()));
    }
    let present = service.reconciler.status(&name).await?.servers.len();
    Ok((present < servers).then(|| format!("only {present} of {servers} servers answer")))
}

async fn keep_running(pods: &mut [Pod]) -> Result<(), Error> {
    // Each replica listens for itself, so that a SIGHUP reloads them all.
    let mut signals = pods.iter().map(|_| Signals::listen()).collect::<Result<Vec<_>, _>>()?;
    say(match pods.len() {
        1 => "claimward and nats-server are running. Ctrl-C stops both.".into(),
        count => format!("{count} replicas of claimward and {count} servers are running. Ctrl-C stops them all."),
    })?;
    let runs = pods.iter_mut().zip(&mut signals).map(|(pod, signals)| {
        Box::pin(async {
            tokio::select! {
                outcome = pod.service.run_until_stopped(signals) => outcome,
                ended = pod.server.ended() => Err(ended),
            }
        })
    });
    select_all(runs).await.0
}

struct Pod {
    service: Service,
    server: Server,
}

impl Pod {
    /// Holds the server back as a startup probe does.
    async fn start_server(&mut self) -> Result<(), Error> {
        let (http, url) = (demo::http()?, format!("http://{}/readyz", self.service.reconciler.config().listen.ops));
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let answer = http.get(&url).send().await?;
            if answer.status().is_success() {
                return self.server.start();
            }
            if Instant::now() > deadline {
                return Err(format!("claimward does not become ready: {}", answer.text().await?.trim()).into());
            }
            sleep(POLL).await;
        }
    }
}

struct Server {
    program: PathBuf,
    folder: PathBuf,
    child: Option<Child>,
}

impl Server {
    fn start(&mut self) -> Result<(), Error> {
        let log = File::create(self.log())?;
        // The child starts in another folder, where a relative path would mean something else.
        let is_path = self.program.components().count() > 1;
        let program = if is_path { std::path::absolute(&self.program)? } else { self.program.clone() };
        let mut command = Command::new(&program);
        command
            .args(["-c", init::SERVER_CONFIG])
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        // In a group of its own, so that Ctrl-C does not stop it before claimward has finished its writes.
        let child = command.process_group(0).kill_on_drop(true).spawn().map_err(|error| {
            format!(
                "cannot run {}: {error}; install nats-server 2.10.17 or later, or name it with --nats-server",
                program.display()
            )
        })?;
        self.child = Some(child);
        Ok(())
    }

    async fn ended(&mut self) -> Error {
        let Some(child) = &mut self.child else { return std::future::pending().await };
        match child.wait().await {
            Ok(status) => format!("nats-server has ended ({status}); see {}", self.log().display()).into(),
            Err(error) => error.into(),
        }
    }

    async fn stop(&mut self) -> Result<(), Error> {
        let Some(mut child) = self.child.take() else { return Ok(()) };
        if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            kill_process(pid, Signal::INT)?;
        }
        timeout(STOP_TIMEOUT, child.wait()).await.map_err(|_| "nats-server did not stop, and was killed")??;
        Ok(())
    }

    fn log(&self) -> PathBuf {
        self.folder.join(SERVER_LOG)
    }
}
