//! Whether and how a request fits on one host, beside some of the VMs there and on its circuit.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::hold::Hold;
use crate::host::count_gpus;
use crate::topology::{self, Spread};
use crate::{Host, Obstacle, Occupant, Request, Sizes, Unit};

/// The least that a default size shrinks to.
pub(crate) const FLOOR: Sizes = Sizes { vcpus: 1, memory_mib: 512, disk_mib: 2048 };

pub(crate) type Model = Arc<BTreeSet<String>>;

pub(crate) struct Site<'a> {
    pub host: &'a Host,
    pub hold: Option<&'a Hold>,
    /// The other hosts of its circuit.
    pub neighbours: Vec<&'a Host>,
}

#[derive(Clone, Copy)]
pub(crate) struct Load<'a> {
    pub occupant: &'a Occupant,
    pub is_here: bool,
    watts: u32,
}

pub(crate) struct Room<'a> {
    pub units: Vec<&'a Unit>,
    pub sizes: Sizes,
    pub spread: Spread,
}

fn here<'a>(loads: &[Load<'a>]) -> Vec<&'a Occupant> {
    loads.iter().filter(|load| load.is_here).map(|load| load.occupant).collect()
}

impl<'a> Site<'a> {
    fn is_metered(&self) -> bool {
        self.host.power.limit_watts.is_some() || self.host.power.circuit.is_some()
    }

    /// All that takes something that the request may need.
    pub fn loads(&self) -> Vec<Load<'a>> {
        let is_metered = self.is_metered();
        let of = |host: &'a Host, is_here| {
            host.occupants.iter().map(move |occupant| {
                let watts = if is_metered { host.units_of(occupant).map(|unit| unit.extra_watts).sum() } else { 0 };
                Load { occupant, is_here, watts }
            })
        };
        let elsewhere = self.neighbours.iter().flat_map(|host| of(host, false)).filter(|load| load.watts > 0);
        of(self.host, true).chain(elsewhere).collect()
    }

    /// What no departure would change.
    pub fn check_suits(&self, request: &Request) -> Result<(), Obstacle> {
        let host = self.host;
        let has_image = host.images.contains(&request.image) || (host.fetches_images && request.image_is_shared);
        match request.needs.iter().position(|need| !host.offers.contains(need)) {
            _ if host.only_tenant.as_ref().is_some_and(|only| *only != request.tenant) => Err(Obstacle::OtherTenant),
            _ if request.home.is_none() && !has_image => Err(Obstacle::NoImage),
            Some(need) => Err(Obstacle::Lacks { need }),
            None => Ok(()),
        }
    }

    fn free_watts(&self, loads: &[Load]) -> u32 {
        let power = &self.host.power;
        let drawn =
            |all| loads.iter().filter(|load| all || load.is_here).fold(power.resting_watts, |sum, it| sum + it.watts);
        let others_rest: u32 = self.neighbours.iter().map(|host| host.power.resting_watts).sum();
        let of_host = power.limit_watts.map(|limit| limit.saturating_sub(drawn(false)));
        let of_circuit = power.circuit.as_ref().map(|it| it.limit_watts.saturating_sub(others_rest + drawn(true)));
        of_host.into_iter().chain(of_circuit).min().unwrap_or(u32::MAX)
    }

    /// How many of that model one such VM could have now.
    pub fn usable_gpus(&self, request: &Request, model: &Model) -> usize {
        let loads = self.loads();
        let (mut watts, free) = (Some(self.free_watts(&loads)), self.host.free_units(&request.tenant, &here(&loads)));
        let affordable =
            free.into_iter().filter(|unit| unit.models == *model && request.takes(unit)).take_while(|unit| {
                watts = watts.and_then(|left| left.checked_sub(unit.extra_watts));
                watts.is_some()
            });
        count_gpus(&affordable.collect::<Vec<_>>())
    }

    /// The room that it has for the request on GPUs of `model`, beside `loads`.
    pub fn room(&self, request: &Request, model: &Model, loads: &[Load]) -> Result<Room<'a>, Obstacle> {
        let (host, occupants, wanted) = (self.host, here(loads), request.gpus as usize);
        let mut free = if wanted == 0 { Vec::new() } else { host.free_units(&request.tenant, &occupants) };
        free.retain(|unit| unit.models == *model && request.takes(unit));
        if count_gpus(&free) < wanted {
            return Err(Obstacle::TooFewGpus);
        }
        let (units, spread) = topology::choose(&free, wanted).ok_or(Obstacle::SplitsAUnit)?;

        let size = |asked: Option<u32>, free: u32, most: u32, part: fn(&Sizes) -> u32| {
            let share = part(&host.share_per_gpu).saturating_mul(request.gpus);
            let default = if share == 0 { part(&host.base_sizes) } else { share };
            Some(asked.unwrap_or(default.min(most).max(part(&FLOOR)))).filter(|size| *size <= free)
        };
        let ((vcpus, memory_mib), own_disk_mib) =
            (host.left(&occupants), request.home.as_ref().map_or(0, |(_, mib)| *mib));
        let disk_mib = host
            .free_disk_mib
            .map_or(u32::MAX, |it| it.saturating_add(own_disk_mib).saturating_sub(request.luggage_mib));
        let largest_default_disk_mib =
            disk_mib.max(request.min_default_disk_mib).min(request.disk_allowance_mib.unwrap_or(u32::MAX));
        let sizes = Sizes {
            vcpus: size(request.vcpus, vcpus, vcpus, |s| s.vcpus).ok_or(Obstacle::Vcpus { free: vcpus })?,
            memory_mib: size(request.memory_mib, memory_mib, memory_mib, |s| s.memory_mib)
                .ok_or(Obstacle::Memory { free_mib: memory_mib })?,
            disk_mib: size(request.disk_mib, disk_mib, largest_default_disk_mib, |s| s.disk_mib)
                .ok_or(Obstacle::Disk { free_mib: disk_mib })?,
        };
        let free_watts = self.free_watts(loads);
        if units.iter().map(|unit| unit.extra_watts).sum::<u32>() > free_watts {
            return Err(Obstacle::Power { free_watts });
        }
        match self.hold.is_some_and(|hold| hold.bars(host, request, model, sizes)) {
            true => Err(Obstacle::Held),
            false => Ok(Room { units, sizes, spread }),
        }
    }
}
