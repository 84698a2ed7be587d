//! Helpers for statements and rows.

use std::ops::Range;

use rusqlite::{Connection, Row};

use super::StoreError;
use crate::model::Version;

pub(super) fn next_version(connection: &Connection) -> Result<Version, StoreError> {
    Ok(next_versions(connection, 1)?.start)
}

pub(super) fn next_versions(connection: &Connection, count: i64) -> Result<Range<Version>, StoreError> {
    // RETURNING would make and drop a temporary table each time.
    execute(connection, "UPDATE position SET version = version + ?", [count])?;
    let last: Version = connection.prepare_cached("SELECT version FROM position")?.query_one([], |row| row.get(0))?;
    Ok(last + 1 - count..last + 1)
}

/// Runs a query and maps each of its rows.
pub(super) fn rows<T>(
    connection: &Connection,
    sql: &str,
    parameters: impl rusqlite::Params,
    map: impl FnMut(&Row) -> Result<T, StoreError>,
) -> Result<Vec<T>, StoreError> {
    connection.prepare_cached(sql)?.query_and_then(parameters, map)?.collect()
}

pub(super) fn row<T>(
    connection: &Connection,
    sql: &str,
    parameters: impl rusqlite::Params,
    map: impl FnMut(&Row) -> Result<T, StoreError>,
) -> Result<Option<T>, StoreError> {
    connection.prepare_cached(sql)?.query_and_then(parameters, map)?.next().transpose()
}

pub(super) fn execute(
    connection: &Connection,
    sql: &str,
    parameters: impl rusqlite::Params,
) -> Result<usize, StoreError> {
    Ok(connection.prepare_cached(sql)?.execute(parameters)?)
}

pub(super) fn key<T: std::str::FromStr<Err = crate::claims::ClaimError>>(
    row: &Row,
    column: usize,
) -> Result<T, StoreError> {
    Ok(row.get::<_, String>(column)?.parse()?)
}

/// The bytes of its text.
pub(super) fn size_of_row(row: &Row) -> usize {
    (0..row.as_ref().column_count())
        .filter_map(|column| row.get_ref(column).ok()?.as_bytes().ok())
        .map(<[u8]>::len)
        .sum()
}
