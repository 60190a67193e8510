//! The scheduler's view of the fleet, and the requests that VMs make of it.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::v1;
use gpucloud_common::Rejection;
use gpucloud_common::guest::DEFAULT_IMAGE;
use gpucloud_common::ids::HostId;
use gpucloud_scheduler::{self as scheduler, Obstacle, Request};
use gpucloud_state::store::{Host, Placement, Store, Vm};
use gpucloud_state::{CLOUD, Demand, Object, State};

use super::host_view::{Models, Presence, accepted, host_view, seconds};
use super::reasons::explain;
use super::ways::{Way, pools_for, ways_in};
use crate::images;

/// The least that a default disk shrinks to.
const MIN_DISK_MIB: u32 = 2048;
/// A job can wait for room, so a full host does not shrink its default disk below this.
const MIN_DEFAULT_JOB_DISK_MIB: u32 = 10 << 10;
/// Many jobs run side by side, so a job's default disk is smaller than a VM's.
pub const MAX_DEFAULT_JOB_DISK_MIB: u32 = 50 << 10;
/// Of the bids that one VM could displace, at most so many are tried one by one.
const MAX_BID_LEVELS: usize = 32;

/// The hosts of one pool.
#[derive(Default)]
pub struct Venue {
    pub hosts: scheduler::Fleet,
    models: Models,
}

/// The fleet as of the last refresh, plus the decisions made on it since.
#[derive(Default)]
pub struct Fleet {
    /// By the ids of their pools.
    venues: BTreeMap<String, Venue>,
    /// Those that a decision has changed, which may not have been committed.
    admitted: BTreeSet<HostId>,
    is_filled: bool,
    pub now_ms: i64,
}

/// Why VMs have no place.
pub struct Denial {
    pub cause: String,
    advice: String,
    /// The pool in which hosts may be kept for them, and what they would ask for there once there is room.
    pub claim: Option<(String, Box<Request>)>,
    /// How near they came to fitting.
    closest: Option<Obstacle>,
}

impl Denial {
    fn because(cause: String) -> Self {
        Self { cause, advice: String::new(), claim: None, closest: None }
    }

    pub fn into_rejection(self) -> Rejection {
        let advice = if self.advice.is_empty() { String::new() } else { format!(". {}", self.advice) };
        Rejection::exhausted(self.cause + &advice)
    }
}

/// The outer error is one that no waiting mends.
pub type Decision = Result<Result<Vec<Placement>, Denial>, Rejection>;

impl Fleet {
    /// It takes time only for the hosts that have changed.
    pub fn refresh(
        &mut self,
        state: &State,
        relinked: BTreeSet<HostId>,
        presence: impl Fn(&HostId) -> Presence,
        now_ms: i64,
    ) {
        let mut changed = state.take_touched_hosts();
        changed.extend(relinked.into_iter().chain(std::mem::take(&mut self.admitted)));
        let hosts = changed.iter().map(|id| state.fleet.hosts.get(id)).collect::<Option<Vec<_>>>();
        // It was removed, and has joined another pool.
        let has_moved = |host: &&Host| {
            let own = &state.pool_of(host).id;
            self.venues.get(own).is_none_or(|venue| !venue.hosts.has(&host.id))
                && self.venues.values().any(|venue| venue.hosts.has(&host.id))
        };
        let hosts = hosts.filter(|hosts| self.is_filled && !hosts.iter().any(has_moved)).unwrap_or_else(|| {
            *self = Self { is_filled: true, ..Self::default() };
            state.fleet.hosts.in_scope(CLOUD, "").collect()
        });
        for host in &hosts {
            let known = &mut self.venue(&state.pool_of(host).id).models;
            for model in &host.inventory().models {
                if known.get(&model.name) != Some(model) {
                    known.insert(model.name.clone(), model.clone());
                }
            }
        }
        for host in hosts {
            let venue = self.venue(&state.pool_of(host).id);
            venue.hosts.put(host_view(state, &venue.models, host, presence(&host.id())));
        }
        self.retain_holds(|waiter| state.compute.vms.get(&waiter.into()).is_some_and(Vm::is_in_line));
        self.now_ms = now_ms;
    }

    pub fn venue(&mut self, pool_id: &str) -> &mut Venue {
        self.venues.entry(pool_id.to_owned()).or_default()
    }

    pub fn retain_holds(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.venues.values_mut().for_each(|venue| venue.hosts.retain_holds(&is_kept));
    }

