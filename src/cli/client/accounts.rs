//! `claimward accounts`.

use std::path::PathBuf;

use clap::{Args, Subcommand, builder::PossibleValuesParser};
use reqwest::Method;
use serde_json::json;

use super::{
    Error,
    api::{Api, Route},
    cells::{cell, items, json_text},
    credentials::{Destination, UserOptions},
    input::{self, Consent},
    limits::LimitFlags,
    names::{self, AccountArg, ClusterArg, Deleted},
    output::{self, Output, receipt_line},
    say,
    usage::{checked, wrong_call},
};
use crate::{
    claims::{AccountKey, ClaimError, Jwt, Kind, text::quote},
    model::parse_grace,
};

#[derive(Subcommand)]
pub enum Command {
    /// List accounts
    List {
        /// Only those with exactly this name
        #[arg(long)]
        name: Option<String>,
        /// Only those in this state
        #[arg(long, value_parser = PossibleValuesParser::new(["pending", "active", "suspended", "deleted"]))]
        state: Option<String>,
        #[command(flatten)]
        cluster: ClusterArg,
    },
    /// Show an account and its claims
    Get(AccountArg),
    /// Print the JWT that is served for an account
    Pull(AccountArg),
    /// Store an account JWT and deliver it to every server
    Push {
        /// The JWT, or - for standard input
        file: PathBuf,
        /// Take it even if it is older than the stored one
        #[arg(long)]
        force: bool,
        /// Bring back a deleted account
        #[arg(long)]
        restore: bool,
        #[command(flatten)]
        cluster: ClusterArg,
    },
    /// Create an account, and with --out its first user
    Create(Box<Creation>),
    /// Apply a JSON merge patch to an account's claims
    Patch(Edit),
    /// Replace an account's claims. The name, revocations and JetStream limits stay unless the file names them;
    /// any other limit that it leaves out is lifted
    Replace(Edit),
    /// Show who changed what in an account, newest first
    History(AccountArg),
    /// Bring back the claims and roles of an earlier generation. Nobody who was shut out gets back in
    Rollback {
        #[command(flatten)]
        account: AccountArg,
        /// As `history` shows it
        generation: i64,
    },
    /// List an account's signing keys, with each one's live users
    SigningKeys(AccountArg),
    /// Make a new signing key, and retire the old one when the grace ends
    RotateKey {
        #[command(flatten)]
        account: AccountArg,
        /// For how long the old key's users still work. 0s after a leak
        #[arg(long, value_name = "DURATION", default_value = "24h")]
        grace: String,
        /// The key of this role. Without it, that of the users that have none
        #[arg(long)]
        role: Option<String>,
    },
    /// Drop an account's connections and refuse new ones. Its streams stay
    Suspend(AccountArg),
    /// Let a suspended account's users connect again
    Resume(AccountArg),
    /// Lock an account out and erase its seeds. Its streams stay
    Delete(Removal),
    /// Delete an account and remove its streams
    Purge(Removal),
}

#[derive(Args)]
pub struct Creation {
    /// The account's name
    name: String,
    /// A JSON merge patch on an account without limits and without JetStream
    #[arg(long, value_name = "FILE")]
    claims: Option<PathBuf>,
    /// Your own name for the tenant. If an account has it, nothing is created
    #[arg(long, value_name = "ID")]
    external_id: Option<String>,
    /// For 24 hours, the same call with this key gets the same account and credentials
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Issue a first user, and write its creds to this new file, or - for standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The first user's name
    #[arg(long, value_name = "NAME", requires = "out")]
    user: Option<String>,
    #[command(flatten)]
    cluster: ClusterArg,
    #[command(flatten)]
    user_options: UserOptions,
    #[command(flatten)]
    limits: LimitFlags,
}

#[derive(Args)]
pub struct Edit {
    #[command(flatten)]
    account: AccountArg,
    /// The JSON, or - for standard input
    file: PathBuf,
    /// Fail unless the account is still at this generation
    #[arg(long, value_name = "N")]
    if_generation: Option<u64>,
}

