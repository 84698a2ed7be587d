//! Users with chosen claims, and a leaf node with a link for each of several users.

use crate::callout::harness::*;

/// `nats` is laid over a user JWT's that has no limits at all.
pub fn user_with(account: &Account, signer: &Key, key: &Key, nats: Value) -> User {
    let mut nats = merged(json!({"type": "user", "version": 2}), nats);
    if signer.public() != account.id {
        nats["issuer_account"] = json!(account.id);
    }
    let jwt = signer.sign_jwt(&json!({"iat": now(), "sub": key.public(), "nats": nats}));
    User { id: key.public(), jwt, key: Some(key.clone()) }
}

/// RFC 7396.
pub fn patched(mut target: Value, patch: &Value) -> Value {
    let Value::Object(changes) = patch else { return patch.clone() };
    if !target.is_object() {
        target = json!({});
    }
    for (name, change) in changes {
        match change {
            Value::Null => drop(target.as_object_mut().unwrap().shift_remove(name)),
            change => target[name] = patched(target[name].take(), change),
        }
    }
    target
}

/// A server under an operator of its own, with a local account for each link.
pub struct Edge {
    pub server: Server,
    /// A user of each link's local account.
    pub users: Vec<User>,
}

impl Edge {
    pub async fn start(rig: &Rig, name: &str, links: &[(&Port, &User)]) -> Self {
        let (operator, mut server) = (Operator::generate(), Server::named(&rig.folder, name.into()));
        let (mut accounts, mut remotes, mut users) = (vec![operator.system.clone()], String::new(), Vec::new());
        for (n, (hub, user)) in links.iter().enumerate() {
            let (local, file) = (Account::named("local"), format!("{name}/{n}.creds"));
            rig.folder.write(&file, user.creds());
            let (url, creds) = (format!("nats://{}", hub.address()), rig.folder.path(&file));
            // By default a link is closed again unless its handshake ends within a second.
            let patience = "first_info_timeout: \"20s\"";
            remotes += &format!("{{url: {url:?}, credentials: {creds:?}, account: {:?}, {patience}}}\n", local.id);
            users.push(local.user());
            accounts.push(local);
        }
        let preload: Vec<_> = accounts.iter().map(|it| format!("{}: {:?}", it.id, operator.sign(it))).collect();
        server.configure(&format!(
            "listen: {:?}\noperator: {:?}\nresolver: MEMORY\nresolver_preload {{\n{}\n}}\n\
             authorization {{ timeout: 20 }}\nleafnodes {{ reconnect: 1, remotes: [\n{remotes}] }}\n",
            server.port.address(),
            operator.jwt(),
            preload.join("\n"),
        ));
        server.start(rig.nats.setup.version).await;
        Self { server, users }
    }
}

pub fn leaf_listener(port: &Port) -> String {
    format!("leafnodes {{ listen: {:?}, authorization {{ timeout: 20 }} }}", port.address())
}

/// The connection ids of an account's leaf nodes.
pub async fn leaf_links(server: &Server, account: &str) -> Vec<u64> {
    let connz = server.monitor(&format!("/connz?acc={account}")).await;
    let leafs = list(&connz["connections"]).iter().filter(|connection| connection["kind"] == "Leafnode");
    leafs.map(|leaf| leaf["cid"].as_u64().unwrap()).collect()
}
