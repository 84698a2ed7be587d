//! A folder with keys and configuration, and the ports of the programs that run in it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

use super::{
    http::Http,
    keys::{self, API_TOKEN, Account, SIGNING_KEY},
    process::{Process, ensure},
};
use crate::{Options, Result};

/// Fixed, since a store records its cluster's URL and takes another for a move.
const FIRST_PORT: u16 = 14_200;

pub struct Site<'a> {
    options: &'a Options,
    pub folder: PathBuf,
    first_port: u16,
    /// claimward's.
    pub config: Value,
}

#[derive(Clone, Copy)]
pub enum Resolver<'a> {
    Claimward,
    Full(&'a Path),
    Memory(&'a Account),
}

/// claimward and its servers.
pub struct Running {
    pub claimward: Process,
    pub servers: Vec<Process>,
}

impl<'a> Site<'a> {
    /// Sites that run at the same time need different slots. A prepared store belongs to slot 0.
    pub fn new(options: &'a Options, slot: u16) -> Result<Self> {
        let folder = options.dir.join(format!("site-{slot}"));
        renew(&folder)?;
        let mut site = Self { options, folder, first_port: FIRST_PORT + 10 * slot, config: Value::Null };
        let address = |port| format!("127.0.0.1:{port}");
        site.config = json!({
            "data_dir": "data",
            "master_key_file": "master.key",
            "listen": {"resolver": address(site.resolver_port()), "api": address(site.api_port()), "ops": address(site.ops_port())},
            "api": {"tokens": [{"name": "bench", "token_file": "api.token", "scopes": ["admin"]}]},
            "clusters": {"main": {
                "url": site.url(),
                "operator_jwt_file": "operator.jwt",
                "operator_seed_file": "operator.nk",
                "system_creds_file": "sys.creds",
                "preload": ["sys.jwt"],
            }},
        });
        site.write("master.key", "5a".repeat(32))?;
        site.write("api.token", API_TOKEN)?;
        site.write("operator.jwt", keys::operator_jwt())?;
        site.write("operator.nk", SIGNING_KEY.seed())?;
        site.write("sys.creds", keys::system_creds())?;
        site.write("sys.jwt", Account::system().jwt)?;
        Ok(site)
    }

    pub fn on_store(options: &'a Options, store: &Path) -> Result<Self> {
        let mut site = Self::new(options, 0)?;
        site.config["data_dir"] = json!(store);
        Ok(site)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result {
        Ok(fs::write(self.folder.join(name), content)?)
    }

    /// Returns when every server is wired, and nothing is left to deliver.
    pub async fn run(&self, servers: u16) -> Result<Running> {
        let mut claimward = self.start_claimward()?;
        claimward.until(async || Http::connect(self.resolver_port()).await?.look_up("").await).await?;
        let started = self.run_servers(servers, Resolver::Claimward).await?;
        let is_ready =
            |status| ensure(Self::is_ready(&status, servers), &format!("the cluster is not ready: {status}"));
        claimward.until(async || is_ready(self.status().await?)).await?;
        Ok(Running { claimward, servers: started })
    }

    pub fn is_ready(status: &Value, servers: u16) -> bool {
        let wired = status["servers"].as_array().into_iter().flatten().filter(|server| server["wired"] == true);
        status["writable"] == true && wired.count() == usize::from(servers) && status["undelivered_accounts"] == 0
    }

    /// Returns when the copy is on disk, or claimward's first checkpoint would wait for all of it.
    pub fn copy_store(&self, store: &Path) -> Result {
        let folder = self.folder.join("data");
        renew(&folder)?;
        for entry in fs::read_dir(store)? {
            let entry = entry?;
            let copy = folder.join(entry.file_name());
            fs::copy(entry.path(), &copy)?;
            fs::File::open(copy)?.sync_all()?;
        }
        Ok(())
    }

    pub fn start_claimward(&self) -> Result<Process> {
        self.write("claimward.toml", toml::to_string(&self.config)?)?;
        let mut command = Command::new(&self.options.claimward);
        command.args(["serve", "--config", "claimward.toml"]);
        Process::start(
            &mut command,
            &self.folder,
            "claimward",
            &[self.resolver_port(), self.api_port(), self.ops_port()],
        )
    }

    pub async fn run_servers(&self, count: u16, resolver: Resolver<'_>) -> Result<Vec<Process>> {
        let mut servers = Vec::new();
        for number in 0..count {
            servers.push(self.start_server(number, count, resolver)?);
        }
        for server in &mut servers {
            server.until_logged("Server is ready").await?;
        }
        Ok(servers)
    }

    pub fn start_server(&self, number: u16, count: u16, resolver: Resolver) -> Result<Process> {
        let routes = (0..count).map(|peer| self.route(peer)).collect();
        self.start_server_with(number, &self.server_config(number, routes, resolver))
    }

    pub fn server_config(&self, number: u16, routes: Vec<String>, resolver: Resolver) -> Value {
        let (name, port, system) = (format!("nats-{number}"), self.nats_port(number), Account::system());
        let preload = |accounts: &[&Account]| {
            json!(
                accounts
                    .iter()
                    .map(|account| (account.key.clone(), account.text().into()))
                    .collect::<serde_json::Map<_, _>>()
            )
        };
        let mut config = json!({
            "server_name": name, "listen": format!("127.0.0.1:{port}"), "operator": "operator.jwt", "system_account": system.key,
        });
        match resolver {
            Resolver::Claimward => {
                config["resolver"] = format!("URL(http://127.0.0.1:{}/jwt/v1/accounts/)", self.resolver_port()).into();
            }
            Resolver::Full(first) => {
                let directory = if number == 0 { first.to_owned() } else { self.folder.join(format!("jwt-{number}")) };
                (config["resolver"], config["resolver_preload"]) =
                    (json!({"type": "full", "dir": directory}), preload(&[&system]));
            }
            Resolver::Memory(account) => {
                (config["resolver"], config["resolver_preload"]) = ("MEMORY".into(), preload(&[&system, account]));
            }
        }
        if routes.len() > 1 {
            config["cluster"] =
                json!({"name": "bench", "listen": format!("127.0.0.1:{}", self.route_port(number)), "routes": routes});
        }
        config
    }

    pub fn start_server_with(&self, number: u16, config: &Value) -> Result<Process> {
        let (name, port) = (format!("nats-{number}"), self.nats_port(number));
        let file = format!("{name}.conf");
        self.write(&file, format!("{config:#}"))?;
        let mut command = Command::new(&self.options.nats_server);
        Process::start(command.args(["-c", &file]), &self.folder, &name, &[port, self.route_port(number)])
    }

    pub async fn api(&self) -> Result<Http> {
        Http::connect(self.api_port()).await
    }

    pub async fn status(&self) -> Result<Value> {
        self.api().await?.call("GET", "/v1/clusters/main", "").await
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.nats_port(0))
    }

    pub fn nats_port(&self, server: u16) -> u16 {
        self.first_port + server
    }

    pub fn route(&self, server: u16) -> String {
        format!("nats://127.0.0.1:{}", self.route_port(server))
    }

    fn route_port(&self, server: u16) -> u16 {
        self.first_port + 3 + server
    }

    pub fn resolver_port(&self) -> u16 {
        self.first_port + 6
    }

    pub fn api_port(&self) -> u16 {
        self.first_port + 7
    }

    pub fn ops_port(&self) -> u16 {
        self.first_port + 8
    }
}

/// Leaves an empty folder.
pub fn renew(folder: &Path) -> Result {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    Ok(fs::create_dir_all(folder)?)
}
