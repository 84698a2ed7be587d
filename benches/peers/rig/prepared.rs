//! Accounts, stores and directories that take minutes to make, and so are kept between runs.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::{
    http::Http,
    keys::Account,
    load::{Until, drive},
    site::{Site, renew},
};
use crate::{Options, Result};

/// Many, so that many share a commit.
const FILLERS: usize = 200;

pub async fn accounts(options: &Options, count: usize) -> Result<Vec<Account>> {
    let folder = kept(options, "accounts", count, async |folder| {
        let mut file = BufWriter::new(File::create(folder.join("list"))?);
        for account in (0..count).map(Account::numbered) {
            writeln!(file, "{} {}", account.key, account.text())?;
        }
        Ok(file.flush()?)
    });
    let list = Bytes::from(fs::read(folder.await?.join("list"))?);
    let lines = str::from_utf8(&list)?.lines().filter_map(|line| line.split_once(' '));
    Ok(lines.map(|(key, jwt)| Account { key: key.to_owned(), jwt: list.slice_ref(jwt.as_bytes()) }).collect())
}

/// A data folder that was filled as a real one is: by pushes that a server confirmed.
pub async fn store(options: &Options, accounts: &[Account]) -> Result<PathBuf> {
    kept(options, "store", accounts.len(), async |folder| {
        let mut site = Site::on_store(options, folder)?;
        // A busy moment must not undo minutes of work.
        site.config["clusters"]["main"]["deadline"] = "60s".into();
        let running = site.run(1).await?;
        let clients = try_join_all((0..FILLERS).map(|_| site.api())).await?;
        drive(clients, Until::Done(accounts.len()), &[], async |api, number| push(api, &accounts[number], 1).await)
            .await?;
        running.claimward.stop()
    })
    .await
}

pub async fn push(api: &mut Http, account: &Account, servers: usize) -> Result {
    api.write("PUT", &format!("/v1/accounts/{}", account.key), account.jwt.clone(), servers).await
}

/// The files of a `full` resolver, which nats-account-server reads too.
pub async fn directory(options: &Options, accounts: &[Account]) -> Result<PathBuf> {
    kept(options, "directory", accounts.len(), async |folder| {
        accounts
            .iter()
            .try_for_each(|account| Ok(fs::write(folder.join(format!("{}.jwt", account.key)), &account.jwt)?))
    })
    .await
}

/// A folder gets its name only when it is whole. It is read through, so that every side starts with its files cached.
async fn kept(options: &Options, kind: &str, count: usize, fill: impl AsyncFnOnce(&Path) -> Result) -> Result<PathBuf> {
    let (folder, draft) = (options.dir.join(format!("{kind}-{count}")), options.dir.join("draft"));
    if !folder.exists() {
        eprintln!("preparing {}, once", folder.display());
        renew(&draft)?;
        fill(&draft).await?;
        fs::rename(draft, &folder)?;
    }
    for entry in fs::read_dir(&folder)? {
        io::copy(&mut io::BufReader::with_capacity(1 << 16, File::open(entry?.path())?), &mut io::sink())?;
    }
    Ok(folder)
}
