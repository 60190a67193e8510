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

    pub fn place(&mut self, state: &State, vm: &Vm) -> Result<Placement, Status> {
        let (spec, needs) = (vm.spec(), state.needs_of(vm));
        let home = vm.has_disk().then(|| (vm.host_id.clone(), vm.sizes().disk_mib));
        let request = Request {
            tenant: vm.tenant_id.clone(),
            gpus: spec.gpu().count,
            models: self.models.values().filter(|model| spec.gpu().accepts(model)).map(|m| m.name.clone()).collect(),
            vcpus: spec.vcpus,
            memory_mib: spec.memory_mib,
            disk_mib: home.as_ref().map(|(_, size)| *size).or(spec.disk_mib),
            spot: spec.spot,
            image: spec.image.clone(),
            image_is_shared: state.images.contains_key(&spec.image),
            needs: needs.iter().map(|need| need.key.clone()).collect(),
            home,
            now_s: self.now_s,
        };
        let placement = self.hosts.place(&request).map_err(|refusal| Self::explain(state, vm, &needs, &refusal))?;
        self.hosts.admit(&vm.id, &request, &placement);
        self.admitted.insert((&placement.host).into());
        let scheduler::Sizes { vcpus, memory_mib, disk_mib } = placement.sizes;
        let sizes = Some(v1::Sizes { vcpus, memory_mib, disk_mib });
        Ok(Placement { host_id: placement.host, gpus: placement.gpus, sizes, victim_ids: placement.victims })
    }

    fn explain(state: &State, vm: &Vm, needs: &[Need], refusal: &Refusal) -> Status {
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
        let advice = match state.hosts.require(&vm.host_id) {
            Ok(home) => format!(
                "Its disk is on {}, so it can only start there. To reach its files without a GPU: \
                 `gcloudctl vm update {} --gpu none`",
                home.name(),
                vm.name
            ),
            Err(_) => "Ask for less, or stop a VM".to_owned(),
        };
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
        offers: host.offers(),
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
