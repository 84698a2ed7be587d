//! The keys of a cluster without an operator, and the block that its servers include.

use serde_json::json;

use super::{Keys, NewFile, TOKEN, templates::fill};
use crate::{
    claims::{AccountSeed, CurveSeed, UserSeed},
    cli::{Error, files},
    nats::{AUTH_REQUESTS, CONFIG_MODE_PUBLISH, CONFIG_MODE_SUBSCRIBE, REPLIES_TO_SERVERS},
};

pub const AUTH_CONFIG: &str = "auth.conf";

/// claimward's users have nkeys. So the block holds no secret, and servers send the nonce that logins by nkey need.
pub(super) fn keys(replicated: bool) -> Result<Keys, Error> {
    let [system, callout, log] = [(); 3].map(|()| UserSeed::generate());
    let (issuer, xkey, admin_token) = (AccountSeed::generate(), CurveSeed::generate(), files::random_secret()?);
    let mut named = vec![
        NewFile::private("sys.nk", system.expose()),
        NewFile::private("auth.nk", callout.expose()),
        NewFile::private("issuer.nk", issuer.expose()),
        NewFile::private("xkey.nk", xkey.clone()),
        NewFile::private(TOKEN, admin_token.clone()),
    ];
    let (mut auth_users, mut log_account) = (vec![callout.public(), system.public()], String::new());
    if replicated {
        named.push(NewFile::private("replication.nk", log.expose()));
        auth_users.push(log.public());
        log_account = format!("  CLAIMWARD {{ jetstream: enabled, users: [{{ nkey: {} }}] }}\n", log.public());
    }
    let auth_users: String = auth_users.iter().map(|key| format!("      {key}\n")).collect();
    let block = fill(
        include_str!("../templates/auth.conf"),
        &[
            ("system_user", system.public().as_str()),
            ("system_publish", &json!(CONFIG_MODE_PUBLISH).to_string()),
            ("system_subscribe", &json!(CONFIG_MODE_SUBSCRIBE).to_string()),
            ("callout_user", callout.public().as_str()),
            ("requests", AUTH_REQUESTS),
            ("replies", REPLIES_TO_SERVERS),
            ("log_account", &log_account),
            ("issuer", issuer.public().as_str()),
            ("xkey", CurveSeed::read(&xkey)?.public().as_str()),
            ("auth_users", &auth_users),
        ],
    );
    named.push(NewFile::public(AUTH_CONFIG, block));
    Ok(Keys { offline: Vec::new(), named, admin_token, operator: None })
}
