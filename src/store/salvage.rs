//! Reads whatever can still be read of a store, which may be damaged anywhere and of any released format.

use rusqlite::Row;

use super::{RowName, Snapshot, StoreError, accounts, checksum, records};
use crate::{
    claims::UnixTime,
    model::{Account, RawRecord},
};

/// A row of either table.
pub enum Salvaged {
    Account(Box<Account>),
    Record(RawRecord),
    /// The served JWT of a damaged account may still be intact, which its signature shows.
    Damaged {
        row: RowName,
        served: Option<String>,
    },
}

impl Snapshot {
    /// Visits each row once, records before accounts. Says whether there can be no others.
    pub fn salvage<E>(&self, mut visit: impl FnMut(Salvaged) -> Result<(), E>) -> Result<bool, E> {
        let mut is_whole = true;
        for table in ["records", "accounts"] {
            // A page that cannot be read ends a scan, so the rest is read from the other end.
            let (reached, is_read) = self.scan(table, "rowid > ?1 ORDER BY rowid", 0, &mut visit)?;
            if !is_read {
                self.scan(table, "rowid > ?1 ORDER BY rowid DESC", reached, &mut visit)?;
            }
            is_whole &= is_read;
        }
        Ok(is_whole)
    }

    /// Fails on the first row that is damaged.
    pub fn verify(&self) -> Result<(), StoreError> {
        let is_whole = self.salvage(|found| match found {
            Salvaged::Damaged { row, .. } => Err(StoreError::Damaged(row)),
            Salvaged::Account(_) | Salvaged::Record(_) => Ok(()),
        });
        if is_whole? { Ok(()) } else { Err(StoreError::failed("not every row can be read")) }
    }

    /// When its audit trail begins and ends. A restore's own entry shows nothing about the time before it.
    pub fn span(&self) -> Result<Option<(UnixTime, UnixTime)>, StoreError> {
        let sql = "SELECT (SELECT time FROM audit ORDER BY id LIMIT 1),
            (SELECT time FROM audit WHERE action != 'restore' ORDER BY id DESC LIMIT 1)";
        let (first, last): (Option<UnixTime>, _) = self.connection.query_one(sql, [], |row| row.try_into())?;
        Ok(first.zip(last))
    }

    /// Returns the last row's id, and whether it came to the end.
    fn scan<E>(
        &self,
        table: &str,
        condition: &str,
        mut rowid: i64,
        visit: &mut impl FnMut(Salvaged) -> Result<(), E>,
    ) -> Result<(i64, bool), E> {
        let is_account = table == "accounts";
        let columns = self.with_checksum(if is_account { checksum::ACCOUNT } else { checksum::RECORD });
        let Ok(mut statement) =
            self.connection.prepare(&format!("SELECT {columns}, rowid FROM {table} WHERE {condition}"))
        else {
            return Ok((rowid, false));
        };
        let Ok(mut rows) = statement.query([rowid]) else { return Ok((rowid, false)) };
        loop {
            let row = match rows.next() {
                Ok(Some(row)) => row,
                end => return Ok((rowid, end.is_ok())),
            };
            rowid = row.get("rowid").unwrap_or(rowid);
            visit(read(row, is_account))?;
        }
    }
}

fn read(row: &Row, is_account: bool) -> Salvaged {
    let text = |column| row.get::<_, String>(column).ok();
    let (first, second) = (text(0).unwrap_or_default(), text(1).unwrap_or_default());
    if is_account {
        let damaged = |_| Salvaged::Damaged { row: RowName::Account { key: first, cluster: second }, served: text(2) };
        accounts::account(row).map_or_else(damaged, |found| Salvaged::Account(found.value.into()))
    } else {
        let damaged = |_| Salvaged::Damaged { row: RowName::Record { kind: first, id: second }, served: None };
        records::raw(row).map_or_else(damaged, |found| Salvaged::Record(found.value))
    }
}
