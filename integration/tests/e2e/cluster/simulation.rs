//! The seeded simulation. `make sim` runs more seeds.

use std::process::Command;

use gpucloud_integration::{program, run};

fn simulate(arguments: &[&str]) -> String {
    // It takes every core, and the guests of other tests have deadlines.
    run(Command::new("nice").args(["-n", "19"]).arg(program("gpucloud-sim")).args(arguments)).ok()
}

#[test]
fn the_invariants_hold_for_three_hundred_seeds() {
    let summary = simulate(&["0..300"]);
    let faults = "partitions one_way_partitions delays crashes blackouts freezes clock_jumps failed_disks lost_stores";
    for happened in faults.split(' ').chain(["acknowledged", "reads", "step_downs", "removals", "upgrades"]) {
        assert!(summary.contains(&format!(" {happened}=")), "no {happened} in {summary}");
    }
}

#[test]
fn a_seed_replays_its_run() {
    let runs = ["1", "2", "3"].map(|seed| [simulate(&[seed, "--quiet"]), simulate(&[seed])]);
    assert!(runs.iter().all(|[first, replay]| first == replay) && runs[0] != runs[1], "{runs:#?}");
}
