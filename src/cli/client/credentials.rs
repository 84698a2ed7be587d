//! Asking for a new user, and saving credentials, which the API hands out only once.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use clap::Args;
use serde_json::{Value, json};

use super::{
    Error,
    access::AccessFlags,
    cells::escape,
    input,
    output::{Output, note, warn},
    say,
    usage::checked,
};
use crate::{
    claims::UserKey,
    cli::files::{PRIVATE, sync_folder_of},
    model::parse_duration,
};

/// Enough for creds with the largest permissions.
const RESERVED_BYTES: usize = 128 * 1024;

#[derive(Args)]
pub struct UserOptions {
    /// How long the user is valid, such as 24h or 30d
    #[arg(long, value_name = "DURATION", requires = "out")]
    expires_in: Option<String>,
    /// The user's own public key. Then --out gets only the JWT
    #[arg(long, value_name = "KEY", requires = "out")]
    public_key: Option<String>,
    #[command(flatten)]
    pub access: AccessFlags,
}

impl UserOptions {
    pub fn request(&self, name: Option<&str>) -> Result<Value, Error> {
        checked("--expires-in", self.expires_in.as_deref().map(parse_duration).transpose())?;
        let key =
            checked("--public-key", self.public_key.as_ref().map(|key| key.trim().parse::<UserKey>()).transpose())?;
        let mut request = json!(self.access.fields()?);
        (request["name"], request["expires_in"], request["public_key"]) =
            (json!(name), json!(self.expires_in), json!(key));
        Ok(request)
    }

    /// The field of the answer that `--out` gets.
    pub fn saved_field(&self) -> &'static str {
        if self.public_key.is_some() { "jwt" } else { "creds" }
    }
}

/// Where a secret will go. A file is created before the request, and removed if no secret comes.
pub enum Destination {
    Stdout,
    File(Reserved),
}

impl Destination {
    pub fn reserve(path: &Path) -> Result<Self, Error> {
        if input::is_dash(path) {
            return Ok(Self::Stdout);
        }
        let reserved = Reserved::create(path);
        Ok(Self::File(
            reserved.map_err(|error| format!("cannot create {}: {error}; nothing was changed", shown(path)))?,
        ))
    }

    /// Saves the secret at a JSON pointer, and prints the rest of the answer.
    pub fn save(self, mut answer: Value, pointer: &str, summary: &str, output: Output) -> Result<(), Error> {
        // The cause becomes text, so that a closed pipe is not taken for a harmless `| head`: the credentials are lost.
        let lost = |error: Error| {
            Error::from(format!(
                "{summary}; but its credentials could not be saved: {error}. Issue new ones, and revoke these"
            ))
        };
        let secret = answer.pointer(pointer).and_then(Value::as_str).ok_or("the answer has no credentials")?.trim_end();
        match self {
            Self::Stdout if output.json => output.show(&answer, |_| Ok(())).map_err(lost),
            Self::Stdout => {
                say(secret).map_err(lost)?;
                warn(&answer);
                note(summary);
                Ok(())
            }
            Self::File(mut reserved) => {
                reserved.fill(secret).map_err(|error| lost(error.into()))?;
                let (parent, field) = pointer.rsplit_once('/').unwrap_or_default();
                // A JWT alone is no secret.
                if let Some(parent) =
                    answer.pointer_mut(parent).and_then(Value::as_object_mut).filter(|_| field != "jwt")
                {
                    parent.shift_remove(field);
                }
                output.show(&answer, |_| say(format!("{summary}\nWrote {}", shown(&reserved.path))))
            }
        }
    }
}

pub struct Reserved {
    path: PathBuf,
    file: File,
    filled: bool,
}

impl Reserved {
    fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create_new(true).mode(PRIVATE).open(path)?;
        let reserved = Self { path: path.to_owned(), file, filled: false };
        // Creating an empty file succeeds on a full disk, so take the space before the API issues the credentials.
        reserved.file.write_all_at(&vec![b'\n'; RESERVED_BYTES], 0)?;
        reserved.file.sync_all()?;
        sync_folder_of(path).map(|()| reserved)
    }

    fn fill(&mut self, secret: &str) -> io::Result<()> {
        self.file.write_all_at(secret.as_bytes(), 0)?;
        self.filled = true;
        self.file.set_len(secret.len() as u64 + 1)?;
        self.file.sync_all()
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        if !self.filled
            && let Err(error) = fs::remove_file(&self.path)
        {
            note(&format!("warning: cannot remove the unused {}: {error}", shown(&self.path)));
        }
    }
}

fn shown(path: &Path) -> String {
    escape(&path.to_string_lossy())
}
