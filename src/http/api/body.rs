//! Bounds the memory that requests' and answers' bodies take, each alone and all together.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, HttpBody},
    response::Response,
};
use bytes::Bytes;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use zeroize::Zeroizing;

use super::call::malformed;
use crate::{
    claims::text::{self, Secret},
    model::{Code, Failure},
};

const MAX_BYTES: usize = 2 * 1024 * 1024;

/// A refused body is read this far all the same, so that its sender gets the answer and not a broken pipe.
const MAX_DISCARDED_BYTES: usize = 16 * 1024 * 1024;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Well below the parser's 128, since a record wraps what it holds and has to be read again.
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 100_000;

/// A body this small needs no room, so that large ones cannot keep out a revocation.
const SMALL: usize = 64 * 1024;

/// Permissions are kept in records that are listed by the thousand, and are sent with every login.
const MAX_PERMISSIONS_BYTES: usize = 64 * 1024;

/// The bytes that large bodies share.
#[derive(Clone)]
pub struct Room {
    free: Arc<Semaphore>,
    size: usize,
}

/// One body's share of a room, until it is dropped.
#[derive(Default)]
pub struct Share(Option<OwnedSemaphorePermit>);

impl Room {
    pub fn of(size: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(size)), size }
    }

    /// Only bytes that have arrived count, so announcing a large body takes nothing from others.
    pub async fn receive(&self, mut body: Body) -> Result<(Secret, Share), Failure> {
        let (mut kept, mut seen) = (Ok((Zeroizing::new(Vec::new()), Share::default())), 0);
        let read = async {
            while let Some(frame) = body.frame().await.filter(|_| seen <= MAX_DISCARDED_BYTES) {
                let data = frame.map_err(|_| malformed("the body was cut off"))?.into_data().unwrap_or_default();
                seen += data.len();
                if seen > MAX_BYTES {
                    kept = Err(Failure::new(Code::TooLarge, "a body may have 2 MiB, and a JWT 1 MiB"));
                } else if let Ok((bytes, share)) = &mut kept {
                    match self.grow(share, seen) {
                        Ok(()) => bytes.extend_from_slice(&data),
                        Err(failure) => kept = Err(failure),
                    }
                }
            }
            Ok::<_, Failure>(())
        };
        let outcome = timeout(TIMEOUT, read).await;
        let (bytes, mut share) = kept?;
        outcome.map_err(|_| Failure::new(Code::RequestTimeout, "the body did not arrive within 30 s"))??;
        let text = text::decode(&bytes)?;
        // Once parsed, the two bytes of `0,` take as much as any other value.
        self.grow(&mut share, seen + count_values(&text)? * size_of::<Value>())?;
        Ok((text, share))
    }

    /// Makes an answer take room until its caller has read it.
    pub async fn send(&self, response: Response) -> Result<Response, Failure> {
        let mut share = Share::default();
        self.grow(&mut share, response.body().size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        if share.0.is_none() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.collect().await.map_err(|error| Failure::new(Code::Overloaded, error.to_string()))?;
        Ok(Response::from_parts(head, Bytes::from_owner(Unread { bytes: body.to_bytes(), _share: share }).into()))
    }

    fn grow(&self, share: &mut Share, bytes: usize) -> Result<(), Failure> {
        if bytes <= SMALL {
            return Ok(());
        }
        let missing = bytes.min(self.size).saturating_sub(share.0.as_ref().map_or(0, |held| held.num_permits()));
        let more = self.free.clone().try_acquire_many_owned(missing.try_into().unwrap_or(u32::MAX));
        let more =
            more.map_err(|_| Failure::new(Code::Overloaded, "too many large bodies are under way; try again"))?;
        match &mut share.0 {
            Some(held) => held.merge(more),
            none => *none = Some(more),
        }
        Ok(())
    }
}

struct Unread {
    bytes: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn check_permissions_size(permissions: &Value) -> Result<(), Failure> {
    if permissions.to_string().len() <= MAX_PERMISSIONS_BYTES {
        return Ok(());
    }
    Err(Failure::new(Code::TooLarge, "permissions may have 64 KiB; use wildcards"))
}

/// Measures a JSON object without building it. Whether it is well-formed is the parser's question.
fn count_values(text: &str) -> Result<usize, Failure> {
    if !text.trim_start().starts_with('{') {
        return Ok(0);
    }
    let (mut values, mut depth, mut in_string, mut bytes) = (0, 0_usize, false, text.bytes());
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'{' | b'[', false) => (values, depth) = (values + 1, depth + 1),
            (b'}' | b']', false) => depth = depth.saturating_sub(1),
            (b',', false) => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(malformed(format!("a body may be nested {MAX_DEPTH} deep")));
        }
    }
    if values > MAX_VALUES {
        return Err(Failure::new(Code::TooLarge, format!("a body may have {MAX_VALUES} values")));
    }
    Ok(values)
}
