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
    /// A spot request evicts nobody.
    pub spot: bool,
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
