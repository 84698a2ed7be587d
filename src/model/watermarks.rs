//! What an account remembers of its earlier JWTs. A JWT on a server may be one of those, or one that the store has
//! lost, and only the second kind must be adopted.

use super::{Account, Failure, Source, State, account::Watermarks};
use crate::claims::{AccountClaims, UnixTime};

impl Account {
    /// A record from before format 3 has none, so assume that its last change relaxed and edited it.
    pub fn watermarks(&self) -> Watermarks {
        let (issued_at, opaque_generation) = (self.served.issued_at, (self.generation - 1).max(0));
        self.served.watermarks.unwrap_or(Watermarks {
            relaxed_at: issued_at,
            edited_at: issued_at,
            opaque_generation,
            gap: None,
        })
    }

    /// The watermarks once these claims have replaced the served ones, which are `before`.
    pub(super) fn watermarks_after(
        &self,
        before: Option<&AccountClaims>,
        claims: &AccountClaims,
        issued_at: UnixTime,
    ) -> Watermarks {
        let mut watermarks = Watermarks { gap: None, ..self.watermarks() };
        let Some(before) = before else { return Watermarks { edited_at: issued_at, ..watermarks } };
        // A locked-out JWT shows neither revocations nor edits, so assume that both have changed.
        let has_changed = claims != before;
        if (has_changed && !claims.revokes_all_of(before)) || before.is_locked_out() {
            watermarks.relaxed_at = issued_at;
        }
        let is_locked_out = before.is_locked_out() || claims.is_locked_out();
        if is_locked_out || (has_changed && claims.without_overlay([]) != before.without_overlay([])) {
            watermarks.edited_at = issued_at;
        }
        if before.revokes_beyond_the_calendar() {
            watermarks.opaque_generation = self.generation;
        }
        watermarks
    }

    /// For a denial or a JWT that was stored without a look at the servers, so that their later JWTs still count as later.
    /// If the earlier record `was_delivered`, the servers have been read since it was stored.
    pub fn keep_watermarks_of(&mut self, earlier: &Self, was_delivered: bool) -> Result<(), Failure> {
        if self.generation == earlier.generation {
            return Ok(());
        }
        let (mut watermarks, before) = (self.watermarks(), earlier.watermarks());
        if self.source == earlier.source {
            (watermarks.relaxed_at, watermarks.edited_at) = (before.relaxed_at, before.edited_at);
        } else {
            // The JWTs that this store has served must not be adopted. A server's JWT that is later than those still
            // must, even though it is older than this write.
            watermarks.relaxed_at = watermarks.relaxed_at.min(earlier.served.issued_at);
            watermarks.edited_at = watermarks.edited_at.min(earlier.served.issued_at.max(self.source_issued_at()?));
        }
        watermarks.gap = before.gap.filter(|_| !was_delivered).or(Some((earlier.served.issued_at, self.served.since)));
        self.served.watermarks = Some(watermarks);
        Ok(())
    }

    /// Whether it has new claims that are built on the earlier record's, and so lack whatever that lacks.
    pub fn is_edited_from(&self, earlier: &Self) -> bool {
        (self.source != earlier.source && matches!(self.source, Source::Claims { .. }))
            || self.overlay.own_keys.len() > earlier.overlay.own_keys.len()
            || (self.state() != State::Deleted
                && (self.overlay.own_keys != earlier.overlay.own_keys
                    || self.overlay.roles != earlier.overlay.roles
                    || self.overlay.shares.halves != earlier.overlay.shares.halves))
    }

    /// Whether it lets somebody in whom the earlier record keeps out.
    pub fn relaxes(&self, earlier: &Self) -> Result<bool, Failure> {
        let unlocked = |account: &Self| account.source_claims().map(|source| account.unlocked_claims(source));
        let is_locked_out = |account: &Self| matches!(account.state(), State::Suspended | State::Deleted);
        Ok((is_locked_out(earlier) && !is_locked_out(self)) || !unlocked(self)?.revokes_all_of(&unlocked(earlier)?))
    }

    pub(super) fn without_overlay(&self, claims: &AccountClaims) -> AccountClaims {
        let mut claims = claims.without_overlay(self.overlay.own_keys.iter().map(|own| own.key));
        claims.remove_shares();
        claims
    }
}
