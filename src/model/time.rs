//! Times and durations as people write them.

use std::time::Duration;

use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::claims::{UnixTime, text::quote};

/// 9999-12-30T22:00:00Z. Later times, such as a lock-out's, stand for "for ever" and are not dates.
pub const LATEST_DATE: UnixTime = 253_402_207_200;

/// `None` for a time after [`LATEST_DATE`].
pub fn rfc3339(time: UnixTime) -> Option<String> {
    let time = Some(time.max(0)).filter(|&time| time <= LATEST_DATE)?;
    OffsetDateTime::from_unix_timestamp(time).ok()?.format(&Rfc3339).ok()
}

/// Keeps the fraction of a second. `None` also for a time after [`LATEST_DATE`].
pub fn parse_rfc3339(text: &str) -> Option<OffsetDateTime> {
    OffsetDateTime::parse(text, &Rfc3339).ok().filter(|time| time.unix_timestamp() <= LATEST_DATE)
}

/// Reads RFC 3339 or Unix seconds.
pub fn parse_time(text: &str) -> Result<UnixTime, String> {
    let time = text.parse().ok().or_else(|| parse_rfc3339(text).map(OffsetDateTime::unix_timestamp));
    // As seconds, 20300131 would lie in 1970, and a revocation until then would cover nobody.
    let looks_like_a_date = |time: &UnixTime| (19_700_101..=29_991_231).contains(time);
    time.filter(|time| *time >= 0 && !looks_like_a_date(time)).ok_or_else(|| {
        format!("{} is not a time after 1970; write it like 2030-01-31T12:00:00Z, or as Unix seconds", quote(text))
    })
}

/// A duration that may be `0s`.
pub fn parse_grace(text: &str) -> Result<Duration, String> {
    if humantime::parse_duration(text.trim()) == Ok(Duration::ZERO) { Ok(Duration::ZERO) } else { parse_duration(text) }
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const CENTURY: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
    // humantime reads M as months, which nobody who mistypes 5m expects.
    let duration = humantime::parse_duration(text.trim()).ok().filter(|_| !text.contains('M'));
    duration.filter(|duration| !duration.is_zero() && *duration <= CENTURY).ok_or_else(|| {
        format!(
            "{} is not a duration above 0 and up to 100 years; write it like \"90s\", \"24h\" or \"30d\"",
            quote(text)
        )
    })
}
