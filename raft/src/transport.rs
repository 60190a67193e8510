//! Carries Raft's messages over any [`Transport`], at both ends.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, stream_append_sequential, v2::RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{LogIdOf, VoteOf};
use openraft::{BasicNode, OptionalSend};
use prost::Message;
use prost::bytes::Bytes;

use crate::codec::Entry;
use crate::snapshot::{Chunks, Snapshot};
use crate::wire::{Append, Ballot, Kind, Reply, Request, Rows, SnapshotPiece};
use crate::{Error, History, Replica, StateMachine, Types, failed};

/// For an exchange that may carry a MiB and wait for an fsync. openraft bounds heartbeats and votes more tightly.
const PATIENCE: Duration = Duration::from_secs(5);

/// How long word of a commit waits for the next entry to carry it. Nobody reads from a follower.
const COMMIT_LINGER: Duration = Duration::from_millis(20);

pub trait Transport: Send + Sync + 'static {
    fn open(&self, to: u64) -> BoxFuture<'_, io::Result<Box<dyn Line>>>;
}

/// Leads to one [`Inbound`] of another replica. It is dropped after a failure, or in mid-exchange.
pub trait Line: Send + Sync {
    fn exchange(&mut self, request: Bytes) -> BoxFuture<'_, io::Result<Bytes>>;
}

pub(crate) struct Network(pub Arc<dyn Transport>, pub History);

impl RaftNetworkFactory<Types> for Network {
    type Network = Outbound;

    async fn new_client(&mut self, to: u64, _: &BasicNode) -> Outbound {
        Outbound { transport: self.0.clone(), history: self.1.clone(), to, line: None }
    }
}

pub(crate) struct Outbound {
    transport: Arc<dyn Transport>,
    history: History,
    to: u64,
    line: Option<Box<dyn Line>>,
}

impl Outbound {
    async fn ask(
        &mut self,
        (vote, position): (VoteOf<Types>, Option<LogIdOf<Types>>),
        kind: Kind,
        patience: Duration,
    ) -> Result<Reply, Unreachable<Types>> {
        let request = Request { to: self.to, vote: vote.into(), position: position.map(Into::into), kind: Some(kind) };
        let exchange = async {
            let mut line = match self.line.take() {
                Some(line) => line,
                None => self.transport.open(self.to).await?,
            };
            let reply = line.exchange(request.encode_to_vec().into()).await?;
            self.line = Some(line);
            Reply::decode(reply).map_err(io::Error::other)
        };
        let outcome = tokio::time::timeout(patience, exchange).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|error| Unreachable::new(&error))
    }

    async fn poll(
        &mut self,
        rpc: VoteRequest<Types>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let ballot = Kind::Ballot(Ballot { is_pre_vote, follows_transfer: rpc.leadership_transfer });
        let reply = self.ask((rpc.vote, rpc.last_log_id), ballot, PATIENCE).await?;
        let vote: VoteOf<Types> = reply.vote.unwrap_or_default().into();
        Ok(VoteResponse::new(vote, reply.position.map(Into::into), reply.accepted))
    }
}

