//! `claimward audit`.

use clap::Args;

use super::{
    Error,
    api::{Api, Route},
    names::account_ref,
    output::Output,
    usage::checked,
};
use crate::model::parse_time;

#[derive(Args)]
pub struct Filter {
    /// Only about this account, by name, external id or public key
    #[arg(long)]
    account: Option<String>,
    /// Only by the token with this name, or by claimward itself
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only from this time on, as RFC 3339 or Unix seconds
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only after the entry with this id
    #[arg(long, value_name = "ID")]
    after: Option<u64>,
}

pub async fn run(filter: Filter, api: &Api, output: Output) -> Result<(), Error> {
    let since = checked("--since", filter.since.as_deref().map(parse_time).transpose())?;
    let mut route = Route::to("audit").with("actor", filter.actor).with("since", since).with("after", filter.after);
    if let Some(account) = filter.account {
        route = route.with("account", Some(account_ref(api, &account, None).await?));
    }
    let columns = ["id", "time", "actor", "action", "outcome", "cluster", "account", "detail"];
    output.list(api, route, "entries", &columns).await
}
