//! Decides whether a client may connect. A login writes nothing.

use std::sync::Arc;

use data_encoding::HEXLOWER;
use tokio::time::Instant;

use super::{Logins, callout_problems, certificate, end::Approval};
use crate::{
    claims::{AccountKey, AccountSeed, AuthRequest, NewUser, Permissions, Presented, UnixTime, UserKey},
    clock,
    delivery::Cluster,
    model::{
        Account, Credential, CredentialIndex, Denial, Failure, Gate, Issuer, Login, Method, Reason, State, Terms,
        TokenDigest,
    },
};

pub struct Admission {
    pub jwt: String,
    pub account: AccountKey,
    pub connection_name: String,
    /// An OIDC token's `sub`, quoted.
    pub subject: Option<String>,
}

/// What a good credential is worth.
pub(super) struct Grant {
    pub gate: String,
    pub revision: i64,
    pub connection_name: String,
    pub account: AccountKey,
    pub permissions: Permissions,
    pub term: Term,
    pub subject: Option<String>,
}

/// How long a connection may last.
#[derive(Clone, Copy)]
pub(super) enum Term {
    Open,
    Seconds(i64),
    Until(UnixTime),
}

/// What a login needs of its account. Opening the seed costs as much as the signatures do.
struct Destination {
    cluster: String,
    expires_at: Option<UnixTime>,
    signing_key: AccountSeed,
}

pub fn method_of(presented: &Presented) -> Method {
    match presented {
        Presented::Password { .. } => Method::Password,
        // Generated tokens have no dot.
        Presented::Token(token) if token.contains('.') => Method::Oidc,
        Presented::Token(_) => Method::Token,
        Presented::Nkey { .. } => Method::Nkey,
        Presented::Certificate(_) => Method::Certificate,
        Presented::Nothing => Method::None,
    }
}

pub(super) fn token_credential(token: &str) -> Credential {
    Credential::Token(HEXLOWER.encode(&TokenDigest::of(token.as_bytes()).0))
}

impl Logins {
    /// Slow checks give up at the deadline.
    pub async fn admit(
        &self,
        cluster: &Cluster,
        request: &AuthRequest,
        deadline: Instant,
    ) -> Result<Admission, Denial> {
        if let Some(problem) = callout_problems(&self.store, cluster)?.pop() {
            return Err(Reason::CalloutUnsafe.because(problem));
        }
        let grant = self.grant(&cluster.name, request, deadline).await?;
        let (key, now) = (grant.account, clock::now());
        // Whichever clock is behind, nothing that has expired may pass.
        let latest = now.max(request.issued_at);
        let expires_at = match grant.term {
            Term::Open => None,
            Term::Seconds(seconds) => Some(latest.saturating_add(seconds)),
            Term::Until(time) if time > latest => Some(time),
            Term::Until(_) => return Err(Reason::InvalidToken.because("it has expired")),
        };

        // Noted before the records are read again. A writer commits and then reads the notes, so either we see its
        // change, or it sees this approval and closes the connection.
        self.approvals.note(Approval::of(&cluster.name, request, &grant))?;
        let revision = match method_of(&request.presented) {
            Method::Oidc => self.gate::<Issuer>(&grant.gate)?.map(|gate| gate.value.revision),
            _ => self.gate::<Login>(&grant.gate)?.map(|gate| gate.value.revision),
        };
        if revision != Some(grant.revision) {
            return Err(Reason::UnknownLogin.because(format!("{} was changed during the check", grant.connection_name)));
        }

        // A server checks neither a lock-out nor an expiry for a user that the callout has approved.
        let destination = self.destination(cluster, key)?;
        if destination.expires_at.is_some_and(|time| time <= latest) {
            return Err(Reason::AccountExpired.because(format!("account {key} has expired")));
        }
        if let Presented::Nkey { key: user, .. } = &request.presented
            && self.active_account(cluster, key)?.served_claims()?.revoked_until(user.parse().map_err(Failure::from)?)
                > Some(now)
        {
            return Err(Reason::AccountLocked.because(format!("the account revokes the nkey of login {}", grant.gate)));
        }
        let Grant { connection_name, permissions, subject, .. } = grant;
        let jwt =
            NewUser { key: request.user, account: key, name: &connection_name, permissions: &permissions, expires_at }
                .sign(&destination.signing_key, now);
        Ok(Admission { jwt, account: key, connection_name, subject })
    }

