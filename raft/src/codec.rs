//! Converts openraft's types to protobuf messages of our own, so that the stored format does not follow the library's.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use openraft::type_config::alias::{EntryOf, LeaderIdOf, LogIdOf, SnapshotMetaOf, VoteOf};
use openraft::{BasicNode, EntryPayload};
use prost::Message;
use prost::bytes::Bytes;

use crate::{Batch, Types};

#[derive(Clone, Copy, Message)]
pub struct LogId {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(uint64, tag = "2")]
    leader: u64,
    #[prost(uint64, tag = "3")]
    index: u64,
}

impl From<LogIdOf<Types>> for LogId {
    fn from(id: LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<LogId> for LogIdOf<Types> {
    fn from(id: LogId) -> Self {
        Self::new(LeaderIdOf::<Types> { term: id.term, node_id: id.leader }, id.index)
    }
}

#[derive(Message)]
pub struct Vote {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(uint64, tag = "2")]
    candidate: u64,
    #[prost(bool, tag = "3")]
    committed: bool,
}

impl From<VoteOf<Types>> for Vote {
    fn from(vote: VoteOf<Types>) -> Self {
        Self { term: vote.leader_id.term, candidate: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<Vote> for VoteOf<Types> {
    fn from(vote: Vote) -> Self {
        Self { leader_id: LeaderIdOf::<Types> { term: vote.term, node_id: vote.candidate }, committed: vote.committed }
    }
}

#[derive(Clone, Message)]
struct Voters {
    #[prost(uint64, repeated, tag = "1")]
    ids: Vec<u64>,
}

#[derive(Clone, Message)]
struct Membership {
    /// There are two sets of voters during a change of membership, and otherwise one.
    #[prost(message, repeated, tag = "1")]
    configs: Vec<Voters>,
    #[prost(btree_map = "uint64, string", tag = "2")]
    addresses: BTreeMap<u64, String>,
}

impl From<&openraft::Membership<u64, BasicNode>> for Membership {
    fn from(membership: &openraft::Membership<u64, BasicNode>) -> Self {
        let voters = |ids: &BTreeSet<u64>| Voters { ids: ids.iter().copied().collect() };
        Self {
            configs: membership.get_joint_config().iter().map(voters).collect(),
            addresses: membership.nodes().map(|(id, node)| (*id, node.addr.clone())).collect(),
        }
    }
}

impl TryFrom<Membership> for openraft::Membership<u64, BasicNode> {
    type Error = io::Error;

    fn try_from(stored: Membership) -> io::Result<Self> {
        if stored.configs.is_empty() {
            return Ok(Self::default());
        }
        let configs = stored.configs.into_iter().map(|voters| voters.ids.into_iter().collect()).collect();
        let nodes: BTreeMap<_, _> = stored.addresses.into_iter().map(|(id, addr)| (id, BasicNode { addr })).collect();
        Self::new(configs, nodes).map_err(io::Error::other)
    }
}

/// A log entry. A new leader's blank entry has neither commands nor a membership.
#[derive(Message)]
pub struct Entry {
    #[prost(message, required, tag = "1")]
    id: LogId,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    commands: Vec<Bytes>,
    #[prost(message, optional, tag = "3")]
    membership: Option<Membership>,
    /// The last entry that was known to be committed when this entry was written. It is stored, but never sent.
    #[prost(message, optional, tag = "4")]
    pub committed: Option<LogId>,
}

impl Entry {
    pub fn id(&self) -> LogIdOf<Types> {
        self.id.into()
    }

    pub fn into_raft(self) -> io::Result<EntryOf<Types>> {
        let payload = match self.membership {
            Some(membership) => EntryPayload::Membership(membership.try_into()?),
            None if self.commands.is_empty() => EntryPayload::Blank,
            None => EntryPayload::Normal(Batch(self.commands)),
        };
        Ok(openraft::Entry { log_id: self.id.into(), payload })
    }
}

impl From<EntryOf<Types>> for Entry {
    fn from(entry: EntryOf<Types>) -> Self {
        let (commands, membership) = match entry.payload {
            EntryPayload::Blank => (Vec::new(), None),
            EntryPayload::Normal(Batch(commands)) => (commands, None),
            EntryPayload::Membership(membership) => (Vec::new(), Some((&membership).into())),
        };
        Self { id: entry.log_id.into(), commands, membership, committed: None }
    }
}

#[derive(Message)]
pub struct SnapshotMeta {
    #[prost(message, optional, tag = "1")]
    last: Option<LogId>,
    #[prost(message, optional, tag = "2")]
    membership_id: Option<LogId>,
    #[prost(message, required, tag = "3")]
    membership: Membership,
}

impl From<&SnapshotMetaOf<Types>> for SnapshotMeta {
    fn from(meta: &SnapshotMetaOf<Types>) -> Self {
        Self {
            last: meta.last_log_id.map(Into::into),
            membership_id: meta.last_membership.log_id().map(Into::into),
            membership: meta.last_membership.membership().into(),
        }
    }
}

impl TryFrom<SnapshotMeta> for SnapshotMetaOf<Types> {
    type Error = io::Error;

    fn try_from(meta: SnapshotMeta) -> io::Result<Self> {
        let membership =
            openraft::StoredMembership::new(meta.membership_id.map(Into::into), meta.membership.try_into()?);
        Ok(Self { last_log_id: meta.last.map(Into::into), last_membership: membership })
    }
}
