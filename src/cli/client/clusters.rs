//! `claimward clusters`.

use clap::{Args, Subcommand, ValueEnum};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Error,
    api::{Api, Refusal, Route},
    cells::{cell, items},
    input::Consent,
    output::{self, Output, note},
    say,
    usage::{checked, wrong_call},
    watch,
};
use crate::{claims::text::quote, model::parse_duration};

#[derive(Subcommand)]
pub enum Command {
    /// List clusters
    List,
    /// Show a cluster's servers, key rotation and pending move
    Status {
        /// It can be left out when there is one cluster
        cluster: Option<String>,
        /// Show progress until the cluster is ready and every account is delivered
        #[arg(long)]
        watch: bool,
        /// Fail if that takes longer
        #[arg(long, value_name = "DURATION", default_value = "10m", requires = "watch")]
        timeout: String,
    },
    /// Confirm a cluster's move to the URL that is now configured
    Move(Move),
    /// Stop waiting for an absent server. Be sure that it no longer serves clients
    Forget {
        /// The cluster's name
        cluster: String,
        /// The server's name, as `clusters status` shows it
        server: String,
    },
}

#[derive(Args)]
pub struct Move {
    /// The cluster's name
    cluster: String,
    /// What becomes of the accounts on the old cluster
    #[arg(long, value_name = "FATE")]
    old_cluster: OldCluster,
    /// The move's code, from `clusters status`. --yes needs it
    #[arg(long)]
    code: Option<String>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Clone, Copy, ValueEnum)]
enum OldCluster {
    /// Their users are dropped there, and cannot connect
    LockOut,
    /// They go on working there, and get no more changes
    Leave,
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    let clusters = Route::to("clusters");
    match command {
        Command::List => {
            let answer = api.get(clusters).await?;
            items(&answer["clusters"]).iter().for_each(output::warn);
            let columns = ["name", "state", "writable", "accounts", "undelivered_accounts", "absent", "url"];
            output.show(&answer, |answer| output::table(items(&answer["clusters"]), &columns))
        }
        Command::Status { cluster, watch, timeout } => {
            let limit = checked("--timeout", parse_duration(&timeout))?;
            let read = async || {
                let name = match &cluster {
                    Some(name) => name.clone(),
                    None => only_cluster(api).await?,
                };
                api.get(clusters.clone().join(name)).await
            };
            if !watch {
                return output.show(&read().await?, describe);
            }
            let status = watch::until_ready(read, limit, output).await?;
            output::warn(&status);
            if output.json { Ok(()) } else { say("").and_then(|()| describe(&status)) }
        }
        Command::Move(order) => output.show(&order.confirm(api).await?, describe),
        Command::Forget { cluster, server } => {
            output.show(&api.call(Method::DELETE, clusters.join(cluster).join("servers").join(server)).await?, describe)
        }
    }
}

async fn only_cluster(api: &Api) -> Result<String, Error> {
    match items(&api.get(Route::to("clusters")).await?["clusters"]) {
        [] => Err("the token may see no cluster".into()),
        [only] => Ok(only["name"].as_str().ok_or("the answer has no cluster name")?.to_owned()),
        several => {
            let names: Value = several.iter().map(|cluster| cluster["name"].clone()).collect();
            Err(wrong_call(format!("name one of the clusters: {}", cell(&names))))
        }
    }
}

impl Move {
    async fn confirm(self, api: &Api) -> Result<Value, Error> {
        let route = Route::to("clusters").join(&self.cluster);
        let (old_cluster, consequence) = match self.old_cluster {
            OldCluster::LockOut => ("lock_out", "and lock every account out of the old one"),
            OldCluster::Leave => ("leave", "and leave the accounts working on the old one"),
        };
        let (code, journey) = match self.code {
            Some(code) => (code, String::new()),
            // The code shows that someone has seen where the accounts will go.
            None if self.consent.yes => return Err(wrong_call("--yes needs --code, which `clusters status` shows")),
            None => {
                let pending = api.get(route.clone()).await?["move"].take();
                let code = pending["code"].as_str().ok_or("no move is pending; first change the cluster's url")?;
                let [from, to, evidence] = ["from", "to", "evidence"].map(|field| cell(&pending[field]));
                (code.to_owned(), format!(" from {from} to {to} (evidence: {evidence})"))
            }
        };
        self.consent.ask(&format!("Move cluster {}{journey} {consequence}?", quote(&self.cluster)))?;
        let body = json!({"code": code, "old_cluster": old_cluster});
        api.call_with(Method::POST, route.join("move"), &body).await.inspect_err(|error| {
            if error.downcast_ref().is_some_and(|Refusal(problem)| problem["stored"] == true) {
                note(&format!("The move goes on. To wait for it, repeat this command with --code {}.", quote(&code)));
            }
        })
    }
}

pub(super) fn describe(status: &Value) -> Result<(), Error> {
    let health = ["name", "url", "state", "writable", "reason", "reload_error", "absent"];
    let contents = ["signing_key", "system_account", "accounts", "undelivered_accounts"];
    output::fields(status, &[&health[..], &contents].concat())?;
    say("")?;
    output::table(items(&status["servers"]), &["name", "version", "wired", "trusts_signing_key", "id"])?;
    let sections: [(_, &[_]); 3] = [
        ("rotation", &["from", "to", "done", "total", "waiting_for", "old_key_removable"]),
        ("move", &["from", "to", "evidence", "code"]),
        ("callout", &["account", "connected", "problems"]),
    ];
    for (name, fields) in sections.into_iter().filter(|(name, _)| !status[name].is_null()) {
        say(format!("\n{}", name.to_uppercase()))?;
        output::fields(&status[name], fields)?;
    }
    if !status["replication"].is_null() {
        say("\nREPLICAS")?;
        output::table(items(&status["replication"]["replicas"]), &["name", "in_touch", "caught_up", "lag", "problem"])?;
    }
    Ok(())
}
