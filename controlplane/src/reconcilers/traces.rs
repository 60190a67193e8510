//! Samples the GPU use that guests report, for the last hour's traces.

use std::time::Duration;

use gpucloud_common::ids::HostId;
use gpucloud_state::Object;
use gpucloud_state::store::vm::Claim;

use crate::hosts::traces::INTERVAL_S;
use crate::leader::Leader;

pub async fn run(leader: &Leader) {
    loop {
        tokio::time::sleep(Duration::from_secs(INTERVAL_S.into())).await;
        let reporting: Vec<HostId> = leader.links.reporting();
        leader.read(|state| {
            let mut traces = leader.traces.0.lock().unwrap();
            let mut old = std::mem::take(&mut *traces);
            for host in reporting.iter().filter_map(|id| state.fleet.hosts.get(id)) {
                let running = state.compute.vms.on_host(&host.id).filter(|vm| vm.claim() == Claim::Held);
                for (vm, gpu) in running.flat_map(|vm| vm.gpus.iter().filter_map(move |it| Some((vm, host.gpu(it)?)))) {
                    let (key, health) = ((vm.id(), gpu.address.clone()), leader.links.health(&host.id(), &gpu.id));
                    let trace = old.remove(&key).unwrap_or_default().with(health.and_then(|it| it.utilization_percent));
                    traces.insert(key, trace);
                }
            }
        });
    }
}
