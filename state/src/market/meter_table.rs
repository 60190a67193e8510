//! The table of meters, with its indexes. A VM can have a meter for its GPUs and another for its root disk. A store can
//! have one meter.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_common::ids::{HostId, MeteredId, TenantId};

use crate::Meter;
use crate::proto::Grace;
use crate::table::remove_from_index;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MeterKey {
    pub resource_id: MeteredId,
    pub is_for_disk: bool,
}

impl Meter {
    pub(crate) fn key(&self) -> MeterKey {
        MeterKey { resource_id: (&self.charge.resource_id).into(), is_for_disk: self.charge.is_for_disk() }
    }
}

#[derive(Default)]
pub struct MeterTable {
    by_key: BTreeMap<MeterKey, Box<Meter>>,
    /// The two indexes list only rented meters.
    by_tenant: BTreeMap<TenantId, BTreeSet<MeterKey>>,
    by_host: BTreeMap<HostId, BTreeSet<MeterKey>>,
}

impl MeterTable {
    /// Returns the meter of a store, or of a VM's root disk.
    pub fn for_disk(&self, id: &str) -> Option<&Meter> {
        self.by_key.get(&MeterKey { resource_id: id.into(), is_for_disk: true }).map(Box::as_ref)
    }

    pub fn for_gpus(&self, vm_id: &str) -> Option<&Meter> {
        self.by_key.get(&MeterKey { resource_id: vm_id.into(), is_for_disk: false }).map(Box::as_ref)
    }

    pub fn grace_of(&self, id: &str) -> Option<&Grace> {
        self.for_disk(id)?.grace.as_ref()
    }

    pub(crate) fn graces_mut(&mut self) -> impl Iterator<Item = &mut Grace> {
        self.by_key.values_mut().filter_map(|meter| meter.grace.as_mut())
    }

    /// Returns the price of a GiB-month of a store or a root disk, or 0 if it is not rented.
    pub(crate) fn disk_price_of(&self, id: &str) -> i64 {
        self.for_disk(id).map_or(0, |meter| meter.charge.price_micros)
    }

    pub fn all(&self) -> impl Iterator<Item = &Meter> {
        self.by_key.values().map(Box::as_ref)
    }

    fn among<'a>(&'a self, keys: Option<&'a BTreeSet<MeterKey>>) -> impl Iterator<Item = &'a Meter> {
        keys.into_iter().flatten().filter_map(|key| self.by_key.get(key).map(Box::as_ref))
    }

    pub fn rented_by<'a>(&'a self, tenant_id: &str) -> impl Iterator<Item = &'a Meter> + use<'a> {
        self.among(self.by_tenant.get(&tenant_id.into()))
    }

    pub fn rented_on<'a>(&'a self, host_id: &str) -> impl Iterator<Item = &'a Meter> + use<'a> {
        self.among(self.by_host.get(&host_id.into()))
    }

    pub fn renters(&self) -> impl Iterator<Item = &TenantId> {
        self.by_tenant.keys()
    }

    pub fn hosts_with_rentals(&self) -> impl Iterator<Item = &HostId> {
        self.by_host.keys()
    }

    pub(crate) fn put(&mut self, meter: Meter) {
        if meter.is_rented() {
            self.by_tenant.entry((&meter.charge.tenant_id).into()).or_default().insert(meter.key());
            self.by_host.entry(meter.host_id.clone()).or_default().insert(meter.key());
        }
        self.by_key.insert(meter.key(), meter.into());
    }

    pub(crate) fn take(&mut self, key: &MeterKey) -> Option<Meter> {
        let meter = self.by_key.remove(key)?;
        remove_from_index(&mut self.by_tenant, &TenantId::from(&meter.charge.tenant_id), key);
        remove_from_index(&mut self.by_host, &meter.host_id, key);
        Some(*meter)
    }
}
