//! Bounds and cleans what a host says, before it is committed.
//!
//! A host's words go into the log and into every controller's memory, and end up on terminals. A provider's host is
//! also run by somebody whom the operator has no reason to trust, so it has further limits.

use std::net::Ipv4Addr;

use gpucloud_api::link::*;
use gpucloud_common::hash::is_sha256_hex;
use gpucloud_common::ids::{self, HostId, SnapshotId, VmId};
use gpucloud_common::openssh::parse_public_keys;
use gpucloud_common::text::bounded;
use gpucloud_state::{Host, State};
use prost::Message;
use tonic::Status;

use crate::services::fleet::host::MAX_PART_WATTS;

pub const MAX_REASON_CHARS: usize = 1000;
const MAX_PROVIDERS_GPUS: usize = 256;
const MAX_PROVIDERS_DISKS: usize = 1000;
const MAX_PROVIDERS_KIB: usize = 1024;
const MAX_FINDINGS: usize = 64;
const MAX_CONSOLE_TAIL_CHARS: usize = 4000;
const MAX_XIDS: usize = 8;
/// This is twice the size of a report that has every text at its limit.
const MAX_REPORT_KIB: usize = 128;
const MAX_HEALTH_KIB: usize = 256;
/// A VM's run number rises from what its host reports. From this limit it cannot overflow.
const MAX_RUN: u64 = 1 << 48;

pub fn belongs_to_provider(state: &State, host_id: &HostId) -> bool {
    state.fleet.hosts.get(host_id).is_some_and(Host::belongs_to_provider)
}

/// `holdings` lists the VMs and disks that the host has. Only the first message of a link has that list.
pub fn sanitize_inventory(
    state: &State,
    host_id: &HostId,
    inventory: &mut Inventory,
    holdings: Option<&mut Holdings>,
) -> Result<(), Status> {
    ids::check_name("host", &inventory.name)?;
    inventory.gpus.sort_by(|left, right| left.address.cmp(&right.address));
    inventory.address = ipv4_or_empty(&inventory.address);
    bound_inventory_texts(inventory);
    inventory.built_images.retain(|image| image.is_well_formed() && ids::check_name("image", &image.name).is_ok());
    // An image that a host has built is public, whatever the host claims.
    for image in &mut inventory.built_images {
        image.id.clear();
        image.tenant_id.clear();
        image.owner_id.clear();
        image.source = 0;
    }
    let is_providers = belongs_to_provider(state, host_id);
    if is_providers {
        limit_providers_inventory(inventory)?;
    }
    if let Some(holdings) = holdings {
        drop_malformed_holdings(holdings);
        if is_providers {
            limit_providers_holdings(state, holdings)?;
        }
    }
    Ok(())
}

fn bound_inventory_texts(inventory: &mut Inventory) {
    for gpu in &mut inventory.gpus {
        bound_reason(&mut gpu.reason);
    }
    for trouble in &mut inventory.troubles {
        bound_reason(&mut trouble.text);
    }
    inventory.findings.truncate(MAX_FINDINGS);
    for finding in &mut inventory.findings {
        bound_reason(&mut finding.gpu);
        bound_reason(&mut finding.message);
        bound_reason(&mut finding.fix);
    }
    if let Some(overlay) = &mut inventory.overlay {
        bound_reason(&mut overlay.reason);
    }
    for filesystem in &mut inventory.filesystems {
        bound_reason(&mut filesystem.fingerprint);
        bound_reason(&mut filesystem.problem);
    }
}

fn drop_malformed_holdings(holdings: &mut Holdings) {
    holdings.stores.retain(|store| {
        ids::is_store_id(&store.id) && store.snapshots.keys().all(|id| SnapshotId::from(id).is_well_formed())
    });
    let is_well_formed = |order: &VmOrder| VmId::from(&order.id).is_well_formed() && order.run < MAX_RUN;
    holdings.vms.retain(|vm| vm.order.as_ref().is_some_and(is_well_formed));
}

fn limit_providers_inventory(inventory: &mut Inventory) -> Result<(), Status> {
    if inventory.gpus.len().max(inventory.models.len()) > MAX_PROVIDERS_GPUS {
        return Err(Status::invalid_argument(format!("a provider's host can have at most {MAX_PROVIDERS_GPUS} GPUs")));
    }
    // A provider's host is on none of the operator's LANs, and mounts none of the operator's file systems.
    inventory.bridges.clear();
    inventory.filesystems.clear();
    for model in &mut inventory.models {
        model.tdp_watts = model.tdp_watts.min(MAX_PART_WATTS);
    }
    check_size("inventory", inventory, MAX_PROVIDERS_KIB)
}

