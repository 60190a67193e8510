//! Proves that a frozen process survives a reload of this driver, before any tenant's work is trusted to that.
//!
//! NVIDIA does not promise it. The test reloads the driver, so it runs while the guest boots and nothing else uses the
//! cards. Its result is kept on the disk, and holds until the driver, the kernel or the model of the cards changes.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use gpucloud_agent::{Driver, Gpus, RUN_DIR, SCRUB_FILE};
use serde::{Deserialize, Serialize};

use super::Frozen;
use super::holders::{self, Kind};
use crate::cdi::LIBRARY_DIRS;
use crate::nvidia_smi::{query, smi};
use crate::tools::replace_file;
use crate::{gpus, pci, warn_if_failed};

const DIRECTORY: &str = "/var/lib/gpucloud";
const FILE: &str = "/var/lib/gpucloud/suspend-proof.json";
/// From this branch on, the driver can restore a process onto another card.
const MIN_DRIVER_BRANCH: u32 = 580;
/// The test gets this long, so that a driver that hangs cannot keep the guest from being ready.
const BASE_TEST_TIME: Duration = Duration::from_secs(100);
const TEST_TIME_PER_CARD: Duration = Duration::from_secs(15);
/// The test pauses services that are just starting, and systemd gives a service up after 90 s.
const MAX_PAUSE_OF_BOOT: Duration = Duration::from_secs(30);
/// The test may crash the guest, but the guest may also have been killed just then. It therefore gets one more try.
const MAX_UNFINISHED_TESTS: u32 = 2;

#[derive(Serialize, Deserialize)]
pub struct Proof {
    /// The versions of the driver and the kernel, and the cards' PCI ids.
    subject: String,
    /// Why the driver cannot be trusted, if it cannot.
    pub failure: Option<String>,
    /// How much unified memory a process has that uses every card and no managed memory.
    pub unified_bytes: u64,
    /// How many tests in a row have begun and never ended.
    unfinished_tests: u32,
}

fn subject() -> io::Result<String> {
    let driver = query(&smi, "driver_version")?.pop().unwrap_or_default();
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let cards: Vec<_> = pci::gpu_addresses()?.iter().map(|address| pci::attribute(address, "device")).collect();
    Ok(format!("{driver} {} {}", kernel.trim(), cards.join(",")))
}

impl Proof {
    /// Returns `None` if there is no working driver of NVIDIA's, or if the owner's processes already use it.
    pub fn find_or_make(gpus: &Gpus) -> Option<Self> {
        let cards = pci::gpu_addresses().ok()?.len();
        let has_driver = match gpus.driver {
            Some(driver) => driver == Driver::Nvidia && gpus.count > 0,
            // The owner may have installed a driver.
            None => {
                cards > 0 && LIBRARY_DIRS.iter().any(|directory| Path::new(directory).join("libcuda.so.1").exists())
            }
        };
        if !has_driver {
            return None;
        }
        gpus::load_driver(Driver::Nvidia, cards, cards).ok()?;
        let subject = subject().ok()?;
        let kept = fs::read(FILE).ok().and_then(|json| serde_json::from_slice::<Self>(&json).ok());
        let kept = kept.filter(|proof| proof.subject == subject);
        let unfinished_tests = kept.as_ref().map_or(0, |proof| proof.unfinished_tests);
        if kept.is_some() && !(1..MAX_UNFINISHED_TESTS).contains(&unfinished_tests) {
            return kept;
        }
        let branch = subject.split('.').next()?.parse::<u32>().ok()?;
        if branch < MIN_DRIVER_BRANCH {
            let failure =
                format!("its NVIDIA driver is of the branch {branch}, and freezing takes {MIN_DRIVER_BRANCH} or later");
            return Some(Self { subject, failure: Some(failure), unified_bytes: 0, unfinished_tests: 0 });
        }
        if holders::list().iter().any(|holder| holder.kind != Kind::PersistenceDaemon) {
            return None;
        }
        Some(Self::make(subject, cards, unfinished_tests))
    }

    fn make(subject: String, cards: usize, unfinished_tests: u32) -> Self {
        let describe = |cause: &str| {
            Some(format!(
                "its driver has failed the test of a freeze (delete {FILE} and reboot to test again): {cause}"
            ))
        };
        let failure = describe("the guest went down during that test");
        let mut proof = Self { subject, failure, unified_bytes: 0, unfinished_tests: unfinished_tests + 1 };
        warn_if_failed("note that the driver is being tested", proof.save());
        let outcome = run_probe_within(BASE_TEST_TIME + TEST_TIME_PER_CARD * cards as u32);
        proof.unfinished_tests = 0;
        proof.unified_bytes = *outcome.as_ref().unwrap_or(&0);
        proof.failure = outcome.err().and_then(|error| describe(&error.to_string()));
        warn_if_failed("note the result of the driver's test", proof.save());
        proof
    }

    fn save(&self) -> io::Result<()> {
        fs::create_dir_all(DIRECTORY)?;
        replace_file(FILE, serde_json::to_vec(self)?)?;
        File::open(FILE)?.sync_all()
    }

    pub fn is_for_this_driver(&self) -> bool {
        subject().is_ok_and(|subject| subject == self.subject)
    }
}

/// Any step may hang in the driver, where not even SIGKILL ends it. The test is then left behind in its thread.
fn run_probe_within(limit: Duration) -> io::Result<u64> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(run_probe(limit)));
    let deadline = Instant::now() + limit;
    loop {
        let time_left = deadline.saturating_duration_since(Instant::now());
        if let Ok(outcome) = receiver.recv_timeout(time_left.min(MAX_PAUSE_OF_BOOT)) {
            return outcome;
        }
        let frozen = Frozen::load().unwrap_or_default();
        frozen.thaw_processes_without_gpus();
        if time_left <= MAX_PAUSE_OF_BOOT {
            frozen.forget();
            return Err(io::Error::other(format!("it did not finish within {} s", limit.as_secs())));
        }
    }
}

/// Takes the probe through a freeze and a thaw. Returns how much unified memory it had.
fn run_probe(limit: Duration) -> io::Result<u64> {
    let mut command = Command::new("timeout");
    command
        .args(["--signal=KILL", &limit.as_secs().to_string()])
        .arg(Path::new(RUN_DIR).join(SCRUB_FILE))
        .args(["cuda", "probe"]);
    command.env("CUDA_CACHE_DISABLE", "1").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut probe = command.spawn()?;
    // The probe prints its id once it has marked memory on each card, and checks that memory when its input ends.
    let mut line = String::new();
    BufReader::new(probe.stdout.as_mut().expect("stdout is piped")).read_line(&mut line)?;
    let survived = line.trim().parse().map(freeze_and_thaw).unwrap_or(Ok(0));
    let output = probe.wait_with_output()?;
    let unified_bytes = survived?;
    if !output.status.success() {
        return Err(io::Error::other(format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(unified_bytes)
}

fn freeze_and_thaw(pid: i32) -> io::Result<u64> {
    let unified_bytes = holders::unified_bytes(pid);
    let mut frozen = Frozen::new(0);
    let outcome = frozen.freeze().and(frozen.thaw(false));
    if outcome.is_err() {
        // SAFETY: the call takes no pointers.
        unsafe { libc::kill(pid, libc::SIGKILL) };
        frozen.forget();
    }
    outcome.map(|()| unified_bytes)
}
