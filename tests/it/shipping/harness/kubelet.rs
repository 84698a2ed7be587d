//! Runs a rendered StatefulSet's pods as local processes, in a kubelet's order and with the manifests' own files,
//! arguments, probes and hooks. Only paths and addresses are changed.

use std::{collections::BTreeMap, fs, os::unix::fs::symlink, path::PathBuf, process::Command, time::Duration};

use futures_util::future::join_all;
use rustix::process::Signal;

use super::{
    relocation::{Network, under_root},
    *,
};

pub struct Kubelet {
    /// The manifests. A pod reads them when it starts.
    pub objects: Vec<Value>,
    pub network: Network,
    pods: Vec<Vec<(Value, Process)>>,
    folder: Folder,
}

impl Kubelet {
    pub async fn start(folder: &Folder, objects: Vec<Value>) -> Self {
        let spec = &object(&objects, "StatefulSet", "nats")["spec"];
        assert_eq!(spec["podManagementPolicy"], "Parallel");
        let count = spec["replicas"].as_u64().unwrap() as usize;
        let mut kubelet = Self { objects, network: Network::new(count), pods: Vec::new(), folder: folder.clone() };
        kubelet.pods = join_all((0..count).map(|pod| kubelet.start_pod(pod))).await;
        for pod in 0..count {
            kubelet.wait_until_ready(pod).await;
        }
        kubelet
    }

    pub fn count(&self) -> usize {
        self.pods.len()
    }

    /// The API as the Service reaches it.
    pub fn api_port(&self, pod: usize) -> &Port {
        let target = &object(&self.objects, "Service", "claimward")["spec"]["ports"][0]["targetPort"];
        self.reach(pod, &self.template()["initContainers"][0], target)
    }

    /// A client that trusts the ConfigMap's certificate alone.
    pub fn api(&self, pod: usize) -> Http {
        Http::tls(self.api_port(pod), text(&object(&self.objects, "ConfigMap", "claimward")["data"]["api.crt"]))
    }

    /// As `kubectl exec` would run claimward in a pod's sidecar.
    pub async fn exec(&self, pod: usize, line: &str) -> Finished {
        let arguments: Vec<_> = line.split_whitespace().map(Value::from).collect();
        Finished::run(&mut self.command(pod, &self.template()["initContainers"][0], "claimward", &arguments)).await
    }

    pub async fn connect(&self, pod: usize, user: &User) -> Option<Client> {
        let target = &object(&self.objects, "Service", "nats")["spec"]["ports"][0]["targetPort"];
        Client::connect(&self.reach(pod, &self.template()["containers"][0], target).address(), user).await
    }

    /// Waits until every replica can write to every server.
    pub async fn apis(&self, token: &str) -> Vec<Http> {
        let apis: Vec<_> = (0..self.count()).map(|pod| self.api(pod).with_token(token)).collect();
        let settled = |status: &Value| {
            let servers = list(&status["servers"]);
            status["writable"] == true && servers.len() == apis.len() && servers.iter().all(|s| s["wired"] == true)
        };
        join_all(apis.iter().map(|api| api.cluster_when("main", settled))).await;
        apis
    }

    pub async fn stop_pod(&mut self, pod: usize) {
        // Sidecars stop last.
        while let Some((container, mut process)) = self.pods[pod].pop() {
            if let Some((program, arguments)) =
                items(&container["lifecycle"]["preStop"]["exec"]["command"]).split_first()
            {
                let before = process.log().matches("Entering lame duck mode").count();
                Finished::run(&mut self.command(pod, &container, text(program), arguments)).await.succeeded();
                let has_effect = async || process.log().matches("Entering lame duck mode").count() > before;
                eventually("the hook has its effect", has_effect).await;
            }
            process.signal(Signal::TERM);
            assert_eq!(process.exit().await.code(), Some(0), "{}", container["name"]);
        }
    }

    pub async fn restart_pod(&mut self, pod: usize) {
        self.stop_pod(pod).await;
        self.pods[pod] = self.start_pod(pod).await;
        self.wait_until_ready(pod).await;
    }

    /// Restarts the pods one by one, the last first.
    pub async fn roll(&mut self) {
        for pod in (0..self.count()).rev() {
            self.restart_pod(pod).await;
            // In place of minReadySeconds.
            let monitor = Http::at(self.network.port(pod, 8222));
            eventually("its streams have caught up", async || monitor.answers("/healthz").await).await;
        }
    }

