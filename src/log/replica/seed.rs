//! Creates the stream, and fills it from this replica's store.
//!
//! Nobody follows a stream before its seed is complete, so the store does not change meanwhile, and seeding can start
//! over at any point.

use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Obstacle, Replica, STREAM, Settings, Tape, commit::check_size, follow::header_of};
use crate::{
    log::random_id,
    model::{Change, Entry, Header, Place},
    nats::{Stream, StreamInfo},
    store::Cursor,
};

/// The key of the header in the stream's metadata.
pub(super) const HEADER: &str = "claimward";
const AT_ONCE: u32 = 64;

impl Replica {
    pub(super) async fn create_first(&self, stream: &Stream, place: &Place) -> Result<StreamInfo, Obstacle> {
        let others: Vec<_> = self.peers_in_touch().into_iter().map(|peer| peer.hello).collect();
        let replicas = self.settings.read().replicas;
        if !self.has_listened() {
            return Err(Obstacle::Unready("listening for other replicas".into()));
        }
        if !self.hello().may_create_log(&others, replicas) {
            let may_come = |place: &Place| place.is_empty() || place.following.is_none();
            let places = || others.iter().map(|other| &other.place).chain([place]);
            return Err(match places().all(may_come) && places().filter(|place| !place.is_empty()).count() <= 1 {
                true => Obstacle::Unready(format!("{} of {replicas} replicas are in touch", others.len() + 1)),
                false => Obstacle::Missing,
            });
        }
        self.create(stream, place).await?;
        stream.info().await?.ok_or(Obstacle::Missing)
    }

    /// Replaces whatever stream there is with one that this replica will seed, unless it is doing so already.
    pub async fn reseed(&self) -> Result<(), Obstacle> {
        let session = self.session().ok_or_else(|| Obstacle::Unreachable("not connected to NATS".into()))?;
        let stream = self.stream(session);
        match stream.info().await?.map(|info| header_of(&info)) {
            Some(Ok(header)) if self.store.place()?.is_seed_of(&header) && !self.hello().is_beyond_log => return Ok(()),
            Some(Err(Obstacle::Newer)) => return Err(Obstacle::Newer),
            Some(_) => stream.delete().await?,
            None => {}
        }
        // What was on its way from the old stream belongs to the seed.
        self.store.flush().await?;
        warn!("seeding the log again from this replica");
        self.create(&stream, &self.store.place()?).await?;
        self.state.send_modify(|state| {
            if state.is_stuck() {
                state.tape = Err(Obstacle::Unready("this replica is seeding it".into()));
            }
        });
        Ok(())
    }

    async fn create(&self, stream: &Stream, place: &Place) -> Result<(), Obstacle> {
        let (header, settings) =
            (Header::seeded_from(place, self.store.highest_number()?, random_id()), *self.settings.read());
        let config = json!({
            "name": STREAM,
            "description": "claimward's log. Do not purge or edit it.",
            "subjects": [Tape::subject(&header, ">")],
            "storage": "file",
            "num_replicas": settings.replicas,
            "max_msgs_per_subject": 1,
            "max_bytes": settings.max_bytes,
            "discard": "new",
            "duplicate_window": Stream::RIVALS_REFUSED_FOR.as_nanos() as u64,
            "metadata": {HEADER: json!(header).to_string()},
        });
        stream.create(config).await.map_err(|error| Obstacle::Unready(format!("its stream cannot be created: {error}")))
    }

    pub(super) async fn seed(&self, tape: &Tape) -> Result<(), Obstacle> {
        self.obstructed(Obstacle::Unready("this replica is seeding it".into()));
        let add = async |change: Change| {
            let id = match &change {
                Change::Audit { number: Some(number), .. } => number.to_string(),
                _ => random_id(),
            };
            let entry = Entry::new(id, change);
            check_size(tape, &entry, Tape::encode(&entry).len()).map_err(Obstacle::Unready)?;
            tape.add_once(&entry).await.map_err(|error| match error.is_full() {
                true => Obstacle::Unready(format!("the seed does not fit; raise replication.max_bytes ({error})")),
                false => error.into(),
            })
        };
        self.resize(tape).await?;
        add(Change::Begin).await?;
        let (mut cursor, mut entries) = (Cursor::default(), 0);
        loop {
            let (changes, next) = self.store.read_out(cursor, AT_ONCE).await?;
            if changes.is_empty() {
                break;
            }
            (cursor, entries) = (next, entries + changes.len());
            try_join_all(changes.into_iter().map(&add)).await?;
            self.state.send_modify(|state| state.progress_at = Instant::now());
        }
        add(Change::Open).await?;
        info!(entries, "seeded the log");
        Ok(())
    }

    /// Gives the stream the configured size and number of copies.
    pub async fn follow_settings(&self) -> Result<(), Obstacle> {
        let (tape, limits) = {
            let state = self.state.borrow();
            (state.current_since(None)?.clone(), state.limits)
        };
        let Settings { max_bytes, replicas, .. } = *self.settings.read();
        if limits == Some((max_bytes, replicas)) { Ok(()) } else { self.resize(&tape).await }
    }

    async fn resize(&self, tape: &Tape) -> Result<(), Obstacle> {
        let (info, settings) = (tape.stream.info().await?.ok_or(Obstacle::Missing)?, *self.settings.read());
        self.state.send_modify(|state| state.limits = info.limits());
        if info.limits() == Some((settings.max_bytes, settings.replicas)) {
            return Ok(());
        }
        let StreamInfo { mut config, bytes, .. } = info;
        // JetStream would drop the oldest entries to make it fit.
        if config["max_bytes"].as_u64() > Some(settings.max_bytes) && settings.max_bytes / 2 < bytes {
            return Err(Obstacle::Unready(format!(
                "it has {bytes} bytes, so replication.max_bytes must be twice that"
            )));
        }
        (config["max_bytes"], config["num_replicas"]) = (settings.max_bytes.into(), settings.replicas.into());
        Ok(tape.stream.update(config).await?)
    }
}
