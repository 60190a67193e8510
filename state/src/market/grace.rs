//! A rented disk whose rental cannot go on stays for a grace period, free of charge, and is then deleted.

use gpucloud_common::Rejection;
use gpucloud_common::ids::is_store_id;

use crate::rules::deletion::deletion_warning;
use crate::store::vm::Claim;
use crate::store::{DeleteStore, Grace, Meter};
use crate::{Applied, State};

impl State {
    pub fn grace_of(&self, id: &str) -> Option<&Grace> {
        self.market.meters.get(id, true)?.grace.as_ref()
    }

    fn grace_cause(&self, meter: &Meter) -> Option<&'static str> {
        let (charge, host) = (meter.charge(), self.fleet.hosts.get(&(&meter.host_id).into())?);
        let is_offered = || {
            let offers = self.market.offers.in_scope(meter.pool_id(), "");
            offers.filter(|offer| !offer.has_ended(self.now_ms)).any(|offer| {
                // By the offer and not by the host's GPUs, which may be missing for a while.
                offer.only.is_empty() || offer.only.iter().any(|entry| entry.starts_with(&host.id))
            })
        };
        match () {
            () if self.compute.vms.using(&charge.resource_id).any(|vm| vm.live_rental().is_some()) => None,
            () if self.account(&charge.tenant_id).is_exhausted => Some("its tenant's credit has run out"),
            () if !self.is_foreign(host, &charge.tenant_id) => None,
            () if !self.pool_of(host).admits(&charge.tenant_id) => Some("its tenant may no longer rent in its pool"),
            () => (!is_offered()).then_some("its host is no longer on offer"),
        }
    }

    pub(crate) fn follow_disk(&mut self, meter: &mut Meter) {
        let (now_ms, id) = (self.clock().now_ms, meter.charge().resource_id.clone());
        meter.begin_ms.get_or_insert(now_ms);
        match (self.grace_cause(meter), &mut meter.grace) {
            (None, None) => return,
            (Some(cause), Some(grace)) => return cause.clone_into(&mut grace.cause),
            (None, Some(_)) => meter.grace = None,
            (Some(cause), None) => {
                let left_ms = u64::from(self.grace_period_s()) * 1000;
                meter.grace = Some(Grace { cause: cause.to_owned(), left_ms, is_announced: false });
                let verb = if self.runs_protocol(2) { "deletion-due" } else { "warn" };
                if let Ok(owned) = self.possession(&id) {
                    self.observe(deletion_warning(&owned, verb, cause, left_ms));
                }
            }
        }
        meter.since_ms = now_ms;
        self.tell_users_of(&id);
    }

    /// Somebody may be fetching its files.
    pub fn may_forfeit(&self, meter: &Meter) -> bool {
        let id = &meter.charge().resource_id;
        meter.grace.as_ref().is_some_and(|grace| grace.left_ms == 0 && !self.disk_needs_warning(grace))
            && self.grace_cause(meter).is_some()
            && !self.is_restore_unconfirmed()
            && self.compute.vms.using(id).all(|vm| vm.claim() == Claim::None)
            && self.storage.stores.get(id).is_none_or(|store| self.check_no_cluster_needs(store).is_ok())
    }

    pub(crate) fn forfeit(&mut self, id: &str) -> Applied {
        if !self.market.meters.get(id, true).is_some_and(|meter| self.may_forfeit(meter)) {
            return Err(Rejection::stale("it is to stay after all"));
        }
        if !is_store_id(id) {
            return self.delete_vm(id);
        }
        for mut vm in self.compute.vms.using(id).cloned().collect::<Vec<_>>() {
            vm.volumes.retain(|attachment| attachment.volume_id != id);
            vm.spec.get_or_insert_default().shares.retain(|mount| mount.share != id);
            self.put_vm(vm);
        }
        self.delete_store(DeleteStore { id: id.to_owned(), host_id: String::new() })
    }
}
