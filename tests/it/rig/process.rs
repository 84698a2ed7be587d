//! Child processes that end with the test, and whose output explains a failure.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Once;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

use super::{Folder, eventually};

thread_local! {
    /// Repeated after each log, so that the end of a failure's output says what failed.
    static FAILURE: RefCell<String> = const { RefCell::new(String::new()) };
}

fn remember_failures() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |failure| {
            FAILURE.set(failure.to_string().chars().take(1000).collect());
            report(failure);
        }));
    });
}

/// One program's place in a test. It can be started many times, and keeps one log.
pub struct Process {
    folder: Folder,
    name: String,
    child: Option<Child>,
    leads_group: bool,
}

impl Process {
    pub fn named(folder: &Folder, name: &str) -> Self {
        remember_failures();
        Self { folder: folder.clone(), name: name.to_owned(), child: None, leads_group: false }
    }

    pub fn spawn(&mut self, command: &mut Command) {
        assert!(self.child.is_none(), "{} is already running", self.name);
        let path = self.folder.path(&format!("{}.log", self.name));
        let log = File::options().create(true).append(true).open(path).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        self.child = Some(command.spawn().unwrap());
    }

    /// For a program with children of its own, which must not outlive a failed test.
    pub fn spawn_group(&mut self, command: &mut Command) {
        self.spawn(command.process_group(0));
        self.leads_group = true;
    }

    pub fn is_started(&self) -> bool {
        self.child.is_some()
    }

    pub fn assert_running(&mut self) {
        let status = self.child.as_mut().unwrap().try_wait().unwrap();
        assert!(status.is_none(), "{} ended: {status:?}", self.name);
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(self.child.as_ref().unwrap());
        kill_process(pid, signal).unwrap();
        if signal == Signal::STOP {
            // Its other threads run on until the one that takes the signal gets a core.
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(pid), options).unwrap();
        }
    }

    pub async fn exit(&mut self) -> ExitStatus {
        let child = self.child.as_mut().unwrap();
        eventually(&format!("{} exits", self.name), async || child.try_wait().unwrap().is_some()).await;
        self.child.take().unwrap().wait().unwrap()
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            if self.leads_group {
                kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
            }
            child.kill().ok();
            child.wait().ok();
        }
    }

    pub fn log(&self) -> String {
        let bytes = fs::read(self.folder.path(&format!("{}.log", self.name))).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(60)..];
            eprintln!("----- {} -----\n{}", self.name, tail.join("\n"));
            FAILURE.with_borrow(|failure| eprintln!("----- the test {failure}"));
        }
    }
}

/// What a command that ran to its end left behind.
pub struct Finished {
    pub code: Option<i32>,
    pub output: String,
}

impl Finished {
    pub async fn run(command: &mut Command) -> Self {
        let mut process = Process::named(&Folder::temporary(), "command");
        process.spawn_group(command);
        let code = process.exit().await.code();
        Self { code, output: process.log() }
    }

    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.output);
        self.output
    }

    #[track_caller]
    pub fn failed(self) -> String {
        assert_eq!(self.code, Some(1), "{}", self.output);
        self.output
    }
}
