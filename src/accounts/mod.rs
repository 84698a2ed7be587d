//! The use cases on accounts: push, create, edit, issue, share, revoke, and read.

mod admit;
mod background;
mod bans;
mod capacity;
mod claiming;
mod claims;
mod commit;
mod compaction;
mod confirm;
mod create;
mod enforcement;
mod far_dated;
mod keys;
mod locate;
mod lock_out;
mod login_targets;
mod logins;
mod managed;
mod named_roles;
mod names;
mod operation;
mod push;
mod read;
mod revocation_batches;
mod revoke;
mod role_members;
mod roles;
mod share_settling;
mod shares;
mod tear_down;
mod tokens;
mod unique;
mod users;
mod warnings;
mod write;

use std::sync::Arc;

use self::{
    background::Background, bans::BanEdits, capacity::Capacity, claims::ClaimEdits, commit::Committer,
    compaction::Compactor, confirm::Confirmer, create::Tenants, enforcement::Enforcer, far_dated::FarDatedUsers,
    keys::SigningKeys, locate::Locator, lock_out::LockOuts, login_targets::Targets, logins::LoginEdits,
    named_roles::NamedRoles, names::AccountNames, push::Pushes, read::Reads, revocation_batches::RevocationBatches,
    revoke::Revoker, roles::Roles, share_settling::ShareSettler, shares::Shares, tear_down::Cleanup, tokens::Tokens,
    unique::UniqueIds, users::Users, warnings::Warnings,
};
use crate::{
    delivery::Clusters,
    log::{Log, MasterKeyProvider},
    logins::Logins,
    store::Store,
};

pub use admit::check_label;
pub use bans::{BanRequest, Banned};
pub use create::{Created, NewTenant};
pub use keys::{KeyView, Rotated};
pub use logins::{IssuerRequest, LoginRequest, RuleRequest, SetLogin};
pub use managed::Managed;
pub use read::{AccountView, History, RevocationView, UserDetails, UserView};
pub use roles::RoleView;
pub use shares::ShareView;
pub use tokens::TokenRequest;
pub use users::{UserAnswer, UserRequest};
pub use write::Write;

pub struct Accounts {
    pub pushes: Arc<Pushes>,
    pub tenants: Arc<Tenants>,
    pub users: Arc<Users>,
    pub roles: Arc<Roles>,
    pub named_roles: NamedRoles,
    pub signing_keys: Arc<SigningKeys>,
    pub shares: Shares,
    pub claims: Arc<ClaimEdits>,
    pub revocations: Arc<Revoker>,
    pub lock_outs: Arc<LockOuts>,
    pub login_edits: Arc<LoginEdits>,
    pub bans: BanEdits,
    pub tokens: Tokens,
    pub reads: Arc<Reads>,
    pub background: Arc<Background>,
}

