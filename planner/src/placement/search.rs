//! Tries a request's options in turn, until the scheduler finds room under one of them.
//!
//! Each pool is tried in rounds that allow more and more evictions, and each round goes over all of the pool's options.
//! So a free place under any offer wins over an eviction, and a low bid is displaced before a higher one.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::v1;
use gpucloud_common::Rejection;
use gpucloud_common::ids::{HostId, PoolId};
use gpucloud_scheduler::{self as scheduler, GroupMember, PinnedHost, Refusal, Request};
use gpucloud_state::proto::Placement;
use gpucloud_state::{Host, State, Store, Vm};

use super::denial::{Denial, NoRoom, describe_refusal};
use super::fleet_view::FleetView;
use super::options::{Obstacle, PlacementOption, options_in_pool, pools_for};
use super::scheduler_request::{QuotaOutcome, apply_quotas, data_host_id, request_for_any_host, requests_near_data};
use crate::images::default_image;

/// A spot request gets at most this many rounds for the bids that it could displace. Further bids share rounds.
const MAX_BID_ROUNDS: usize = 32;

pub(super) enum PlacementError {
    /// There is no room, quota or open offer now. Waiting may change that.
    NoRoomNow(Denial),
    /// No waiting can make the request acceptable.
    Rejected(Rejection),
}

impl From<Rejection> for PlacementError {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(rejection)
    }
}

/// The search for the places of VMs that have the same spec and start together. All of them get a place under one
/// option, or none does.
pub(super) struct Search<'a> {
    pub state: &'a State,
    pub vms: &'a [&'a Vm],
    /// A share that ties the VMs to its host.
    pub share: Option<&'a Store>,
    /// Whether a VM that has a disk may go to another host if its own host has no room.
    pub may_move_disk: bool,
}

/// The options of each pool, in the order of the pools.
type OptionsByPool<'a> = Vec<Vec<PlacementOption<'a>>>;

/// Identifies an option within [`OptionsByPool`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OptionIndex {
    pool: usize,
    option: usize,
}

impl<'a> Search<'a> {
    pub fn new(state: &'a State, vms: &'a [&'a Vm]) -> Result<Self, Rejection> {
        Ok(Self { state, vms, share: state.share_pinning_host(vms[0])?, may_move_disk: false })
    }

    /// The VMs have the same spec, so the first one speaks for all.
    pub fn first_vm(&self) -> &'a Vm {
        self.vms[0]
    }

    fn vm_count(&self) -> u32 {
        self.vms.len() as u32
    }

    /// Returns one placement for each VM, and records the placements in `fleet`.
    pub fn place(&self, fleet: &mut FleetView) -> Result<Vec<Placement>, PlacementError> {
        let options_by_pool = self.list_options(fleet.now_ms)?;
        // A later round replaces an option's denial, because its evictions brought the request closer to fitting.
        let mut denials = BTreeMap::new();
        for (pool_index, options) in options_by_pool.iter().enumerate() {
            for eviction_bid in self.eviction_bids_by_round(fleet, options) {
                for (option_index, option) in options.iter().enumerate() {
                    if option.obstacle.is_some() {
                        continue;
                    }
                    let denial = match self.try_option(fleet, option, eviction_bid) {
                        Ok(placements) => return Ok(placements),
                        Err(denial) => denial,
                    };
                    denials.insert(OptionIndex { pool: pool_index, option: option_index }, denial);
                }
            }
        }
        Err(PlacementError::NoRoomNow(self.combine_denials(fleet, &options_by_pool, denials)))
    }

    /// Whether the VMs could ever get their places by waiting in the queue. Fails if a quota is too small for them even
    /// with nothing else in use.
    pub fn could_wait(&self, fleet: &mut FleetView) -> Result<bool, Rejection> {
        let mut outcome = Ok(false);
        for option in self.list_options(fleet.now_ms)?.iter().flatten() {
            if matches!(option.obstacle, Some(Obstacle::Permanent(_))) {
                continue;
            }
            match self.would_fit_if_empty(fleet, option) {
                Ok(true) => return Ok(true),
                Ok(false) if self.state.hosts_in(option.pool).any(|host| is_yet_to_report(host, fleet.now_ms)) => {
                    return Ok(true);
                }
                Ok(false) => {}
                Err(over_quota) => outcome = Err(over_quota),
            }
        }
        outcome
    }

    /// Returns the pool and the request with which the VMs will most likely get their places. Returns `None` if every
    /// option that could serve them has an obstacle.
    pub fn likely_request(&self, fleet: &mut FleetView) -> Option<(PoolId, Request)> {
        let vm = self.first_vm();
        let options = self.list_options(fleet.now_ms).ok()?;
        let mut open = options.iter().flatten().filter(|option| option.obstacle.is_none());
        let option = open.find(|option| self.would_fit_if_empty(fleet, option).unwrap_or(false))?;
        let any_host = request_for_any_host(self.state, fleet, vm, self.vm_count(), option);
        let request = requests_near_data(self.state, vm, self.share, true, any_host).pop()?;
        Some((option.pool.id.clone(), request))
    }

