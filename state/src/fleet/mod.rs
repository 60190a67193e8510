//! The machines of the cloud: hosts with their GPUs, and controllers.

pub(crate) mod commands;
pub(crate) mod controller;
pub(crate) mod gpu;
pub(crate) mod host;
pub(crate) mod join_token;
pub(crate) mod joining;
pub(crate) mod key_rotation;
pub(crate) mod power;
pub(crate) mod reconcile;
pub(crate) mod reconcile_stores;
pub(crate) mod requirements;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use gpucloud_api::gpu::Catalogue;
use gpucloud_common::ids::HostId;

use crate::Table;
use crate::store::{Controller, Host, JoinToken};

#[derive(Default)]
pub struct Fleet {
    pub hosts: Table<Host>,
    pub controllers: Table<Controller>,
    pub join_tokens: Table<JoinToken>,
    /// Derived: the built-in models, the operator's and the hosts'. No command's effect may depend on it.
    pub catalogue: Catalogue,
    /// Circuits, each with a host that is on it.
    pub(crate) wiring: BTreeSet<(String, HostId)>,
    /// How many hosts have each key.
    pub(crate) host_keys: BTreeMap<Vec<u8>, usize>,
    /// Not replicated. See [`take_touched_hosts`](crate::State::take_touched_hosts).
    pub(crate) touched_hosts: Mutex<BTreeSet<HostId>>,
}
