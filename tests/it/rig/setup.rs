//! What kind of cluster a story runs against.

use std::path::PathBuf;
use std::time::Duration;

use super::{Folder, in_repository};

/// Turns `async fn story(setup: Setup)` into a test for each named shape and each server version.
///
/// Only `scripts/test --all` runs them all. The usual run has the newest version, the oldest too for a story marked
/// `both`, and nothing of one marked `long`.
macro_rules! on {
    ($story:ident: $($shape:ident),+) => {
        crate::rig::on!(@shapes $story, ignore = "run scripts/test --all", cfg(test), $($shape),+);
    };
    (both $story:ident: $($shape:ident),+) => {
        crate::rig::on!(@shapes $story, cfg(test), cfg(test), $($shape),+);
    };
    (long $story:ident: $($shape:ident),+) => {
        crate::rig::on!(@shapes $story, ignore = "run scripts/test --all", ignore = "run scripts/test --all", $($shape),+);
    };
    (@shapes $story:ident, $oldest:meta, $newest:meta, $($shape:ident),+) => {
        mod $story {
            $(mod $shape {
                use crate::rig::{Setup, Version};

                #[tokio::test]
                #[$oldest]
                async fn oldest() {
                    super::super::$story(Setup::$shape(Version::Oldest)).await;
                }

                #[tokio::test]
                #[$newest]
                async fn newest() {
                    super::super::$story(Setup::$shape(Version::Newest)).await;
                }
            })+
        }
    };
}
pub(crate) use on;

#[derive(Clone, Copy)]
pub struct Setup {
    pub version: Version,
    pub servers: usize,
    pub has_operator: bool,
    pub resolver: Resolver,
    pub jetstream: bool,
    pub max_payload: usize,
    /// Whether the last server reaches its peers only through proxies.
    pub severable: bool,
    pub deadline: Duration,
    /// Whether claimward's deadline and the servers' auth timeout are left out of their configurations.
    pub default_timeouts: bool,
}

impl Setup {
    /// For promises that do not depend on the server.
    pub fn plain() -> Self {
        Self::one_url(Version::Newest)
    }

    pub fn one_url(version: Version) -> Self {
        Self {
            version,
            servers: 1,
            has_operator: true,
            resolver: Resolver::Url,
            jetstream: false,
            max_payload: 1024 * 1024,
            severable: false,
            // A busy machine must not turn a good write into a 503.
            deadline: Duration::from_secs(15),
            default_timeouts: false,
        }
    }

    pub fn three_url(version: Version) -> Self {
        Self { servers: 3, ..Self::one_url(version) }
    }

    pub fn one_full(version: Version) -> Self {
        Self { resolver: Resolver::Full, ..Self::one_url(version) }
    }

    pub fn three_full(version: Version) -> Self {
        Self { servers: 3, ..Self::one_full(version) }
    }

    pub fn one_cache(version: Version) -> Self {
        Self { resolver: Resolver::Cache, ..Self::one_url(version) }
    }

    pub fn three_cache(version: Version) -> Self {
        Self { servers: 3, ..Self::one_cache(version) }
    }

    pub fn one_config(version: Version) -> Self {
        Self { has_operator: false, ..Self::one_url(version) }
    }

    pub fn three_config(version: Version) -> Self {
        Self { servers: 3, ..Self::one_config(version) }
    }

    pub fn with_jetstream(self) -> Self {
        Self { jetstream: true, ..self }
    }

    /// For stories about how long a login or a write takes.
    pub fn with_default_timeouts(self) -> Self {
        Self { default_timeouts: true, ..self.impatient() }
    }

    /// For stories that wait for the deadline to pass.
    pub fn impatient(self) -> Self {
        Self { deadline: Duration::from_secs(4), ..self }
    }
}

/// A claimward.toml with the rig's deadline.
pub fn with_patience(config: &str) -> String {
    let deadline = Setup::plain().deadline.as_secs();
    config.replace("[clusters.main]\n", &format!("[clusters.main]\ndeadline = \"{deadline}s\"\n"))
}

/// Gives what `init` has written into `site` the rig's waits.
pub fn make_site_patient(folder: &Folder) {
    folder.write("site/claimward.toml", with_patience(&folder.read("site/claimward.toml")));
    folder.write("site/nats-server.conf", format!("{}\n{PATIENT_LOGINS}\n", folder.read("site/nats-server.conf")));
}

pub(super) const PATIENT_LOGINS: &str = "authorization { timeout: 20 }";

#[derive(Clone, Copy, PartialEq)]
pub enum Resolver {
    Url,
    Full,
    Cache,
    Memory,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Oldest,
    Newest,
}

impl Version {
    pub fn binary(self) -> PathBuf {
        let (variable, fallback) = match self {
            Self::Oldest => ("NATS_SERVER_OLDEST", ".tools/oldest/nats-server"),
            Self::Newest => ("NATS_SERVER_NEWEST", ".tools/newest/nats-server"),
        };
        let path = std::env::var_os(variable).map_or_else(|| in_repository(fallback), PathBuf::from);
        // Servers run in other folders, where a relative path would mean something else.
        path.canonicalize()
            .unwrap_or_else(|_| panic!("no nats-server at {}: run scripts/test, or set {variable}", path.display()))
    }
}

/// What each server's JetStream may keep on disk.
pub const SERVER_STORAGE: i64 = 64 * MIB;
pub const MIB: i64 = 1024 * 1024;
