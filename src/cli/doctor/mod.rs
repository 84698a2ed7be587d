//! `claimward doctor`: checks a deployment, and changes nothing.
//!
//! `service` and `survey` gather facts, each within a deadline. The modules that judge them do no I/O, but for
//! `modes`, which looks at files, and `config_mode`, which tries logins.

mod callout;
mod config_mode;
mod finding;
mod keys;
mod modes;
mod permissions;
mod servers;
mod service;
mod survey;
mod wiring;

#[cfg(test)]
mod tests;

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::{task::spawn_blocking, time::timeout};

use self::{
    finding::{Finding, Status, Verdict},
    service::Service,
};
use super::{ConfigArg, Error, say};
use crate::{
    claims::{AccountClaims, AccountKey},
    clock,
    config::{ClusterConfig, Config, ConfigSource, OwnUser},
};

/// A file may be a pipe that nobody writes to, or on a mount that hangs.
const FILE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check the configuration, the keys and the servers, and say how to mend what is wrong
    Doctor(Options),
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    config: ConfigArg,
    /// Print one JSON object instead of lines
    #[arg(long)]
    json: bool,
}

pub async fn run(Command::Doctor(options): Command) -> Result<(), Error> {
    let findings = examine(options.config.source()).await?;
    let faults = findings.iter().filter(|finding| finding.verdict.status == Status::Fail).count();
    if options.json {
        say(json!({"ok": faults == 0, "checks": findings}))?;
    } else {
        findings.iter().try_for_each(say)?;
    }
    match faults {
        0 => Ok(()),
        _ => Err(format!("{faults} of {} checks failed", findings.len()).into()),
    }
}

async fn examine(source: ConfigSource) -> Result<Vec<Finding>, Error> {
    let reading = spawn_blocking(move || {
        source.read().config.map(|config| {
            let modes = modes::examine(&config);
            (config, modes)
        })
    });
    let loaded = match timeout(FILE_TIMEOUT, reading).await {
        Ok(read) => read?.map_err(|error| error.to_string()),
        Err(_) => Err(format!("its files could not be read within {} s", FILE_TIMEOUT.as_secs())),
    };
    let (config, modes) = match loaded {
        Ok(loaded) => loaded,
        Err(problem) => {
            let remedy = "correct this and run doctor again, since nothing else was checked";
            return Ok(vec![Verdict::fail(problem, remedy).of("configuration")]);
        }
    };

    let service = Service::find(&config.listen).await?;
    let mut findings = vec![Verdict::ok("it loads").of("configuration")];
    // Only an operator's accounts have seeds to seal.
    if config.master_key.is_some() || config.clusters.values().any(|cluster| cluster.operator.is_some()) {
        findings.push(keys::master_key(config.master_key.as_ref()).of("master_key"));
    }
    findings.extend(modes);
    findings.push(service.verdict().of("service"));
    let clusters = config.clusters.iter().map(|(name, cluster)| examine_cluster(&config, name, cluster, &service));
    findings.extend(join_all(clusters).await.into_iter().flatten());
    Ok(findings)
}

async fn examine_cluster(config: &Config, name: &str, cluster: &ClusterConfig, service: &Service) -> Vec<Finding> {
    let operator = cluster.operator.as_ref();
    let (survey, writes) = tokio::join!(survey::take(cluster), service.writes(name, operator.map(|it| it.key)));
    let Some(operator) = operator else {
        let findings =
            servers::examine(cluster, &survey).into_iter().chain(config_mode::examine(cluster, &survey).await);
        return findings
            .chain([wiring::writability(&writes).of("writes")])
            .map(|finding| finding.in_cluster(name))
            .collect();
    };
    let mut findings = keys::examine(cluster, operator, clock::now());
    findings.extend(servers::examine(cluster, &survey));

    let permissions = match cluster.system_user.as_ref().ok().and_then(OwnUser::jwt) {
        Some(user) => {
            let key = user.account;
            // The servers enforce their own copy of the account, so claimward's or a preloaded one is only a fallback.
            let account = match survey.system_account.clone() {
                Some(account) => Some(account),
                None => service.account(name, key).await.ok().flatten().or_else(|| preloaded(cluster, key)),
            };
            permissions::judge(user.jwt.claims(), account.as_ref().map(AccountClaims::json), &permissions::SYSTEM)
        }
        None => Verdict::unchecked("there are no usable system credentials", "mend system_credentials first"),
    };
    let permissions = permissions::with_server_denial(permissions, survey.denial.as_deref());
    findings.push(permissions.of("system_permissions"));

    let is_default = config.default_cluster.as_deref() == Some(name);
    let path = wiring::ResolverPath { listener: service.resolver, cluster: name, is_default };
    findings.extend(wiring::examine(&path, &survey.servers, &writes));

    if let Some((settings, user)) = cluster.callout.as_ref().and_then(|it| Some((it, it.user.jwt()?))) {
        let key = user.account;
        let served = service.account(name, key).await;
        findings.extend(callout::examine(settings, user, operator, served, preloaded(cluster, key), clock::now()));
    }
    findings.into_iter().map(|finding| finding.in_cluster(name)).collect()
}

fn preloaded(cluster: &ClusterConfig, key: AccountKey) -> Option<AccountClaims> {
    let versions = cluster.preload.iter().filter(|push| push.key == key);
    versions.map(|push| &push.claims).max_by_key(|claims| claims.issued_at()).cloned()
}
