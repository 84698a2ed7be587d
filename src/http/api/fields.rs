//! The fields that a body has beside its own: those that say what a role, a user, a login or a rule may do.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::problem::malformed;
use crate::{
    claims::{Privileges, UserAccess, text::quote},
    model::{Failure, read_access, read_privileges},
};

/// Flattened into a body, it takes every field that the body's own type does not know.
#[derive(Serialize, Deserialize)]
pub struct AccessFields(Map<String, Value>);

impl AccessFields {
    pub fn of(access: &UserAccess) -> Self {
        Self(serde_json::json!(access).as_object().cloned().unwrap_or_default())
    }

    /// `own` are the body's other fields, for the message about an unknown one.
    pub fn checked(self, own: &[&str]) -> Result<Map<String, Value>, Failure> {
        self.only(&[own, &["role", "tags"]].concat())
    }

    pub fn access(self, own: &[&str]) -> Result<UserAccess, Failure> {
        read_access(self.checked(own)?.into())
    }

    pub fn privileges(self) -> Result<Privileges, Failure> {
        read_privileges(self.only(&[])?.into())
    }

    fn only(self, own: &[&str]) -> Result<Map<String, Value>, Failure> {
        let known = [own, &Privileges::FIELDS].concat();
        match self.0.keys().find(|name| !known.contains(&name.as_str())) {
            Some(name) => {
                Err(malformed(format!("the body: unknown field {}; known are {}", quote(name), known.join(", "))))
            }
            None => Ok(self.0),
        }
    }
}
