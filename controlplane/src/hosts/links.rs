//! The hosts that are linked to the leader now, and byte streams to them. None of this is replicated.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::stream::BoxStream;
use gpucloud_api::link::{HealthReport, Open, Vitals};
use gpucloud_api::v1::{Chunk, GpuHealth};
use gpucloud_common::ids::{self, HostId};
use gpucloud_planner::placement::host_view::Presence;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tonic::Status;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_QUEUED_OPENS: usize = 64;
/// Without a link for this long, a host gets no new VMs.
const DOUBT: Duration = Duration::from_secs(10);
/// And after this it is unreachable.
const GRACE: Duration = Duration::from_secs(20);

pub type Chunks = BoxStream<'static, Result<Chunk, Status>>;

/// A stream that waits for its host to dial in.
pub struct Pending {
    host: HostId,
    pub to_guest: Chunks,
    pub from_guest: oneshot::Sender<Result<Chunks, Status>>,
}

struct Absence {
    /// `None` if it has not linked in this term.
    since: Option<Instant>,
    is_doubted: bool,
}

struct Roll {
    linked: HashMap<HostId, mpsc::Sender<Box<Open>>>,
    absent: BTreeMap<HostId, Absence>,
    /// The start of the term, or the last time that a host found the new leader. Those that have not yet found it
    /// count from here, so that none is condemned for being late in the queue.
    last_arrival: Instant,
    changed: BTreeSet<HostId>,
    /// The hosts whose release cannot follow a key rotation, as of their last link.
    outdated: BTreeSet<HostId>,
}

pub struct Links {
    roll: Mutex<Roll>,
    pending: Mutex<HashMap<String, Pending>>,
    health: Mutex<HashMap<HostId, HealthReport>>,
}

impl Links {
    pub fn new(expected: Vec<HostId>) -> Self {
        let absent = expected.into_iter().map(|host| (host, Absence { since: None, is_doubted: false })).collect();
        let roll = Roll {
            linked: HashMap::new(),
            absent,
            last_arrival: Instant::now(),
            changed: BTreeSet::new(),
            outdated: BTreeSet::new(),
        };
        Self { roll: roll.into(), pending: Mutex::default(), health: Mutex::default() }
    }

    /// A newer link of the same host closes the receiver. Drop it, and then call [`disconnect`](Self::disconnect).
    pub fn connect(&self, host: HostId, is_outdated: bool) -> mpsc::Receiver<Box<Open>> {
        let ((sender, receiver), mut roll) = (mpsc::channel(MAX_QUEUED_OPENS), self.roll.lock().unwrap());
        if roll.absent.remove(&host).is_some_and(|absence| absence.since.is_none()) {
            roll.last_arrival = Instant::now();
        }
        roll.changed.insert(host.clone());
        if is_outdated {
            roll.outdated.insert(host.clone());
        } else {
            roll.outdated.remove(&host);
        }
        roll.linked.insert(host, sender);
        receiver
    }

    pub fn disconnect(&self, host: &HostId) {
        let mut roll = self.roll.lock().unwrap();
        if roll.linked.get(host).is_none_or(mpsc::Sender::is_closed) {
            roll.linked.remove(host);
            roll.absent.insert(host.clone(), Absence { since: Some(Instant::now()), is_doubted: false });
            roll.changed.insert(host.clone());
            self.health.lock().unwrap().remove(host);
        }
    }

    pub fn presence(&self, host: &HostId) -> Presence {
        let roll = self.roll.lock().unwrap();
        match roll.absent.get(host) {
            Some(Absence { is_doubted: false, .. }) => Presence::Expected,
            _ if roll.linked.contains_key(host) => Presence::Linked,
            _ => Presence::Doubted,
        }
    }

    /// Whether the host is up, or may be, and is not known to follow a key rotation.
    pub fn may_be_outdated(&self, host: &HostId) -> bool {
        match self.presence(host) {
            Presence::Linked => self.roll.lock().unwrap().outdated.contains(host),
            presence => presence == Presence::Expected,
        }
    }

    pub fn is_connected(&self, host: &HostId) -> bool {
        self.presence(host) == Presence::Linked
    }

    /// The hosts whose presence has changed since the last call.
    pub fn take_changed(&self) -> BTreeSet<HostId> {
        std::mem::take(&mut self.roll.lock().unwrap().changed)
    }

    /// The hosts whose grace is over. It also notes which have come into doubt.
    pub fn overdue(&self) -> Vec<HostId> {
        let Roll { absent, last_arrival, changed, .. } = &mut *self.roll.lock().unwrap();
        let mut overdue = Vec::new();
        for (host, absence) in absent {
            let silence = absence.since.unwrap_or(*last_arrival).elapsed();
            if silence >= DOUBT && !std::mem::replace(&mut absence.is_doubted, true) {
                changed.insert(host.clone());
            }
            overdue.extend((silence >= GRACE).then(|| host.clone()));
        }
        overdue
    }

    /// Once it is recorded as unreachable. If it linked meanwhile, it saw itself as reachable; its link is closed, and
    /// the next one corrects the record.
    pub fn write_off(&self, host: &HostId) {
        let mut roll = self.roll.lock().unwrap();
        roll.absent.remove(host);
        roll.linked.remove(host);
    }

    pub fn set_health(&self, host: &HostId, report: HealthReport) {
        self.health.lock().unwrap().insert(host.clone(), report);
    }

    pub fn health(&self, host: &HostId, gpu_id: &str) -> Option<GpuHealth> {
        self.health.lock().unwrap().get(host)?.gpus.get(gpu_id).cloned()
    }

    pub fn vitals(&self, host: &HostId) -> Option<Vitals> {
        self.health.lock().unwrap().get(host)?.machine
    }

    /// The hosts that have sent a health report on their present link.
    pub fn reporting(&self) -> Vec<HostId> {
        self.health.lock().unwrap().keys().cloned().collect()
    }

    /// Asks the host to attach a stream, and returns what comes from there.
    pub async fn open(&self, host: HostId, open: Open, to_guest: Chunks) -> Result<Chunks, Status> {
        let silent = || Status::failed_precondition("its host does not answer; `gcloudctl host list` shows its state");
        // A new leader gives the host time to find it.
        while self.presence(&host) == Presence::Expected {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let link = self.roll.lock().unwrap().linked.get(&host).cloned().ok_or_else(silent)?;
        let ticket = hex::encode(ids::random::<16>());
        let (from_guest, attached) = oneshot::channel();
        {
            let mut pending = self.pending.lock().unwrap();
            pending.retain(|_, earlier| !earlier.from_guest.is_closed());
            pending.insert(ticket.clone(), Pending { host, to_guest, from_guest });
        }
        let exchange = async {
            link.send(Open { ticket, ..open }.into()).await.ok()?;
            attached.await.ok()
        };
        tokio::time::timeout(ATTACH_TIMEOUT, exchange).await.ok().flatten().ok_or_else(silent)?
    }

    pub fn claim(&self, host: &HostId, ticket: &str) -> Option<Pending> {
        self.pending.lock().unwrap().remove(ticket).filter(|pending| pending.host == *host)
    }
}
