//! Which process pushes to a cluster, and which servers have to confirm its pushes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ClusterUrl, Record, Version};

/// A server's id, and the id of a client there.
pub type ConnectionId = (String, u64);

/// Its id is the cluster's name. Only the holder changes the servers, so a compare-and-set of this record both takes
/// the lease and stops the earlier holder from writing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// Rises with each holder.
    pub epoch: u64,
    /// `None` once the holder has given it up.
    pub holder: Option<Process>,
    /// Where the servers were reached.
    pub url: Option<ClusterUrl>,
    pub servers: Vec<StoredServer>,
}

/// One run of claimward.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// `None` for a single node.
    pub replica: Option<String>,
    /// New at every start.
    pub instance: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredServer {
    pub name: String,
    pub id: String,
    /// By its own clock, in Unix milliseconds.
    #[serde(default)]
    pub started: Option<i64>,
    /// It shut down or was forgotten, and is remembered only for `holds_through`.
    pub left: bool,
    /// It holds no JWTs, and so counts as having left.
    #[serde(default)]
    pub no_operator: bool,
    /// It may yet turn out to be a known server that has restarted.
    pub newcomer: bool,
    /// It has been away, and has not been sent what it missed.
    pub behind: bool,
    /// It has every change up to this version.
    pub holds_through: Version,
    pub max_payload: Option<usize>,
    /// Connections to it that may still be open: the holder's, earlier holders', and those of silent replicas.
    pub connections: Vec<u64>,
}

impl Record for Lease {
    const KIND: &str = "lease";
}

impl Lease {
    /// Stands for the servers of a record that is damaged. No server has this name, so it stays absent until it is forgotten.
    pub const UNKNOWN_SERVERS: &str = "servers-of-a-damaged-record";

    /// What a cluster starts from that has had no lease yet.
    pub fn first(own: Option<LegacyRoster>, shared: Option<LegacyMembers>) -> Self {
        let LegacyRoster { mut url, mut servers } = own.unwrap_or_default();
        if let Some(shared) = shared.filter(|shared| url.is_none() || shared.url == url) {
            url = shared.url;
            for (name, LegacyMember { id, left }) in shared.servers {
                let earlier = servers.extract_if(.., |server| server.name == name).last().unwrap_or_default();
                let connections = if earlier.id == id { earlier.connections.clone() } else { Vec::new() };
                servers.push(StoredServer { name, id, left, connections, behind: true, ..earlier });
            }
        }
        Self { url, servers, ..Self::default() }
    }

    pub fn in_place_of_a_damaged_one(url: ClusterUrl) -> Self {
        let unknown = StoredServer { name: Self::UNKNOWN_SERVERS.into(), behind: true, ..StoredServer::default() };
        Self { url: Some(url), servers: vec![unknown], ..Self::default() }
    }
}

/// A process's own roster, in stores from before format 3. It is only read.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LegacyRoster {
    url: Option<ClusterUrl>,
    servers: Vec<StoredServer>,
}

/// The servers that any replica had seen, by name, in the same stores and their logs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LegacyMembers {
    url: Option<ClusterUrl>,
    servers: BTreeMap<String, LegacyMember>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct LegacyMember {
    id: String,
    left: bool,
}

impl Record for LegacyRoster {
    const KIND: &str = "roster";
}

impl Record for LegacyMembers {
    const KIND: &str = "muster";
}
