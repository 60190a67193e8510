//! Translates between the replicated state and the scheduler's plain types.

use std::collections::{BTreeMap, BTreeSet};

use gpucloud_api::ids::HostId;
use gpucloud_api::units::format_mib;
use gpucloud_api::v1::{self, GpuModel};
use gpucloud_scheduler::{self as scheduler, Access, Obstacle, Occupant, Refusal, Request, Standing, Unit};
use tonic::Status;

use crate::core::Leader;
use crate::links::Presence;
use crate::state::store::vm::Claim;
use crate::state::store::{Host, Placement, Vm};
use crate::state::{CLOUD, Need, Object, State};

/// The fleet as of the last refresh, plus the decisions made on it since.
#[derive(Default)]
pub struct Fleet {
    hosts: scheduler::Fleet,
    models: BTreeMap<String, GpuModel>,
    /// Those that a decision has changed, which may not have been committed.
    admitted: BTreeSet<HostId>,
    is_filled: bool,
    now_s: u64,
}

fn seconds(unix_ms: i64) -> u64 {
    (unix_ms / 1000).try_into().unwrap_or(0)
}

impl Fleet {
    /// It takes time only for the hosts that have changed.
    pub fn refresh(&mut self, leader: &Leader, state: &State) {
        let mut changed = state.take_touched_hosts();
        changed.extend(leader.links.take_changed().into_iter().chain(std::mem::take(&mut self.admitted)));
        let hosts = changed.iter().map(|id| state.hosts.get(id)).collect::<Option<Vec<_>>>();
        let hosts = hosts.filter(|_| self.is_filled).unwrap_or_else(|| {
            *self = Self { is_filled: true, ..Self::default() };
            state.hosts.in_scope(CLOUD, "").collect()
        });
        for host in hosts {
            for model in &host.inventory().models {
                if self.models.get(&model.name) != Some(model) {
                    self.models.insert(model.name.clone(), model.clone());
                }
            }
            self.hosts.put(host_view(state, host, leader.links.presence(&host.id())));
        }
        self.now_s = seconds(leader.ambient.now_ms());
    }

    /// Where its shares are, or else where its disk or a volume is, or else anywhere. With `may_move`, a VM that has
    /// a disk goes elsewhere too if its host has no room.
    pub fn place(&mut self, state: &State, vm: &Vm, may_move: bool) -> Result<Placement, Status> {
        let (spec, needs, share) = (vm.spec(), state.needs_of(vm), state.host_of_shares(vm)?);
        let cargo = || [vm.id.as_str()].into_iter().chain(vm.store_ids());
        let anchor = share.map(|share| &share.host_id).or_else(|| cargo().find_map(|id| Some(&state.home_of(id)?.id)));
        let disk_mib = vm.has_disk().then(|| vm.sizes().disk_mib);
        let mut request = Request {
            tenant: vm.tenant_id.clone(),
            gpus: spec.gpu().count,
            models: self.models.values().filter(|model| spec.gpu().accepts(model)).map(|m| m.name.clone()).collect(),
            vcpus: spec.vcpus,
            memory_mib: spec.memory_mib,
            disk_mib: disk_mib.or(spec.disk_mib),
            spot: spec.spot,
            image: spec.image.clone(),
            // A disk that moves takes its image along.
            image_is_shared: vm.has_disk() || state.images.contains_key(&spec.image),
            needs: needs.iter().map(|need| need.key.clone()).collect(),
            home: anchor.map(|host| (host.clone(), disk_mib.filter(|_| *host == vm.host_id).unwrap_or(0))),
            luggage_mib: state.luggage_mib(vm, anchor.map(String::as_str)),
            now_s: self.now_s,
        };
        let mut placed = self.hosts.place(&request);
        let is_free_to_go = || (may_move || !vm.has_disk()) && cargo().all(|id| state.check_may_leave(id).is_ok());
        let looks_further = placed.is_err() && anchor.is_some() && share.is_none() && is_free_to_go();
        if looks_further {
            (request.home, request.luggage_mib) = (None, state.luggage_mib(vm, None));
            placed = self.hosts.place(&request);
        }
        let placement = placed.map_err(|refusal| {
            let (host, name) = (anchor.map_or("", |id| state.host_name(id)), &vm.name);
            let advice = match share {
                Some(share) => format!("It needs {}, which is on {host}; see `gcloudctl share move`", share.title()),
                None if state.arrival_of(&vm.id).is_some() => {
                    format!("It is moving to {host}; `gcloudctl vm move {name} --cancel` calls that off")
                }
                None if vm.has_disk() => format!(
                    "Its disk is on {host}{}. To reach its files without a GPU: `gcloudctl vm update {name} --gpu none`",
                    if looks_further { ", and no other host of that pool has room either" } else { "" }
                ),
                None if anchor.is_some() && !looks_further => format!("Its volumes cannot leave {host} just now"),
                None => "Ask for less, or stop a VM".to_owned(),
            };
            Self::explain(vm, &needs, &refusal, &advice)
        })?;
        self.hosts.admit(&vm.id, &request, &placement);
        self.admitted.insert((&placement.host).into());
        let scheduler::Sizes { vcpus, memory_mib, disk_mib } = placement.sizes;
        let sizes = Some(v1::Sizes { vcpus, memory_mib, disk_mib });
        Ok(Placement { host_id: placement.host, gpus: placement.gpus, sizes, victim_ids: placement.victims })
    }

