//! A child process, and what Linux has counted for it.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::time::sleep;

use crate::Result;

/// The unit of the times in /proc.
const TICK: Duration = Duration::from_millis(10);

/// A `full` resolver reads every file before it listens.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Refuses if one of its ports is taken, or the load would go to somebody else's program.
    pub fn start(command: &mut Command, folder: &Path, name: &str, ports: &[u16]) -> Result<Self> {
        for &port in ports {
            TcpListener::bind(("127.0.0.1", port)).map_err(|error| format!("{name} needs port {port}: {error}"))?;
        }
        let log = folder.join(format!("{name}.log"));
        let file = File::create(&log)?;
        let child = command.current_dir(folder).stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: child.map_err(|error| format!("cannot start {name}: {error}"))?, log })
    }

    /// Tries until it works, for as long as the process lives.
    pub async fn until<T>(&mut self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            let error = match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            if self.child.try_wait()?.is_some() || started.elapsed() > PATIENCE {
                return Err(format!("{error}; see {}", self.log.display()).into());
            }
            // Often enough to time a start to a few percent.
            sleep(started.elapsed() / 50).await;
        }
    }

    pub async fn until_logged(&mut self, text: &str) -> Result {
        let log = self.log.clone();
        self.until(async || ensure(fs::read_to_string(&log)?.contains(text), &format!("no {text:?} in the log"))).await
    }

    /// User and system time, of all threads.
    pub fn cpu(&self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
        times.map(|ticks| Ok(TICK * ticks.parse()?)).sum()
    }

    /// The most that has been resident.
    pub fn peak_megabytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let kibibytes = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).ok_or("no VmHWM")?;
        Ok(kibibytes.parse::<f64>()? * 1024.0 / 1e6)
    }

    pub fn signal(&self, signal: Signal) -> Result {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Lets it close its files.
    pub fn stop(mut self) -> Result {
        self.signal(Signal::TERM)?;
        ensure(self.child.wait()?.success(), &format!("an unclean stop; see {}", self.log.display()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Err(error) = self.child.kill().and_then(|()| self.child.wait()) {
            eprintln!("process {} may still be running: {error}", self.child.id());
        }
    }
}

pub fn ensure(holds: bool, problem: &str) -> Result {
    if holds { Ok(()) } else { Err(problem.into()) }
}
