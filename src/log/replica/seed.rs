//! Creates the stream, and fills it from this replica's store.
//!
//! Nobody follows a stream before its seed is complete, so the store does not change meanwhile, and seeding can start
//! over at any point.

use std::sync::Arc;

use async_nats::jetstream::stream::{Config, DiscardPolicy, StorageType};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    peers::Peers,
    progress::{Progress, Settings},
    stream::{HEADER, LogError, LogStream, STREAM, header_of, limits_of},
};
use crate::{
    log::ids::random_id,
    model::{Change, Entry, Header, LogPosition, NotedAudit},
    nats::{Stream, StreamInfo},
    store::{Cursor, Store},
};

const AT_ONCE: u32 = 64;

pub struct Seeder {
    pub(super) store: Store,
    pub(super) progress: Arc<Progress>,
    pub(super) peers: Arc<Peers>,
}

impl Seeder {
    pub(super) async fn create_first(&self, stream: &Stream, place: &LogPosition) -> Result<StreamInfo, LogError> {
        let others = self.peers.in_touch();
        let replicas = self.progress.settings.read().replicas;
        if !self.peers.table.borrow().has_listened(Instant::now()) {
            return Err(LogError::Unready("listening for other replicas".into()));
        }
        if !self.peers.hello().may_create_log(&others, replicas) {
            let may_come = |place: &LogPosition| place.is_empty() || place.following.is_none();
            let places = || others.iter().map(|other| &other.place).chain([place]);
            return Err(match places().all(may_come) && places().filter(|place| !place.is_empty()).count() <= 1 {
                true => LogError::Unready(format!("{} of {replicas} replicas are in touch", others.len() + 1)),
                false => LogError::Missing,
            });
        }
        let instances = others.iter().map(|other| &*other.instance).chain([&*self.peers.instance]).collect();
        self.create(stream, &Header::first(place, self.store.highest_number()?, instances)).await?;
        stream.info().await?.ok_or(LogError::Missing)
    }

    /// Replaces whatever stream there is with one that this replica will seed, unless it is doing so already.
    pub async fn reseed(&self) -> Result<(), LogError> {
        let session = self.progress.session().ok_or_else(|| LogError::Unreachable("not connected to NATS".into()))?;
        let stream = self.progress.stream(session);
        match stream.info().await?.map(|info| header_of(&info)) {
            Some(Ok(header))
                if self.store.log_position()?.is_source_of(&header) && !self.peers.hello().is_beyond_log =>
            {
                return Ok(());
            }
            Some(Err(LogError::Newer)) => return Err(LogError::Newer),
            Some(_) => stream.delete().await?,
            None => {}
        }
        // What was on its way from the old stream belongs to the seed.
        self.store.flush().await?;
        warn!("seeding the log again from this replica");
        let header = Header::filled_from(&self.store.log_position()?, self.store.highest_number()?, random_id());
        self.create(&stream, &header).await?;
        self.progress.state.send_modify(|state| {
            if state.is_stuck() {
                state.log = Err(LogError::Unready("this replica is seeding it".into()));
            }
        });
        Ok(())
    }

    async fn create(&self, stream: &Stream, header: &Header) -> Result<(), LogError> {
        let settings = *self.progress.settings.read();
        let config = Config {
            name: STREAM.into(),
            description: Some("claimward's log. Do not purge or edit it.".into()),
            subjects: vec![LogStream::subject(header, ">")],
            storage: StorageType::File,
            num_replicas: settings.replicas.into(),
            max_messages_per_subject: 1,
            max_bytes: settings.max_bytes.try_into().unwrap_or(i64::MAX),
            discard: DiscardPolicy::New,
            duplicate_window: Stream::DUPLICATE_WINDOW,
            metadata: [(HEADER.into(), json!(header).to_string())].into(),
            ..Config::default()
        };
        stream.create(config).await.map_err(|error| LogError::Unready(format!("its stream cannot be created: {error}")))
    }

    pub(super) async fn seed(&self, log: &LogStream) -> Result<(), LogError> {
        self.progress.stop(LogError::Unready("this replica is seeding it".into()));
        let add = async |entry: Entry| {
            log.check_size(&entry, log.encode(&entry).len()).map_err(LogError::Unready)?;
            log.add_once(&entry).await.map_err(|error| match error.is_full() {
                true => LogError::Unready(format!("the seed does not fit; raise replication.max_bytes ({error})")),
                false => error.into(),
            })
        };
        self.resize(log).await?;
        add(Entry::new(random_id(), Change::Begin)).await?;
        let (mut cursor, mut entries) = (Cursor::default(), 0);
        loop {
            let (changes, next) = self.store.export_page(cursor, AT_ONCE).await?;
            if changes.is_empty() {
                break;
            }
            (cursor, entries) = (next, entries + changes.len());
            let (mut page, mut trail) = (Vec::new(), Vec::new());
            for change in changes {
                match change {
                    Change::Audit { number: Some(number), entry } => {
                        trail.push(NotedAudit { id: number.to_string(), number: Some(number), entry })
                    }
                    change => page.push(Entry::new(random_id(), change)),
                }
            }
            try_join_all(page.into_iter().chain(log.pack(&trail)).map(&add)).await?;
            self.progress.state.send_modify(|state| state.advanced_at = Instant::now());
        }
        add(Entry::new(random_id(), Change::Open)).await?;
        info!(entries, "seeded the log");
        Ok(())
    }

    /// Marks the stream as one that earlier releases must leave alone.
    pub async fn raise_format(&self) -> Result<(), LogError> {
        let log = self.progress.state.borrow().current_since(None)?.clone();
        if log.header.format == Header::FORMAT {
            return Ok(());
        }
        let info = log.stream.info().await?.ok_or(LogError::Missing)?;
        let (header, mut config) = (header_of(&info)?, info.config);
        if header.format < Header::FORMAT {
            config.metadata.insert(HEADER.into(), json!(Header { format: Header::FORMAT, ..header }).to_string());
            log.stream.update(config).await?;
        }
        Ok(())
    }

    /// Gives the stream the configured size and number of copies.
    pub async fn follow_settings(&self) -> Result<(), LogError> {
        let (log, limits) = {
            let state = self.progress.state.borrow();
            (state.current_since(None)?.clone(), state.limits)
        };
        let Settings { max_bytes, replicas, .. } = *self.progress.settings.read();
        if limits == Some((max_bytes, replicas)) { Ok(()) } else { self.resize(&log).await }
    }

    async fn resize(&self, log: &LogStream) -> Result<(), LogError> {
        let (info, settings) = (log.stream.info().await?.ok_or(LogError::Missing)?, *self.progress.settings.read());
        self.progress.state.send_modify(|state| state.limits = limits_of(&info));
        if limits_of(&info) == Some((settings.max_bytes, settings.replicas)) {
            return Ok(());
        }
        let (mut config, bytes) = (info.config, info.state.bytes);
        // JetStream would drop the oldest entries to make it fit.
        if u64::try_from(config.max_bytes).ok() > Some(settings.max_bytes) && settings.max_bytes / 2 < bytes {
            return Err(LogError::Unready(format!(
                "it has {bytes} bytes, so replication.max_bytes must be twice that"
            )));
        }
        config.max_bytes = settings.max_bytes.try_into().unwrap_or(i64::MAX);
        config.num_replicas = settings.replicas.into();
        Ok(log.stream.update(config).await?)
    }
}
