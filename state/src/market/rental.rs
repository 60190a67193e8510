//! Rentals: the terms that a VM gets with its place, who may displace whom, and how a rental ends.

use gpucloud_api::v1::Charge;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_common::Rejection;
use gpucloud_common::ids::RentalId;
use gpucloud_common::money::{ALL_BP, scaled};

use crate::rules::capacity::stale;
use crate::store::vm::Claim;
use crate::store::{EndRental, Forewarn, Happening, Host, Offer, Placement, Pool, Rental, Vm};
use crate::{Applied, DEFAULT_POOL, State};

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

    /// Whether a host that it is on would get what reaches beyond the VM itself.
    pub fn needs_trust(&self) -> bool {
        self.node.is_some() || !self.spec().shares.is_empty()
    }
}

impl State {
    /// The least bid that displaces a spot VM with that one.
    pub fn stake_over(&self, bid_micros: i64) -> i64 {
        let raised = scaled(bid_micros, (ALL_BP + self.bid_margin_bp()).into(), ALL_BP.into());
        raised.max(bid_micros.saturating_add(1))
    }

    pub fn stake_of(&self, vm: &Vm) -> Option<i64> {
        vm.live_rental().filter(|_| vm.spec().spot).map(|rental| self.stake_over(rental.bid_micros))
    }

