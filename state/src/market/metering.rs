//! Which meters there are and when they run. They follow the VMs and stores that a command has changed, at its end.

use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::link::vm_report::Vmm;
use gpucloud_api::v1::gpu::State as GpuState;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::{Charge, LedgerEntry};
use gpucloud_common::guest::{FLUSH_TIME_MS, STOP_GRACE_MS};

use super::meter_table::MeterKey;
use crate::store::vm::Claim;
use crate::store::{Contact, Entry, Host, Meter, Rental, Span, Tick, Vm};
use crate::{Applied, Object, Owned, State, Topic};

/// A guest that does not say that it is ready is billed from this long after its VMM started.
pub const BOOT_ALLOWANCE_MS: i64 = 120_000;

/// How long a meter that has ended waits for its host's last word, so as to post once.
const LAST_WORD_MS: i64 = 3000;

impl State {
    pub(crate) fn stir_all_meters(&mut self) {
        self.market.stirred_meters.extend(self.market.meters.all().map(|meter| meter.key().resource_id));
    }

    pub(crate) fn stir_meters_of(&mut self, vm: &Vm) {
        // A snapshot is being read while there is no time.
        if self.now_ms != 0 {
            let stores = vm.store_ids().filter(|_| vm.rental.is_some());
            self.market.stirred_meters.extend(stores.chain([vm.id.as_str()]).map(Into::into));
        }
    }

    /// Counts the time in which the leader has heard that host.
    pub(crate) fn hear(&mut self, Contact { host_id, heard }: Contact) {
        let (clock, mut due) = (self.clock(), Vec::new());
        for key in self.market.meters.rented_on(&host_id).map(Meter::key).collect::<Vec<_>>() {
            let Some(mut meter) = self.market.meters.take(&key) else { continue };
            for span in heard.iter().filter(|_| clock.reign != 0) {
                let span = Span { from_ms: clock.origin_ms + span.from_ms, to_ms: clock.origin_ms + span.to_ms };
                let more = meter.count(span, clock, &mut due);
                if let Some(host) = self.fleet.hosts.get_mut(&(&host_id).into()).filter(|_| !key.is_for_disk) {
                    let conduct = host.conduct.get_or_insert_default();
                    conduct.heard_ms += more.heard_ms;
                    conduct.silent_ms += more.silent_ms;
                }
            }
            self.market.meters.put(meter);
            self.market.stirred_meters.insert(key.resource_id);
        }
        due.into_iter().for_each(|entry| self.book_charge(entry));
    }

    pub(crate) fn tick(&mut self, Tick { contacts, is_for_all }: Tick) -> Applied {
        contacts.into_iter().for_each(|contact| self.hear(contact));
        if is_for_all {
            self.stir_all_meters();
        }
        Ok(String::new())
    }

    /// At the end of each command.
    pub(crate) fn tend_meters(&mut self) {
        while let Some(resource_id) = self.market.stirred_meters.pop_first().filter(|_| self.clock().reign != 0) {
            self.tend(MeterKey { resource_id: resource_id.clone(), is_for_disk: false });
            self.tend(MeterKey { resource_id, is_for_disk: true });
        }
    }

    fn tend(&mut self, key: MeterKey) {
        let (clock, id, mut due) = (self.clock(), key.resource_id.as_str(), Vec::new());
        let wanted = if key.is_for_disk { self.disk_meter(id) } else { self.gpu_meter(id) };
        let mut old = self.market.meters.take(&key);
        old.iter_mut().for_each(|old| old.catch_up(clock, &mut due));
        let meter = match (old, wanted) {
            (Some(old), Some(wanted)) if old.is_like(&wanted) => Some(old),
            (old, wanted) => {
                // The hosts are to start or stop their pulse.
                let hosts = old.iter().chain(&wanted).filter(|meter| meter.is_rented());
                self.changes.extend(hosts.map(|meter| Topic::Orders((&meter.host_id).into())));
                let mut old = old.unwrap_or_default();
                due.extend(old.post());
                let Meter { begin_ms, until_ms, grace, .. } = old;
                wanted.map(|wanted| Meter { begin_ms, until_ms, grace, since_ms: clock.now_ms, ..wanted })
            }
        };
        if let Some(mut meter) = meter {
            match self.compute.vms.get(&id.into()) {
                Some(vm) if !key.is_for_disk => self.follow_run(&mut meter, vm),
                _ => self.follow_disk(&mut meter),
            }
            let has_ended = meter.until_ms.is_some_and(|until| until + LAST_WORD_MS <= clock.now_ms);
            if has_ended || meter.is_paused || meter.grace.is_some() || meter.is_overdue(clock) {
                due.extend(meter.post());
            }
            self.market.meters.put(meter);
        }
        due.into_iter().for_each(|entry| self.book_charge(entry));
    }

    /// How many of the VM's GPUs it pays for. A quarantine does not take a GPU from the VM that holds it.
    fn usable_gpus(&self, host: &Host, vm: &Vm) -> usize {
        let present = || vm.gpus.iter().filter_map(|address| host.gpu(address));
        if self.runs_protocol(2) {
            return present().filter(|gpu| !gpu.is_lost).count();
        }
        let are_all_healthy = present().filter(|gpu| gpu.condition() != GpuState::Quarantined).count() == vm.gpus.len();
        if are_all_healthy { vm.gpus.len() } else { 0 }
    }

