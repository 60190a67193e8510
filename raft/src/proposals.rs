//! Group commit: the commands that arrive while one log entry is being committed share the next entry.

use std::time::Duration;

use openraft::impls::ProgressResponder;
use openraft::type_config::alias::LeaderIdOf;
use prost::bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use crate::{Batch, Error, Raft, ReplicaRole, StateMachine, Term, Types, to_error};

/// An entry ends with the command that crosses this size.
const ENTRY_BYTES: usize = 240 << 10;

/// Commands that are not urgent wait this long for other commands to share an entry with.
const LINGER: Duration = Duration::from_millis(2);

pub(crate) struct Proposal {
    pub is_urgent: bool,
    pub term: Term,
    pub command: Bytes,
    pub outcome: oneshot::Sender<Result<Bytes, Error>>,
}

pub(crate) fn not_leader() -> Error {
    to_error("it is no longer the leader")
}

/// Commits the queued proposals, one entry at a time, until the queue is closed.
pub(crate) async fn commit_all<S: StateMachine>(
    raft: Raft<S>,
    mut role: watch::Receiver<ReplicaRole>,
    mut queue: mpsc::UnboundedReceiver<Proposal>,
) {
    while let Some(first) = queue.recv().await {
        let term = first.term;
        let mut bytes = first.command.len();
        let mut is_urgent = first.is_urgent;
        let mut commands = vec![first.command];
        let mut waiting = vec![first.outcome];
        let due = Instant::now() + LINGER;
        while bytes < ENTRY_BYTES {
            let next = match queue.try_recv() {
                Err(_) if !is_urgent => timeout_at(due, queue.recv()).await.ok().flatten(),
                queued => queued.ok(),
            };
            let Some(next) = next else { break };
            is_urgent |= next.is_urgent;
            // A proposal of another term is dropped, which fails it.
            if next.term == term {
                bytes += next.command.len();
                commands.push(next.command);
                waiting.push(next.outcome);
            }
        }
        let committed = tokio::select! {
            biased;
            _ = role.wait_for(|role| *role != ReplicaRole::Leading(term)) => Err(not_leader()),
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
    raft.write(commands).with_leader(leader).responder(responder).await.map_err(to_error)?;
    Ok(applied.await.map_err(|_| not_leader())?.map_err(|_| not_leader())?.data)
}
