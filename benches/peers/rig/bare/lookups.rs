//! Lookups over HTTP.

use std::{
    cell::RefCell,
    future::ready,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use rusqlite::{Connection, OpenFlags};

use super::{key_in, serve_http};
use crate::{Result, rig::keys::Account};

thread_local! {
    static CONNECTION: RefCell<Option<Connection>> = const { RefCell::new(None) };
}

pub fn fixed_body() -> Bytes {
    Account::numbered(0).jwt
}

pub async fn serve_fixed(port: u16) -> Result {
    let body = fixed_body();
    serve_http(port, move |_| ready(Ok(body.clone()))).await
}

pub async fn serve_stored(port: u16, database: PathBuf, is_mapped: bool) -> Result {
    let database = Arc::new(database);
    serve_http(port, move |request| ready(query(&database, is_mapped, key_in(&request)))).await
}

fn query(database: &Path, is_mapped: bool, key: &str) -> Result<Bytes> {
    CONNECTION.with_borrow_mut(|connection| {
        let connection = match connection {
            Some(open) => open,
            None => {
                // Immutable, so that it takes no locks and looks for no journal.
                let flags =
                    OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX | OpenFlags::SQLITE_OPEN_URI;
                let url = url::Url::from_file_path(database).map_err(|()| "the store's path is not absolute")?;
                let opened = Connection::open_with_flags(format!("{url}?immutable=1"), flags)?;
                // SQLite maps 2 GB at most.
                opened.pragma_update(None, "mmap_size", if is_mapped { i64::from(i32::MAX) } else { 0 })?;
                connection.insert(opened)
            }
        };
        let mut statement =
            connection.prepare_cached("SELECT served FROM accounts WHERE key = ? AND cluster = 'main'")?;
        Ok(statement.query_row([key], |row| row.get::<_, String>(0))?.into())
    })
}
