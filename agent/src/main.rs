//! The agent: gpucloud's program inside each guest. `lib.rs` describes how it gets there and how it talks to the host.

mod activity;
mod cdi;
mod channel;
mod environment;
mod fabric_manager;
mod gpus;
mod head_start;
mod hooks;
mod jobs;
mod keys;
mod kubernetes;
mod lan;
#[path = "../../common/src/masking.rs"]
mod masking;
mod mig;
mod nccl;
mod network;
mod notice;
mod nvidia_smi;
mod pci;
mod prepare;
mod scrub;
mod scrub_program;
mod serve;
mod share_cache;
mod storage;
mod suspend;
mod telemetry;
mod tools;
mod user_data;
mod workload;

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs, io};

use gpucloud_agent::{BOOT_FILE, BootConfig, RUN_DIR};

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let outcome = match arguments.first().map(String::as_str) {
        Some("prepare") => read_boot().and_then(prepare::run),
        Some("head-start") => head_start::start(),
        Some("adopt") => head_start::adopt(&arguments[1..]),
        Some("serve") => read_boot().and_then(serve::run),
        Some("cdi") => read_boot().and_then(|boot| boot.gpus.driver.map_or(Ok(()), cdi::write)),
        Some("job") => read_boot().and_then(|boot| jobs::run(&boot)),
        Some("job-stop") => jobs::stop(),
        // udhcpc calls its script with these arguments.
        Some("bound" | "renew") => lan::apply_lease(),
        Some("deconfig" | "leasefail" | "nak") => Ok(()),
        _ => {
            eprintln!("usage: agent prepare | head-start | adopt COMMAND... | serve | cdi | job | job-stop");
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpucloud agent: {error}");
            ExitCode::FAILURE
        }
    }
}

fn read_boot() -> io::Result<BootConfig> {
    Ok(serde_json::from_slice(&fs::read(Path::new(RUN_DIR).join(BOOT_FILE))?)?)
}

/// Logs a failure that should not keep the owner out of the VM.
fn warn_if_failed(action: &str, result: io::Result<()>) {
    if let Err(error) = result {
        eprintln!("gpucloud agent: cannot {action}: {error}");
    }
}
