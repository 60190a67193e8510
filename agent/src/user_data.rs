//! Runs cloud-init in our own images, after the boot and only in a VM that has user data.

use std::path::Path;
use std::{fs, io};

use gpucloud_agent::{RUN_DIR, SEED_DIR};
use serde_json::Value;

use crate::tools::{run_tool, to_error_line};

const STATE_DIR: &str = "/run/cloud-init";

pub fn is_given() -> bool {
    Path::new(RUN_DIR).join(SEED_DIR).exists()
}

/// Does what cloud-init's generator would do, so that `cloud-init status --wait` waits from the first login on.
pub fn announce() -> io::Result<()> {
    fs::create_dir_all(STATE_DIR)?;
    fs::write(Path::new(STATE_DIR).join("enabled"), "")
}

/// Runs cloud-init. Returns what went wrong, or an empty text.
pub fn apply() -> String {
    let started = run_tool("systemctl", &["start", "cloud-init.target", "cloud-final.service"]);
    let read = |name| serde_json::from_slice::<Value>(&fs::read(Path::new(STATE_DIR).join(name)).ok()?).ok();
    let result = read("result.json").unwrap_or_default();
    let status = read("status.json").unwrap_or_default();
    // cloud-init only warns about a config that it cannot parse, but the owner must hear of it.
    let warnings = status["v1"]["init"]["recoverable_errors"]["WARNING"].as_array().into_iter().flatten();
    let unparsed = warnings.filter_map(Value::as_str).find(|warning| warning.starts_with("Failed loading yaml"));
    let cause = result["v1"]["errors"][0].as_str().or(unparsed).map(String::from);
    let cause = cause.or(started.err().map(|error| error.to_string()));
    let explain = |cause| to_error_line(&format!("its user data failed; see /var/log/cloud-init-output.log: {cause}"));
    cause.map(explain).unwrap_or_default()
}
