//! The fleet as the scheduler sees it.

use std::collections::BTreeSet;

use crate::{Placement, Request};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sizes {
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

#[derive(Debug, Clone, Default)]
pub struct Host {
    pub id: String,
    pub reachable: bool,
    /// It has no link just now, though it is expected back. Others that are as cheap come first.
    pub silent: bool,
    pub cordoned: bool,
    pub images: Vec<String>,
    /// It can boot any image that the cloud shares.
    pub fetches_images: bool,
    /// What a request may need besides room, such as a network or data.
    pub offers: BTreeSet<String>,
    pub units: Vec<Unit>,
    pub vcpus: u32,
    pub memory_mib: u32,
    /// What no disk has reserved. Eviction frees none. `None` is unlimited.
    pub free_disk_mib: Option<u32>,
    /// Default sizes for each GPU. Where one is 0, `base_sizes` applies.
    pub share_per_gpu: Sizes,
    pub base_sizes: Sizes,
    pub occupants: Vec<Occupant>,
}

/// GPUs that can only be handed out together.
#[derive(Debug, Clone, Default)]
pub struct Unit {
    pub gpus: Vec<String>,
    /// Usually one. A request must accept them all.
    pub models: BTreeSet<String>,
    pub rank: u32,
    pub access: Access,
    /// Units of a host that have a name in common are bridged, and never go to two tenants.
    pub nvlinks: BTreeSet<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Access {
    #[default]
    Everyone,
    /// One tenant.
    Only(String),
    Nobody,
}

impl Access {
    pub fn admits(&self, tenant: &str) -> bool {
        match self {
            Self::Everyone => true,
            Self::Only(only) => only == tenant,
            Self::Nobody => false,
        }
    }
}

/// A VM that holds, or has reserved, part of a host.
#[derive(Debug, Clone)]
pub struct Occupant {
    pub id: String,
    pub tenant: String,
    pub gpus: Vec<String>,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub standing: Standing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    OnDemand,
    Spot {
        since_s: u64,
    },
    /// Already on its way out, so its place can be reserved.
    Leaving,
}

impl Host {
    /// The units that `tenant` could have beside `occupants`.
    pub(crate) fn free_units(&self, tenant: &str, occupants: &[&Occupant]) -> Vec<&Unit> {
        let is_with_a_stranger = |unit: &&Unit| occupants.iter().any(|o| o.tenant != tenant && unit.is_used_by(o));
        let bridged = self.units.iter().filter(|unit| !unit.nvlinks.is_empty());
        let taken_links: BTreeSet<_> = bridged.filter(is_with_a_stranger).flat_map(|unit| &unit.nvlinks).collect();
        let is_free = |unit: &&Unit| {
            unit.access.admits(tenant)
                && !occupants.iter().any(|other| unit.is_used_by(other))
                && !unit.nvlinks.iter().any(|link| taken_links.contains(link))
        };
        self.units.iter().filter(is_free).collect()
    }

    /// The vCPUs and memory that are left beside `occupants`.
    pub(crate) fn left(&self, occupants: &[&Occupant]) -> (u32, u32) {
        occupants.iter().fold((self.vcpus, self.memory_mib), |(vcpus, memory_mib), other| {
            (vcpus.saturating_sub(other.vcpus), memory_mib.saturating_sub(other.memory_mib))
        })
    }

    pub(crate) fn admit(&mut self, id: &str, request: &Request, placement: &Placement) {
        for victim in self.occupants.iter_mut().filter(|occupant| placement.victims.contains(&occupant.id)) {
            victim.standing = Standing::Leaving;
        }
        let growth = placement.sizes.disk_mib.saturating_sub(request.home.as_ref().map_or(0, |(_, size)| *size));
        self.free_disk_mib =
            self.free_disk_mib.map(|free| free.saturating_sub(growth).saturating_sub(request.luggage_mib));
        self.occupants.push(Occupant {
            id: id.to_owned(),
            tenant: request.tenant.clone(),
            gpus: placement.gpus.clone(),
            vcpus: placement.sizes.vcpus,
            memory_mib: placement.sizes.memory_mib,
            standing: if request.spot { Standing::Spot { since_s: request.now_s } } else { Standing::OnDemand },
        });
    }
}

impl Unit {
    pub(crate) fn is_used_by(&self, occupant: &Occupant) -> bool {
        self.gpus.iter().any(|gpu| occupant.gpus.contains(gpu))
    }
}

impl Occupant {
    /// The GPU-seconds that evicting it would lose, if it may be evicted. A CPU-only VM counts as one GPU.
    pub(crate) fn eviction_cost(&self, now_s: u64) -> Option<u64> {
        match self.standing {
            Standing::Spot { since_s } => Some((now_s.saturating_sub(since_s) + 1) * self.gpus.len().max(1) as u64),
            Standing::OnDemand | Standing::Leaving => None,
        }
    }
}