    /// Gives running pods the present ConfigMaps and Secrets.
    pub fn sync_volumes(&self) {
        for (pod, containers) in self.pods.iter().enumerate() {
            containers.iter().for_each(|(container, _)| self.mount(pod, container));
        }
    }

    /// What the chart's reloader does when the configuration has changed.
    pub fn reload_servers(&self) {
        self.pods.iter().for_each(|containers| containers.last().unwrap().1.signal(Signal::HUP));
    }

    /// The names of the files that a container can read.
    pub fn files_of(&self, pod: usize, container: &str) -> Vec<String> {
        let files = files_under(&self.root(pod, &json!({"name": container})).join("etc"));
        files.iter().map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect()
    }

    async fn start_pod(&self, pod: usize) -> Vec<(Value, Process)> {
        let mut running = Vec::new();
        let sidecars = items(&self.template()["initContainers"]);
        assert!(
            sidecars.iter().all(|sidecar| sidecar["restartPolicy"] == "Always"),
            "an init container would never end"
        );
        // The server comes first among the containers, and the chart's others have no program here.
        for container in sidecars.iter().chain([&self.template()["containers"][0]]) {
            self.mount(pod, container);
            let name = text(&container["name"]);
            let mut process = Process::named(&self.folder, &format!("nats-{pod}-{name}"));
            process.spawn(&mut self.command(pod, container, name, list(&container["args"])));
            if sidecars.contains(container) {
                self.pass(pod, container, "startupProbe", &mut process).await;
            }
            running.push((container.clone(), process));
        }
        running
    }

