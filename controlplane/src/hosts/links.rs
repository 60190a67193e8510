//! Tracks which hosts are linked to the leader, and opens byte streams to them.
//!
//! A *link* is the one long-lived stream that a host holds to the controllers. The leader never dials a host. To get a
//! byte stream for SSH, a log or a disk, it sends an `Open` with a random ticket down the link. The host then dials in
//! again, and attaches the new stream with that ticket.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use gpucloud_api::link::{HealthReport, Open, Vitals};
use gpucloud_api::v1::{Chunk, GpuHealth};
use gpucloud_common::ids::{self, HostId};
use gpucloud_planner::placement::LinkStatus;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_QUEUED_OPENS: usize = 64;
/// The link of a host that has been away for this long counts as lost, and the host gets no new VMs.
const LOST_AFTER: Duration = Duration::from_secs(10);
/// A host that has had no link for this long is recorded as unreachable.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(20);
const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub type ChunkStream = BoxStream<'static, Result<Chunk, Status>>;

/// Checks that a VM or a volume has a host to open a stream to.
pub fn require_host(host_id: Option<&HostId>) -> Result<HostId, Status> {
    host_id.cloned().ok_or_else(no_answer)
}

fn no_answer() -> Status {
    Status::failed_precondition("the host does not answer; `gcloudctl host list` shows its state")
}

/// A byte stream that waits for its host to dial in.
pub struct PendingStream {
    host: HostId,
    pub to_host: ChunkStream,
    /// Receives the host's half of the stream, or the reason why the host cannot serve it.
    pub from_host: oneshot::Sender<Result<ChunkStream, Status>>,
}

/// A host that has no link, and is not yet recorded as unreachable.
struct Absence {
    /// When the link ended, or `None` if the host has not linked in this term.
    since: Option<Instant>,
    is_lost: bool,
}

struct Connections {
    linked: HashMap<HostId, mpsc::Sender<Box<Open>>>,
    absent: BTreeMap<HostId, Absence>,
    /// The start of the term, or the last time that a host linked to this leader for the first time. The absence of a
    /// host that has yet to link counts from here, so that no host is called unreachable only because others were
    /// served first.
    last_first_link: Instant,
    /// The hosts whose link status has changed since the placement loop last asked.
    changed: BTreeSet<HostId>,
    /// The hosts whose release cannot follow a key rotation, as of their last link.
    outdated: BTreeSet<HostId>,
}

pub struct Links {
    connections: Mutex<Connections>,
    /// The key is the stream's ticket.
    pending_streams: Mutex<HashMap<String, PendingStream>>,
    health: Mutex<HashMap<HostId, HealthReport>>,
}

impl Links {
    /// `expected_hosts` are the hosts that were reachable when the term began.
    pub fn new(expected_hosts: Vec<HostId>) -> Self {
        let absent = expected_hosts.into_iter().map(|host| (host, Absence { since: None, is_lost: false }));
        let connections = Connections {
            linked: HashMap::new(),
            absent: absent.collect(),
            last_first_link: Instant::now(),
            changed: BTreeSet::new(),
            outdated: BTreeSet::new(),
        };
        Self { connections: Mutex::new(connections), pending_streams: Mutex::default(), health: Mutex::default() }
    }

