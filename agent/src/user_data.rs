//! Runs cloud-init in our own images, after the boot and only in a VM that has user data.

use std::path::Path;
use std::{fs, io};

use gpucloud_agent::{RUN_DIR, SEED_DIR};
use serde_json::Value;

use crate::tools::{brief, run_tool};

const STATE_DIR: &str = "/run/cloud-init";

pub fn is_given() -> bool {
    Path::new(RUN_DIR).join(SEED_DIR).exists()
}

/// What cloud-init's generator would do, so that `cloud-init status --wait` waits from the first login on.
pub fn announce() -> io::Result<()> {
    fs::create_dir_all(STATE_DIR)?;
    fs::write(Path::new(STATE_DIR).join("enabled"), "")
}

/// Returns what went wrong, if anything.
pub fn apply() -> String {
    let started = run_tool("systemctl", &["start", "cloud-init.target", "cloud-final.service"]);
    let read = |name| serde_json::from_slice::<Value>(&fs::read(Path::new(STATE_DIR).join(name)).ok()?).ok();
    let [result, status] = ["result.json", "status.json"].map(|name| read(name).unwrap_or_default());
    // To cloud-init, a config that it cannot parse is worth only a warning.
    let warnings = status["v1"]["init"]["recoverable_errors"]["WARNING"].as_array().into_iter().flatten();
    let unparsed = warnings.filter_map(Value::as_str).find(|warning| warning.starts_with("Failed loading yaml"));
    let cause = result["v1"]["errors"][0].as_str().or(unparsed).map(String::from);
    let cause = cause.or(started.err().map(|error| error.to_string()));
    let explain = |cause| brief(&format!("its user data failed; see /var/log/cloud-init-output.log: {cause}"));
    cause.map(explain).unwrap_or_default()
}
