//! What the API shows of every resource that a file can describe.

use serde::Serialize;
use utoipa::ToSchema;

use crate::model::{AuthPolicy, AuthRecord, Record};

#[derive(Default, Serialize, ToSchema)]
pub struct Managed {
    /// For `If-Match`, without its quotes. Null while it is being deleted.
    pub etag: Option<String>,
    /// From the `?owner=` of a write.
    pub owner: Option<String>,
    /// Every server enforces its latest change, for open connections too.
    pub enforced: bool,
}

impl Managed {
    pub fn of<T: AuthPolicy>(record: &AuthRecord<T>) -> Self {
        Self { etag: record.etag(), owner: record.managed_by.clone(), enforced: !record.is_unfinished() }
    }
}
