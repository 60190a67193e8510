//! A scrub VM's one task.

use std::path::{Path, PathBuf};
use std::process::Command;

use gpucloud_agent::{Driver, Gpus, RUN_DIR, SCRUB_FILE, Scrub};

use crate::tools::brief;

/// As the scrub program has it.
const EXIT_FAULTY: i32 = 3;

/// Only a scrub VM is handed it.
pub fn program() -> Option<PathBuf> {
    Some(Path::new(RUN_DIR).join(SCRUB_FILE)).filter(|path| path.exists())
}

pub fn run(program: &Path, gpus: &Gpus) -> Scrub {
    let api = if gpus.driver == Some(Driver::Amd) { "hip" } else { "cuda" };
    let output = match Command::new(program).arg(api).output() {
        Ok(output) => output,
        Err(error) => return Scrub::Impossible(format!("cannot run the scrub program: {error}")),
    };
    let said = brief(String::from_utf8_lossy(&output.stderr).trim());
    let covered: Vec<u32> = String::from_utf8_lossy(&output.stdout).lines().filter_map(|it| it.parse().ok()).collect();
    match (output.status.code(), covered.iter().min()) {
        (Some(0), Some(mib)) if covered.len() >= gpus.count => Scrub::Covered { mib: *mib },
        (Some(0), _) => Scrub::Impossible(format!("{api} has {} of {} GPUs", covered.len(), gpus.count)),
        (Some(EXIT_FAULTY), _) => Scrub::Faulty(said),
        _ => Scrub::Impossible(format!("the scrub program ended with {}: {said}", output.status)),
    }
}
