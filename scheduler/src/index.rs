//! A fleet that is kept between decisions, with an index of where there is room.

use std::collections::{BTreeMap, BTreeSet};

use crate::fit::{self, FLOOR};
use crate::{Access, Host, Placement, Refusal, Request};

/// What hosts have free of one model, ordered as placements are preferred. Like hosts have like openings, so a fleet
/// has few distinct ones however large it is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Opening {
    rank: u32,
    silent: bool,
    free_gpus: usize,
    vcpus: u32,
    memory_mib: u32,
    /// Empty for CPU-only VMs.
    model: BTreeSet<String>,
    of_model: usize,
}

#[derive(Default)]
pub struct Fleet {
    hosts: Vec<Host>,
    positions: BTreeMap<String, usize>,
    /// Positions in `hosts`. The first is for CPU-only VMs.
    openings: [BTreeMap<Opening, BTreeSet<usize>>; 2],
}

fn openings(host: &Host) -> Vec<Opening> {
    let occupants: Vec<_> = host.occupants.iter().collect();
    let (vcpus, memory_mib) = host.left(&occupants);
    if !host.reachable || host.cordoned || vcpus == 0 {
        return Vec::new();
    }
    let mut models = BTreeMap::new();
    let open = host.units.iter().filter(|unit| unit.access != Access::Nobody);
    for unit in open.filter(|unit| !occupants.iter().any(|other| unit.is_used_by(other))) {
        models.entry(&unit.models).or_insert((unit.rank, 0)).1 += unit.gpus.len();
    }
    let (silent, free_gpus) = (host.silent, models.values().map(|(_, count)| count).sum());
    let bare = Opening { rank: 0, silent, free_gpus, vcpus, memory_mib, model: BTreeSet::new(), of_model: 0 };
    let of_models =
        models.into_iter().map(|(model, (rank, of_model))| Opening { rank, model: model.clone(), of_model, ..bare });
    of_models.chain([bare.clone()]).collect()
}

impl Fleet {
    /// Adds a host, or replaces the one with its id. Among equals, the one that was added first is chosen.
    pub fn put(&mut self, host: Host) {
        let position = self.positions.get(&host.id).copied().unwrap_or_else(|| {
            self.positions.insert(host.id.clone(), self.hosts.len());
            self.hosts.push(Host::default());
            self.hosts.len() - 1
        });
        self.change(position, |old| *old = host);
    }

    /// Counts a placement that is not committed yet, so that the next decision respects it.
    pub fn admit(&mut self, id: &str, request: &Request, placement: &Placement) {
        if let Some(position) = self.positions.get(&placement.host) {
            self.change(*position, |host| host.admit(id, request, placement));
        }
    }

    fn change(&mut self, position: usize, change: impl FnOnce(&mut Host)) {
        for opening in openings(&self.hosts[position]) {
            let index = &mut self.openings[usize::from(opening.of_model > 0)];
            if index.get_mut(&opening).is_some_and(|hosts| hosts.remove(&position) && hosts.is_empty()) {
                index.remove(&opening);
            }
        }
        change(&mut self.hosts[position]);
        for opening in openings(&self.hosts[position]) {
            self.openings[usize::from(opening.of_model > 0)].entry(opening).or_default().insert(position);
        }
    }

    /// Only an eviction or a refusal takes a look at every host.
    pub fn place(&self, request: &Request) -> Result<Placement, Refusal> {
        if let Some(home) = request.home.as_ref().and_then(|(home, _)| self.positions.get(home)) {
            return crate::place(&self.hosts[*home..=*home], request);
        }
        let may_do = |opening: &Opening| {
            opening.of_model >= request.gpus as usize
                && opening.vcpus >= request.vcpus.unwrap_or(FLOOR.vcpus)
                && opening.memory_mib >= request.memory_mib.unwrap_or(FLOOR.memory_mib)
                && opening.model.iter().all(|model| request.models.contains(model))
        };
        let openings = self.openings[usize::from(request.gpus > 0)].iter();
        let found =
            openings.filter(|(opening, _)| request.home.is_none() && may_do(opening)).find_map(|(at, hosts)| {
                hosts.iter().find_map(|position| fit::at_once(&self.hosts[*position], request, &at.model))
            });
        found.map_or_else(|| crate::place(&self.hosts, request), |fit| Ok(fit.into_placement()))
    }
}
