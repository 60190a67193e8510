//! A seeded simulation of a cloud under faults.
//!
//! The controllers, the hosts' links and the client are the real code, down to openraft, redb and gRPC's framing.
//! Time, randomness, the disks, TLS, HTTP/2 and TCP are simulated. Each machine has a runtime of its own with a
//! paused clock, and the machines take turns of 10 ms.
//!
//! Start reading at `faults::run`, which is one run. `world` steps the machines, `users` and `workloads` make the
//! calls, and `checks` says what must hold.
//!
//! `gpucloud-sim FIRST..END` runs those seeds, and `gpucloud-sim SEED` replays one with its log.

mod checks;
mod disk;
mod faults;
mod machine;
mod network;
mod random;
mod snapshot;
mod users;
mod workloads;
mod world;

use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, thread};

const QUIET: &str = "--quiet";

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let first = arguments.first().map_or("", String::as_str);
    let range = first.split_once("..").and_then(|(start, end)| start.parse().ok().zip(end.parse().ok()));
    match (first.parse(), range) {
        (Ok(seed), _) => {
            random::seed(seed);
            if !arguments.iter().any(|argument| argument == QUIET) {
                world::log_to_stderr();
            }
            println!("{}", faults::run());
            ExitCode::SUCCESS
        }
        (_, Some((start, end))) => run_all(start, end),
        _ => {
            eprintln!("usage: gpucloud-sim SEED | FIRST..END");
            ExitCode::from(2)
        }
    }
}

/// Runs each seed in a process of its own, so that the seed alone decides its run.
fn run_all(start: u64, end: u64) -> ExitCode {
    let next = AtomicU64::new(start);
    let failures = AtomicU64::new(0);
    let totals = Mutex::new(Vec::<(String, u64)>::new());
    let work = || {
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= end {
                break;
            }
            let output = Command::new(env::current_exe().unwrap()).args([&seed.to_string(), QUIET]).output().unwrap();
            if !output.status.success() {
                failures.fetch_add(1, Ordering::Relaxed);
                let cause = String::from_utf8_lossy(&output.stderr);
                eprintln!("seed {seed} FAILED; replay it with `make sim SEEDS={seed}`\n{}", cause.trim());
            }
            let mut totals = totals.lock().unwrap();
            let summary = String::from_utf8_lossy(&output.stdout);
            for (name, count) in summary.split_whitespace().filter_map(|word| word.split_once('=')) {
                match totals.iter_mut().find(|(known, _)| known == name) {
                    Some((_, total)) => *total += count.parse::<u64>().unwrap(),
                    None => totals.push((name.to_owned(), count.parse().unwrap())),
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let mut totals: Vec<_> =
        totals.into_inner().unwrap().iter().map(|(name, total)| format!("{name}={total}")).collect();
    totals.sort();
    let failures = failures.into_inner();
    println!("seeds={} failed={failures} {}", end.saturating_sub(start), totals.join(" "));
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
