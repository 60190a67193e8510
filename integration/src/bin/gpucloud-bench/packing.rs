//! How well `gpucloudd plan` packs a fleet and spares spot VMs, beside the reference policies.

use std::process::Command;

use gpucloud_integration::{program, run as run_program};

use crate::reference::{self, BEST_FIT, Outcome, POLICIES};
use crate::trace::{self, FILL_LISTS};
use crate::verdict;

fn plan(hosts: &str, requests: &str) -> Outcome {
    let mut command = Command::new(program("gpucloudd"));
    command.args(["plan", "-o", "json", "--hosts"]).arg(trace::path(hosts));
    let report = run_program(command.arg("--requests").arg(trace::path(requests))).json();
    Outcome {
        on_demand_gpus: report["on_demand"]["gpus_admitted"].as_u64().unwrap(),
        evictions: report["evictions"].as_u64().unwrap(),
        lost_gpu_hours: report["lost_gpu_hours"].as_f64().unwrap(),
        finished_spot_gpu_hours: report["finished_spot_gpu_hours"].as_f64().unwrap(),
    }
}

pub fn run() -> bool {
    trace::is_given("packing") && (FILL_LISTS.into_iter().fold(true, |met, list| fill(list) & met) & preempt())
}

fn fill(list: &str) -> bool {
    let (machines, wishes) = (trace::machines("hosts"), trace::wishes(list));
    let percent = |outcome: Outcome| trace::percent_of(&machines, outcome.on_demand_gpus);
    let peers = POLICIES.map(|(name, policy)| (name, percent(reference::replay(&machines, &wishes, policy))));
    let (ours, best) = (percent(plan("hosts", list)), peers.iter().map(|(_, percent)| *percent).fold(0.0, f64::max));
    let peers = peers.map(|(name, percent)| format!("{name} {percent:.2}%")).join(", ");
    println!("GPUs allocated after {list}: gpucloud {ours:.2}%, {peers}");
    verdict(&format!("{:+.2} points from the best of those", ours - best), "at least -0.2", ours - best >= -0.2)
}

fn preempt() -> bool {
    let theirs = reference::replay(&trace::machines("hosts-small"), &trace::wishes("timed"), BEST_FIT);
    let ours = plan("hosts-small", "timed");
    println!("The timed list: on-demand GPUs admitted, evictions, and spot GPU-hours lost and finished");
    for (name, Outcome { on_demand_gpus, evictions, lost_gpu_hours, finished_spot_gpu_hours }) in
        [("gpucloud", &ours), ("reference", &theirs)]
    {
        println!("  {name:<9} {on_demand_gpus:>6} {evictions:>5} {lost_gpu_hours:>6.0} {finished_spot_gpu_hours:>6.0}");
    }
    let lost = 100.0 * ours.lost_gpu_hours / theirs.lost_gpu_hours;
    let admitted = 100.0 * ours.on_demand_gpus as f64 / theirs.on_demand_gpus as f64;
    let finished = 100.0 * ours.finished_spot_gpu_hours / theirs.finished_spot_gpu_hours;
    verdict(&format!("lost: {lost:.1}% of the reference's"), "at most 75", lost <= 75.0)
        & verdict(&format!("admitted: {admitted:.1}%"), "at least 98.5", admitted >= 98.5)
        & verdict(&format!("finished: {finished:.1}%"), "at least 100", finished >= 100.0)
}
