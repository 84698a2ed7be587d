//! Times and durations as people write them.

use std::time::Duration;

use jiff::Timestamp;

use crate::claims::{UnixTime, text::quote};

/// `None` for a time outside the years that RFC 3339 can write, such as a revocation's "for ever".
pub fn rfc3339(time: UnixTime) -> Option<String> {
    Timestamp::from_second(time.max(0)).ok().map(|time| time.to_string())
}

/// Reads RFC 3339 or Unix seconds.
pub fn parse_time(text: &str) -> Result<UnixTime, String> {
    let time = text.parse().or_else(|_| text.parse().map(Timestamp::as_second));
    // As seconds, 20300131 would lie in 1970, and a revocation until then would cover nobody.
    let looks_like_a_date = |time: &UnixTime| (19_700_101..=29_991_231).contains(time);
    time.ok().filter(|time| *time >= 0 && !looks_like_a_date(time)).ok_or_else(|| {
        format!("{} is not a time after 1970; write it like 2030-01-31T12:00:00Z, or as Unix seconds", quote(text))
    })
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
