//! The scheduler's view of the fleet, and the requests that VMs make of it.

use std::collections::BTreeSet;

use gpucloud_api::guest::DEFAULT_IMAGE;
use gpucloud_api::ids::HostId;
use gpucloud_api::v1;
use gpucloud_scheduler::{self as scheduler, Request};
use tonic::Status;

use super::host_view::{Models, accepted, host_view, seconds};
use super::images;
use super::reasons::explain;
use crate::links::{Links, Presence};
use crate::state::store::{Placement, Store, Vm};
use crate::state::{CLOUD, Demand, Object, State};

/// The least that a default disk shrinks to.
const MIN_DISK_MIB: u32 = 2048;
/// A job's disk stays reserved for days after it, so its default is smaller than a VM's.
const MAX_DEFAULT_JOB_DISK_MIB: u32 = 50 << 10;

/// The fleet as of the last refresh, plus the decisions made on it since.
#[derive(Default)]
pub struct Fleet {
    pub hosts: scheduler::Fleet,
    models: Models,
    /// Those that a decision has changed, which may not have been committed.
    admitted: BTreeSet<HostId>,
    is_filled: bool,
    pub now_ms: i64,
}

/// Why VMs have no place.
pub struct Denial {
    pub cause: String,
    advice: String,
    /// What it would ask for once there is room. `None` while it is their quota that stops them.
    pub request: Option<Box<Request>>,
}

impl Denial {
    pub fn into_status(self) -> Status {
        let advice = if self.advice.is_empty() { String::new() } else { format!(". {}", self.advice) };
        Status::resource_exhausted(self.cause + &advice)
    }
}

/// The outer error is one that no waiting mends.
pub type Decision = Result<Result<Vec<Placement>, Denial>, Status>;

impl Fleet {
    pub fn refresh(&mut self, links: &Links, state: &State, now_ms: i64) {
        self.refresh_with(state, links.take_changed(), |host| links.presence(host), now_ms);
    }

    /// It takes time only for the hosts that have changed.
    pub fn refresh_with(
        &mut self,
        state: &State,
        relinked: BTreeSet<HostId>,
        presence: impl Fn(&HostId) -> Presence,
        now_ms: i64,
    ) {
        let mut changed = state.take_touched_hosts();
        changed.extend(relinked.into_iter().chain(std::mem::take(&mut self.admitted)));
        let hosts = changed.iter().map(|id| state.hosts.get(id)).collect::<Option<Vec<_>>>();
        let hosts = hosts.filter(|_| self.is_filled).unwrap_or_else(|| {
            *self = Self { is_filled: true, ..Self::default() };
            state.hosts.in_scope(CLOUD, "").collect()
        });
        for model in hosts.iter().flat_map(|host| &host.inventory().models) {
            if self.models.get(&model.name) != Some(model) {
                self.models.insert(model.name.clone(), model.clone());
            }
        }
        for host in hosts {
            self.hosts.put(host_view(state, &self.models, host, presence(&host.id())));
        }
        self.hosts.retain_holds(|waiter| state.vms.get(&waiter.into()).is_some_and(Vm::is_in_line));
        self.now_ms = now_ms;
    }

