//! The rig with a replica beside each server.

use std::{
    fs,
    ops::{Deref, DerefMut},
    path::{Path, PathBuf},
};

pub use crate::callout::harness::*;

pub const STREAM: &str = "CLAIMWARD";

/// The site's own `ward` and `api` are not used, except by a story that starts with a single node.
pub struct Pods {
    pub wards: Vec<Ward>,
    pub apis: Vec<Http>,
    pub log_account: Account,
    site: Site,
}

impl Pods {
    pub async fn start(setup: Setup) -> Self {
        let mut pods = Self::prepare(setup);
        pods.up().await;
        pods
    }

    /// Every replica reaches NATS through the proxy, which leads to the first server.
    pub async fn start_behind_proxy(setup: Setup) -> (Self, Proxy) {
        let mut pods = Self::prepare(setup);
        let proxy = Proxy::to(pods.nats[0].port.address());
        pods.confine_to(&format!("nats://{}", proxy.address()));
        pods.up().await;
        (pods, proxy)
    }

    pub fn prepare(setup: Setup) -> Self {
        let mut site = Site::prepare(setup.with_jetstream());
        site.nats.syncs_always = true;
        let (log_account, log_user) = if setup.has_operator {
            let account = Account::named("LOG").with_storage(-1);
            site.folder.write("log.jwt", site.sign(&account));
            site.folder.write("log.creds", account.user().creds());
            site.ward.config["clusters"]["main"]["preload"].as_array_mut().unwrap().push(json!("log.jwt"));
            (account, json!({"creds_file": "log.creds"}))
        } else {
            (site.nats.conf.account("LOG"), json!({"user": "log", "password_file": "main/own.password"}))
        };
        let mut wards = Vec::new();
        for n in 0..setup.servers {
            let mut ward = Ward::named(&site.folder, &format!("replica-{n}"));
            ward.config["data_dir"] = json!(format!("data-{n}"));
            ward.config["clusters"] = site.ward.config["clusters"].clone();
            ward.config["replication"] =
                merged(log_user.clone(), json!({"server_name": site.nats[n].name, "max_bytes": 32 * MIB}));
            site.nats[n].resolver_url = Some(format!("http://{}/jwt/v1/accounts/", ward.resolver_port.address()));
            wards.push(ward);
        }
        let apis = wards.iter().map(|ward| Http::at(&ward.api_port).with_token(ADMIN_TOKEN)).collect();
        Self { wards, apis, log_account, site }
    }

    /// Starts the servers before the replicas have given up waiting for them, which saves that time.
    pub async fn up(&mut self) {
        for n in 0..self.wards.len() {
            self.launch_replica(n).await;
        }
        self.nats.start().await;
        self.settle().await;
    }

    /// Does not wait until it is ready.
    pub async fn launch_replica(&mut self, n: usize) {
        let ward = &mut self.wards[n];
        let mut command = ward.configured("serve");
        ward.process.spawn(&mut command);
        eventually("the replica serves", async || {
            ward.process.assert_running();
            ward.ops.answers("/healthz").await
        })
        .await;
    }

    /// As Kubernetes does it: the server only after its sidecar is ready.
    pub async fn start_pod(&mut self, n: usize) {
        self.wards[n].start().await;
        self.nats.launch(n).await;
    }

    pub async fn stop_pod(&mut self, n: usize) {
        self.nats.stop_server(n).await;
        self.wards[n].stop().await;
    }

    pub fn kill_pod(&mut self, n: usize) {
        self.nats[n].kill();
        self.wards[n].kill();
    }

    pub fn running(&self) -> Vec<usize> {
        (0..self.wards.len()).filter(|&n| self.wards[n].process.is_started()).collect()
    }

    /// Waits until every replica that runs can write to exactly the servers that run.
    pub async fn settle(&self) {
        let mut ids = Vec::new();
        for server in self.nats.running() {
            ids.push(server.monitor("/varz").await["server_id"].take());
        }
        let settled = |status: &Value| {
            let servers = list(&status["servers"]);
            status["writable"] == true
                && status["callout"]["connected"] == true
                && !status["warnings"].to_string().contains("has not shown that it is current")
                && servers.len() == ids.len()
                && servers.iter().all(|server| server["wired"] == true && ids.contains(&server["id"]))
        };
        for n in self.running() {
            self.status_when(n, settled).await;
        }
        // The log's leader may have been on a server that has just gone, which status shows only after a while.
        for n in self.running() {
            let nothing = async || self.apis[n].delete("/v1/logins/nobody").await.status == 404;
            eventually("the log has a leader", nothing).await;
            self.status_when(n, settled).await;
        }
    }

