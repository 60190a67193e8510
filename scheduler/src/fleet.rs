//! The hosts that the scheduler chooses from, with their indexes.
//!
//! The caller keeps one [`Fleet`] between decisions, so that a decision does not pay for indexing every host. Every
//! change to a host passes through this module, which keeps the indexes true. The methods that make decisions are in
//! `search`, `group` and `queue_hold`.

use std::collections::{BTreeMap, BTreeSet};

use crate::fit::HostContext;
use crate::forecast::FleetTotals;
use crate::host::UnitModels;
use crate::host_class::{ClassMembers, HostClass, HostSummary};
use crate::queue_hold::QueueHold;
use crate::{Host, PlacedVm, Placement, Request, VmStatus};

pub(crate) struct IndexedHost {
    pub host: Host,
    pub summary: HostSummary,
}

/// The classes that a request is tried on, each with its hosts.
pub(crate) type Classes<'a> = [(&'a HostClass, &'a ClassMembers)];

#[derive(Default)]
pub struct Fleet {
    /// A host's position in this list is its *host index*. Hosts are never removed, so an index stays valid.
    pub(crate) hosts: Vec<IndexedHost>,
    pub(crate) index_by_id: BTreeMap<String, usize>,
    classes: BTreeMap<HostClass, ClassMembers>,
    pub(crate) totals: FleetTotals,
    /// The holds, by host index.
    pub(crate) holds: BTreeMap<usize, QueueHold>,
    /// The host indexes on each circuit, by the circuit's name.
    circuits: BTreeMap<String, BTreeSet<usize>>,
    /// All units with the same models share one of these sets. In a large fleet, a copy for each unit would not stay in
    /// the processor's cache.
    shared_models: BTreeSet<UnitModels>,
}

impl FromIterator<Host> for Fleet {
    fn from_iter<Hosts: IntoIterator<Item = Host>>(hosts: Hosts) -> Self {
        let mut fleet = Self::default();
        for host in hosts {
            fleet.put_host(host);
        }
        fleet
    }
}

impl Fleet {
    /// Adds a host, or replaces the host that has the same id. Among equally good hosts, the one that was added first
    /// wins.
    pub fn put_host(&mut self, mut host: Host) {
        for unit in &mut host.units {
            if let Some(shared) = self.shared_models.get(&unit.models) {
                unit.models = shared.clone();
            } else {
                self.shared_models.insert(unit.models.clone());
            }
        }
        if let Some(&index) = self.index_by_id.get(&host.id) {
            self.update_host(index, |old| *old = host);
        } else {
            let index = self.hosts.len();
            self.index_by_id.insert(host.id.clone(), index);
            self.hosts.push(IndexedHost { summary: HostSummary::of(&host), host });
            self.add_to_indexes(index);
        }
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().map(|indexed| &indexed.host)
    }

    pub fn has_host(&self, host_id: &str) -> bool {
        self.index_by_id.contains_key(host_id)
    }

    /// Adds a VM whose placement is not committed yet, so that the next decision respects that placement.
    pub(crate) fn record_placement(&mut self, vm_id: &str, request: &Request, placement: &Placement) {
        let Some(&index) = self.index_by_id.get(&placement.host) else { return };
        let status = if request.spot {
            VmStatus::Spot { start_s: request.now_s }
        } else {
            VmStatus::OnDemand { end_s: request.max_duration_s.map(|duration_s| request.now_s + duration_s) }
        };
        let accepts_any_model = self.totals.includes_every_model(&request.models);
        let vm = PlacedVm {
            id: vm_id.to_owned(),
            tenant: request.tenant.clone(),
            gpus: placement.gpus.clone(),
            vcpus: placement.sizes.vcpus,
            memory_mib: placement.sizes.memory_mib,
            status,
            can_suspend: request.can_suspend,
            bid_to_evict: request.bid_to_evict,
            accepted_models: if accepts_any_model { Vec::new() } else { request.models.clone() },
            has_explicit_sizes: request.vcpus.is_some(),
        };
        let mark_victims = |host: &mut Host| {
            for victim in host.vms.iter_mut().filter(|vm| placement.victims.contains(&vm.id)) {
                victim.status = VmStatus::Leaving;
            }
        };
        if !placement.victims.is_empty() {
            let neighbours: Vec<_> = self.circuit_neighbours(index).collect();
            for neighbour in neighbours {
                self.update_host(neighbour, mark_victims);
            }
        }
        self.update_host(index, |host| {
            mark_victims(host);
            if let Some(free_mib) = &mut host.free_disk_mib {
                let disk_growth_mib = placement.sizes.disk_mib.saturating_sub(request.existing_disk_mib());
                *free_mib = free_mib.saturating_sub(disk_growth_mib).saturating_sub(request.storage_mib);
            }
            host.vms.push(vm);
        });
    }

