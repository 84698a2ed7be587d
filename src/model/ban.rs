//! Bans: one person or one device that the callout keeps out, whatever its credential would allow.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{AuthPolicy, CalloutPolicy, Code, Failure, Location, Search};
use crate::claims::{AccountRef, UnixTime};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ban {
    pub target: BanTarget,
    /// Those that had a callout for its target when it was made. It binds in later ones too.
    pub clusters: BTreeSet<String>,
    pub reason: Option<String>,
    pub expires_at: Option<UnixTime>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BanTarget {
    Subject {
        issuer: String,
        /// The issuer's subject claim at the time, so that the ban outlasts a change of it.
        claim: String,
        subject: String,
    },
    /// The SHA-256 of its DER, in lower-case hex.
    Certificate(String),
}

impl Ban {
    pub fn is_in_force(&self, now: UnixTime) -> bool {
        self.expires_at.is_none_or(|time| time > now)
    }
}

impl BanTarget {
    /// Takes a fingerprint as openssl, browsers and the servers' CONNZ print it.
    pub fn certificate(fingerprint: &str) -> Result<Self, Failure> {
        let digits = fingerprint.rsplit('=').next().unwrap_or_default().replace([':', ' '], "").trim().to_lowercase();
        if digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(Self::Certificate(digits));
        }
        let detail = "certificate_sha256 must be the 64 hex digits of `openssl x509 -noout -fingerprint -sha256`";
        Err(Failure::new(Code::Malformed, detail))
    }

    /// Whether a request would name the two alike.
    pub fn is_written_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Subject { issuer, subject, .. }, Self::Subject { issuer: theirs, subject: other, .. }) => {
                issuer == theirs && subject == other
            }
            _ => self == other,
        }
    }
}

impl AuthPolicy for Ban {
    const KIND: &str = "ban";
    // Whoever bans again under this name must not see the ban pruned.
    const KEEPS_OWNER: bool = false;

    fn accounts(&self) -> BTreeSet<(String, AccountRef)> {
        BTreeSet::new()
    }

    fn owner(&self) -> Option<AccountRef> {
        None
    }

    fn clusters(&self) -> BTreeSet<String> {
        self.clusters.clone()
    }

    fn outdated(_before: Option<&Self>, after: Option<&Self>) -> Vec<Location> {
        after.into_iter().flat_map(Self::clusters).map(|cluster| (cluster, None)).collect()
    }

    fn expires_at(&self) -> Option<UnixTime> {
        self.expires_at
    }
}

impl CalloutPolicy for Ban {
    fn search(_: &str, policy: Option<&Self>) -> Option<Search> {
        policy.map(|ban| Search::Banned(ban.target.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_is_read_as_tools_print_it() {
        let (plain, pairs) = ("ab".repeat(32), ["AB"; 32]);
        for written in
            [plain.clone(), pairs.join(":"), pairs.join(" "), format!("sha256 Fingerprint={}\r\n", pairs.join(":"))]
        {
            assert_eq!(BanTarget::certificate(&written).unwrap(), BanTarget::Certificate(plain.clone()));
        }
        for written in ["", &plain[..40], &"zz".repeat(32)] {
            BanTarget::certificate(written).unwrap_err();
        }
    }
}