    /// A replica withholds the tenants after its server's start, until it has shown that it is current.
    pub async fn wait_until_admitted(&self, user: &User) {
        for server in self.nats.running() {
            eventually("the server admits the user", async || server.admits(user).await).await;
        }
    }

    /// A request that a server sends before it has heard of any responder is lost.
    pub async fn wait_for_responders(&self) {
        for server in self.nats.running() {
            eventually("the server knows a responder", async || {
                let known = json!([server.monitor("/connz?subs=1").await, server.monitor("/routez?subs=1").await]);
                known.to_string().contains("$SYS.REQ.USER.AUTH")
            })
            .await;
        }
    }

    /// The replica that pushes.
    pub async fn holder(&self) -> usize {
        let status = self.status_when(self.running()[0], |status| status["writable"] == true).await;
        self.nats.servers.iter().position(|server| status["replication"]["lease_holder"] == server.name).unwrap()
    }

    pub async fn status_when(&self, n: usize, condition: impl Fn(&Value) -> bool) -> Value {
        self.apis[n].cluster_when("main", condition).await
    }

    pub async fn wait_until_all_are_in_touch(&self, n: usize) {
        let in_touch = |replica: &&Value| replica["in_touch"] == true;
        let count = |status: &Value| list(&status["replication"]["replicas"]).iter().filter(in_touch).count();
        self.status_when(n, |status| count(status) == self.wards.len()).await;
    }

    /// For stories with a short deadline, which a busy machine can miss.
    pub async fn insist_on_account(&self, n: usize, name: &str) -> Account {
        let account = Account::named(name);
        insist(async || self.apis[n].push(&self.sign(&account)).await).await.delivered();
        account
    }

    /// A new account, pushed to a replica and delivered, or without an operator the one of that name.
    pub async fn account(&self, n: usize, name: &str) -> Account {
        if !self.nats.setup.has_operator {
            return self.nats.conf.account(name);
        }
        let account = Account::named(name);
        self.apis[n].push(&self.sign(&account)).await.delivered();
        account
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.wards.iter_mut().for_each(|ward| ward.config["clusters"]["main"][key] = value.clone());
    }

    /// Leaves the replicas no other way to NATS. They would take one whenever a start has to restart a server.
    pub fn confine_to(&mut self, url: &str) {
        self.set("url", json!(url));
        self.nats.hides_peers = true;
    }

    pub fn data(&self, n: usize) -> PathBuf {
        self.folder.path(&format!("data-{n}"))
    }

    pub async fn log_client(&self) -> Client {
        self.nats.running().next().unwrap().connect(&self.log_account.user()).await
    }

    /// All that a replica can be asked for, but for delivery progress, which each keeps for itself.
    pub async fn contents(&self, n: usize) -> Value {
        let api = &self.apis[n];
        let mut accounts = api.accounts("").await;
        for account in &mut accounts {
            merge(account, json!({"observed_generation": null, "delivery_error": null}));
        }
        let trail = api.pages("/v1/audit?limit=1000", "entries").await.concat();
        json!({"accounts": accounts, "logins": api.get("/v1/logins").await.ok(), "audit": trail})
    }

    /// Returns the contents.
    pub async fn wait_until_equal(&self) -> Value {
        let mut all = Vec::new();
        let equal = happens(PATIENCE, async || {
            all.clear();
            for n in self.running() {
                all.push(self.contents(n).await);
            }
            all.iter().all(|contents| *contents == all[0])
        });
        if !equal.await {
            for part in ["accounts", "logins", "audit"] {
                all.iter().for_each(|contents| assert_eq!(contents[part], all[0][part], "the {part} differ"));
            }
        }
        all.remove(0)
    }
}

impl Deref for Pods {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl DerefMut for Pods {
    fn deref_mut(&mut self) -> &mut Site {
        &mut self.site
    }
}

pub fn copy_folder(from: &Path, to: &Path) {
    for file in files_under(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
}

/// Repeats a write for as long as it answers 503, as a caller is told to.
pub async fn insist(mut write: impl AsyncFnMut() -> Reply) -> Reply {
    let started = std::time::Instant::now();
    loop {
        let reply = write().await;
        if reply.status != 503 || started.elapsed() > PATIENCE {
            return reply;
        }
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
}

/// A replica's entry in a cluster's status.
pub fn replica<'a>(status: &'a Value, name: &str) -> &'a Value {
    list(&status["replication"]["replicas"]).iter().find(|replica| replica["name"] == name).unwrap_or(&Value::Null)
}
