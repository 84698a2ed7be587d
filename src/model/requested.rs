//! Reads the fields that roles, users, logins and rules have in common from a request.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Code, Failure, check_role_name};
use crate::claims::{Privileges, UserAccess, text::scrub};

/// They are kept in records that are listed by the thousand, and are sent with every login.
const MAX_BYTES: usize = 64 * 1024;

/// A null counts as a field that is left out. Other fields are ignored.
pub fn read_privileges(fields: Value) -> Result<Privileges, Failure> {
    if fields.to_string().len() > MAX_BYTES {
        return Err(Failure::new(Code::TooLarge, "permissions and grants may have 64 KiB; use wildcards"));
    }
    read(fields)
}

pub fn read_access(fields: Value) -> Result<UserAccess, Failure> {
    // In two parts, since an error within a flattened struct does not say where it is.
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Own {
        role: Option<String>,
        tags: Vec<String>,
    }
    let Own { role, tags } = read(fields.clone())?;
    role.as_deref().map(check_role_name).transpose()?;
    Ok(UserAccess { role, tags, privileges: read_privileges(fields)? })
}

fn read<T: DeserializeOwned>(mut fields: Value) -> Result<T, Failure> {
    fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    serde_path_to_error::deserialize(fields)
        .map_err(|error| Failure::new(Code::Malformed, format!("the body: {}", scrub(&error.to_string()))))
}
