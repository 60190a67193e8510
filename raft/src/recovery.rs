//! Putting a state into a new store and taking it out of an old one, without a cluster.

use std::collections::BTreeSet;
use std::io;

use openraft::type_config::alias::{LeaderIdOf, LogIdOf, SnapshotMetaOf, VoteOf};
use openraft::{EntryPayload, Membership, StoredMembership};

use crate::log::{Log, PURGED, VOTE};
use crate::machine::Machine;
use crate::snapshot::{self, Shelf, Snapshot};
use crate::store::put_meta;
use crate::{History, Journal, StateMachine, Store, Types, codec};

impl Store {
    /// Makes an empty store that of a cluster whose only member is `id`, and whose state is `state`, with its journal.
    pub async fn seed<S: StateMachine>(&self, id: u64, state: &S) -> io::Result<()> {
        self.prepare::<S>().await?;
        History::new(self.clone()).write(Journal::take(state.journal())).await?;
        let leader_id = LeaderIdOf::<Types> { term: 1, node_id: id };
        let last = LogIdOf::<Types>::new(leader_id, 1);
        let membership = Membership::new_with_defaults(vec![BTreeSet::from([id])], []);
        let last_membership = StoredMembership::new(Some(last), membership);
        let meta = SnapshotMetaOf::<Types> { last_log_id: Some(last), last_membership };
        Shelf::new(self.clone()).put(&Snapshot { meta, snapshot: snapshot::export(state) }).await?;
        let vote = codec::Vote::from(VoteOf::<Types> { leader_id, committed: false });
        let positions = self.write(move |transaction| {
            put_meta(transaction, PURGED, &codec::LogId::from(last))?;
            put_meta(transaction, VOTE, &vote)
        });
        positions.await
    }

    /// The state after the whole log. That includes entries not known to be committed, since they may have been.
    /// All of its history is in its journal.
    pub async fn salvage<S: StateMachine>(&self) -> io::Result<S> {
        self.prepare::<S>().await?;
        let mut machine = Machine::<S>::load(self.clone(), usize::MAX)?;
        let next = machine.applied.last_log_id.map_or(0, |id| id.index + 1);
        for (index, entry) in (next..).zip(Log::new(self.clone())?.entries(next..u64::MAX, usize::MAX)?) {
            match entry.payload {
                _ if entry.log_id.index != index => {
                    return Err(io::Error::other(format!("its log lacks entry {index}")));
                }
                EntryPayload::Normal(commands) => drop(machine.run(&commands, false)?),
                _ => {}
            }
        }
        let (state, mut read) = (std::mem::take(&mut *machine.state.write().unwrap()), Vec::new());
        while let (Some(journal), rows) = (state.journal(), machine.history.page_after(&read)?)
            && let Some(last) = rows.last()
        {
            read = last.key.clone();
            journal.add(rows);
        }
        Ok(state)
    }
}