    async fn wait_until_ready(&mut self, pod: usize) {
        let mut containers = std::mem::take(&mut self.pods[pod]);
        for (container, process) in &mut containers {
            for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
                if container[probe].is_object() {
                    self.pass(pod, container, probe, process).await;
                }
            }
        }
        self.pods[pod] = containers;
    }

    async fn pass(&self, pod: usize, container: &Value, probe: &str, process: &mut Process) {
        let get = &container[probe]["httpGet"];
        let http = Http::at(self.reach(pod, container, &get["port"]));
        within(PATIENCE + Duration::from_secs(10), &format!("{probe} of {} passes", container["name"]), async || {
            process.assert_running();
            http.answers(text(&get["path"])).await
        })
        .await;
    }

    /// A port by name or number, as reached from outside the pod.
    fn reach(&self, pod: usize, container: &Value, port: &Value) -> &Port {
        let declared = items(&container["ports"]).iter().find(|p| p["name"] == *port || p["containerPort"] == *port);
        let number =
            declared.unwrap_or_else(|| panic!("port {port} is not declared"))["containerPort"].as_u64().unwrap();
        let files = items(&container["volumeMounts"]).iter().filter_map(|mount| self.files(&mount["name"])).flatten();
        let listens = [format!("0.0.0.0:{number}"), format!("port\": {number}")];
        let is_open = files.into_iter().any(|(_, text)| listens.iter().any(|listen| text.contains(listen)));
        assert!(is_open, "port {number} is not open beyond the pod's loopback");
        self.network.port(pod, number)
    }

    fn command(&self, pod: usize, container: &Value, program: &str, arguments: &[Value]) -> Command {
        let (name, mut command) = (format!("nats-{pod}"), Command::new("unshare"));
        // A replica goes by its host's name.
        command.args(["--map-root-user", "--uts", "sh", "-c", r#"hostname "$0" && exec "$@""#, &name]);
        command.arg(match program {
            "claimward" => Ward::command().get_program().into(),
            "nats" | "nats-server" => Version::Newest.binary(),
            _ => panic!("no image has {program}"),
        });
        let root = self.root(pod, container);
        command.args(arguments.iter().map(|argument| under_root(text(argument), &root, container)));
        command.env_clear().env("PATH", env("PATH")).current_dir(&root);
        for variable in items(&container["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some("metadata.name") => name.clone(),
                _ => {
                    let value = under_root(&text(&variable["value"]).replace("$(POD_NAME)", &name), &root, container);
                    self.network.relocate(&value, pod, &self.objects)
                }
            };
            command.env(text(&variable["name"]), value);
        }
        command
    }

    fn mount(&self, pod: usize, container: &Value) {
        let root = self.root(pod, container);
        for mount in list(&container["volumeMounts"]) {
            assert!(mount["subPath"].is_null(), "a subPath is never updated");
            let at = root.join(&text(&mount["mountPath"])[1..]);
            fs::create_dir_all(at.parent().unwrap()).unwrap();
            let Some(files) = self.files(&mount["name"]) else {
                // A shared disk lies where the server mounts it, since a resolver lists nothing behind a link.
                let server = &self.template()["containers"][0];
                let shared = list(&server["volumeMounts"]).iter().find(|other| other["name"] == mount["name"]);
                let disk =
                    shared.map_or(at.clone(), |other| self.root(pod, server).join(&text(&other["mountPath"])[1..]));
                fs::create_dir_all(&disk).unwrap();
                if !at.exists() {
                    symlink(disk, at).unwrap();
                }
                continue;
            };
            for (name, mut content) in files {
                // claimward.toml and operator.conf share a ConfigMap, and each is for one container.
                if name.ends_with(if container["name"] == "claimward" { ".toml" } else { ".conf" }) {
                    content = self.network.relocate(&under_root(&content, &root, container), pod, &self.objects);
                }
                self.folder.write(at.join(name).to_str().unwrap(), content);
            }
        }
    }

    /// A volume's files, or `None` if it is a disk.
    fn files(&self, name: &Value) -> Option<BTreeMap<String, String>> {
        let claims = items(&object(&self.objects, "StatefulSet", "nats")["spec"]["volumeClaimTemplates"]);
        if claims.iter().any(|claim| claim["metadata"]["name"] == *name) {
            return None;
        }
        let volume = list(&self.template()["volumes"]).iter().find(|volume| volume["name"] == *name);
        let volume = volume.unwrap_or_else(|| panic!("there is no volume {name}"));
        if volume["emptyDir"].is_object() {
            return None;
        }
        let sources = volume["projected"]["sources"].as_array().map_or(std::slice::from_ref(volume), Vec::as_slice);
        Some(sources.iter().flat_map(|source| self.project(source)).collect())
    }

    fn project(&self, source: &Value) -> BTreeMap<String, String> {
        let (kind, source) =
            source.get("secret").map_or(("ConfigMap", &source["configMap"]), |secret| ("Secret", secret));
        let object = object(&self.objects, kind, text(source.get("secretName").unwrap_or(&source["name"])));
        let mut data: BTreeMap<String, String> =
            serde_json::from_value(object.get("stringData").unwrap_or(&object["data"]).clone()).unwrap();
        if kind == "Secret" && object["stringData"].is_null() {
            for value in data.values_mut() {
                *value = String::from_utf8(data_encoding::BASE64.decode(value.as_bytes()).unwrap()).unwrap();
            }
        }
        match source["items"].as_array() {
            Some(items) => {
                items.iter().map(|item| (text(&item["path"]).into(), data[text(&item["key"])].clone())).collect()
            }
            None => data,
        }
    }

    fn template(&self) -> &Value {
        &object(&self.objects, "StatefulSet", "nats")["spec"]["template"]["spec"]
    }

    fn root(&self, pod: usize, container: &Value) -> PathBuf {
        self.folder.path(&format!("nats-{pod}/{}", text(&container["name"])))
    }
}

/// Makes a tenant through one pod and revokes its user through another, and checks both on every server.
pub async fn assert_provisions(kubelet: &Kubelet, token: &str) {
    let apis = kubelet.apis(token).await;
    let tenant = apis[0].tenant("provisioned").await;
    let mut clients = Vec::new();
    for pod in 0..kubelet.count() {
        clients.push(kubelet.connect(pod, &tenant.user).await.expect("the new user is admitted"));
    }
    apis.last().unwrap().revoke(&tenant.id, &tenant.user.id).await.delivered();
    for (pod, client) in clients.iter_mut().enumerate() {
        client.assert_dropped().await;
        assert!(kubelet.connect(pod, &tenant.user).await.is_none());
    }
}

/// The main job in config mode: a login works on every pod, and its deletion closes it there.
pub async fn assert_logs_in(kubelet: &Kubelet, token: &str) {
    let (apis, key) = (kubelet.apis(token).await, Key::user());
    let (user, login) = (User::by_nkey(&key), json!({"account": "APP", "nkey": key.public()}));
    eventually("the login is made", async || apis[0].send("PUT", "/v1/logins/app", login.clone()).await.status == 200)
        .await;
    let mut clients = Vec::new();
    for pod in 0..kubelet.count() {
        clients.push(kubelet.connect(pod, &user).await.expect("a login"));
    }
    eventually("the login is deleted", async || apis[apis.len() - 1].delete("/v1/logins/app").await.status == 200)
        .await;
    for client in &mut clients {
        assert!(!client.is_open().await);
    }
}
