//! The history: rows that commands produce and that never change, such as the audit trail.
//!
//! The rows are kept on disk, so that memory does not grow with them. The rows since the last snapshot are only in
//! memory, because a replay of the log produces them again. They therefore cost no write of their own, and need only
//! reach the disk before the next snapshot does.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use prost::Message;
use prost::bytes::Bytes;
use redb::ReadableTable;

use crate::RaftStore;
use crate::store::HISTORY;

/// Rows are written and sent in pages of this size, so that a log entry never waits long behind them.
const PAGE_ROWS: usize = 512;

#[derive(Clone, PartialEq, Message)]
pub struct Row {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

/// A buffer in which a state machine puts its new rows, for the replica to collect.
#[derive(Default)]
pub struct HistoryBuffer(Mutex<Vec<Row>>);

impl HistoryBuffer {
    pub fn add(&self, rows: impl IntoIterator<Item = Row>) {
        self.0.lock().unwrap().extend(rows);
    }

    pub fn take(journal: Option<&Self>) -> Vec<Row> {
        journal.map(|journal| std::mem::take(&mut *journal.0.lock().unwrap())).unwrap_or_default()
    }
}

/// Reads the rows on disk and those in memory as one ordered table.
#[derive(Clone)]
pub struct History {
    store: RaftStore,
    unflushed: Arc<Mutex<BTreeMap<Vec<u8>, Bytes>>>,
}

type KeyRange<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

fn take_from_end<T>(items: impl DoubleEndedIterator<Item = T>, backwards: bool, count: usize) -> Vec<T> {
    if backwards { items.rev().take(count).collect() } else { items.take(count).collect() }
}

impl History {
    pub(crate) fn new(store: RaftStore) -> Self {
        Self { store, unflushed: Arc::default() }
    }

    /// Returns up to `count` rows, from `last` down to `first`. `first` must not be above `last`.
    pub fn backwards(&self, first: &[u8], last: &[u8], count: usize) -> io::Result<Vec<Row>> {
        self.rows((Bound::Included(first), Bound::Included(last)), true, count)
    }

    /// Returns up to `count` rows, from `first` up to `last`. `first` must not be above `last`.
    pub fn forwards(&self, first: &[u8], last: &[u8], count: usize) -> io::Result<Vec<Row>> {
        self.rows((Bound::Included(first), Bound::Included(last)), false, count)
    }

    /// Returns the next page of rows after `key`. The page is empty at the end.
    pub fn page_after(&self, key: &[u8]) -> io::Result<Vec<Row>> {
        self.rows((Bound::Excluded(key), Bound::Unbounded), false, PAGE_ROWS)
    }

    fn rows(&self, keys: KeyRange, backwards: bool, count: usize) -> io::Result<Vec<Row>> {
        // Memory is read first. A row leaves memory only once it is on disk, so no row can be missed.
        let unflushed = self.unflushed.lock().unwrap();
        let in_memory = take_from_end(unflushed.range::<[u8], _>(keys), backwards, count);
        let mut found: BTreeMap<_, _> =
            in_memory.into_iter().map(|(key, value)| (key.clone(), value.clone())).collect();
        drop(unflushed);
        self.store.read(|transaction| {
            for row in take_from_end(transaction.open_table(HISTORY)?.range(keys)?, backwards, count) {
                let (key, value) = row?;
                found.insert(key.value().to_vec(), Bytes::copy_from_slice(value.value()));
            }
            Ok(())
        })?;
        Ok(take_from_end(found.into_iter().map(|(key, value)| Row { key, value }), backwards, count))
    }

    pub(crate) fn add(&self, rows: Vec<Row>) {
        self.unflushed.lock().unwrap().extend(rows.into_iter().map(|row| (row.key, row.value)));
    }

    pub(crate) async fn write(&self, rows: Vec<Row>) -> io::Result<()> {
        let write = self.store.write(move |transaction| {
            let mut table = transaction.open_table(HISTORY)?;
            for row in &rows {
                table.insert(&*row.key, &*row.value)?;
            }
            Ok(())
        });
        write.await
    }

    /// Moves the rows that are in memory to the disk.
    pub(crate) async fn flush(&self) -> io::Result<()> {
        let row = |(key, value): (&Vec<u8>, &Bytes)| Row { key: key.clone(), value: value.clone() };
        let rows: Vec<_> = self.unflushed.lock().unwrap().iter().map(row).collect();
        for page in rows.chunks(PAGE_ROWS) {
            self.write(page.to_vec()).await?;
            let mut unflushed = self.unflushed.lock().unwrap();
            for row in page {
                unflushed.remove(&row.key);
            }
        }
        Ok(())
    }
}
