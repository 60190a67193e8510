//! The scheduler's peers: simple policies, under the rules of `gpucloudd plan`. They share no code with it.

use crate::trace::{Amounts, Machine, Wish};

/// Of the hosts with room, it takes the first that has the least score, given what the host has free.
pub type Policy = fn(Amounts) -> i64;

pub const BEST_FIT: Policy = |[gpus, ..]| gpus.into();
pub const POLICIES: [(&str, Policy); 3] =
    [("first fit", |_| 0), ("best fit", BEST_FIT), ("spread", |[gpus, ..]| -i64::from(gpus))];

#[derive(Default)]
pub struct Outcome {
    pub on_demand_gpus: u64,
    pub evictions: u64,
    pub lost_gpu_hours: f64,
    pub finished_spot_gpu_hours: f64,
}

/// The VMs are in the order of their starts.
fn room(machine: &Machine, vms: &[&Wish], wish: &Wish) -> Option<Amounts> {
    let free = [0, 1, 2].map(|part| machine.size[part] - vms.iter().map(|vm| vm.size[part]).sum::<u32>());
    let fits = free.iter().zip(wish.size).all(|(free, wanted)| *free >= wanted);
    (fits && (wish.models.is_empty() || wish.models.contains(&machine.model))).then_some(free)
}

/// It evicts on the first host that can make room, the oldest first.
pub fn replay(machines: &[Machine], wishes: &[Wish], policy: Policy) -> Outcome {
    let (mut outcome, mut running) = (Outcome::default(), vec![Vec::<&Wish>::new(); machines.len()]);
    let hours = |vm: &Wish, seconds: u64| f64::from(vm.size[0]) * seconds as f64 / 3600.0;
    for wish in wishes {
        for vms in &mut running {
            vms.retain(|vm| vm.run_s.is_none_or(|run_s| vm.arrive_s + run_s > wish.arrive_s));
        }
        let roomy = (0..machines.len()).filter_map(|at| Some((policy(room(&machines[at], &running[at], wish)?), at)));
        let can_make_room = |at: &usize| {
            let firm: Vec<_> = running[*at].iter().copied().filter(|vm| !vm.spot).collect();
            !wish.spot && room(&machines[*at], &firm, wish).is_some()
        };
        let Some(at) = roomy.min().map(|(_, at)| at).or_else(|| (0..machines.len()).find(can_make_room)) else {
            continue;
        };
        let vms = &mut running[at];
        while room(&machines[at], vms, wish).is_none() {
            let victim = vms.remove(vms.iter().position(|vm| vm.spot).expect("evictions make room"));
            outcome.evictions += 1;
            outcome.lost_gpu_hours += hours(victim, wish.arrive_s - victim.arrive_s);
            outcome.finished_spot_gpu_hours -= hours(victim, victim.run_s.unwrap_or(0));
        }
        vms.push(wish);
        match wish.spot {
            true => outcome.finished_spot_gpu_hours += hours(wish, wish.run_s.unwrap_or(0)),
            false => outcome.on_demand_gpus += u64::from(wish.size[0]),
        }
    }
    outcome
}
