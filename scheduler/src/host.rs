//! A host as the scheduler sees it.

use std::collections::BTreeSet;
use std::sync::Arc;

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
    /// It cannot keep tenants apart, and so serves this one alone.
    pub only_tenant: Option<String>,
    pub images: Vec<String>,
    /// It can boot any image that the cloud shares.
    pub fetches_images: bool,
    /// What a request may need besides room, such as a network or data.
    pub offers: BTreeSet<String>,
    /// One of its offers, which the hosts that are close to it have too. Empty if it has none.
    pub rack: String,
    pub units: Vec<Unit>,
    pub vcpus: u32,
    pub memory_mib: u32,
    /// What no disk has reserved. Eviction frees none. `None` is unlimited.
    pub free_disk_mib: Option<u32>,
    /// Default sizes for each GPU. Where one is 0, `base_sizes` applies.
    pub share_per_gpu: Sizes,
    pub base_sizes: Sizes,
    pub power: Power,
    pub occupants: Vec<Occupant>,
}

#[derive(Debug, Clone, Default)]
pub struct Power {
    /// With all of its units idle.
    pub resting_watts: u32,
    pub limit_watts: Option<u32>,
    pub circuit: Option<Circuit>,
}

/// A limit that several hosts share.
#[derive(Debug, Clone, Default)]
pub struct Circuit {
    pub name: String,
    pub limit_watts: u32,
}

/// GPUs that can only be handed out together.
#[derive(Debug, Clone, Default)]
pub struct Unit {
    pub gpus: Vec<String>,
    /// Usually one. A request must accept them all.
    pub models: Arc<BTreeSet<String>>,
    pub rank: u32,
    pub access: Access,
    /// Units that go out on the same terms have the same.
    pub lot: String,
    /// Units of a host that have a name in common are bridged, and never go to two tenants.
    pub nvlinks: BTreeSet<String>,
    /// The PCIe switch above it. Empty for none.
    pub switch: String,
    pub numa_node: Option<u32>,
    /// What it can draw in a VM, beyond what it draws idle.
    pub extra_watts: u32,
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
    /// Of a spot VM: the least [`reach`](crate::Request::reach) that evicts it. It is above 0.
    pub stake: Option<u64>,
    /// These two tell what later requests will be like. The models that it would have taken, or none for any.
    pub models: Vec<String>,
    /// It chose its vCPUs and memory.
    pub is_sized: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    OnDemand {
        until_s: Option<u64>,
    },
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

    pub(crate) fn units_of<'a>(&'a self, occupant: &'a Occupant) -> impl Iterator<Item = &'a Unit> {
        self.units.iter().filter(|unit| unit.is_used_by(occupant))
    }
}

impl Unit {
    pub(crate) fn is_used_by(&self, occupant: &Occupant) -> bool {
        self.gpus.iter().any(|gpu| occupant.gpus.contains(gpu))
    }
}

pub(crate) fn count_gpus(units: &[&Unit]) -> usize {
    units.iter().map(|unit| unit.gpus.len()).sum()
}

impl Occupant {
    pub(crate) fn spot_since_s(&self) -> Option<u64> {
        if let Standing::Spot { since_s } = self.standing { Some(since_s) } else { None }
    }

    pub(crate) fn is_firm(&self) -> bool {
        matches!(self.standing, Standing::OnDemand { .. })
    }
}
