//! The scheduler's peers: simple policies, under the rules of `gpucloudd plan`. They share no code with the scheduler.

use crate::trace::{Amounts, TraceHost, TraceRequest};

/// A policy scores a host by what the host has free. Of the hosts with room, the first with the least score is taken.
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

/// Returns what a host has free beside `vms`, if the request fits there. The VMs are in the order of their starts.
fn find_room(host: &TraceHost, vms: &[&TraceRequest], request: &TraceRequest) -> Option<Amounts> {
    let free = [0, 1, 2].map(|part| host.size[part] - vms.iter().map(|vm| vm.size[part]).sum::<u32>());
    let fits = free.iter().zip(request.size).all(|(free, wanted)| *free >= wanted);
    let has_model = request.models.is_empty() || request.models.contains(&host.model);
    if fits && has_model { Some(free) } else { None }
}

/// Places each request by `policy`. If no host has room for an on-demand request, the first host that can make room
/// evicts its spot VMs, the oldest first.
pub fn replay(hosts: &[TraceHost], requests: &[TraceRequest], policy: Policy) -> Outcome {
    let mut outcome = Outcome::default();
    let mut running = vec![Vec::<&TraceRequest>::new(); hosts.len()];
    let hours = |vm: &TraceRequest, seconds: u64| f64::from(vm.size[0]) * seconds as f64 / 3600.0;
    for request in requests {
        for vms in &mut running {
            vms.retain(|vm| vm.run_s.is_none_or(|run_s| vm.arrive_s + run_s > request.arrive_s));
        }
        let roomy = (0..hosts.len()).filter_map(|at| Some((policy(find_room(&hosts[at], &running[at], request)?), at)));
        let can_make_room = |at: &usize| {
            let on_demand: Vec<_> = running[*at].iter().copied().filter(|vm| !vm.spot).collect();
            !request.spot && find_room(&hosts[*at], &on_demand, request).is_some()
        };
        let Some(at) = roomy.min().map(|(_, at)| at).or_else(|| (0..hosts.len()).find(can_make_room)) else {
            continue;
        };
        let vms = &mut running[at];
        while find_room(&hosts[at], vms, request).is_none() {
            let victim = vms.remove(vms.iter().position(|vm| vm.spot).expect("evictions make room"));
            outcome.evictions += 1;
            outcome.lost_gpu_hours += hours(victim, request.arrive_s - victim.arrive_s);
            outcome.finished_spot_gpu_hours -= hours(victim, victim.run_s.unwrap_or(0));
        }
        vms.push(request);
        if request.spot {
            outcome.finished_spot_gpu_hours += hours(request, request.run_s.unwrap_or(0));
        } else {
            outcome.on_demand_gpus += u64::from(request.size[0]);
        }
    }
    outcome
}
