//! The handle through which handlers and reconcilers reach the placement loop.
//!
//! That loop, in `reconcilers/placement.rs`, is the only place where VMs are placed. It owns the scheduler's view of
//! the fleet and the queue, so whoever needs either must send it a task.

use std::sync::Arc;

use gpucloud_common::ids::VmId;
use gpucloud_planner::placement::{FleetView, PlacementRequest, Queue, QueueProjection, StartEstimates};
use gpucloud_state::State;
use gpucloud_state::proto::RequestKey;
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tonic::Status;

/// The most tasks that can wait for the loop, which is also the most that it takes in at once.
pub const MAX_BATCH: usize = 256;
/// A pass over the queue is followed by a rest this many times as long, and so is a round of estimates. A long queue
/// therefore takes at most a tenth of the time for each of the two.
pub const REST_PER_WORK_TIME: u32 = 9;

pub enum PlacerTask {
    Place(PendingPlacement),
    Inspect(Inspection),
}

/// A request for a placement, with the channel on which its caller waits.
pub struct PendingPlacement {
    pub request: PlacementRequest,
    /// Makes a user's repeated request act only once.
    pub key: Option<RequestKey>,
    pub reply: oneshot::Sender<Result<String, Status>>,
}

/// A function that the loop runs on its view of the fleet and the queue.
pub type Inspection = Box<dyn FnOnce(&State, &mut FleetView, &Queue) + Send>;

pub struct Placer {
    tasks: mpsc::Sender<PlacerTask>,
    /// The latest estimates, and the time before which no others are made.
    estimates: Mutex<Option<(Arc<StartEstimates>, Instant)>>,
}

impl Placer {
    /// Returns the handle, and the receiver for the placement loop.
    pub fn new() -> (Self, mpsc::Receiver<PlacerTask>) {
        let (sender, receiver) = mpsc::channel(MAX_BATCH);
        (Self { tasks: sender, estimates: Mutex::default() }, receiver)
    }

    /// Places VMs and commits them. Returns their ids, joined by commas, once the placement is durable.
    ///
    /// A request is placed before it is committed. A refusal therefore leaves nothing to clean up and reaches
    /// `--no-wait` callers too, and an accepted request costs only one fsync.
    pub async fn place(&self, key: Option<RequestKey>, request: PlacementRequest) -> Result<String, Status> {
        let (reply, outcome) = oneshot::channel();
        self.send_and_wait(PlacerTask::Place(PendingPlacement { request, key, reply }), outcome).await?
    }

    /// Runs `inspect` on the fleet and the queue as they are now. What it places there is a trial, and is forgotten.
    pub async fn inspect<T: Send + 'static>(
        &self,
        inspect: impl FnOnce(&State, &mut FleetView, &Queue) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, outcome) = oneshot::channel();
        let inspection: Inspection = Box::new(|state, fleet, queue| {
            reply.send(inspect(state, fleet, queue)).ok();
        });
        self.send_and_wait(PlacerTask::Inspect(inspection), outcome).await
    }

    /// Estimates when the requests in the queue will start. Recent estimates are used again if they cover `vm_ids`.
    pub async fn estimate_starts(&self, vm_ids: &[VmId]) -> Result<Arc<StartEstimates>, Status> {
        let mut latest = self.estimates.lock().await;
        if let Some((estimates, rest_ends_at)) = &*latest {
            if Instant::now() < *rest_ends_at && vm_ids.iter().all(|id| estimates.covers(id)) {
                return Ok(estimates.clone());
            }
            sleep_until(*rest_ends_at).await;
        }
        let (start, projection) =
            self.inspect(|state, fleet, queue| (Instant::now(), QueueProjection::new(state, fleet, queue))).await?;
        let estimates = tokio::task::spawn_blocking(|| projection.estimate_starts()).await;
        let estimates = Arc::new(estimates.map_err(|_| Status::internal("the start times could not be estimated"))?);
        *latest = Some((estimates.clone(), Instant::now() + start.elapsed() * REST_PER_WORK_TIME));
        Ok(estimates)
    }

    async fn send_and_wait<T>(&self, task: PlacerTask, outcome: oneshot::Receiver<T>) -> Result<T, Status> {
        // If the loop has ended, the task is dropped together with its reply's sender, and the wait below fails.
        self.tasks.send(task).await.ok();
        outcome.await.map_err(|_| Status::unavailable("the controller is no longer the leader; try again"))
    }
}
