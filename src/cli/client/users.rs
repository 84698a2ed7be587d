//! `claimward users`.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use reqwest::Method;
use serde_json::json;

use super::{
    Error,
    api::Api,
    checked,
    credentials::{Destination, UserTerms},
    input,
    names::{AccountArg, ClusterArg},
    output::{self, Output, cell, items},
    wrong_call,
};
use crate::{
    claims::{Target, User},
    model::parse_time,
};

#[derive(Subcommand)]
pub enum Command {
    /// List the users that claimward issued in an account
    List(AccountArg),
    /// Issue a user
    Issue {
        #[command(flatten)]
        account: AccountArg,
        /// The user's name
        name: Option<String>,
        /// A new file for the creds, or - for standard output
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        #[command(flatten)]
        terms: UserTerms,
    },
    /// Revoke a user, or all users of an account
    Revoke(Revocation),
    /// List an account's revocations
    Revocations(AccountArg),
    /// Lift a revocation
    Lift {
        #[command(flatten)]
        account: AccountArg,
        /// The user's public key, or '*'
        user: String,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("whom").required(true).args(["account", "jwt", "creds"]))]
#[command(override_usage = "claimward users revoke [OPTIONS] <ACCOUNT> <USER>
       claimward users revoke [OPTIONS] <--jwt <FILE>|--creds <FILE>>")]
pub struct Revocation {
    /// The account's name or public key
    #[arg(requires = "user")]
    account: Option<String>,
    /// The user's public key, or '*' for every JWT issued until now
    user: Option<String>,
    /// Revoke the user of this JWT
    #[arg(long, value_name = "FILE")]
    jwt: Option<PathBuf>,
    /// Revoke the user of this creds file. Its seed is not sent
    #[arg(long, value_name = "FILE")]
    creds: Option<PathBuf>,
    /// Only JWTs issued until then, as RFC 3339 or Unix seconds
    #[arg(long, value_name = "TIME", conflicts_with_all = ["jwt", "creds"])]
    before: Option<String>,
    #[command(flatten)]
    cluster: ClusterArg,
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    match command {
        Command::List(account) => {
            let route = account.route(api).await?.join("users");
            output.list(api, route, "users", &["key", "issued_at", "expires_at", "revoked", "name"]).await
        }
        Command::Issue { account, name, out, terms } => {
            let body = terms.request(name.as_deref())?;
            let route = account.route(api).await?.join("users");
            let destination = Destination::reserve(&out)?;
            let user = api.call_with(Method::POST, route, &body).await?;
            let summary = format!("Issued user {}", cell(&user["key"]));
            destination.save(user, &format!("/{}", terms.saved_field()), &summary, output)
        }
        Command::Revoke(revocation) => revocation.run(api, output).await,
        Command::Revocations(account) => {
            output.show(&api.get(account.route(api).await?.join("revocations")).await?, |answer| {
                let mut rows = items(&answer["revocations"]).to_vec();
                let times = rows.iter_mut().filter_map(|row| row.get_mut("before"));
                times.filter(|time| time.is_null()).for_each(|time| *time = "for all time".into());
                output::table(&rows, &["user", "before", "origin"])
            })
        }
        Command::Lift { account, user } => {
            let user = target(&user)?;
            let receipt = api.call(Method::DELETE, account.route(api).await?.join("revocations").join(user)).await?;
            output.receipt(&format!("Lifted the revocation of {user}"), &receipt)
        }
    }
}

impl Revocation {
    async fn run(self, api: &Api, output: Output) -> Result<(), Error> {
        let file = self.jwt.map(|path| ("--jwt", path)).or(self.creds.map(|path| ("--creds", path)));
        let (user, route, body) = match (file, self.account, self.user) {
            (Some((flag, path)), ..) => {
                // The file may hold a seed, so only the JWT that was parsed out of it is sent.
                let user = input::parse(flag, &path, User::read)?;
                (user.key.to_string(), self.cluster.route("revocations"), json!({"jwt": user.jwt.token()}))
            }
            (None, Some(account), Some(user)) => {
                let user = target(&user)?.to_string();
                let before = checked("--before", self.before.as_deref().map(parse_time).transpose())?;
                let route = AccountArg { account, cluster: self.cluster }.route(api).await?.join("revocations");
                (user.clone(), route, json!({"user": user, "before": before}))
            }
            _ => return Err(wrong_call("give an account and a user, or --jwt, or --creds")),
        };
        output.receipt(&format!("Revoked {user}"), &api.call_with(Method::POST, route, &body).await?)
    }
}

fn target(user: &str) -> Result<Target, Error> {
    checked("the user", user.trim().parse())
}
