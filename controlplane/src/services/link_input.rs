//! Bounds what a host says. It goes into the log and every controller's memory, and a provider's host is a stranger's.

use std::net::Ipv4Addr;

use gpucloud_api::link::*;
use gpucloud_common::hash::is_sha256_hex;
use gpucloud_common::ids::{self, HostId, SnapshotId, VmId};
use gpucloud_common::openssh::parse_public_keys;
use gpucloud_common::text::bounded;
use gpucloud_state::State;
use gpucloud_state::store::Host;
use prost::Message;
use tonic::Status;

pub(super) const MAX_REASON_CHARS: usize = 1000;
const MAX_PROVIDERS_GPUS: usize = 256;
const MAX_PROVIDERS_DISKS: usize = 1000;
const MAX_PROVIDERS_KIB: usize = 1024;
const MAX_FINDINGS: usize = 64;
const MAX_CONSOLE_TAIL_CHARS: usize = 4000;
const MAX_XIDS: usize = 8;
/// Twice what a report with every text at its limit takes.
const MAX_REPORT_KIB: usize = 128;
const MAX_HEALTH_KIB: usize = 256;
/// Far enough from the end that counting on cannot overflow.
const MAX_RUN: u64 = 1 << 48;

pub fn is_providers(state: &State, id: &HostId) -> bool {
    state.fleet.hosts.get(id).is_some_and(Host::is_providers)
}

fn check_size(what: &str, message: &impl Message, most_kib: usize) -> Result<(), Status> {
    match message.encoded_len() <= most_kib << 10 {
        true => Ok(()),
        false => Err(Status::invalid_argument(format!("this host's {what} can take at most {most_kib} KiB"))),
    }
}

pub fn check_inventory(
    state: &State,
    id: &HostId,
    inventory: &mut Inventory,
    mut holdings: Option<&mut Holdings>,
) -> Result<(), Status> {
    ids::check_name("host", &inventory.name)?;
    inventory.gpus.sort_by(|a, b| a.address.cmp(&b.address));
    inventory.gpus.iter_mut().for_each(|gpu| gpu.reason = bounded(&gpu.reason, MAX_REASON_CHARS));
    inventory.troubles.iter_mut().for_each(|trouble| trouble.text = bounded(&trouble.text, MAX_REASON_CHARS));
    inventory.findings.truncate(MAX_FINDINGS);
    for text in inventory.findings.iter_mut().flat_map(|it| [&mut it.gpu, &mut it.message, &mut it.fix]) {
        *text = bounded(text, MAX_REASON_CHARS);
    }
    inventory.address = ipv4_or_nothing(&inventory.address);
    inventory.overlay.iter_mut().for_each(|overlay| overlay.reason = bounded(&overlay.reason, MAX_REASON_CHARS));
    inventory.built_images.retain(|image| image.is_well_formed() && ids::check_name("image", &image.name).is_ok());
    for image in &mut inventory.built_images {
        (image.id, image.tenant_id, image.owner_id, image.source) = Default::default();
    }
    for Sighting { fingerprint, problem, .. } in &mut inventory.filesystems {
        (*fingerprint, *problem) = (bounded(fingerprint, MAX_REASON_CHARS), bounded(problem, MAX_REASON_CHARS));
    }
    if let Some(Holdings { vms, stores }) = &mut holdings {
        stores.retain(|held| {
            ids::is_store_id(&held.id) && held.snapshots.keys().all(|id| SnapshotId::from(id).is_well_formed())
        });
        let is_sound = |order: &VmOrder| VmId::from(&order.id).is_well_formed() && order.run < MAX_RUN;
        vms.retain(|held| held.order.as_ref().is_some_and(is_sound));
    }
    if is_providers(state, id) {
        confine(inventory)?;
        holdings.map(|holdings| confine_holdings(state, holdings)).transpose()?;
    }
    Ok(())
}

/// A provider's host is on none of the operator's LANs or filesystems.
fn confine(inventory: &mut Inventory) -> Result<(), Status> {
    if inventory.gpus.len().max(inventory.models.len()) > MAX_PROVIDERS_GPUS {
        return Err(Status::invalid_argument(format!("a provider's host can have at most {MAX_PROVIDERS_GPUS} GPUs")));
    }
    (inventory.bridges, inventory.filesystems) = Default::default();
    inventory.models.iter_mut().for_each(|model| model.tdp_watts = model.tdp_watts.min(super::host::MAX_PART_WATTS));
    check_size("inventory", inventory, MAX_PROVIDERS_KIB)
}

