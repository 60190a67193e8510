//! A VM as the API shows it.

use std::net::Ipv4Addr;

use gpucloud_api::timestamp;
use gpucloud_api::v1::vm::{HeldGpu, State as VmState};
use gpucloud_api::v1::*;
use gpucloud_common::guest::SSH_USER;
use gpucloud_planner::placement::queue::party_of;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::{State, image_name, store};

use super::vm_driver::old_driver_warning;
use super::vm_sizes::shrunk_size_warnings;
use super::volume::shown_path;

pub fn terms(state: &State, rental: &store::Rental, gpus: usize, disk_mib: u32) -> Terms {
    Terms {
        currency: state.currency().to_owned(),
        offer_id: rental.offer_id.clone(),
        price_micros: rental.price_micros,
        disk_price_micros: rental.disk_price_micros,
        hourly_micros: rental.hourly_micros(gpus, disk_mib),
        end_time: (rental.end_time_ms != 0 && rental.is_live).then(|| timestamp(rental.end_time_ms)),
    }
}

fn store_name(state: &State, id: &str) -> String {
    state.storage.stores.get(id).map(|store| store.name.clone()).unwrap_or_default()
}

fn cluster_name(state: &State, node: &store::Node) -> String {
    state.kubernetes.clusters.get(&(&node.cluster_id).into()).map(|cluster| cluster.name.clone()).unwrap_or_default()
}

pub fn view(state: &State, vm: &store::Vm) -> Vm {
    let spec = vm.spec();
    let sizes =
        vm.sizes.unwrap_or(Sizes { vcpus: spec.vcpus(), memory_mib: spec.memory_mib(), disk_mib: spec.disk_mib() });
    let host = state.fleet.hosts.get(&(&vm.host_id).into());
    let holds = vm.claim() == Claim::Held;
    let (vm_state, reason) = match (host, state.awaited_by(vm).filter(|_| !holds)) {
        (Some(host), _) if holds && host.unreachable => (VmState::Unknown, "its host is unreachable".to_owned()),
        _ if vm.node().is_doomed => (VmState::Deleting, vm.reason.clone()),
        (_, Some((task, None))) => (vm.state(), state.doing(task)),
        (_, Some((task, Some(store)))) => (vm.state(), format!("{} is {}", store.title(), state.doing(task))),
        _ => (vm.state(), vm.reason.clone()),
    };
    let arrival = state.cargo(&vm.id).find_map(|id| state.arrival_of(id));
    let share = |mount: &ShareMount| ShareMount {
        share: store_name(state, &mount.share),
        path: mount.path.clone(),
        read_only: mount.read_only || state.storage.stores.get(&mount.share).is_some_and(|share| share.read_only),
    };
    let held_gpu = |address: &String| {
        let gpu = host.and_then(|host| host.gpu(address)).cloned().unwrap_or_default();
        HeldGpu { model: gpu.model, address: address.clone(), kind: gpu.kind }
    };
    let quarantine = |address: &String| {
        let gpu = host?.gpu(address).filter(|gpu| holds && gpu.condition() == gpu::State::Quarantined)?;
        Some(format!("its GPU {address} is quarantined: {}", gpu.reason))
    };
    let troubles = host.iter().flat_map(|host| &host.inventory().troubles);
    let troubles = troubles.filter(|it| holds && it.tenant_id == state.network_id_of(vm)).map(|it| it.text.clone());
    let has_driver = vm.image.iter().flat_map(|it| &it.manifest).any(|it| it.driver() == manifest::Driver::Nvidia);
    let can_partition = has_driver && vm.gpus.iter().all(|address| held_gpu(address).kind() != gpu::Kind::Emulated);
    let remarks = [
        (vm.unmanaged, "it is unmanaged: no agent has started in its image"),
        (holds && !spec.mig.is_empty() && !can_partition, "--mig has no effect without real GPUs and NVIDIA's driver"),
    ];
    let remarks = remarks.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned());
    let has_real_gpus = holds && vm.gpus.iter().any(|address| held_gpu(address).kind() == gpu::Kind::Real);
    let old_driver = if has_real_gpus { old_driver_warning(state, vm) } else { None };
    let grace = state.grace_of(&vm.id);
    let in_grace = grace.map(|grace| {
        let (cause, name) = (&grace.cause, &vm.name);
        format!(
            "{cause}, so its disk will be deleted; `gcloudctl vm start {name} --for-files` lets you fetch its files"
        )
    });
    let pool = host.map(|host| state.pool_of(host)).or_else(|| state.pool(&spec.pool_id).ok());
    let rental = vm
        .rental
        .as_deref()
        .filter(|it| it.is_live || (grace.is_none() && state.market.meters.get(&vm.id, true).is_some()));
    let warnings = vm
        .gpus
        .iter()
        .filter_map(quarantine)
        .chain([vm.warning.clone(), vm.forewarning.clone()])
        .chain(troubles)
        .chain(remarks)
        .chain(old_driver)
        .chain(host.filter(|_| holds).into_iter().flat_map(|host| shrunk_size_warnings(host, vm)))
        .chain(in_grace);
    Vm {
        warnings: warnings.filter(|warning| !warning.is_empty()).collect(),
        id: vm.id.clone(),
        name: vm.name.clone(),
        state: vm_state.into(),
        reason,
        host: state.whereabouts(&vm.id, &vm.host_id).to_owned(),
        spot: spec.spot,
        gpus: vm.gpus.iter().filter(|_| holds).map(held_gpu).collect(),
        gpu_request: Some(spec.gpu().clone()),
        vcpus: sizes.vcpus,
        memory_mib: sizes.memory_mib,
        disk_mib: sizes.disk_mib,
        image: image_name(vm.image_key()).to_owned(),
        driver_error: if vm_state == VmState::Starting { vm.driver_error.clone() } else { String::new() },
        unmanaged: vm.unmanaged,
        mig: spec.mig.clone(),
        job: state.compute.jobs.get(&(&vm.job_id).into()).map(|job| job.name.clone()).unwrap_or_default(),
        cluster: cluster_name(state, vm.node()),
        image_digest: vm.image_digest.clone(),
        on_preempt: spec.on_preempt,
        tenant: state.tenant_name(&vm.tenant_id),
        owner: state.owner_name(&vm.owned()),
        ip_address: Ipv4Addr::from_bits(vm.ip_address).to_string(),
        ssh_user: SSH_USER.to_owned(),
        ssh_host_key: vm.ssh_host_key.clone(),
        create_time: Some(timestamp(vm.create_time_ms)),
        preempt_time: (vm_state == VmState::Preempting).then(|| timestamp(vm.preempt_time_ms)),
        console_tail: if vm_state == VmState::Failed { vm.console_tail.clone() } else { String::new() },
        simulated: host.is_some_and(store::Host::is_simulated),
        ports: spec.ports.clone(),
        // It may be that of a provider's home.
        host_address: host
            .filter(|host| !host.is_providers() || !spec.ports.is_empty())
            .map(|host| host.inventory().address.clone())
            .unwrap_or_default(),
        limits: Some(state.limits_of(vm)),
        lan_address: vm.lan_address.clone(),
        volumes: vm
            .volumes
            .iter()
            .map(|it| VolumeMount { volume: store_name(state, &it.volume_id), path: shown_path(it) })
            .collect(),
        shares: spec.shares.iter().map(share).collect(),
        moving_to: arrival.map_or("", |task| state.host_name(&task.host_id)).to_owned(),
        move_error: vm.move_error.clone(),
        labels: spec.labels.clone(),
        priority: spec.priority,
        timeouts: Some(state.timeouts_of(vm)),
        end_time: state.end_time_ms(vm).filter(|_| holds).map(timestamp),
        pool: pool.map(|pool| pool.name.clone()).unwrap_or_default(),
        max_price_micros: spec.max_price_micros,
        trusts_provider: spec.trusts_provider,
        terms: rental.map(|it| terms(state, it, if it.is_live { vm.gpus.len() } else { 0 }, sizes.disk_mib)),
        is_for_files: vm.shelved.is_some(),
        was_given: vm.was_given,
        delete_time: grace.map(|grace| timestamp(state.clock().wall_ms.saturating_add_unsigned(grace.left_ms))),
    }
}

