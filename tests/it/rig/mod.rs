//! The harness: one claimward and real nats-servers on loopback, gone when the test ends.

mod api;
mod client;
mod cluster;
mod files;
mod http;
mod jetstream;
mod keys;
mod nats_conf;
mod node;
mod ports;
mod process;
mod proxy;
mod random;
mod server;
mod setup;
mod wait;
mod ward;

pub use serde_json::{Value, json};

pub(crate) use self::setup::on;
pub use self::{
    api::*, client::*, cluster::*, files::*, http::*, keys::*, nats_conf::*, node::*, ports::*, process::*, proxy::*,
    random::*, server::*, setup::*, wait::*, ward::*,
};

pub struct Rig {
    pub ward: Ward,
    /// The cluster `main`.
    pub nats: Cluster,
    /// Presents a token with scope admin.
    pub api: Http,
    pub folder: Folder,
}

impl Rig {
    pub async fn start(setup: Setup) -> Self {
        let mut rig = Self::prepare(setup);
        rig.up().await;
        rig
    }

    /// Makes keys and files, and starts nothing.
    pub fn prepare(setup: Setup) -> Self {
        let folder = Folder::temporary();
        let mut ward = Ward::new(&folder);
        let resolver_url = format!("http://{}/jwt/v1/accounts/", ward.resolver_port.address());
        let nats = Cluster::new(&folder, "main", setup, Operator::generate(), resolver_url);
        ward.config["clusters"]["main"] = nats.config();
        let api = Http::at(&ward.api_port).with_token(ADMIN_TOKEN);
        Self { ward, nats, api, folder }
    }

    /// claimward goes first, since a server exits if its URL resolver does not answer.
    pub async fn up(&mut self) {
        self.ward.start().await;
        self.nats.start().await;
        self.settle().await;
    }

    pub async fn down(&mut self) {
        self.nats.stop().await;
        self.ward.stop().await;
    }

    pub async fn restart_ward(&mut self) {
        self.ward.restart().await;
        self.settle().await;
    }

    pub async fn restart_servers(&mut self) {
        self.nats.restart().await;
        self.settle().await;
    }

    pub async fn settle(&self) {
        self.settle_as("main", &self.nats).await;
    }

    /// Waits until claimward can write to exactly the servers that run now.
    pub async fn settle_as(&self, name: &str, cluster: &Cluster) {
        let mut ids = Vec::new();
        for server in cluster.running() {
            ids.push(server.monitor("/varz").await["server_id"].take());
        }
        let settled = |status: &Value| {
            let servers = list(&status["servers"]);
            status["writable"] == true
                && servers.len() == ids.len()
                && servers.iter().all(|server| server["wired"] == true && ids.contains(&server["id"]))
        };
        self.api.cluster_when(name, settled).await;
    }

    /// Adds a cluster with keys of its own to the configuration, and does not start it.
    pub fn add_cluster(&mut self, name: &str, setup: Setup) -> Cluster {
        let url = format!("http://{}/clusters/{name}/jwt/v1/accounts/", self.ward.resolver_port.address());
        let cluster = Cluster::new(&self.folder, name, setup, Operator::generate(), url);
        self.ward.config["clusters"][name] = cluster.config();
        self.ward.config["default_cluster"] = json!("main");
        cluster
    }

    /// `init` or `dev`, with the rig's ports and server.
    pub fn set_up(&self, subcommand: &str) -> std::process::Command {
        let mut command = Ward::command();
        command.arg(subcommand).arg("--nats-server").arg(self.nats.setup.version.binary());
        for (flag, port) in [
            ("--nats-port", &self.nats[0].port),
            ("--resolver-port", &self.ward.resolver_port),
            ("--api-port", &self.ward.api_port),
            ("--ops-port", &self.ward.ops_port),
        ] {
            command.arg(flag).arg(port.to_string());
        }
        command
    }

    /// Sets a key of the cluster `main` for the next start or reload.
    pub fn set(&mut self, key: &str, value: &str) {
        self.ward.config["clusters"]["main"][key] = json!(value);
    }

    pub fn sign(&self, account: &Account) -> String {
        self.nats.operator.sign(account)
    }

    pub async fn push(&self, account: &Account) -> Reply {
        self.api.push(&self.sign(account)).await
    }

    /// A new account, pushed and delivered, or without an operator the one of that name.
    pub async fn account(&self, name: &str) -> Account {
        if !self.nats.setup.has_operator {
            return self.nats.conf.account(name);
        }
        let account = Account::named(name);
        self.push(&account).await.delivered();
        account
    }

    /// The same for stories with a short deadline, which a busy machine can miss.
    pub async fn insist_on_account(&self, name: &str) -> Account {
        if !self.nats.setup.has_operator {
            return self.nats.conf.account(name);
        }
        let account = Account::named(name);
        eventually("the account is pushed", async || self.push(&account).await.status == 200).await;
        account
    }

    /// The served JWT, read without a lookup.
    pub async fn stored(&self, id: &str) -> String {
        text(&self.api.account(id).await["jwt"]).to_owned()
    }

    pub async fn status_when(&self, condition: impl Fn(&Value) -> bool) -> Value {
        self.api.cluster_when("main", condition).await
    }
}

/// How a change of the configuration reaches claimward.
#[derive(Clone, Copy)]
pub enum Change {
    ByReload,
    WhileDown,
}

impl Change {
    pub async fn apply(self, rig: &mut Rig, edit: impl FnOnce(&mut Rig)) {
        match self {
            Self::ByReload => {
                edit(rig);
                rig.ward.reload();
            }
            Self::WhileDown => {
                rig.ward.stop().await;
                edit(rig);
                rig.ward.start().await;
            }
        }
    }
}
