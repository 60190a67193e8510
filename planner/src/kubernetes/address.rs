//! Works out where a tenant's server is: in one of the tenant's VMs, or outside the cloud.

use std::net::Ipv4Addr;

use gpucloud_api::link::Dial;
use gpucloud_common::guest::is_private;
use gpucloud_common::node::host_of;
use gpucloud_state::State;
use gpucloud_state::store::{Cluster, Vm};

/// `None` if `server` is outside the tenant's private network, and else the VM at that address, if there is one.
pub fn vm_at<'a>(state: &'a State, tenant_id: &'a str, server: &str) -> Option<Option<&'a Vm>> {
    let host = host_of(server);
    match host.parse::<Ipv4Addr>() {
        Ok(address) => is_private(address)
            .then(|| state.compute.vms.in_scope(tenant_id, "").find(|vm| vm.ip_address == address.to_bits())),
        Err(_) => state.compute.vms.find(tenant_id, host.trim_end_matches(".internal")).ok().map(Some),
    }
}

/// Likewise.
pub fn serving_vm<'a>(state: &'a State, cluster: &'a Cluster) -> Option<Option<&'a Vm>> {
    if cluster.is_attached() {
        vm_at(state, &cluster.tenant_id, &cluster.server)
    } else {
        Some(state.control_plane_of(cluster))
    }
}

pub fn dial(state: &State, cluster: &Cluster) -> Dial {
    dial_to(state, &cluster.tenant_id, &cluster.server)
}

pub fn dial_to(state: &State, tenant_id: &str, server: &str) -> Dial {
    let tenant = state.access.tenants.get(&tenant_id.into());
    let (allowed_ranges, bridge) = tenant.map(|it| (it.allowed_ranges.clone(), it.bridge.clone())).unwrap_or_default();
    Dial { tenant_id: tenant_id.to_owned(), server: server.to_owned(), allowed_ranges, bridge, only_source: false }
}
