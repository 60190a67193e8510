//! Group commit: commands that arrive while one entry is being committed share the next.

use std::time::Duration;

use openraft::impls::ProgressResponder;
use openraft::type_config::alias::LeaderIdOf;
use prost::bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use crate::{Batch, Error, Raft, Standing, StateMachine, Term, Types, failed};

/// An entry ends with the command that crosses this.
const ENTRY_BYTES: usize = 240 << 10;

/// How long unhurried commands wait for others to share an entry with.
const LINGER: Duration = Duration::from_millis(2);

pub(crate) struct Proposal {
    pub is_urgent: bool,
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
        let (mut bytes, mut is_urgent, due) = (commands[0].len(), first.is_urgent, Instant::now() + LINGER);
        while bytes < ENTRY_BYTES {
            let next = match queue.try_recv() {
                Err(_) if !is_urgent => timeout_at(due, queue.recv()).await.ok().flatten(),
                queued => queued.ok(),
            };
            let Some(next) = next else { break };
            is_urgent |= next.is_urgent;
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
