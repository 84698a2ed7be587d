//! A claimward whose process a test can measure and constrain.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};

pub use crate::callout::harness::*;

pub struct Watched(Pid);

impl Watched {
    /// Like `Rig::up`.
    pub async fn up(rig: &mut Rig) -> Self {
        Self::up_after(rig, "").await
    }

    pub async fn up_after(rig: &mut Rig, prelude: &str) -> Self {
        let watched = Self::start_after(rig, prelude).await;
        rig.nats.start().await;
        rig.settle().await;
        watched
    }

    /// Starts claimward from a shell that has run some commands, and that leaves its process id behind.
    pub async fn start_after(rig: &mut Rig, prelude: &str) -> Self {
        let script = format!("echo $$ >\"$0\"\n{prelude}\nexec \"$@\"");
        let (serve, mut shell) = (rig.ward.configured("serve"), Command::new("sh"));
        shell.env_clear().args(["-ec", &script]).arg(rig.folder.path("pid"));
        rig.ward.start_as(shell.arg(serve.get_program()).args(serve.get_args())).await;
        Self(Pid::from_raw(rig.folder.read("pid").trim().parse().unwrap()).unwrap())
    }

    /// No file can be written beyond this offset.
    pub fn limit_files_to(&self, bytes: Option<u64>) {
        prlimit(Some(self.0), Resource::Fsize, Rlimit { current: bytes, ..getrlimit(Resource::Fsize) }).unwrap();
    }

    pub fn peak_memory(&self) -> i64 {
        self.status("VmHWM:") * 1024
    }

    /// Without the pages of the program, which are read in as they are first used.
    pub fn memory(&self) -> i64 {
        self.status("RssAnon:") * 1024
    }

    pub fn open_files(&self) -> i64 {
        fs::read_dir(format!("/proc/{}/fd", self.0)).unwrap().count() as i64
    }

    /// In user and kernel mode together, to a hundredth.
    pub fn cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0)).unwrap();
        let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
        fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
    }

    fn status(&self, field: &str) -> i64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        value.trim_end_matches("kB").trim().parse().unwrap()
    }
}

/// A number from the environment, for a longer run.
pub fn knob(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{variable} is no number")))
}

pub fn allow_many_sockets() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

/// Objects within objects, this many in all.
pub fn nested(depth: usize) -> Value {
    (0..depth).fold(json!(1), |inner, _| json!({"a": inner}))
}
