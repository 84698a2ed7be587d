//! The manifests in k8s/, by the commands of docs/how-to/kubernetes.md.

use super::harness::*;
use crate::callout::harness::Site;

#[tokio::test]
async fn the_api_server_admits_both_bases_as_restricted() {
    let terminal = Terminal::open(&Folder::temporary());
    let control_plane = ControlPlane::start(&terminal).await;

    for (namespace, pods) in [("nats", 3), ("single", 1)] {
        let commands =
            setup(pods).replace("site", namespace).replace("namespace nats", &format!("namespace {namespace}"));
        let said = terminal.run(&commands.replace("namespace: nats", &format!("namespace: {namespace}"))).await;
        assert!(!said.contains("Warning"), "{said}");
        control_plane.assert_admits_pods(&terminal, namespace, pods).await;
    }

    write_access(&terminal);
    assert!(!terminal.run("kubectl apply -k access").await.contains("Warning"));
    terminal.as_documented("how-to/kubernetes", "maintenance.yaml").await;
    let claim = "kubectl -n nats get pod maintenance -o jsonpath='{..claimName}'";
    terminal.run(&format!("kubectl -n nats get persistentvolumeclaim \"$({claim})\" -o name")).await;

    // These stand in for the Prometheus Operator's definitions, and take any fields.
    for (kind, plural) in [("PodMonitor", "podmonitors"), ("PrometheusRule", "prometheusrules")] {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.monitoring.coreos.com")},
            "spec": {
                "group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        });
        terminal.folder.write("definition.json", definition.to_string());
        terminal.run("kubectl create -f definition.json").await;
        eventually("the kind is served", async || {
            terminal.attempt(&format!("kubectl get {plural}")).await.code == Some(0)
        })
        .await;
    }
    terminal.as_documented("how-to/kubernetes", "k8s/monitoring").await;
    terminal.run("kubectl -n nats get prometheusrule claimward -o jsonpath='{.spec}' >applied.json").await;
    let check = async |file: &str| terminal.run(&format!("promtool check rules {file} | grep SUCCESS")).await;
    assert_eq!(check("applied.json").await, check("monitoring/alerts.yaml").await);
}

#[tokio::test]
#[ignore = "run scripts/test --all"]
async fn a_service_account_logs_in_with_a_token_from_the_api_server() {
    const MOUNTED: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
    let mut site = Site::prepare(Setup::plain());
    let mut terminal = Terminal::open(&site.folder);
    let control_plane = ControlPlane::start(&terminal).await;
    for namespace in ["nats", "shop", "other"] {
        terminal
            .run(&format!("kubectl create namespace {namespace}; kubectl -n {namespace} create serviceaccount app"))
            .await;
    }
    terminal.run("cp kube.crt ca.crt; kubectl -n nats create token app >token").await;
    let (folder, url) = (site.folder.path("token").parent().unwrap().display().to_string(), control_plane.url());
    site.ward.config["issuer_files"] = json!([format!("{folder}/ca.crt")]);
    site.ward.config["issuer_tokens"] = json!({format!("{folder}/token"): [url]});
    site.up().await;
    site.api.tenant("staff").await;
    terminal.set("CLAIMWARD_URL", format!("http://{}", site.ward.api_port.address()));
    terminal.set("CLAIMWARD_API_TOKEN_FILE", "admin.token");

    let commands = documented("how-to/oidc", "kubernetes").replace(MOUNTED, &folder);
    let said =
        terminal.run(&commands.replace("https://kubernetes.default.svc.cluster.local/", &format!("{url}/"))).await;

    assert!(!said.contains("warning"), "{said}");
    let token = async |flags: &str| site.token(terminal.run(&format!("kubectl create token app {flags}")).await.trim());
    let mut pod = site.enter(&token("-n shop --audience nats").await).await;
    assert!(pod.may_publish("app.news").await && !pod.may_publish("other.news").await);
    site.assert_denied(&token("-n other --audience nats").await, "no_rule").await;
    site.assert_denied(&token("-n shop").await, "invalid_token").await;
}

#[tokio::test]
async fn the_single_pod_provisions_a_tenant_and_takes_a_changed_secret_in_place() {
    let (terminal, mut kubelet, token) = start(1).await;
    assert_provisions(&kubelet, &token).await;
    // In place of the port-forward.
    terminal
        .run(&documented("how-to/kubernetes", "accounts create").replace(":4291", &format!(":{}", kubelet.api_port(0))))
        .await;
    assert!(!Http::at(kubelet.api_port(0)).with_token(&token).answers("/v1/clusters").await, "it answers in the clear");
    let in_pod = documented("how-to/kubernetes", "accounts list");
    let line =
        in_pod.lines().find(|line| line.contains("accounts list")).unwrap().split_once("-- claimward").unwrap().1;
    assert!(kubelet.exec(0, line).await.succeeded().contains("orders"));
    let user = User::from_creds(&terminal.folder.read("app.creds"));
    let mut client = kubelet.connect(0, &user).await.unwrap();

    let edited = terminal.folder.read("site/secret.yaml").replace(&token, ADMIN_TOKEN);
    terminal.folder.write("site/secret.yaml", edited);
    kubelet.objects = terminal.objects("kubectl kustomize site").await;
    kubelet.sync_volumes();

    let api = kubelet.api(0);
    eventually("the new token works", async || api.with_token(ADMIN_TOKEN).answers("/v1/clusters").await).await;
    api.with_token(&token).get("/v1/clusters").await.problem(401, "unauthenticated");
    client.assert_open().await;
    drop(client);
    kubelet.restart_pod(0).await;
    assert!(kubelet.connect(0, &user).await.is_some(), "the tenant did not outlast its pod");
}

#[tokio::test]
async fn the_certificate_has_the_services_names_and_can_be_replaced_in_place() {
    let (terminal, mut kubelet, token) = start(1).await;
    let assert_verifies = async |port: &Port, certificate: &str| {
        for name in
            ["claimward", "claimward.nats", "claimward.nats.svc", "claimward.nats.svc.cluster.local", "localhost"]
        {
            let curl = format!("curl -fsS --noproxy '*' --cacert {certificate} --connect-to ::{}", port.address());
            terminal.run(&format!("{curl} -H 'Authorization: Bearer {token}' https://{name}:4291/v1/clusters")).await;
        }
    };
    assert_verifies(kubelet.api_port(0), "site/api.crt").await;

    terminal.as_documented("how-to/kubernetes", "openssl req").await;
    for name in ["api.crt", "api.key"] {
        let fields = kubelet.objects.iter_mut().flat_map(|object| object.as_object_mut().unwrap().values_mut());
        *fields.filter_map(|field| field.get_mut(name)).next().unwrap() = json!(terminal.folder.read(name));
    }
    kubelet.sync_volumes();

    eventually("the new one is served", async || kubelet.api(0).with_token(&token).answers("/v1/clusters").await).await;
    assert_verifies(kubelet.api_port(0), "api.crt").await;
}

#[tokio::test]
async fn the_three_pods_provision_a_tenant_and_take_writes_while_one_is_replaced() {
    let (_terminal, mut kubelet, token) = start(3).await;
    assert_provisions(&kubelet, &token).await;
    let api = kubelet.apis(&token).await.remove(0);
    let tenant = api.tenant("orders").await;
    let kept = api.new_user(&tenant.id).await;

    kubelet.stop_pod(2).await;
    // The log may need a new leader first. A pod that had not left cleanly would fail this for five minutes.
    eventually("writes go on", async || api.revoke(&tenant.id, &tenant.user.id).await.status == 200).await;
    kubelet.restart_pod(2).await;

    assert!(kubelet.connect(2, &tenant.user).await.is_none());
    assert!(kubelet.connect(2, &kept).await.is_some());
    let secret = &object(&kubelet.objects, "Secret", "claimward")["stringData"];
    let mut seen = kubelet.files_of(0, "nats");
    seen.retain(|name| secret.get(name).is_some());
    assert_eq!(seen, ["routes.conf"]);
}

#[tokio::test]
async fn the_job_applies_its_config_map() {
    let (terminal, kubelet, token) = start(1).await;
    let api = kubelet.apis(&token).await.remove(0);
    write_access(&terminal);
    let objects = [kubelet.objects.clone(), terminal.objects("kubectl kustomize access").await].concat();
    let pod = &object(&objects, "Job", "claimward-apply")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    for (mount, volume) in list(&container["volumeMounts"]).iter().zip(list(&pod["volumes"])) {
        for source in volume["projected"]["sources"].as_array().map_or(std::slice::from_ref(volume), Vec::as_slice) {
            let (kind, field, named) = source
                .get("secret")
                .map_or(("ConfigMap", "data", &source["configMap"]), |it| ("Secret", "stringData", it));
            let files = object(&objects, kind, text(&named["name"]))[field].as_object().unwrap();
            for (name, content) in files
                .iter()
                .filter(|(name, _)| named.get("items").is_none_or(|it| column(it, "key").contains(&&***name)))
            {
                terminal.folder.write(&format!("job{}/{name}", text(&mount["mountPath"])), text(content));
            }
        }
    }

    let variables = list(&container["env"]).iter().map(|it| format!("{}={}", text(&it["name"]), text(&it["value"])));
    let words =
        ["command", "args"].into_iter().flat_map(|field| list(&container[field])).map(|word| text(word).to_owned());
    let line = Vec::from_iter(variables.chain(words)).join(" ").replace("/etc/", "job/etc/");
    terminal.run(&line.replace("claimward:4291", &kubelet.api_port(0).address())).await;

    assert_eq!(api.accounts("owner=git").await[0]["name"], "acme");
}

#[tokio::test]
async fn the_overlays_for_config_mode_log_a_client_in() {
    for (replicas, overlay) in [(" --replicas 3", "k8s/config-mode"), ("", "k8s/config-mode-single")] {
        let terminal = Terminal::open(&Folder::temporary());
        let commands = setup(3).replace(" --replicas 3", &format!(" --mode config{replicas}"));
        terminal.run(commands.replace("k8s/replicated", overlay).split("kubectl").next().unwrap()).await;
        let kubelet = Kubelet::start(&terminal.folder, terminal.objects("kubectl kustomize site").await).await;
        assert_logs_in(&kubelet, terminal.folder.read("site/admin.token").trim()).await;
    }
}

#[tokio::test]
async fn the_manifests_confine_the_pods_and_select_them() {
    let terminal = Terminal::open(&Folder::temporary());
    // k8s/access also on its own and first, as beside the chart, since a base overwrites its selectors.
    let objects = terminal
        .objects("for part in access replicated monitoring; do kubectl kustomize k8s/$part; echo ---; done")
        .await;
    let spec = |kind, name| &object(&objects, kind, name)["spec"];
    let pod = &spec("StatefulSet", "nats")["template"];
    let sidecar = &pod["spec"]["initContainers"][0];

    for selector in [
        &spec("Service", "nats")["selector"],
        &spec("Service", "nats-headless")["selector"],
        &spec("Service", "claimward")["selector"],
        &spec("NetworkPolicy", "nats")["podSelector"]["matchLabels"],
        &spec("NetworkPolicy", "nats")["ingress"][1]["from"][0]["podSelector"]["matchLabels"],
        &spec("PodDisruptionBudget", "nats")["selector"]["matchLabels"],
        &spec("PodMonitor", "claimward")["selector"]["matchLabels"],
        &pod["spec"]["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"],
    ] {
        assert!(selects(selector, &pod["metadata"]["labels"]), "{selector}");
    }
    assert_eq!(spec("Service", "claimward")["publishNotReadyAddresses"], true);
    assert_eq!(sidecar["startupProbe"]["httpGet"]["path"], "/readyz");
    assert!(sidecar["readinessProbe"].is_null(), "a failing write would make the pod unready");
    assert_eq!(sidecar["livenessProbe"]["httpGet"]["path"], "/healthz");
    // The restricted level does not ask for this.
    for container in [sidecar, &pod["spec"]["containers"][0]] {
        assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    }
    let scraped = &spec("PodMonitor", "claimward")["podMetricsEndpoints"][0]["port"];
    let scraped = list(&sidecar["ports"]).iter().find(|port| port["name"] == *scraped).unwrap();
    assert_eq!(scraped["containerPort"], sidecar["livenessProbe"]["httpGet"]["port"]);
    let opened = |rule: &Value| (rule["ports"][0]["port"].as_u64().unwrap(), rule["from"].is_array());
    let opened: Vec<_> = list(&spec("NetworkPolicy", "nats")["ingress"]).iter().map(opened).collect();
    assert_eq!(opened, [(4222, false), (6222, true), (4291, true), (4292, true)]);
    let policies: Vec<_> = objects.iter().filter(|object| object["kind"] == "NetworkPolicy").collect();
    assert_eq!(policies[1]["spec"], policies[0]["spec"], "the base has changed whom the policy admits");
    let user = &sidecar["securityContext"]["runAsUser"];
    assert!(user.is_u64() && *user != pod["spec"]["securityContext"]["runAsUser"], "the server is claimward's user");
}

/// This needs no chart, so it keeps the values from rotting where the tests in `helm` are not run.
#[tokio::test]
async fn the_helm_values_have_the_same_sidecar_and_volumes() {
    let terminal = Terminal::open(&Folder::temporary());
    let base = terminal.objects("kubectl kustomize k8s/single").await;
    let pod = &object(&base, "StatefulSet", "nats")["spec"]["template"]["spec"];
    let as_object = "(echo 'apiVersion: test/v1'; echo 'kind: Values'; cat k8s/helm/values.yaml)";
    let values = terminal.objects(as_object).await.remove(0);
    let patch = list(&values["podTemplate"]["patch"]);

    let mut sidecar = patch[0]["value"][0].clone();
    sidecar["image"] = values["claimward"]["image"].clone();
    sidecar["volumeMounts"][1]["name"] = json!("claimward-data");
    assert_eq!(sidecar, pod["initContainers"][0]);
    assert_eq!([&patch[1]["value"], &patch[2]["value"]], [&pod["volumes"][0], &pod["volumes"][1]]);
    assert_eq!(values["podTemplate"]["merge"]["spec"]["securityContext"], pod["securityContext"]);
}

/// The folder that docs/how-to/apply.md describes.
fn write_access(terminal: &Terminal) {
    let page = std::fs::read_to_string(in_repository("docs/how-to/apply.md")).unwrap();
    let kustomization = page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    terminal.folder.write("access/kustomization.yaml", kustomization.replace("IMAGE", &format!("{IMAGE:?}")));
    terminal.folder.write("access/acme.yaml", "kind: Account\nname: acme\n");
}

/// The page's commands for three pods, or with the changes that it names for one.
fn setup(pods: usize) -> String {
    let commands = documented("how-to/kubernetes", "claimward init");
    if pods == 1 { commands.replace(" --replicas 3", "").replace("k8s/replicated", "k8s/single") } else { commands }
}

async fn start(pods: usize) -> (Terminal, Kubelet, String) {
    let terminal = Terminal::open(&Folder::temporary());
    terminal.run(setup(pods).split("kubectl").next().unwrap()).await;
    let kubelet = Kubelet::start(&terminal.folder, terminal.objects("kubectl kustomize site").await).await;
    assert_eq!(kubelet.count(), pods);
    let token = terminal.folder.read("site/admin.token").trim().to_owned();
    (terminal, kubelet, token)
}
