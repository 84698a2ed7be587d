//! `claimward logins import`.

use std::path::PathBuf;

use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Error,
    api::{Api, Refusal, Route},
    cells::cell,
    names::ClusterArg,
    nats_conf::{self, Found, StaticUser},
    output::{self, Output},
    say,
};
use crate::model::{read_access, sha256_hex};

const WAITING: &str = "stored";
const STAYS: &str = "stays in nats.conf";
const LEFT_OUT: &str = "left out";

#[derive(Args)]
pub struct Import {
    /// The servers' nats.conf. Its includes are followed, and its variables may come from the environment
    file: PathBuf,
    /// Only say what would be imported. This needs no running claimward
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    cluster: ClusterArg,
}

impl Import {
    /// Without an API it is a dry run.
    pub async fn run(&self, api: Option<&Api>, output: Output) -> Result<(), Error> {
        let Found { users, auth_users, left_out } = nats_conf::read_users(&self.file)?;
        if users.len() + auth_users.len() + left_out.len() == 0 {
            return Err("the file has no users, in authorization or in accounts".into());
        }
        let (mut rows, mut stopped) = (Vec::new(), None);
        for user in &users {
            let (outcome, detail) = match api {
                None => ("would be imported", String::new()),
                Some(_) if stopped.is_some() => ("not tried", String::new()),
                Some(api) => self.import(api, user).await.unwrap_or_else(|error| {
                    stopped = Some(error);
                    ("failed", String::new())
                }),
            };
            rows.push(json!({"name": user.name, "account": user.account, "outcome": outcome, "detail": detail}));
        }
        let stays = |name| json!({"name": name, "outcome": STAYS, "detail": "it is among the auth_users"});
        rows.extend(auth_users.iter().map(stays));
        rows.extend(left_out.iter().map(|(what, why)| json!({"name": what, "outcome": LEFT_OUT, "detail": why})));
        output.show(&json!({"users": rows}), |_| output::table(&rows, &["name", "account", "outcome", "detail"]))?;
        if !output.json && users.iter().any(|user| user.login["nkey"].is_string()) {
            say(
                "Keep at least one user with an nkey in nats.conf. Without one, servers send clients no nonce to sign.",
            )?;
        }

        let count = |outcome: &str| rows.iter().filter(|row| row["outcome"] == outcome).count();
        match (stopped, count(LEFT_OUT), count(WAITING)) {
            (Some(error), ..) => Err(format!("the import stopped, and can be repeated: {error}").into()),
            (None, 0, 0) => Ok(()),
            (None, 0, _) => {
                Err("the logins are stored, and work once every server has the callout; repeat this then".into())
            }
            (None, left_out, _) => Err(format!("{left_out} of {} cannot be carried over", rows.len()).into()),
        }
    }

    /// A login that exists is left as it is, since it may have been narrowed since.
    async fn import(&self, api: &Api, user: &StaticUser) -> Result<(&'static str, String), Error> {
        let (route, mut body) = (Route::to("logins").join(&user.name), user.login.clone());
        body["cluster"] = json!(self.cluster.name);
        let present = answer_of(api.get(route.clone()).await)?;
        let (method, body, outcome) = match present["state"] == "active" {
            false => (Method::PUT, body, "imported"),
            true => match self.difference(api, user, &present).await? {
                Some(what) => return Ok((LEFT_OUT, format!("a login has this name, and {what}"))),
                None => (Method::PATCH, json!({}), "exists, unchanged"),
            },
        };
        let request = api.request(method, &route)?.json(&body);
        let request = if present["state"] == "active" { request } else { request.header("If-None-Match", "*") };
        let answer = answer_of(api.send(request).await)?;
        match answer["status"].as_u64() {
            None if answer["delivered"] == true => Ok((outcome, String::new())),
            Some(503) if answer["stored"] == true && answer["code"] == "callout_not_wired" => {
                Ok((WAITING, "a server lacks the callout".into()))
            }
            Some(409) if answer["code"] == "reserved_user" => Ok((STAYS, "it is claimward's own".into())),
            Some(400 | 404 | 409 | 413 | 422) if answer["code"] != "unknown_cluster" => {
                Ok((LEFT_OUT, cell(&answer["detail"])))
            }
            _ => Err(Refusal(answer).into()),
        }
    }

    async fn difference(&self, api: &Api, user: &StaticUser, present: &Value) -> Result<Option<&'static str>, Error> {
        let login = &user.login;
        let is_elsewhere = self.cluster.name.as_ref().is_some_and(|name| present["cluster"] != *name);
        if is_elsewhere || present["account"] != login["account"] {
            return Ok(Some("another account or cluster"));
        } else if read_access(present.clone())? != read_access(login.clone())? {
            return Ok(Some("other permissions"));
        }
        let is_the_same = match (login["password_hash"].as_str(), &login["password"]) {
            (Some(hash), _) => present["password_hash_sha256"] == sha256_hex(hash),
            (None, Value::Null) => present["nkey"] == login["nkey"],
            (None, password) => {
                let route = Route::to("explain").with("cluster", present["cluster"].as_str());
                let verdict =
                    api.call_with(Method::POST, route, &json!({"name": user.name, "password": password})).await?;
                present["method"] == "password"
                    && verdict["reason"] != "wrong_secret"
                    && verdict["identity"] == user.name
            }
        };
        Ok((!is_the_same).then_some("another credential"))
    }
}

/// A refusal is an answer too.
fn answer_of(outcome: Result<Value, Error>) -> Result<Value, Error> {
    outcome.or_else(|error| error.downcast::<Refusal>().map(|refusal| refusal.0))
}
