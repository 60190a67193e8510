//! Measures on the rig the time from one tenant's stop to the next tenant's SSH. Also measures the scrub through a BAR,
//! beside a plain fill of that BAR.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::Duration;

use gpucloud_integration::stand_in::models::A6000;
use gpucloud_integration::{Rig, Server};
use jiff::Timestamp;

use crate::{percentile, report_target, timed};

/// With this first argument the benchmark is the peer that runs inside the rig.
pub const FILL_COMMAND: &str = "fill-bar";
const ROUNDS: usize = 7;
const MAX_RESETS: u32 = 3;
const BAR_TARGET: f64 = 0.8;
const BAR_MIB: u32 = 256;
/// The rig's clock runs this many times slower than real time.
const SLOWDOWN: f64 = 4.0;

/// The steps of a handover. Each step ends with the daemon's last message that contains the text.
const STEPS: [(&str, &str); 8] = [
    ("the VMM exits", " exited"),
    ("the reset is checked", " scrubbing"),
    ("the firmware starts, and the BAR is tried", " starting a scrub VM"),
    ("the scrub VM boots and scrubs", " ending the scrub VM"),
    ("the scrub VM exits, and the firmware starts", " clean ("),
    ("the next VM is placed and prepared", " booting"),
    ("the next VM boots, and runs a kernel on each card", " running"),
    ("SSH", " logged in"),
];

/// Returns whether the targets were met.
pub fn run() -> bool {
    hand_over() & scrub_through_bar()
}

fn hand_over() -> bool {
    println!("A handover of two stand-in RTX A6000s on the rig, whose BARs are too small to scrub through");
    let server = Server::boot(&[A6000; 2], 46, "qemu");
    server.up("--gpus all");
    server.await_scrub();
    let on_free_cards = timed(|| {
        server.create("first", "--gpu a6000x2");
        server.ssh_as("first", "true");
    });

    let note = |text: &str| server.sh(&format!("echo $(date -u +%FT%T.%NZ) {text} >>daemon.log")).ok();
    server.forget_resets();
    note("stopping");
    server.ctl("vm stop first --tenant first --force").ok();
    server.create("second", "--gpu a6000x2");
    server.ssh_as("second", "true");
    note("logged in");

    let log = server.sh("cat daemon.log").ok();
    let seconds_at = |text: &str| {
        let line = log.lines().rfind(|line| line.contains(text)).unwrap_or_else(|| panic!("no{text} in {log}"));
        let time: Timestamp = line.split(' ').next().unwrap().parse().unwrap();
        time.as_millisecond() as f64 / 1000.0 * SLOWDOWN
    };
    let started = seconds_at(" stopping");
    let mut previous = started;
    for (step, text) in STEPS {
        println!("  {:6.1} s  {step}", seconds_at(text) - previous);
        previous = seconds_at(text);
    }
    let total = previous - started;
    let ratio = total / on_free_cards.as_secs_f64();
    println!("  {total:6.1} s  in all, {ratio:.2} times the {on_free_cards:.1?} from a create on free cards to SSH");
    let resets = server.most_resets();
    report_target(&format!("{resets} resets of each card"), &format!("at most {MAX_RESETS}"), resets <= MAX_RESETS)
}

fn scrub_through_bar() -> bool {
    println!("The scrub through a BAR of {BAR_MIB} MiB (marks, zeros and samples), beside memset on the same BAR");
    let rig = Rig::boot_with_own_program(&Rig::cards(1).replace("romfile=", &format!("romfile=,vgamem={BAR_MIB}M")));
    rig.sh(&format!("sed -i 's/vram_mib = 16/vram_mib = {BAR_MIB}/' cloud.toml")).ok();
    rig.up("--gpus all");
    rig.await_gpu("01:00.0", "FREE");
    let mut scrubs = Vec::new();
    let mut fills = Vec::new();
    let milliseconds = |script: &str| Duration::from_millis(rig.sh(script).ok().parse().unwrap());
    for round in 0..ROUNDS {
        rig.sh("gcloudctl gpu quarantine 01:00.0; gcloudctl gpu release 01:00.0").ok();
        scrubs.push(milliseconds("grep 'zeroed through its BAR' daemon.log | tail -n 1 | sed 's/.* ms=//'"));
        fills.push(milliseconds(&format!(
            "gpucloud-bench {FILL_COMMAND} /sys/bus/pci/devices/0000:01:00.0/resource0_wc"
        )));
        println!("  round {}: scrub {:?}, memset {:?}", round + 1, scrubs[round], fills[round]);
    }
    let ratio = percentile(&fills, 50).div_duration_f64(percentile(&scrubs, 50));
    report_target(
        &format!("medians: {ratio:.2} of memset's rate"),
        &format!("at least {BAR_TARGET}"),
        ratio >= BAR_TARGET,
    )
}

/// Fills a BAR with zeros, and prints the milliseconds that it took.
pub fn fill(path: &str) {
    let bar = File::options().read(true).write(true).open(path).unwrap();
    let bytes = bar.metadata().unwrap().len() as usize;
    // SAFETY: the kernel chooses the address, so no other mapping is touched.
    let start =
        unsafe { libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_WRITE, libc::MAP_SHARED, bar.as_raw_fd(), 0) };
    assert_ne!(start, libc::MAP_FAILED, "cannot map {path}");
    // SAFETY: the mapping has that length.
    let took = timed(|| unsafe { std::hint::black_box(start.cast::<u8>()).write_bytes(0, bytes) });
    println!("{}", took.as_millis());
}
