//! `claimward logins`.

use std::{num::NonZeroU32, path::PathBuf};

use clap::{ArgGroup, Args, Subcommand, builder::PossibleValuesParser};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Error,
    access::AccessFlags,
    api::{Api, Route},
    credentials::Destination,
    input::{self, Consent},
    logins_import::Import,
    names::{ClusterArg, account_ref, optional_account_ref},
    output::{self, Output, receipt_line},
    usage::checked,
};
use crate::{
    claims::{Privileges, UserKey, text::quote},
    model::parse_duration,
};

#[derive(Subcommand)]
pub enum Command {
    /// List logins
    List {
        /// Only those of this account, by name, external id or public key
        #[arg(long)]
        account: Option<String>,
    },
    /// Show a login, without its secret
    Get {
        /// The login's name
        name: String,
    },
    /// Create a login, or change what is named and keep the rest. A change ends its connections
    Set(Box<Login>),
    /// Take over the users of a nats.conf, for a cluster in config mode
    Import(Import),
    /// Delete a login and end its connections
    Delete {
        /// The login's name
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("credential"))]
pub struct Login {
    /// The login's name
    name: String,
    /// The account that clients enter, by name, external id or public key. A new login needs it, and a credential
    #[arg(long)]
    account: Option<String>,
    #[command(flatten)]
    cluster: ClusterArg,
    /// Log in with the password in this file
    #[arg(long, value_name = "FILE", group = "credential")]
    password_file: Option<PathBuf>,
    /// Log in with the password whose Argon2 or bcrypt hash is in this file
    #[arg(long, value_name = "FILE", group = "credential")]
    password_hash_file: Option<PathBuf>,
    /// Log in with a new token, which is written to --out
    #[arg(long, group = "credential", requires = "out")]
    generate_token: bool,
    /// Log in with the seed of this public user key
    #[arg(long, value_name = "KEY", group = "credential")]
    nkey: Option<String>,
    /// Log in with a client certificate that has this subject or alternative name
    #[arg(long, value_name = "NAME", group = "credential")]
    certificate: Option<String>,
    /// A new file for the token, or - for standard output
    #[arg(long, value_name = "FILE", requires = "credential", conflicts_with_all = ["password_file", "password_hash_file", "nkey", "certificate"])]
    out: Option<PathBuf>,
    /// Remove the permissions, so that clients may do whatever the account allows
    #[arg(long, conflicts_with = "permissions")]
    no_permissions: bool,
    /// End a connection after this long, such as 8h
    #[arg(long, value_name = "DURATION")]
    session: Option<String>,
    /// Let connections last
    #[arg(long, conflicts_with = "session")]
    no_session: bool,
    /// Allow this many connections at once, on all servers together
    #[arg(long, value_name = "N")]
    max_connections: Option<NonZeroU32>,
    /// Remove max_connections, or a field under Access such as role or source_networks. Repeat it for more
    #[arg(long, value_name = "FIELD", value_parser = PossibleValuesParser::new(["max_connections", "role", "tags"].into_iter().chain(Privileges::FIELDS)))]
    unset: Vec<String>,
    #[command(flatten)]
    access: AccessFlags,
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    let logins = Route::to("logins");
    match command {
        Command::List { account } => {
            let key = optional_account_ref(api, account, None).await?;
            let columns = ["name", "state", "method", "account", "cluster", "session"];
            output.list(api, logins.with("account", key), "logins", &columns).await
        }
        Command::Get { name } => output.show(&api.get(logins.join(name)).await?, |login| {
            let own = [
                "name",
                "state",
                "method",
                "nkey",
                "certificate",
                "account",
                "cluster",
                "session",
                "max_connections",
                "role",
                "tags",
                "inbox_prefix",
            ];
            output::fields(login, &[&own[..], &Privileges::FIELDS].concat())
        }),
        Command::Set(login) => login.set(api, output).await,
        Command::Import(import) => import.run(Some(api), output).await,
        Command::Delete { name, consent } => {
            consent.ask(&format!("Delete login {} and end its connections?", quote(&name)))?;
            let receipt = api.call(Method::DELETE, logins.join(&name)).await?;
            output.receipt(&format!("Deleted login {}", quote(&name)), &receipt)
        }
    }
}

impl Login {
    async fn set(self, api: &Api, output: Output) -> Result<(), Error> {
        checked("--session", self.session.as_deref().map(parse_duration).transpose())?;
        let nkey = checked("--nkey", self.nkey.map(|key| key.trim().parse::<UserKey>()).transpose())?;
        let password = self.password_file.map(|path| input::password("--password-file", &path)).transpose()?;
        let hash = self.password_hash_file.map(|path| input::password("--password-hash-file", &path)).transpose()?;
        let mut body = json!({
            "password": password.as_deref(),
            "password_hash": hash.as_ref().map(|hash| hash.trim()),
            "token": self.generate_token,
            "nkey": nkey,
            "certificate": self.certificate,
        });
        if self.session.is_some() || self.no_session {
            body["session"] = json!(self.session);
        }
        let access = self.access.fields()?;
        // A role takes the place of the login's own privileges.
        let replaced = Privileges::FIELDS.into_iter().filter(|_| access.contains_key("role"));
        let unset = self.unset.iter().map(String::as_str).chain(self.no_permissions.then_some("permissions"));
        unset.chain(replaced).for_each(|field| body[field] = Value::Null);
        for (field, value) in access {
            body[&field] = if field == "permissions" { as_replacement(value) } else { value };
        }
        if let Some(limit) = self.max_connections {
            body["max_connections"] = json!(limit);
        }
        if let Some(account) = &self.account {
            body["account"] = json!(account_ref(api, account, self.cluster.name.as_deref()).await?);
            self.cluster.name.iter().for_each(|name| body["cluster"] = json!(name));
        }
        let destination = self.out.as_deref().map(Destination::reserve).transpose()?;

        let route = Route::to("logins").join(&self.name).flag("create", true);
        let answer = api.call_with(Method::PATCH, route, &body).await?;
        let what = format!("Set login {}", quote(&self.name));
        let summary = receipt_line(&what, &answer) + &output::inbox_line(&answer);
        let Some(destination) = destination else { return output.confirmed(&summary, &answer) };
        destination.save(answer, "/token", &summary, output)
    }
}

/// A merge patch that leaves nothing of the earlier permissions.
fn as_replacement(mut permissions: Value) -> Value {
    for (part, fields) in [("pub", ["allow", "deny"]), ("sub", ["allow", "deny"]), ("resp", ["max", "ttl"])] {
        // Indexing adds a null for a part that is missing.
        if let Some(part) = permissions[part].as_object_mut() {
            for field in fields {
                part.entry(field).or_insert(Value::Null);
            }
        }
    }
    permissions
}
