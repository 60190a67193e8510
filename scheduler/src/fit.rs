//! Whether and how a request fits on one host.

use std::collections::BTreeSet;

use crate::{Host, Obstacle, Occupant, Placement, Request, Sizes, Standing, Unit};

/// The least that a default size shrinks to.
pub(crate) const FLOOR: Sizes = Sizes { vcpus: 1, memory_mib: 512, disk_mib: 2048 };

/// Lower is better; the fields are in order of importance.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    lost_gpu_s: u64,
    waits: bool,
    rank: u32,
    silent: bool,
    gpus_left: usize,
}

pub(crate) struct Fit<'a> {
    pub cost: Cost,
    host: &'a Host,
    room: Room<'a>,
    victims: Vec<&'a Occupant>,
}

struct Room<'a> {
    units: Vec<&'a Unit>,
    sizes: Sizes,
    gpus_left: usize,
}

impl<'a> Fit<'a> {
    fn new(host: &'a Host, request: &Request, room: Room<'a>, waits: bool, victims: Vec<&'a Occupant>) -> Self {
        let lost_gpu_s = victims.iter().filter_map(|victim| victim.eviction_cost(request.now_s)).sum();
        let rank = room.units.first().map_or(0, |unit| unit.rank);
        let cost = Cost { lost_gpu_s, waits, rank, silent: host.silent, gpus_left: room.gpus_left };
        Self { cost, host, room, victims }
    }

    pub fn into_placement(self) -> Placement {
        Placement {
            host: self.host.id.clone(),
            gpus: self.room.units.iter().flat_map(|unit| unit.gpus.clone()).collect(),
            sizes: self.room.sizes,
            victims: self.victims.iter().map(|victim| victim.id.clone()).collect(),
        }
    }
}

fn is_open(host: &Host, request: &Request) -> Result<(), Obstacle> {
    let has_image = || host.images.contains(&request.image) || (host.fetches_images && request.image_is_shared);
    match host {
        Host { reachable: false, .. } => Err(Obstacle::Unreachable),
        Host { cordoned: true, .. } => Err(Obstacle::Cordoned),
        _ if request.home.is_none() && !has_image() => Err(Obstacle::NoImage),
        _ => match request.needs.iter().position(|need| !host.offers.contains(need)) {
            Some(need) => Err(Obstacle::Lacks { need }),
            None => Ok(()),
        },
    }
}

/// A fit on GPUs of `model` that neither evicts nor waits.
pub(crate) fn at_once<'a>(host: &'a Host, request: &Request, model: &BTreeSet<String>) -> Option<Fit<'a>> {
    is_open(host, request).ok()?;
    let room = room(host, request, model, &host.occupants.iter().collect::<Vec<_>>()).ok()?;
    Some(Fit::new(host, request, room, false, Vec::new()))
}

pub(crate) fn on_host<'a>(host: &'a Host, request: &Request) -> Result<Fit<'a>, Obstacle> {
    is_open(host, request)?;
    if request.gpus == 0 {
        return with_model(host, request, &BTreeSet::new());
    }
    let models: BTreeSet<_> = host
        .units
        .iter()
        .map(|unit| &unit.models)
        .filter(|all| all.iter().all(|m| request.models.contains(m)))
        .collect();
    let mut best = Err(Obstacle::NoSuchModel);
    for model in models {
        best = match (best, with_model(host, request, model)) {
            (Ok(old), Ok(new)) => Ok(if new.cost < old.cost { new } else { old }),
            (Ok(fit), Err(_)) | (Err(_), Ok(fit)) => Ok(fit),
            (Err(old), Err(new)) => Err(old.max(new)),
        };
    }
    best
}