    /// For any host of that way, and any model that it accepts.
    fn request(&mut self, state: &State, vm: &Vm, count: u32, way: &Way) -> Request {
        let known = &self.venue(&way.pool.id).models;
        let (spec, mut models) = (vm.spec(), accepted(known, vm.spec().gpu()));
        let will_do =
            |model: &v1::GpuModel| images::suits(vm, model) && way.offer.is_none_or(|offer| model.matches(&offer.gpu));
        models.retain(|name| known.get(name).is_some_and(will_do));
        let bid = way.offer.filter(|_| spec.spot).map(|offer| spec.max_price_micros.unwrap_or(offer.price_for(true)));
        let allowance_mib = state.disk_allowance_mib(&vm.owned()).map(|mib| mib / count);
        // Any host that can have the base image can have the other defaults.
        let image = if spec.image.is_empty() { DEFAULT_IMAGE } else { &spec.image };
        Request {
            tenant: vm.tenant_id.clone(),
            gpus: spec.gpu().count,
            models,
            by_price: spec.gpu().min_vram_mib > 0,
            vcpus: spec.vcpus,
            memory_mib: spec.memory_mib,
            disk_mib: vm.has_disk().then(|| vm.sizes().disk_mib).or(spec.disk_mib),
            disk_allowance_mib: allowance_mib
                .into_iter()
                .chain((!vm.job_id.is_empty()).then_some(MAX_DEFAULT_JOB_DISK_MIB))
                .min(),
            min_default_disk_mib: if vm.job_id.is_empty() { 0 } else { MIN_DEFAULT_JOB_DISK_MIB },
            spot: spec.spot,
            reach: None,
            takes_back: way.takes_back,
            stake: bid.map(|bid| state.stake_over(bid).unsigned_abs()),
            lot: way.lot.map(String::from),
            image: image.to_owned(),
            // A disk that moves takes its image along.
            image_is_shared: vm.has_disk() || state.compute.images.contains_key(image),
            needs: state.needs_of(vm).into_iter().map(|need| need.key).collect(),
            home: None,
            luggage_mib: state.luggage_mib(vm, None),
            lifetime_s: state.timeouts_of(vm).max_duration_s.map(u64::from),
            now_s: seconds(self.now_ms),
            spot_guarantee_s: state.spot_min_runtime_s().into(),
        }
    }

    /// Keeps the models that `check` allows. Fails if that leaves none, and else returns why any was dropped.
    fn narrow(
        request: &mut Request,
        vm: &Vm,
        count: u32,
        check: impl Fn(Demand) -> Result<(), Rejection>,
    ) -> Result<Option<Rejection>, Rejection> {
        let disk_mib = if vm.has_disk() { 0 } else { request.disk_mib.unwrap_or(MIN_DISK_MIB).saturating_mul(count) };
        let (spot, gpus, mut dropped) = (request.spot, request.gpus * count, None);
        let check = |model: &str| check(Demand { spot, gpus: &[(model, gpus)], disk_mib });
        check("")?;
        request.models.retain(|model| check(model).map_err(|excess| dropped = Some(excess)).is_ok());
        match dropped {
            Some(excess) if request.models.is_empty() => Err(excess),
            dropped => Ok(dropped),
        }
    }

    /// Whether they would fit that way if nothing else ran.
    fn could_ever_place(&mut self, state: &State, vms: &[&Vm], way: &Way) -> Result<bool, Rejection> {
        let (vm, count) = (vms[0], vms.len() as u32);
        let mut request = Request { disk_allowance_mib: None, ..self.request(state, vm, count, way) };
        Self::narrow(&mut request, vm, count, |demand| state.check_quota_ever(&vm.owned(), demand))?;
        request.home = state.host_of_shares(vm)?.map(|share| (share.host_id.clone(), 0));
        Ok(self.venue(&way.pool.id).hosts.could_ever_place(&request, count))
    }

