//! What a request changes in a login's access and session. Pure.

use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::{
    claims::{UserAccess, merge_patch},
    model::{Failure, Login, read_access},
};

pub struct AccessChange {
    /// Otherwise the request is a JSON merge patch on what the login has.
    pub replaces: bool,
    pub access: Map<String, Value>,
    /// `None` if the request leaves it out.
    pub session: Option<Option<Duration>>,
}

impl AccessChange {
    /// The login's access after the change, and its session in seconds.
    pub fn applied_to(&self, present: Option<&Login>) -> Result<(UserAccess, Option<i64>), Failure> {
        let seconds = |session: Option<Duration>| session.map(|session| session.as_secs_f64().ceil() as i64);
        let mut fields = json!(self.access);
        let present = present.filter(|_| !self.replaces);
        if !self.replaces {
            fields = present.map_or_else(|| json!({}), |login| json!(login.access));
            merge_patch(&mut fields, &json!(self.access));
        }
        let access = read_access(fields)?;
        access.check()?;
        Ok((access, self.session.map_or(present.and_then(|login| login.session), seconds)))
    }
}