fn with_model<'a>(host: &'a Host, request: &Request, model: &BTreeSet<String>) -> Result<Fit<'a>, Obstacle> {
    let without = |victims: &[&Occupant]| {
        let stays = |occupant: &&Occupant| {
            occupant.standing != Standing::Leaving && victims.iter().all(|victim| victim.id != occupant.id)
        };
        room(host, request, model, &host.occupants.iter().filter(stays).collect::<Vec<_>>())
    };
    if let Some(fit) = at_once(host, request, model) {
        return Ok(fit);
    }

    // Start from evicting every spot VM, then spare each that can be spared, the most valuable first.
    let evictable = host.occupants.iter().filter(|occupant| !request.spot && occupant.eviction_cost(0).is_some());
    let mut victims: Vec<_> = evictable.collect();
    victims.sort_by_key(|victim| victim.eviction_cost(request.now_s));
    let mut found = without(&victims)?;
    for index in (0..victims.len()).rev() {
        let spared = victims.remove(index);
        match without(&victims) {
            Ok(room) => found = room,
            Err(_) => victims.insert(index, spared),
        }
    }
    Ok(Fit::new(host, request, found, true, victims))
}

/// The room that the host has for the request beside `occupants`.
fn room<'a>(
    host: &'a Host,
    request: &Request,
    model: &BTreeSet<String>,
    occupants: &[&Occupant],
) -> Result<Room<'a>, Obstacle> {
    let free = host.free_units(&request.tenant, occupants);
    let candidates: Vec<_> = free.iter().copied().filter(|unit| unit.models == *model).collect();
    let count = |units: &[&Unit]| units.iter().map(|unit| unit.gpus.len()).sum::<usize>();
    let wanted = request.gpus as usize;
    if count(&candidates) < wanted {
        return Err(Obstacle::TooFewGpus);
    }
    let units = exactly(&candidates, wanted).ok_or(Obstacle::SplitsAUnit)?;

    let size = |asked: Option<u32>, free: u32, part: fn(&Sizes) -> u32| {
        let share = part(&host.share_per_gpu).saturating_mul(request.gpus);
        let default = if share == 0 { part(&host.base_sizes) } else { share };
        Some(asked.unwrap_or(default.min(free).max(part(&FLOOR)))).filter(|size| *size <= free)
    };
    let (vcpus, memory_mib) = host.left(occupants);
    let own_disk_mib = request.home.as_ref().map_or(0, |(_, size)| *size);
    let disk_mib = host
        .free_disk_mib
        .map_or(u32::MAX, |free| free.saturating_add(own_disk_mib).saturating_sub(request.luggage_mib));
    let sizes = Sizes {
        vcpus: size(request.vcpus, vcpus, |s| s.vcpus).ok_or(Obstacle::Vcpus { free: vcpus })?,
        memory_mib: size(request.memory_mib, memory_mib, |s| s.memory_mib)
            .ok_or(Obstacle::Memory { free_mib: memory_mib })?,
        disk_mib: size(request.disk_mib, disk_mib, |s| s.disk_mib).ok_or(Obstacle::Disk { free_mib: disk_mib })?,
    };
    Ok(Room { units, sizes, gpus_left: count(&free) - wanted })
}

/// Whole units with exactly `gpus` GPUs between them, and as few units as possible, so that single cards stay free.
fn exactly<'a>(units: &[&'a Unit], gpus: usize) -> Option<Vec<&'a Unit>> {
    if units.iter().all(|unit| unit.gpus.len() == 1) {
        return units.get(..gpus).map(<[_]>::to_vec);
    }
    let mut best: Vec<Option<Vec<&Unit>>> = vec![None; gpus + 1];
    best[0] = Some(Vec::new());
    for unit in units {
        for total in (unit.gpus.len()..=gpus).rev() {
            if let Some(rest) = &best[total - unit.gpus.len()]
                && best[total].as_ref().is_none_or(|known| rest.len() + 1 < known.len())
            {
                best[total] = Some([rest.as_slice(), &[*unit]].concat());
            }
        }
    }
    best.pop().flatten()
}
