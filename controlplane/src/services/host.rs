use std::collections::BTreeSet;

use gpucloud_api::link::overlay;
use gpucloud_api::v1::host_service_server::HostService;
use gpucloud_api::v1::*;
use gpucloud_common::labels::normal_labels;
use gpucloud_common::text::quoted;
use gpucloud_common::units::MAX_WATTS;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::{CLOUD, State, StoreKind, store};
use prost::Message;
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate};

pub(super) const MAX_PART_WATTS: u32 = 20_000;

#[tonic::async_trait]
impl HostService for Api {
    async fn list_hosts(&self, request: Request<ListHostsRequest>) -> Reply<ListHostsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| {
                state
                    .fleet
                    .hosts
                    .in_scope(CLOUD, first)
                    .filter(|host| call.sees(state, host))
                    .map(|host| view(state, host, &call))
            };
            let (hosts, next_page_token) = paginate(&call.message.page, from, |host| host.name.clone());
            Ok(ListHostsResponse { hosts, next_page_token })
        })
    }

    async fn get_host(&self, request: Request<GetHostRequest>) -> Reply<Host> {
        let call = self.call(request)?;
        call.reply_with_host(&call.message.host)
    }

    async fn update_host(&self, request: Request<UpdateHostRequest>) -> Reply<Host> {
        let call = self.call(request)?;
        let PowerSettings { limit_watts, base_watts, idle_gpu_watts, busy_gpu_watts, .. } =
            call.message.power.clone().unwrap_or_default();
        if limit_watts > Some(MAX_WATTS)
            || [base_watts, idle_gpu_watts, busy_gpu_watts].into_iter().max().flatten() > Some(MAX_PART_WATTS)
        {
            return Err(Status::invalid_argument(
                "a limit can be at most 10000kW, and what a host or a GPU draws at most 20kW",
            ));
        }
        let id = call.commit(|state| {
            if call.message.power.as_ref().is_some_and(|power| power.circuit.is_some()) && !call.caller.is_operator() {
                return Err(Status::permission_denied("only an operator can put a host on a circuit"));
            }
            let (host, add_labels) =
                (call.own_host(state, &call.message.host)?.id.clone(), normal_labels(&call.message.add_labels)?);
            let remove_labels = call.message.remove_labels.iter().map(|key| key.to_ascii_lowercase()).collect();
            let only_tenant = match call.message.only_tenant.trim() {
                "" => String::new(),
                _ if !call.caller.is_operator() => {
                    return Err(Status::permission_denied("only an operator can give --only-tenant"));
                }
                name => {
                    state.check_protocol(2, "--only-tenant")?;
                    state.access.tenants.find(CLOUD, name)?.id.clone()
                }
            };
            Ok(Action::ConfigureHost(UpdateHostRequest {
                host,
                only_tenant,
                add_labels,
                remove_labels,
                power: call.message.power.clone(),
            }))
        });
        call.reply_with_host(&id.await?)
    }

    async fn cordon_host(&self, request: Request<CordonHostRequest>) -> Reply<Host> {
        let call = self.call(request)?;
        call.cordon(&call.message.host, true, false).await
    }

    async fn uncordon_host(&self, request: Request<UncordonHostRequest>) -> Reply<Host> {
        let call = self.call(request)?;
        call.cordon(&call.message.host, false, false).await
    }

    async fn drain_host(&self, request: Request<DrainHostRequest>) -> Reply<Host> {
        let call = self.call(request)?;
        call.cordon(&call.message.host, true, true).await
    }

    async fn remove_host(&self, request: Request<RemoveHostRequest>) -> Reply<RemoveHostResponse> {
        let call = self.call(request)?;
        let RemoveHostRequest { host, force } = &call.message;
        let id = call.commit(|state| {
            let host = call.own_host(state, host)?;
            if !call.caller.is_operator() && !host.unreachable && state.market.meters.rented_on(&host.id).next().is_some() {
                return Err(Status::failed_precondition(
                    "renters have VMs or disks on it; drain it or delete its offers, and wait for their grace period to end",
                ));
            }
            Ok(Action::RemoveHost(store::RemoveHost { id: host.id.clone(), force: *force }))
        });
        Ok(Response::new(RemoveHostResponse { id: id.await? }))
    }

    async fn delete_orphan(&self, request: Request<DeleteOrphanRequest>) -> Reply<Host> {
        let call = self.call(request)?;
        let id = call.commit(|state| {
            let (host, wanted) = (call.own_host(state, &call.message.host)?, call.message.orphan.trim());
            let orders = host.orphans.iter().map(store::Orphan::order);
            match orders.filter(|order| order.id == wanted || order.name == wanted).collect::<Vec<_>>()[..] {
                [one] => {
                    check_no_orphan_uses(host, &one.id)?;
                    Ok(Action::DeleteOrphan(store::DeleteOrphan { host_id: host.id.clone(), vm_id: one.id.clone() }))
                }
                [] => Err(Status::not_found(format!(
                    "it has no orphan {}; `gcloudctl host get` shows them",
                    quoted(wanted)
                ))),
                _ => Err(Status::invalid_argument(format!("several orphans are named {}; give an id", quoted(wanted)))),
            }
        });
        call.reply_with_host(&id.await?)
    }
}

