//! Runs the seeded simulation. `make sim` runs more seeds.

use std::process::Command;

use gpucloud_integration::{program, run};

fn simulate(arguments: &[&str]) -> String {
    // The simulation takes every core, and the guests of other tests have deadlines.
    run(Command::new("nice").args(["-n", "19"]).arg(program("gpucloud-sim")).args(arguments)).ok()
}

#[test]
fn the_invariants_hold_for_three_hundred_seeds() {
    let summary = simulate(&["0..300"]);
    let faults = "partitions one_way_partitions delays crashes blackouts freezes clock_jumps failed_disks lost_stores";
    let operations = "acknowledged reads suspensions step_downs removals upgrades";
    let storage = "volumes volume_moves vm_moves moves_cancelled";
    let workloads = "jobs jobs_cancelled rentals payments bills_checked clusters cluster_nodes clusters_deleted";
    for happened in [faults, operations, storage, workloads].into_iter().flat_map(str::split_whitespace) {
        assert!(summary.contains(&format!(" {happened}=")), "no {happened} in {summary}");
    }
}

#[test]
fn a_seed_replays_its_run() {
    let runs = ["1", "2", "3"].map(|seed| [simulate(&[seed, "--quiet"]), simulate(&[seed])]);
    assert!(runs.iter().all(|[first, replay]| first == replay) && runs[0] != runs[1], "{runs:#?}");
}
