//! Imports through the API of a claimward that is running.

use reqwest::Method;
use serde_json::{Value, json};

use super::report::Outcome;
use crate::{
    claims::AccountKey,
    cli::{
        Error,
        client::api::{Api, Endpoint, Refusal, Route},
    },
};

pub struct ToApi {
    api: Api,
    cluster: Option<String>,
    dry_run: bool,
}

impl ToApi {
    pub fn new(url: &str, cluster: Option<String>, dry_run: bool) -> Result<Self, Error> {
        Ok(Self { api: Api::new(Endpoint::at(url))?, cluster, dry_run })
    }

    pub async fn take(&self, key: AccountKey, jwt: &str) -> Result<Outcome, Error> {
        let route = Route::to("accounts").join(key).with("cluster", self.cluster.as_ref());
        let answer = match self.dry_run {
            true => self.api.get(route).await,
            false => self.api.call_with(Method::PUT, route, &json!({"jwt": jwt})).await,
        };
        match answer {
            Ok(account) if self.dry_run && account["state"] == "deleted" => Ok(Outcome::Deleted),
            Ok(account) if self.dry_run && account["jwt"] == jwt => Ok(Outcome::Unchanged),
            Ok(answer) if answer["account"] == key.as_str() && (self.dry_run || answer["delivered"] == true) => {
                let warnings = answer["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str);
                Ok(Outcome::Taken { warnings: warnings.map(str::to_owned).collect() })
            }
            Ok(_) => Err("the answer is not from claimward's API; check --url".into()),
            Err(error) => self.refused(error.downcast::<Refusal>()?.0),
        }
    }

    /// An error ends the import, since every other account would fail in the same way.
    fn refused(&self, problem: Value) -> Result<Outcome, Error> {
        let [code, detail] = ["code", "detail"].map(|field| problem[field].as_str().unwrap_or_default());
        let stored = if problem["stored"] == true { "stored, but NOT delivered: " } else { "" };
        let reason = format!("{stored}{detail} ({code})");
        match code {
            "stale" => Ok(Outcome::NotNewer),
            "deleted" => Ok(Outcome::Deleted),
            "not_found" if self.dry_run => Ok(Outcome::Taken { warnings: Vec::new() }),
            "unauthenticated" | "not_found" | "store_unavailable" => Err(reason.into()),
            _ => Ok(Outcome::Failed(reason)),
        }
    }
}
