//! Writes a state into a new store, and reads the state out of an old store, without running Raft.
//!
//! Founding a cloud, restoring a backup and recovering from a lost quorum all work this way.

use std::collections::BTreeSet;
use std::io;

use openraft::type_config::alias::{LeaderIdOf, LogIdOf, SnapshotMetaOf, VoteOf};
use openraft::{EntryPayload, Membership, StoredMembership};

use crate::log::{Log, PURGED, VOTE};
use crate::machine::Machine;
use crate::snapshot::{self, Snapshot, SnapshotStore};
use crate::store::put_meta;
use crate::{History, HistoryBuffer, RaftStore, StateMachine, Types, codec};

impl RaftStore {
    /// Fills an empty store with `state` and its journal, and makes `id` the only member.
    pub async fn initialize<S: StateMachine>(&self, id: u64, state: &S) -> io::Result<()> {
        self.prepare::<S>().await?;
        History::new(self.clone()).write(HistoryBuffer::take(state.journal())).await?;
        let leader_id = LeaderIdOf::<Types> { term: 1, node_id: id };
        let last = LogIdOf::<Types>::new(leader_id, 1);
        let membership = Membership::new_with_defaults(vec![BTreeSet::from([id])], []);
        let last_membership = StoredMembership::new(Some(last), membership);
        let meta = SnapshotMetaOf::<Types> { last_log_id: Some(last), last_membership };
        SnapshotStore::new(self.clone()).put(&Snapshot { meta, snapshot: snapshot::export(state) }).await?;
        let vote = codec::Vote::from(VoteOf::<Types> { leader_id, committed: false });
        let positions = self.write(move |transaction| {
            put_meta(transaction, PURGED, &codec::LogId::from(last))?;
            put_meta(transaction, VOTE, &vote)
        });
        positions.await
    }

    /// Returns the state after the whole log, with all of its history in its journal.
    ///
    /// Entries that are not known to be committed are applied too, because they may have been committed.
    pub async fn recover_state<S: StateMachine>(&self) -> io::Result<S> {
        self.prepare::<S>().await?;
        let mut machine = Machine::<S>::load(self.clone(), usize::MAX)?;
        let next = machine.applied.last_log_id.map_or(0, |id| id.index + 1);
        for (index, entry) in (next..).zip(Log::new(self.clone())?.entries(next..u64::MAX, usize::MAX)?) {
            if entry.log_id.index != index {
                return Err(io::Error::other(format!("its log lacks entry {index}")));
            }
            if let EntryPayload::Normal(commands) = entry.payload {
                machine.apply_batch(&commands, false)?;
            }
        }
        let state = std::mem::take(&mut *machine.state.write().unwrap());
        let mut last_key = Vec::new();
        loop {
            let rows = machine.history.page_after(&last_key)?;
            let Some(journal) = state.journal() else { break };
            let Some(last) = rows.last() else { break };
            last_key = last.key.clone();
            journal.add(rows);
        }
        Ok(state)
    }
}
