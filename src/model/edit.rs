//! What a patch or a replacement makes of an account's claims.

use serde_json::Value;

use super::{Account, Code, Failure};
use crate::claims::{AccountClaims, MAX_JWT_BYTES, Target, UnixTime};

pub enum ClaimsEdit {
    /// A merge patch on the source's claims.
    Patch(Value),
    /// A merge patch on an unlimited account with the source's name, revocations and JetStream limits.
    Replace(Value),
    /// The same without the JetStream limits. It lifts no revocation, and withdraws no key of claimward's.
    Reset(Value),
}

impl ClaimsEdit {
    pub fn body(&self) -> &Value {
        let (Self::Patch(body) | Self::Replace(body) | Self::Reset(body)) = self;
        body
    }
}

#[derive(Default)]
pub struct Edited {
    /// It changes who may sign for the account, who decides its logins, or who is revoked.
    pub changes_authority: bool,
    pub withdrew_own_key: bool,
    pub warnings: Vec<String>,
}

impl Account {
    pub fn edit_claims(&mut self, edit: &ClaimsEdit, now: UnixTime) -> Result<Edited, Failure> {
        let (source, body, mut edited) = (self.source_claims()?, edit.body(), Edited::default());
        let earlier = source.clone().with_exports(&self.removed_exports);
        let mut claims = match edit {
            ClaimsEdit::Patch(patch) => source.patched(patch)?,
            ClaimsEdit::Replace(claims) => source.replaced(self.key, claims)?,
            ClaimsEdit::Reset(claims) => {
                let mut claims = source.reset(self.key, claims)?;
                claims.add_export_revocations_of(&earlier)?;
                self.note_removed_exports(&earlier, &claims)?;
                return Ok(Edited { changes_authority: self.replace_claims(claims, now)?, ..edited });
            }
        };
        let names = |field: &str| body["nats"].get(field).is_some();
        if names("exports") {
            edited.changes_authority |= claims.keep_export_revocations(&earlier)?;
        }
        self.note_removed_exports(&earlier, &claims)?;
        if names("signing_keys") {
            self.withdraw_omitted_keys(&claims, &mut edited)?;
        }
        edited.changes_authority |= self.replace_claims(claims, now)?;

        let revocations = body["nats"].get("revocations");
        let is_removed = |target: &&Target| {
            revocations.is_some_and(|all| all.is_null() || all.get(target.to_string()).is_some_and(Value::is_null))
        };
        let staying = self.overlay.revocations.keys().filter(is_removed).count();
        if staying > 0 {
            let warning = format!("{staying} of these revocations were made through claimward, and stay until lifted");
            edited.warnings.push(warning);
        }
        Ok(edited)
    }

    pub fn note_removed_exports(&mut self, earlier: &AccountClaims, claims: &AccountClaims) -> Result<(), Failure> {
        self.removed_exports = earlier.exports_removed_by(claims);
        if Value::from(self.removed_exports.clone()).to_string().len() > MAX_JWT_BYTES {
            let detail = "nats.exports: the revocations of removed exports take more than 1 MiB; lift some first";
            return Err(Failure::new(Code::TooLarge, detail));
        }
        Ok(())
    }

    /// Callers see claimward's own signing key in the served claims, so a `signing_keys` that leaves it out withdraws it.
    fn withdraw_omitted_keys(&mut self, claims: &AccountClaims, edited: &mut Edited) -> Result<(), Failure> {
        let served = self.unlocked_claims(self.source_claims()?);
        for own in &self.overlay.own_keys {
            let key = own.key;
            match (own.withdrawn, claims.has_signing_key(key), &own.role) {
                (true, true, _) => {
                    edited.warnings.push(format!("signing key {key} was withdrawn for good, and stays out"))
                }
                (false, true, role)
                    if claims.template_of(key) != served.template_of(key)
                        || (role.is_none() && claims.scope_has_permissions(key).is_some()) =>
                {
                    let detail = match role {
                        Some(role) => format!("nats.signing_keys: {key} belongs to role {role}; edit the role"),
                        None => format!("nats.signing_keys: {key} is claimward's own, and cannot be scoped"),
                    };
                    return Err(Failure::new(Code::InvalidClaims, detail));
                }
                (false, false, Some(role)) => {
                    edited.warnings.push(format!("signing key {key} stays, until role {role} is deleted or rotated"))
                }
                (false, false, None) => {
                    (edited.withdrew_own_key, edited.changes_authority) = (true, true);
                    edited.warnings.push(format!(
                        "claimward's signing key {key} is withdrawn, and the users that it signed have to be issued again"
                    ));
                }
                (true, false, _) | (false, true, _) => {}
            }
        }
        self.withdraw_keys(|own| own.role.is_none() && !claims.has_signing_key(own.key));
        Ok(())
    }
}
