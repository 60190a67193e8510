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

mod driver;
mod failure;
mod hiprtc;
mod library;
mod memory;
mod tasks;

use std::process::ExitCode;
use std::{env, thread};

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

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let Some((api, task)) = parse_arguments(&arguments) else {
        eprintln!("usage: scrub cuda|hip check|scrub|bench");
        return ExitCode::from(EXIT_USAGE);
    };
    ExitCode::from(run(api, task).unwrap_or_else(|failure| {
        eprintln!("{failure}");
        exit_status(&failure)
    }))
}
