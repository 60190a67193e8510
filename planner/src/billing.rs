//! Runs the meters, and warns of and then ends the rentals whose time or money is up.

use gpucloud_common::period::DAY_MS;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::vm::Claim;
use gpucloud_state::store::{Clock, Contact, EndRental, Forewarn, Rental, Tick, Vm};
use gpucloud_state::{HOUR_MS, Limit, State};
use jiff::Timestamp;

use crate::contact::Contacts;

/// `None` where there is nothing to count, so that a cloud without rentals writes at most hourly.
pub fn tick(state: &State, contacts: &Contacts, clock: Clock, surveys: bool) -> Option<Action> {
    let hosts = state.market.meters.hosts_with_rentals();
    let contacts: Vec<_> = hosts.map(|id| Contact { host_id: id.to_string(), heard: contacts.of(id) }).collect();
    // The next leader takes up the clock where the last command left it, and believes in no longer a gap.
    let is_idle = clock.now_ms - state.clock().now_ms >= HOUR_MS;
    let has_deadlines = || state.compute.vms.all().next().is_some() || state.market.meters.all().next().is_some();
    let is_for_all =
        surveys && ((is_idle && has_deadlines()) || state.market.meters.all().any(|meter| meter.is_overdue(clock)));
    (is_for_all || !contacts.is_empty()).then_some(Action::Tick(Tick { contacts, is_for_all }))
}

fn warning(vm: &Vm, rental: &Rental, runway: Option<(u64, Limit)>, now_ms: i64) -> Forewarn {
    let of_funds = runway.filter(|_| rental.price_micros + rental.disk_price_micros > 0).and_then(|(left_s, limit)| {
        let (_, within) = [(3600, "an hour"), (86_400, "a day")].into_iter().find(|(most_s, _)| left_s < *most_s)?;
        Some(format!("{} runs out within {within}", limit.noun()))
    });
    let end = Some(rental.end_time_ms).filter(|end| *end != 0 && !vm.spec().spot && end - now_ms <= DAY_MS);
    let of_end = end.and_then(|end| Timestamp::from_millisecond(end).ok());
    let of_end = of_end.map(|end| format!("its rental ends at {end:.0}, and it will then be stopped"));
    let parts = of_funds.iter().map(|it| format!("its tenant's {it}, and it will then be stopped")).chain(of_end);
    Forewarn { vm_id: vm.id.clone(), text: Vec::from_iter(parts).join("; "), of_funds: of_funds.unwrap_or_default() }
}

/// An on-demand VM is safe until the end, and a spot VM is gone by then.
fn ending(state: &State, vm: &Vm, rental: &Rental, now_ms: i64) -> Option<EndRental> {
    let lead_ms = if vm.spec().spot { i64::from(state.spot_notice_s()) * 1000 } else { 0 };
    let reason =
        if vm.spec().spot { "preempted because its offer closes" } else { "its rental has reached its end date" };
    (rental.end_time_ms != 0 && now_ms >= rental.end_time_ms - lead_ms).then(|| EndRental {
        vm_id: vm.id.clone(),
        rental_id: rental.id.clone(),
        reason: reason.to_owned(),
        is_eviction: false,
    })
}

pub fn due(state: &State, now_ms: i64) -> Vec<Action> {
    let mut actions = Vec::new();
    for tenant_id in state.market.meters.renters().map(|id| id.as_str()) {
        let runway = state.funds(tenant_id, now_ms).runway();
        for meter in state.market.meters.rented_by(tenant_id) {
            let id = &meter.charge().resource_id;
            if meter.charge().is_for_disk() {
                let needs_warning = meter.grace.as_ref().is_some_and(|grace| state.disk_needs_warning(grace));
                actions.extend(needs_warning.then(|| Action::AnnounceDeletion(id.clone())));
                actions.extend(state.may_forfeit(meter).then(|| Action::Forfeit(id.clone())));
                continue;
            }
            let vm = state.compute.vms.get(&id.into()).filter(|vm| !vm.is_leaving());
            let Some((vm, rental)) = vm.and_then(|vm| Some((vm, vm.live_rental()?))) else { continue };
            let warning = warning(vm, rental, runway, now_ms);
            if vm.claim() == Claim::Held && warning.text != vm.forewarning {
                actions.push(Action::Forewarn(warning));
            }
            actions.extend(ending(state, vm, rental, now_ms).map(Action::EndRental));
        }
        actions.extend(state.shortfall(tenant_id, now_ms).map(|_| Action::Exhaust(tenant_id.to_owned())));
    }
    actions
}