impl<T: Message> Call<T> {
    async fn cordon(&self, name: &str, cordoned: bool, drain: bool) -> Reply<Host> {
        let id = self.commit(|state| {
            Ok(Action::CordonHost(store::CordonHost { id: self.own_host(state, name)?.id.clone(), cordoned, drain }))
        });
        self.reply_with_host(&id.await?)
    }

    fn reply_with_host(&self, name: &str) -> Reply<Host> {
        self.reply(|state| Ok(view(state, self.seen_host(state, name)?, self)))
    }
}

/// The host checks this again, because only it knows of a volume that was attached after the VM had started.
fn check_no_orphan_uses(host: &store::Host, store_id: &str) -> Result<(), Status> {
    let mut running = host.orphans.iter().filter(|orphan| orphan.active).map(store::Orphan::order);
    let user = running.find(|vm| {
        vm.volumes.iter().any(|volume| volume.id == store_id) || vm.shares.iter().any(|share| share.id == store_id)
    });
    let Some(vm) = user else { return Ok(()) };
    Err(Status::failed_precondition(format!("the running orphan {} uses {store_id}; delete that VM first", vm.id)))
}

fn view(state: &State, host: &store::Host, call: &Call<impl Message>) -> Host {
    let (inventory, manages) = (host.inventory(), call.manages(state.pool_of(host)));
    let visible = || state.compute.vms.on_host(&host.id).filter(|vm| manages || vm.tenant_id == call.tenant());
    let count = |counts: fn(&store::Vm) -> bool| visible().filter(|vm| counts(vm)).count() as u32;
    let stores = |kind| {
        let own = state.storage.stores.on_host(&host.id).filter(|it| manages || it.tenant_id == call.tenant());
        own.filter(|store| store.kind() == kind).count() as u32
    };
    let orphan = |orphan: &store::Orphan| host::Orphan {
        id: orphan.order().id.clone(),
        name: Some(orphan.order())
            .filter(|it| call.caller.is_operator() || it.tenant_id == call.tenant())
            .map(|it| it.name.clone())
            .unwrap_or_default(),
        running: orphan.active,
        gpus: if orphan.active { orphan.order().gpu_addresses.clone() } else { Vec::new() },
        disk_mib: orphan.order().sizes.unwrap_or_default().disk_mib,
        deleting: orphan.deleting,
    };
    let shared = state.images_of(CLOUD).map(|image| &image.name).filter(|_| !host.is_simulated());
    let troubles = inventory.troubles.iter().filter(|it| manages || it.tenant_id == call.tenant());
    let overlay = inventory.overlay.as_ref().map(|overlay| match overlay.kind() {
        overlay::Kind::None => format!("none: {}", overlay.reason),
        kind => kind.as_str_name().to_lowercase(),
    });
    let mut free = Sizes { disk_mib: state.free_disk_mib(host).unwrap_or(0), ..host.room() };
    for vm in state.compute.vms.on_host(&host.id).filter(|vm| vm.claim() != Claim::None) {
        free.vcpus = free.vcpus.saturating_sub(vm.sizes().vcpus);
        free.memory_mib = free.memory_mib.saturating_sub(vm.sizes().memory_mib);
    }
    Host {
        id: host.id.clone(),
        name: inventory.name.clone(),
        state: match host {
            store::Host { unreachable: true, .. } => host::State::Unreachable,
            store::Host { cordoned: true, .. } => host::State::Cordoned,
            _ => host::State::Ready,
        }
        .into(),
        cordoned: host.cordoned,
        findings: if manages { inventory.findings.clone() } else { Vec::new() },
        draining: host.draining,
        labels: host.labels.clone(),
        power: Some(host.power()),
        power_watts: state.held_watts(host),
        departures: if manages { state.departures(host) as u32 } else { 0 },
        volumes: stores(StoreKind::Volume),
        shares: stores(StoreKind::Share),
        orphans: host.orphans.iter().filter(|_| manages).map(orphan).collect(),
        vms: count(store::Vm::has_disk),
        active_vms: count(|vm| vm.claim() == Claim::Held),
        active_spot_vms: count(|vm| vm.claim() == Claim::Held && vm.spec().spot),
        version: inventory.release.clone(),
        // A provider's may be that of a home.
        address: if manages || !host.is_providers() { inventory.address.clone() } else { String::new() },
        overlay: overlay.unwrap_or_default(),
        warnings: troubles.map(|trouble| trouble.text.clone()).collect::<BTreeSet<_>>().into_iter().collect(),
        pool: host.pool.clone(),
        gpus: call.gpus_of(state, host),
        capacity: inventory.capacity,
        free: Some(free),
        vmm: inventory.vmm.clone(),
        vmm_reason: inventory.vmm_reason.clone(),
        confinement: inventory.confinement.clone(),
        accel: inventory.accel.clone(),
        net: inventory.net.clone(),
        only_tenant: state
            .only_tenant_of(host)
            .filter(|id| manages || *id == call.tenant())
            .map(|id| state.tenant_name(id))
            .unwrap_or_default(),
        images: inventory.images.iter().chain(shared).cloned().collect::<BTreeSet<_>>().into_iter().collect(),
    }
}
