//! The handle through which handlers and reconcilers reach the placement loop.
//!
//! That loop, in `reconcilers/placement.rs`, is the only place where VMs are placed. It owns the scheduler's view of
//! the fleet and the queue, so whoever needs either must send it a task.

use gpucloud_planner::placement::{FleetView, PlacementRequest, Queue};
use gpucloud_state::State;
use gpucloud_state::proto::RequestKey;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

/// The most tasks that can wait for the loop, which is also the most that it takes in at once.
pub const MAX_BATCH: usize = 256;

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

pub struct Placer(mpsc::Sender<PlacerTask>);

impl Placer {
    /// Returns the handle, and the receiver for the placement loop.
    pub fn new() -> (Self, mpsc::Receiver<PlacerTask>) {
        let (sender, receiver) = mpsc::channel(MAX_BATCH);
        (Self(sender), receiver)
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

    async fn send_and_wait<T>(&self, task: PlacerTask, outcome: oneshot::Receiver<T>) -> Result<T, Status> {
        // If the loop has ended, the task is dropped together with its reply's sender, and the wait below fails.
        self.0.send(task).await.ok();
        outcome.await.map_err(|_| Status::unavailable("the controller is no longer the leader; try again"))
    }
}
