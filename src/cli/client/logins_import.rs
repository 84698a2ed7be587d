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

const WAITING: &str = "stored";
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
        let stays =
            |name| json!({"name": name, "outcome": "stays in nats.conf", "detail": "it is among the auth_users"});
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
        let (answer, outcome) = match answer_of(api.call_with(Method::PATCH, route.clone(), &json!({})).await)? {
            missing if missing["code"] == "not_found" => {
                (answer_of(api.call_with(Method::PUT, route, &body).await)?, "imported")
            }
            present => (present, "exists, unchanged"),
        };
        let is_stored = answer["stored"] == true;
        match answer["status"].as_u64() {
            _ if is_stored && answer["account"] != json!(user.account) => {
                Ok((LEFT_OUT, format!("a login of account {} has this name", cell(&answer["account"]))))
            }
            None if answer["delivered"] == true => Ok((outcome, String::new())),
            Some(503) if is_stored && answer["code"] == "callout_not_wired" => {
                Ok((WAITING, "a server lacks the callout".into()))
            }
            Some(400 | 404 | 409 | 413 | 422) if answer["code"] != "unknown_cluster" => {
                Ok((LEFT_OUT, cell(&answer["detail"])))
            }
            _ => Err(Refusal(answer).into()),
        }
    }
}

/// A refusal is an answer too.
fn answer_of(outcome: Result<Value, Error>) -> Result<Value, Error> {
    outcome.or_else(|error| error.downcast::<Refusal>().map(|refusal| refusal.0))
}