    fn follow_run(&self, meter: &mut Meter, vm: &Vm) {
        let (now_ms, host) = (self.clock().now_ms, self.fleet.hosts.get(&(&vm.host_id).into()));
        let earlier = |old: Option<i64>, delay_ms: i64| Some(old.unwrap_or(i64::MAX).min(now_ms + delay_ms));
        meter.begin_ms = match vm.vmm() {
            _ if vm.state() == VmState::Running => earlier(meter.begin_ms, 0),
            Vmm::NotStarted => None,
            _ => earlier(meter.begin_ms, BOOT_ALLOWANCE_MS),
        };
        let may_flush = self.runs_protocol(2) && vm.store_ids().next().is_some();
        // A host that does not say that a VM has stopped earns only until it should have killed that VM.
        meter.until_ms = match vm.state() {
            VmState::Stopping if may_flush && vm.force_stop => earlier(meter.until_ms, FLUSH_TIME_MS),
            VmState::Stopping | VmState::Deleting if may_flush => {
                earlier(meter.until_ms, STOP_GRACE_MS + FLUSH_TIME_MS)
            }
            VmState::Stopping if !vm.force_stop => earlier(meter.until_ms, STOP_GRACE_MS),
            VmState::Stopping | VmState::Deleting => earlier(meter.until_ms, 0),
            VmState::Preempting => earlier(meter.until_ms, i64::from(vm.notice_s) * 1000),
            _ => None,
        };
        let is_faulty = |host: &Host| (host.unreachable && !meter.is_rented()) || self.usable_gpus(host, vm) == 0;
        let is_paused = vm.vmm() == Vmm::Exited || host.is_none_or(is_faulty);
        if std::mem::replace(&mut meter.is_paused, is_paused) {
            meter.since_ms = now_ms;
        }
    }

    fn meter(&self, owned: &Owned, host: &Host, terms: Option<&Rental>, charge: Charge, watts: u32) -> Meter {
        let pool = self.pool_of(host);
        let charge = Charge {
            tenant: self.tenant_name(owned.tenant_id),
            tenant_id: owned.tenant_id.to_owned(),
            user: self.owner_name(owned),
            resource_id: owned.id.to_owned(),
            resource: owned.name.to_owned(),
            pool: pool.name.clone(),
            host: host.name().to_owned(),
            rental_id: terms.map(|rental| rental.id.clone()).unwrap_or_default(),
            ..charge
        };
        let entry = Some(LedgerEntry { charge: Some(charge), ..LedgerEntry::default() });
        Meter {
            item: Some(Entry { entry, pool_id: pool.id.clone(), fee_micros: 0, watts }),
            host_id: host.id.clone(),
            provider_id: pool.tenant_id.clone(),
            fee_bp: terms.map_or(0, |rental| rental.fee_bp),
            ..Meter::default()
        }
    }

    /// A rental has one from its reservation on, so that the tenant's funds are counted against it.
    fn gpu_meter(&self, id: &str) -> Option<Meter> {
        let vm = self.compute.vms.get(&id.into()).filter(|vm| !vm.gpus.is_empty())?;
        let (host, rental) = (self.fleet.hosts.get(&(&vm.host_id).into())?, vm.live_rental());
        // With no usable GPU the meter is paused, and keeps its count.
        let billed_gpus = match self.usable_gpus(host, vm) {
            0 => vm.gpus.len(),
            usable => usable,
        };
        let charge = || Charge {
            model: vm.gpu_model.clone(),
            gpus: billed_gpus as u32,
            spot: vm.spec().spot,
            price_micros: rental.map_or(0, |rental| rental.price_micros),
            ..Charge::default()
        };
        (rental.is_some() || vm.claim() == Claim::Held)
            .then(|| self.meter(&vm.owned(), host, rental, charge(), host.extra_watts_of(vm)))
    }

    /// A store stays on the terms of the first rental that used it in that pool.
    fn disk_meter(&self, id: &str) -> Option<Meter> {
        let (old, vm) = (self.market.meters.get(id, true), self.compute.vms.get(&id.into()));
        let kept = old.filter(|_| vm.is_none()).map(|old| Rental {
            id: old.charge().rental_id.clone(),
            pool_id: old.pool_id().to_owned(),
            disk_price_micros: old.charge().price_micros,
            fee_bp: old.fee_bp,
            ..Rental::default()
        });
        let mut candidates =
            kept.iter().chain(self.compute.vms.using(id).filter_map(|vm| vm.rental.as_deref())).peekable();
        let host = candidates.peek().and_then(|_| self.home_of(id))?;
        let terms = candidates.find(|rental| rental.pool_id == self.pool_of(host).id)?;
        let is_going = vm.is_some_and(|vm| vm.state() == VmState::Deleting)
            || self.storage.tasks.get(&host.id, id).is_some_and(|task| task.kind() == Kind::Discard);
        let owned = self.possession(id).ok().filter(|_| !is_going)?;
        let disk_mib = vm.map_or_else(|| self.footprint_mib(id), Vm::counted_disk_mib);
        let price_micros = terms.disk_price_micros;
        (price_micros > 0 || self.is_foreign(host, owned.tenant_id))
            .then(|| self.meter(&owned, host, Some(terms), Charge { disk_mib, price_micros, ..Charge::default() }, 0))
    }
}
