//! Generates the types that the host stores, and compiles the two programs that it hands to guests.
//!
//! The agent is embedded in the daemon and reaches a guest on a second disk at each boot. The agent therefore always
//! matches the daemon, and the scheme works with any VMM, since every VMM can attach a disk.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Guests are x86-64, and the gnu target is the one that every toolchain there has.
const GUEST_TARGET: &str = "x86_64-unknown-linux-gnu";
/// Some types also travel to the host's helper processes, as JSON. Durable state is always protobuf.
const SERDE: &str = "#[derive(serde::Serialize, serde::Deserialize)]";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .extern_path(".gpucloud.host.v1", "::gpucloud_api::link")
        .extern_path(".gpucloud.v1", "::gpucloud_api::v1")
        .type_attribute(".gpucloud.hostd.Binding", SERDE)
        .type_attribute(".gpucloud.hostd.PinnedImage", SERDE)
        .compile_fds(protox::compile(
            ["proto/record.proto", "proto/gpu_state.proto", "proto/membership.proto"],
            ["proto", "../api/proto"],
        )?)?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    build_agent(&out)?;
    build_scrub(&out)
}

fn build_scrub(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../scrub");
    let status = Command::new(env::var("RUSTC")?)
        .args(["../scrub/src/main.rs", "--edition=2024", "--target", GUEST_TARGET])
        .args(["-O", "-Cpanic=abort", "-Cstrip=symbols", "-o"])
        .arg(out.join("scrub"))
        .status()?;
    if status.success() { Ok(()) } else { Err("cannot build the scrub program".into()) }
}

/// Builds the static agent. Stable cargo has no artifact dependencies, so this function runs a second cargo.
fn build_agent(out: &Path) -> Result<(), Box<dyn Error>> {
    for input in ["agent", "common/src/masking.rs", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    // Clippy and each set of features get an OUT_DIR of their own. They share this directory, and so one build.
    let target_dir = out.join("../../gpucloud-guest");
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--manifest-path", "../agent/Cargo.toml", "--bin", "gpucloud-agent"])
        .args(["--profile", "guest", "--target", GUEST_TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        // Clippy sets this variable, and it already lints the agent as a member of the workspace.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("cannot build the guest agent".into());
    }
    fs::copy(target_dir.join(GUEST_TARGET).join("guest/gpucloud-agent"), out.join("agent"))?;
    Ok(())
}
