//! Measures suspending: a resume beside a cold boot, the saving and loading of memory beside a plain copy, and the spot
//! work that is lost beside a scheduler that cannot suspend.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use gpucloud_integration::{Cloud, Sandbox};
use rustix::fs::{Advice, fadvise};

use crate::reference::{self, BEST_FIT};
use crate::{packing, percentile, report_target, timed, trace};

const ROUNDS: usize = 5;
/// Fills most of a guest of 4 GiB. Neither QEMU nor the host can skip any of these pages.
const FILL_MEMORY: &str = "sudo mount -o remount,size=3500M /dev/shm; head -c 1M /dev/urandom >/tmp/part
    for n in $(seq 100); do cat /tmp/part; done >/dev/shm/0; for n in $(seq 30); do cp /dev/shm/0 /dev/shm/$n; done";
const POLL: Duration = Duration::from_millis(2);

pub fn run() -> bool {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus a6000x4 --net user --no-egress");
    measure_resume(&cloud) & measure_copies(&cloud) & measure_lost_work()
}

fn memory_file(cloud: &Cloud, vm: &str) -> PathBuf {
    cloud.path(&format!("data/host/vms/{}/memory", cloud.json(&format!("vm get {vm}"))["id"].as_str().unwrap()))
}

/// Makes the next read of a file come from the disk.
fn drop_from_cache(path: &Path) {
    fadvise(File::open(path).unwrap(), 0, None, Advice::DontNeed).unwrap();
}

fn measure_resume(cloud: &Cloud) -> bool {
    println!("From `vm start` to a finished SSH command, software emulation, 2 vCPUs, 1 GiB, 4 emulated GPUs");
    cloud.ctl("vm create small --gpu a6000x4 --vcpus 2 --memory 1G").ok();
    let start = || {
        timed(|| {
            cloud.ctl("vm start small").ok();
            cloud.ssh("small", "true").ok();
        })
    };
    let mut boots = Vec::new();
    let mut resumes = Vec::new();
    for round in 0..ROUNDS {
        cloud.ssh("small", "sudo systemctl is-system-running --wait; true").ok();
        cloud.ctl("vm suspend small").ok();
        drop_from_cache(&memory_file(cloud, "small"));
        resumes.push(start());
        cloud.ctl("vm stop small").ok();
        boots.push(start());
        println!("  round {}: resume {:.1?}, cold boot {:.1?}", round + 1, resumes[round], boots[round]);
    }
    cloud.ctl("vm delete small -y").ok();
    let [resume, boot] = [resumes, boots].map(|times| percentile(&times, 50));
    let ratio = resume.div_duration_f64(boot);
    report_target(&format!("medians: {resume:.1?} / {boot:.1?} = {ratio:.2}"), "at most 0.5", ratio <= 0.5)
}

/// Runs a command, and times how long it is from the daemon's logging `message` until `is_done`.
fn time_step(cloud: &Cloud, command: &str, message: &str, is_done: impl Fn() -> bool) -> Duration {
    let count = || cloud.read("daemon.log").matches(message).count();
    let before = count();
    thread::scope(|scope| {
        let client = scope.spawn(|| cloud.ctl(command).ok());
        let wait_for = |condition: &dyn Fn() -> bool| {
            while !condition() && !client.is_finished() {
                thread::sleep(POLL);
            }
            Instant::now()
        };
        let start = wait_for(&|| count() > before);
        wait_for(&is_done) - start
    })
}

/// Copies a file that is not in the cache, a MiB at a time, until the copy is on the disk.
fn plain_copy(from: &Path, to: &Path) -> Duration {
    drop_from_cache(from);
    let time = timed(|| {
        let mut source = File::open(from).unwrap();
        let mut copy = File::create(to).unwrap();
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = source.read(&mut buffer).unwrap() {
            copy.write_all(&buffer[..count]).unwrap();
        }
        copy.sync_all().unwrap();
    });
    fs::remove_file(to).unwrap();
    time
}

fn measure_copies(cloud: &Cloud) -> bool {
    println!("Saving and loading the memory of a full guest of 4 GiB, beside a plain copy of the saved file");
    cloud.ctl("vm create large --vcpus 1 --memory 4G").ok();
    cloud.ssh("large", FILL_MEMORY).ok();
    let memory = memory_file(cloud, "large");
    let mut saves = Vec::new();
    let mut loads = Vec::new();
    let mut copies = Vec::new();
    for round in 0..ROUNDS {
        saves.push(time_step(cloud, "vm suspend large", "suspension: saving", || memory.exists()));
        let mib = memory.metadata().unwrap().len() >> 20;
        copies.push(plain_copy(&memory, &cloud.path("copy")));
        drop_from_cache(&memory);
        loads.push(time_step(cloud, "vm start large", "resuming", || !memory.exists()));
        println!(
            "  round {}: {mib} MiB; save {:.2?}, load {:.2?}, copy {:.2?}",
            round + 1,
            saves[round],
            loads[round],
            copies[round]
        );
    }
    let copy = percentile(&copies, 50);
    let compare = |name: &str, times: &[Duration]| {
        let time = percentile(times, 50);
        let ratio = copy.div_duration_f64(time);
        report_target(
            &format!("{name}: {time:.2?} beside {copy:.2?}, which is {ratio:.2} of the copy's rate"),
            "at least 0.7",
            ratio >= 0.7,
        )
    };
    compare("save", &saves) & compare("load", &loads)
}

fn measure_lost_work() -> bool {
    if !trace::is_given("the last part of suspend") {
        return false;
    }
    let theirs = reference::replay(&trace::hosts("hosts-small"), &trace::requests("timed"), BEST_FIT);
    let ours = packing::run_plan("hosts-small", "timed", &["--suspend"]);
    println!(
        "The timed list with suspension: {} evictions, and {:.0} spot GPU-hours finished",
        ours.evictions, ours.finished_spot_gpu_hours
    );
    let percent = 100.0 * ours.lost_gpu_hours / theirs.lost_gpu_hours;
    let figure = format!(
        "lost: {:.1} of the reference's {:.0} GPU-hours, {percent:.1}%",
        ours.lost_gpu_hours, theirs.lost_gpu_hours
    );
    report_target(&figure, "at most 5", percent <= 5.0)
}
