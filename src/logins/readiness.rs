//! Whether a callout account can work, and is safe to answer for.

use std::sync::Arc;

use crate::{
    claims::{AccountClaims, AccountKey},
    config::{Callout, ClusterConfig},
    delivery::Cluster,
    model::Failure,
    store::Store,
};

/// While there is any problem, every login is denied. A cluster without a callout account's JWT has none.
pub fn callout_problems(store: &Store, cluster: &Cluster) -> Result<Vec<String>, Failure> {
    Ok(examine(store, cluster)?.map(|examined| examined.problems.clone()).unwrap_or_default())
}

/// Whether servers let the callout put a client into the account.
pub(super) fn callout_may_place(store: &Store, cluster: &Cluster, account: AccountKey) -> Result<bool, Failure> {
    Ok(examine(store, cluster)?
        .is_some_and(|it| it.claims.as_ref().is_some_and(|claims| claims.callout_may_place(account))))
}

fn examine(store: &Store, cluster: &Cluster) -> Result<Option<Arc<Examined>>, Failure> {
    let config = cluster.settings().config.clone();
    let (Some(callout), Some(account)) = (&config.callout, config.callout_account()) else { return Ok(None) };
    let examine = || {
        let jwt = store.served_jwt(&cluster.name, account)?;
        let claims = jwt.as_deref().map(AccountClaims::of_stored).transpose()?;
        let problems = match &claims {
            Some(claims) => callout_account_problems(claims, callout, config.is_strict()),
            None => vec!["it is not stored; put its JWT in preload, or push it".into()],
        };
        let problems = problems.iter().map(|problem| format!("the callout account {account}: {problem}"));
        Ok(Examined { under: config.clone(), problems: problems.collect(), claims })
    };
    store.derived(account, |known: &Examined| Arc::ptr_eq(&known.under, &config), examine).map(Some)
}

/// Cached, since every login needs it.
struct Examined {
    under: Arc<ClusterConfig>,
    problems: Vec<String>,
    claims: Option<AccountClaims>,
}

pub fn callout_account_problems(claims: &AccountClaims, callout: &Callout, strict: bool) -> Vec<String> {
    let Some(user) = callout.user.jwt() else { return Vec::new() };
    let (issuer, mut problems) = (callout.issuer.public(), Vec::new());
    if !claims.has_callout() {
        problems
            .push("its authorization is gone, so servers ask nobody, and its sentinel is a login of its own".into());
    } else if claims.callout_xkey() != callout.xkey.as_ref().map(|seed| seed.public()) {
        problems.push("its xkey is not the one in xkey_seed_file, or only one of the two is set".into());
    }
    if let Some(reason) = claims.refusal_of(user, strict) {
        problems.push(format!("it does not admit claimward's user {}: {reason}", user.key));
    }
    if issuer != user.account && !claims.has_signing_key(issuer) {
        problems.push(format!("{issuer}, of issuer_seed_file, is neither the account's key nor a signing key of it"));
    }
    if claims.exports_subject(crate::nats::AUTH_REQUESTS) {
        problems.push("an export covers the callout subject, so other accounts could forge or read requests".into());
    }
    problems
}
