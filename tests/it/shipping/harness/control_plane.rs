//! etcd, kube-apiserver and the controllers that make a StatefulSet's pods, on loopback. There is no node.

use std::process::Command;

use super::*;

pub struct ControlPlane {
    _processes: [Process; 3],
    ports: [Port; 3],
}

impl ControlPlane {
    /// Points the terminal's kubectl at it.
    pub async fn start(terminal: &Terminal) -> Self {
        let (folder, ports) = (&terminal.folder, [Port::reserve(), Port::reserve(), Port::reserve()]);
        let [store, peer] = [&ports[0], &ports[1]].map(|port| format!("http://{}", port.address()));
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let token = Key::user().public();
        folder.write("kube.crt", identity.cert.pem());
        folder.write("kube.key", identity.signing_key.serialize_pem());
        folder.write("tokens.csv", format!("{token},admin,1,system:masters\n"));
        let cluster = json!({"server": format!("https://{}", ports[2].address()), "certificate-authority": "kube.crt"});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        folder.write("kubeconfig", kubeconfig.to_string());

        let start = |name: &str, flags: &str| {
            let (mut process, mut command) = (Process::named(folder, name), Command::new(tool(name)));
            process.spawn(command.args(flags.split_whitespace()).env_clear().current_dir(folder.path("")));
            process
        };
        let mut etcd = start(
            "etcd",
            &format!(
                "--data-dir etcd --listen-client-urls {store} --advertise-client-urls {store} --listen-peer-urls {peer}
                 --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
            ),
        );
        let mut server = start(
            "kube-apiserver",
            &format!(
                "--etcd-servers {store} --bind-address 127.0.0.1 --secure-port {} --advertise-address 127.0.0.1
                 --endpoint-reconciler-type none --tls-cert-file kube.crt --tls-private-key-file kube.key
                 --token-auth-file tokens.csv --anonymous-auth=false --service-cluster-ip-range 10.0.0.0/24
                 --service-account-issuer https://kubernetes.default.svc.cluster.local
                 --service-account-key-file kube.crt
                 --service-account-signing-key-file kube.key",
                ports[2]
            ),
        );
        let api = Http::tls(&ports[2], &identity.cert.pem()).with_token(&token);
        // It needs several seconds of a core to start.
        within(3 * PATIENCE, "the API server is ready", async || {
            etcd.assert_running();
            server.assert_running();
            api.answers("/readyz").await
        })
        .await;
        let controllers = start(
            "kube-controller-manager",
            "--kubeconfig kubeconfig --secure-port 0 --leader-elect=false --controllers statefulset,serviceaccount",
        );
        Self { _processes: [controllers, server, etcd], ports }
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.ports[2].address())
    }

    /// Waits until the StatefulSet's pods have been admitted, and checks that admission is as strict as it should be.
    pub async fn assert_admits_pods(&self, terminal: &Terminal, namespace: &str, count: usize) -> Vec<Value> {
        let mut pods = Vec::new();
        eventually("the pods exist", async || {
            let found = terminal.run(&format!("kubectl -n {namespace} get pods,events -o json")).await;
            assert!(!found.contains("violates PodSecurity"), "{found}");
            let found: Value = serde_json::from_str(&found).unwrap();
            pods = items(&found["items"]).iter().filter(|object| object["kind"] == "Pod").cloned().collect();
            pods.len() == count
        })
        .await;
        let lax = terminal.attempt(&format!("kubectl -n {namespace} run lax --image {IMAGE}")).await.failed();
        assert!(lax.contains("violates PodSecurity \"restricted"), "{lax}");
        for pod in &pods {
            assert_eq!(pod["spec"]["initContainers"][0]["image"], IMAGE);
        }
        pods
    }
}
