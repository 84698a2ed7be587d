//! A cluster of nats-servers, under one operator or without any.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{
    Client, Folder, NatsConf, Operator, Port, Proxy, Resolver, SERVER_STORAGE, Server, Setup, User, eventually,
    happens, text,
};

/// Servers read `setup`, `operator`, `conf` and `resolver_url` when they start or reload, not before.
pub struct Cluster {
    pub name: String,
    pub setup: Setup,
    pub operator: Operator,
    /// Counts only without an operator.
    pub conf: NatsConf,
    pub resolver_url: String,
    pub extra_config: String,
    /// More of the `jetstream` block.
    pub jetstream_config: String,
    pub syncs_always: bool,
    /// Whether clients are told no other server's address.
    pub hides_peers: bool,
    pub servers: Vec<Server>,
    /// The last server's only ways to its peers, if the setup is severable.
    pub route_proxies: Vec<Proxy>,
    nowhere: Port,
    folder: Folder,
}

impl Cluster {
    pub fn new(folder: &Folder, name: &str, setup: Setup, mut operator: Operator, resolver_url: String) -> Self {
        let conf = NatsConf::generate();
        if !setup.has_operator {
            operator.system = conf.account("SYS");
        }
        let servers: Vec<_> = (0..setup.servers).map(|n| Server::named(folder, format!("{name}-{n}"))).collect();
        let proxied = if setup.severable { setup.servers - 1 } else { 0 };
        let route_proxies = servers[..proxied].iter().map(|peer| Proxy::to(peer.route_port.address())).collect();
        let cluster = Self {
            name: name.to_owned(),
            setup,
            operator,
            conf,
            extra_config: String::new(),
            jetstream_config: String::new(),
            syncs_always: false,
            hides_peers: false,
            resolver_url,
            servers,
            route_proxies,
            nowhere: Port::reserve(),
            folder: folder.clone(),
        };
        cluster.write_files();
        cluster
    }

    /// Writes the files that `config` names.
    pub fn write_files(&self) {
        if !self.setup.has_operator {
            return self.conf.write_files(&self.folder, &self.name);
        }
        let operator = &self.operator;
        self.folder.write(&self.file("operator.jwt"), operator.jwt());
        self.folder.write(&self.file("operator.nk"), operator.signer.seed());
        self.folder.write(&self.file("sys.jwt"), operator.sign(&operator.system));
        self.folder.write(&self.file("sys.creds"), operator.system_user.creds());
    }

    /// This cluster's table in claimward's configuration.
    pub fn config(&self) -> Value {
        let mut config = match self.setup.has_operator {
            false => NatsConf::config(&self.name),
            true => json!({
                "operator_jwt_file": self.file("operator.jwt"),
                "operator_seed_file": self.file("operator.nk"),
                "system_creds_file": self.file("sys.creds"),
                "preload": [self.file("sys.jwt")],
            }),
        };
        config["url"] = json!(self.url());
        if !self.setup.default_timeouts {
            config["deadline"] = json!(format!("{}s", self.setup.deadline.as_secs()));
        }
        config
    }

    pub fn url(&self) -> String {
        self.servers.iter().map(Server::url).collect::<Vec<_>>().join(",")
    }

    pub async fn start(&mut self) {
        for n in 0..self.servers.len() {
            self.launch(n).await;
        }
        self.wait_for_routes().await;
        if self.setup.jetstream && self.servers.len() > 1 {
            self.wait_for_meta_group().await;
        }
    }

