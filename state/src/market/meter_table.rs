//! The meters, with their indexes. A VM can have one for its GPUs and one for its disk, and a store one.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_common::ids::{HostId, TenantId};
use smol_str::SmolStr;

use crate::store::Meter;
use crate::table::unfile;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MeterKey {
    pub resource_id: SmolStr,
    pub is_for_disk: bool,
}

impl Meter {
    pub(crate) fn key(&self) -> MeterKey {
        MeterKey { resource_id: (&self.charge().resource_id).into(), is_for_disk: self.charge().is_for_disk() }
    }
}

#[derive(Default)]
pub struct MeterTable {
    by_key: BTreeMap<MeterKey, Box<Meter>>,
    /// These two have only the rented ones.
    by_tenant: BTreeMap<TenantId, BTreeSet<MeterKey>>,
    by_host: BTreeMap<HostId, BTreeSet<MeterKey>>,
}

impl MeterTable {
    pub fn get(&self, resource_id: &str, is_for_disk: bool) -> Option<&Meter> {
        self.by_key.get(&MeterKey { resource_id: resource_id.into(), is_for_disk }).map(Box::as_ref)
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
            self.by_tenant.entry((&meter.charge().tenant_id).into()).or_default().insert(meter.key());
            self.by_host.entry((&meter.host_id).into()).or_default().insert(meter.key());
        }
        self.by_key.insert(meter.key(), meter.into());
    }

    pub(crate) fn take(&mut self, key: &MeterKey) -> Option<Meter> {
        let meter = self.by_key.remove(key)?;
        unfile(&mut self.by_tenant, (&meter.charge().tenant_id).into(), key);
        unfile(&mut self.by_host, (&meter.host_id).into(), key);
        Some(*meter)
    }
}
