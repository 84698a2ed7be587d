//! Which loopback ports each pod gets.

use std::collections::BTreeSet;

use clap::{Args, value_parser};

/// How far apart the pods' ports are, so that claimward's three stay together.
const STEP: u16 = 10;

#[derive(Args)]
pub struct PortOptions {
    /// The port on which nats-server takes clients. Each further replica adds 10 to every port, unless you list one
    /// for each, with commas
    #[arg(long, default_value = "4222", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    nats_port: Vec<u16>,
    /// The port on which claimward answers lookups
    #[arg(long, default_value = "4290", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    resolver_port: Vec<u16>,
    /// The port of the API
    #[arg(long, default_value = "4291", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    api_port: Vec<u16>,
    /// The port of health checks and metrics
    #[arg(long, default_value = "4292", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    ops_port: Vec<u16>,
    /// With replicas, the port on which the servers reach each other
    #[arg(long, default_value = "6222", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    route_port: Vec<u16>,
}

pub struct Ports {
    pub nats: u16,
    pub resolver: u16,
    pub api: u16,
    pub ops: u16,
    pub route: Option<u16>,
}

impl PortOptions {
    /// One set for each pod. No port is in two places.
    pub fn assign(&self, pods: usize) -> Result<Vec<Ports>, String> {
        let mut taken = BTreeSet::new();
        let mut take = |flag: &str, given: &[u16], pod: usize| {
            let port = match given {
                [first] => {
                    first.checked_add(STEP * pod as u16).ok_or(format!("{flag} leaves no room for each replica"))?
                }
                _ if given.len() == pods => given[pod],
                _ => return Err(format!("{flag} lists {} ports, and --replicas is {pods}", given.len())),
            };
            taken.insert(port).then_some(port).ok_or(format!("port {port} would be used twice; change {flag}"))
        };
        (0..pods)
            .map(|pod| {
                Ok(Ports {
                    nats: take("--nats-port", &self.nats_port, pod)?,
                    resolver: take("--resolver-port", &self.resolver_port, pod)?,
                    api: take("--api-port", &self.api_port, pod)?,
                    ops: take("--ops-port", &self.ops_port, pod)?,
                    route: (pods > 1).then(|| take("--route-port", &self.route_port, pod)).transpose()?,
                })
            })
            .collect()
    }
}