    /// For each pool in turn.
    fn ways<'a>(&self, state: &'a State, vms: &[&'a Vm]) -> Result<Vec<Vec<Way<'a>>>, Rejection> {
        let vm = vms[0];
        let anchor = anchor_of(state, vm, state.host_of_shares(vm)?).and_then(|id| state.fleet.hosts.get(&id.into()));
        let in_pool = |pool| ways_in(state, vm, vms.len() as u32, pool, self.now_ms);
        pools_for(state, vm, anchor)?.into_iter().map(in_pool).collect()
    }

    /// Refuses what would wait for good.
    pub fn check_may_wait(&mut self, state: &State, vms: &[&Vm], denial: Denial) -> Result<String, Rejection> {
        let (ways, mut over_quota) = (self.ways(state, vms)?.concat(), None);
        for way in ways.iter().filter(|way| !way.is_hopeless) {
            match self.could_ever_place(state, vms, way) {
                Ok(true) => return Ok(denial.cause),
                Ok(false) => {}
                Err(excess) => over_quota = Some(excess),
            }
        }
        let advice = "It is not queued, since it would not fit in an empty cloud either".to_owned();
        Err(over_quota.unwrap_or_else(|| Denial { advice, ..denial }.into_rejection()))
    }

    /// How far it may reach in each round over a pool's ways. A free place on any offer goes before an eviction, and a
    /// low bid is displaced before a higher one.
    fn reaches(&mut self, vm: &Vm, ways: &[Way]) -> Vec<Option<u64>> {
        let Some(way) = ways.iter().find(|way| way.offer.is_some()) else { return vec![None] };
        if !vm.spec().spot {
            return vec![Some(0), None];
        }
        let bid = vm.spec().max_price_micros.unwrap_or(0).unsigned_abs();
        let hosts = self.venue(&way.pool.id).hosts.hosts().filter(|_| bid > 0);
        let stakes = hosts.flat_map(|host| &host.occupants).filter_map(|it| it.stake).filter(|stake| *stake <= bid);
        let stakes = Vec::from_iter(stakes.collect::<BTreeSet<_>>());
        let levels = stakes.chunks(stakes.len().div_ceil(MAX_BID_LEVELS).max(1)).filter_map(|level| level.last());
        [0].into_iter().chain(levels.copied()).map(Some).collect()
    }

    /// Of like VMs, all or none, and all in one way.
    pub fn place(&mut self, state: &State, vms: &[&Vm], may_move: bool) -> Decision {
        let (pools, mut denials) = (self.ways(state, vms)?, BTreeMap::new());
        for (pool, ways) in pools.iter().enumerate() {
            for reach in self.reaches(vms[0], ways) {
                for (position, way) in ways.iter().enumerate().filter(|(_, way)| way.bar.is_none()) {
                    match self.place_by(state, vms, may_move, way, reach)? {
                        Ok(placements) => return Ok(Ok(placements)),
                        Err(denial) => drop(denials.insert((pool, position), denial)),
                    }
                }
            }
        }
        let (mut open, mut bars) = (Vec::new(), Vec::new());
        for (pool, ways) in pools.iter().enumerate() {
            for (position, way) in ways.iter().enumerate() {
                let is_only = pools.len() == 1 && ways.len() == 1 && way.bar.is_none();
                let matters = is_only || self.could_ever_place(state, vms, way).unwrap_or(true);
                open.extend(denials.remove(&(pool, position)).map(|denial| (matters, denial)));
                bars.extend(way.bar.clone().filter(|bar| matters && !bars.contains(bar)));
            }
        }
        let best = open.into_iter().max_by_key(|(matters, denial)| (*matters, denial.closest));
        Ok(Err(match best.filter(|(matters, _)| *matters || bars.is_empty()) {
            Some((_, denial)) => Denial { cause: [vec![denial.cause], bars].concat().join("; "), ..denial },
            None if bars.is_empty() => Denial::because(format!(
                "no capacity for {}: its pool has no such offer; see `gcloudctl offer list`",
                vms[0].spec().gpu()
            )),
            None => Denial::because(bars.join("; ")),
        }))
    }

    /// Where their shares are, or else where a disk or a volume is, or else anywhere. With `may_move`, a VM that has a
    /// disk goes elsewhere too if its host has no room.
    fn place_by(&mut self, state: &State, vms: &[&Vm], may_move: bool, way: &Way, reach: Option<u64>) -> Decision {
        let (vm, ids) = (vms[0], vms.iter().map(|vm| vm.id.as_str()).collect::<Vec<_>>());
        let (share, count) = (state.host_of_shares(vm)?, ids.len() as u32);
        // Only a renter outbids anybody.
        let reach = reach.filter(|_| !vm.spec().spot || way.offer.is_some());
        let mut anywhere = Request { reach, ..self.request(state, vm, count, way) };
        let over_quota = match Self::narrow(&mut anywhere, vm, count, |demand| state.check_quota(&vm.owned(), demand)) {
            Ok(dropped) => dropped,
            Err(excess) => return Ok(Err(Denial::because(excess.message))),
        };
        let mut options = options_for(state, vm, share, may_move, anywhere);
        // Each of a job's nodes has a disk to go back to.
        let placed = if count > 1 && vms.iter().any(|vm| vm.has_disk()) {
            let mut own =
                |vm| Request { models: options[0].models.clone(), reach, ..self.request(state, vm, count, way) };
            let wishes: Vec<_> =
                vms.iter().map(|vm| (vm.id.as_str(), options_for(state, vm, share, may_move, own(vm)))).collect();
            self.venue(&way.pool.id).hosts.place_each(&wishes)
        } else {
            let hosts = &mut self.venue(&way.pool.id).hosts;
            let first = hosts.place_together(&ids, &options[0]);
            first.or_else(|refusal| options.get(1).map_or(Err(refusal), |second| hosts.place_together(&ids, second)))
        };
        Ok(match placed {
            Ok(placements) => Ok(vms.iter().zip(placements).map(|(vm, it)| self.note(state, vm, way, it)).collect()),
            Err(refusal) => {
                let request = options.pop().expect("there is at least one");
                let advice = advice(state, vm, share, over_quota, &request);
                // A provider's hosts are not kept empty for somebody who pays nothing yet.
                let claim = (!way.pool.is_foreign_to(&vm.tenant_id)).then(|| (way.pool.id.clone(), request.into()));
                let closest = refusal.obstacles.first().map(|(obstacle, _)| *obstacle);
                Err(Denial { cause: explain(vm, way.pool, &state.needs_of(vm), &refusal), advice, claim, closest })
            }
        })
    }

    fn note(&mut self, state: &State, vm: &Vm, way: &Way, placement: scheduler::Placement) -> Placement {
        let victims = placement.victims.iter().filter_map(|id| state.compute.vms.get(&id.into())).map(|vm| &vm.host_id);
        self.admitted.extend(victims.chain([&placement.host]).map(HostId::from));
        let scheduler::Sizes { vcpus, memory_mib, disk_mib } = placement.sizes;
        let sizes = Some(v1::Sizes { vcpus, memory_mib, disk_mib });
        let image = vm.takes_any_image().then(|| images::default_for(state, vm, &placement.host, &placement.gpus));
        let (offer_id, close_time_ms) = (way.offer.map(|it| it.id.clone()).unwrap_or_default(), way.close_time_ms);
        let scheduler::Placement { host: host_id, gpus, victims: victim_ids, .. } = placement;
        Placement { host_id, gpus, sizes, victim_ids, image, offer_id, close_time_ms }
    }
}

fn advice(state: &State, vm: &Vm, share: Option<&Store>, over_quota: Option<Rejection>, request: &Request) -> String {
    let (host, name) = (anchor_of(state, vm, share).map_or("", |id| state.host_name(id)), &vm.name);
    match (share, over_quota) {
        (_, Some(excess)) => format!("Another model is {}", excess.message),
        (Some(share), _) => format!("It needs {}, which is on {host}; see `gcloudctl share move`", share.title()),
        _ if state.arrival_of(&vm.id).is_some() => {
            format!("It is moving to {host}; `gcloudctl vm move {name} --cancel` calls that off")
        }
        _ if vm.has_disk() => format!(
            "Its disk is on {host}{}. To reach its files without a GPU: `gcloudctl vm {}`",
            if request.home.is_none() { ", and no other host of that pool has room either" } else { "" },
            if vm.rental.is_some() { format!("start {name} --for-files") } else { format!("update {name} --gpu none") }
        ),
        _ if request.home.is_some() => format!("Its volumes cannot leave {host} just now"),
        _ if request.stake.is_some() => {
            "Ask for less, add --queue, or bid more; see `gcloudctl offer list --spot`".to_owned()
        }
        _ => "Ask for less, stop a VM, or add --queue".to_owned(),
    }
}

/// The host of its shares, or else of its disk or a volume.
fn anchor_of<'a>(state: &'a State, vm: &'a Vm, share: Option<&'a Store>) -> Option<&'a String> {
    let mut cargo = [vm.id.as_str()].into_iter().chain(vm.store_ids());
    share.map(|share| &share.host_id).or_else(|| cargo.find_map(|id| Some(&state.home_of(id)?.id)))
}

/// One or two, the better first.
fn options_for(state: &State, vm: &Vm, share: Option<&Store>, may_move: bool, anywhere: Request) -> Vec<Request> {
    let Some(host) = anchor_of(state, vm, share) else { return vec![anywhere] };
    let there = Request {
        home: Some((host.clone(), if vm.has_disk() && *host == vm.host_id { state.present_disk_mib(vm) } else { 0 })),
        luggage_mib: state.luggage_mib(vm, Some(host)),
        ..anywhere.clone()
    };
    let mut cargo = [vm.id.as_str()].into_iter().chain(vm.store_ids());
    let is_free_to_go =
        share.is_none() && (may_move || !vm.has_disk()) && cargo.all(|id| state.check_may_leave(id).is_ok());
    [there].into_iter().chain(is_free_to_go.then_some(anywhere)).collect()
}
