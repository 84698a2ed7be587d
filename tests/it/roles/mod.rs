//! Roles, grants, and what else a user can be given.

mod callout;
mod editing;
mod grants;
mod limits;
mod recovery;

use crate::rig::{Value, json};

fn allowing(subjects: &[&str]) -> Value {
    json!({"permissions": {"pub": {"allow": subjects}}})
}