impl Accounts {
    pub fn new(
        store: Store,
        log: Log,
        clusters: Arc<Clusters>,
        master_keys: Arc<MasterKeyProvider>,
        logins: Arc<Logins>,
    ) -> Self {
        let enforcer = Arc::new(Enforcer::new(store.clone(), log.clone(), logins.clone()));
        let locator = Arc::new(Locator { store: store.clone(), clusters: clusters.clone() });
        let committer = Arc::new(Committer { store: store.clone(), log: log.clone() });
        let confirmer = Arc::new(Confirmer { store: store.clone(), enforcer: enforcer.clone() });
        let capacity = Arc::new(Capacity { store: store.clone(), reserving: Default::default() });
        let warnings = Arc::new(Warnings { store: store.clone(), capacity: capacity.clone() });
        let names = Arc::new(AccountNames { store: store.clone(), log: log.clone() });
        let cleanup = Arc::new(Cleanup { store: store.clone(), log: log.clone(), committer: committer.clone() });
        let unique_ids = Arc::new(UniqueIds {
            store: store.clone(),
            log: log.clone(),
            clusters: clusters.clone(),
            cleanup: cleanup.clone(),
        });
        let users = Arc::new(Users {
            store: store.clone(),
            log: log.clone(),
            master_keys: master_keys.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
        });
        let pushes = Arc::new(Pushes {
            store: store.clone(),
            clusters: clusters.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
            warnings: warnings.clone(),
            names: names.clone(),
            unique_ids: unique_ids.clone(),
        });
        let tenants = Arc::new(Tenants {
            store: store.clone(),
            log: log.clone(),
            clusters: clusters.clone(),
            master_keys: master_keys.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
            capacity: capacity.clone(),
            warnings: warnings.clone(),
            names: names.clone(),
            cleanup: cleanup.clone(),
            unique_ids: unique_ids.clone(),
            users: users.clone(),
        });
        let roles = Arc::new(Roles {
            store: store.clone(),
            log: log.clone(),
            master_keys: master_keys.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
        });
        let claims = Arc::new(ClaimEdits {
            roles: roles.clone(),
            master_keys: master_keys.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
            capacity: capacity.clone(),
            warnings: warnings.clone(),
            names: names.clone(),
        });
        let signing_keys = Arc::new(SigningKeys {
            store: store.clone(),
            log: log.clone(),
            master_keys: master_keys.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
        });
        let settler = Arc::new(ShareSettler {
            store: store.clone(),
            log: log.clone(),
            clusters: clusters.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
        });
        let shares = Shares {
            store: store.clone(),
            log: log.clone(),
            records: logins.records.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            settler: settler.clone(),
            adding: Default::default(),
        };
        let compactor = Arc::new(Compactor {
            store: store.clone(),
            log: log.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            turns: Default::default(),
        });
        let revocations = Arc::new(Revoker {
            batches: RevocationBatches {
                committer: committer.clone(),
                confirmer: confirmer.clone(),
                compactor: compactor.clone(),
                turns: Default::default(),
                queues: Default::default(),
            },
            compactor: compactor.clone(),
            store: store.clone(),
            logins: logins.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
        });
        let lock_outs = Arc::new(LockOuts {
            log: log.clone(),
            logins: logins.clone(),
            locator: locator.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
            cleanup: cleanup.clone(),
            shares: settler.clone(),
            finishing: Default::default(),
        });
        let targets = Arc::new(Targets {
            store: store.clone(),
            clusters: clusters.clone(),
            logins: logins.clone(),
            locator: locator.clone(),
            confirmer: confirmer.clone(),
            warnings: warnings.clone(),
            users: users.clone(),
        });
        let named_roles = NamedRoles { store: store.clone(), logins: logins.clone(), targets: targets.clone() };
        let reads = Arc::new(Reads { store: store.clone(), clusters: clusters.clone(), locator: locator.clone() });
        let login_edits = Arc::new(LoginEdits {
            log: log.clone(),
            clusters: clusters.clone(),
            logins: logins.clone(),
            targets,
            reads: reads.clone(),
        });
        let far_dated = Arc::new(FarDatedUsers {
            store: store.clone(),
            log: log.clone(),
            committer: committer.clone(),
            confirmer: confirmer.clone(),
        });
        let background = Arc::new(Background {
            store: store.clone(),
            log: log.clone(),
            enforcer: enforcer.clone(),
            locator: locator.clone(),
            cleanup: cleanup.clone(),
            lock_outs: lock_outs.clone(),
            far_dated,
            shares: settler,
            signing_keys: signing_keys.clone(),
            compactor,
        });
        Self {
            pushes,
            tenants,
            users,
            roles,
            named_roles,
            signing_keys,
            shares,
            claims,
            revocations,
            lock_outs,
            login_edits,
            tokens: Tokens {
                store,
                log: log.clone(),
                clusters: clusters.clone(),
                logins: logins.clone(),
                locator,
                noting: Default::default(),
            },
            bans: BanEdits { log, clusters, logins },
            reads,
            background,
        }
    }
}
