//! Whom a request evicts on one host: those whose work together is the least.

use crate::site::{Load, Model, Room, Site};
use crate::{Obstacle, Occupant, Request, Standing};

/// What any eviction loses besides its run time, in starting again. Among young VMs it makes the fewest the cheapest.
const RESTART_S: u64 = 60;
/// With more candidates than this, the first answer stands.
const MAX_SEARCHED: usize = 10;

pub(crate) struct Eviction<'a> {
    pub room: Room<'a>,
    pub victims: Vec<&'a Occupant>,
    pub lost_gpu_s: u64,
}

/// In GPU-seconds. A CPU-only VM counts as one GPU.
pub(crate) fn loss(gpus: usize, since_s: u64, now_s: u64) -> u64 {
    (now_s.saturating_sub(since_s) + RESTART_S) * gpus.max(1) as u64
}

/// It also counts on those that are leaving already, so there may be no victim.
pub(crate) fn make_room<'a>(site: &Site<'a>, request: &Request, model: &Model) -> Result<Eviction<'a>, Obstacle> {
    let (mut firm, mut sheltered, mut candidates) = (Vec::new(), Vec::new(), Vec::new());
    for load in site.loads() {
        match load.occupant.standing {
            Standing::Leaving => {}
            Standing::Spot { since_s } if request.takes_back && load.occupant.stake.is_some() => {
                candidates.push((loss(load.occupant.gpus.len(), since_s, request.now_s), load));
            }
            Standing::Spot { since_s } if request.reaches(load.occupant) => {
                match request.spot_guarantee_s > request.now_s.saturating_sub(since_s) {
                    true => sheltered.push(load),
                    false => candidates.push((loss(load.occupant.gpus.len(), since_s, request.now_s), load)),
                }
            }
            _ => firm.push(load),
        }
    }
    let most = site.room(request, model, &firm)?;
    firm.extend(&sheltered);
    let mut room =
        if sheltered.is_empty() { most } else { site.room(request, model, &firm).or(Err(Obstacle::Guaranteed))? };
    candidates.sort_by_key(|(loss, _)| std::cmp::Reverse(*loss));

    // Each is spared if it can be, the most valuable first.
    let (mut staying, mut doomed) = (firm.clone(), Vec::new());
    for (loss, load) in &candidates {
        staying.push(*load);
        match site.room(request, model, &staying) {
            Ok(left) => room = left,
            Err(_) => doomed.extend(staying.pop().map(|load| (*loss, load))),
        }
    }
    let mut best = eviction(room, &doomed);
    if candidates.len() <= MAX_SEARCHED && doomed.len() > 1 {
        improve(site, request, model, (&firm, &candidates), &mut best);
    }
    Ok(best)
}

fn eviction<'a>(room: Room<'a>, doomed: &[(u64, Load<'a>)]) -> Eviction<'a> {
    let victims = doomed.iter().map(|(_, load)| load.occupant).collect();
    Eviction { room, victims, lost_gpu_s: doomed.iter().map(|(loss, _)| loss).sum() }
}

/// One VM that was spared may be worth less than the several that go in its place, so this tries every cheaper set.
fn improve<'a>(
    site: &Site<'a>,
    request: &Request,
    model: &Model,
    (firm, candidates): (&[Load<'a>], &[(u64, Load<'a>)]),
    best: &mut Eviction<'a>,
) {
    let gpus_here = |load: &Load| if load.is_here { load.occupant.gpus.len() } else { 0 };
    let all_gpus: usize = site.host.units.iter().map(|unit| unit.gpus.len()).sum();
    let spare_gpus = all_gpus.saturating_sub(firm.iter().map(gpus_here).sum::<usize>() + request.gpus as usize);
    for set in 1..1u32 << candidates.len() {
        let pick = |is_doomed: bool| {
            (0..).zip(candidates).filter(move |(bit, _)| (set >> bit & 1 == 1) == is_doomed).map(|(_, it)| *it)
        };
        if pick(true).map(|(loss, _)| loss).sum::<u64>() < best.lost_gpu_s
            && pick(false).map(|(_, load)| gpus_here(&load)).sum::<usize>() <= spare_gpus
            && let Ok(room) =
                site.room(request, model, &Vec::from_iter(firm.iter().copied().chain(pick(false).map(|it| it.1))))
        {
            *best = eviction(room, &pick(true).collect::<Vec<_>>());
        }
    }
}