/// A disk is billed by its size, so the host that earns by it cannot make it larger.
fn confine_holdings(state: &State, holdings: &mut Holdings) -> Result<(), Status> {
    if holdings.vms.len() + holdings.stores.len() > MAX_PROVIDERS_DISKS {
        let limit = format!("a provider's host can have at most {MAX_PROVIDERS_DISKS} VMs, volumes and shares");
        return Err(Status::invalid_argument(limit));
    }
    for order in holdings.vms.iter_mut().flat_map(|held| &mut held.order) {
        // A tenant could fill the message with these, and only an order to a host needs them.
        (order.user_data, order.ssh_keys) = Default::default();
        let rented = state.compute.vms.require(&order.id).ok().filter(|vm| vm.rental.is_some());
        if let Some((sizes, vm)) = order.sizes.as_mut().zip(rented) {
            sizes.disk_mib = sizes.disk_mib.min(vm.sizes().disk_mib);
        }
    }
    check_size("list of VMs and disks", holdings, MAX_PROVIDERS_KIB)
}

/// A report's text ends up on terminals and in known_hosts files.
pub fn report(report: VmReport) -> Result<VmReport, Status> {
    let key = parse_public_keys(&report.ssh_host_key).ok().and_then(|mut keys| keys.pop());
    let outcome = |it: &VolumeOutcome| VolumeOutcome { error: bounded_error(&it.error), ..it.clone() };
    let report = VmReport {
        reason: bounded(&report.reason, MAX_REASON_CHARS),
        driver_error: bounded(&report.driver_error, MAX_REASON_CHARS),
        warning: bounded(&report.warning, MAX_REASON_CHARS),
        console_tail: bounded(&report.console_tail, MAX_CONSOLE_TAIL_CHARS),
        ssh_host_key: key.map(|key| key.line).unwrap_or_default(),
        image_digest: Some(report.image_digest).filter(|digest| is_sha256_hex(digest)).unwrap_or_default(),
        lan_address: ipv4_or_nothing(&report.lan_address),
        volumes: report.volumes.iter().map(outcome).collect(),
        ..report
    };
    check_size("report on a VM", &report, MAX_REPORT_KIB).map(|()| report)
}

pub fn health(mut health: HealthReport) -> Result<HealthReport, Status> {
    health.gpus.values_mut().for_each(|gpu| gpu.xids.truncate(MAX_XIDS));
    check_size("readings", &health, MAX_HEALTH_KIB).map(|()| health)
}

fn ipv4_or_nothing(text: &str) -> String {
    text.parse::<Ipv4Addr>().map(|address| address.to_string()).unwrap_or_default()
}

/// An empty one means success, so none may become empty.
pub fn bounded_error(error: &str) -> String {
    Some(bounded(error, MAX_REASON_CHARS))
        .filter(|it| it.is_empty() == error.is_empty())
        .unwrap_or("it failed".to_owned())
}

#[cfg(test)]
mod tests {
    use gpucloud_api::v1::Sizes;

    use super::*;
    use gpucloud_state::store::{Rental, Vm};

    #[test]
    fn a_report_that_could_choke_the_log_is_refused() {
        let long = "x".repeat(1 << 20);
        assert!(report(VmReport { reason: long.clone(), console_tail: long.clone(), ..VmReport::default() }).is_ok());
        assert!(report(VmReport { id: long, ..VmReport::default() }).is_err());
        assert!(report(VmReport { volumes: vec![VolumeOutcome::default(); 1 << 17], ..VmReport::default() }).is_err());
    }

    #[test]
    fn a_providers_host_cannot_enlarge_a_rented_disk_or_claim_any_number() {
        let sized = |disk_mib| Some(Sizes { disk_mib, ..Sizes::default() });
        let mut state = State::default();
        let vm = Vm { id: "vm".into(), sizes: sized(10), rental: Some(Rental::default().into()), ..Vm::default() };
        state.import(gpucloud_state::store::Record { object: Some(gpucloud_state::store::record::Object::Vm(vm)) });
        let order = Some(VmOrder { id: "vm".into(), sizes: sized(9999), ..VmOrder::default() });
        let mut holdings = Holdings { vms: vec![Holding { order, active: false }], stores: Vec::new() };
        confine_holdings(&state, &mut holdings).unwrap();
        assert_eq!(holdings.vms[0].order.as_ref().unwrap().sizes, sized(10));
        holdings.vms.resize(MAX_PROVIDERS_DISKS + 1, Holding::default());
        assert!(confine_holdings(&state, &mut holdings).is_err());
    }
}
