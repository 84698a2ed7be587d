//! The use cases on logins, issuers and bans: store them, check a client against them, close their connections, and
//! show who is connected and who was refused.

mod admit;
mod admitted;
mod approvals;
mod authorize;
mod bans;
mod certificate;
mod change;
mod connections;
mod credential_index;
mod denials;
mod destination;
mod disconnect;
mod edit;
mod explain;
mod finish;
mod identify;
mod identity;
mod jwks;
mod jws;
mod list_search;
mod oidc;
mod passwords;
mod readiness;
mod records;
mod rules;
mod second_connect;
mod signer;
mod slots;
mod throttle;
mod token_login;
mod when;

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::{sync::Semaphore, time::Instant};

use self::{
    admit::Authenticator, admitted::Admitted, approvals::Approvals, authorize::Authorizer, bans::Bans,
    connections::Connections, credential_index::CredentialClaims, denials::Denials, disconnect::Disconnector,
    edit::Editor, explain::Explainer, finish::Finisher, identify::Identifier, oidc::Oidc, passwords::Passwords,
    rules::Rules, slots::Slots, token_login::CLAIMS_BUDGET_BYTES, when::Expressions,
};
use crate::{
    delivery::{Cluster, Clusters},
    log::{Log, MasterKeyProvider},
    model::{Failure, Question, Search, Selector},
    store::Store,
};

pub use admit::Admission;
pub use certificate::canonical as canonical_certificate;
pub use change::AccessChange;
pub use connections::{ConnectionPage, ConnectionQuery};
pub use denials::{Gathered, per_second};
pub use edit::{Author, NewCredential};
pub use explain::{Explanation, Inquiry};
pub use finish::COMMIT_MARGIN;
pub use identity::{ClientFacts, method_of};
pub use passwords::check_imported as check_password_hash;
pub use readiness::{callout_account_problems, callout_problems};
pub use records::Records;
pub use rules::check_rules;

pub struct Logins {
    pub records: Arc<Records>,
    pub editor: Editor,
    pub oidc: Arc<Oidc>,
    pub bans: Arc<Bans>,
    pub authenticator: Authenticator,
    pub explainer: Explainer,
    pub connections: Connections,
    pub denials: Denials,
    pub disconnector: Arc<Disconnector>,
    pub finisher: Finisher,
    slots: Arc<Slots>,
}

impl Logins {
    pub fn new(store: Store, log: Log, clusters: Arc<Clusters>, master_keys: Arc<MasterKeyProvider>) -> Self {
        let (passwords, approvals, admitted) =
            (Arc::new(Passwords::new()), Arc::<Approvals>::default(), Arc::<Admitted>::default());
        let records = Arc::new(Records { store: store.clone(), log: log.clone() });
        let credentials =
            Arc::new(CredentialClaims { store: store.clone(), log: log.clone(), records: records.clone() });
        let (bans, slots) = (Arc::new(Bans::new(store.clone())), Arc::<Slots>::default());
        let oidc = Arc::new(Oidc {
            store: store.clone(),
            log: log.clone(),
            records: records.clone(),
            rules: Rules { store: store.clone(), expressions: Expressions::new() },
            claims_budget: Semaphore::new(CLAIMS_BUDGET_BYTES).into(),
            key_sets: Default::default(),
            issuer_files: Default::default(),
        });
        let identifier = Arc::new(Identifier {
            store: store.clone(),
            passwords: passwords.clone(),
            records: records.clone(),
            oidc: oidc.clone(),
            bans: bans.clone(),
        });
        let authorizer =
            Arc::new(Authorizer { store: store.clone(), records: records.clone(), master_keys, bans: bans.clone() });
        let disconnector = Arc::new(Disconnector {
            approvals: approvals.clone(),
            admitted: admitted.clone(),
            records: records.clone(),
            oidc: oidc.clone(),
            restarted_at: log.may_have_served_before().then(Instant::now),
        });
        Self {
            editor: Editor {
                store: store.clone(),
                log: log.clone(),
                clusters: clusters.clone(),
                passwords,
                records: records.clone(),
                credentials,
                oidc: oidc.clone(),
                bans: bans.clone(),
            },
            authenticator: Authenticator {
                store: store.clone(),
                log: log.clone(),
                identifier: identifier.clone(),
                authorizer: authorizer.clone(),
                approvals: approvals.clone(),
                admitted: admitted.clone(),
                records: records.clone(),
                slots: slots.clone(),
                second_connects: Default::default(),
            },
            explainer: Explainer { store: store.clone(), identifier, authorizer },
            connections: Connections { store: store.clone(), records: records.clone() },
            denials: Denials::new(store.clone(), approvals),
            finisher: Finisher {
                store,
                log,
                clusters,
                admitted,
                records: records.clone(),
                oidc: oidc.clone(),
                bans: bans.clone(),
                disconnector: disconnector.clone(),
                endings: Default::default(),
            },
            records,
            oidc,
            bans,
            disconnector,
            slots,
        }
    }

    /// A cluster's background work. It never returns, and may be dropped at any point.
    pub async fn watch(&self, cluster: &Cluster) {
        tokio::join!(self.denials.keep_listening(cluster), self.slots.keep_tidying(cluster));
    }

    /// Answers another replica's question about logins.
    pub async fn answer(&self, cluster: &Cluster, question: Question, deadline: Instant) -> Result<Value, Failure> {
        let (selector, min_age, servers) = match question {
            Question::CloseApproved { selector, min_age, servers } => (selector, min_age, servers),
            // That release finds an issuer's connections by a name that they no longer have, so this has to close them.
            Question::EndApprovals { accounts, name, min_age, servers } => {
                let named = |name: String| {
                    name.strip_prefix("issuer/").map_or(Search::Login(name.clone()), |it| Search::Issuer(it.into()))
                };
                (Selector { accounts: Some(accounts), search: name.map_or(Search::All, named) }, min_age, servers)
            }
            Question::UpToDate { issuer, server, clients } => {
                return self.disconnector.up_to_date(cluster, &issuer, &server, &clients).await.map(|ids| json!(ids));
            }
            Question::WithoutRole { role, server, clients } => {
                return Ok(json!(self.disconnector.without_role(cluster, &role, &server, &clients)));
            }
            Question::Slot(request) => return self.slots.grant(cluster, &request, deadline).await.map(Value::Bool),
            Question::Denials(filter) => {
                let bytes = cluster.log.session().map_or(usize::MAX, |session| session.max_payload() / 2);
                return Ok(json!(self.denials.own(&cluster.name, &filter, bytes)));
            }
            _ => return Err(Failure::undelivered("the question is not about logins")),
        };
        self.disconnector.end_approvals(cluster, &selector, min_age, &servers, deadline).await.map(|()| Value::Null)
    }
}
