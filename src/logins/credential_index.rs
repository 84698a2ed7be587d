//! Keeps each token, nkey and certificate to one login.

use std::sync::Arc;

use data_encoding::HEXLOWER;

use super::records::Records;
use crate::{
    claims::UnixTime,
    clock,
    log::Log,
    model::{Code, Credential, CredentialIndex, Failure, Login, TokenDigest, Versioned},
    store::Store,
};

/// How long a login's write may take after it has claimed its credential.
const CLAIM_SECONDS: UnixTime = 30;

pub(super) struct CredentialClaims {
    pub store: Store,
    pub log: Log,
    pub records: Arc<Records>,
}

impl CredentialClaims {
    /// A credential without a name must lead to one login only.
    pub async fn claim(&self, name: &str, credential: &Credential) -> Result<(), Failure> {
        let Some(id) = credential.index_id() else { return Ok(()) };
        let claim = |stored: Option<CredentialIndex>| {
            if let Some(index) = stored.filter(|index| index.login != name)
                && self.is_held(&index, credential)?
            {
                return Err(Failure::new(
                    Code::CredentialInUse,
                    "another login has this nkey or certificate; delete or change that one first",
                ));
            }
            let login_version = self.records.record::<Login>(name)?.map(|record| record.version);
            Ok(CredentialIndex {
                login: name.to_owned(),
                login_version,
                until: clock::now() + CLAIM_SECONDS,
                expires_at: None,
            })
        };
        self.log.update(&id, None, claim).await.map(drop)
    }

    /// Lets the index entry of a replaced credential expire. One that a crash leaves behind leads nowhere.
    pub async fn release(&self, name: &str, replaced: Option<Login>) -> Result<(), Failure> {
        let Some((id, login)) = replaced.and_then(|login| Some((login.credential.index_id()?, login))) else {
            return Ok(());
        };
        if let Some(Versioned { version, value: index }) = self.store.record::<CredentialIndex>(&id)?
            && index.login == name
            && !self.is_held(&index, &login.credential)?
        {
            self.log
                .compare_and_set(&id, Some(version), CredentialIndex { expires_at: Some(clock::now()), ..index }, None)
                .await?;
        }
        Ok(())
    }

    fn is_held(&self, index: &CredentialIndex, credential: &Credential) -> Result<bool, Failure> {
        let (version, record) =
            self.records.record::<Login>(&index.login)?.map(|record| (record.version, record.value)).unzip();
        let is_coming = version == index.login_version && clock::now() < index.until;
        Ok(is_coming || record.and_then(|record| record.policy).is_some_and(|login| login.credential == *credential))
    }
}

pub(super) fn token_credential(token: &str) -> Credential {
    Credential::Token(HEXLOWER.encode(&TokenDigest::of(token.as_bytes()).0))
}
