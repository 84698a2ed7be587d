//! The claimward process and its configuration.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Finished, Folder, Http, Port, Process, Reply, eventually};

pub const ADMIN_TOKEN: &str = "admin-token-5c1f0e7b9a3d";
pub const MASTER_KEY: &str = "8f3a1c5e7b9d0f2a4c6e8b1d3f5a7c9e0b2d4f6a8c1e3b5d7f9a0c2e4b6d8f1a";

pub struct Ward {
    pub process: Process,
    /// Written as TOML at each start and reload.
    pub config: Value,
    pub flags: Vec<&'static str>,
    /// Another release than the one under test.
    pub binary: Option<std::ffi::OsString>,
    pub resolver_port: Port,
    pub api_port: Port,
    pub ops_port: Port,
    pub resolver: Http,
    pub ops: Http,
    name: String,
    folder: Folder,
}

impl Ward {
    pub fn new(folder: &Folder) -> Self {
        Self::named(folder, "claimward")
    }

    /// The name is that of its configuration file and its log.
    pub fn named(folder: &Folder, name: &str) -> Self {
        let (resolver_port, api_port, ops_port) = (Port::reserve(), Port::reserve(), Port::reserve());
        folder.write("master.key", MASTER_KEY);
        folder.write("admin.token", ADMIN_TOKEN);
        let config = json!({
            "data_dir": "data",
            "master_key_file": "master.key",
            "listen": {"resolver": resolver_port.address(), "api": api_port.address(), "ops": ops_port.address()},
            "api": {"tokens": [{"name": "admin", "token_file": "admin.token", "scopes": ["admin"]}]},
            "clusters": {},
        });
        Self {
            process: Process::named(folder, name),
            name: name.to_owned(),
            config,
            flags: Vec::new(),
            binary: None,
            resolver: Http::at(&resolver_port),
            ops: Http::at(&ops_port),
            resolver_port,
            api_port,
            ops_port,
            folder: folder.clone(),
        }
    }

    /// The binary, with none of the caller's environment. `CLAIMWARD_BINARY` names another, such as an earlier release.
    pub fn command() -> Command {
        let binary = std::env::var_os("CLAIMWARD_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_claimward").into());
        let mut command = Command::new(binary);
        command.env_clear();
        command
    }

    /// Writes the configuration, and returns a subcommand that reads it.
    pub fn configured(&self, subcommand: &str) -> Command {
        self.write_config();
        let mut command = self.binary.as_ref().map_or_else(Self::command, Command::new);
        command.env_clear().args([subcommand, "--config"]).arg(self.folder.path(&format!("{}.toml", self.name)));
        command
    }

    pub async fn start(&mut self) {
        let mut command = self.configured("serve");
        command.args(&self.flags);
        self.start_as(&mut command).await;
    }

    pub async fn start_as(&mut self, command: &mut Command) {
        self.process.spawn(command);
        eventually("claimward is ready", async || {
            self.process.assert_running();
            self.ops.answers("/readyz").await
        })
        .await;
    }

    /// Expects `serve` to exit with 1, and returns what it said.
    pub async fn refusal_to_start(&self) -> String {
        Finished::run(&mut self.configured("serve")).await.failed()
    }

    pub async fn stop(&mut self) {
        self.process.signal(Signal::TERM);
        assert_eq!(self.process.exit().await.code(), Some(0));
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    pub fn reload(&self) {
        self.write_config();
        self.process.signal(Signal::HUP);
    }

    pub fn write_config(&self) {
        self.folder.write(&format!("{}.toml", self.name), toml::to_string(&self.config).unwrap());
    }

    /// Adds a token to the configuration, and returns a client that presents it.
    pub fn add_token(&mut self, name: &str, scopes: &[&str]) -> Http {
        let (token, file) = (format!("{name}-token-7e2b4d6f8a0c"), format!("{name}.token"));
        self.folder.write(&file, &token);
        self.tokens().push(json!({"name": name, "token_file": file, "scopes": scopes}));
        Http::at(&self.api_port).with_token(&token)
    }

    pub fn tokens(&mut self) -> &mut Vec<Value> {
        self.config["api"]["tokens"].as_array_mut().unwrap()
    }

    /// Takes a key out of the table at a JSON pointer.
    pub fn unset(&mut self, table: &str, key: &str) {
        self.config.pointer_mut(table).unwrap().as_object_mut().unwrap().remove(key).unwrap();
    }

    pub async fn lookup(&self, account: &str) -> Reply {
        self.resolver.get(&format!("/jwt/v1/accounts/{account}")).await
    }

    pub async fn lookup_in(&self, cluster: &str, account: &str) -> Reply {
        self.resolver.get(&format!("/clusters/{cluster}/jwt/v1/accounts/{account}")).await
    }

    /// This counts as a lookup, so the account's next update waits for it to land.
    pub async fn served(&self, account: &str) -> String {
        let reply = self.lookup(account).await;
        reply.ok();
        reply.text
    }

    /// The sum of a family's samples that have these labels, given as `name=value`.
    pub async fn metric(&self, family: &str, labels: &[&str]) -> f64 {
        let reply = self.ops.get("/metrics").await;
        reply.ok();
        let matching = reply.text.lines().filter_map(|line| {
            let (series, value) = line.strip_prefix(family)?.rsplit_once(' ')?;
            let present: Vec<_> = series.trim_matches(['{', '}']).split(',').map(|l| l.replace('"', "")).collect();
            let is_family = series.is_empty() || series.starts_with('{');
            (is_family && labels.iter().all(|label| present.iter().any(|l| l == label))).then_some(value)
        });
        matching.map(|value| value.parse::<f64>().unwrap()).sum()
    }

    pub async fn wait_for_metric(&self, family: &str, labels: &[&str], value: f64) {
        let what = format!("{family} {labels:?} is {value}");
        eventually(&what, async || self.metric(family, labels).await == value).await;
    }
}
