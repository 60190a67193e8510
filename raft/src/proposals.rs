//! Group commit: commands that arrive while one entry is being committed share the next.

use openraft::impls::ProgressResponder;
use openraft::type_config::alias::LeaderIdOf;
use prost::bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};

use crate::{Batch, Error, Raft, Standing, StateMachine, Term, Types, failed};

/// An entry ends with the command that crosses this.
const ENTRY_BYTES: usize = 240 << 10;

pub(crate) struct Proposal {
    pub term: Term,
    pub command: Bytes,
    pub outcome: oneshot::Sender<Result<Bytes, Error>>,
}

pub(crate) fn deposed() -> Error {
    failed("it is no longer the leader")
}

pub(crate) async fn commit_all<S: StateMachine>(
    raft: Raft<S>,
    mut standing: watch::Receiver<Standing>,
    mut queue: mpsc::UnboundedReceiver<Proposal>,
) {
    while let Some(first) = queue.recv().await {
        let (term, mut commands, mut waiting) = (first.term, vec![first.command], vec![first.outcome]);
        let mut bytes = commands[0].len();
        while bytes < ENTRY_BYTES
            && let Ok(next) = queue.try_recv()
        {
            if next.term == term {
                bytes += next.command.len();
                commands.push(next.command);
                waiting.push(next.outcome);
            }
        }
        let committed = tokio::select! {
            biased;
            _ = standing.wait_for(|standing| *standing != Standing::Leading(term)) => Err(deposed()),
            committed = commit(&raft, term, Batch(commands)) => committed,
        };
        for (position, outcome) in waiting.into_iter().enumerate() {
            outcome.send(committed.as_ref().map(|outcomes| outcomes.0[position].clone()).map_err(Error::clone)).ok();
        }
    }
}

async fn commit<S: StateMachine>(raft: &Raft<S>, Term(term): Term, commands: Batch) -> Result<Batch, Error> {
    let (responder, applied) = ProgressResponder::complete_only();
    let leader = LeaderIdOf::<Types> { term, node_id: *raft.node_id() };
    raft.write(commands).with_leader(leader).responder(responder).await.map_err(failed)?;
    Ok(applied.await.map_err(|_| deposed())?.map_err(|_| deposed())?.data)
}