    fn explain(vm: &Vm, needs: &[Need], refusal: &Refusal, advice: &str) -> Status {
        let gpu = vm.spec().gpu();
        let cause = |obstacle: &Obstacle| match obstacle {
            Obstacle::Unreachable => "unreachable".to_owned(),
            Obstacle::Cordoned => "cordoned".to_owned(),
            Obstacle::NoImage => format!("without the image {}", vm.spec().image),
            Obstacle::Lacks { need } => needs[*need].lack.clone(),
            Obstacle::NoSuchModel => "without such a GPU".to_owned(),
            Obstacle::TooFewGpus => "with too few of them free".to_owned(),
            Obstacle::SplitsAUnit => "whose free GPUs only go out together, and not in that count".to_owned(),
            Obstacle::Vcpus { free } => format!("with at most {free} vCPUs free"),
            Obstacle::Memory { free_mib } => format!("with at most {} of memory free", format_mib(*free_mib)),
            Obstacle::Disk { free_mib } => format!("with at most {} of disk free", format_mib(*free_mib)),
        };
        let count = |(obstacle, hosts): &(Obstacle, usize)| {
            format!("{hosts} {} {}", if *hosts == 1 { "host" } else { "hosts" }, cause(obstacle))
        };
        let or = |items: Vec<String>, none: &str| if items.is_empty() { none.to_owned() } else { items.join(", ") };
        let causes = or(refusal.obstacles.iter().map(count).collect(), "the cloud has no host");
        let free = or(refusal.free_gpus.iter().map(|(model, n)| format!("{model}x{n}")).collect(), "none");
        let wanted = if gpu.count == 0 { "a CPU-only VM".to_owned() } else { gpu.to_string() };
        Status::resource_exhausted(format!(
            "no capacity for {wanted}: {causes}. GPUs free on one host: {free}. {advice}"
        ))
    }
}

fn host_view(state: &State, host: &Host, presence: Presence) -> scheduler::Host {
    let inventory = host.inventory();
    let mut units: BTreeMap<&str, Unit> = BTreeMap::new();
    for gpu in &inventory.gpus {
        let unit = units.entry(&gpu.unit).or_default();
        unit.gpus.push(gpu.address.clone());
        unit.models.insert(gpu.model.clone());
        unit.rank = unit.rank.max(host.model_of(gpu).map_or(0, |model| model.rank));
        unit.nvlinks.extend(Some(gpu.nvlink.clone()).filter(|link| !link.is_empty()));
        match gpu.only_for_tenant_id.as_str() {
            _ if host.withholds(gpu) => unit.access = Access::Nobody,
            "" => {}
            tenant if unit.access.admits(tenant) => unit.access = Access::Only(tenant.to_owned()),
            _ => unit.access = Access::Nobody,
        }
    }
    let occupant = |vm: &Vm| Occupant {
        id: vm.id.clone(),
        tenant: vm.tenant_id.clone(),
        gpus: vm.gpus.clone(),
        vcpus: vm.sizes().vcpus,
        memory_mib: vm.sizes().memory_mib,
        standing: match (vm.is_leaving(), vm.spec().spot) {
            (true, _) => Standing::Leaving,
            (_, true) => Standing::Spot { since_s: seconds(vm.claim_time_ms) },
            _ => Standing::OnDemand,
        },
    };
    let sizes = |sizes: Option<v1::Sizes>| {
        let v1::Sizes { vcpus, memory_mib, disk_mib } = sizes.unwrap_or_default();
        scheduler::Sizes { vcpus, memory_mib, disk_mib }
    };
    scheduler::Host {
        id: host.id.clone(),
        reachable: presence != Presence::Doubted && !host.unreachable,
        silent: presence != Presence::Linked,
        cordoned: host.cordoned,
        fetches_images: !host.is_simulated(),
        offers: state.offers_of(host),
        images: inventory.images.clone(),
        units: units.into_values().collect(),
        vcpus: host.room().vcpus,
        memory_mib: host.room().memory_mib,
        free_disk_mib: state.free_disk_mib(host),
        share_per_gpu: sizes(inventory.share_per_gpu),
        base_sizes: sizes(inventory.base_sizes),
        occupants: state.vms.on_host(&host.id).filter(|vm| vm.claim() != Claim::None).map(occupant).collect(),
    }
}
