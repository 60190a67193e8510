//! Pure placement: a fleet and a request give a placement with its victims, or the reasons why there is none.

mod fit;
mod fleet;
mod index;
mod refusal;

pub use fleet::{Access, Host, Occupant, Sizes, Standing, Unit};
pub use index::Fleet;
pub use refusal::{Obstacle, Refusal};

/// One VM's needs. A size that is `None` takes the host's default, or less if less is free.
#[derive(Debug, Clone, Default)]
pub struct Request {
    pub tenant: String,
    pub gpus: u32,
    /// The names of the models that will do. All of a VM's GPUs are of one model, unless a unit mixes them.
    pub models: Vec<String>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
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
    /// On the clock of [`Standing::Spot`].
    pub now_s: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    pub host: String,
    /// Addresses on that host.
    pub gpus: Vec<String>,
    pub sizes: Sizes,
    /// The spot VMs that must go first.
    pub victims: Vec<String>,
}

/// Prefers, in this order: no eviction, no wait, the least work lost, the cheapest model, the fullest host.
///
/// It looks at every host. [`Fleet::place`] comes to as good a placement, and usually looks at one.
pub fn place(fleet: &[Host], request: &Request) -> Result<Placement, Refusal> {
    let mut best: Option<fit::Fit> = None;
    let mut obstacles = Vec::new();
    for host in fleet.iter().filter(|host| request.home.as_ref().is_none_or(|(home, _)| *home == host.id)) {
        match fit::on_host(host, request) {
            Ok(fit) if best.as_ref().is_none_or(|best| fit.cost < best.cost) => best = Some(fit),
            Ok(_) => {}
            Err(obstacle) => obstacles.push(obstacle),
        }
    }
    best.map(fit::Fit::into_placement).ok_or_else(|| Refusal::new(fleet, &request.tenant, obstacles))
}

#[cfg(test)]
mod tests;
