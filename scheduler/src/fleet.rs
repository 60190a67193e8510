//! The fleet, which is kept between decisions. Every change to a host passes through here, and keeps its indexes true.

use std::collections::{BTreeMap, BTreeSet};

use crate::class::{Class, Entry, Members};
use crate::cost::Tally;
use crate::hold::Hold;
use crate::site::{Model, Site};
use crate::{Host, Occupant, Placement, Request, Standing};

#[derive(Default)]
pub struct Fleet {
    pub(crate) hosts: Vec<(Host, Entry)>,
    pub(crate) positions: BTreeMap<String, usize>,
    pub(crate) classes: BTreeMap<Class, Members>,
    pub(crate) tally: Tally,
    /// By position.
    pub(crate) holds: BTreeMap<usize, Hold>,
    circuits: BTreeMap<String, BTreeSet<usize>>,
    /// Units share these, since a copy for each would not stay in the processor's cache in a large fleet.
    models: BTreeSet<Model>,
}

impl Fleet {
    /// Adds a host, or replaces the one with its id. Among equals, the one that was added first is chosen.
    pub fn put(&mut self, mut host: Host) {
        for unit in &mut host.units {
            match self.models.get(&unit.models) {
                Some(shared) => unit.models = shared.clone(),
                None => drop(self.models.insert(unit.models.clone())),
            }
        }
        match self.positions.get(&host.id) {
            Some(position) => self.change(*position, |old| *old = host),
            None => {
                self.positions.insert(host.id.clone(), self.hosts.len());
                let entry = Entry::of(&host);
                self.hosts.push((host, entry));
                self.file(self.hosts.len() - 1);
            }
        }
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().map(|(host, _)| host)
    }

    pub fn has(&self, host_id: &str) -> bool {
        self.positions.contains_key(host_id)
    }

    /// Counts a placement that is not committed yet, so that the next decision respects it.
    pub fn admit(&mut self, id: &str, request: &Request, placement: &Placement) {
        let Some(own) = self.positions.get(&placement.host).copied() else { return };
        let occupant = Occupant {
            id: id.to_owned(),
            tenant: request.tenant.clone(),
            gpus: placement.gpus.clone(),
            vcpus: placement.sizes.vcpus,
            memory_mib: placement.sizes.memory_mib,
            standing: match request.spot {
                true => Standing::Spot { since_s: request.now_s },
                false => Standing::OnDemand { until_s: request.lifetime_s.map(|seconds| request.now_s + seconds) },
            },
            stake: request.stake,
            models: if self.tally.covers_all(&request.models) { Vec::new() } else { request.models.clone() },
            is_sized: request.vcpus.is_some(),
        };
        let evict = |host: &mut Host| {
            let victims = host.occupants.iter_mut().filter(|occupant| placement.victims.contains(&occupant.id));
            victims.for_each(|victim| victim.standing = Standing::Leaving);
        };
        for position in self.neighbours(own).filter(|_| !placement.victims.is_empty()).collect::<Vec<_>>() {
            self.change(position, evict);
        }
        self.change(own, |host| {
            evict(host);
            let growth = placement.sizes.disk_mib.saturating_sub(request.home.as_ref().map_or(0, |(_, size)| *size));
            host.free_disk_mib =
                host.free_disk_mib.map(|free| free.saturating_sub(growth).saturating_sub(request.luggage_mib));
            host.occupants.push(occupant);
        });
    }

    /// The VMs that `has_gone` picks have left that host.
    pub fn release(&mut self, host_id: &str, has_gone: impl Fn(&Occupant) -> bool) {
        if let Some(position) = self.positions.get(host_id) {
            self.change(*position, |host| host.occupants.retain(|occupant| !has_gone(occupant)));
        }
    }

    pub(crate) fn neighbours(&self, position: usize) -> impl Iterator<Item = usize> {
        let circuit =
            self.hosts[position].0.power.circuit.as_ref().and_then(|circuit| self.circuits.get(&circuit.name));
        circuit.into_iter().flatten().copied().filter(move |other| *other != position)
    }

    pub(crate) fn site(&self, position: usize) -> Site<'_> {
        let neighbours = self.neighbours(position).map(|other| &self.hosts[other].0).collect();
        Site { host: &self.hosts[position].0, hold: self.holds.get(&position), neighbours }
    }

    fn change(&mut self, position: usize, change: impl FnOnce(&mut Host)) {
        let (host, entry) = &mut self.hosts[position];
        self.tally.count(host, entry, -1);
        host.power.circuit.as_ref().and_then(|it| self.circuits.get_mut(&it.name)).map(|hosts| hosts.remove(&position));
        let members = self.classes.get_mut(&entry.class).expect("every host is filed");
        members.remove(entry, position);
        if members.count == 0 {
            self.classes.remove(&entry.class);
        }
        change(host);
        *entry = Entry::of(host);
        self.file(position);
    }

    fn file(&mut self, position: usize) {
        let (host, entry) = &self.hosts[position];
        self.tally.count(host, entry, 1);
        if let Some(circuit) = &host.power.circuit {
            self.circuits.entry(circuit.name.clone()).or_default().insert(position);
        }
        match self.classes.get_mut(&entry.class) {
            Some(members) => members.add(entry, position),
            None => self.classes.entry(entry.class.clone()).or_default().add(entry, position),
        }
    }
}
