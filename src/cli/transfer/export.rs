//! `claimward export`: the served JWTs as a `full` resolver's directory.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::Args;

use super::{
    draft::{self, Draft},
    shown,
};
use crate::{
    claims::{Operator, text::quote},
    cli::{ConfigArg, Error, say},
    store::{ServedRow, Snapshot},
};

#[derive(Args)]
pub struct Options {
    /// The folder to write. It must be new or empty
    dir: PathBuf,
    #[command(flatten)]
    config: ConfigArg,
    /// The cluster whose accounts are written. Without it, the default one
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
}

#[derive(Default)]
struct Written {
    accounts: usize,
    untrusted: usize,
    has_system_account: bool,
}

pub fn run(Options { dir, config, cluster }: Options) -> Result<(), Error> {
    let config = config.source().read().config?;
    let name = cluster.or(config.default_cluster).ok_or("there are several clusters; name one with --cluster")?;
    let cluster = config.clusters.get(&name).ok_or_else(|| format!("there is no cluster {}", quote(&name)))?;
    let snapshot = Snapshot::open(&config.data_dir)?;
    let operator = cluster.operator()?;
    let write = |folder: &Path| write_all(&snapshot, &name, operator, folder);
    let unwritable = |error| format!("cannot write {}: {error}", shown::path(&dir));

    let written = match dir.read_dir().map(|mut entries| entries.next().is_none()) {
        // It may be a mount point, which no rename can replace.
        Ok(true) => write(&dir).map_err(|error| format!("{error}; do not use what is in {}", shown::path(&dir)))?,
        Ok(false) => {
            return Err(format!("{} is not empty, and an export never overwrites", shown::path(&dir)).into());
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let draft = Draft::folder_beside(&dir, 0o755).map_err(unwritable)?;
            let written = write(draft.path())?;
            draft.publish(&dir).map_err(unwritable)?;
            written
        }
        Err(error) => return Err(unwritable(error).into()),
    };

    say(format!("Exported {} of cluster {name} to {}.", shown::accounts(written.accounts), shown::path(&dir)))?;
    if !written.has_system_account {
        say("A server may also need the system account's JWT in resolver_preload.")?;
    }
    if written.untrusted > 0 {
        let accounts = shown::accounts(written.untrusted);
        let problem = format!("the operator JWT does not list the signer of {accounts}, which servers will refuse");
        return Err(format!("{problem}; let the rotation finish, and export again").into());
    }
    Ok(())
}

fn write_all(snapshot: &Snapshot, cluster: &str, operator: &Operator, folder: &Path) -> Result<Written, Error> {
    let mut written = Written::default();
    snapshot.each_served(cluster, |row| -> Result<(), Error> {
        write_one(&row, folder).map_err(|error| format!("cannot write account {}: {error}", row.key))?;
        written.accounts += 1;
        written.untrusted += usize::from(!operator.trusts(row.issuer));
        written.has_system_account |= operator.system_account == Some(row.key);
        Ok(())
    })?;
    if written.accounts == 0 {
        return Err(format!("the store has no account of cluster {cluster}").into());
    }
    draft::sync(folder).map_err(|error| format!("cannot sync the export: {error}"))?;
    Ok(written)
}

/// Without a final newline: resolvers compare directories by the hashes of their files.
fn write_one(row: &ServedRow, folder: &Path) -> io::Result<()> {
    let mut file = File::create_new(folder.join(format!("{}.jwt", row.key)))?;
    file.write_all(row.jwt.as_bytes())?;
    file.sync_all()
}
