//! One member of a Raft cluster, as its user sees it.

use std::sync::{Arc, RwLock};

use openraft::async_runtime::WatchReceiver;
use openraft::{Config, ReadPolicy, SnapshotPolicy};
use prost::Message;
use tokio::sync::{mpsc, oneshot, watch};

use crate::log::Log;
use crate::machine::Machine;
use crate::proposals::{self, Proposal, deposed};
use crate::standing::{self, Contact};
use crate::transport::Network;
use crate::watch::{Subscription, Watchers};
use crate::{Error, History, Raft, Standing, StateMachine, Store, Term, Transport, decode, failed};

pub struct Replica<S: StateMachine> {
    pub history: History,
    pub(crate) raft: Raft<S>,
    pub(crate) contact: Arc<Contact>,
    store: Store,
    state: Arc<RwLock<S>>,
    watchers: Arc<Watchers<S::Topic>>,
    standing: watch::Receiver<Standing>,
    proposals: mpsc::UnboundedSender<Proposal>,
}

fn config() -> Config {
    Config {
        // Also the time that a heartbeat's answer may take, and so the longest round trip between replicas.
        heartbeat_interval: 120,
        // An entry that has been answered is as good as a heartbeat.
        heartbeat_min_interval: Some(60),
        // A follower stands for election after the maximum, which is the leader's lease, plus a time in this range.
        election_timeout_min: 300,
        election_timeout_max: 500,
        enable_pre_vote: Some(true),
        // A leader that is heard but cannot hear falls silent, so that the others elect a new one.
        quorum_loss_probe_interval: Some(1500),
        // A restored leader would answer reads from a state that has not yet been replayed in full.
        enable_leader_restore: Some(false),
        // A follower whose disk lied about an fsync is repaired. Otherwise it would make the leader panic.
        allow_log_reversion: Some(true),
        broadcast_submitted_on_append: Some(true),
        backoff: "50ms 100ms ...400ms".into(),
        install_snapshot_timeout: 60_000,
        // The machine asks for them by bytes, since an entry may hold one command or a thousand.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 32,
        ..Config::default()
    }
}

impl<S: StateMachine> Replica<S> {
    /// With an empty store it waits to be added to a cluster; [`Store::seed`] founds one. The log is compacted when it
    /// has grown by `min_log_bytes` and by twice the state's size.
    pub async fn start(
        id: u64,
        store: Store,
        transport: Arc<dyn Transport>,
        min_log_bytes: usize,
    ) -> Result<Self, Error> {
        store.prepare::<S>().await.map_err(failed)?;
        let machine = Machine::<S>::load(store.clone(), min_log_bytes).map_err(failed)?;
        let (state, watchers, due) = (machine.state.clone(), machine.watchers.clone(), machine.compaction_due.clone());
        let (config, log) = (config().validate().map_err(failed)?, Log::new(store.clone()).map_err(failed)?);
        let history = machine.history.clone();
        let raft =
            Raft::new(id, config.into(), Network(transport, history.clone()), log, machine).await.map_err(failed)?;

        let (contact, (tracked, standing)) = (Arc::<Contact>::default(), watch::channel(Standing::Adrift));
        let (proposals, queue) = mpsc::unbounded_channel();
        tokio::spawn(standing::track(raft.clone(), contact.clone(), tracked));
        tokio::spawn(proposals::commit_all(raft.clone(), standing.clone(), queue));
        let (compacted, mut changes) = (raft.clone(), raft.server_metrics());
        tokio::spawn(async move {
            let compact = async {
                due.notified().await;
                while compacted.trigger().snapshot().await.is_ok() {
                    due.notified().await;
                }
            };
            tokio::select! {
                biased;
                () = compact => {}
                () = async { while changes.changed().await.is_ok() {} } => {}
            }
        });
        Ok(Self { history, raft, contact, store, state, watchers, standing, proposals })
    }

    pub fn id(&self) -> u64 {
        *self.raft.node_id()
    }

    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.standing.clone()
    }

    /// Queues the command at once, and returns when it is durable and applied. It is only ever appended in `term`.
    pub fn propose(
        &self,
        term: Term,
        command: &S::Command,
    ) -> impl Future<Output = Result<S::Outcome, Error>> + use<S> {
        let (outcome, applied) = oneshot::channel();
        let (is_urgent, command) = (S::is_urgent(command), command.encode_to_vec().into());
        self.proposals.send(Proposal { is_urgent, term, command, outcome }).ok();
        async { decode(&applied.await.map_err(|_| deposed())??).map_err(failed) }
    }

    /// Proves that no other replica has led since `term` began. So what was read from this one in between was current.
    pub async fn confirm(&self, Term(term): Term) -> Result<(), Error> {
        self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(|_| failed("it has lost its quorum"))?;
        (self.raft.server_metrics().borrow_watched().vote.leader_id.term == term).then_some(()).ok_or_else(deposed)
    }

    pub fn read<T>(&self, read: impl FnOnce(&S) -> T) -> T {
        read(&self.state.read().unwrap())
    }

    pub fn subscribe(&self, topic: S::Topic) -> Subscription<S::Topic> {
        self.watchers.subscribe(topic)
    }

    /// Why its store no longer writes.
    pub fn disk_failure(&self) -> Option<&str> {
        self.store.failure()
    }

    /// Returns when the replica has stopped for good, as after a failed write to disk.
    pub async fn failure(&self) -> Error {
        let mut changes = self.raft.server_metrics();
        while changes.changed().await.is_ok() {}
        match (self.disk_failure(), &self.raft.metrics().borrow_watched().running_state) {
            (Some(cause), _) => failed(format!("it cannot write to its disk: {cause}")),
            (None, Err(fatal)) => failed(fatal),
            (None, Ok(())) => failed("Raft has stopped"),
        }
    }

    pub async fn shut_down(&self) {
        self.raft.shutdown().await.ok();
    }
}
