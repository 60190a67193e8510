//! Places several VMs that must start together: either all of them get a place, or none does.
//!
//! Identical VMs usually work on one task, so they get one GPU model and one rack where possible, and few hosts. Each
//! attempt records its placements in the fleet as it goes, and is rolled back if some VM finds no place.

use std::collections::BTreeMap;

use crate::fleet::IndexedHost;
use crate::host::UnitModels;
use crate::search::Start;
use crate::{Fleet, Host, PinnedHost, Placement, Refusal, Request};

/// One VM of a group whose VMs have different needs.
pub struct GroupMember<'a> {
    pub vm_id: &'a str,
    /// The requests to try for this VM, the preferred one first. There must be at least one.
    pub requests: Vec<Request>,
}

/// The placements that an attempt has recorded so far.
#[derive(Default)]
struct Attempt {
    placements: Vec<Placement>,
    /// A copy of each host from before each change, the oldest first.
    hosts_before: Vec<Host>,
}

/// The GPUs of one model, either in one rack or in the whole fleet.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Subset<'a> {
    rack: Option<&'a String>,
    rank: u32,
    models: &'a UnitModels,
}

impl Fleet {
    /// Places VMs that all have the same request, and records them in the fleet. A refusal leaves the fleet as it was.
    pub fn place_identical_vms(&mut self, vm_ids: &[&str], request: &Request) -> Result<Vec<Placement>, Refusal> {
        if let [vm_id] = vm_ids {
            let placement = self.place(request)?;
            self.record_placement(vm_id, request, &placement);
            return Ok(vec![placement]);
        }
        // Closeness is not worth an eviction, so all attempts that start at once come before any attempt that may
        // evict.
        let narrowed = self.narrow_to_models_and_racks(request, vm_ids.len());
        let starting_now = narrowed.iter().chain([request]).map(|request| (request, Start::Now));
        let starting_later = narrowed.iter().map(|request| (request, Start::NowOrLater));
        for (request, start) in starting_now.chain(starting_later) {
            let attempt = self.place_as_many_as_fit(vm_ids, request, start);
            if attempt.placements.len() == vm_ids.len() {
                return Ok(attempt.placements);
            }
            self.roll_back(attempt);
        }

        let attempt = self.place_as_many_as_fit(vm_ids, request, Start::NowOrLater);
        if attempt.placements.len() == vm_ids.len() {
            return Ok(attempt.placements);
        }
        Err(self.refuse_group(attempt, request, vm_ids.len()))
    }

    /// Places VMs that have different requests, and records them in the fleet. A refusal leaves the fleet as it was.
    pub fn place_different_vms(&mut self, members: &[GroupMember]) -> Result<Vec<Placement>, Refusal> {
        let mut attempt = Attempt::default();
        for GroupMember { vm_id, requests } in members {
            let found = requests.iter().find_map(|request| Some((request, self.search(request, Start::NowOrLater)?)));
            if let Some((request, placement)) = found {
                self.record_in_attempt(&mut attempt, vm_id, request, placement);
            } else if let Some(last_request) = requests.last() {
                return Err(self.refuse_group(attempt, last_request, members.len()));
            }
        }
        Ok(attempt.placements)
    }

