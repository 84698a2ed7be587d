//! Checks an OIDC token against the issuers, and finds its rule.

use jsonwebtoken::{AlgorithmFamily, Header, Validation, dangerous::insecure_decode, decode, errors::ErrorKind};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::{
    Logins,
    admit::{Grant, Term},
    jwks::PublicKey,
};
use crate::{
    claims::text::quote,
    model::{Code, Denial, Failure, Gate, Issuer, Provider, Reason, Terms},
};

/// For `nbf` only: a provider's clock may be ahead.
const LEEWAY_SECONDS: u64 = 30;
const STALE_WAIT: std::time::Duration = std::time::Duration::from_secs(1);

impl Logins {
    pub(super) async fn grant_for_token(&self, cluster: &str, token: &str, deadline: Instant) -> Result<Grant, Denial> {
        let unverified =
            insecure_decode::<Value>(token).map_err(|_| Reason::InvalidToken.because("it is not a signed JWT"))?;
        if unverified.header.alg.family() == AlgorithmFamily::Hmac {
            return Err(Reason::InvalidToken.because("it is signed with a shared secret"));
        }
        let mut denial = Reason::InvalidToken.because("no issuer has its iss and aud");
        // Several issuers may share a provider, for different audiences.
        for (name, gate) in self.store.all::<Gate<Issuer>>().map_err(Failure::from)? {
            let Gate { terms: Some(issuer), revision, .. } = gate.value else { continue };
            let audiences = unverified.claims["aud"]
                .as_array()
                .map_or(std::slice::from_ref(&unverified.claims["aud"]), Vec::as_slice);
            if unverified.claims["iss"] != issuer.provider.issuer
                || !audiences.iter().any(|audience| *audience == issuer.audience)
            {
                continue;
            }
            let claims = self.verify(&name, &issuer, token, &unverified.header, deadline).await?;
            // Servers close a connection up to a second after its exp.
            let term = Term::Until((claims["exp"].as_f64().unwrap_or_default() as i64).saturating_sub(1));
            let subject = quote(claims["sub"].as_str().unwrap_or_default());
            match issuer.rules.iter().find(|rule| rule.cluster == cluster && rule.matches(&claims)) {
                Some(rule) if rule.erased => {
                    return Err(Reason::NoRule.because(format!("the account of the rule for {subject} was deleted")));
                }
                Some(rule) => {
                    let permissions = rule.permissions(&claims)?;
                    return Ok(Grant {
                        connection_name: Issuer::connection_name(&name),
                        gate: name,
                        revision,
                        account: rule.account,
                        permissions,
                        term,
                        subject: Some(subject),
                    });
                }
                None => {
                    denial = Reason::NoRule.because(format!("no rule of issuer {name} matches the token of {subject}"))
                }
            }
        }
        Err(denial)
    }

    /// Refuses files that the configuration does not offer. Otherwise an API token could have any secret sent out.
    pub(super) fn check_files(&self, provider: &Provider) -> Result<(), Failure> {
        match provider
            .ca_file
            .iter()
            .chain(&provider.bearer_token_file)
            .find(|path| !self.issuer_files.read().contains(path))
        {
            Some(path) => Err(Failure::new(
                Code::Forbidden,
                format!("{} is not among the configuration's issuer_files", quote(&path.to_string_lossy())),
            )),
            None => Ok(()),
        }
    }

    async fn verify(
        &self,
        name: &str,
        issuer: &Issuer,
        token: &str,
        header: &Header,
        deadline: Instant,
    ) -> Result<Value, Denial> {
        let unavailable = |cause: &dyn std::fmt::Display| {
            Reason::KeysUnavailable.because(format!("the keys of issuer {name}: {cause}"))
        };
        self.check_files(&issuer.provider).map_err(|failure| unavailable(&failure))?;
        let set = self.key_sets.of(name, &issuer.provider);
        if set.is_stale()
            && let Some(fetch) = set.refresh()
        {
            // If the provider is down or slow, which the fetch logs, the keys at hand have to do.
            timeout_at(deadline.min(Instant::now() + STALE_WAIT), fetch).await.ok();
        }
        if let Some(outcome) = verify_with(&set.current(), issuer, token, header) {
            return outcome;
        }
        // The provider may have a new key.
        let fetch = set
            .refresh()
            .ok_or_else(|| Reason::Overloaded.because(format!("too many logins wait for the keys of issuer {name}")))?;
        let fetched = timeout_at(deadline, fetch).await.map_err(|_| unavailable(&"they did not come in time"))?;
        fetched.map_err(|error| unavailable(&error))?.map_err(|error| unavailable(&error))?;
        verify_with(&set.current(), issuer, token, header)
            .unwrap_or_else(|| Err(Reason::InvalidToken.because(format!("no key of issuer {name} has signed it"))))
    }
}

/// `None` if none of the keys is the token's.
fn verify_with(keys: &[PublicKey], issuer: &Issuer, token: &str, header: &Header) -> Option<Result<Value, Denial>> {
    let mut validation = Validation::new(header.alg);
    validation.set_required_spec_claims(&["exp", "iss", "aud"]);
    validation.set_issuer(&[&issuer.provider.issuer]);
    validation.set_audience(&[&issuer.audience]);
    (validation.validate_nbf, validation.leeway) = (true, LEEWAY_SECONDS);

    let may_fit = |key: &&PublicKey| {
        key.key.family() == header.alg.family() && (key.id.is_none() || header.kid.is_none() || key.id == header.kid)
    };
    keys.iter().filter(may_fit).find_map(|key| {
        let problem = match decode::<Value>(token, &key.key, &validation).map_err(|error| error.into_kind()) {
            Ok(verified) => return Some(Ok(verified.claims)),
            Err(ErrorKind::InvalidSignature) if key.id.is_none() || key.id != header.kid => return None,
            Err(ErrorKind::InvalidSignature) => "its signature is wrong",
            Err(ErrorKind::ExpiredSignature) => "it has expired",
            Err(ErrorKind::ImmatureSignature) => "it is not valid yet",
            Err(ErrorKind::MissingRequiredClaim(_)) => "it lacks exp, iss or aud",
            Err(_) => "it cannot be verified",
        };
        Some(Err(Reason::InvalidToken.because(problem)))
    })
}
