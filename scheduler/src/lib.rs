//! Pure scheduling: a fleet and a request give a placement with its victims, or the reasons why there is none.

mod class;
mod cost;
mod evict;
mod fleet;
mod gang;
mod hold;
mod host;
pub mod queue;
mod refusal;
pub mod replay;
mod search;
mod site;
mod topology;

pub use fleet::Fleet;
pub use host::{Access, Circuit, Host, Occupant, Power, Sizes, Standing, Unit};
pub use refusal::{Obstacle, Refusal};

/// One VM's needs. A size that is `None` takes the host's default, or less if less is free.
#[derive(Debug, Clone, Default)]
pub struct Request {
    pub tenant: String,
    pub gpus: u32,
    /// The names of the models that will do. All of a VM's GPUs are of one model, unless a unit mixes them.
    pub models: Vec<String>,
    /// It takes the cheapest of those, however scarce that is.
    pub by_price: bool,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// The most that a default disk may have.
    pub disk_allowance_mib: Option<u32>,
    /// A lack of room on a host does not shrink a default disk below this. The request waits instead.
    pub min_default_disk_mib: u32,
    pub spot: bool,
    /// It evicts only spot VMs whose stake is at most this. Without one, an on-demand request evicts any, and a spot
    /// request none.
    pub reach: Option<u64>,
    /// It is the owner's, and evicts any spot VM that has a stake, however young.
    pub takes_back: bool,
    /// Its own, as a spot VM. Without one no reach is enough.
    pub stake: Option<u64>,
    /// It takes only the units of this lot. Without one it takes any.
    pub lot: Option<String>,
    pub image: String,
    /// Hosts can fetch it from each other.
    pub image_is_shared: bool,
    /// Each must be among a host's offers.
    pub needs: Vec<String>,
    /// The only host that will do, and the size that the VM's disk has there now.
    pub home: Option<(String, u32)>,
    /// For its volumes and shares, beside its own disk.
    pub luggage_mib: u32,
    /// It is stopped after this long.
    pub lifetime_s: Option<u64>,
    /// On the clock of [`Standing`].
    pub now_s: u64,
    /// No spot VM is evicted before it has run for this long.
    pub spot_guarantee_s: u64,
}

impl Request {
    fn may_evict(&self) -> bool {
        self.takes_back || self.reach.map_or(!self.spot, |reach| reach > 0)
    }

    fn reaches(&self, occupant: &Occupant) -> bool {
        self.reach.map_or(!self.spot, |reach| occupant.stake.is_some_and(|stake| stake <= reach))
    }

    fn takes(&self, unit: &Unit) -> bool {
        self.lot.as_ref().is_none_or(|lot| *lot == unit.lot)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    pub host: String,
    /// Addresses on that host.
    pub gpus: Vec<String>,
    pub sizes: Sizes,
    /// The spot VMs that must go first: of that host, or of others on its circuit.
    pub victims: Vec<String>,
}

#[cfg(test)]
mod tests;
