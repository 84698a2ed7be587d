//! The rules and the dashboard in monitoring/, against a real Prometheus.

use std::{collections::BTreeSet, process::Command};

use futures_util::future::join_all;

use super::harness::*;

#[tokio::test]
async fn the_rules_pass_their_tests() {
    let terminal = Terminal::open(&Folder::temporary());
    terminal.run("promtool check config monitoring/prometheus.yaml").await;

    let mut promtool = Process::named(&terminal.folder, "promtool");
    promtool.spawn(
        Command::new(tool("promtool")).args(["test", "rules"]).arg(in_repository("monitoring/alerts.test.yaml")),
    );
    // Its two seconds of work take a minute beside clusters that are starting.
    let has_verdict = async || ["SUCCESS", "FAILED"].iter().any(|verdict| promtool.log().contains(verdict));
    within(4 * PATIENCE, "promtool has a verdict", has_verdict).await;
    assert!(promtool.exit().await.success());
}

#[tokio::test]
async fn prometheus_scrapes_claimward_and_every_query_finds_its_series() {
    let terminal = Terminal::open(&Folder::temporary());
    let (kubelet, sentinel) = start_with_every_metric(&terminal).await;
    let (ops, port) = ([0, 1, 2].map(|pod| kubelet.network.port(pod, 4292)), Port::reserve());
    // That counter has no sample before the first denial, which any replica may make.
    eventually("a denial is counted", async || {
        assert!(kubelet.connect(0, &sentinel).await.is_none());
        let pages = join_all(ops.map(async |port| Http::at(port).get("/metrics").await.text)).await;
        terminal.folder.write("metrics.txt", pages.iter().max_by_key(|page| page.len()).unwrap());
        terminal.folder.read("metrics.txt").contains("claimward_callout_denials_total{")
    })
    .await;
    assert_eq!(terminal.run("promtool check metrics <metrics.txt").await, "");

    let targets = json!(ops.map(Port::address)).to_string();
    let config = terminal.folder.read("monitoring/prometheus.yaml").replace(r#"["127.0.0.1:4292"]"#, &targets);
    assert!(config.contains(&targets));
    terminal
        .folder
        .write("prometheus.yml", config.replace("15s", "1s").replace("alerts.yaml", "monitoring/alerts.yaml"));
    let (mut process, mut command) = (Process::named(&terminal.folder, "prometheus"), Command::new(tool("prometheus")));
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=samples",
        "--web.listen-address",
        &port.address(),
    ]);
    process.spawn(command.env_clear().current_dir(terminal.folder.path("")));
    let prometheus = Http::at(&port);
    eventually("Prometheus is ready", async || prometheus.answers("/-/ready").await).await;
    let finds = async |query: &str| {
        let encoded: String = url::form_urlencoded::byte_serialize(query.as_bytes()).collect();
        !list(&prometheus.get(&format!("/api/v1/query?query={encoded}")).await.ok()["data"]["result"]).is_empty()
    };
    // A rate needs two samples.
    eventually("it has scraped twice", async || {
        finds(r#"count(sum_over_time(up{job="claimward"}[1m]) > 1) == 3"#).await
    })
    .await;

    let groups = prometheus.get("/api/v1/rules").await.ok();
    let mut queries: Vec<_> =
        column(&groups["data"]["groups"][0]["rules"], "query").into_iter().map(str::to_owned).collect();
    assert_eq!(queries.len(), terminal.folder.read("monitoring/alerts.yaml").matches("- alert:").count());
    let dashboard: Value = serde_json::from_str(&terminal.folder.read("monitoring/dashboard.json")).unwrap();
    let filled = |query: &Value| {
        text(query).replace("$job", "claimward").replace("$cluster", "main").replace("$__rate_interval", "1m")
    };
    for target in list(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"])) {
        let query = filled(&target["expr"]);
        // One late scrape hides a target's series until the next.
        eventually(&format!("a panel shows {query}"), async || finds(&query).await).await;
        // Grouping by a label that does not exist is no error.
        for label in text(&target["legendFormat"]).split("{{").skip(1).filter_map(|rest| rest.split("}}").next()) {
            let lacking = format!(r#"count by ({label}) ({query}) and on ({label}) vector(1)"#);
            assert!(!finds(&lacking).await, "{query} has no label {label}");
        }
        queries.push(query);
    }
    queries.extend(list(&dashboard["templating"]["list"]).iter().map(|variable| filled(&variable["query"])));
    let selectors: BTreeSet<_> = queries.iter().flat_map(|query| selectors(query)).collect();
    assert!(selectors.len() > 30, "{selectors:?}");
    for selector in selectors {
        eventually(&format!("there is {selector}"), async || finds(selector).await).await;
    }
}

/// Each of claimward's metrics in a query, with its labels.
fn selectors(query: &str) -> impl Iterator<Item = &str> {
    query.match_indices("claimward_").map(|(start, _)| {
        let rest = &query[start..];
        let name = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len());
        &rest[..if rest[name..].starts_with('{') { rest.find('}').unwrap() + 1 } else { name }]
    })
}

/// Three replicas with a callout, under an operator JWT that expires. Also returns the sentinel.
async fn start_with_every_metric(terminal: &Terminal) -> (Kubelet, User) {
    terminal.run(documented("how-to/kubernetes", "claimward init").split("kubectl").next().unwrap()).await;
    let read = |name: &str| terminal.folder.read(&format!("site/{name}")).trim().to_owned();
    let mut objects = terminal.objects("kubectl kustomize site").await;
    let operator = objects.iter_mut().find_map(|object| object.pointer_mut("/data/operator.jwt")).unwrap();
    let mut claims = claims_of(text(operator).trim());
    claims["exp"] = json!(now() + 86_400);
    *operator = json!(Key::from_seed(&read("offline/operator-identity.nk")).sign_jwt(&claims));

    let kubelet = Kubelet::start(&terminal.folder, objects).await;
    assert_provisions(&kubelet, &read("admin.token")).await;
    (kubelet, User::from_creds(&read("sentinel.creds")))
}
