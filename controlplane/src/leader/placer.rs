//! The way to the placement loop, which is the one place where VMs are placed.

use gpucloud_planner::placement::Wish;
use gpucloud_planner::placement::fleet::Fleet;
use gpucloud_planner::placement::queue::Line;
use gpucloud_state::State;
use gpucloud_state::store::RequestKey;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

pub const MAX_BATCH: usize = 256;

pub struct Ask {
    pub wish: Wish,
    pub request: Option<RequestKey>,
    pub reply: oneshot::Sender<Result<String, Status>>,
}

pub type Look = Box<dyn FnOnce(&State, &mut Fleet, &Line) + Send>;

pub struct Errand(pub Task);

pub enum Task {
    Ask(Ask),
    Look(Look),
}

pub struct Placer(mpsc::Sender<Errand>);

fn deposed<E>(_: E) -> Status {
    Status::unavailable("the controller is no longer the leader")
}

impl Placer {
    pub fn new() -> (Self, mpsc::Receiver<Errand>) {
        let (sender, asks) = mpsc::channel(MAX_BATCH);
        (Self(sender), asks)
    }

    /// Returns the VMs' ids, joined by commas, once their placement is durable.
    pub async fn place(&self, request: Option<RequestKey>, wish: Wish) -> Result<String, Status> {
        let (reply, outcome) = oneshot::channel();
        // If the loop has gone, `reply` is dropped with the message, and the wait below fails.
        self.0.send(Errand(Task::Ask(Ask { wish, request, reply }))).await.ok();
        outcome.await.map_err(deposed)?
    }

    /// With the fleet and the queue as they are now. What it places there is forgotten.
    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&State, &mut Fleet, &Line) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, seen) = oneshot::channel();
        self.0
            .send(Errand(Task::Look(Box::new(|state, fleet, line| drop(reply.send(look(state, fleet, line)))))))
            .await
            .ok();
        seen.await.map_err(deposed)
    }
}
