//! Checks or scrubs a guest's GPUs through their driver. It is a program apart from the agent, because the agent is
//! linked statically and so cannot load the driver's library.
//!
//! The program works on all cards at once, and prints a line for each card that the driver shows, in the order of their
//! PCI addresses. The agent reads these lines:
//!
//! | Line | Meaning |
//! |---|---|
//! | `ADDRESS ok` | `check` made a context on the card, and a kernel gave the right result. |
//! | `ADDRESS covered MIB TOTAL_MIB` | `scrub` marked, checked, zeroed and checked this much of the card's memory. |
//! | `ADDRESS faulty REASON` | The card's memory did not read back as written. |
//! | `ADDRESS failed REASON` | The driver could not work with the card. |
//!
//! A failure that concerns all cards goes to stderr. With MIG on, CUDA may show only one instance to a process, so
//! the agent then runs `check` once for each card, and names an instance in `CUDA_VISIBLE_DEVICES`.
//!
//! Three more tasks are for suspending a VM, and report only through their exit status and stderr:
//!
//! | Task | Effect |
//! |---|---|
//! | `probe` | Marks memory on each card, prints its process id, and checks that memory once its input has ended. |
//! | `freeze PID...` | Moves these processes' GPU memory into their own memory, and makes them release the cards. |
//! | `thaw OLD=NEW... PID...` | Moves it back, from the card with each old UUID to the card with the new one. |

mod checkpoint;
mod driver;
mod failure;
mod hiprtc;
mod library;
mod memory;
mod tasks;

use std::process::ExitCode;
use std::{env, thread};

use checkpoint::{Checkpoints, parse_pair};
use driver::{Api, Device, Driver};
use failure::Failure;

const MIB: usize = 1 << 20;
const EXIT_FAILED: u8 = 1;
const EXIT_USAGE: u8 = 2;
/// The agent tries again after this status, while Fabric Manager starts.
const EXIT_FABRIC_NOT_READY: u8 = 4;

#[derive(Clone, Copy)]
enum Task {
    Check,
    Scrub,
    Bench,
}

fn parse_arguments(arguments: &[String]) -> Option<(Api, Task)> {
    let [api, task] = arguments else { return None };
    let api = match api.as_str() {
        "cuda" => Api::Cuda,
        "hip" => Api::Hip,
        _ => return None,
    };
    let task = match task.as_str() {
        "check" => Task::Check,
        "scrub" => Task::Scrub,
        "bench" => Task::Bench,
        _ => return None,
    };
    Some((api, task))
}

/// Returns what follows the address in the card's line.
fn run_on_card(driver: &Driver, device: &Device, task: Task) -> Result<String, Failure> {
    let context = driver.open(device)?;
    match task {
        Task::Check => tasks::check(&context).map(|()| "ok".to_owned()),
        Task::Scrub => {
            let coverage = tasks::scrub(&context)?;
            Ok(format!("covered {} {}", coverage.scrubbed_bytes / MIB, coverage.total_bytes / MIB))
        }
        Task::Bench => {
            let timing = tasks::bench(&context)?;
            let scrub_s = timing.scrub.as_secs_f64();
            let baseline_s = timing.baseline.as_secs_f64();
            let ratio = scrub_s / baseline_s;
            Ok(format!("scrub {scrub_s:.3} s, allocating and setting four times {baseline_s:.3} s, ratio {ratio:.2}"))
        }
    }
}

/// Prints each card's line, and returns the program's exit status.
fn run(api: Api, task: Task) -> Result<u8, Failure> {
    let driver = &Driver::load(api)?;
    let devices = driver.devices()?;
    if devices.is_empty() {
        return Err(Failure::Driver("the driver shows no GPU".into()));
    }
    let mut status = 0;
    thread::scope(|scope| {
        let workers: Vec<_> =
            devices.iter().map(|device| scope.spawn(move || run_on_card(driver, device, task))).collect();
        for (device, worker) in devices.iter().zip(workers) {
            match worker.join().expect("the thread does not panic") {
                Ok(result) => println!("{} {result}", device.address),
                Err(failure) => {
                    let word = if matches!(failure, Failure::Faulty(_)) { "faulty" } else { "failed" };
                    println!("{} {word} {failure}", device.address);
                    status = status.max(exit_status(&failure));
                }
            }
        }
    });
    Ok(status)
}

fn exit_status(failure: &Failure) -> u8 {
    if matches!(failure, Failure::FabricNotReady(_)) { EXIT_FABRIC_NOT_READY } else { EXIT_FAILED }
}

/// Probes the first card, and within that card's pause the other cards. All cards are marked when the innermost pause
/// comes.
fn probe(driver: &Driver, devices: &[Device]) -> Result<(), Failure> {
    let Some((device, others)) = devices.split_first() else {
        println!("{}", std::process::id());
        std::io::stdin().lines().for_each(drop);
        return Ok(());
    };
    let mut rest = Ok(());
    // The driver keeps the current card for each thread.
    let pause = || {
        rest = thread::scope(|scope| scope.spawn(|| probe(driver, others)).join().expect("the thread does not panic"))
    };
    tasks::probe(&driver.open(device)?, pause).and(rest)
}

/// Returns `None` unless the arguments name a task for suspending a VM.
fn run_suspend_task(arguments: &[String]) -> Option<Result<(), Failure>> {
    let [api, task, words @ ..] = arguments else { return None };
    let (pairs, pids): (Vec<_>, Vec<_>) = words.iter().partition(|word| word.contains('='));
    let pairs: Vec<_> = pairs.into_iter().map(|pair| parse_pair(pair)).collect::<Option<_>>()?;
    let pids: Vec<_> = pids.into_iter().map(|pid| pid.parse().ok()).collect::<Option<_>>()?;
    Some(match (api.as_str(), task.as_str()) {
        ("cuda", "probe") => Driver::load(Api::Cuda).and_then(|driver| match &driver.devices()?[..] {
            [] => Err(Failure::Driver("CUDA sees no GPU".into())),
            devices => probe(&driver, devices),
        }),
        ("cuda", "freeze") => Checkpoints::load().and_then(|checkpoints| checkpoints.freeze(&pids)),
        ("cuda", "thaw") => Checkpoints::load().and_then(|checkpoints| checkpoints.thaw(&pids, &pairs)),
        _ => return None,
    })
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let outcome = if let Some((api, task)) = parse_arguments(&arguments) {
        run(api, task)
    } else if let Some(outcome) = run_suspend_task(&arguments) {
        outcome.map(|()| 0)
    } else {
        eprintln!("usage: scrub cuda|hip check|scrub|bench, or scrub cuda probe|freeze|thaw [OLD=NEW]... [PID]...");
        return ExitCode::from(EXIT_USAGE);
    };
    ExitCode::from(outcome.unwrap_or_else(|failure| {
        eprintln!("{failure}");
        exit_status(&failure)
    }))
}
