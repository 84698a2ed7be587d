//! Three servers with JetStream, each with a replica of claimward.

use std::path::Path;

use serde_json::json;

use super::{
    http::Http,
    keys::{Account, Key},
    process::{Process, ensure},
    site::{Resolver, Site},
};
use crate::{Options, Result};

pub struct Pods<'a> {
    pub sites: Vec<Site<'a>>,
    pub replicas: Vec<Process>,
    pub servers: Vec<Process>,
}

impl<'a> Pods<'a> {
    /// With a store, the first replica seeds the log from a copy of it. Returns when all have caught up.
    pub async fn start(options: &'a Options, store: Option<&Path>) -> Result<Self> {
        let mut sites = (0..3).map(|slot| Site::new(options, slot)).collect::<Result<Vec<_>>>()?;
        let (url, routes) = (sites[0].url(), Vec::from_iter(sites.iter().map(|site| site.route(0))));
        let log = Account::with_limits("LOG", json!({"disk_storage": -1}));
        store.map(|store| sites[0].copy_store(store)).transpose()?;
        let (mut replicas, mut servers) = (Vec::new(), Vec::new());
        for (number, site) in sites.iter_mut().enumerate() {
            site.write("log.jwt", &log.jwt)?;
            site.write("log.creds", Key::account("LOG").creds_for(&Key::user("log")))?;
            site.config["clusters"]["main"]["url"] = url.clone().into();
            site.config["clusters"]["main"]["preload"] = json!(["sys.jwt", "log.jwt"]);
            site.config["replication"] = json!({"server_name": format!("pod-{number}"), "creds_file": "log.creds"});
            replicas.push(site.start_claimward()?);
        }
        for (number, (site, replica)) in sites.iter().zip(&mut replicas).enumerate() {
            replica.until(async || Http::connect(site.ops_port()).await?.get("/readyz").await).await?;
            let mut config = site.server_config(0, routes.clone(), Resolver::Claimward);
            config["server_name"] = format!("pod-{number}").into();
            config["jetstream"] = json!({"store_dir": "jetstream", "sync_interval": "always"});
            servers.push(site.start_server_with(0, &config)?);
        }
        let mut pods = Self { sites, replicas, servers };
        for number in 0..3 {
            pods.until_ready(number).await?;
        }
        Ok(pods)
    }

    pub async fn until_ready(&mut self, number: usize) -> Result {
        let site = &self.sites[number];
        let is_ready = async || {
            let status = site.status().await?;
            let replicas = status["replication"]["replicas"].as_array().into_iter().flatten();
            let are_current = replicas.filter(|replica| replica["caught_up"] == true).count() == 3;
            ensure(are_current && Site::is_ready(&status, 3), &format!("the replicas are not ready: {status}"))
        };
        self.replicas[number].until(is_ready).await
    }
}
