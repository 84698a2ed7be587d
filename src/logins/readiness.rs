//! Whether a callout account can work, and is safe to answer for.

use std::sync::Arc;

use crate::{
    claims::AccountClaims,
    config::{Callout, ClusterConfig},
    delivery::Cluster,
    model::Failure,
    store::Store,
};

/// While there is any problem, every login is denied. A cluster without a callout has none.
pub fn callout_problems(store: &Store, cluster: &Cluster) -> Result<Vec<String>, Failure> {
    let config = cluster.settings().config.clone();
    let Some(callout) = &config.callout else { return Ok(Vec::new()) };
    let examine = || {
        let problems = match store.served_jwt(&cluster.name, callout.account())? {
            Some(jwt) => {
                callout_account_problems(&AccountClaims::of_stored(&jwt)?, callout, config.operator.is_strict())
            }
            None => vec!["it is not stored; put its JWT in preload, or push it".into()],
        };
        let problems = problems.iter().map(|problem| format!("the callout account {}: {problem}", callout.account()));
        Ok::<_, Failure>(Examined { under: config.clone(), problems: problems.collect() })
    };
    Ok(store
        .derived(callout.account(), |known: &Examined| Arc::ptr_eq(&known.under, &config), examine)?
        .problems
        .clone())
}

/// Cached, since every login needs it.
struct Examined {
    under: Arc<ClusterConfig>,
    problems: Vec<String>,
}

pub fn callout_account_problems(claims: &AccountClaims, callout: &Callout, strict: bool) -> Vec<String> {
    let (user, issuer, mut problems) = (&callout.credentials.user, callout.issuer.public(), Vec::new());
    if !claims.has_callout() {
        problems
            .push("its authorization is gone, so servers ask nobody, and its sentinel is a login of its own".into());
    } else if claims.callout_xkey() != callout.xkey.as_ref().map(|seed| seed.public()) {
        problems.push("its xkey is not the one in xkey_seed_file, or only one of the two is set".into());
    }
    if let Some(reason) = claims.refusal_of(user, strict) {
        problems.push(format!("it does not admit claimward's user {}: {reason}", user.key));
    }
    if issuer != callout.account() && !claims.has_signing_key(issuer) {
        problems.push(format!("{issuer}, of issuer_seed_file, is neither the account's key nor a signing key of it"));
    }
    if claims.exports_subject(crate::nats::AUTH_REQUESTS) {
        problems.push("an export covers the callout subject, so other accounts could forge or read requests".into());
    }
    problems
}
