//! Why a request fits nowhere, and what would fit.

use std::collections::BTreeMap;
use std::mem::discriminant;

use crate::Host;

/// What rules a host out. A later variant means that the request came closer to fitting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Unreachable,
    Cordoned,
    NoImage,
    /// A position in the request's needs.
    Lacks {
        need: usize,
    },
    NoSuchModel,
    TooFewGpus,
    SplitsAUnit,
    Vcpus {
        free: u32,
    },
    Memory {
        free_mib: u32,
    },
    Disk {
        free_mib: u32,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// Each kind of obstacle, with the most that any such host has free, and the number of hosts. Closest first.
    pub obstacles: Vec<(Obstacle, usize)>,
    /// For each model, the most GPUs that are free on one host.
    pub free_gpus: BTreeMap<String, usize>,
}

impl Refusal {
    pub(crate) fn new(fleet: &[Host], tenant: &str, mut obstacles: Vec<Obstacle>) -> Self {
        obstacles.sort_by(|a, b| b.cmp(a));
        let kinds = obstacles.chunk_by(|a, b| match a {
            Obstacle::Lacks { .. } => a == b,
            _ => discriminant(a) == discriminant(b),
        });
        let mut free_gpus = BTreeMap::new();
        for host in fleet.iter().filter(|host| host.reachable && !host.cordoned) {
            let mut here = BTreeMap::new();
            for unit in host.free_units(tenant, &host.occupants.iter().collect::<Vec<_>>()) {
                *here.entry(Vec::from_iter(unit.models.clone()).join("|")).or_insert(0) += unit.gpus.len();
            }
            for (model, count) in here {
                let most = free_gpus.entry(model).or_insert(0);
                *most = count.max(*most);
            }
        }
        Self { obstacles: kinds.map(|hosts| (hosts[0], hosts.len())).collect(), free_gpus }
    }
}
