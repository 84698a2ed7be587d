//! Each account and record has a checksum, since damage can leave one well-formed and without a revocation.

use std::hash::Hasher;

use rusqlite::{Connection, Row, functions::FunctionFlags, types::ValueRef};
use twox_hash::XxHash64;

use super::{RowName, StoreError};

/// The columns that [`verify_account`] expects first.
pub(super) const ACCOUNT: &str = "key, cluster, served, body, version, checksum";

/// The columns that [`verify_record`] expects first.
pub(super) const RECORD: &str = "kind, id, owner, expires_at, unfinished, body, version, checksum";

/// Lets statements that write work the checksum out.
pub(super) fn register(connection: &Connection) -> rusqlite::Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
    connection.create_scalar_function("digest", -1, flags, |call| Ok(digest((0..call.len()).map(|n| call.get_raw(n)))))
}

pub(super) fn verify_account(row: &Row) -> Result<(), StoreError> {
    verify(row, 4, |key, cluster| RowName::Account { key, cluster })
}

pub(super) fn verify_record(row: &Row) -> Result<(), StoreError> {
    verify(row, 6, |kind, id| RowName::Record { kind, id })
}

/// The row has `content` columns, and then its version and its checksum.
fn verify(row: &Row, content: usize, name: fn(String, String) -> RowName) -> Result<(), StoreError> {
    let columns = (0..content).map(|n| row.get_ref(n).unwrap_or(ValueRef::Null));
    let expected = row.get_ref(content)?.as_i64().ok().and_then(|version| digest(columns).checked_add(version));
    if expected.is_some_and(|expected| row.get_ref(content + 1) == Ok(ValueRef::Integer(expected))) {
        return Ok(());
    }
    let text = |n| row.get_ref(n).map(|value| String::from_utf8_lossy(value.as_bytes().unwrap_or_default()).into());
    Err(StoreError::Damaged(name(text(0)?, text(1)?)))
}

/// Part of the store's format. It has 62 bits, so that SQL can add a version to it and take that off again.
fn digest<'a>(columns: impl Iterator<Item = ValueRef<'a>>) -> i64 {
    let mut hasher = XxHash64::with_seed(0);
    for column in columns {
        let (kind, number, bytes) = match column {
            ValueRef::Null => (0, 0, &[][..]),
            ValueRef::Integer(number) => (1, number, &[][..]),
            ValueRef::Text(text) => (2, text.len() as i64, text),
            ValueRef::Real(_) | ValueRef::Blob(_) => (3, 0, &[][..]),
        };
        [&[kind][..], &number.to_le_bytes(), bytes].into_iter().for_each(|part| hasher.write(part));
    }
    (hasher.finish() >> 2) as i64
}
