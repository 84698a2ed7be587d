//! `claimward init`: keys and configuration that work together.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::Path};

use clap::{Args, value_parser};
use serde_json::json;

use super::{
    Error,
    files::{self, PRIVATE, PUBLIC, shell_word},
    say,
};
use crate::{
    claims::{
        AccountClaims, AccountSeed, Credentials, NewUser, Operator, OperatorSeed, Permissions, UserSeed, text::Secret,
    },
    clock,
    nats::{SYSTEM_PUBLISH, SYSTEM_SUBSCRIBE},
};

pub const CONFIG: &str = "claimward.toml";
pub const SERVER_CONFIG: &str = "nats-server.conf";
pub const TOKEN: &str = "admin.token";

#[derive(Args)]
pub struct Ports {
    /// The port on which nats-server takes clients
    #[arg(long, default_value_t = 4222, value_parser = value_parser!(u16).range(1..))]
    nats_port: u16,
    /// The port on which claimward answers lookups
    #[arg(long, default_value_t = 4290, value_parser = value_parser!(u16).range(1..))]
    resolver_port: u16,
    /// The port of the API
    #[arg(long, default_value_t = 4291, value_parser = value_parser!(u16).range(1..))]
    api_port: u16,
    /// The port of health checks and metrics
    #[arg(long, default_value_t = 4292, value_parser = value_parser!(u16).range(1..))]
    ops_port: u16,
}

pub fn run(dir: &Path, ports: &Ports) -> Result<(), Error> {
    write(dir, ports)?;
    let dir = shell_word(dir);
    say(format!(
        "Wrote keys and configuration to {dir}.

Move {dir}/offline to a safe place. Nothing that runs needs it, and you will need it to change a signing key.
Back up {dir}/master.key apart from the data folder.

Start claimward first, since nats-server exits if its resolver does not answer:

  claimward serve --config {dir}/{CONFIG}
  (cd {dir} && nats-server -c {SERVER_CONFIG})"
    ))
}

/// Writes nothing if any of the files exists.
pub fn write(dir: &Path, ports: &Ports) -> Result<(), Error> {
    let files = contents(ports)?;
    let names = files.iter().map(|(name, ..)| *name).chain(["data"]);
    if let Some(path) = names.map(|name| dir.join(name)).find(|path| path.symlink_metadata().is_ok()) {
        return Err(format!("{} exists, and init never overwrites; nothing was written", path.display()).into());
    }
    for (folder, mode) in [(dir, 0o755), (&dir.join("offline"), 0o700)] {
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(folder)
            .map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
    }
    files.iter().try_for_each(|(name, mode, text)| files::create(&dir.join(name), *mode, text))
}

fn contents(ports: &Ports) -> Result<Vec<(&'static str, u32, Secret)>, Error> {
    let (identity, signing_key, now) = (OperatorSeed::generate(), OperatorSeed::generate(), clock::now());
    let (system, system_signing_key, user) = (AccountSeed::generate(), AccountSeed::generate(), UserSeed::generate());
    let mut system_claims = AccountClaims::unlimited(system.public(), "SYS");
    system_claims.add_signing_key(system_signing_key.public());
    let permissions =
        &Permissions::check(json!({"pub": {"allow": SYSTEM_PUBLISH}, "sub": {"allow": SYSTEM_SUBSCRIBE}}))?;
    let user_jwt =
        NewUser { key: user.public(), account: system.public(), name: "claimward", permissions, expires_at: None }
            .sign(&system_signing_key, now);

    let fill = |template: &str| -> Secret {
        let values = [
            ("{nats_port}", ports.nats_port.to_string()),
            ("{resolver_port}", ports.resolver_port.to_string()),
            ("{api_port}", ports.api_port.to_string()),
            ("{ops_port}", ports.ops_port.to_string()),
            ("{system_account}", system.public().to_string()),
        ];
        values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(name, value)).into()
    };
    // The configuration comes last: `dev` takes it as the sign that the rest is there.
    Ok(vec![
        ("offline/operator-identity.nk", PRIVATE, identity.expose()),
        ("offline/system-account.nk", PRIVATE, system.expose()),
        ("offline/system-signing-key.nk", PRIVATE, system_signing_key.expose()),
        ("operator.nk", PRIVATE, signing_key.expose()),
        ("sys.creds", PRIVATE, Credentials::file(&user_jwt, &user)),
        ("master.key", PRIVATE, files::random_secret()?),
        (TOKEN, PRIVATE, files::random_secret()?),
        (
            "operator.jwt",
            PUBLIC,
            Operator::issue(&identity, "claimward", signing_key.public(), system.public(), now).into(),
        ),
        ("sys.jwt", PUBLIC, system_claims.sign(&signing_key, now).into()),
        (SERVER_CONFIG, PUBLIC, fill(include_str!("templates/nats-server.conf"))),
        (CONFIG, PUBLIC, fill(include_str!("templates/claimward.toml"))),
    ])
}
