//! Finds the GPUs for a new reservation, or for a reservation whose own GPUs have gone out of service.

use gpucloud_common::Rejection;
use gpucloud_scheduler::Request;

use gpucloud_state::{Reservation, State};

use super::fleet_view::FleetView;
use super::host_view::{FREE_OF_CHARGE, accepted_models, to_seconds};

/// Returns the reservation with a host and GPUs. It costs nothing, so it gets only GPUs that its tenant does not pay for.
pub(super) fn find_gpus_for(
    state: &State,
    fleet: &mut FleetView,
    wanted: &Reservation,
) -> Result<Reservation, Rejection> {
    state.compute.reservations.check_name(wanted)?;
    let from_s = to_seconds(wanted.from_ms.max(fleet.now_ms));
    let mut has_such_gpus = false;
    for pool in state.market.pools.in_scope(&wanted.tenant_id, "").chain([state.market.operators_pool()]) {
        let view = fleet.pool_mut(&pool.id);
        let is_own_pool = state.access.owns_pool(&wanted.tenant_id, pool);
        let request = Request {
            tenant: wanted.tenant_id.to_string(),
            gpus: wanted.gpu.count,
            models: accepted_models(&view.models, &wanted.gpu).map(|model| model.name.clone()).collect(),
            required_terms: if is_own_pool { None } else { Some(FREE_OF_CHARGE.to_owned()) },
            ..Request::default()
        };
        if let Some(found) = view.hosts.find_gpus_to_reserve(&request, from_s, to_seconds(wanted.until_ms)) {
            return Ok(Reservation { host_id: found.host.into(), gpus: found.gpus, ..wanted.clone() });
        }
        has_such_gpus |= view.hosts.has_gpus_to_reserve(&request);
    }
    let gpu = &wanted.gpu;
    Err(Rejection::exhausted(if has_such_gpus {
        format!(
            "{gpu} cannot be guaranteed for that time: other reservations are in the way, or on-demand VMs whose \
             --max-duration does not end before it. Choose another time, or stop such a VM"
        )
    } else {
        format!(
            "{gpu} cannot be reserved: no host that takes VMs has such GPUs, free of charge and without a power limit; \
             see `gcloudctl gpu list`"
        )
    }))
}
