//! When something ends, from the fields of a body.

use super::problem::malformed;
use crate::{
    claims::UnixTime,
    clock,
    model::{Failure, parse_duration, parse_time},
};

pub fn expiry(expires_in: Option<String>, expires_at: Option<String>) -> Result<Option<UnixTime>, Failure> {
    match (expires_in, expires_at) {
        (None, None) => Ok(None),
        (Some(lifetime), None) => {
            let lifetime = parse_duration(&lifetime).map_err(|problem| malformed(format!("expires_in: {problem}")))?;
            // The present second is partly over.
            Ok(Some(clock::now() + lifetime.as_secs_f64().ceil() as UnixTime + 1))
        }
        (None, Some(time)) => {
            parse_time(&time).map(Some).map_err(|problem| malformed(format!("expires_at: {problem}")))
        }
        (Some(_), Some(_)) => Err(malformed("give expires_in or expires_at, not both")),
    }
}
