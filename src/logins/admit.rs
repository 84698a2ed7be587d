//! Decides whether a client may connect. A login writes nothing.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{
    admitted::Admitted,
    approvals::{Approval, Approvals},
    certificate,
    credential_index::token_credential,
    destination::Destination,
    identity::{Identity, Lifetime},
    oidc::Oidc,
    passwords::Passwords,
    readiness::callout_problems,
    records::Records,
    second_connect::SecondConnects,
};
use crate::{
    claims::{AccountKey, AuthRequest, Inbox, NewUser, Presented, UserKey, text::quote},
    clock,
    delivery::Cluster,
    log::{Log, MasterKeyProvider},
    model::{
        Account, AuthRecord, CalloutPolicy, Credential, CredentialIndex, Denial, Failure, Issuer, Login, Method,
        Reason, State,
    },
    nats::Facts,
    store::Store,
};

const KICK_EVERY: Duration = Duration::from_millis(100);

pub struct Admission {
    pub jwt: String,
    pub account: AccountKey,
    pub connection_name: String,
    /// An OIDC token's `sub`, quoted.
    pub subject: Option<String>,
    watch_until: Option<Instant>,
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

pub struct Authenticator {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) master_keys: Arc<MasterKeyProvider>,
    pub(super) passwords: Arc<Passwords>,
    pub(super) approvals: Arc<Approvals>,
    pub(super) admitted: Arc<Admitted>,
    pub(super) records: Arc<Records>,
    pub(super) oidc: Arc<Oidc>,
    pub(super) second_connects: SecondConnects,
}

impl Authenticator {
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
        let identity = self.identify(&cluster.name, request, deadline).await?;
        let may_have_subscriptions = !Facts::drops_subscriptions_at_connect(&request.server_version);
        if may_have_subscriptions {
            self.second_connects.refuse(cluster, request, deadline).await?;
        }
        let (key, now) = (identity.account, clock::now());
        // Whichever clock is behind, nothing that has expired may pass.
        let latest = now.max(request.issued_at);
        let expires_at = match identity.lifetime {
            Lifetime::Open => None,
            Lifetime::Seconds(seconds) => Some(latest.saturating_add(seconds)),
            Lifetime::Until(time) if time > latest => Some(time),
            Lifetime::Until(_) => return Err(Reason::InvalidToken.because("it has expired")),
        };

        // The approval is recorded before the login is read again. A request that changes the login commits and then
        // reads the approvals, so either this check sees the change, or that request closes this connection.
        let approval = Approval::of(&cluster.name, request, &identity);
        let applied_by = approval.until;
        if may_have_subscriptions {
            self.admitted.note(&approval)?;
        }
        self.approvals.note(approval)?;
        let revision = match method_of(&request.presented) {
            Method::Oidc => self.records.record::<Issuer>(&identity.name)?.map(|record| record.value.revision),
            _ => self.records.record::<Login>(&identity.name)?.map(|record| record.value.revision),
        };
        if revision != Some(identity.revision) {
            return Err(
                Reason::UnknownLogin.because(format!("{} was changed during the check", identity.connection_name))
            );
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
            return Err(
                Reason::AccountLocked.because(format!("the account revokes the nkey of login {}", identity.name))
            );
        }
        let privileges = destination.privileges(&identity, request)?;
        let inbox = Inbox::of(&identity.full_name());
        if identity.subject.as_deref() == Some("") && privileges.inbox_prefix(&inbox).is_some() {
            return Err(Reason::UnsafeClaim.because("a private inbox is made from the token's sub, and it has none"));
        }
        let Identity { connection_name, access, subject, .. } = &identity;
        let mut permissions = access.permissions(&inbox).map_err(Failure::from)?;
        let allows_all = request.is_leaf_node && destination.leaves_to_sentinel(privileges);
        if allows_all {
            permissions = permissions.allowing_all();
        }
        let jwt =
            NewUser { key: request.user, account: key, name: connection_name, permissions: &permissions, expires_at }
                .sign(destination.signing_key(&access.role, &self.master_keys.opener()?)?, now);
        let (connection_name, subject) = (connection_name.clone(), subject.as_deref().map(quote));
        Ok(Admission { jwt, account: key, connection_name, subject, watch_until: allows_all.then_some(applied_by) })
    }

    /// To be called once the answer is sent. The account may get default permissions while a leaf node's approval is on
    /// its way, and the search for connections that those do not reach would miss it.
    pub async fn follow_up(
        &self,
        cluster: &Cluster,
        request: &AuthRequest,
        admission: &Admission,
    ) -> Result<(), Failure> {
        let Some(until) = admission.watch_until else { return Ok(()) };
        let mut changes = self.log.changes();
        while Instant::now() < until {
            // An error needs no kick: a suspension or deletion closes the approved connections itself.
            if self.destination(cluster, admission.account).is_ok_and(|now| now.has_default_permissions) {
                cluster.session(cluster.deadline()).await?.kick(&request.server, request.client).await?;
                sleep(KICK_EVERY).await;
            } else {
                timeout_at(until, changes.changed()).await.ok();
            }
        }
        Ok(())
    }

    fn destination(&self, cluster: &Cluster, key: AccountKey) -> Result<Arc<Destination>, Denial> {
        // Protection depends on the configuration, which changes without a commit, so it is not cached.
        if cluster.is_protected(key) {
            return Err(locked(key));
        }
        let derive = || {
            let account = self.active_account(cluster, key)?;
            let pending = self.store.pending_delivery(&cluster.name, key).map_err(Failure::from)?;
            Ok(Destination::of(account, pending.is_none())?)
        };
        self.store.derived(key, |known: &Destination| known.cluster == cluster.name, derive)
    }

    fn active_account(&self, cluster: &Cluster, key: AccountKey) -> Result<Account, Denial> {
        let account = self.store.account(&cluster.name, key).map_err(Failure::from)?.map(|found| found.value);
        account.filter(|account| account.state() == State::Active).ok_or_else(|| locked(key))
    }

    async fn identify(&self, cluster: &str, request: &AuthRequest, deadline: Instant) -> Result<Identity, Denial> {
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
                    Some((_, identity)) if right => Ok(identity),
                    _ if known => Err(Reason::WrongSecret.because(format!("the password of login {name} is wrong"))),
                    _ => Err(unknown()),
                }
            }
            Presented::Token(token) if method_of(&request.presented) == Method::Oidc => {
                self.oidc.identify(cluster, token, deadline).await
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
            revision,
            connection_name: Login::connection_name(name),
            account: login.account,
            access: login.access,
            lifetime: login.session.map_or(Lifetime::Open, Lifetime::Seconds),
            subject: None,
        };
        Ok((login.cluster == cluster).then_some((login.credential, identity)))
    }
}

fn locked(account: AccountKey) -> Denial {
    Reason::AccountLocked.because(format!("account {account} is suspended, deleted or protected"))
}