impl RaftNetworkV2<Types> for Outbound {
    type SnapshotData = Chunks;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let entries = rpc.entries.into_iter().map(Into::into).collect();
        let append = Kind::Append(Append { entries, committed: rpc.leader_commit.map(Into::into) });
        Ok(match self.ask((rpc.vote, rpc.prev_log_id), append, PATIENCE).await? {
            Reply { accepted: true, .. } => AppendEntriesResponse::Success,
            Reply { vote: Some(higher), .. } => AppendEntriesResponse::HigherVote(higher.into()),
            Reply { vote: None, .. } => AppendEntriesResponse::Conflict,
        })
    }

    /// A request without entries is left out if another follows soon, whose answer then acknowledges both.
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        option: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<StreamAppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + OptionalSend + Unpin + 'static,
    {
        let needed = stream::unfold(requests.fuse(), |mut requests| async {
            let mut request = requests.next().await?;
            while request.entries.is_empty()
                && let Ok(Some(next)) = tokio::time::timeout(COMMIT_LINGER, requests.next()).await
            {
                request = next;
            }
            Some((request, requests))
        });
        stream_append_sequential(self, needed.boxed(), option)
    }

    async fn vote(&mut self, rpc: VoteRequest<Types>, _: RPCOption) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.poll(rpc, false).await
    }

    async fn pre_vote(
        &mut self,
        rpc: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.poll(rpc, true).await
    }

    async fn transfer_leader(
        &mut self,
        rpc: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let from = (*rpc.from_leader(), rpc.last_log_id().copied());
        match self.ask(from, Kind::Transfer(*rpc.to_node_id()), PATIENCE).await?.accepted {
            true => Ok(Ok(())),
            false => Err(Unreachable::new(&io::Error::other("it is not ready to lead")).into()),
        }
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + OptionalSend + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let send = async {
            // Rows that are newer than the snapshot do no harm: they are committed, and would be made again alike.
            let mut sent = Vec::new();
            loop {
                let rows = self.history.page_after(&sent).map_err(|error| Unreachable::new(&error))?;
                let Some(last) = rows.last() else { break };
                sent = last.key.clone();
                self.ask((vote, None), Kind::History(Rows { rows }), PATIENCE).await?;
            }
            let count = snapshot.snapshot.len() as u64;
            for (number, chunk) in (0..).zip(snapshot.snapshot) {
                self.ask((vote, None), Kind::Snapshot(SnapshotPiece { number, chunk, meta: None }), PATIENCE).await?;
            }
            let last = SnapshotPiece { number: count, chunk: Bytes::new(), meta: Some((&snapshot.meta).into()) };
            let reply = self.ask((vote, None), Kind::Snapshot(last), option.hard_ttl()).await?;
            Ok(SnapshotResponse { vote: reply.vote.unwrap_or_default().into() })
        };
        tokio::select! {
            sent = send => sent,
            closed = cancel => Err(closed.into()),
        }
    }
}

/// The far end of one [`Line`]. It gathers the pieces of a snapshot, which go when it does.
#[derive(Default)]
pub struct Inbound(Chunks);

impl Inbound {
    pub async fn answer<S: StateMachine>(&mut self, replica: &Replica<S>, request: Bytes) -> Result<Bytes, Error> {
        let request = Request::decode(request).map_err(failed)?;
        if request.to != replica.id() {
            return Err(failed(format!("this is replica {}, not {}", replica.id(), request.to)));
        }
        let (raft, vote, position) = (&replica.raft, request.vote.into(), request.position.map(Into::into));
        let plain = |accepted| Reply { accepted, vote: None, position: None };
        let reply = match request.kind.ok_or_else(|| failed("this release does not know that message"))? {
            Kind::Append(Append { entries, committed }) => {
                let entries = entries.into_iter().map(Entry::into_raft).collect::<io::Result<_>>().map_err(failed)?;
                let leader_commit = committed.map(Into::into);
                let append = AppendEntriesRequest { vote, prev_log_id: position, entries, leader_commit };
                match raft.append_entries(append).await.map_err(failed)? {
                    AppendEntriesResponse::HigherVote(higher) => Reply { vote: Some(higher.into()), ..plain(false) },
                    response => {
                        replica.contact.note();
                        plain(response == AppendEntriesResponse::Success)
                    }
                }
            }
            Kind::Ballot(ballot) => {
                let asked = VoteRequest { vote, last_log_id: position, leadership_transfer: ballot.follows_transfer };
                let cast = if ballot.is_pre_vote { raft.pre_vote(asked).await } else { raft.vote(asked).await };
                let VoteResponse { vote, vote_granted, last_log_id } = cast.map_err(failed)?;
                Reply { accepted: vote_granted, vote: Some(vote.into()), position: last_log_id.map(Into::into) }
            }
            Kind::Transfer(to) => {
                let transfer = TransferLeaderRequest::new(vote, to, position);
                plain(raft.handle_transfer_leader(transfer).await.map_err(failed)?.is_ok())
            }
            Kind::History(Rows { rows }) => replica.history.write(rows).await.map(|()| plain(true)).map_err(failed)?,
            Kind::Snapshot(piece) if piece.number != self.0.len() as u64 => {
                return Err(failed("a piece of the snapshot is missing"));
            }
            Kind::Snapshot(SnapshotPiece { meta: None, chunk, .. }) => {
                self.0.push(chunk);
                plain(true)
            }
            Kind::Snapshot(SnapshotPiece { meta: Some(meta), .. }) => {
                let snapshot =
                    Snapshot { meta: meta.try_into().map_err(failed)?, snapshot: std::mem::take(&mut self.0) };
                let response = raft.install_full_snapshot(vote, snapshot).await.map_err(failed)?;
                Reply { vote: Some(response.vote.into()), ..plain(true) }
            }
        };
        Ok(reply.encode_to_vec().into())
    }
}
