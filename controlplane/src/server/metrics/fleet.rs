//! What the leader knows of hosts, GPUs, VMs and tenants. Hosts send their readings on their links.

use gpucloud_api::v1::GpuHealth;
use gpucloud_common::money::UNIT;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::{Host, Tenant};
use gpucloud_state::{Object, State, WHOLE_TENANT};

use super::Sheet;
use crate::hosts::traces::Trace;
use crate::leader::Leader;

const MIB: f64 = (1 << 20) as f64;

pub fn describe(leader: &Leader, sheet: &mut Sheet) {
    let members = leader.replica.members();
    sheet.add(("controllers", "In the cloud"), &[], members.len() as f64);
    sheet.add(("controllers_answering", "Of those"), &[], members.iter().filter(|it| it.answers).count() as f64);
    leader.read(|state| {
        state.fleet.hosts.all().for_each(|it| host(leader, state, it, sheet));
        state.access.tenants.all().for_each(|it| tenant(leader, state, it, sheet));
        for (name, limit_watts) in &state.cloud.circuits {
            let watts = state.hosts_on(name).map(|host| f64::from(state.held_watts(host)));
            sheet.add(
                ("circuit_power_watts", "The most that its hosts could draw now"),
                &[("circuit", name)],
                watts.sum::<f64>(),
            );
            sheet.add(("circuit_power_limit_watts", "Its budget"), &[("circuit", name)], *limit_watts);
        }
    });
}

fn host(leader: &Leader, state: &State, host: &Host, sheet: &mut Sheet) {
    let labels = &[("host", host.name())];
    sheet.add(("host_up", "0 once it is unreachable"), labels, !host.unreachable);
    sheet.add(("host_cordoned", "1 while it takes no VMs"), labels, host.cordoned);
    let watts = state.held_watts(host);
    sheet.add(("host_power_watts", "The most that it could draw now"), labels, watts);
    if let Some(limit) = host.power().limit_watts.filter(|watts| *watts > 0) {
        sheet.add(("host_power_limit_watts", "Its budget"), labels, limit);
    }
    if let Some(vitals) = leader.links.vitals(&host.id()) {
        sheet.add(("host_load", "Over a minute"), labels, vitals.load);
        sheet.add(("host_available_memory_bytes", "By its kernel"), labels, vitals.available_memory_bytes as f64);
        sheet.add(("host_available_disk_bytes", "In its data directory"), labels, vitals.available_disk_bytes as f64);
    }
    for gpu in &host.inventory().gpus {
        let [kind, condition] =
            [gpu.kind().as_str_name(), state.gpu_state(host, gpu).as_str_name()].map(str::to_lowercase);
        sheet.add(
            ("gpus", "How many"),
            &[("pool", &host.pool), ("model", &gpu.model), ("kind", &kind), ("state", &condition)],
            1,
        );
        let Some(GpuHealth { utilization_percent, temperature_c, power_watts, link_width, corrected_errors, .. }) =
            leader.links.health(&host.id(), &gpu.id)
        else {
            continue;
        };
        let holder = state.user_of(host, gpu, Claim::Held);
        let idle_s = holder.and_then(|vm| leader.traces.read(vm.id(), &gpu.address, Trace::idle_s)).flatten();
        for (metric, reading) in [
            (("gpu_utilization_ratio", "By its guest"), utilization_percent.map(|it| f64::from(it) / 100.0)),
            (("gpu_temperature_celsius", "By its guest"), temperature_c.map(f64::from)),
            (("gpu_power_watts", "By its guest"), power_watts.map(f64::from)),
            (("gpu_idle_seconds", "For which its guest has not used it"), idle_s.map(f64::from)),
            (("gpu_link_width", "In PCIe lanes"), link_width.map(f64::from)),
            (("gpu_corrected_errors", "PCIe's, since its host booted"), corrected_errors.map(f64::from)),
        ] {
            reading.into_iter().for_each(|value| sheet.add(metric, &[labels[0], ("gpu", &gpu.address)], value));
        }
    }
}

fn tenant(leader: &Leader, state: &State, tenant: &Tenant, sheet: &mut Sheet) {
    let (labels, usage) = (&[("tenant", tenant.name())], state.usages.of(&tenant.id, WHOLE_TENANT));
    for vm in state.compute.vms.in_scope(&tenant.id, "") {
        sheet.add(("vms", "How many"), &[labels[0], ("state", &vm.state().as_str_name().to_lowercase())], 1);
    }
    sheet.add(("tenant_gpus", "That its VMs hold"), labels, usage.held_gpus as f64);
    sheet.add(("tenant_disk_bytes", "Of its disks, volumes and shares"), labels, usage.disk_mib as f64 * MIB);
    let funds = state.funds(&tenant.id, leader.ambient.now_ms());
    sheet.add(("tenant_credit", "In the cloud's currency"), labels, funds.balance_micros as f64 / UNIT as f64);
    if let Some((seconds, _)) = funds.runway() {
        sheet.add(("tenant_runway_seconds", "Until its credit or its budget ends"), labels, seconds as f64);
    }
    let failing = state.audit.webhooks.in_scope(&tenant.id, "").filter(|webhook| !webhook.error.is_empty());
    sheet.add(("tenant_failing_webhooks", "Whose last message has not arrived"), labels, failing.count() as f64);
}
