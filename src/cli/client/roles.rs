//! `claimward roles`.

use std::path::PathBuf;

use clap::{ArgGroup, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Error,
    access::PrivilegeFlags,
    api::Api,
    cells::items,
    input::{self, Consent},
    names::AccountArg,
    output::{self, Output},
    usage::wrong_call,
};
use crate::claims::{Privileges, text::quote};

#[derive(Subcommand)]
pub enum Command {
    /// List an account's roles
    List(AccountArg),
    /// Show a role, and the subjects that it allows
    Get {
        #[command(flatten)]
        account: AccountArg,
        /// The role's name
        role: String,
    },
    /// Create a role, or replace the whole of it. A change closes its users' connections, and they reconnect with the new role
    #[command(group = ArgGroup::new("whole").args(["file"]).conflicts_with("PrivilegeFlags"))]
    Set {
        #[command(flatten)]
        account: AccountArg,
        /// The role's name
        role: String,
        /// The role as JSON, or - for standard input, in place of the flags
        file: Option<PathBuf>,
        #[command(flatten)]
        privileges: PrivilegeFlags,
    },
    /// Delete a role that nobody has
    Delete {
        #[command(flatten)]
        account: AccountArg,
        /// The role's name
        role: String,
        /// Delete it all the same, and shut its users out
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(command: Command, api: &Api, output: Output) -> Result<(), Error> {
    match command {
        Command::List(account) => output.show(&api.get(account.roles(api).await?).await?, |answer| {
            output::table(items(&answer["roles"]), &["name", "bearer", "connection_types", "grants"])
        }),
        Command::Get { account, role } => output.show(&api.get(account.roles(api).await?.join(role)).await?, |role| {
            output::fields(role, &[&["name", "account"], &Privileges::FIELDS[..]].concat())?;
            output::subjects(&role["effective_permissions"])
        }),
        Command::Set { account, role, file, privileges } => {
            let mut body = file
                .as_deref()
                .map(|file| input::object("the role", file))
                .transpose()?
                .unwrap_or(json!(privileges.fields()?));
            if file.is_none() && body == json!({}) {
                return Err(wrong_call(
                    "give the role as a file or with flags such as --grant; a file with {} allows everything",
                ));
            }
            // What `get --json` prints can be edited and set again.
            if let Value::Object(fields) = &mut body {
                let shown = ["name", "account", "cluster", "effective_permissions", "etag", "owner", "enforced"];
                fields.retain(|field, _| !shown.contains(&field.as_str()));
            }
            let receipt = api.call_with(Method::PUT, account.roles(api).await?.join(&role), &body).await?;
            output.receipt(&format!("Set role {}", quote(&role)), &receipt)
        }
        Command::Delete { account, role, force, consent } => {
            let route = account.roles(api).await?.join(&role).flag("force", force);
            if force {
                consent.ask(&format!("Delete role {} and shut out all who have it?", quote(&role)))?;
            }
            output.receipt(&format!("Deleted role {}", quote(&role)), &api.call(Method::DELETE, route).await?)
        }
    }
}
