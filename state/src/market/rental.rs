//! Rentals: the terms that a VM gets with its placement, which VM may evict which, and how a rental ends.

use gpucloud_api::v1::Charge;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;
use gpucloud_common::ids::{OfferId, PoolId, RentalId, TenantId, VmId};
use gpucloud_common::money::{ALL_BP, scaled};

use crate::compute::vm_table::VmTable;
use crate::convert::{non_empty, non_zero};
use crate::proto::{AuditEvent, EndRental, Placement, WarnOfEnd};
use crate::rules::capacity::stale_placement;
use crate::{Applied, DEFAULT_POOL, Host, Object, Offer, Pool, State, Vm};

/// The terms of a VM's latest run, which later changes of the offer do not affect.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rental {
    pub id: RentalId,
    pub pool_id: PoolId,
    pub offer_id: OfferId,
    pub price_micros: i64,
    /// A spot VM's bid, which is at least the price.
    pub bid_micros: i64,
    pub disk_price_micros: i64,
    /// The platform's fee, in basis points.
    pub fee_bp: u32,
    pub end_time_ms: Option<i64>,
    /// Whether the VM still has the placement that it got on these terms. Its disk stays on them afterwards.
    pub is_live: bool,
}

impl Rental {
    pub fn hourly_micros(&self, gpus: usize, disk_mib: u32) -> i64 {
        let of_gpus = Charge { gpus: gpus as u32, price_micros: self.price_micros, ..Charge::default() };
        let of_disk = Charge { disk_mib, price_micros: self.disk_price_micros, ..Charge::default() };
        of_disk.cost_of(3600).saturating_add(if gpus == 0 { 0 } else { of_gpus.cost_of(3600) })
    }
}

impl Vm {
    pub fn live_rental(&self) -> Option<&Rental> {
        self.rental.as_deref().filter(|rental| rental.is_live)
    }

    pub fn pays_for_gpus(&self) -> bool {
        self.live_rental().is_some_and(|rental| rental.price_micros > 0)
    }

    /// Returns what the VM's GPUs and root disk cost each hour on its latest terms.
    pub(crate) fn hourly_micros(&self) -> i64 {
        self.rental.as_ref().map_or(0, |rental| rental.hourly_micros(self.gpus().len(), self.sizes().disk_mib))
    }

    /// Whether the VM's host would get access to more than the VM itself: a cluster or a share.
    pub fn needs_trust(&self) -> bool {
        self.node.is_some() || !self.spec.shares.is_empty() || !self.spec.secrets.is_empty()
    }
}

impl VmTable {
    /// Returns the highest bid among the VMs that those placements evict.
    pub fn displaced_bid<'a>(&self, placements: impl IntoIterator<Item = &'a Placement>) -> i64 {
        let victims =
            placements.into_iter().flat_map(|placement| &placement.victim_ids).filter_map(|id| self.get(&id.into()));
        let bids = victims.filter(|victim| !victim.is_leaving()).filter_map(Vm::live_rental);
        bids.map(|rental| rental.bid_micros).max().unwrap_or(0)
    }

    pub fn rentals_on<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = (&'a Vm, &'a Rental)> {
        self.on_host(&host.id).filter_map(|vm| Some((vm, vm.live_rental()?)))
    }
}

impl State {
    /// Returns the lowest bid that evicts a spot VM which bids `bid_micros`.
    pub fn bid_to_beat(&self, bid_micros: i64) -> i64 {
        let raised = scaled(bid_micros, (ALL_BP + self.settings().bid_margin_or_default_bp()).into(), ALL_BP.into());
        raised.max(bid_micros.saturating_add(1))
    }

    /// Returns the lowest bid that evicts this VM, if it is a rented spot VM.
    pub fn bid_to_displace(&self, vm: &Vm) -> Option<i64> {
        if vm.spec.spot { Some(self.bid_to_beat(vm.live_rental()?.bid_micros)) } else { None }
    }

    /// Returns the terms of that placement, still without an id, or `None` if the placement is not rented.
    pub fn terms_for(&self, vm: &Vm, placement: &Placement, displaced_bid: i64) -> Result<Option<Rental>, Rejection> {
        let host = self.fleet.hosts.require(&placement.host_id).map_err(|_| stale_placement())?;
        let pool = self.market.pool_of(host);
        let spec = &vm.spec;
        let is_foreign = pool.is_foreign_to(&vm.tenant_id);
        if is_foreign && (!pool.is_requested_by(vm) || (vm.needs_trust() && !spec.trusts_provider)) {
            return Err(stale_placement());
        }
        if self.access.owns_pool(&vm.tenant_id, pool) {
            return Ok(None);
        }
        let gpus = || placement.gpus.iter().filter_map(|address| host.gpu(address));
        if gpus().any(|gpu| self.market.offer_for(host, gpu).map_or("", |offer| &offer.id) != placement.offer_id) {
            return Err(stale_placement());
        }
        let Some(offer) = self.market.offers.get(&(&placement.offer_id).into()) else {
            return if is_foreign { Err(stale_placement()) } else { Ok(None) };
        };
        let terms = self.terms_of(offer, vm, displaced_bid);
        if !pool.admits(&vm.tenant_id)
            || offer.has_ended(self.now_ms)
            || (!spec.spot && offer.schedule.is_some())
            || spec.max_price_micros.is_some_and(|most| terms.price_micros > most)
            || (self.runs_protocol(2) && vm.prices_without_consent(offer).is_some())
            || gpus().any(|gpu| self.why_not_rentable(host, gpu).is_some())
        {
            return Err(stale_placement());
        }
        let end_time_ms = offer.end_time_ms.into_iter().chain(non_zero(placement.close_time_ms)).min();
        Ok(Some(Rental { end_time_ms, ..terms }))
    }