    /// Takes the VMs that `has_left` picks off one host.
    pub(crate) fn remove_vms(&mut self, host_id: &str, has_left: impl Fn(&PlacedVm) -> bool) {
        if let Some(&index) = self.index_by_id.get(host_id) {
            self.update_host(index, |host| host.vms.retain(|vm| !has_left(vm)));
        }
    }

    /// Returns the indexes of the other hosts on a host's circuit.
    pub(crate) fn circuit_neighbours(&self, index: usize) -> impl Iterator<Item = usize> {
        let circuit = self.hosts[index].host.power.circuit.as_ref();
        let members = circuit.and_then(|circuit| self.circuits.get(&circuit.name));
        members.into_iter().flatten().copied().filter(move |other| *other != index)
    }

    pub(crate) fn host_context(&self, index: usize) -> HostContext<'_> {
        HostContext {
            host: &self.hosts[index].host,
            hold: self.holds.get(&index),
            reservations: &self.hosts[index].host.reservations,
            circuit_neighbours: self.circuit_neighbours(index).map(|other| &self.hosts[other].host).collect(),
        }
    }

    /// Calls `visit` with all classes. If the request is pinned to a host, `visit` gets one class with that host alone.
    pub(crate) fn with_classes_for<T>(&self, request: &Request, visit: impl FnOnce(&Classes) -> T) -> T {
        let Some(pinned) = &request.pinned_host else { return visit(&Vec::from_iter(&self.classes)) };
        let Some(&index) = self.index_by_id.get(&pinned.id) else { return visit(&[]) };
        let summary = &self.hosts[index].summary;
        let mut only_member = ClassMembers::default();
        only_member.add(summary, index);
        visit(&[(&summary.class, &only_member)])
    }

    pub(crate) fn update_host(&mut self, index: usize, change: impl FnOnce(&mut Host)) {
        self.remove_from_indexes(index);
        let IndexedHost { host, summary } = &mut self.hosts[index];
        change(host);
        *summary = HostSummary::of(host);
        self.add_to_indexes(index);
    }

    fn add_to_indexes(&mut self, index: usize) {
        let IndexedHost { host, summary } = &self.hosts[index];
        self.totals.add_host(host, &summary.class);
        if let Some(circuit) = &host.power.circuit {
            self.circuits.entry(circuit.name.clone()).or_default().insert(index);
        }
        // The class usually exists, and then its key need not be copied.
        match self.classes.get_mut(&summary.class) {
            Some(members) => members.add(summary, index),
            None => self.classes.entry(summary.class.clone()).or_default().add(summary, index),
        }
    }

    fn remove_from_indexes(&mut self, index: usize) {
        let IndexedHost { host, summary } = &self.hosts[index];
        self.totals.remove_host(host, &summary.class);
        if let Some(circuit) = &host.power.circuit
            && let Some(members) = self.circuits.get_mut(&circuit.name)
        {
            members.remove(&index);
        }
        let members = self.classes.get_mut(&summary.class).expect("every host is in a class");
        members.remove(summary, index);
        if members.count == 0 {
            self.classes.remove(&summary.class);
        }
    }
}
