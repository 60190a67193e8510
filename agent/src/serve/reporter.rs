//! Holds the agent's status, and sends it to the host at each change. All of the agent's threads share one
//! [`Reporter`].

use std::fs::File;
use std::io::Write;
use std::sync::Mutex;

use gpucloud_agent::Status;
use serde::Serialize;

#[derive(Default)]
pub struct Reporter(Mutex<State>);

#[derive(Default)]
struct State {
    /// The host's latest connection, which may have closed since.
    host: Option<File>,
    status: Status,
    wants_pulse: bool,
}

impl State {
    fn send(&self, message: &impl Serialize) {
        if let Some(mut host) = self.host.as_ref()
            && let Ok(line) = serde_json::to_string(message)
        {
            // The first newline ends any half line that an earlier agent left.
            host.write_all(format!("\n{line}\n").as_bytes()).ok();
        }
    }
}

impl Reporter {
    /// Switches to a new connection, and sends the status on it.
    pub fn connect(&self, host: File) {
        let mut state = self.0.lock().unwrap();
        state.host = Some(host);
        state.send(&state.status);
    }

    /// Changes the status and sends it. A host that misses the message gets the status in answer to its next settings.
    pub fn report(&self, change: impl FnOnce(&mut Status)) {
        let mut state = self.0.lock().unwrap();
        change(&mut state.status);
        state.send(&state.status);
    }

    /// Sends a message other than the status.
    pub fn send(&self, message: &impl Serialize) {
        self.0.lock().unwrap().send(message);
    }

    /// The host learns of this change with the next report, which says that the VM is ready.
    pub fn clear_driver_error(&self) {
        self.0.lock().unwrap().status.driver_error.clear();
    }

    pub fn status(&self) -> Status {
        self.0.lock().unwrap().status.clone()
    }

    pub fn wants_pulse(&self) -> bool {
        self.0.lock().unwrap().wants_pulse
    }

    pub fn set_wants_pulse(&self, wants_pulse: bool) {
        self.0.lock().unwrap().wants_pulse = wants_pulse;
    }
}
