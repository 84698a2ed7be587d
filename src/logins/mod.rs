//! The use cases on logins and issuers: store them, check a client against them, and close their connections.

mod admit;
mod admitted;
mod approvals;
mod certificate;
mod change;
mod credential_index;
mod destination;
mod disconnect;
mod edit;
mod finish;
mod identity;
mod jwks;
mod jws;
mod oidc;
mod passwords;
mod readiness;
mod records;
mod second_connect;
mod throttle;

use std::sync::Arc;

use tokio::time::Instant;

use self::{
    admit::Authenticator, admitted::Admitted, approvals::Approvals, credential_index::CredentialClaims,
    disconnect::Disconnector, edit::Editor, finish::Finisher, oidc::Oidc, passwords::Passwords,
};
use crate::{
    delivery::Clusters,
    log::{Log, MasterKeyProvider},
    store::Store,
};

pub use admit::{Admission, method_of};
pub use change::AccessChange;
pub use edit::NewCredential;
pub use finish::COMMIT_MARGIN;
pub use readiness::{callout_account_problems, callout_problems};
pub use records::Records;

pub struct Logins {
    pub records: Arc<Records>,
    pub editor: Arc<Editor>,
    pub oidc: Arc<Oidc>,
    pub authenticator: Arc<Authenticator>,
    pub disconnector: Arc<Disconnector>,
    pub finisher: Arc<Finisher>,
}

impl Logins {
    pub fn new(store: Store, log: Log, clusters: Arc<Clusters>, master_keys: Arc<MasterKeyProvider>) -> Self {
        let (passwords, approvals, admitted) =
            (Arc::new(Passwords::new()), Arc::<Approvals>::default(), Arc::<Admitted>::default());
        let records = Arc::new(Records { store: store.clone(), log: log.clone() });
        let credentials =
            Arc::new(CredentialClaims { store: store.clone(), log: log.clone(), records: records.clone() });
        let oidc = Arc::new(Oidc {
            store: store.clone(),
            log: log.clone(),
            records: records.clone(),
            key_sets: Default::default(),
            issuer_files: Default::default(),
        });
        let editor = Arc::new(Editor {
            store: store.clone(),
            log: log.clone(),
            clusters: clusters.clone(),
            passwords: passwords.clone(),
            records: records.clone(),
            credentials: credentials.clone(),
            oidc: oidc.clone(),
        });
        let authenticator = Arc::new(Authenticator {
            store: store.clone(),
            log: log.clone(),
            master_keys: master_keys.clone(),
            passwords: passwords.clone(),
            approvals: approvals.clone(),
            admitted: admitted.clone(),
            records: records.clone(),
            oidc: oidc.clone(),
            second_connects: Default::default(),
        });
        let disconnector = Arc::new(Disconnector {
            approvals: approvals.clone(),
            admitted: admitted.clone(),
            restarted_at: log.may_have_served_before().then(Instant::now),
        });
        let finisher = Arc::new(Finisher {
            store: store.clone(),
            log: log.clone(),
            clusters: clusters.clone(),
            admitted: admitted.clone(),
            records: records.clone(),
            oidc: oidc.clone(),
            disconnector: disconnector.clone(),
            endings: Default::default(),
        });
        Self { records, editor, oidc, authenticator, disconnector, finisher }
    }
}