    /// Returns a copy of `request` for each model and rack that has enough GPUs for `vm_count` VMs.
    ///
    /// The copies for one rack come before those for the whole fleet. After that, the cheapest model comes first, and
    /// then the subset with the fewest GPUs.
    fn narrow_to_models_and_racks(&self, request: &Request, vm_count: usize) -> Vec<Request> {
        let mut gpus_by_subset = BTreeMap::<Subset, usize>::new();
        for IndexedHost { host, summary } in &self.hosts {
            for counts in summary.class.obtainable_models(request) {
                let in_fleet = Subset { rack: None, rank: counts.rank, models: &counts.models };
                if !host.rack.is_empty() {
                    let in_rack = Subset { rack: Some(&host.rack), ..in_fleet };
                    *gpus_by_subset.entry(in_rack).or_default() += counts.reclaimable;
                }
                *gpus_by_subset.entry(in_fleet).or_default() += counts.reclaimable;
            }
        }
        let needed_gpus = vm_count * request.gpu_count();
        let mut subsets: Vec<_> = gpus_by_subset.into_iter().filter(|(_, gpus)| *gpus >= needed_gpus).collect();
        subsets.sort_by_key(|(subset, gpus)| (subset.rack.is_none(), subset.rank, *gpus));
        let narrow = |subset: Subset| Request {
            models: subset.models.iter().cloned().collect(),
            required_capabilities: request.required_capabilities.iter().chain(subset.rack).cloned().collect(),
            ..request.clone()
        };
        subsets.into_iter().map(|(subset, _)| narrow(subset)).collect()
    }

    /// Places the VMs in batches. Each batch goes to one host, and is as large as any host has room for.
    fn place_as_many_as_fit(&mut self, vm_ids: &[&str], request: &Request, start: Start) -> Attempt {
        let mut attempt = Attempt::default();
        let mut batch_size = vm_ids.len();
        while batch_size > 0 {
            let placed_before = attempt.placements.len();
            let batch = &vm_ids[placed_before..placed_before + batch_size];
            if let [vm_id] = batch {
                // Evictions are weighed for one VM at a time, so that no VM is evicted merely to keep a batch together.
                if let Some(placement) = self.search(request, start) {
                    self.record_in_attempt(&mut attempt, vm_id, request, placement);
                }
            } else {
                self.place_batch_on_one_host(&mut attempt, batch, request);
            }
            if attempt.placements.len() == placed_before {
                batch_size -= 1;
            }
            batch_size = batch_size.min(vm_ids.len() - attempt.placements.len());
        }
        attempt
    }

    /// Finds a host that has room now for the whole batch as one large VM, and places the VMs there one by one. Fewer
    /// may fit than the sum promised, since each VM needs whole units and a disk of its own.
    fn place_batch_on_one_host(&mut self, attempt: &mut Attempt, vm_ids: &[&str], request: &Request) {
        let vm_count = vm_ids.len() as u32;
        let whole_batch = Request {
            gpus: request.gpus * vm_count,
            vcpus: request.vcpus.map(|vcpus| vcpus.saturating_mul(vm_count)),
            memory_mib: request.memory_mib.map(|mib| mib.saturating_mul(vm_count)),
            ..request.clone()
        };
        let Some(Placement { host, .. }) = self.search(&whole_batch, Start::Now) else { return };
        let pinned_host = PinnedHost { id: host, existing_disk_mib: request.existing_disk_mib() };
        let on_that_host = Request { pinned_host: Some(pinned_host), ..request.clone() };
        for vm_id in vm_ids {
            let Some(placement) = self.search(&on_that_host, Start::Now) else { break };
            self.record_in_attempt(attempt, vm_id, request, placement);
        }
    }

    fn record_in_attempt(&mut self, attempt: &mut Attempt, vm_id: &str, request: &Request, placement: Placement) {
        // The victims of a placement can be on any host of its circuit.
        let index = self.index_by_id[&placement.host];
        let affected = self.circuit_neighbours(index).chain([index]);
        attempt.hosts_before.extend(affected.map(|index| self.hosts[index].host.clone()));
        self.record_placement(vm_id, request, &placement);
        attempt.placements.push(placement);
    }

    /// Explains why the next VM does not fit beside those that `attempt` has placed, and then rolls the attempt back.
    fn refuse_group(&mut self, attempt: Attempt, request: &Request, requested_vms: usize) -> Refusal {
        let refusal = Refusal { requested_vms, fitting_vms: attempt.placements.len(), ..self.explain_refusal(request) };
        self.roll_back(attempt);
        refusal
    }

    fn roll_back(&mut self, attempt: Attempt) {
        for host in attempt.hosts_before.into_iter().rev() {
            self.put_host(host);
        }
    }
}