    /// The highest bid among the VMs that those placements displace.
    pub fn displaced_bid<'a>(&self, placements: impl IntoIterator<Item = &'a Placement>) -> i64 {
        let victims =
            placements.into_iter().flat_map(|it| &it.victim_ids).filter_map(|id| self.compute.vms.get(&id.into()));
        let bids = victims.filter(|victim| !victim.is_leaving()).filter_map(Vm::live_rental);
        bids.map(|rental| rental.bid_micros).max().unwrap_or(0)
    }

    /// The terms of that place, without an id. `None` where it is not rented.
    pub fn terms_for(&self, vm: &Vm, placement: &Placement, displaced_bid: i64) -> Result<Option<Rental>, Rejection> {
        let host = self.fleet.hosts.require(&placement.host_id).map_err(|_| stale())?;
        let (pool, spec) = (self.pool_of(host), vm.spec());
        let is_foreign = pool.is_foreign_to(&vm.tenant_id);
        if is_foreign && (!pool.is_asked_by(vm) || (vm.needs_trust() && !spec.trusts_provider)) {
            return Err(stale());
        }
        if self.owns_pool(&vm.tenant_id, pool) {
            return Ok(None);
        }
        let gpus = || placement.gpus.iter().filter_map(|address| host.gpu(address));
        if gpus().any(|gpu| self.offer_for(host, gpu).map_or("", |offer| &offer.id) != placement.offer_id) {
            return Err(stale());
        }
        let Some(offer) = self.market.offers.get(&(&placement.offer_id).into()) else {
            return if is_foreign { Err(stale()) } else { Ok(None) };
        };
        let terms = self.terms_of(offer, vm, displaced_bid);
        if !pool.admits(&vm.tenant_id)
            || offer.has_ended(self.now_ms)
            || (!spec.spot && !offer.schedule.is_empty())
            || spec.max_price_micros.is_some_and(|most| terms.price_micros > most)
            || (self.runs_protocol(2) && vm.prices_without_consent(offer).is_some())
            || gpus().any(|gpu| self.unfitness(host, gpu).is_some())
        {
            return Err(stale());
        }
        let ends = [offer.end_time_ms, placement.close_time_ms].into_iter().filter(|time| *time != 0);
        Ok(Some(Rental { end_time_ms: ends.min().unwrap_or(0), ..terms }))
    }

    /// What the offer charges that VM now, without an id.
    pub(crate) fn terms_of(&self, offer: &Offer, vm: &Vm, displaced_bid: i64) -> Rental {
        let spec = vm.spec();
        let price_micros = offer.price_for(spec.spot).max(if spec.spot { displaced_bid } else { 0 });
        Rental {
            id: String::new(),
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

    pub(crate) fn next_rental_id(&mut self) -> String {
        let books = self.cloud.books.get_or_insert_default();
        books.last_rental_number += 1;
        RentalId::from_entropy(books.last_rental_number.to_be_bytes()).to_string()
    }

    /// Why `vm` may displace `victim`, if it may.
    pub(crate) fn ground_for_eviction(&self, vm: &Vm, victim: &Vm) -> Option<&'static str> {
        let guarantee_ms = i64::from(self.spot_min_runtime_s()) * 1000;
        // The scheduler counts in whole seconds.
        let is_sheltered = guarantee_ms > 0 && self.now_ms + 1000 < victim.claim_time_ms.saturating_add(guarantee_ms);
        let pool = victim.live_rental().and_then(|rental| self.pool(&rental.pool_id).ok());
        let duel = vm.live_rental().map(|rental| rental.bid_micros).zip(self.stake_of(victim));
        match () {
            () if !victim.spec().spot => None,
            () if pool.is_some_and(|pool| self.owns_pool(&vm.tenant_id, pool)) => {
                Some("preempted by the owner of its GPUs")
            }
            () if is_sheltered => None,
            () if !vm.spec().spot => Some("preempted by an on-demand VM"),
            () => duel.is_some_and(|(bid, stake)| bid >= stake).then_some("preempted by a higher bid"),
        }
    }

    pub fn renters_on<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = (&'a Vm, &'a Rental)> {
        self.compute.vms.on_host(&host.id).filter_map(|vm| Some((vm, vm.live_rental()?)))
    }

    /// It keeps its disk, and does not join the queue again.
    pub(crate) fn stop_with_notice(&mut self, vm: Vm, reason: &str) {
        match vm.claim() {
            Claim::Held if vm.state() == VmState::Preempting => self.put_vm(Vm { has_expired: true, ..vm }),
            Claim::Held if vm.is_leaving() => {}
            Claim::Held => self.give_notice(Vm { has_expired: true, ..vm }, self.spot_notice_s(), reason),
            _ => self.turn_away(vm, VmState::Stopped, reason),
        }
    }

    pub(crate) fn end_rental(&mut self, EndRental { vm_id, rental_id, reason, is_eviction }: EndRental) -> Applied {
        let vm =
            self.compute.vms.get(&(&vm_id).into()).filter(|vm| vm.live_rental().is_some_and(|it| it.id == rental_id));
        let vm = vm.ok_or_else(|| Rejection::not_found("that rental has ended"))?.clone();
        if is_eviction {
            self.bar(self.pool(vm.live_rental().map_or("", |it| &it.pool_id))?.clone(), &vm.tenant_id);
            self.stop_with_notice(vm, &format!("evicted by its provider: {reason}"));
        } else if !vm.is_leaving() {
            if vm.spec().spot { self.evict(&vm_id, &reason) } else { self.stop_with_notice(vm, &reason) }
        }
        Ok(rental_id)
    }

    /// A provider pays for it once, however many VMs of that tenant it evicts.
    fn bar(&mut self, mut pool: Pool, tenant_id: &str) {
        if pool.barred_tenant_ids.iter().all(|id| id != tenant_id) {
            pool.barred_tenant_ids.push(tenant_id.to_owned());
            self.account_mut(&pool.tenant_id).into_iter().for_each(|account| account.evictions += 1);
            self.put_pool(pool);
        }
    }

    pub(crate) fn forewarn(&mut self, Forewarn { vm_id, text, of_funds }: Forewarn) -> Applied {
        if let Some(vm) = self.compute.vms.get(&(&vm_id).into()).filter(|vm| vm.live_rental().is_some()).cloned() {
            if !text.is_empty() {
                self.observe(Happening::to(&vm.owned(), "warn").because(&text));
            }
            // Once for all of its VMs.
            if !self.compute.vms.in_scope(&vm.tenant_id, "").any(|it| it.forewarning.contains(&of_funds)) {
                self.observe_of_tenant("tenant.run-low", &vm.tenant_id, of_funds);
            }
            self.put_vm(Vm { forewarning: text, ..vm });
        }
        Ok(vm_id)
    }

    /// A host that went down under a renter's VM, or could not start it.
    pub(crate) fn note_fault(&mut self, host_id: &str) {
        if let Some(host) = self.fleet.hosts.get_mut(&host_id.into()) {
            let conduct = host.conduct.get_or_insert_default();
            conduct.faults = conduct.faults.saturating_add(1);
        }
    }
}
