//! Tests of a team's daily work: arrays, pipelines, batch scripts, secrets, estimates and reservations. Only `guests`
//! boots VMs. On a simulated host a job runs until it is cancelled.

mod access;
mod guests;
mod pipelines;
mod time;

use gpucloud_integration::Sandbox;

use crate::tenants::columns;

/// Returns the name and the state of each row that a `list` command prints.
fn states(cloud: &Sandbox, command: &str) -> String {
    columns(&cloud.json(command), &["name", "state"])
}
