//! The replicated state of a cloud, and the commands that change it.
//!
//! Each folder is one part of the domain, with its tables and its commands. `apply` routes a command to its part.
//! Applying is pure and total: time and ids arrive in the command, and a command that would break an invariant is
//! rejected before it changes anything. This crate does no I/O, and knows neither gRPC nor Raft.

mod access;
mod apply;
mod audit;
mod cloud;
mod compute;
mod fleet;
mod kubernetes;
mod market;
mod network;
mod rules;
mod snapshot;
mod storage;
mod table;

/// The records and commands as they are stored.
#[allow(clippy::all, reason = "generated")]
pub mod store {
    include!(concat!(env!("OUT_DIR"), "/gpucloud.store.rs"));
}

use gpucloud_common::Rejection;
use gpucloud_common::ids::{HostId, UserId, VmId};
use store::Cloud;

pub use crate::access::ownership::Owned;
pub use crate::access::ssh_key::keyring;
pub use crate::access::tenant::changed_limits;
pub use crate::audit::events::events_prefix;
pub use crate::compute::image::{image_key, image_name};
pub use crate::compute::timeouts::changed_timeouts;
pub use crate::fleet::controller::{controller_id, protocols_of};
pub use crate::fleet::requirements::Need;
pub use crate::kubernetes::cluster::CLAIMS_PATH;
pub use crate::kubernetes::node::{TUNNEL_DOMAIN, gpu_resource, provider_id};
pub use crate::market::funds::{Limit, TICK_S};
pub use crate::market::ledger::{entry_in, entry_key, payment_key};
pub use crate::market::meter::HOUR_MS;
pub use crate::market::pool::DEFAULT_POOL;
pub use crate::rules::quota::{Demand, covers};
use crate::rules::usage::Usages;
pub use crate::rules::usage::WHOLE_TENANT;
pub use crate::storage::filesystem::MANAGED_SHARES;
pub use crate::storage::store_table::StoreKind;
pub use crate::table::{CLOUD, Object, Table, not_found};

/// Something that a task can wait for a change of.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Topic {
    Vm(VmId),
    /// Something in a host's orders.
    Orders(HostId),
    /// A VM lost its reservation.
    Unplaced,
    /// The queue has changed, or there may be room for something in it.
    Queue,
    /// A drain has begun.
    Drain,
    /// One has been made.
    Clusters,
    Controllers,
    /// What every host is told: the controllers, the images and the filesystems.
    Surroundings,
    Settings,
    Webhooks,
    /// A user's roles or tokens.
    Access(UserId),
}

#[derive(Default)]
pub struct State {
    pub cloud: Cloud,
    pub access: access::Access,
    pub compute: compute::Compute,
    pub fleet: fleet::Fleet,
    pub storage: storage::Storage,
    pub market: market::Market,
    pub kubernetes: kubernetes::Kubernetes,
    pub audit: audit::Audit,
    /// What each tenant and user holds now, for quotas.
    pub usages: Usages,
    /// The time of the command being applied.
    now_ms: i64,
    changes: Vec<Topic>,
}

/// The id of the object that a command acted on, or why it did not.
type Applied = Result<String, Rejection>;

#[cfg(test)]
mod tests;