#[derive(Args)]
pub struct Removal {
    #[command(flatten)]
    account: AccountArg,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    match command {
        Command::List { name, state, cluster } => {
            let route = cluster.route("accounts").with("name", name).with("state", state);
            let columns = ["account", "cluster", "state", "generation", "observed_generation", "name"];
            output.list(api, route, "accounts", &columns).await
        }
        Command::Get(account) => output.show(&api.get(account.route(api).await?).await?, |account| {
            let identity = ["account", "name", "external_id", "cluster", "cluster_source", "issuer"];
            let delivery = ["state", "generation", "observed_generation", "delivery_error"];
            output::fields(account, &[&identity[..], &delivery].concat())?;
            say(json_text(&format!("\n{:#}", account["claims"])))
        }),
        Command::Pull(account) => {
            let account = api.get(account.route(api).await?).await?;
            let jwt = account["jwt"].as_str().ok_or("the answer has no JWT")?;
            output.show(&json!({"jwt": jwt}), |answer| say(cell(&answer["jwt"])))
        }
        Command::Push { file, force, restore, cluster } => {
            let (key, jwt) = input::parse("the JWT", &file, account_jwt)?;
            let route = cluster.route("accounts").join(key).flag("force", force).flag("restore", restore);
            output.receipt("Pushed", &api.call_with(Method::PUT, route, &json!({"jwt": jwt.token()})).await?)
        }
        Command::Create(creation) => creation.run(api, output).await,
        Command::Patch(edit) => output.receipt("Patched", &edit.send(api, Method::PATCH, |route| route).await?),
        Command::Replace(edit) => {
            output.receipt("Replaced", &edit.send(api, Method::PUT, |route| route.join("claims")).await?)
        }
        Command::History(account) => output
            .show(&api.get(account.route(api).await?.join("history")).await?, |answer| {
                output::table(items(&answer["generations"]), &["generation", "time", "actor", "changed"])
            }),
        Command::Rollback { account, generation } => {
            let route = account.route(api).await?.join("rollback");
            output
                .receipt("Rolled back", &api.call_with(Method::POST, route, &json!({"generation": generation})).await?)
        }
        Command::SigningKeys(account) => {
            output.show(&api.get(account.route(api).await?.join("signing-keys")).await?, |answer| {
                let columns = ["key", "origin", "role", "share", "state", "retires_at", "live_users"];
                output::table(items(&answer["signing_keys"]), &columns)
            })
        }
        Command::RotateKey { account, grace, role } => {
            checked("--grace", parse_grace(&grace))?;
            let route = account.route(api).await?.join("signing-keys").join("rotate");
            let answer = api.call_with(Method::POST, route, &json!({"grace": grace, "role": role})).await?;
            let (key, time) = (cell(&answer["key"]), cell(&answer["retires_at"]));
            output.receipt(&format!("Rotated to {key}, and earlier keys retire by {time}"), &answer)
        }
        Command::Suspend(account) => {
            output.receipt("Suspended", &api.call(Method::POST, account.route(api).await?.join("suspend")).await?)
        }
        Command::Resume(account) => {
            output.receipt("Resumed", &api.call(Method::POST, account.route(api).await?.join("resume")).await?)
        }
        Command::Delete(removal) => {
            let route = removal.confirm(api, Deleted::IfNoOtherHasIt, "and lock out its users").await?;
            output.receipt("Deleted", &api.call(Method::DELETE, route).await?)
        }
        Command::Purge(removal) => {
            // Deleted accounts always count here. Else the name could resolve to a new tenant, and purge its streams.
            let route = removal.confirm(api, Deleted::Always, "and remove its streams for good").await?;
            output.receipt("Purged", &api.call(Method::DELETE, route.flag("purge", true)).await?)
        }
    }
}

fn account_jwt(text: &str) -> Result<(AccountKey, Jwt), ClaimError> {
    let jwt = Jwt::read(text, Kind::Account)?;
    Ok((jwt.subject()?, jwt))
}

impl Creation {
    async fn run(self, api: &Api, output: Output) -> Result<(), Error> {
        if self.out.is_none() && !self.user_options.access.fields()?.is_empty() {
            return Err(wrong_call("the flags for access are the first user's, so they need --out"));
        }
        let body = json!({
            "name": self.name,
            "cluster": self.cluster.name,
            "external_id": self.external_id,
            "claims": self.limits.applied_to(input::optional_object("--claims", self.claims.as_deref())?),
            "user": self.out.as_ref().map(|_| self.user_options.request(self.user.as_deref())).transpose()?,
        });
        let mut request = api.request(Method::POST, &Route::to("accounts"))?.json(&body);
        if let Some(key) = &self.idempotency_key {
            let key = checked("--idempotency-key", reqwest::header::HeaderValue::from_str(key))?;
            request = request.header("Idempotency-Key", key);
        }
        let destination = self.out.as_deref().map(Destination::reserve).transpose()?;

        let answer = api.send(request).await?;
        let what = if answer["created"] == false { "Exists already" } else { "Created" };
        let Some(destination) = destination else { return output.receipt(what, &answer) };
        if answer["user"].is_null() {
            // Fail, or a script would go on without the creds file that it asked for.
            let key = cell(&answer["account"]);
            return Err(format!("account {key} has this external id, so no user was issued; use `users issue`").into());
        }
        output::warn(&answer["user"]);
        let summary = format!("{}; user {}", receipt_line(what, &answer), cell(&answer["user"]["key"]))
            + &output::inbox_line(&answer["user"]);
        destination.save(answer, &format!("/user/{}", self.user_options.saved_field()), &summary, output)
    }
}

impl Edit {
    async fn send(&self, api: &Api, method: Method, route: fn(Route) -> Route) -> Result<serde_json::Value, Error> {
        let claims = input::object("the claims", &self.file)?;
        let mut request = api.request(method, &route(self.account.route(api).await?))?.json(&claims);
        if let Some(generation) = self.if_generation {
            request = request.header("If-Match", format!("\"{generation}\""));
        }
        api.send(request).await
    }
}

impl Removal {
    /// The route has the key that was confirmed, whatever becomes of the name meanwhile.
    async fn confirm(&self, api: &Api, deleted: Deleted, consequence: &str) -> Result<Route, Error> {
        let given = &self.account.account;
        let key = names::find(api, given, self.account.cluster.name.as_deref(), deleted).await?;
        let name = if given.trim() == key.as_str() { String::new() } else { format!(" ({})", quote(given)) };
        self.consent.ask(&format!("Delete account {key}{name} {consequence}?"))?;
        Ok(self.account.cluster.route("accounts").join(key))
    }
}
