//! Takes one of a server's requests through the steps of a login. A login writes nothing.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{
    admitted::Admitted,
    approvals::{Approval, Approvals},
    authorize::Authorizer,
    identify::Identifier,
    identity::{Attempt, Identity, Source},
    readiness::callout_problems,
    records::Records,
    second_connect::SecondConnects,
    slots::Slots,
};
use crate::{
    claims::{AccountRef, AuthRequest},
    delivery::Cluster,
    log::Log,
    model::{Denial, Failure, Issuer, Login, Reason, SlotRequest},
    nats::Facts,
    store::Store,
};

const KICK_EVERY: Duration = Duration::from_millis(100);

/// A login is checked anew if its policy changes meanwhile, since the change may not concern it.
const MAX_TRIES: usize = 3;

pub struct Admission {
    pub jwt: String,
    pub account: AccountRef,
    pub identity: String,
    watch_until: Option<Instant>,
}

pub struct Authenticator {
    pub(super) store: Store,
    pub(super) log: Log,
    pub(super) identifier: Arc<Identifier>,
    pub(super) authorizer: Arc<Authorizer>,
    pub(super) approvals: Arc<Approvals>,
    pub(super) admitted: Arc<Admitted>,
    pub(super) records: Arc<Records>,
    pub(super) slots: Arc<Slots>,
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
        let attempt = Attempt::of(request);
        for _ in 0..MAX_TRIES {
            let identity = self.identifier.identify(&cluster.name, &attempt, deadline).await?;
            match self.approve(cluster, request, &attempt, &identity, deadline).await {
                Ok(None) => {}
                Ok(Some(admission)) => return Ok(admission),
                Err(denial) => return Err(denial.of(&identity.name, Some(identity.account))),
            }
        }
        Err(Reason::Overloaded.because("its login or issuer kept changing during the check"))
    }

    /// `None` if the login or issuer has changed since the client was identified.
    async fn approve(
        &self,
        cluster: &Cluster,
        request: &AuthRequest,
        attempt: &Attempt<'_>,
        identity: &Identity,
        deadline: Instant,
    ) -> Result<Option<Admission>, Denial> {
        let may_have_subscriptions = !Facts::drops_subscriptions_at_connect(&request.server_version);
        if may_have_subscriptions {
            self.second_connects.refuse(cluster, request, deadline).await?;
        }

        // The approval is recorded before the records are read again. A request that takes access away commits and then
        // reads the approvals, so either these checks see the change, or that request closes this connection.
        let approval = Approval::of(&cluster.name, request, identity);
        let applied_by = approval.until;
        // A token's login that is not remembered is merely closed by more edits of its issuer.
        let is_remembered =
            (may_have_subscriptions || approval.holder.token.is_some()) && self.admitted.note(&approval);
        if may_have_subscriptions && !is_remembered {
            return Err(Reason::Overloaded.because("too many connections on older servers are remembered"));
        }
        self.approvals.note(approval)?;
        let revision = match &identity.source {
            Source::Issuer { login, .. } => self.records.record::<Issuer>(&login.issuer)?.map(|it| it.value.revision),
            Source::Login { .. } => self.records.record::<Login>(&identity.name)?.map(|it| it.value.revision),
        };
        if revision != Some(identity.revision) {
            return Ok(None);
        }
        let terms = self.authorizer.authorize(cluster, identity, attempt)?;

        let (account, name) = (identity.account, identity.name.clone());
        if let Some(max_connections) = identity.max_connections {
            let wanted = SlotRequest {
                account,
                identity: name.clone(),
                max_connections,
                connection: (request.server.clone(), request.client),
                is_leaf_node: request.is_leaf_node(),
                arrives_within: applied_by - Instant::now(),
            };
            self.slots.take(cluster, wanted, deadline).await?;
        }
        let jwt = self.authorizer.sign(identity, &terms, request.user)?;
        Ok(Some(Admission { jwt, account, identity: name, watch_until: terms.allows_all.then_some(applied_by) }))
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
            if self
                .authorizer
                .destination(cluster, admission.account, &None)
                .is_ok_and(|now| now.has_default_permissions)
            {
                cluster.session(cluster.deadline()).await?.kick(&request.server, request.client).await?;
                sleep(KICK_EVERY).await;
            } else {
                timeout_at(until, changes.changed()).await.ok();
            }
        }
        Ok(())
    }
}
