//! `terraform-provider-gpucloud install`, which copies the provider into the local plugin directory.

use std::env::{self, consts};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpucloud_common::paths;

const CONFIGURATION: &str = include_str!("../examples/provider.tf");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Asks a Terraform or OpenTofu program for the provider's full source address, which is also the provider's directory.
/// Each program puts its own registry's host name before `gpucloud/gpucloud`.
fn query_source_address(client: &Path) -> Option<String> {
    let directory = tempfile::tempdir().ok()?;
    fs::write(directory.path().join("provider.tf"), CONFIGURATION).ok()?;
    let mut command = Command::new(client);
    command.arg(format!("-chdir={}", directory.path().display())).args(["providers", "-no-color"]);
    command.env("CHECKPOINT_DISABLE", "1").env_remove("TF_DATA_DIR").env_remove("TF_CLI_ARGS");
    let stdout = String::from_utf8(command.output().ok()?.stdout).ok()?;
    let (_, rest) = stdout.split_once("provider[")?;
    let (address, _) = rest.split_once(']')?;
    Some(address.to_owned())
}

/// Copies this program under a temporary name and then renames it, because an earlier copy may be running.
fn copy_to(target: &Path) -> Result<()> {
    let directory = target.parent().context("the path has no directory")?;
    fs::create_dir_all(directory)?;
    let new = tempfile::NamedTempFile::new_in(directory)?.into_temp_path();
    fs::copy(env::current_exe()?, &new)?;
    Ok(new.persist(target)?)
}

pub fn run(into: Option<PathBuf>, clients: &[PathBuf]) -> Result<()> {
    let root = match into {
        Some(directory) => directory,
        None => paths::home()?.join(".terraform.d/plugins"),
    };
    let sources = Vec::from_iter(clients.iter().filter_map(|client| query_source_address(client)));
    let tried = Vec::from_iter(clients.iter().map(|client| client.display().to_string())).join(" or ");
    ensure!(
        !sources.is_empty(),
        "cannot run {tried}; install Terraform or OpenTofu first, or give its path with --for"
    );
    // Terraform uses Go's names for platforms.
    let platform = format!("{}_{}", consts::OS, consts::ARCH);
    let platform = platform.replace("macos", "darwin").replace("x86_64", "amd64").replace("aarch64", "arm64");
    for source in sources {
        let target =
            root.join(source).join(VERSION).join(&platform).join(format!("{}_v{VERSION}", env!("CARGO_PKG_NAME")));
        copy_to(&target).with_context(|| format!("cannot write {}", target.display()))?;
        eprintln!("Installed {}.", target.display());
    }
    eprintln!("Put this in your configuration, and run `terraform init` or `tofu init`:\n");
    print!("{CONFIGURATION}");
    Ok(())
}
