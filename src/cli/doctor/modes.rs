//! Who else can read or write the secrets and the data folder.

use std::{io::ErrorKind, os::unix::fs::PermissionsExt, path::Path};

use super::finding::{Finding, Verdict};
use crate::config::{Config, shown_path};

pub fn examine(config: &Config) -> Vec<Finding> {
    let secrets = config.secret_files.iter().map(|path| secret_file(path).of("secret_file"));
    secrets.chain([data_folder(&config.data_dir).of("data_folder")]).collect()
}

/// Symbolic links are followed, as Kubernetes mounts each secret behind one.
fn secret_file(path: &Path) -> Verdict {
    let name = shown_path(path);
    match path.metadata() {
        Ok(metadata) => judge(&name, metadata.permissions().mode(), "600"),
        Err(error) => Verdict::unchecked(format!("{name}: {error}"), "put the file in place"),
    }
}

fn data_folder(path: &Path) -> Verdict {
    let name = path.to_string_lossy();
    match path.metadata() {
        Ok(metadata) if metadata.is_dir() => judge(&name, metadata.permissions().mode(), "700"),
        Ok(_) => Verdict::fail(format!("{name} is not a folder"), "point data_dir at a folder"),
        Err(error) if error.kind() == ErrorKind::NotFound => Verdict::unchecked(
            format!("{name} does not exist"),
            "none before the first start, which creates it; after that, check data_dir",
        ),
        Err(error) => Verdict::unchecked(format!("{name}: {error}"), "run doctor as the user that claimward runs as"),
    }
}

pub fn judge(name: &str, mode: u32, private_mode: &str) -> Verdict {
    let (detail, chmod) = (format!("{name} has mode {:04o}", mode & 0o7777), format!("chmod {private_mode} it"));
    if mode & 0o006 != 0 {
        Verdict::fail(format!("{detail}, which opens it to every user"), chmod)
    } else if mode & 0o060 != 0 {
        Verdict::warn(
            format!("{detail}, which opens it to its group"),
            format!("{chmod}, unless the group needs it, as with Kubernetes' fsGroup"),
        )
    } else {
        Verdict::ok(detail)
    }
}