    pub async fn stop(&mut self) {
        for server in &mut self.servers {
            server.stop().await;
        }
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    pub async fn start_server(&mut self, n: usize) {
        self.launch(n).await;
        self.wait_for_routes().await;
    }

    /// For a story that needs the server to count as gone. A busy peer can drop the route before it has read the
    /// server's last words, so they are passed on once more.
    pub async fn stop_server(&mut self, n: usize) {
        let (user, id) = (self.operator.system.user(), self.servers[n].monitor("/varz").await["server_id"].take());
        let (subject, mut witness) =
            (format!("$SYS.SERVER.{}.SHUTDOWN", text(&id)), self.servers[n].connect(&user).await);
        witness.subscribe(&subject).await;
        self.servers[n].stop().await;
        let last_words = witness.receive(&subject).await.body;
        self.running().next().unwrap().connect(&user).await.publish(&subject, &last_words).await;
    }

    pub async fn restart_server(&mut self, n: usize) {
        self.servers[n].stop().await;
        self.start_server(n).await;
    }

    /// Sends SIGHUP, and waits until the server has taken or rejected its new configuration.
    pub async fn reload_server(&self, n: usize) {
        let server = &self.servers[n];
        let reloads = || {
            let log = server.process.log();
            log.matches("Reloaded server configuration").count() + log.matches("Failed to reload").count()
        };
        let before = reloads();
        server.configure(&self.server_config(n));
        server.process.signal(Signal::HUP);
        eventually("the server has reloaded", async || reloads() > before).await;
    }

    pub fn running(&self) -> impl Iterator<Item = &Server> {
        self.servers.iter().filter(|server| server.process.is_started())
    }

    /// One connection to each running server.
    pub async fn connect_everywhere(&self, user: &User) -> Vec<Client> {
        let mut clients = Vec::new();
        for server in self.running() {
            clients.push(server.connect(user).await);
        }
        assert!(!clients.is_empty(), "no server is running");
        clients
    }

    pub async fn assert_admits(&self, user: &User) {
        self.connect_everywhere(user).await;
    }

    pub async fn assert_refuses(&self, user: &User) {
        assert!(self.running().next().is_some(), "no server is running");
        for server in self.running() {
            assert!(!server.admits(user).await, "{} admitted {}", server.name, user.id);
        }
    }

    /// A connection that hears every push to this cluster.
    pub async fn watch_pushes(&self) -> Client {
        let mut client = self.servers[0].connect(&self.operator.system.user()).await;
        client.subscribe("$SYS.REQ.ACCOUNT.*.CLAIMS.UPDATE").await;
        client
    }

    /// Pushes a JWT behind claimward's back.
    pub async fn push_directly(&self, account: &str, jwt: &str) {
        let mut client = self.servers[0].connect(&self.operator.system.user()).await;
        let inbox = client.ask(&format!("$SYS.REQ.ACCOUNT.{account}.CLAIMS.UPDATE"), jwt).await;
        for _ in self.running() {
            let reply: Value = serde_json::from_str(&client.receive(&inbox).await.body).unwrap();
            assert_eq!(reply["data"]["code"], 200, "{reply}");
        }
    }

    pub async fn wait_for_routes(&self) {
        let peers = self.running().count() - 1;
        for server in self.running() {
            eventually("the routes are up", async || {
                let routez = server.monitor("/routez").await;
                let routes = routez["routes"].as_array().into_iter().flatten();
                // The system account has a route of its own to each peer, beside a pool of one.
                let kinds: BTreeSet<_> =
                    routes.map(|route| (route["remote_id"].as_str(), route["account"].is_string())).collect();
                kinds.len() == 2 * peers
            })
            .await;
        }
    }

    /// 2.10.27 sometimes leaves one of several servers that start together out of the meta group, until it restarts.
    pub async fn wait_for_meta_group(&mut self) {
        for _ in 0..4 {
            let mut left_out = Vec::new();
            eventually("JetStream has a leader", async || self.outside_meta_group().await.is_some()).await;
            let complete = happens(Duration::from_secs(8), async || match self.outside_meta_group().await {
                Some(servers) => {
                    left_out = servers;
                    left_out.is_empty()
                }
                None => false,
            });
            if complete.await {
                return;
            }
            for n in left_out {
                self.restart_server(n).await;
            }
        }
        panic!("the JetStream meta group stays incomplete");
    }

    /// The servers that the leader does not count as current; `None` without a leader.
    async fn outside_meta_group(&self) -> Option<Vec<usize>> {
        for leader in &self.servers {
            let meta = leader.monitor("/jsz").await["meta_cluster"].take();
            if meta["leader"] == leader.name {
                let replicas = meta["replicas"].as_array().cloned().unwrap_or_default();
                let inside = |name: &str| {
                    name == leader.name || replicas.iter().any(|peer| peer["name"] == name && peer["current"] == true)
                };
                return Some((0..self.servers.len()).filter(|&n| !inside(&self.servers[n].name)).collect());
            }
        }
        None
    }

    pub async fn launch(&mut self, n: usize) {
        self.servers[n].configure(&self.server_config(n));
        self.servers[n].start(self.setup.version).await;
    }

    fn server_config(&self, n: usize) -> String {
        let server = &self.servers[n];
        let mut lines = vec![
            format!("server_name: {:?}", server.name),
            format!("listen: {:?}", server.port.address()),
            format!("http: {:?}", server.monitor_port.address()),
            format!("max_payload: {}", self.setup.max_payload),
            "lame_duck_grace_period: \"1s\"".to_owned(),
            "lame_duck_duration: \"30s\"".to_owned(),
        ];
        lines.extend(match self.setup.has_operator {
            true => self.operator_lines(server),
            false => self.conf.lines(!self.setup.default_timeouts),
        });
        lines.push(self.extra_config.clone());
        if self.setup.jetstream {
            let store = server.path("store");
            let sync = if self.syncs_always { ", sync_interval: always" } else { "" };
            lines.push(format!(
                "jetstream {{ store_dir: {store:?}, max_mem: 16MB, max_file: {SERVER_STORAGE}{sync}\n{} }}",
                self.jetstream_config
            ));
        }
        if self.servers.len() > 1 {
            lines.push(self.cluster_block(n));
        }
        lines.join("\n") + "\n"
    }

    fn operator_lines(&self, server: &Server) -> Vec<String> {
        let operator = &self.operator;
        let mut lines = vec![
            format!("operator: {:?}", operator.jwt()),
            format!("system_account: {:?}", operator.system.id),
            if self.setup.default_timeouts { "" } else { super::setup::PATIENT_LOGINS }.to_owned(),
        ];
        let jwts = server.path("jwt");
        lines.push(match self.setup.resolver {
            Resolver::Url => {
                format!("resolver: \"URL({})\"", server.resolver_url.as_ref().unwrap_or(&self.resolver_url))
            }
            // The servers' own sync would hide whether claimward catches a server up.
            Resolver::Full => format!("resolver {{ type: full, dir: {jwts:?}, interval: \"1h\" }}"),
            Resolver::Cache => format!("resolver {{ type: cache, dir: {jwts:?} }}"),
            Resolver::Memory => "resolver: MEMORY".to_owned(),
        });
        if self.setup.resolver != Resolver::Url {
            let system = &operator.system;
            lines.push(format!("resolver_preload {{ {}: {:?} }}", system.id, operator.sign(system)));
        }
        lines
    }

    fn cluster_block(&self, n: usize) -> String {
        let direct = |server: &Server| server.route_port.address();
        let peers: Vec<_> = if !self.setup.severable {
            self.servers.iter().filter(|peer| peer.name != self.servers[n].name).map(direct).collect()
        } else if n + 1 == self.servers.len() {
            self.route_proxies.iter().map(Proxy::address).collect()
        } else {
            // JetStream wants a route, and one to itself is ignored.
            self.servers[..n.max(1)].iter().map(direct).collect()
        };
        let routes: Vec<_> = peers.iter().map(|peer| format!("nats://{peer}")).collect();
        // Servers dial the addresses that they hear of, which would lead around the proxies.
        let advertise = if self.setup.severable { self.nowhere.address() } else { direct(&self.servers[n]) };
        let (name, listen, hides_peers) = (&self.name, direct(&self.servers[n]), self.hides_peers);
        let addresses = format!("listen: {listen:?}, advertise: {advertise:?}, no_advertise: {hides_peers}");
        format!("cluster {{ name: {name:?}, {addresses}, pool_size: 1, routes: {routes:?} }}")
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }
}

impl Index<usize> for Cluster {
    type Output = Server;

    fn index(&self, n: usize) -> &Server {
        &self.servers[n]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, n: usize) -> &mut Server {
        &mut self.servers[n]
    }
}
