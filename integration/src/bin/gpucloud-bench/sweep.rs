//! Measures how much of the cards' time a sweep of short tasks uses, and a task's overhead beside a bare boot.

use gpucloud_integration::{Cloud, Sandbox};

use crate::{percentile, report_target, timed};

const TASKS: u32 = 20;
const TASK_S: f64 = 10.0;
const GPUS: u32 = 2;
const BOOTS: usize = 3;
const TARGET: f64 = 1.3;
/// Each VM has one vCPU, so that two tasks at once have as much of a two-core machine each as the bare boot has.
const SHAPE: &str = "--gpu a6000 --vcpus 1 --memory 1G --disk 10G --image base";

pub fn run() -> bool {
    let cloud = Cloud::emulated(Sandbox::enter(), &format!("--emulate-gpus a6000x{GPUS} --net user --no-egress"));
    let boot = || {
        let time = timed(|| {
            cloud.ctl(&format!("vm create bare {SHAPE}")).ok();
            cloud.ssh("bare", "true").ok();
        });
        cloud.ctl("vm delete bare -y").ok();
        time
    };
    // The boots come before and after the sweep, so that a change in the machine's load affects both sides.
    let mut boots: Vec<_> = (0..BOOTS).map(|_| boot()).collect();
    let total = timed(|| drop(cloud.ctl(&format!("job run --array 1-{TASKS} {SHAPE} -- sleep {TASK_S}")).ok()));
    boots.extend((0..BOOTS).map(|_| boot()));

    let per_task_s = total.as_secs_f64() * f64::from(GPUS) / f64::from(TASKS);
    let overhead_s = per_task_s - TASK_S;
    let boot_s = percentile(&boots, 50).as_secs_f64();
    println!("{TASKS} tasks of {TASK_S} s on {GPUS} emulated GPUs, software emulation");
    println!("  {total:.1?} in all; the cards were busy for {:.0}% of that", 100.0 * TASK_S / per_task_s);
    let figure =
        format!("overhead of a task / boot to SSH: {overhead_s:.1} s / {boot_s:.1} s = {:.2}", overhead_s / boot_s);
    report_target(&figure, &format!("at most {TARGET}"), overhead_s / boot_s <= TARGET)
}
