//! What replicas say to each other. Field numbers are forever: during an upgrade two releases talk.

use prost::bytes::Bytes;
use prost::{Message, Oneof};

use crate::Row;
use crate::codec::{Entry, LogId, SnapshotMeta, Vote};

#[derive(Message)]
pub struct Request {
    /// A replica that has lost its store comes back under a new id, and must not answer for the old one.
    #[prost(uint64, tag = "1")]
    pub to: u64,
    #[prost(message, required, tag = "2")]
    pub vote: Vote,
    /// The entry before an append's first, or the sender's last.
    #[prost(message, optional, tag = "3")]
    pub position: Option<LogId>,
    #[prost(oneof = "Kind", tags = "4, 5, 6, 7, 8")]
    pub kind: Option<Kind>,
}

#[derive(Oneof)]
pub enum Kind {
    #[prost(message, tag = "4")]
    Append(Append),
    #[prost(message, tag = "5")]
    Ballot(Ballot),
    #[prost(message, tag = "6")]
    Snapshot(SnapshotPiece),
    /// To whom the leader hands over.
    #[prost(uint64, tag = "7")]
    Transfer(u64),
    /// It comes ahead of a snapshot.
    #[prost(message, tag = "8")]
    History(Rows),
}

#[derive(Message)]
pub struct Rows {
    #[prost(message, repeated, tag = "1")]
    pub rows: Vec<Row>,
}

#[derive(Message)]
pub struct Append {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
    #[prost(message, optional, tag = "2")]
    pub committed: Option<LogId>,
}

#[derive(Message)]
pub struct Ballot {
    #[prost(bool, tag = "1")]
    pub is_pre_vote: bool,
    #[prost(bool, tag = "2")]
    pub follows_transfer: bool,
}

#[derive(Message)]
pub struct SnapshotPiece {
    /// Counts from 0.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(bytes = "bytes", tag = "2")]
    pub chunk: Bytes,
    /// In the last piece, which has no chunk.
    #[prost(message, optional, tag = "3")]
    pub meta: Option<SnapshotMeta>,
}

#[derive(Message)]
pub struct Reply {
    #[prost(bool, tag = "1")]
    pub accepted: bool,
    /// The receiver's. An append that is not accepted and has none met a conflict.
    #[prost(message, optional, tag = "2")]
    pub vote: Option<Vote>,
    /// A voter's last entry.
    #[prost(message, optional, tag = "3")]
    pub position: Option<LogId>,
}
