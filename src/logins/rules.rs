//! Finds the rule for a token's claims, and the account that it leads to.

use serde_json::Value;

use super::{identity::ClientFacts, when::Expressions};
use crate::{
    claims::{AccountRef, ClaimError, UserAccess, text::quote},
    model::{Denial, ExternalId, Failure, Issuer, Reason, Rule, RuleAccount},
    store::Store,
};

pub(super) struct Rules {
    pub store: Store,
    pub expressions: Expressions,
}

/// What an issuer gives a token.
pub(super) struct Outcome<'a> {
    pub issuer: &'a Issuer,
    pub rule: &'a Rule,
    /// Among the rules that the API shows.
    pub index: usize,
    pub subject: String,
    pub account: AccountRef,
    pub access: UserAccess,
}

impl Rules {
    /// `None` if no rule matches.
    pub fn apply<'a>(
        &self,
        issuer: &'a Issuer,
        cluster: &str,
        claims: &Value,
        client: &ClientFacts,
    ) -> Result<Option<Outcome<'a>>, Denial> {
        let (mut evaluation, mut index) = (self.expressions.evaluation(claims, client), 0);
        for rule in &issuer.rules {
            let failed = |problem| Reason::UnsafeClaim.because(format!("rules[{index}].when {problem}"));
            let is_candidate = rule.cluster == cluster && rule.matches(claims);
            if !is_candidate || !rule.when.as_ref().map_or(Ok(true), |when| evaluation.holds(when)).map_err(failed)? {
                index += usize::from(!rule.erased);
                continue;
            }
            // It was stored before such rules were refused. Passing over it would open the rules behind it.
            if issuer.admits_everybody_by(rule) {
                return Err(
                    Reason::NoRule.because(format!("rules[{index}] fits every token, so it denies; give it a match"))
                );
            } else if rule.erased {
                return Err(Reason::NoRule.because("the account of its rule was deleted"));
            }
            let (subject, account, access) =
                (issuer.subject_of(claims)?, self.account_of(rule, claims)?, rule.access_of(claims)?);
            return Ok(Some(Outcome { issuer, rule, index, subject, account, access }));
        }
        Ok(None)
    }

    fn account_of(&self, rule: &Rule, claims: &Value) -> Result<AccountRef, Denial> {
        let id = match &rule.account {
            RuleAccount::Named(key) => return Ok(*key),
            RuleAccount::ExternalId(template) => template.filled(claims)?,
        };
        let found = self.store.record::<ExternalId>(&id).map_err(Failure::from)?.map(|found| found.value.creation);
        let missing = || Reason::UnknownAccount.because(format!("no account has the external_id {}", quote(&id)));
        found
            .filter(|creation| creation.cluster == rule.cluster)
            .map(|creation| creation.account.into())
            .ok_or_else(missing)
    }
}

/// Refuses an expression that cannot be used, and a rule that is open to every token of the issuer.
pub fn check_rules(issuer: &Issuer) -> Result<(), ClaimError> {
    issuer.check_rules()?;
    let expressions = Expressions::new();
    for (index, rule) in issuer.rules.iter().filter(|rule| !rule.erased).enumerate() {
        let Some(when) = &rule.when else { continue };
        let refuse = |problem: &str| ClaimError::Invalid(format!("rules[{index}].when {problem}"));
        let mut stranger = issuer.given_claims();
        (stranger["sub"], stranger["iat"], stranger["exp"]) = ("a-stranger".into(), 1.into(), i32::MAX.into());
        let asks_for_more = expressions.check(when, &stranger).map_err(|problem| refuse(&problem))?;
        if !asks_for_more && issuer.admits_everybody_by(&Rule { when: None, ..rule.clone() }) {
            return Err(refuse(
                "fits a token that anybody could get; ask for a claim such as a group, there or in match",
            ));
        }
    }
    Ok(())
}
