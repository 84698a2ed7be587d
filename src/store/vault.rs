//! Seals secrets with the master key: XChaCha20-Poly1305, with the record's name as associated data.

use chacha20poly1305::{
    KeyInit, XChaCha20Poly1305,
    aead::{Aead, Payload},
};
use data_encoding::{BASE64, HEXLOWER};
use rusqlite::Connection;
use sha2::{Digest, Sha256};

use super::{Store, StoreError, accounts, audit, records, sql::next_version};
use crate::{
    claims::text::Secret,
    config::MasterKey,
    model::{AuditEntry, Code, Failure, Idempotency, MasterKeyRecord, Sealed},
};

const NONCE_BYTES: usize = 24;

#[derive(Debug, Clone)]
pub struct Vault(MasterKey);

impl Vault {
    pub fn new(key: MasterKey) -> Self {
        Self(key)
    }

    /// Tells this key from others, and tells nothing about it.
    pub fn record(&self) -> MasterKeyRecord {
        let digest = Sha256::new().chain_update("claimward master key").chain_update(*self.0.0).finalize();
        MasterKeyRecord { fingerprint: HEXLOWER.encode(&digest[..16]) }
    }

    pub fn seal(&self, context: &str, secret: &str) -> Sealed {
        let mut nonce = [0; NONCE_BYTES];
        getrandom::fill(&mut nonce).expect("the system gives random bytes");
        let payload = Payload { msg: secret.as_bytes(), aad: context.as_bytes() };
        let ciphertext =
            self.cipher().encrypt(&nonce.into(), payload).expect("secrets are far below the cipher's limit");
        Sealed(BASE64.encode(&[&nonce[..], &ciphertext].concat()))
    }

    pub fn open(&self, context: &str, sealed: &Sealed) -> Result<Secret, Failure> {
        let open = || {
            let bytes = BASE64.decode(sealed.0.as_bytes()).ok()?;
            let (nonce, msg) = bytes.split_first_chunk::<NONCE_BYTES>()?;
            String::from_utf8(self.cipher().decrypt(nonce.into(), Payload { msg, aad: context.as_bytes() }).ok()?).ok()
        };
        let failure =
            || Failure::new(Code::NoMasterKey, format!("the master key does not open the secret of {context}"));
        open().map(Secret::new).ok_or_else(failure)
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new((&*self.0.0).into())
    }
}

impl Store {
    /// Seals every secret with `new`, or without `old` drops them all, and says how many there were.
    ///
    /// It is one transaction, so after a crash exactly one of the two keys opens everything.
    pub async fn rekey(&self, old: Option<Vault>, new: Vault, entry: AuditEntry) -> Result<i64, StoreError> {
        let rewrite = move |db: &Connection| {
            let mut count = 0;
            let mut reseal = |context: &str, slot: &mut Option<Sealed>| -> Result<bool, StoreError> {
                let Some(sealed) = slot.take() else { return Ok(false) };
                let secret =
                    old.as_ref().map(|old| old.open(context, &sealed)).transpose().map_err(StoreError::failed)?;
                *slot = secret.map(|secret| new.seal(context, &secret));
                count += 1;
                Ok(true)
            };
            let mut after = (String::new(), String::new());
            while let Some(mut account) = accounts::next_account(db, (&after.0, &after.1))? {
                after = (account.key.to_string(), account.cluster.clone());
                let (context, mut changed) = (account.seal_context(), false);
                for own in &mut account.overlay.own_keys {
                    changed |= reseal(&context, &mut own.seed)?;
                }
                if changed {
                    accounts::write_account(db, account, next_version(db)?, None)?;
                }
            }
            for (id, mut record) in records::all::<Idempotency>(db)? {
                if reseal(&Idempotency::seal_context(&id), &mut record.value.answer)? {
                    records::write_record(db, &id, &record.value)?;
                }
            }
            records::write_record(db, MasterKeyRecord::ID, &new.record())?;
            audit::append(db, &entry)?;
            Ok(count)
        };
        self.0.writer.commit(rewrite).await
    }
}
