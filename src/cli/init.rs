//! `claimward init`: keys and configuration that work together.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use clap::{Args, value_parser};
use serde_json::json;

use super::{
    Error,
    files::{self, PRIVATE, PUBLIC, shell_word},
    say,
};
use crate::{
    claims::{
        AccountClaims, AccountSeed, Credentials, CurveSeed, NewUser, Operator, OperatorSeed, Permissions, UnixTime,
        UserSeed, text::Secret,
    },
    clock,
    nats::{AUTH_REQUESTS, REPLIES_TO_SERVERS, SYSTEM_PUBLISH, SYSTEM_SUBSCRIBE, is_at_least},
};

pub const CONFIG: &str = "claimward.toml";
pub const SERVER_CONFIG: &str = "nats-server.conf";
pub const SENTINEL: &str = "sentinel.creds";
pub const TOKEN: &str = "admin.token";

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The nats-server that will run, 2.10 or later. Its version decides whether `default_sentinel` is set
    #[arg(long, value_name = "PATH", default_value = "nats-server")]
    pub nats_server: PathBuf,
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

pub fn run(dir: &Path, options: &Options) -> Result<(), Error> {
    write(dir, options)?;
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
pub fn write(dir: &Path, options: &Options) -> Result<(), Error> {
    let files = contents(options)?;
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

/// A name, a mode and a text.
type NewFile = (&'static str, u32, Secret);

fn contents(options: &Options) -> Result<Vec<NewFile>, Error> {
    let (identity, signing_key, now) = (OperatorSeed::generate(), OperatorSeed::generate(), clock::now());
    let (system, system_signing_key, user) = (AccountSeed::generate(), AccountSeed::generate(), UserSeed::generate());
    let mut system_claims = AccountClaims::unlimited(system.public(), "SYS");
    system_claims.add_signing_key(system_signing_key.public());
    let permissions =
        &Permissions::check(json!({"pub": {"allow": SYSTEM_PUBLISH}, "sub": {"allow": SYSTEM_SUBSCRIBE}}))?;
    let user_jwt =
        NewUser { key: user.public(), account: system.public(), name: "claimward", permissions, expires_at: None }
            .sign(&system_signing_key, now);

    let (callout_files, sentinel) = callout_files(&signing_key, now)?;
    let default_sentinel = match knows_default_sentinel(&options.nats_server) {
        true => format!("default_sentinel: \"{sentinel}\""),
        false => format!("# From nats-server 2.11.2 on:\n# default_sentinel: \"{sentinel}\""),
    };
    let fill = |template: &str| -> Secret {
        let values = [
            ("{nats_port}", options.nats_port.to_string()),
            ("{resolver_port}", options.resolver_port.to_string()),
            ("{api_port}", options.api_port.to_string()),
            ("{ops_port}", options.ops_port.to_string()),
            ("{default_sentinel}", default_sentinel.clone()),
            ("{system_account}", system.public().to_string()),
        ];
        values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(name, value)).into()
    };
    // The configuration comes last: `dev` takes it as the sign that the rest is there.
    let files = [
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
    ];
    Ok(callout_files.into_iter().chain(files).collect())
}

/// Also returns the sentinel's JWT.
fn callout_files(operator: &OperatorSeed, now: UnixTime) -> Result<(Vec<NewFile>, String), Error> {
    let (account, signing_key, xkey) = (AccountSeed::generate(), AccountSeed::generate(), CurveSeed::generate());
    let (user, sentinel) = (UserSeed::generate(), UserSeed::generate());
    let authorization =
        json!({"auth_users": [user.public()], "allowed_accounts": ["*"], "xkey": CurveSeed::read(&xkey)?.public()});
    let claims = AccountClaims::unlimited(account.public(), "CALLOUT")
        .patched(&json!({"nats": {"signing_keys": [signing_key.public()], "authorization": authorization}}))?;
    let answering =
        Permissions::check(json!({"pub": {"allow": [REPLIES_TO_SERVERS]}, "sub": {"allow": [AUTH_REQUESTS]}}))?;
    // On 2.10 a client can skip the callout and stay in this account as the sentinel, so it may do nothing.
    let nothing = Permissions::check(json!({"pub": {"deny": [">"]}, "sub": {"deny": [">"]}}))?;
    let new_user = |seed: &UserSeed, name, permissions| NewUser {
        key: seed.public(),
        account: account.public(),
        name,
        permissions,
        expires_at: None,
    };
    let sentinel_jwt = new_user(&sentinel, "sentinel", &nothing).sign_as_bearer(&signing_key, now);
    let files = vec![
        ("offline/callout-account.nk", PRIVATE, account.expose()),
        ("callout.nk", PRIVATE, signing_key.expose()),
        ("callout.xk", PRIVATE, xkey),
        (
            "callout.creds",
            PRIVATE,
            Credentials::file(&new_user(&user, "claimward", &answering).sign(&signing_key, now), &user),
        ),
        (SENTINEL, PRIVATE, Credentials::file(&sentinel_jwt, &sentinel)),
        ("callout.jwt", PUBLIC, claims.sign(operator, now).into()),
    ];
    Ok((files, sentinel_jwt))
}

/// An older server refuses to start with the key. So does, for all we know, one that is not installed here.
fn knows_default_sentinel(server: &Path) -> bool {
    let Ok(output) = Command::new(server).arg("--version").stdin(Stdio::null()).output() else { return false };
    let text = String::from_utf8_lossy(&output.stdout);
    text.split_once(" v").is_some_and(|(_, version)| is_at_least(version, &[2, 11, 2]))
}
