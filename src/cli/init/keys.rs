//! A new operator with its accounts and users, and claimward's own secrets.

use serde_json::json;

use super::{NewFile, SENTINEL, Setup, TOKEN, config_mode};
use crate::{
    claims::{
        AccountClaims, AccountKey, AccountSeed, Credentials, CurveSeed, NewUser, Operator, OperatorSeed, Permissions,
        UnixTime, UserSeed, text::Secret,
    },
    cli::{Error, files},
    clock,
    config::Mode,
    nats::{AUTH_REQUESTS, REPLIES_TO_SERVERS, SYSTEM_PUBLISH, SYSTEM_SUBSCRIBE},
};

pub struct Keys {
    /// Seeds that nothing running needs.
    pub offline: Vec<NewFile>,
    /// What claimward's configuration names.
    pub named: Vec<NewFile>,
    pub admin_token: Secret,
    /// `None` in config mode.
    pub operator: Option<OperatorFacts>,
}

/// What servers and clients need to know of an operator.
pub struct OperatorFacts {
    /// The sentinel's creds.
    pub for_clients: NewFile,
    pub system_account: AccountKey,
    pub sentinel_jwt: String,
}

impl Keys {
    pub fn generate(setup: &Setup) -> Result<Self, Error> {
        match setup.mode {
            Mode::Operator => Self::of_an_operator(setup.replicas > 1),
            Mode::Config => config_mode::keys(setup.replicas > 1),
        }
    }

    fn of_an_operator(replicated: bool) -> Result<Self, Error> {
        let (identity, operator, now) = (OperatorSeed::generate(), OperatorSeed::generate(), clock::now());
        let (system, callout) = (Account::generate(now), Account::generate(now));
        let operator_jwt = Operator::issue(&identity, "claimward", operator.public(), system.key(), now);
        let system_rights = json!({"pub": {"allow": SYSTEM_PUBLISH}, "sub": {"allow": SYSTEM_SUBSCRIBE}});

        let (responder, sentinel, xkey) = (UserSeed::generate(), UserSeed::generate(), CurveSeed::generate());
        let authorization = json!({
            "auth_users": [responder.public()], "allowed_accounts": ["*"], "xkey": CurveSeed::read(&xkey)?.public(),
        });
        let answering = json!({"pub": {"allow": [REPLIES_TO_SERVERS]}, "sub": {"allow": [AUTH_REQUESTS]}});
        // On 2.10 a client can skip the callout and stay in this account as the sentinel, so it may do nothing.
        let nothing = Permissions::check(json!({"pub": {"deny": [">"]}, "sub": {"deny": [">"]}}))?;
        let sentinel_jwt = callout.user(&sentinel, "sentinel", &nothing).sign_as_bearer(&callout.signing_key, now);

        let admin_token = files::random_secret()?;
        let mut offline = vec![
            NewFile::private("offline/operator-identity.nk", identity.expose()),
            NewFile::private("offline/system-account.nk", system.identity.expose()),
            NewFile::private("offline/system-signing-key.nk", system.signing_key.expose()),
            NewFile::private("offline/callout-account.nk", callout.identity.expose()),
        ];
        let mut named = vec![
            NewFile::private("operator.nk", operator.expose()),
            NewFile::private("sys.creds", system.creds(&UserSeed::generate(), system_rights)?),
            NewFile::private("master.key", files::random_secret()?),
            NewFile::private(TOKEN, admin_token.clone()),
            NewFile::private("callout.nk", callout.signing_key.expose()),
            NewFile::private("callout.xk", xkey),
            NewFile::private("callout.creds", callout.creds(&responder, answering)?),
            NewFile::public("operator.jwt", operator_jwt),
            NewFile::public("sys.jwt", system.jwt("SYS", json!({}), &operator)?),
            NewFile::public("callout.jwt", callout.jwt("CALLOUT", json!({"authorization": authorization}), &operator)?),
        ];
        if replicated {
            let log = Account::generate(now);
            let jetstream = json!({"limits": {"disk_storage": -1, "streams": -1, "consumer": -1}});
            offline.extend([
                NewFile::private("offline/replication-account.nk", log.identity.expose()),
                NewFile::private("offline/replication-signing-key.nk", log.signing_key.expose()),
            ]);
            named.extend([
                NewFile::private("replication.creds", log.creds(&UserSeed::generate(), json!({}))?),
                NewFile::public("replication.jwt", log.jwt("REPLICATION", jetstream, &operator)?),
            ]);
        }
        let for_clients = NewFile::private(SENTINEL, Credentials::file(&sentinel_jwt, &sentinel));
        let operator = Some(OperatorFacts { for_clients, system_account: system.key(), sentinel_jwt });
        Ok(Self { offline, named, admin_token, operator })
    }
}

/// The operator is in strict mode, so each account needs a signing key beside its identity.
struct Account {
    identity: AccountSeed,
    signing_key: AccountSeed,
    now: UnixTime,
}

impl Account {
    fn generate(now: UnixTime) -> Self {
        Self { identity: AccountSeed::generate(), signing_key: AccountSeed::generate(), now }
    }

    fn key(&self) -> AccountKey {
        self.identity.public()
    }

    /// `nats` is a merge patch on that part of an unlimited account's claims.
    fn jwt(&self, name: &str, nats: serde_json::Value, operator: &OperatorSeed) -> Result<String, Error> {
        let mut claims = AccountClaims::unlimited(self.key(), name);
        claims.add_signing_key(self.signing_key.public());
        Ok(claims.patched(&json!({"nats": nats}))?.sign(operator, self.now))
    }

    fn creds(&self, seed: &UserSeed, permissions: serde_json::Value) -> Result<Secret, Error> {
        let jwt = self.user(seed, "claimward", &Permissions::check(permissions)?).sign(&self.signing_key, self.now);
        Ok(Credentials::file(&jwt, seed))
    }

    fn user<'a>(&self, seed: &UserSeed, name: &'a str, permissions: &'a Permissions) -> NewUser<'a> {
        NewUser { key: seed.public(), account: self.key().into(), name, permissions, expires_at: None }
    }
}
