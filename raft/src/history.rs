//! Rows that commands leave behind and that never change. They are kept on disk, so that memory does not grow with them.
//!
//! Those since the last snapshot are in memory, and a replay of the log makes them again. So they cost no write of their
//! own, and need only reach the disk before the next snapshot does.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use prost::Message;
use prost::bytes::Bytes;
use redb::ReadableTable;

use crate::Store;
use crate::store::{Failure, HISTORY};

/// Few enough that a log entry never waits long behind them.
const PAGE_ROWS: usize = 512;

#[derive(Clone, PartialEq, Message)]
pub struct Row {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

/// Where a state machine puts its rows, for the replica to collect.
#[derive(Default)]
pub struct Journal(Mutex<Vec<Row>>);

impl Journal {
    pub fn add(&self, rows: impl IntoIterator<Item = Row>) {
        self.0.lock().unwrap().extend(rows);
    }

    pub fn take(journal: Option<&Self>) -> Vec<Row> {
        journal.map(|journal| std::mem::take(&mut *journal.0.lock().unwrap())).unwrap_or_default()
    }
}

#[derive(Clone)]
pub struct History {
    store: Store,
    recent: Arc<Mutex<BTreeMap<Vec<u8>, Bytes>>>,
}

type Keys<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

fn from_one_end<T>(items: impl DoubleEndedIterator<Item = T>, backwards: bool, count: usize) -> Vec<T> {
    if backwards { items.rev().take(count).collect() } else { items.take(count).collect() }
}

impl History {
    pub(crate) fn new(store: Store) -> Self {
        Self { store, recent: Arc::default() }
    }

    /// Up to `count` rows from `last` down to `first`, which must not be above it.
    pub fn backwards(&self, first: &[u8], last: &[u8], count: usize) -> io::Result<Vec<Row>> {
        self.rows((Bound::Included(first), Bound::Included(last)), true, count)
    }

    /// Up to `count` rows from `first` up to `last`, which must not be below it.
    pub fn forwards(&self, first: &[u8], last: &[u8], count: usize) -> io::Result<Vec<Row>> {
        self.rows((Bound::Included(first), Bound::Included(last)), false, count)
    }

    /// Some of the rows that follow `key`, or none at the end.
    pub fn page_after(&self, key: &[u8]) -> io::Result<Vec<Row>> {
        self.rows((Bound::Excluded(key), Bound::Unbounded), false, PAGE_ROWS)
    }

    fn rows(&self, keys: Keys, backwards: bool, count: usize) -> io::Result<Vec<Row>> {
        // Memory first: a row leaves it only once it is on disk.
        let recent = self.recent.lock().unwrap();
        let in_memory = from_one_end(recent.range::<[u8], _>(keys), backwards, count);
        let mut found: BTreeMap<_, _> =
            in_memory.into_iter().map(|(key, value)| (key.clone(), value.clone())).collect();
        drop(recent);
        self.store.read(|transaction| {
            for row in from_one_end(transaction.open_table(HISTORY)?.range(keys)?, backwards, count) {
                let (key, value) = row?;
                found.insert(key.value().to_vec(), Bytes::copy_from_slice(value.value()));
            }
            Ok(())
        })?;
        Ok(from_one_end(found.into_iter().map(|(key, value)| Row { key, value }), backwards, count))
    }

    pub(crate) fn add(&self, rows: Vec<Row>) {
        self.recent.lock().unwrap().extend(rows.into_iter().map(|row| (row.key, row.value)));
    }

    pub(crate) async fn write(&self, rows: Vec<Row>) -> io::Result<()> {
        let write = self.store.write(move |transaction| {
            let mut table = transaction.open_table(HISTORY)?;
            rows.iter().try_for_each(|row| Ok::<_, Failure>(table.insert(&*row.key, &*row.value).map(drop)?))
        });
        write.await
    }

    pub(crate) async fn flush(&self) -> io::Result<()> {
        let row = |(key, value): (&Vec<u8>, &Bytes)| Row { key: key.clone(), value: value.clone() };
        let rows: Vec<_> = self.recent.lock().unwrap().iter().map(row).collect();
        for page in rows.chunks(PAGE_ROWS) {
            self.write(page.to_vec()).await?;
            let mut recent = self.recent.lock().unwrap();
            page.iter().for_each(|row| drop(recent.remove(&row.key)));
        }
        Ok(())
    }
}
