//! What a restore has kept, and what it cannot know.

use std::fmt;

use crate::{
    claims::UnixTime,
    cli::transfer::shown,
    model::{Account, Failure, RestoreOutcome, State, rfc3339},
    store::RowName,
};

#[derive(Default)]
pub struct Report {
    /// The time of the backup's last audit entry.
    pub backup_ends: Option<UnixTime>,
    /// The span that the replaced store covers. It has no start if it goes on from the backup.
    pub evidence: Option<(Option<UnixTime>, UnixTime)>,
    pub unreadable: Option<String>,
    pub damaged: Vec<RowName>,
    pub has_other_master_key: bool,
    pub auth_records: Vec<(RestoreOutcome, String)>,
    pub denials: Vec<String>,
    pub later_accounts: usize,
}

impl Report {
    pub fn note_account(&mut self, before: Option<&Account>, after: &Account) -> Result<(), Failure> {
        let revocations =
            |account: &Account| Ok::<_, Failure>(account.unlocked_claims(account.source_claims()?).revocations());
        let (key, known) = (after.key, before.map(revocations).transpose()?.unwrap_or_default());
        let new = revocations(after)?.into_iter().filter(|(target, time)| known.get(target) < Some(time));
        self.denials.extend(new.map(|(target, _)| format!("the revocation of {target} in account {key}")));
        match after.state() {
            state if before.is_some_and(|before| before.state() == state) => {}
            State::Suspended => self.denials.push(format!("the suspension of account {key}")),
            State::Deleted => self.denials.push(format!("the deletion of account {key}")),
            State::Pending | State::Active => {}
        }
        self.later_accounts += 1;
        Ok(())
    }

    pub fn summary(&self) -> String {
        format!("kept {} denials; no records {}", self.kept().count(), self.gaps())
    }

    fn kept(&self) -> impl Iterator<Item = String> {
        let auth_records = self.auth_records.iter().filter_map(|(outcome, name)| match outcome {
            RestoreOutcome::Deleted => Some(format!("the deletion of {name}")),
            RestoreOutcome::Changed => Some(format!("the change of {name}")),
            RestoreOutcome::Banned => Some(format!("the {name}")),
            RestoreOutcome::Added => None,
        });
        self.denials.iter().cloned().chain(auth_records)
    }

    fn gaps(&self) -> String {
        let time = |time: Option<UnixTime>| time.and_then(rfc3339).unwrap_or_else(|| "the backup".into());
        match self.evidence {
            None => format!("from {} until now", time(self.backup_ends)),
            Some((first, last)) => {
                let before = first.filter(|&first| Some(first) > self.backup_ends);
                let before =
                    before.map(|first| format!("from {} until {}, and ", time(self.backup_ends), time(Some(first))));
                format!("{}from {} until now", before.unwrap_or_default(), time(self.backup_ends.max(Some(last))))
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |text: String| writeln!(f, "{}", shown::line(&text));
        self.kept().try_for_each(|denial| line(format!("Kept {denial}.")))?;
        if self.later_accounts > 0 {
            line(format!("Kept the later state of {}.", shown::accounts(self.later_accounts)))?;
        }
        for (_, name) in self.auth_records.iter().filter(|(outcome, _)| *outcome == RestoreOutcome::Added) {
            line(format!("Removed {name}, which was added after the backup."))?;
        }
        if self.has_other_master_key {
            line("The master key has changed since. Use the one of the backup's time, and then rekey.".into())?;
        }
        if let Some(cause) = &self.unreadable {
            line(format!("The replaced store could not be read whole: {cause}."))?;
        }
        for row in &self.damaged {
            line(format!("In the replaced store {row} is damaged, so changes to it since the backup may be lost."))?;
        }
        write!(
            f,
            "The replaced store has no records {}. If you revoked, banned or deleted anything in that time, do it again.",
            self.gaps()
        )
    }
}
