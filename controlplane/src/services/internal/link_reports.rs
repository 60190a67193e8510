//! The incoming half of a host's link: inventories, reports on VMs and disks, and health readings.
//!
//! Only a report that would change the state is committed. Readings and heartbeats stay in the leader's memory.

use futures_util::stream::{StreamExt, TryStreamExt};
use gpucloud_api::link::host_message::Body;
use gpucloud_api::link::{Holdings, HostMessage, Inventory, StorageReport, VmReport};
use gpucloud_common::ids::HostId;
use gpucloud_state::Host;
use gpucloud_state::proto::command::Action;
use gpucloud_state::proto::{ReportStorage, ReportVms, UpdateHost};
use prost::Message;
use tonic::{Status, Streaming};

use super::host_input::{sanitize_health, sanitize_inventory, sanitize_storage_report, sanitize_vm_report};
use crate::leader::Leader;

const MAX_REPORTS_PER_COMMAND: usize = 128;
const MAX_REPORT_BYTES_PER_COMMAND: usize = 1 << 20;

/// Runs until the host ends the link. Reports on VMs that arrive together are committed as one command.
pub async fn receive_reports(leader: &Leader, host_id: &HostId, inbox: Streaming<HostMessage>) -> Result<(), Status> {
    let mut batches = inbox.map_ok(Box::new).ready_chunks(MAX_REPORTS_PER_COMMAND);
    while let Some(batch) = batches.next().await {
        let arrival_ms = leader.uptime_ms();
        let mut vm_reports = Vec::new();
        for message in batch {
            let body = message?.body;
            leader.contacts.record_contact(host_id, arrival_ms);
            match body {
                Some(Body::Inventory(inventory)) => commit_inventory(leader, host_id, inventory, None).await?,
                Some(Body::Report(report)) => {
                    vm_reports.push(sanitize_vm_report(report)?);
                    if vm_reports.iter().map(Message::encoded_len).sum::<usize>() > MAX_REPORT_BYTES_PER_COMMAND {
                        commit_vm_reports(leader, host_id, std::mem::take(&mut vm_reports)).await?;
                    }
                }
                Some(Body::Storage(report)) => {
                    commit_storage_report(leader, host_id, sanitize_storage_report(report)).await?
                }
                Some(Body::Health(health)) => leader.links.set_health(host_id, sanitize_health(health)?),
                Some(Body::Hello(_) | Body::Pulse(_)) | None => {}
            }
        }
        commit_vm_reports(leader, host_id, vm_reports).await?;
    }
    Ok(())
}

async fn commit_vm_reports(leader: &Leader, host_id: &HostId, reports: Vec<VmReport>) -> Result<(), Status> {
    if !leader.read(|state| reports.iter().any(|report| state.is_changed_by_vm_report(host_id, report))) {
        return Ok(());
    }
    // A report may end a rental, whose last charge depends on when the host has been heard.
    let has_rentals = leader.read(|state| state.market.meters.rented_on(host_id).next().is_some());
    let heard = if has_rentals { leader.contacts.spans_of(host_id) } else { Vec::new() };
    leader.commit(None, Action::ReportVms(ReportVms { host_id: host_id.to_string(), reports, heard })).await?;
    Ok(())
}

async fn commit_storage_report(leader: &Leader, host_id: &HostId, report: StorageReport) -> Result<(), Status> {
    if leader.read(|state| state.storage.tasks.changed_by(host_id, &report).is_some()) {
        let action = Action::ReportStorage(ReportStorage { host_id: host_id.to_string(), report: Some(report) });
        leader.commit(None, action).await?;
    }
    Ok(())
}

pub async fn commit_inventory(
    leader: &Leader,
    host_id: &HostId,
    mut inventory: Inventory,
    mut holdings: Option<Holdings>,
) -> Result<(), Status> {
    leader.read(|state| {
        sanitize_inventory(state, host_id, &mut inventory, holdings.as_mut())?;
        if let Some(host) = state.fleet.hosts.get(host_id) {
            keep_ordered_gpu_conditions(host, &mut inventory);
        }
        Ok::<_, Status>(())
    })?;
    let update = UpdateHost { id: host_id.to_string(), inventory: Some(inventory), holdings };
    if leader.read(|state| state.is_changed_by_host_update(&update)) {
        leader.commit(None, Action::UpdateHost(update)).await?;
    }
    Ok(())
}

/// A host that has forgotten an order for a GPU is about to get that order again. Until then the GPU keeps its recorded
/// condition, so that a quarantine does not seem to end and begin anew.
fn keep_ordered_gpu_conditions(host: &Host, inventory: &mut Inventory) {
    for gpu in inventory.gpus.iter_mut().filter(|gpu| gpu.order_seen == 0) {
        let Some(recorded) = host.inventory.gpus.iter().find(|recorded| recorded.id == gpu.id) else { continue };
        if host.gpu_orders.iter().any(|order| order.gpu_id == gpu.id && order.serial == recorded.order_seen) {
            gpu.clone_from(recorded);
        }
    }
}
