//! Tries the callout of each server that has no operator, and says which lines of its nats.conf to change.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::{
    finding::{Finding, Verdict},
    servers::ASK_AGAIN,
    survey::{Server, Survey},
};
use crate::{
    claims::{AccountRef, text::quote},
    config::{Callout, ClusterConfig, OwnUser},
    nats::{
        AUTH_REQUESTS, CalloutFault, CalloutWiring, DialTarget, Endpoint, Filter, NatsError, REPLIES_TO_SERVERS, Role,
        Session, advertised_by, connect_to_any, probe_callout,
    },
};

const USERS_SHOWN: usize = 10;

pub async fn examine(cluster: &ClusterConfig, survey: &Survey) -> Vec<Finding> {
    let (Some((session, system)), Some(callout)) = (&survey.session, &cluster.callout) else { return Vec::new() };
    let urls = cluster.url.servers().map(str::to_owned).chain(advertised_by(session, &cluster.url));
    let addresses = &DialTarget::all(urls).await;
    let answering = Endpoint { user: callout.user.clone(), role: Role::Callout, ..system.clone() };
    // If this fails, so does the probe, which says why.
    let account = match connect_to_any(addresses.clone(), &answering, |_| async { true }).await {
        Ok(own) => session.account_of(&own.connection()).await.ok(),
        Err(_) => None,
    };
    let block = &callout_block(cluster, callout, account);
    let examine_one = async |server: &Server| {
        let id = &server.presence.id;
        let wiring = probe_callout(id, addresses.clone(), system, callout).await;
        let users = judge_users(static_users(session, id, cluster).await, block);
        let findings = [judge_wiring(&wiring, callout, block).of("callout"), users.of("auth_users")];
        findings.map(|finding| finding.on_server(&server.presence.name))
    };
    let mut findings = Vec::from_iter(join_all(survey.servers.iter().map(examine_one)).await.into_iter().flatten());
    findings.push(match session.permission_violation().or(survey.denial.clone()) {
        Some(denial) => Verdict::fail(denial, "allow the system user that subject").of("system_permissions"),
        None => Verdict::ok("the servers have denied doctor nothing").of("system_permissions"),
    });
    findings
}

/// On one line, as nats.conf takes it too.
fn callout_block(cluster: &ClusterConfig, callout: &Callout, account: Option<AccountRef>) -> String {
    let users = serde_json::json!(cluster.own_users().map(OwnUser::name).collect::<Vec<_>>());
    let account =
        account.map_or("ACCOUNT_OF_THE_CALLOUT_USER".into(), |account| serde_json::json!(account).to_string());
    let xkey = callout.xkey.as_ref().map(|seed| format!(", xkey: {}", seed.public())).unwrap_or_default();
    format!("auth_callout {{ issuer: {}, account: {account}, auth_users: {users}{xkey} }}", callout.issuer.public())
}

fn judge_wiring(wiring: &Result<CalloutWiring, NatsError>, callout: &Callout, block: &str) -> Verdict {
    let set_block = format!("put `{block}` into the authorization block of its nats.conf, and restart it");
    let fault = match wiring {
        Ok(CalloutWiring::Wired { has_nonce: true }) => return Verdict::ok("it sends its clients to this callout"),
        Ok(CalloutWiring::Wired { has_nonce: false }) => {
            return Verdict::ok(
                "it sends its clients to this callout; logins by nkey need any user with an nkey in nats.conf",
            );
        }
        Err(error) => return Verdict::unchecked(format!("the probe failed: {error}"), ASK_AGAIN),
        Ok(CalloutWiring::Broken(fault)) => fault,
    };
    let remedy = match (fault, &callout.user) {
        (CalloutFault::Unreached, _) => {
            "add its address to the cluster's url, and confirm that with `clusters move --old-cluster leave`".to_owned()
        }
        (CalloutFault::UserLacksPermission, _) => {
            format!("give it `permissions: {{ subscribe: \"{AUTH_REQUESTS}\", publish: \"{REPLIES_TO_SERVERS}\" }}`")
        }
        (CalloutFault::UserRefused, OwnUser::Password { name, .. }) => {
            format!("add `{{ user: {name:?}, password: … }}` to the callout account's users, {set_block}")
        }
        (CalloutFault::UserRefused, user) => {
            format!("add `{{ nkey: {} }}` to the callout account's users, {set_block}", user.name())
        }
        (CalloutFault::Bypassed, _) => format!("remove the line `no_auth_user` if there is one, {set_block}"),
        (CalloutFault::Missing | CalloutFault::OtherIssuer | CalloutFault::OtherXkey, _) => set_block,
    };
    Verdict::fail(fault.to_string(), remedy)
}

/// The users that are connected without the callout, other than claimward's.
async fn static_users(session: &Session, server: &str, cluster: &ClusterConfig) -> Result<BTreeSet<String>, NatsError> {
    let open = session.static_connections(server, Filter::default()).await?.into_iter();
    let others = open.filter(|one| cluster.own_users().all(|own| own.name() != *one.shown_as));
    Ok(others.map(|one| format!("{} in {}", quote(&one.shown_as), one.account)).collect())
}

fn judge_users(users: Result<BTreeSet<String>, NatsError>, block: &str) -> Verdict {
    match users.map(|users| Vec::from_iter(users.into_iter().take(USERS_SHOWN))) {
        Err(error) => Verdict::unchecked(format!("its connections could not be listed: {error}"), ASK_AGAIN),
        Ok(users) if users.is_empty() => Verdict::ok("only claimward is connected without the callout"),
        Ok(users) => Verdict::warn(
            format!("these have come in without the callout, so claimward cannot shut them out: {}", users.join(", ")),
            format!(
                "unless that is meant, make logins for them and write `{block}`, with no allowed_accounts, and with no \
                 no_auth_user or authorization of their own under websocket, mqtt and leafnodes"
            ),
        ),
    }
}
