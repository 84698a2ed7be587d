//! `claimward connections` and `claimward denials`.

use clap::Args;
use serde_json::json;

use super::{
    Error,
    api::{Api, Route},
    cells::{cell, items},
    names::optional_account_ref,
    output::{self, Output},
};

#[derive(Args)]
pub struct Filter {
    /// Only in this account, by name, external id or public key
    #[arg(long)]
    account: Option<String>,
    /// Only of this login, user or issuer/NAME/SUBJECT
    #[arg(long)]
    identity: Option<String>,
    /// Only in this cluster
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
}

impl Filter {
    async fn route(self, api: &Api, collection: &str) -> Result<Route, Error> {
        let account = optional_account_ref(api, self.account, self.cluster.as_deref()).await?;
        Ok(Route::to(collection).with("account", account).with("identity", self.identity).with("cluster", self.cluster))
    }
}

/// Fails after the list if a server is missing from it, so that a script does not take a part for the whole.
pub async fn list(filter: Filter, api: &Api, output: Output) -> Result<(), Error> {
    let (mut connections, mut unanswered) = (Vec::new(), Vec::new());
    let route = filter.route(api, "connections").await?;
    api.each_whole_page(route, |page| {
        connections.extend_from_slice(page["connections"].as_array().ok_or("the answer has no list of connections")?);
        let new: Vec<_> =
            items(&page["unanswered"]).iter().filter(|server| !unanswered.contains(*server)).cloned().collect();
        unanswered.extend(new);
        Ok(())
    })
    .await?;
    output.show(&json!({"connections": connections, "unanswered": unanswered}), |_| {
        output::table(
            &connections,
            &["identity", "account", "server", "address", "kind", "connection_type", "since", "key"],
        )
    })?;
    let missing: Vec<_> =
        unanswered.iter().map(|it| format!("{} ({})", cell(&it["server"]), cell(&it["reason"]))).collect();
    if missing.is_empty() {
        Ok(())
    } else {
        Err(format!("the list lacks the connections of {}", missing.join(", ")).into())
    }
}

pub async fn denials((filter, limit): (Filter, u32), api: &Api, output: Output) -> Result<(), Error> {
    let answer = api.get(filter.route(api, "denials").await?.with("limit", Some(limit))).await?;
    output.show(&answer, |answer| {
        output::table(items(&answer["denials"]), &["time", "identity", "address", "server", "reason", "detail"])
    })?;
    match items(&answer["unanswered"]) {
        [] => Ok(()),
        _ => Err(format!("the list lacks the denials of these replicas: {}", cell(&answer["unanswered"])).into()),
    }
}
