//! `claimward dev`: claimward and a real nats-server in one folder.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use clap::Args;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep, timeout},
};
use tracing::Level;

use super::{
    Error,
    demo::Demo,
    init, logging, say,
    serve::{Service, Signals},
};
use crate::config::Origin;

const START_TIMEOUT: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const SERVER_LOG: &str = "nats-server.log";

#[derive(Args)]
pub struct Options {
    /// Where keys, configuration and data are kept. It is set up, with the ports below, if it is not yet
    #[arg(long, default_value = ".dev")]
    dir: PathBuf,

    /// Exit after the demonstration
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    setup: init::Options,
}

pub async fn run(options: Options) -> Result<(), Error> {
    let (mut signals, config) = (Signals::listen()?, options.dir.join(init::CONFIG));
    if !config.exists() {
        init::write(&options.dir, &options.setup)?;
        say(format!("Wrote keys and configuration to {}.", options.dir.display()))?;
    }
    let mut service = Service::start(Origin::File(config)).await?;
    let mut server = start_server(&options)?;
    let log = options.dir.join(SERVER_LOG);
    let session = async {
        tokio::select! {
            () = signals.stop() => return Ok(()),
            shown = demonstrate(&service, &options.dir) => shown?,
        }
        if options.once {
            return Ok(());
        }
        say("claimward and nats-server are running. Ctrl-C stops both.")?;
        service.run_until_stopped(&mut signals).await
    };
    let outcome = tokio::select! {
        outcome = session => outcome,
        status = server.wait() => Err(format!("nats-server has ended ({}); see {}", status?, log.display()).into()),
    };
    outcome.and(service.stop().await).and(stop_server(server).await)
}

async fn demonstrate(service: &Service, dir: &Path) -> Result<(), Error> {
    let (config, deadline) = (service.reconciler.config(), Instant::now() + START_TIMEOUT);
    let name = config.default_cluster.as_deref().ok_or("dev needs a default_cluster")?;
    while let Err(failure) = service.reconciler.writable(name) {
        if Instant::now() > deadline {
            return Err(format!("{failure}; see {}", dir.join(SERVER_LOG).display()).into());
        }
        sleep(Duration::from_millis(20)).await;
    }
    // Only now, since until the server is up the log has nothing but failed connections.
    logging::Options::text(Level::ERROR).install();
    Demo::new(&config, &config.clusters[name], dir)?.run().await
}

fn start_server(options: &Options) -> Result<Child, Error> {
    let log = File::create(options.dir.join(SERVER_LOG))?;
    // The child starts in another folder, where a relative path would mean something else.
    let is_path = options.setup.nats_server.components().count() > 1;
    let program =
        if is_path { std::path::absolute(&options.setup.nats_server)? } else { options.setup.nats_server.clone() };
    let mut command = Command::new(&program);
    command
        .args(["-c", init::SERVER_CONFIG])
        .current_dir(&options.dir)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    // In a group of its own, so that Ctrl-C does not stop it before claimward has finished its writes.
    let child = command.process_group(0).kill_on_drop(true).spawn();
    child.map_err(|error| {
        format!(
            "cannot run {}: {error}; install nats-server 2.10 or later, or name it with --nats-server",
            program.display()
        )
        .into()
    })
}

async fn stop_server(mut server: Child) -> Result<(), Error> {
    if let Some(pid) = server.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        kill_process(pid, Signal::INT)?;
    }
    timeout(STOP_TIMEOUT, server.wait()).await.map_err(|_| "nats-server did not stop, and was killed")??;
    Ok(())
}