    fn destination(&self, cluster: &Cluster, key: AccountKey) -> Result<Arc<Destination>, Denial> {
        // These two depend on the configuration, which changes without a commit.
        if cluster.is_protected(key) {
            return Err(locked(key));
        }
        let vault = self.keeper.opener()?;
        let derive = || {
            let account = self.active_account(cluster, key)?;
            let sealed = account.own_seed().ok_or_else(|| {
                Reason::Internal.because(format!("account {key} has lost its seed; put one of its logins again"))
            })?;
            let signing_key =
                AccountSeed::read(&vault.open(&account.seal_context(), sealed)?).map_err(Failure::from)?;
            Ok(Destination { cluster: account.cluster, expires_at: account.served.expires_at, signing_key })
        };
        self.store.derived(key, |known: &Destination| known.cluster == cluster.name, derive)
    }

    fn active_account(&self, cluster: &Cluster, key: AccountKey) -> Result<Account, Denial> {
        let account = self.store.account(&cluster.name, key).map_err(Failure::from)?.map(|found| found.value);
        account.filter(|account| account.state() == State::Active).ok_or_else(|| locked(key))
    }

    async fn grant(&self, cluster: &str, request: &AuthRequest, deadline: Instant) -> Result<Grant, Denial> {
        // A name that is unknown may be a password in the wrong field, so it is never shown.
        let unknown = || Reason::UnknownLogin.because("no login has this name or credential");
        match &request.presented {
            Presented::Password { name, password } => {
                let found = self.login_in(cluster, name)?;
                let hash = match &found {
                    Some((Credential::Password(hash), _)) => Some(hash.as_str()),
                    _ => None,
                };
                let (known, right) =
                    (hash.is_some(), self.passwords.check(name, hash, password, &request.address, deadline).await?);
                match found {
                    Some((_, grant)) if right => Ok(grant),
                    _ if known => Err(Reason::WrongSecret.because(format!("the password of login {name} is wrong"))),
                    _ => Err(unknown()),
                }
            }
            Presented::Token(token) if method_of(&request.presented) == Method::Oidc => {
                self.grant_for_token(cluster, token, deadline).await
            }
            Presented::Token(token) => self.holder_of(cluster, &token_credential(token))?.ok_or_else(unknown),
            Presented::Nkey { key, nonce, signature } => {
                let key = key.parse::<UserKey>().ok().filter(|key| key.has_signed_nonce(nonce, signature));
                let key =
                    key.ok_or_else(|| Reason::BadSignature.because("the nkey has not signed this connection's nonce"))?;
                self.holder_of(cluster, &Credential::Nkey(key))?.ok_or_else(unknown)
            }
            Presented::Certificate(pem) => {
                let names = certificate::names(pem)
                    .ok_or_else(|| Reason::InvalidRequest.because("the certificate cannot be read"))?;
                let holder = names
                    .into_iter()
                    .find_map(|name| self.holder_of(cluster, &Credential::Certificate(name)).transpose());
                holder.transpose()?.ok_or_else(unknown)
            }
            Presented::Nothing => Err(Reason::NoCredential.because("the client sent only the sentinel")),
        }
    }

    fn holder_of(&self, cluster: &str, credential: &Credential) -> Result<Option<Grant>, Failure> {
        let Some(id) = credential.index_id() else { return Ok(None) };
        let Some(index) = self.store.record::<CredentialIndex>(&id)? else { return Ok(None) };
        Ok(self.login_in(cluster, &index.value.login)?.filter(|(held, _)| held == credential).map(|(_, grant)| grant))
    }

    fn login_in(&self, cluster: &str, name: &str) -> Result<Option<(Credential, Grant)>, Failure> {
        let Some(Gate { terms: Some(login), revision, .. }) = self.gate::<Login>(name)?.map(|gate| gate.value) else {
            return Ok(None);
        };
        let grant = Grant {
            gate: name.to_owned(),
            revision,
            connection_name: Login::connection_name(name),
            account: login.account,
            permissions: login.permissions,
            term: login.session.map_or(Term::Open, Term::Seconds),
            subject: None,
        };
        Ok((login.cluster == cluster).then_some((login.credential, grant)))
    }
}

fn locked(account: AccountKey) -> Denial {
    Reason::AccountLocked.because(format!("account {account} is suspended, deleted or protected"))
}
