//! Reservations, which keep particular GPUs for a user or a tenant during a period.
//!
//! The state keeps three rules: no two reservations are in each other's way, a reservation is made only on GPUs that
//! will be free, and no on-demand VM is placed in a reservation's way. A VM can still come to be in the way, as when it
//! outlasts its own reservation. The planner then stops it in time.
//!
//! This has nothing to do with [`Claim::Reserved`](crate::Claim::Reserved), which is a VM's claim on its placement.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use gpucloud_api::v1::GpuRequest;
use gpucloud_common::Rejection;
use gpucloud_common::ids::{HostId, ReservationId, TenantId, UserId};

use crate::table::{impl_object, remove_from_index};
use crate::{Applied, Demand, Host, Object, Owned, State, Table, Vm};

const MAX_PER_TENANT: usize = 100;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Reservation {
    pub id: ReservationId,
    pub name: String,
    pub tenant_id: TenantId,
    /// Without a user, the whole tenant holds the reservation.
    pub user_id: Option<UserId>,
    pub gpu: GpuRequest,
    pub from_ms: i64,
    pub until_ms: i64,
    pub host_id: HostId,
    /// The addresses of the GPUs on that host.
    pub gpus: Vec<String>,
}

impl_object!(Reservation, ReservationId, "reservation", "reservation list", |reservation| (
    &reservation.name,
    &reservation.tenant_id
));

impl Reservation {
    pub fn owned(&self) -> Owned<'_> {
        Owned {
            kind: "reservation",
            id: &self.id,
            name: &self.name,
            tenant_id: &self.tenant_id,
            owner_id: self.user_id.as_deref(),
            former_owner: "the tenant",
        }
    }

    pub fn is_held_by_owner_of(&self, vm: &Vm) -> bool {
        self.tenant_id == vm.tenant_id && self.user_id.as_ref().is_none_or(|user_id| vm.owner.is_user(user_id))
    }

    pub fn is_active_at(&self, time_ms: i64) -> bool {
        (self.from_ms..self.until_ms).contains(&time_ms)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.id != other.id && self.from_ms < other.until_ms && other.from_ms < self.until_ms
    }

    /// Whether the holder could not have the reserved GPUs while that tenant has `gpus`.
    fn is_blocked_by<'a>(&self, host: &Host, tenant_id: &TenantId, gpus: impl IntoIterator<Item = &'a String>) -> bool {
        let nvlink_of = |address: &String| host.gpu(address).map(|gpu| &gpu.nvlink).filter(|link| !link.is_empty());
        let is_bridged = |address: &String| {
            nvlink_of(address).is_some_and(|link| self.gpus.iter().any(|own| nvlink_of(own) == Some(link)))
        };
        gpus.into_iter().any(|gpu| self.gpus.contains(gpu) || (*tenant_id != self.tenant_id && is_bridged(gpu)))
    }
}

#[derive(Default)]
pub struct ReservationTable {
    table: Table<Reservation>,
    by_host: BTreeMap<HostId, BTreeSet<ReservationId>>,
}

impl Deref for ReservationTable {
    type Target = Table<Reservation>;

    fn deref(&self) -> &Table<Reservation> {
        &self.table
    }
}

impl ReservationTable {
    pub fn on_host<'a>(&'a self, host_id: &HostId) -> impl Iterator<Item = &'a Reservation> + use<'a> {
        self.by_host.get(host_id).into_iter().flatten().filter_map(|id| self.get(id))
    }
}

impl State {
    /// Whether the VM is on-demand, and would still keep the holder from the reserved GPUs when the reservation begins.
    fn is_in_way_of(&self, reservation: &Reservation, host: &Host, vm: &Vm) -> bool {
        !vm.spec.spot
            && !vm.is_leaving()
            && reservation.is_blocked_by(host, &vm.tenant_id, vm.gpus())
            && self.access.end_time_ms(vm).is_none_or(|end_ms| end_ms > reservation.from_ms)
    }

    /// Whether the VM is on-demand, and its owner has a reservation on that host now.
    pub(crate) fn has_active_reservation(&self, vm: &Vm, host_id: &HostId) -> bool {
        let mut on_host = self.compute.reservations.on_host(host_id);
        !vm.spec.spot
            && on_host.any(|reservation| reservation.is_active_at(self.now_ms) && reservation.is_held_by_owner_of(vm))
    }

