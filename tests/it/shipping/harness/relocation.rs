//! Moves a pod's paths and addresses onto this machine. What the manifests do not provide for fails the test.

use std::{collections::BTreeMap, path::Path};

use super::*;

/// Each pod's loopback ports, by the number that they have in the manifests.
pub struct Network(Vec<BTreeMap<u64, Port>>);

impl Network {
    pub fn new(pods: usize) -> Self {
        let ports = || [4222, 4290, 4291, 4292, 6222, 8222].map(|number| (number, Port::reserve())).into();
        Self((0..pods).map(|_| ports()).collect())
    }

    pub fn port(&self, pod: usize, number: u64) -> &Port {
        self.0[pod].get(&number).unwrap_or_else(|| panic!("nothing listens on port {number}"))
    }

    pub fn relocate(&self, text: &str, pod: usize, objects: &[Value]) -> String {
        let service = crate::rig::text(&object(objects, "StatefulSet", "nats")["spec"]["serviceName"]);
        let (spec, mut text) = (&object(objects, "Service", service)["spec"], text.to_owned());
        // Only such a Service gives names to pods that are not ready.
        assert!(spec["clusterIP"] == "None" && spec["publishNotReadyAddresses"] == true, "{spec}");
        for (&number, own) in &self.0[pod] {
            let own = own.address();
            for host in ["127.0.0.1", "0.0.0.0"] {
                text = text.replace(&format!("{host}:{number}"), &own);
            }
            // The chart's way to listen on every address.
            text = text.replace(&format!("\"port\": {number}"), &format!("\"listen\": \"{own}\""));
            text = text.replace(&format!("\"http_port\": {number}"), &format!("\"http\": \"{own}\""));
            let all: Vec<_> = self.0.iter().map(|ports| ports[&number].address()).collect();
            for (peer, address) in all.iter().enumerate() {
                text = text.replace(&format!("nats-{peer}.{service}:{number}"), address);
            }
            text = text.replace(&format!("//{service}:{number}"), &format!("//{}", all.join(",")));
        }
        assert!(!text.contains("0.0.0.0"), "a listener would leave loopback");
        for url in text.split("://").skip(1) {
            let authority = url.split(['"', '/', ',']).next().unwrap().rsplit('@').next().unwrap();
            let is_ours = self.0.iter().flat_map(BTreeMap::values).any(|port| port.address() == authority);
            assert!(is_ours, "no pod is at {authority}");
        }
        text
    }
}

/// Puts `root` before each absolute path, all of which must lie in one of the container's volumes.
pub fn under_root(text: &str, root: &Path, container: &Value) -> String {
    let mut moved = String::new();
    for line in text.lines().filter(|line| !line.trim_start().starts_with('#')) {
        for word in line.split_inclusive(['"', '=', ' ']) {
            if word.starts_with('/') {
                let path = Path::new(word.trim_end_matches(['"', ' ']));
                let is_mounted = |mount: &Value| path.starts_with(crate::rig::text(&mount["mountPath"]));
                assert!(items(&container["volumeMounts"]).iter().any(is_mounted), "{path:?} is in no volume");
                moved += root.to_str().unwrap();
            }
            moved += word;
        }
        moved.push('\n');
    }
    moved.trim_end().to_owned()
}