    /// For any host, and any model that it accepts.
    fn request(&self, state: &State, vm: &Vm, count: u32) -> Request {
        let (spec, mut models) = (vm.spec(), accepted(&self.models, vm.spec().gpu()));
        models.retain(|name| self.models.get(name).is_some_and(|model| images::suits(vm, model)));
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
            spot: spec.spot,
            image: image.to_owned(),
            // A disk that moves takes its image along.
            image_is_shared: vm.has_disk() || state.images.contains_key(image),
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
        check: impl Fn(Demand) -> Result<(), Status>,
    ) -> Result<Option<Status>, Status> {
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

    /// Refuses what would wait for good.
    pub fn check_may_wait(&self, state: &State, vms: &[&Vm], denial: Denial) -> Result<String, Status> {
        let (vm, count) = (vms[0], vms.len() as u32);
        let mut request = Request { disk_allowance_mib: None, ..self.request(state, vm, count) };
        Self::narrow(&mut request, vm, count, |demand| state.check_quota_ever(&vm.owned(), demand))?;
        request.home = state.host_of_shares(vm)?.map(|share| (share.host_id.clone(), 0));
        match self.hosts.could_ever_place(&request, count) {
            true => Ok(denial.cause),
            false => Err(Denial {
                advice: "It is not queued, since it would not fit in an empty cloud either".to_owned(),
                ..denial
            }
            .into_status()),
        }
    }

    /// Of like VMs, all or none: where their shares are, or else where a disk or a volume is, or else anywhere. With
    /// `may_move`, a VM that has a disk goes elsewhere too if its host has no room.
    pub fn place(&mut self, state: &State, vms: &[&Vm], may_move: bool) -> Decision {
        let (vm, ids) = (vms[0], vms.iter().map(|vm| vm.id.as_str()).collect::<Vec<_>>());
        let (share, count) = (state.host_of_shares(vm)?, ids.len() as u32);
        let mut anywhere = self.request(state, vm, count);
        let over_quota = match Self::narrow(&mut anywhere, vm, count, |demand| state.check_quota(&vm.owned(), demand)) {
            Ok(dropped) => dropped,
            Err(excess) => {
                return Ok(Err(Denial { cause: excess.message().to_owned(), advice: String::new(), request: None }));
            }
        };
        let anchor = anchor_of(state, vm, share);
        let mut options = options_for(state, vm, share, may_move, anywhere);
        // Each of a job's nodes has a disk to go back to.
        let placed = if count > 1 && vms.iter().any(|vm| vm.has_disk()) {
            let own = |vm: &Vm| Request { models: options[0].models.clone(), ..self.request(state, vm, count) };
            let wishes: Vec<_> =
                vms.iter().map(|vm| (vm.id.as_str(), options_for(state, vm, share, may_move, own(vm)))).collect();
            self.hosts.place_each(&wishes)
        } else {
            let first = self.hosts.place_together(&ids, &options[0]);
            first.or_else(|refusal| {
                options.get(1).map_or(Err(refusal), |second| self.hosts.place_together(&ids, second))
            })
        };
        let refusal = match placed {
            Ok(placements) => {
                return Ok(Ok(vms.iter().zip(placements).map(|(vm, it)| self.note(state, vm, it)).collect()));
            }
            Err(refusal) => refusal,
        };
        let request = options.pop().expect("there is at least one");
        let (host, name) = (anchor.map_or("", |id| state.host_name(id)), &vm.name);
        let advice = match (share, over_quota) {
            (_, Some(excess)) => format!("Another model is {}", excess.message()),
            (Some(share), _) => format!("It needs {}, which is on {host}; see `gcloudctl share move`", share.title()),
            _ if state.arrival_of(&vm.id).is_some() => {
                format!("It is moving to {host}; `gcloudctl vm move {name} --cancel` calls that off")
            }
            _ if vm.has_disk() => format!(
                "Its disk is on {host}{}. To reach its files without a GPU: `gcloudctl vm update {name} --gpu none`",
                if request.home.is_none() { ", and no other host of that pool has room either" } else { "" }
            ),
            _ if request.home.is_some() => format!("Its volumes cannot leave {host} just now"),
            _ => "Ask for less, stop a VM, or add --queue".to_owned(),
        };
        Ok(Err(Denial { cause: explain(vm, &state.needs_of(vm), &refusal), advice, request: Some(request.into()) }))
    }

    fn note(&mut self, state: &State, vm: &Vm, placement: scheduler::Placement) -> Placement {
        let victims = placement.victims.iter().filter_map(|id| state.vms.get(&id.into())).map(|vm| &vm.host_id);
        self.admitted.extend(victims.chain([&placement.host]).map(HostId::from));
        let scheduler::Sizes { vcpus, memory_mib, disk_mib } = placement.sizes;
        let sizes = Some(v1::Sizes { vcpus, memory_mib, disk_mib });
        let image = vm.takes_any_image().then(|| images::default_for(state, vm, &placement.host, &placement.gpus));
        Placement { host_id: placement.host, gpus: placement.gpus, sizes, victim_ids: placement.victims, image }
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
        home: Some((host.clone(), if vm.has_disk() && *host == vm.host_id { vm.sizes().disk_mib } else { 0 })),
        luggage_mib: state.luggage_mib(vm, Some(host)),
        ..anywhere.clone()
    };
    let mut cargo = [vm.id.as_str()].into_iter().chain(vm.store_ids());
    let is_free_to_go =
        share.is_none() && (may_move || !vm.has_disk()) && cargo.all(|id| state.check_may_leave(id).is_ok());
    [there].into_iter().chain(is_free_to_go.then_some(anywhere)).collect()
}
