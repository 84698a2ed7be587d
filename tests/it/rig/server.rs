//! One nats-server process.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use super::{Client, Folder, Http, Port, Process, User, Version, eventually};

pub struct Server {
    pub name: String,
    pub process: Process,
    pub port: Port,
    pub route_port: Port,
    pub monitor_port: Port,
    /// In place of the cluster's.
    pub resolver_url: Option<String>,
    monitor: Http,
    folder: Folder,
}

impl Server {
    pub fn named(folder: &Folder, name: String) -> Self {
        let monitor_port = Port::reserve();
        Self {
            process: Process::named(folder, &name),
            name,
            port: Port::reserve(),
            route_port: Port::reserve(),
            monitor: Http::at(&monitor_port),
            monitor_port,
            resolver_url: None,
            folder: folder.clone(),
        }
    }

    /// A file or folder of this server's own.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path(&self.name).join(name)
    }

    pub fn configure(&self, config: &str) {
        self.folder.write(&format!("{}/server.conf", self.name), config);
    }

    pub async fn start(&mut self, version: Version) {
        let ready = |process: &Process| process.log().matches("Server is ready").count();
        let before = ready(&self.process);
        let config = self.path("server.conf");
        self.process.spawn(Command::new(version.binary()).arg("-c").arg(config));
        eventually("the server is ready", async || {
            self.process.assert_running();
            ready(&self.process) > before
        })
        .await;
    }

    pub async fn stop(&mut self) {
        self.process.signal(Signal::INT);
        self.process.exit().await;
    }

    pub async fn leave_by_lame_duck(&mut self) {
        self.process.signal(Signal::USR2);
        self.process.exit().await;
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    pub fn freeze(&self) {
        self.process.signal(Signal::STOP);
    }

    pub fn wake(&self) {
        self.process.signal(Signal::CONT);
    }

    pub fn url(&self) -> String {
        format!("nats://{}", self.port.address())
    }

    pub async fn connect(&self, user: &User) -> Client {
        let client = Client::connect(&self.port.address(), user).await;
        client.unwrap_or_else(|| panic!("{} refused {}", self.name, user.id))
    }

    pub async fn admits(&self, user: &User) -> bool {
        Client::connect(&self.port.address(), user).await.is_some()
    }

    /// The account's JWT if the server has it in memory. Asking does not load it.
    pub async fn loaded(&self, account: &str) -> Option<String> {
        let detail = self.monitor(&format!("/accountz?acc={account}")).await;
        detail["account_detail"]["jwt"].as_str().map(str::to_owned)
    }

    /// Where a `full` resolver keeps the account.
    pub fn jwt_file(&self, account: &str) -> PathBuf {
        self.path(&format!("jwt/{account}.jwt"))
    }

    pub async fn monitor(&self, path: &str) -> Value {
        self.monitor.get(path).await.json
    }

    pub async fn wait_until_healthy(&self) {
        eventually("the server is healthy", async || self.monitor.get("/healthz").await.status == 200).await;
    }
}
