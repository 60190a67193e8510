//! Measures how well `gpucloudd plan` packs a fleet and spares spot VMs, beside the reference policies.

use std::process::Command;

use gpucloud_integration::{program, run as run_program};

use crate::reference::{self, BEST_FIT, Outcome, POLICIES};
use crate::report_target;
use crate::trace::{self, FILL_LISTS};

pub fn run_plan(hosts: &str, requests: &str, flags: &[&str]) -> Outcome {
    let mut command = Command::new(program("gpucloudd"));
    command.arg("plan").args(flags).args(["-o", "json", "--hosts"]).arg(trace::path(hosts));
    let report = run_program(command.arg("--requests").arg(trace::path(requests))).json();
    Outcome {
        on_demand_gpus: report["on_demand"]["gpus_admitted"].as_u64().unwrap(),
        evictions: report["evictions"].as_u64().unwrap(),
        lost_gpu_hours: report["lost_gpu_hours"].as_f64().unwrap(),
        finished_spot_gpu_hours: report["finished_spot_gpu_hours"].as_f64().unwrap(),
    }
}

pub fn run() -> bool {
    if !trace::is_given("packing") {
        return false;
    }
    let mut met = true;
    for list in FILL_LISTS {
        met &= measure_packing(list);
    }
    met & measure_preemption()
}

fn measure_packing(list: &str) -> bool {
    let hosts = trace::hosts("hosts");
    let requests = trace::requests(list);
    let percent = |outcome: Outcome| trace::percent_of(&hosts, outcome.on_demand_gpus);
    let peers = POLICIES.map(|(name, policy)| (name, percent(reference::replay(&hosts, &requests, policy))));
    let ours = percent(run_plan("hosts", list, &[]));
    let best = peers.iter().map(|(_, percent)| *percent).fold(0.0, f64::max);
    let peers = peers.map(|(name, percent)| format!("{name} {percent:.2}%")).join(", ");
    println!("GPUs allocated after {list}: gpucloud {ours:.2}%, {peers}");
    report_target(&format!("{:+.2} points from the best of those", ours - best), "at least -0.2", ours - best >= -0.2)
}

fn measure_preemption() -> bool {
    let theirs = reference::replay(&trace::hosts("hosts-small"), &trace::requests("timed"), BEST_FIT);
    let ours = run_plan("hosts-small", "timed", &[]);
    println!("The timed list: on-demand GPUs admitted, evictions, and spot GPU-hours lost and finished");
    for (name, Outcome { on_demand_gpus, evictions, lost_gpu_hours, finished_spot_gpu_hours }) in
        [("gpucloud", &ours), ("reference", &theirs)]
    {
        println!("  {name:<9} {on_demand_gpus:>6} {evictions:>5} {lost_gpu_hours:>6.0} {finished_spot_gpu_hours:>6.0}");
    }
    let lost = 100.0 * ours.lost_gpu_hours / theirs.lost_gpu_hours;
    let admitted = 100.0 * ours.on_demand_gpus as f64 / theirs.on_demand_gpus as f64;
    let finished = 100.0 * ours.finished_spot_gpu_hours / theirs.finished_spot_gpu_hours;
    report_target(&format!("lost: {lost:.1}% of the reference's"), "at most 75", lost <= 75.0)
        & report_target(&format!("admitted: {admitted:.1}%"), "at least 98.5", admitted >= 98.5)
        & report_target(&format!("finished: {finished:.1}%"), "at least 100", finished >= 100.0)
}
