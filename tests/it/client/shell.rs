//! Runs the binary in a test's folder, with its two outputs apart.

use std::{
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
};

use rustix::pty;
use tokio::{io::AsyncWriteExt, net::TcpListener, task::JoinHandle, time::timeout};

use crate::rig::*;

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Rig {
    /// The line is split at spaces. The command has the API's URL and an admin token.
    pub(super) fn client(&self, line: &str) -> Command {
        let mut command = Ward::command();
        command.args(line.split(' ')).current_dir(self.folder.path(""));
        command.env("CLAIMWARD_URL", format!("http://{}", self.ward.api_port.address()));
        command.env("CLAIMWARD_API_TOKEN", ADMIN_TOKEN);
        command
    }

    pub(super) async fn cli(&self, line: &str) -> Ran {
        self.piped(line, "").await
    }

    pub(super) async fn piped(&self, line: &str, input: impl AsRef<[u8]>) -> Ran {
        Ran::of(self.client(line), input.as_ref()).await
    }

    pub(super) async fn cli_with(&self, line: &str, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Ran {
        let mut command = self.client(line);
        prepare(&mut command);
        Ran::of(command, b"").await
    }

    /// From a shell that has run some commands.
    pub(super) async fn cli_after(&self, prelude: &str, line: &str) -> Ran {
        let (client, mut shell) = (self.client(line), Command::new("sh"));
        shell.env_clear().envs(client.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell
            .args(["-ec", &format!("{prelude}; exec \"$0\" \"$@\"")])
            .arg(client.get_program())
            .args(client.get_args());
        shell.current_dir(self.folder.path(""));
        Ran::of(shell, b"").await
    }

    /// With a terminal for its input, on which this has been typed.
    pub(super) async fn typed(&self, line: &str, keys: &str) -> Ran {
        let keyboard = pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY).unwrap();
        pty::grantpt(&keyboard).and_then(|()| pty::unlockpt(&keyboard)).unwrap();
        rustix::io::write(&keyboard, keys.as_bytes()).unwrap();
        let terminal = pty::ptsname(&keyboard, Vec::new()).unwrap();
        self.cli_after(&format!("exec <{}", terminal.to_str().unwrap()), line).await
    }

    #[track_caller]
    pub(super) fn private_file(&self, name: &str) -> String {
        assert_eq!(self.folder.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
        self.folder.read(name)
    }
}

impl Ran {
    async fn of(command: Command, input: &[u8]) -> Self {
        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        // A command may end without reading it.
        child.stdin.take().unwrap().write_all(input).await.ok();
        // An `apply` of hundreds of shares takes minutes in a debug build.
        let output = timeout(8 * PATIENCE, child.wait_with_output()).await.expect("the command ends").unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn prints(self, parts: &[&str]) -> String {
        let stdout = self.ok();
        assert!(parts.iter().all(|part| stdout.contains(part)), "{parts:?} in {stdout}");
        stdout
    }

    #[track_caller]
    pub fn exits(self, code: i32, complaint: &str) -> Self {
        assert!(self.code == Some(code) && self.stderr.contains(complaint), "{:?}: {}", self.code, self.stderr);
        self
    }
}

/// Stands in for the API: gives each answer to one request, and returns the requests.
pub async fn stand_in(answers: Vec<(&'static str, Value)>) -> (String, JoinHandle<Vec<String>>) {
    use tokio::io::AsyncReadExt;

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serve = async move {
        let mut requests = Vec::new();
        for (head, body) in answers {
            let (mut stream, mut request) = (listener.accept().await.unwrap().0, Vec::new());
            while !request.ends_with(if request.starts_with(b"GET") { b"\r\n\r\n" } else { b"}" }) {
                assert_ne!(stream.read_buf(&mut request).await.unwrap(), 0);
            }
            requests.push(String::from_utf8(request).unwrap());
            stream.write_all(format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n{body}").as_bytes()).await.unwrap();
        }
        requests
    };
    (url, tokio::spawn(async { timeout(PATIENCE, serve).await.unwrap() }))
}

/// As PowerShell saves it.
pub fn utf16(text: &str) -> Vec<u8> {
    format!("\u{FEFF}{}\r\n", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}