    /// Records a new link, and returns the requests for streams that the link must pass on to the host.
    ///
    /// A newer link of the same host closes the receiver. When the link ends, drop the receiver and then call
    /// [`disconnect`](Self::disconnect).
    pub fn connect(&self, host: HostId, is_outdated: bool) -> mpsc::Receiver<Box<Open>> {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_OPENS);
        let mut connections = self.connections.lock().unwrap();
        if connections.absent.remove(&host).is_some_and(|absence| absence.since.is_none()) {
            connections.last_first_link = Instant::now();
        }
        connections.changed.insert(host.clone());
        if is_outdated {
            connections.outdated.insert(host.clone());
        } else {
            connections.outdated.remove(&host);
        }
        connections.linked.insert(host, sender);
        receiver
    }

    /// Records that a link has ended, unless a newer link has already replaced it.
    pub fn disconnect(&self, host: &HostId) {
        let mut connections = self.connections.lock().unwrap();
        if connections.linked.get(host).is_none_or(mpsc::Sender::is_closed) {
            connections.linked.remove(host);
            connections.absent.insert(host.clone(), Absence { since: Some(Instant::now()), is_lost: false });
            connections.changed.insert(host.clone());
            self.health.lock().unwrap().remove(host);
        }
    }

    pub fn status(&self, host: &HostId) -> LinkStatus {
        let connections = self.connections.lock().unwrap();
        if connections.absent.get(host).is_some_and(|absence| !absence.is_lost) {
            LinkStatus::Reconnecting
        } else if connections.linked.contains_key(host) {
            LinkStatus::Connected
        } else {
            LinkStatus::Lost
        }
    }

    pub fn is_connected(&self, host: &HostId) -> bool {
        self.status(host) == LinkStatus::Connected
    }

    /// Whether the host is up, or may be up, and is not known to run a release that can follow a key rotation.
    pub fn may_be_outdated(&self, host: &HostId) -> bool {
        match self.status(host) {
            LinkStatus::Connected => self.connections.lock().unwrap().outdated.contains(host),
            LinkStatus::Reconnecting => true,
            LinkStatus::Lost => false,
        }
    }

    /// Returns the hosts whose link status has changed since the last call.
    pub fn take_changed(&self) -> BTreeSet<HostId> {
        std::mem::take(&mut self.connections.lock().unwrap().changed)
    }

    /// Marks as lost the links that have been down for a while. Returns the hosts that are now due to be recorded as
    /// unreachable.
    pub fn check_absent_hosts(&self) -> Vec<HostId> {
        let Connections { absent, last_first_link, changed, .. } = &mut *self.connections.lock().unwrap();
        let mut unreachable = Vec::new();
        for (host, absence) in absent {
            let absent_for = absence.since.unwrap_or(*last_first_link).elapsed();
            if absent_for >= LOST_AFTER && !absence.is_lost {
                absence.is_lost = true;
                changed.insert(host.clone());
            }
            if absent_for >= UNREACHABLE_AFTER {
                unreachable.push(host.clone());
            }
        }
        unreachable
    }

    /// Stops tracking a host that the state now records as unreachable.
    ///
    /// If the host has linked meanwhile, that link found the host still recorded as reachable, and committed nothing.
    /// The link is therefore closed, and the host's next link corrects the record.
    pub fn forget_unreachable(&self, host: &HostId) {
        let mut connections = self.connections.lock().unwrap();
        connections.absent.remove(host);
        connections.linked.remove(host);
    }

    pub fn set_health(&self, host: &HostId, report: HealthReport) {
        self.health.lock().unwrap().insert(host.clone(), report);
    }

    pub fn gpu_health(&self, host: &HostId, gpu_id: &str) -> Option<GpuHealth> {
        self.health.lock().unwrap().get(host)?.gpus.get(gpu_id).cloned()
    }

    pub fn vitals(&self, host: &HostId) -> Option<Vitals> {
        self.health.lock().unwrap().get(host)?.machine
    }

    /// The hosts that have sent a health report on their present link.
    pub fn hosts_with_health(&self) -> Vec<HostId> {
        self.health.lock().unwrap().keys().cloned().collect()
    }

    /// Asks the host to attach a stream, sends `to_host` into it, and returns what the host sends back.
    pub async fn open_stream(&self, host: HostId, open: Open, to_host: ChunkStream) -> Result<ChunkStream, Status> {
        // A new leader gives the host time to find it.
        while self.status(&host) == LinkStatus::Reconnecting {
            sleep(STATUS_POLL_INTERVAL).await;
        }
        let link = self.connections.lock().unwrap().linked.get(&host).cloned().ok_or_else(no_answer)?;
        let ticket = hex::encode(ids::random::<16>());
        let (from_host, attached) = oneshot::channel();
        {
            let mut pending_streams = self.pending_streams.lock().unwrap();
            pending_streams.retain(|_, earlier| !earlier.from_host.is_closed());
            pending_streams.insert(ticket.clone(), PendingStream { host, to_host, from_host });
        }
        let ask_host = async {
            link.send(Box::new(Open { ticket, ..open })).await.ok()?;
            attached.await.ok()
        };
        match timeout(ATTACH_TIMEOUT, ask_host).await {
            Ok(Some(answer)) => answer,
            Ok(None) | Err(_) => Err(no_answer()),
        }
    }

    /// Opens a stream on which only the host sends. The other direction stays open, because its end would hang up.
    pub async fn open_read_stream(&self, host: HostId, open: Open) -> Result<ChunkStream, Status> {
        self.open_stream(host, open, stream::pending().boxed()).await
    }

    /// Hands a waiting stream to the host that has dialled in with its ticket. Another host's ticket gives `None`.
    pub fn take_pending_stream(&self, host: &HostId, ticket: &str) -> Option<PendingStream> {
        self.pending_streams.lock().unwrap().remove(ticket).filter(|pending| pending.host == *host)
    }
}
