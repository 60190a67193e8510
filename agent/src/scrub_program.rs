//! Runs the scrub program, which reaches the cards through CUDA or HIP, and reads its line for each card.
//! `scrub/src/main.rs` describes those lines.

use std::path::Path;
use std::process::{Command, Output};
use std::time::{Duration, Instant};
use std::{io, thread};

use gpucloud_agent::{CardScrubResult, Driver, RUN_DIR, SCRUB_FILE};

use crate::pci;
use crate::tools::{output_within, to_error_line};

/// The scrub program ends with this status when CUDA answers 802.
const EXIT_FABRIC_NOT_READY: i32 = 4;
/// Fabric Manager goes on training the links for a while after its service has started.
const FABRIC_DEADLINE: Duration = Duration::from_secs(90);
const FABRIC_PAUSE: Duration = Duration::from_millis(250);
/// Nearly all of a run's time is the driver starting the cards, which takes seconds for each.
const BASE_DEADLINE: Duration = Duration::from_secs(90);
const DEADLINE_PER_CARD: Duration = Duration::from_secs(15);

/// Makes a context on each card and runs a kernel there. `mig_instance` limits CUDA to the instance with that UUID.
pub fn check(driver: Driver, addresses: &[String], mig_instance: Option<&str>) -> io::Result<()> {
    let unusable = |cause| io::Error::other(format!("{} does not work: {cause}", api_name(driver)));
    let report = run(driver, "check", addresses.len(), mig_instance).map_err(unusable)?;
    addresses.iter().try_for_each(|address| read_check(&report, address)).map_err(unusable)
}

/// Scrubs all cards at once, and returns a result for each address. The results do not have the ECC mode yet.
pub fn scrub(driver: Driver, addresses: &[String]) -> io::Result<Vec<CardScrubResult>> {
    let report = run(driver, "scrub", addresses.len(), None).map_err(io::Error::other)?;
    Ok(addresses.iter().map(|address| read_scrub(&report, address)).collect())
}

fn api_name(driver: Driver) -> &'static str {
    match driver {
        Driver::Nvidia => "CUDA",
        Driver::Amd => "HIP",
    }
}

/// Returns the lines that the program printed, or why it reached no card.
fn run(driver: Driver, task: &str, cards: usize, mig_instance: Option<&str>) -> Result<String, String> {
    let mut command = Command::new(Path::new(RUN_DIR).join(SCRUB_FILE));
    command.args([&api_name(driver).to_lowercase(), task]);
    // The driver would otherwise leave the compiled kernels on the tenant's disk.
    command.env("CUDA_CACHE_DISABLE", "1");
    if let Some(instance) = mig_instance {
        command.env("CUDA_VISIBLE_DEVICES", instance);
    }
    let deadline = BASE_DEADLINE + DEADLINE_PER_CARD * cards as u32;
    let first_attempt = Instant::now();
    loop {
        let output = output_within(&mut command, deadline).map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => format!("the {task} of the GPUs hangs in the driver: {error}"),
            _ => format!("cannot run the {task} of the GPUs: {error}"),
        })?;
        let awaits_fabric = output.status.code() == Some(EXIT_FABRIC_NOT_READY)
            && first_attempt.elapsed() < FABRIC_DEADLINE
            && pci::has_nvswitches().unwrap_or(false);
        if !awaits_fabric {
            return read_output(&output);
        }
        thread::sleep(FABRIC_PAUSE);
    }
}

fn read_output(output: &Output) -> Result<String, String> {
    let report = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    // The program's own message is the last line, and matters most. Earlier lines are the driver's.
    let causes = stderr.lines().rev().collect::<Vec<_>>().join("; ");
    if output.status.code().is_none() {
        return Err(format!("the program that drives the GPUs ended with {}: {causes}", output.status));
    }
    if report.trim().is_empty() { Err(causes) } else { Ok(report.into_owned()) }
}

/// Returns the first word and the rest of each line about a card. A partitioned AMD card has a line for each part.
fn lines_about<'a>(report: &'a str, address: &str) -> Vec<(&'a str, &'a str)> {
    let lines = report.lines().filter_map(|line| line.split_once(' '));
    let own_lines = lines.filter(|(named, _)| pci::slot(named) == pci::slot(address));
    own_lines.map(|(_, result)| result.split_once(' ').unwrap_or((result, ""))).collect()
}

fn read_check(report: &str, address: &str) -> Result<(), String> {
    let lines = lines_about(report, address);
    if lines.is_empty() {
        return Err(format!("it does not show the GPU at {address}"));
    }
    match lines.iter().find(|(word, _)| *word != "ok") {
        Some((_, cause)) => Err(format!("GPU {address}: {cause}")),
        None => Ok(()),
    }
}

fn read_scrub(report: &str, address: &str) -> CardScrubResult {
    let lines = lines_about(report, address);
    if lines.is_empty() {
        return CardScrubResult::Impossible("the driver does not show this GPU".to_owned());
    }
    if let Some((_, cause)) = lines.iter().find(|(word, _)| *word == "faulty") {
        return CardScrubResult::Faulty(to_error_line(cause));
    }
    let mut mib = 0;
    let mut total_mib = 0;
    for (word, rest) in lines {
        let sizes: Result<Vec<u32>, _> = rest.split(' ').map(str::parse).collect();
        let ("covered", Ok([part_mib, part_total_mib])) = (word, sizes.as_deref()) else {
            return CardScrubResult::Impossible(to_error_line(rest));
        };
        mib += part_mib;
        total_mib += part_total_mib;
    }
    CardScrubResult::Covered { mib, total_mib, ecc: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_card_gets_its_own_scrub_result() {
        let report = "0000:01:00.0 covered 81000 81559
0000:02:00.0 faulty bad cells
0000:03:00.0 failed no context
0000:0a:00.0 covered 10 12
0000:0a:00.1 covered 11 12
";
        let result = |address| read_scrub(report, address);
        assert_eq!(result("0000:01:00.0"), CardScrubResult::Covered { mib: 81000, total_mib: 81559, ecc: None });
        assert_eq!(result("0000:02:00.0"), CardScrubResult::Faulty("bad cells".into()));
        assert_eq!(result("0000:03:00.0"), CardScrubResult::Impossible("no context".into()));
        assert_eq!(result("0000:04:00.0"), CardScrubResult::Impossible("the driver does not show this GPU".into()));
        assert_eq!(result("0000:0a:00.0"), CardScrubResult::Covered { mib: 21, total_mib: 24, ecc: None });
    }

    #[test]
    fn a_card_passes_the_check_only_if_its_line_says_so() {
        let report = "0000:01:00.0 ok\n0000:02:00.0 failed no context\n";
        assert_eq!(read_check(report, "0000:01:00.0"), Ok(()));
        assert_eq!(read_check(report, "0000:02:00.0"), Err("GPU 0000:02:00.0: no context".into()));
        assert_eq!(read_check(report, "0000:03:00.0"), Err("it does not show the GPU at 0000:03:00.0".into()));
    }
}
