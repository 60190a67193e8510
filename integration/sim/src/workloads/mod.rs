//! The work that tenants do during a run, besides plain VMs. Each file has one kind of user and that work's invariants.
//!
//! A run takes each workload with a chance of one in two, so that some runs have them all and others few.

pub mod clusters;
pub mod jobs;
pub mod rentals;
pub mod volumes;

use std::sync::{Arc, Mutex};

use gpucloud_client::Client;
use tonic::{Code, Status};

use crate::random;
use crate::users::{Acknowledged, History, pause};

/// One user. Its calls go to any controller, and what the cloud acknowledges goes into the history.
pub struct User {
    clients: Vec<Client>,
    history: Arc<Mutex<History>>,
}

impl User {
    pub fn new(clients: Vec<Client>, history: Arc<Mutex<History>>) -> Self {
        history.lock().unwrap().users += 1;
        Self { clients, history }
    }

    fn client(&self) -> &Client {
        random::pick(&self.clients).unwrap()
    }

    /// Waits a moment, and returns whether the run wants more requests.
    async fn goes_on(&self) -> bool {
        pause(400).await;
        !self.history.lock().unwrap().is_closing
    }

    /// Notes that the cloud has acknowledged a new object, which must exist from now on.
    fn note_created(&self, id: &str, counter: &'static str) {
        random::count_event(counter);
        self.history.lock().unwrap().objects.insert(id.to_owned(), Acknowledged::default());
    }

    /// Notes that an object may go from now on. This comes before the call, which can act without an answer.
    fn note_deleting(&self, id: &str) {
        self.history.lock().unwrap().objects.get_mut(id).unwrap().is_being_deleted = true;
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.history.lock().unwrap().users -= 1;
    }
}

/// The reply, if there is one. A fault or the state of an object may refuse a call, but nothing else may.
fn reply_of<T>(outcome: Result<T, Status>) -> Option<T> {
    use Code::{Aborted, FailedPrecondition, NotFound, ResourceExhausted, Unavailable};
    match outcome {
        Ok(reply) => Some(reply),
        Err(refusal) => {
            let expected = [Unavailable, Aborted, ResourceExhausted, FailedPrecondition, NotFound];
            assert!(expected.contains(&refusal.code()), "{refusal}");
            None
        }
    }
}

/// Removes any one of the ids, and returns it.
fn take_any(ids: &mut Vec<String>) -> Option<String> {
    if ids.is_empty() {
        return None;
    }
    Some(ids.swap_remove(random::below(ids.len())))
}

/// A name that no earlier call has used, even one whose answer was lost.
fn new_name() -> String {
    format!("n{:x}", random::next_u64() >> 16)
}
