//! The redb database, and its single writer. The changes that queue up during one fsync share the next fsync.

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use prost::Message;
use redb::{
    Database, DatabaseError, ReadTransaction, ReadableDatabase, ReadableTable, StorageError, TableDefinition,
    WriteTransaction,
};
use tokio::sync::{mpsc, oneshot};

use crate::StateMachine;

pub(crate) const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
pub(crate) const SNAPSHOT: TableDefinition<u64, &[u8]> = TableDefinition::new("snapshot");
pub(crate) const HISTORY: TableDefinition<&[u8], &[u8]> = TableDefinition::new("history");
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");

/// The cache can be small, because the state and the log's tail are in memory already.
const CACHE_BYTES: usize = 4 << 20;
const MAX_JOBS_PER_COMMIT: usize = 1024;

/// Either redb's error or our own.
pub(crate) type StoreError = Box<dyn std::error::Error + Send + Sync>;

type Change = Box<dyn FnOnce(&WriteTransaction) -> Result<(), StoreError> + Send>;
type OnDone = Box<dyn FnOnce(io::Result<()>) + Send>;

#[derive(Clone)]
pub struct RaftStore {
    jobs: mpsc::UnboundedSender<(Change, OnDone)>,
    disk: Arc<Disk>,
    /// This field must come after `jobs`, because the writer thread ends only once `jobs` has been dropped.
    _writer: Option<Arc<JoinOnDrop>>,
}

struct Disk {
    database: Database,
    /// After a failed fsync nobody knows what the disk holds, so nothing more is written.
    failure: OnceLock<String>,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            thread.join().ok();
        }
    }
}

impl RaftStore {
    /// Creates a store. A file that exists at `path` is emptied.
    pub fn create(path: &Path) -> io::Result<Self> {
        std::fs::File::create(path)?;
        Self::with_writer_thread(Database::builder().set_cache_size(CACHE_BYTES).create(path))
    }

    /// Opens a store, and verifies every page's checksum. Damage gives [`InvalidData`](io::ErrorKind::InvalidData).
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::with_writer_thread(
            Database::builder().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).open(path),
        )
    }

    fn with_writer_thread(opened: Result<Database, DatabaseError>) -> io::Result<Self> {
        let database = opened.map_err(|error| match error {
            DatabaseError::Storage(StorageError::Io(error)) if error.raw_os_error().is_some() => error,
            DatabaseError::Storage(damage) => {
                io::Error::new(io::ErrorKind::InvalidData, format!("it is corrupt ({damage})"))
            }
            other => io::Error::other(other),
        })?;
        let (jobs, mut queue) = mpsc::unbounded_channel();
        let disk = Arc::new(Disk { database, failure: OnceLock::new() });
        let writer_disk = disk.clone();
        let mut batch = Vec::new();
        let thread = thread::Builder::new().name("store".into()).spawn(move || {
            while queue.blocking_recv_many(&mut batch, MAX_JOBS_PER_COMMIT) > 0 {
                writer_disk.commit(&mut batch);
            }
        })?;
        Ok(Self { jobs, disk, _writer: Some(Arc::new(JoinOnDrop(Some(thread)))) })
    }

    /// Makes a store that uses no thread, for the simulation. Each commit begins after `latency`.
    pub fn without_thread(database: Database, latency: impl Fn() -> Duration + Send + 'static) -> Self {
        let (jobs, mut queue) = mpsc::unbounded_channel();
        let disk = Arc::new(Disk { database, failure: OnceLock::new() });
        let writer_disk = disk.clone();
        let mut batch = Vec::new();
        tokio::spawn(async move {
            while queue.recv_many(&mut batch, MAX_JOBS_PER_COMMIT).await > 0 {
                tokio::time::sleep(latency()).await;
                writer_disk.commit(&mut batch);
            }
        });
        Self { jobs, disk, _writer: None }
    }

    /// Creates the tables, and refuses a store in a format that this release cannot read.
    pub(crate) async fn prepare<S: StateMachine>(&self) -> io::Result<()> {
        let format = S::FORMAT;
        self.write(move |transaction| {
            let stored: Option<u32> = decode_meta(&transaction.open_table(META)?, "format")?;
            if let Some(stored) = stored.filter(|stored| *stored > format) {
                return Err(format!(
                    "it has format {stored} and this release reads up to {format}; run the newer release that wrote it"
                )
                .into());
            }
            if let Some(stored) = stored.filter(|stored| *stored < S::OLDEST_FORMAT) {
                return Err(format!(
                    "it has format {stored}, which no release ever wrote; start a new cloud in another --data-dir"
                )
                .into());
            }
            transaction.open_table(LOG)?;
            transaction.open_table(SNAPSHOT)?;
            transaction.open_table(HISTORY)?;
            put_meta(transaction, "format", &format)
        })
        .await
    }

    /// Returns the error after which the store stopped writing, if there was one.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.disk.failure.get().map(String::as_str)
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&ReadTransaction) -> Result<T, StoreError>) -> io::Result<T> {
        read(&self.disk.database.begin_read().map_err(io::Error::other)?).map_err(io::Error::other)
    }

    /// Queues a change, and calls `done` once it is on disk or has failed. Changes reach the disk in the order of these
    /// calls.
    pub(crate) fn submit(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), StoreError> + Send + 'static,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        if let Err(mpsc::error::SendError((_, done))) = self.jobs.send((Box::new(change), Box::new(done))) {
            done(Err(writer_gone()));
        }
    }

    /// Returns once the change is on disk.
    pub(crate) async fn write(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), StoreError> + Send + 'static,
    ) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        self.submit(change, |result| drop(done.send(result)));
        outcome.await.map_err(|_| writer_gone())?
    }
}

fn writer_gone() -> io::Error {
    io::Error::other("the store's writer has stopped")
}

impl Disk {
    fn commit(&self, jobs: &mut Vec<(Change, OnDone)>) {
        let (changes, waiting): (Vec<_>, Vec<_>) = jobs.drain(..).unzip();
        let commit = || -> Result<(), StoreError> {
            let transaction = self.database.begin_write()?;
            changes.into_iter().try_for_each(|change| change(&transaction))?;
            Ok(transaction.commit()?)
        };
        if self.failure.get().is_none()
            && let Err(error) = commit()
        {
            self.failure.get_or_init(|| error.to_string());
        }
        for done in waiting {
            match self.failure.get() {
                None => done(Ok(())),
                Some(cause) => done(Err(io::Error::other(cause.clone()))),
            }
        }
    }
}

pub(crate) fn get_meta<M: Message + Default>(
    transaction: &ReadTransaction,
    key: &str,
) -> Result<Option<M>, StoreError> {
    decode_meta(&transaction.open_table(META)?, key)
}

pub(crate) fn put_meta(transaction: &WriteTransaction, key: &str, value: &impl Message) -> Result<(), StoreError> {
    transaction.open_table(META)?.insert(key, value.encode_to_vec().as_slice())?;
    Ok(())
}

fn decode_meta<M: Message + Default>(
    table: &impl ReadableTable<&'static str, &'static [u8]>,
    key: &str,
) -> Result<Option<M>, StoreError> {
    Ok(table.get(key)?.map(|value| crate::decode(value.value())).transpose()?)
}