pub fn as_asked(state: &State, spec: &store::VmSpec, node: &store::Node) -> CreateVmRequest {
    let share = |mount: &ShareMount| ShareMount { share: store_name(state, &mount.share), ..mount.clone() };
    let pool = state.pool(&spec.pool_id).ok().filter(|_| !spec.pool_id.is_empty());
    CreateVmRequest {
        gpu: if spec.gpu().count > 0 { spec.gpu().spec() } else { String::new() },
        min_vram_mib: Some(spec.gpu().min_vram_mib).filter(|mib| *mib > 0),
        spot: spec.spot,
        on_preempt: if spec.spot { spec.on_preempt } else { vm::OnPreempt::Stop.into() },
        vcpus: spec.vcpus,
        memory_mib: spec.memory_mib,
        disk_mib: spec.disk_mib,
        image: image_name(&spec.image).to_owned(),
        ssh_keys: spec.ssh_keys.clone(),
        ports: spec.ports.iter().filter(|port| **port != node.kubelet_port()).cloned().collect(),
        limits: spec.limits,
        shares: spec.shares.iter().map(share).collect(),
        labels: spec.labels.clone(),
        priority: spec.priority,
        timeouts: spec.timeouts,
        mig: spec.mig.clone(),
        cluster: cluster_name(state, node),
        node: node.settings.clone(),
        pool: pool.map_or(&spec.pool_id, |pool| &pool.name).clone(),
        max_price_micros: spec.max_price_micros,
        trusts_provider: spec.trusts_provider,
        ..CreateVmRequest::default()
    }
}

pub fn queue_entry(state: &State, position: u32, vm: &store::Vm, waiting_for: &str) -> QueueEntry {
    QueueEntry {
        position,
        id: vm.id.clone(),
        name: vm.name.clone(),
        vms: party_of(state, vm).iter().map(|member| member.name.clone()).collect(),
        tenant: state.tenant_name(&vm.tenant_id),
        owner: state.owner_name(&vm.owned()),
        gpu_request: Some(vm.spec().gpu().clone()),
        spot: vm.spec().spot,
        priority: vm.spec().priority,
        queue_time: Some(timestamp(vm.queue_time_ms)),
        waiting_for: waiting_for.to_owned(),
    }
}
