//! Decides when the meters advance, and warns of and then ends the rentals whose time or money is up.
//!
//! The state does the arithmetic of billing. This module only says when the leader must commit something.

use gpucloud_common::period::DAY_MS;
use gpucloud_state::proto::command::Action;
use gpucloud_state::proto::{Clock, Contact, EndRental, Tick, WarnOfEnd};
use gpucloud_state::{HOUR_MS, Rental, SpendingLimit, State, Vm};
use jiff::Timestamp;

use crate::host_contacts::HostContacts;

const HOUR_S: u64 = 3600;
const DAY_S: u64 = 24 * HOUR_S;

/// Returns the command that advances the meters, or `None` if there is nothing to count. A cloud without rentals
/// therefore writes at most once an hour.
///
/// Rented meters advance with every tick. Meters that only count use advance when they are overdue, and finding that
/// out takes a look at every meter, so the caller asks for it with `checks_all_meters` only now and then.
pub fn meter_tick(state: &State, contacts: &HostContacts, clock: Clock, checks_all_meters: bool) -> Option<Action> {
    let rented_hosts = state.market.meters.hosts_with_rentals();
    let contacts: Vec<_> = rented_hosts
        .map(|host_id| Contact { host_id: host_id.to_string(), heard: contacts.spans_of(host_id) })
        .collect();
    let is_for_all = checks_all_meters && needs_tick_for_all(state, clock);
    if contacts.is_empty() && !is_for_all {
        return None;
    }
    Some(Action::Tick(Tick { contacts, is_for_all }))
}

fn needs_tick_for_all(state: &State, clock: Clock) -> bool {
    // The next leader takes up the cloud's clock where the last command left it, and counts little more than an hour
    // of the time since then.
    let is_log_quiet = clock.now_ms - state.clock().now_ms >= HOUR_MS;
    let has_deadlines = state.compute.vms.all().next().is_some() || state.market.meters.all().next().is_some();
    (is_log_quiet && has_deadlines) || state.market.meters.all().any(|meter| meter.is_overdue(clock))
}

/// Returns the warnings, endings and deletions that are due for all rented VMs and disks.
pub fn due_actions(state: &State, now_ms: i64) -> Vec<Action> {
    let mut actions = Vec::new();
    for tenant_id in state.market.meters.renters() {
        let runway = state.funds(tenant_id, now_ms).runway();
        let funds_warning = runway.and_then(|(left_s, limit)| funds_warning(left_s, limit));
        for meter in state.market.meters.rented_by(tenant_id) {
            let resource_id = &meter.charge.resource_id;
            if meter.charge.is_for_disk() {
                if meter.grace.as_ref().is_some_and(|grace| state.disk_needs_warning(grace)) {
                    actions.push(Action::AnnounceDeletion(resource_id.clone()));
                }
                if state.may_delete_after_grace(meter) {
                    actions.push(Action::DeleteAfterGrace(resource_id.clone()));
                }
            } else if let Some(vm) = state.compute.vms.get(&resource_id.into())
                && let Some(rental) = vm.live_rental()
                && !vm.is_leaving()
            {
                let warning = rental_warning(vm, rental, funds_warning.as_deref(), now_ms);
                if vm.holds_placement() && warning.text != vm.end_warning().unwrap_or_default() {
                    actions.push(Action::WarnOfEnd(warning));
                }
                actions.extend(end_rental_if_due(state, vm, rental, now_ms));
            }
        }
        if state.shortfall(tenant_id, now_ms).is_some() {
            actions.push(Action::StopUnfundedRentals(tenant_id.to_string()));
        }
    }
    actions
}

/// The text changes only twice as the money runs out, because each change is a command in the log.
fn funds_warning(left_s: u64, limit: SpendingLimit) -> Option<String> {
    let period = match left_s {
        ..HOUR_S => "an hour",
        HOUR_S..DAY_S => "a day",
        _ => return None,
    };
    Some(format!("{} runs out within {period}", limit.noun()))
}

/// Returns what a rented VM should be warned of now. An empty text withdraws an earlier warning.
fn rental_warning(vm: &Vm, rental: &Rental, funds_warning: Option<&str>, now_ms: i64) -> WarnOfEnd {
    let mut parts = Vec::new();
    let mut of_funds = String::new();
    let costs_money = rental.price_micros + rental.disk_price_micros > 0;
    if costs_money && let Some(warning) = funds_warning {
        parts.push(format!("its tenant's {warning}, and it will then be stopped"));
        of_funds = warning.to_owned();
    }
    if let Some(end_ms) = rental.end_time_ms
        && end_ms - now_ms <= DAY_MS
        && !vm.spec.spot
        && let Ok(end) = Timestamp::from_millisecond(end_ms)
    {
        parts.push(format!("its rental ends at {end:.0}, and it will then be stopped"));
    }
    WarnOfEnd { vm_id: vm.id.to_string(), text: parts.join("; "), of_funds }
}

/// An on-demand VM may run until its rental ends. A spot VM must be gone by then, so its notice starts earlier.
fn end_rental_if_due(state: &State, vm: &Vm, rental: &Rental, now_ms: i64) -> Option<Action> {
    let is_spot = vm.spec.spot;
    let notice_ms = if is_spot { i64::from(state.settings().spot_notice_s) * 1000 } else { 0 };
    if now_ms < rental.end_time_ms? - notice_ms {
        return None;
    }
    let reason = if is_spot { "preempted because its offer closes" } else { "its rental has reached its end date" };
    Some(Action::EndRental(EndRental {
        vm_id: vm.id.to_string(),
        rental_id: rental.id.to_string(),
        reason: reason.to_owned(),
        is_eviction: false,
    }))
}