fn limit_providers_holdings(state: &State, holdings: &mut Holdings) -> Result<(), Status> {
    if holdings.vms.len() + holdings.stores.len() > MAX_PROVIDERS_DISKS {
        return Err(Status::invalid_argument(format!(
            "a provider's host can have at most {MAX_PROVIDERS_DISKS} VMs, volumes and shares"
        )));
    }
    for order in holdings.vms.iter_mut().filter_map(|vm| vm.order.as_mut()) {
        // A tenant could make the message too large with these two, and only an order to a host needs them.
        order.user_data = Vec::new();
        order.ssh_keys = Vec::new();
        // A disk is billed by its size, so the host that earns by it must not be able to make it larger.
        if let Some(sizes) = &mut order.sizes
            && let Ok(vm) = state.compute.vms.require(&order.id)
            && vm.rental.is_some()
        {
            sizes.disk_mib = sizes.disk_mib.min(vm.sizes().disk_mib);
        }
    }
    check_size("list of VMs and disks", holdings, MAX_PROVIDERS_KIB)
}

/// A report's texts end up on terminals and in known_hosts files.
pub fn sanitize_vm_report(mut report: VmReport) -> Result<VmReport, Status> {
    bound_reason(&mut report.reason);
    bound_reason(&mut report.driver_error);
    bound_reason(&mut report.warning);
    if let Some(suspend) = &mut report.suspend {
        bound_error(&mut suspend.obstacle);
        bound_reason(&mut suspend.error);
    }
    if let Some(saved) = &mut report.saved {
        bound_reason(&mut saved.machine_kind);
        bound_reason(&mut saved.gpu_model);
    }
    report.console_tail = bounded(&report.console_tail, MAX_CONSOLE_TAIL_CHARS);
    let host_key = parse_public_keys(&report.ssh_host_key).ok().and_then(|mut keys| keys.pop());
    report.ssh_host_key = host_key.map(|key| key.line).unwrap_or_default();
    if !is_sha256_hex(&report.image_digest) {
        report.image_digest = String::new();
    }
    report.lan_address = ipv4_or_empty(&report.lan_address);
    for volume in &mut report.volumes {
        bound_error(&mut volume.error);
    }
    check_size("report on a VM", &report, MAX_REPORT_KIB)?;
    Ok(report)
}

pub fn sanitize_storage_report(mut report: StorageReport) -> StorageReport {
    bound_error(&mut report.error);
    report.percent = report.percent.min(100);
    report
}

pub fn sanitize_health(mut health: HealthReport) -> Result<HealthReport, Status> {
    for gpu in health.gpus.values_mut() {
        gpu.xids.truncate(MAX_XIDS);
    }
    check_size("readings", &health, MAX_HEALTH_KIB)?;
    Ok(health)
}

fn check_size(what: &str, message: &impl Message, max_kib: usize) -> Result<(), Status> {
    if message.encoded_len() > max_kib << 10 {
        return Err(Status::invalid_argument(format!("this host's {what} can take at most {max_kib} KiB")));
    }
    Ok(())
}

fn ipv4_or_empty(text: &str) -> String {
    text.parse::<Ipv4Addr>().map(|address| address.to_string()).unwrap_or_default()
}

fn bound_reason(text: &mut String) {
    *text = bounded(text, MAX_REASON_CHARS);
}

/// An empty error means success, so an error must not become empty by losing its unprintable characters.
fn bound_error(error: &mut String) {
    if error.is_empty() {
        return;
    }
    bound_reason(error);
    if error.is_empty() {
        error.push_str("it failed");
    }
}

#[cfg(test)]
mod tests {
    use gpucloud_api::v1::Sizes;
    use gpucloud_state::{Rental, Vm};

    use super::*;

    #[test]
    fn a_report_that_could_choke_the_log_is_refused() {
        let long = "x".repeat(1 << 20);
        assert!(
            sanitize_vm_report(VmReport { reason: long.clone(), console_tail: long.clone(), ..VmReport::default() })
                .is_ok()
        );
        assert!(sanitize_vm_report(VmReport { id: long, ..VmReport::default() }).is_err());
        assert!(
            sanitize_vm_report(VmReport { volumes: vec![VolumeOutcome::default(); 1 << 17], ..VmReport::default() })
                .is_err()
        );
    }

    #[test]
    fn a_providers_host_cannot_enlarge_a_rented_disk_or_claim_any_number() {
        let sized = |disk_mib| Some(Sizes { disk_mib, ..Sizes::default() });
        let mut vm = Vm { id: "vm".into(), rental: Some(Rental::default().into()), ..Vm::default() };
        vm.placement.sizes = sized(10);
        let mut state = State::default();
        state.import(vm.into());
        let order = Some(VmOrder { id: "vm".into(), sizes: sized(9999), ..VmOrder::default() });
        let mut holdings = Holdings { vms: vec![Holding { order, active: false }], stores: Vec::new() };
        limit_providers_holdings(&state, &mut holdings).unwrap();
        assert_eq!(holdings.vms[0].order.as_ref().unwrap().sizes, sized(10));
        holdings.vms.resize(MAX_PROVIDERS_DISKS + 1, Holding::default());
        assert!(limit_providers_holdings(&state, &mut holdings).is_err());
    }
}
