//! Banning one person or one device, in every account.

use std::{collections::BTreeSet, sync::Arc};

use super::{admit::check_label, write::Write};
use crate::{
    claims::{UnixTime, text::quote},
    clock,
    delivery::Clusters,
    log::Log,
    logins::Logins,
    model::{Ban, BanTarget, Code, Failure, Issuer, MAX_SUBJECT_BYTES, Receipt, check_auth_name},
};

pub struct BanRequest {
    pub whom: Banned,
    pub reason: Option<String>,
    pub expires_at: Option<UnixTime>,
}

pub enum Banned {
    Subject { issuer: String, subject: String },
    Certificate(String),
}

pub struct BanEdits {
    pub(super) log: Log,
    pub(super) clusters: Arc<Clusters>,
    pub(super) logins: Arc<Logins>,
}

impl BanEdits {
    pub async fn put(&self, write: &Write, name: &str, request: BanRequest) -> Result<(Ban, Receipt), Failure> {
        check_auth_name(name)?;
        write.describe(format!("ban {name}"));
        let BanRequest { whom, reason, expires_at } = request;
        reason.iter().try_for_each(|reason| check_label("reason", reason, 0))?;
        let (target, clusters) = self.locate(write, whom)?;
        write.describe(match &target {
            BanTarget::Subject { issuer, subject, .. } => {
                format!("ban {name} of {} at issuer {issuer}", quote(subject))
            }
            BanTarget::Certificate(sha256) => format!("ban {name} of certificate {sha256}"),
        });
        clusters.iter().try_for_each(|cluster| write.caller.require_cluster(cluster))?;
        self.log.require_current_format().await?;

        let edit = |present: Option<&Ban>| {
            // Repeating a ban must not move it to a subject claim that the issuer has got since.
            let in_force = present.filter(|ban| ban.is_in_force(clock::now()));
            let kept = in_force.map(|ban| &ban.target).filter(|present| present.is_written_like(&target));
            Ban {
                target: kept.unwrap_or(&target).clone(),
                clusters: clusters.clone(),
                reason: reason.clone(),
                expires_at,
            }
        };
        let ban = self.logins.editor.put_ban(write.author(), name, edit).await?;
        let finisher = &self.logins.finisher;
        // After an unfinished change of the issuer, this person may still be connected under another subject.
        let renamed = async {
            match &ban.target {
                BanTarget::Subject { issuer, .. } => finisher.finish::<Issuer>(issuer).await.map(drop),
                BanTarget::Certificate(_) => Ok(()),
            }
        };
        let (receipt, renamed) = tokio::join!(finisher.finish::<Ban>(name), renamed);
        let receipt = receipt?;
        renamed.map(|()| (ban, receipt))
    }

    pub async fn delete(&self, write: &Write, name: &str) -> Result<Receipt, Failure> {
        check_auth_name(name)?;
        write.describe(format!("ban {name}"));
        self.logins.editor.replace::<Ban>(write.author(), name, None).await?;
        self.logins.finisher.finish::<Ban>(name).await
    }

    /// Also returns the clusters in which it may have connections.
    fn locate(&self, write: &Write, whom: Banned) -> Result<(BanTarget, BTreeSet<String>), Failure> {
        match whom {
            Banned::Subject { issuer, subject } => {
                if !(1..=MAX_SUBJECT_BYTES).contains(&subject.len()) {
                    return Err(Failure::new(
                        Code::Malformed,
                        format!("subject must have 1 to {MAX_SUBJECT_BYTES} bytes"),
                    ));
                }
                // A mistyped issuer must not get a 200.
                let record = self.logins.records.get::<Issuer>(&write.caller, &issuer)?;
                let claim = record.policy.as_ref().map_or("sub", Issuer::subject_claim).to_owned();
                Ok((BanTarget::Subject { issuer, claim, subject }, record.clusters()))
            }
            Banned::Certificate(fingerprint) => {
                let target = BanTarget::certificate(&fingerprint)?;
                let has_callout = |name: &String| {
                    self.clusters.get(Some(name)).is_ok_and(|it| it.cluster.settings().config.callout.is_some())
                };
                let clusters: BTreeSet<String> = self.clusters.names().into_iter().filter(has_callout).collect();
                if clusters.is_empty() {
                    return Err(Failure::new(
                        Code::NoCallout,
                        "no cluster has an auth callout, so nothing would check the ban",
                    ));
                }
                Ok((target, clusters))
            }
        }
    }
}
