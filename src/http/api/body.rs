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

use super::problem::malformed;
use crate::{
    claims::text::{self, Secret},
    model::{Code, Failure},
};

const MAX_BYTES: usize = 2 * 1024 * 1024;

/// A refused body is read this far all the same, so that its sender gets the answer and not a broken pipe.
const MAX_DISCARDED_BYTES: usize = 16 * 1024 * 1024;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Well below serde_json's 128: a stored record nests the body deeper, and must still be readable.
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 100_000;

/// A body this small is not charged to the budget, so that large ones cannot keep out a revocation.
const MAX_UNCHARGED_BYTES: usize = 64 * 1024;

/// The bytes that large bodies share.
#[derive(Clone)]
pub struct MemoryBudget {
    free: Arc<Semaphore>,
    size: usize,
}

/// One body's part of a budget. Dropping it gives the bytes back.
#[derive(Default)]
pub struct Reservation(Option<OwnedSemaphorePermit>);

impl MemoryBudget {
    pub fn new(size: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(size)), size }
    }

    /// Only bytes that have arrived are charged, so a caller cannot use up the budget with a large `Content-Length`.
    pub async fn receive(&self, mut body: Body) -> Result<(Secret, Reservation), Failure> {
        let (mut kept, mut seen) = (Ok((Zeroizing::new(Vec::new()), Reservation::default())), 0);
        let read = async {
            while let Some(frame) = body.frame().await.filter(|_| seen <= MAX_DISCARDED_BYTES) {
                let data = frame.map_err(|_| malformed("the body was cut off"))?.into_data().unwrap_or_default();
                seen += data.len();
                if seen > MAX_BYTES {
                    kept = Err(Failure::new(Code::TooLarge, "a body may have 2 MiB, and a JWT 1 MiB"));
                } else if let Ok((bytes, reservation)) = &mut kept {
                    match self.reserve(reservation, seen) {
                        Ok(()) => bytes.extend_from_slice(&data),
                        Err(failure) => kept = Err(failure),
                    }
                }
            }
            Ok::<_, Failure>(())
        };
        let outcome = timeout(TIMEOUT, read).await;
        let (bytes, mut reservation) = kept?;
        outcome.map_err(|_| Failure::new(Code::RequestTimeout, "the body did not arrive within 30 s"))??;
        let text = text::decode(&bytes)?;
        // A parsed value takes far more memory than its text, which can be the two bytes `0,`.
        self.reserve(&mut reservation, seen + count_values(&text)? * size_of::<Value>())?;
        Ok((text, reservation))
    }

    /// Charges an answer to the budget until its caller has read it.
    pub async fn send(&self, response: Response) -> Result<Response, Failure> {
        let mut reservation = Reservation::default();
        self.reserve(&mut reservation, response.body().size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        if reservation.0.is_none() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.collect().await.map_err(|error| Failure::new(Code::Overloaded, error.to_string()))?;
        Ok(Response::from_parts(
            head,
            Bytes::from_owner(Unread { bytes: body.to_bytes(), _reservation: reservation }).into(),
        ))
    }

    fn reserve(&self, reservation: &mut Reservation, bytes: usize) -> Result<(), Failure> {
        if bytes <= MAX_UNCHARGED_BYTES {
            return Ok(());
        }
        let missing = bytes.min(self.size).saturating_sub(reservation.0.as_ref().map_or(0, |held| held.num_permits()));
        let more = self.free.clone().try_acquire_many_owned(missing.try_into().unwrap_or(u32::MAX));
        let more =
            more.map_err(|_| Failure::new(Code::Overloaded, "too many large bodies are under way; try again"))?;
        match &mut reservation.0 {
            Some(held) => held.merge(more),
            none => *none = Some(more),
        }
        Ok(())
    }
}

struct Unread {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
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
