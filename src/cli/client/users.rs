//! `claimward users`.

use std::{fmt::Display, path::PathBuf, str::FromStr};

use clap::{ArgGroup, Args, Subcommand};
use reqwest::Method;
use serde_json::json;

use super::{
    Error,
    api::Api,
    cells::{cell, items},
    credentials::{Destination, UserOptions},
    input,
    names::{AccountArg, ClusterArg},
    output::{self, Output},
    usage::{checked, wrong_call},
};
use crate::{
    claims::{Credentials, Privileges, Target, User, UserKey},
    model::{parse_duration, parse_time},
};

#[derive(Subcommand)]
pub enum Command {
    /// List the users that claimward issued in an account
    List(AccountArg),
    /// Show a user, and what it was given
    Get {
        #[command(flatten)]
        account: AccountArg,
        /// The user's public key
        user: String,
    },
    /// Issue a user. Without a role, grants or permissions it may do everything in its account
    Issue {
        #[command(flatten)]
        account: AccountArg,
        /// The user's name
        name: Option<String>,
        /// A new file for the creds, or - for standard output
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        #[command(flatten)]
        user_options: Box<UserOptions>,
    },
    /// Sign a new JWT for a user's key, as after a rotation
    Reissue(Reissue),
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
    /// The account's name, external id or public key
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

#[derive(Args)]
#[command(group = ArgGroup::new("whom").required(true).args(["account", "creds"]))]
pub struct Reissue {
    /// The account's name, external id or public key
    #[arg(requires = "user")]
    account: Option<String>,
    /// The user's public key. Then --out gets only the JWT
    user: Option<String>,
    /// The user's present creds file. Then --out gets new creds. Its seed is not sent
    #[arg(long, value_name = "FILE")]
    creds: Option<PathBuf>,
    /// A new file, or - for standard output
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// How long the user is valid from now. Without it, it expires when it did
    #[arg(long, value_name = "DURATION")]
    expires_in: Option<String>,
    #[command(flatten)]
    cluster: ClusterArg,
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    match command {
        Command::List(account) => {
            let route = account.route(api).await?.join("users");
            output.list(api, route, "users", &["key", "issued_at", "expires_at", "state", "role", "name"]).await
        }
        Command::Get { account, user } => {
            let user = parse_user::<UserKey>(&user)?;
            output.show(&api.get(account.route(api).await?.join("users").join(user)).await?, |user| {
                let own =
                    ["key", "name", "issued_at", "expires_at", "state", "signing_key", "role", "tags", "inbox_prefix"];
                output::fields(user, &[&own[..], &Privileges::FIELDS].concat())?;
                output::subjects(&user["effective_permissions"])
            })
        }
        Command::Reissue(reissue) => reissue.run(api, output).await,
        Command::Issue { account, name, out, user_options } => {
            let body = user_options.request(name.as_deref())?;
            let route = account.route(api).await?.join("users");
            let destination = Destination::reserve(&out)?;
            let user = api.call_with(Method::POST, route, &body).await?;
            let summary = format!("Issued user {}{}", cell(&user["key"]), output::inbox_line(&user));
            destination.save(user, &format!("/{}", user_options.saved_field()), &summary, output)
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
            let user = parse_user::<Target>(&user)?;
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
                let user = parse_user::<Target>(&user)?.to_string();
                let before = checked("--before", self.before.as_deref().map(parse_time).transpose())?;
                let route = AccountArg { account, cluster: self.cluster }.route(api).await?.join("revocations");
                (user.clone(), route, json!({"user": user, "before": before}))
            }
            _ => return Err(wrong_call("give an account and a user, or --jwt, or --creds")),
        };
        output.receipt(&format!("Revoked {user}"), &api.call_with(Method::POST, route, &body).await?)
    }
}

impl Reissue {
    async fn run(self, api: &Api, output: Output) -> Result<(), Error> {
        checked("--expires-in", self.expires_in.as_deref().map(parse_duration).transpose())?;
        let read = |path| input::parse("--creds", path, |text| Credentials::read(text, text));
        let creds = self.creds.as_deref().map(read).transpose()?;
        let (account, user) = match (&creds, self.account, self.user) {
            (Some(Credentials { user, .. }), ..) => (user.account.to_string(), user.key),
            (None, Some(account), Some(user)) => (account, parse_user::<UserKey>(&user)?),
            _ => return Err(wrong_call("give an account and a user, or --creds")),
        };
        let route =
            AccountArg { account, cluster: self.cluster }.route(api).await?.join("users").join(user).join("reissue");
        let destination = Destination::reserve(&self.out)?;
        let mut answer = api.call_with(Method::POST, route, &json!({"expires_in": self.expires_in})).await?;
        let file = creds.zip(answer["jwt"].as_str()).map(|(creds, jwt)| Credentials::file(jwt, &creds.seed));
        let pointer = if file.is_some() { "/creds" } else { "/jwt" };
        file.into_iter().for_each(|file| answer["creds"] = file.as_str().into());
        destination.save(answer, pointer, &format!("Reissued user {user}"), output)
    }
}

fn parse_user<T: FromStr<Err: Display>>(user: &str) -> Result<T, Error> {
    checked("the user", user.trim().parse().map_err(|error| format!("{error}; `users list` shows the keys")))
}
