//! Checks a client's credential, and says whose it is.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    bans::Bans,
    certificate::Certificate,
    credential_index::token_credential,
    identity::{Attempt, Identity, Lifetime, Source},
    oidc::Oidc,
    passwords::Passwords,
    records::Records,
};
use crate::{
    claims::{Presented, UserKey, looks_like_token, text::Secret},
    model::{AuthRecord, Credential, CredentialIndex, Denial, Failure, Login, Method, Reason},
    store::Store,
};

pub(super) struct Identifier {
    pub store: Store,
    pub passwords: Arc<Passwords>,
    pub records: Arc<Records>,
    pub oidc: Arc<Oidc>,
    pub bans: Arc<Bans>,
}

impl Identifier {
    /// Slow checks give up at the deadline.
    pub async fn identify(&self, cluster: &str, attempt: &Attempt<'_>, deadline: Instant) -> Result<Identity, Denial> {
        let unreadable = || Reason::InvalidRequest.because("the certificate cannot be read");
        let certificate = attempt.certificate.map(|pem| Certificate::read(pem).ok_or_else(unreadable)).transpose()?;
        let mut identity = match attempt.presented {
            Presented::Password { name, password } => {
                self.by_password_field(cluster, name, password, attempt, deadline).await?
            }
            Presented::Token(token) => self.by_token(cluster, token, attempt, deadline).await?,
            Presented::Nkey { key, nonce, signature } => {
                let key = key.parse::<UserKey>().ok().filter(|key| key.has_signed_nonce(nonce, signature));
                let key =
                    key.ok_or_else(|| Reason::BadSignature.because("the nkey has not signed this connection's nonce"))?;
                self.holder_of(cluster, &Credential::Nkey(key))?.ok_or_else(unknown)?
            }
            Presented::Nothing => {
                let nothing = || Reason::NoCredential.because("the client sent no credential of its own");
                let mut names = certificate.as_ref().ok_or_else(nothing)?.names.iter().cloned();
                let holder = names.find_map(|name| self.holder_of(cluster, &Credential::Certificate(name)).transpose());
                holder.transpose()?.ok_or_else(unknown)?
            }
        };
        if let Some(Certificate { sha256, expires_at, .. }) = certificate {
            (identity.lifetime, identity.certificate_sha256) = (identity.lifetime.ending_by(expires_at), Some(sha256));
        }
        Ok(identity)
    }

    /// Tools that have only a user and a password put a token there. The token is tried first, whatever the name, so
    /// that the time does not show which names exist.
    async fn by_password_field(
        &self,
        cluster: &str,
        name: &str,
        password: &Secret,
        attempt: &Attempt<'_>,
        deadline: Instant,
    ) -> Result<Identity, Denial> {
        let as_token = match looks_like_token(password) {
            false => None,
            true => match self.by_token(cluster, password.trim(), attempt, deadline).await {
                Err(denial) if denial.identity.is_none() => Some(denial),
                outcome => return outcome,
            },
        };
        let found = self.login_in(cluster, name)?.and_then(|(credential, identity)| match credential {
            Credential::Password(hash) => Some((hash, identity)),
            _ => None,
        });
        let hash = found.as_ref().map(|(hash, _)| hash.as_str());
        let is_right = self.passwords.check(name, hash, password, attempt.sender, deadline).await;
        let Some((_, identity)) = found else { return Err(as_token.or(is_right.err()).unwrap_or_else(unknown)) };
        match is_right {
            Ok(true) => Ok(identity),
            Ok(false) => Err(Reason::WrongSecret
                .because(format!("the password of login {name} is wrong"))
                .of(name, Some(identity.account))),
            Err(denial) => Err(denial.of(name, Some(identity.account))),
        }
    }

    async fn by_token(
        &self,
        cluster: &str,
        token: &str,
        attempt: &Attempt<'_>,
        deadline: Instant,
    ) -> Result<Identity, Denial> {
        match Method::of_token(token) {
            Method::Oidc => self.oidc.identify(cluster, token, &attempt.client, &self.bans, deadline).await,
            _ => self.holder_of(cluster, &token_credential(token))?.ok_or_else(unknown),
        }
    }

    fn holder_of(&self, cluster: &str, credential: &Credential) -> Result<Option<Identity>, Failure> {
        let Some(id) = credential.index_id() else { return Ok(None) };
        let Some(index) = self.store.record::<CredentialIndex>(&id)? else { return Ok(None) };
        Ok(self
            .login_in(cluster, &index.value.login)?
            .filter(|(held, _)| held == credential)
            .map(|(_, identity)| identity))
    }

    fn login_in(&self, cluster: &str, name: &str) -> Result<Option<(Credential, Identity)>, Failure> {
        let Some(AuthRecord { policy: Some(login), revision, .. }) =
            self.records.record::<Login>(name)?.map(|record| record.value)
        else {
            return Ok(None);
        };
        let identity = Identity {
            name: name.to_owned(),
            source: Source::Login { nkey: if let Credential::Nkey(key) = login.credential { Some(key) } else { None } },
            revision,
            account: login.account,
            access: login.access,
            lifetime: Lifetime { seconds: login.session, until: None },
            max_connections: login.max_connections,
            certificate_sha256: None,
        };
        Ok((login.cluster == cluster).then_some((login.credential, identity)))
    }
}

/// A name that is unknown may be a password in the wrong field, so it is never shown.
fn unknown() -> Denial {
    Reason::UnknownLogin.because("no login has this name or credential")
}
