//! Pools, offers and rentals, and the books.

pub(crate) mod commands;
pub(crate) mod funds;
pub(crate) mod grace;
pub(crate) mod ledger;
pub(crate) mod meter;
pub(crate) mod meter_table;
pub(crate) mod metering;
pub(crate) mod offer;
pub(crate) mod pool;
pub(crate) mod price_consent;
pub(crate) mod rental;

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_common::ids::{HostId, PoolId};
use meter_table::MeterTable;
use smol_str::SmolStr;

use crate::Table;
use crate::store::{Offer, Pool};

#[derive(Default)]
pub struct Market {
    /// Each in its provider's scope. Their names are unique in the cloud all the same.
    pub pools: Table<Pool>,
    pub offers: Table<Offer>,
    pub meters: MeterTable,
    /// By name.
    pub(crate) pool_ids: BTreeMap<String, PoolId>,
    /// The names of pools, each with a host that is in it.
    pub(crate) pool_hosts: BTreeSet<(SmolStr, HostId)>,
    /// The VMs and stores whose meters the command being applied may have started, changed or stopped.
    pub(crate) stirred_meters: BTreeSet<SmolStr>,
}