    fn list_options(&self, now_ms: i64) -> Result<OptionsByPool<'a>, Rejection> {
        let state = self.state;
        let vm = self.first_vm();
        let data_host = data_host_id(state, vm, self.share).and_then(|id| state.fleet.hosts.get(id));
        let pools = pools_for(state, vm, data_host)?;
        pools.into_iter().map(|pool| options_in_pool(state, vm, self.vm_count(), pool, now_ms)).collect()
    }

    /// Returns the [`Request::eviction_bid`] for each round over one pool's options.
    fn eviction_bids_by_round(&self, fleet: &mut FleetView, options: &[PlacementOption]) -> Vec<Option<u64>> {
        const EVICT_NOBODY: Option<u64> = Some(0);
        const EVICT_AS_USUAL: Option<u64> = None;

        // Without offers there is only one option, and the scheduler itself prefers a free place to an eviction.
        let Some(rental) = options.iter().find(|option| option.offer.is_some()) else { return vec![EVICT_AS_USUAL] };
        let spec = &self.first_vm().spec;
        if !spec.spot {
            return vec![EVICT_NOBODY, EVICT_AS_USUAL];
        }
        let mut rounds = vec![EVICT_NOBODY];
        let own_bid = spec.max_price_micros.unwrap_or(0).unsigned_abs();
        if own_bid == 0 {
            return rounds;
        }
        let placed_vms = fleet.pool_mut(&rental.pool.id).hosts.hosts().flat_map(|host| &host.vms);
        let affordable_bids: BTreeSet<_> =
            placed_vms.filter_map(|vm| vm.bid_to_evict).filter(|needed| *needed <= own_bid).collect();
        let ascending_bids = Vec::from_iter(affordable_bids);
        let bids_per_round = ascending_bids.len().div_ceil(MAX_BID_ROUNDS).max(1);
        rounds.extend(ascending_bids.chunks(bids_per_round).map(|bids| bids.last().copied()));
        rounds
    }

    fn try_option(
        &self,
        fleet: &mut FleetView,
        option: &PlacementOption,
        eviction_bid: Option<u64>,
    ) -> Result<Vec<Placement>, Denial> {
        let state = self.state;
        let vm = self.first_vm();
        let mut any_host = request_for_any_host(state, fleet, vm, self.vm_count(), option);
        // A spot VM that pays nothing makes no bid, and so evicts nobody.
        if !vm.spec.spot || option.offer.is_some() {
            any_host.eviction_bid = eviction_bid;
        }
        let quotas = apply_quotas(&mut any_host, vm, self.vm_count(), |demand| state.check_quota(&vm.owned(), demand));
        let other_model_over_quota = match quotas {
            QuotaOutcome::AllModelsAllowed => None,
            QuotaOutcome::SomeModelsRemoved(rejection) => Some(rejection),
            QuotaOutcome::Exceeded(rejection) => return Err(Denial::from_cause(rejection.message)),
        };

        let mut requests = requests_near_data(state, vm, self.share, self.may_move_disk, any_host);
        let refusal = match self.ask_scheduler(fleet, option, &requests) {
            Ok(placements) => {
                let vms_with_placements = self.vms.iter().zip(placements);
                let finish = |(vm, placement): (&&Vm, _)| self.finish_placement(fleet, vm, option, placement);
                return Ok(vms_with_placements.map(finish).collect());
            }
            Err(refusal) => refusal,
        };
        let no_room = NoRoom {
            pool_id: option.pool.id.clone(),
            is_providers_pool: option.pool.is_foreign_to(&vm.tenant_id),
            request: requests.pop().expect("there is at least one request"),
            closest_reason: refusal.closest_reason(),
            other_model_over_quota,
        };
        Err(Denial { cause: describe_refusal(state, vm, option.pool, &refusal), no_room: Some(Box::new(no_room)) })
    }

    /// `requests` are those of the first VM, the preferred one first.
    fn ask_scheduler(
        &self,
        fleet: &mut FleetView,
        option: &PlacementOption,
        requests: &[Request],
    ) -> Result<Vec<scheduler::Placement>, Refusal> {
        let preferred = &requests[0];
        // When a job runs again, each of its nodes has its own disk to go back to, so the requests differ.
        if self.vms.len() > 1 && self.vms.iter().any(|vm| vm.has_disk()) {
            let mut members = Vec::new();
            for vm in self.vms {
                let any_host = Request {
                    models: preferred.models.clone(),
                    eviction_bid: preferred.eviction_bid,
                    ..request_for_any_host(self.state, fleet, vm, self.vm_count(), option)
                };
                let requests = requests_near_data(self.state, vm, self.share, self.may_move_disk, any_host);
                members.push(GroupMember { vm_id: vm.id.as_str(), requests });
            }
            return fleet.pool_mut(&option.pool.id).hosts.place_different_vms(&members);
        }

        let vm_ids: Vec<_> = self.vms.iter().map(|vm| vm.id.as_str()).collect();
        let hosts = &mut fleet.pool_mut(&option.pool.id).hosts;
        let outcome = hosts.place_identical_vms(&vm_ids, preferred);
        match requests.get(1) {
            Some(fallback) if outcome.is_err() => hosts.place_identical_vms(&vm_ids, fallback),
            _ => outcome,
        }
    }

    /// Adds what the scheduler does not decide: the default image, and the terms of the rental.
    fn finish_placement(
        &self,
        fleet: &mut FleetView,
        vm: &Vm,
        option: &PlacementOption,
        placement: scheduler::Placement,
    ) -> Placement {
        fleet.mark_tentative(self.state, &placement);
        let scheduler::Placement { host, gpus, sizes, victims } = placement;
        let image =
            if vm.takes_any_image() { Some(default_image(self.state, vm, &HostId::from(&host), &gpus)) } else { None };
        Placement {
            host_id: host,
            gpus,
            sizes: Some(v1::Sizes { vcpus: sizes.vcpus, memory_mib: sizes.memory_mib, disk_mib: sizes.disk_mib }),
            victim_ids: victims,
            image,
            offer_id: option.offer.map(|offer| offer.id.to_string()).unwrap_or_default(),
            close_time_ms: option.close_time_ms.unwrap_or(0),
        }
    }

    /// Whether the VMs would fit under `option` if nothing else ran. Fails if a quota would be exceeded even then.
    fn would_fit_if_empty(&self, fleet: &mut FleetView, option: &PlacementOption) -> Result<bool, Rejection> {
        let state = self.state;
        let vm = self.first_vm();
        let mut request = request_for_any_host(state, fleet, vm, self.vm_count(), option);
        request.max_default_disk_mib = None;
        // A disk or a volume can move to another host in time, but the VM must go to its share.
        let share_host_id = self.share.and_then(|share| share.host_id.as_ref());
        request.pinned_host = share_host_id.map(|id| PinnedHost { id: id.to_string(), existing_disk_mib: 0 });
        let quotas = apply_quotas(&mut request, vm, self.vm_count(), |demand| {
            state.access.check_quota_when_idle(&vm.owned(), demand)
        });
        if let QuotaOutcome::Exceeded(rejection) = quotas {
            return Err(rejection);
        }
        Ok(fleet.pool_mut(&option.pool.id).hosts.would_fit_if_empty(&request, self.vm_count()))
    }

    /// Makes one denial out of those of all options: the denial that came closest to fitting, followed by the
    /// obstacles.
    ///
    /// An option under which the VMs would never fit, such as an offer of another model, is irrelevant to the user. It
    /// is mentioned only if there is nothing else to say.
    fn combine_denials(
        &self,
        fleet: &mut FleetView,
        options_by_pool: &OptionsByPool,
        mut denials: BTreeMap<OptionIndex, Denial>,
    ) -> Denial {
        let mut relevant_denials = Vec::new();
        let mut irrelevant_denials = Vec::new();
        let mut obstacles = Vec::new();
        for (pool_index, options) in options_by_pool.iter().enumerate() {
            for (option_index, option) in options.iter().enumerate() {
                let is_only_option = options_by_pool.len() == 1 && options.len() == 1 && option.obstacle.is_none();
                let is_relevant = is_only_option || self.would_fit_if_empty(fleet, option).unwrap_or(true);
                let denial = denials.remove(&OptionIndex { pool: pool_index, option: option_index });
                if !is_relevant {
                    irrelevant_denials.extend(denial);
                    continue;
                }
                relevant_denials.extend(denial);
                if let Some(obstacle) = &option.obstacle
                    && !obstacles.contains(&obstacle.message())
                {
                    obstacles.push(obstacle.message());
                }
            }
        }

        let closest = |denials: Vec<Denial>| denials.into_iter().max_by_key(Denial::closest_reason);
        if let Some(mut denial) = closest(relevant_denials) {
            for obstacle in obstacles {
                denial.cause = format!("{}; {obstacle}", denial.cause);
            }
            return denial;
        }
        if !obstacles.is_empty() {
            return Denial::from_cause(obstacles.join("; "));
        }
        closest(irrelevant_denials).unwrap_or_else(|| {
            let gpu = self.first_vm().spec.gpu();
            Denial::from_cause(format!("no capacity for {gpu}: its pool has no such offer; see `gcloudctl offer list`"))
        })
    }
}

/// Whether the host has only just joined, so that nobody knows yet what it could run.
fn is_yet_to_report(host: &Host, now_ms: i64) -> bool {
    const PATIENCE_MS: i64 = 5 * 60_000;
    host.inventory.capacity.is_none() && now_ms - host.join_time_ms < PATIENCE_MS
}
