//! Samples the GPU use that guests report, for the traces of the last hour. The samples stay out of the log.

use std::time::Duration;

use gpucloud_common::ids::HostId;
use gpucloud_state::State;

use crate::hosts::gpu_use::SAMPLE_INTERVAL_S;
use crate::leader::Leader;

pub async fn run(leader: &Leader) {
    loop {
        tokio::time::sleep(Duration::from_secs(SAMPLE_INTERVAL_S.into())).await;
        let reporting_hosts = leader.links.hosts_with_health();
        leader.read(|state| sample_gpus(leader, state, &reporting_hosts));
    }
}

/// Adds one sample to the trace of each GPU that a VM holds on those hosts, and drops all other traces.
fn sample_gpus(leader: &Leader, state: &State, host_ids: &[HostId]) {
    let mut traces = leader.gpu_use.0.lock().unwrap();
    let mut previous_traces = std::mem::take(&mut *traces);
    for host in host_ids.iter().filter_map(|id| state.fleet.hosts.get(id)) {
        for vm in state.compute.vms.on_host(&host.id).filter(|vm| vm.holds_placement()) {
            for gpu in host.gpus_of(vm) {
                let percent = leader.links.gpu_health(&host.id, &gpu.id).and_then(|health| health.utilization_percent);
                let key = (vm.id.clone(), gpu.address.clone());
                let trace = previous_traces.remove(&key).unwrap_or_default();
                traces.insert(key, trace.with_sample(percent));
            }
        }
    }
}
