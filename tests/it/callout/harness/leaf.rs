//! Leaf nodes that log in through the callout.

use super::*;

impl Site {
    /// Returns the port on which the only server takes leaf nodes.
    pub async fn start_with_leaf_port(setup: Setup) -> (Self, Port) {
        let (mut site, port) = (Self::prepare(setup), Port::reserve());
        site.nats.extra_config =
            format!("leafnodes {{ listen: {:?}, authorization {{ timeout: 20 }} }}", port.address());
        site.up().await;
        (site, port)
    }
}

/// A server without authentication of its own.
pub struct LeafNode(pub Server);

impl LeafNode {
    /// `login` is a token, or `name:password`. Returns once the link is up.
    pub async fn start(site: &Site, port: &Port, name: &str, login: &str) -> Self {
        site.folder.write("sentinel.creds", site.sentinel.creds());
        let (url, creds) = (format!("nats://{login}@{}", port.address()), site.folder.path("sentinel.creds"));
        let creds = if site.nats.setup.has_operator { format!(", credentials: {creds:?}") } else { String::new() };
        let mut leaf = Server::named(&site.folder, name.into());
        leaf.configure(&format!(
            "server_name: {name}\nlisten: {:?}\nhttp: {:?}\nleafnodes {{ remotes: [{{url: {url:?}{creds}}}] }}",
            leaf.port.address(),
            leaf.monitor_port.address()
        ));
        leaf.start(site.nats.setup.version).await;
        eventually("the leaf node is linked", async || Self::is_linked(site, name).await).await;
        Self(leaf)
    }

    pub async fn is_linked(site: &Site, name: &str) -> bool {
        let leafz = site.nats[0].monitor("/leafz").await;
        leafz["leafs"].as_array().is_some_and(|leaves| leaves.iter().any(|leaf| leaf["name"] == name))
    }

    pub async fn connect(&self) -> Client {
        self.0.connect(&User { id: String::new(), jwt: String::new(), key: None }).await
    }
}
