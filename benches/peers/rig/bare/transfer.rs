//! Sends a file from one pod to another over NATS, which is all that connects replicas.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use async_nats::Client;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::READY;
use crate::Result;

const SUBJECT: &str = "bare-file";

/// Larger pieces are no faster.
const PIECE_BYTES: u64 = 256 * 1024;
const IN_FLIGHT: usize = 16;

/// Answers an offset with the piece that begins there.
pub async fn serve(client: Client, path: &Path) -> Result {
    let (file, mut requests) = (File::open(path)?, client.subscribe(SUBJECT).await?);
    let size = file.metadata()?.len();
    client.flush().await?;
    println!("{READY}");
    while let Some(request) = requests.next().await {
        let offset: u64 = str::from_utf8(&request.payload)?.parse()?;
        let mut piece = vec![0; PIECE_BYTES.min(size - offset) as usize];
        file.read_exact_at(&mut piece, offset)?;
        client.publish(request.reply.ok_or("a request has no inbox")?, piece.into()).await?;
    }
    Err("the connection has ended".into())
}

/// Returns when the file is on disk.
pub async fn fetch(client: &Client, size: u64, into: &Path) -> Result {
    let file = &File::create(into)?;
    let fetch = async |offset: u64| -> Result {
        let piece = client.request(SUBJECT, Bytes::from(offset.to_string())).await?.payload;
        Ok(file.write_all_at(&piece, offset)?)
    };
    stream::iter((0..size).step_by(PIECE_BYTES as usize)).map(Ok).try_for_each_concurrent(IN_FLIGHT, fetch).await?;
    Ok(file.sync_all()?)
}