    /// Returns the first reservation for which the VM must be stopped.
    pub fn reservation_that_stops<'a>(&'a self, vm: &Vm, now_ms: i64) -> Option<&'a Reservation> {
        let on_host = self.compute.reservations.on_host(vm.host_id()?);
        let foreign =
            on_host.filter(|reservation| now_ms < reservation.until_ms && !reservation.is_held_by_owner_of(vm));
        let blocked =
            foreign.filter(|reservation| self.host_of(vm).is_some_and(|host| self.is_in_way_of(reservation, host, vm)));
        blocked.min_by_key(|reservation| reservation.from_ms)
    }

    /// Whether a VM that has just got its placement is in a reservation's way, other than on its own reserved GPUs.
    pub(crate) fn would_break_reservation(&self, host: &Host, vm: &Vm) -> bool {
        let on_host = || self.compute.reservations.on_host(&host.id);
        let is_open =
            |reservation: &Reservation| reservation.is_active_at(self.now_ms) && reservation.is_held_by_owner_of(vm);
        let is_own = |gpu: &String| on_host().any(|reservation| is_open(reservation) && reservation.gpus.contains(gpu));
        on_host().any(|reservation| {
            self.now_ms < reservation.until_ms
                && !is_open(reservation)
                && self.is_in_way_of(reservation, host, vm)
                && reservation.is_blocked_by(host, &vm.tenant_id, vm.gpus().iter().filter(|gpu| !is_own(gpu)))
        })
    }

    /// Says why the holder could not get the reserved GPUs as things stand, if that is so.
    pub fn reservation_problem(&self, reservation: &Reservation) -> Option<&'static str> {
        let Some(host) = self.fleet.hosts.get(&reservation.host_id) else { return Some("its host has been removed") };
        let is_usable = |address: &String| {
            host.gpu(address).is_some_and(|gpu| {
                !host.withholds(gpu)
                    && (gpu.only_for_tenant_id.is_empty() || reservation.tenant_id == gpu.only_for_tenant_id)
            })
        };
        if host.unreachable {
            Some("its host is unreachable")
        } else if host.cordoned {
            Some("its host is cordoned")
        } else if host.has_power_budget() {
            Some("its host has been given a power limit")
        } else if self.only_tenant_of(host).is_some_and(|tenant_id| reservation.tenant_id != tenant_id) {
            Some("its host serves another tenant alone")
        } else if !reservation.gpus.iter().all(is_usable) {
            Some("one of its GPUs is out of service")
        } else {
            None
        }
    }

    fn check_gpus_will_be_free(&self, reservation: &Reservation) -> Result<(), Rejection> {
        let stale = || Rejection::stale("the fleet changed while the reservation was being made; try again");
        let host = self.fleet.hosts.get(&reservation.host_id).ok_or_else(stale)?;
        let mut others = self.compute.reservations.on_host(&host.id).filter(|other| other.overlaps(reservation));
        if self.reservation_problem(reservation).is_some()
            || others.any(|other| reservation.is_blocked_by(host, &other.tenant_id, &other.gpus))
            || self.compute.vms.on_host(&host.id).any(|vm| self.is_in_way_of(reservation, host, vm))
        {
            return Err(stale());
        }
        Ok(())
    }

    /// The reservations that are active at one time must fit in the quotas together.
    fn check_quota_for(&self, new: &Reservation) -> Result<(), Rejection> {
        let overlapping = self.compute.reservations.in_scope(&new.tenant_id, "").filter(|other| other.overlaps(new));
        let all: Vec<_> = overlapping.chain([new]).collect();
        let model_of = |reservation: &Reservation| {
            self.fleet
                .hosts
                .get(&reservation.host_id)
                .and_then(|host| host.model_name(&reservation.gpus))
                .unwrap_or_default()
        };
        let models: Vec<_> = all.iter().map(|reservation| model_of(reservation)).collect();
        for time_ms in all.iter().map(|reservation| reservation.from_ms.max(new.from_ms)) {
            for user_id in [None, new.user_id.as_deref()] {
                let counts = |other: &Reservation| user_id.is_none() || other.user_id == new.user_id;
                let active = all.iter().zip(&models).filter(|(other, _)| other.is_active_at(time_ms) && counts(other));
                let gpus: Vec<_> = active.map(|(other, model)| (model.as_str(), other.gpu.count)).collect();
                let demand = Demand { gpus: &gpus, ..Demand::default() };
                self.access.check_quota_of_reservations(&Owned { owner_id: user_id, ..new.owned() }, demand)?;
            }
        }
        Ok(())
    }

    pub(crate) fn create_reservation(&mut self, reservation: Reservation) -> Applied {
        self.access.tenants.require(&reservation.tenant_id)?;
        if reservation.user_id.is_some() {
            self.access.check_may_own(&reservation.owned())?;
        }
        self.compute.reservations.check_name(&reservation)?;
        if self.compute.reservations.in_scope(&reservation.tenant_id, "").count() >= MAX_PER_TENANT {
            return Err(Rejection::exhausted(format!(
                "a tenant can have at most {MAX_PER_TENANT} reservations; delete one first"
            )));
        }
        self.check_quota_for(&reservation)?;
        self.check_gpus_will_be_free(&reservation)?;
        let id = reservation.id.to_string();
        self.put_reservation(reservation);
        Ok(id)
    }

    pub(crate) fn move_reservation(&mut self, Reservation { id, host_id, gpus, .. }: Reservation) -> Applied {
        let moved = Reservation { host_id, gpus, ..self.compute.reservations.require(&id)?.clone() };
        self.check_gpus_will_be_free(&Reservation { from_ms: moved.from_ms.max(self.now_ms), ..moved.clone() })?;
        self.delete_reservation(&id)?;
        self.put_reservation(moved);
        Ok(id.into())
    }

    pub(crate) fn put_reservation(&mut self, reservation: Reservation) {
        self.mark_reserved_host(&reservation.host_id);
        let ReservationTable { table, by_host } = &mut self.compute.reservations;
        by_host.entry(reservation.host_id.clone()).or_default().insert(reservation.id());
        table.put(reservation);
    }

    pub(crate) fn delete_reservation(&mut self, id: &str) -> Applied {
        let Reservation { id, host_id, .. } = self.compute.reservations.require(id)?.clone();
        self.compute.reservations.table.remove(&id);
        remove_from_index(&mut self.compute.reservations.by_host, &host_id, &id);
        self.mark_reserved_host(&host_id);
        Ok(id.into())
    }

    fn mark_reserved_host(&mut self, host_id: &HostId) {
        self.fleet.mark_changed([host_id]);
        self.wake_queue();
    }

    /// Deletes those of the tenant's reservations that `matches` picks.
    pub(crate) fn delete_reservations_where(&mut self, tenant_id: &str, matches: impl Fn(&Reservation) -> bool) {
        let matching = self.compute.reservations.in_scope(tenant_id, "").filter(|reservation| matches(reservation));
        for id in matching.map(Reservation::id).collect::<Vec<_>>() {
            _ = self.delete_reservation(&id);
        }
    }
}