    /// Returns what the offer charges that VM now. The terms have no id yet.
    pub(crate) fn terms_of(&self, offer: &Offer, vm: &Vm, displaced_bid: i64) -> Rental {
        let spec = &vm.spec;
        let price_micros = offer.price_for(spec.spot).max(if spec.spot { displaced_bid } else { 0 });
        Rental {
            id: RentalId::default(),
            pool_id: offer.pool_id.clone(),
            offer_id: offer.id.clone(),
            price_micros,
            bid_micros: spec.max_price_micros.unwrap_or(price_micros),
            disk_price_micros: offer.disk_price_micros,
            fee_bp: if offer.pool_id == DEFAULT_POOL { 0 } else { self.settings().platform_fee_bp },
            end_time_ms: offer.end_time_ms,
            is_live: true,
        }
    }

    pub(crate) fn next_rental_id(&mut self) -> RentalId {
        let totals = self.cloud.ledger_totals.get_or_insert_default();
        totals.last_rental_number += 1;
        RentalId::from_entropy(totals.last_rental_number.to_be_bytes())
    }

    /// Returns why `vm` may evict `victim`, if it may.
    pub(crate) fn eviction_reason(&self, vm: &Vm, victim: &Vm) -> Option<&'static str> {
        if !victim.spec.spot {
            return None;
        }
        let pool = victim.live_rental().and_then(|rental| self.market.find_pool(&rental.pool_id).ok());
        if pool.is_some_and(|pool| self.access.owns_pool(&vm.tenant_id, pool)) {
            return Some("preempted by the owner of its GPUs");
        }
        if victim.host_id().is_some_and(|host_id| self.has_active_reservation(vm, host_id)) {
            return Some("preempted by the holder of a reservation");
        }
        let min_runtime_ms = i64::from(self.settings().spot_min_runtime_s) * 1000;
        // The extra second is there because the scheduler counts in whole seconds.
        if min_runtime_ms > 0 && self.now_ms + 1000 < victim.latest_run.claim_time_ms.saturating_add(min_runtime_ms) {
            return None;
        }
        if !vm.spec.spot {
            return Some("preempted by an on-demand VM");
        }
        if vm.live_rental()?.bid_micros >= self.bid_to_displace(victim)? {
            Some("preempted by a higher bid")
        } else {
            None
        }
    }

    /// Stops the VM after a spot notice. It keeps its disk, and does not join the queue again.
    pub(crate) fn stop_with_notice(&mut self, mut vm: Vm, reason: &str) {
        if !vm.holds_placement() {
            return self.cancel_start(vm, VmState::Stopped, reason);
        }
        vm.update_run(|run| run.has_expired = true);
        if vm.state == VmState::Preempting {
            self.put_vm(vm);
        } else if !vm.is_leaving() {
            self.give_notice(vm, self.settings().spot_notice_s, reason);
        }
    }

    pub(crate) fn end_rental(&mut self, EndRental { vm_id, rental_id, reason, is_eviction }: EndRental) -> Applied {
        let has_ended = || Rejection::not_found("that rental has ended");
        let vm = self.compute.vms.get(&VmId::from(&vm_id)).ok_or_else(has_ended)?.clone();
        let rental = vm.live_rental().filter(|rental| rental.id == rental_id).ok_or_else(has_ended)?;
        if is_eviction {
            self.bar_tenant(self.market.find_pool(&rental.pool_id)?.clone(), &vm.tenant_id);
            self.stop_with_notice(vm, &format!("evicted by its provider: {reason}"));
        } else if !vm.is_leaving() {
            if vm.spec.spot { self.evict_vm(&vm_id, &reason) } else { self.stop_with_notice(vm, &reason) }
        }
        Ok(rental_id)
    }

    /// This counts as one eviction against the provider, however many VMs of that tenant the provider evicts.
    fn bar_tenant(&mut self, mut pool: Pool, tenant_id: &TenantId) {
        if pool.barred_tenant_ids.contains(tenant_id) {
            return;
        }
        pool.barred_tenant_ids.push(tenant_id.clone());
        if let Some(account) = self.access.account_mut(pool.scope()) {
            account.evictions += 1;
        }
        self.market.put_pool(pool);
    }

    pub(crate) fn warn_of_end(&mut self, WarnOfEnd { vm_id, text, of_funds }: WarnOfEnd) -> Applied {
        let rented = self.compute.vms.get(&VmId::from(&vm_id)).filter(|vm| vm.live_rental().is_some());
        let Some(mut vm) = rented.cloned() else { return Ok(vm_id) };
        if !text.is_empty() {
            self.record_event(AuditEvent::on(&vm.owned(), "warn").with_detail(&text));
        }
        // The tenant gets one event for all of its VMs.
        let was_warned = |other: &Vm| other.end_warning().unwrap_or_default().contains(&of_funds);
        if !self.compute.vms.in_scope(&vm.tenant_id, "").any(was_warned) {
            self.record_event(self.tenant_event("tenant.run-low", &vm.tenant_id).with_detail(of_funds));
        }
        vm.update_run(|run| run.end_warning = non_empty(text));
        self.put_vm(vm);
        Ok(vm_id)
    }
}
