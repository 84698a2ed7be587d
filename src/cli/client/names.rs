//! Finding an account by its name, external id or key.

use clap::Args;
use serde_json::{Value, json};

use super::{
    Error,
    api::{Api, Refusal, Route},
    cells::{cell, items},
    usage::wrong_call,
};
use crate::claims::{
    AccountKey, AccountRef,
    text::{self, quote},
};

#[derive(Args)]
pub struct ClusterArg {
    /// The cluster, where there are several
    #[arg(long = "cluster", id = "cluster", value_name = "NAME")]
    pub name: Option<String>,
}

impl ClusterArg {
    pub fn route(&self, collection: &str) -> Route {
        Route::to(collection).with("cluster", self.name.as_ref())
    }
}

#[derive(Args)]
pub struct AccountArg {
    /// The account's name, external id or public key
    pub account: String,
    #[command(flatten)]
    pub cluster: ClusterArg,
}

impl AccountArg {
    pub async fn route(&self, api: &Api) -> Result<Route, Error> {
        let key = account_key(api, &self.account, self.cluster.name.as_deref()).await?;
        Ok(self.cluster.route("accounts").join(key))
    }

    pub async fn roles(&self, api: &Api) -> Result<Route, Error> {
        let account = account_ref(api, &self.account, self.cluster.name.as_deref()).await?;
        Ok(self.cluster.route("accounts").join(account).join("roles"))
    }
}

/// When a name may mean a deleted account.
#[derive(Clone, Copy, PartialEq)]
pub enum Deleted {
    IfNoOtherHasIt,
    Always,
}

pub async fn account_key(api: &Api, name: &str, cluster: Option<&str>) -> Result<AccountKey, Error> {
    find(api, name, cluster, Deleted::IfNoOtherHasIt).await
}

pub async fn optional_account_key(api: &Api, name: Option<String>) -> Result<Option<AccountKey>, Error> {
    let Some(name) = name else { return Ok(None) };
    account_key(api, &name, None).await.map(Some)
}

/// The same where the account may be one of nats.conf, whose name is all that it has.
pub async fn account_ref(api: &Api, name: &str, cluster: Option<&str>) -> Result<AccountRef, Error> {
    let error = match account_key(api, name, cluster).await {
        Ok(key) => return Ok(key.into()),
        Err(error) => error,
    };
    let is_in_config_mode = match error.downcast_ref() {
        Some(Refusal(problem)) => problem["code"] == "needs_operator",
        None if error.is::<NoSuchAccount>() && cluster.is_none() => {
            match api.get(Route::to("clusters")).await {
                // A tenant's token sees no cluster, and the request itself will tell.
                Err(error) if Refusal::code_of(&error) == Some("forbidden") => true,
                answer => items(&answer?["clusters"]).iter().any(|cluster| cluster["mode"] == "config"),
            }
        }
        None => false,
    };
    if is_in_config_mode { Ok(name.trim().parse()?) } else { Err(error) }
}

pub async fn optional_account_ref(
    api: &Api,
    name: Option<String>,
    cluster: Option<&str>,
) -> Result<Option<AccountRef>, Error> {
    let Some(name) = name else { return Ok(None) };
    account_ref(api, &name, cluster).await.map(Some)
}

#[derive(Debug, thiserror::Error)]
#[error("no account has the name, external id or key {0}")]
struct NoSuchAccount(String);

/// A secret must not travel in a URL.
pub fn check_is_no_secret(name: &str) -> Result<(), Error> {
    if text::looks_like_seed(name.trim()) || name.trim().starts_with("eyJ") || name.contains("-----BEGIN ") {
        let found = text::describe(name.trim());
        return Err(wrong_call(format!("expected an account's name, external id or public key, found {found}")));
    }
    Ok(())
}

/// A key needs no request, so a token without scope `read` can use it.
pub async fn find(api: &Api, name: &str, cluster: Option<&str>, deleted: Deleted) -> Result<AccountKey, Error> {
    if let Ok(key) = name.trim().parse() {
        return Ok(key);
    }
    check_is_no_secret(name)?;
    let mut matches = Vec::new();
    let mut keep = |page: Vec<Value>| {
        let brief =
            |found: Value| json!({"account": found["account"], "state": found["state"], "cluster": found["cluster"]});
        matches.extend(page.into_iter().map(brief));
        Ok(())
    };
    let both = async {
        for filter in ["name", "external_id"] {
            api.each_page(
                Route::to("accounts").with(filter, Some(name)).with("cluster", cluster),
                "accounts",
                &mut keep,
            )
            .await?;
        }
        Ok::<_, Error>(())
    };
    both.await.map_err(|error| match error.downcast::<Refusal>() {
        Ok(mut refusal) => {
            if refusal.0["code"] == "forbidden" {
                let detail = cell(&refusal.0["detail"]);
                refusal.0["detail"] = format!("cannot look up the account's name, so give its key: {detail}").into();
            }
            refusal
        }
        Err(error) => error,
    })?;
    let mut seen = std::collections::HashSet::new();
    matches.retain(|account| seen.insert(account.to_string()));
    if deleted == Deleted::IfNoOtherHasIt && matches.iter().any(|account| account["state"] != "deleted") {
        matches.retain(|account| account["state"] != "deleted");
    }
    let first = matches.first().ok_or_else(|| NoSuchAccount(quote(name)))?;
    // One system account can be in several clusters.
    if matches.iter().all(|other| other["account"] == first["account"]) {
        return Ok(first["account"].as_str().unwrap_or_default().parse()?);
    }
    let line = |found: &Value| {
        format!("\n  {} ({}, in cluster {})", cell(&found["account"]), cell(&found["state"]), cell(&found["cluster"]))
    };
    let keys: String = matches.iter().map(line).collect();
    Err(format!("several accounts are named {}, or have that external id; give one of these keys:{keys}", quote(name))
        .into())
}
