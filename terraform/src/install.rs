//! Puts the provider into the local plugin directory.

use std::env::{self, consts};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpucloud_common::paths;

const CONFIGURATION: &str = include_str!("../examples/provider.tf");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The source in full, which is also its directory. Each client puts a host of its own before `gpucloud/gpucloud`.
fn source_for(client: &Path) -> Option<String> {
    let trial = tempfile::tempdir().ok()?;
    fs::write(trial.path().join("provider.tf"), CONFIGURATION).ok()?;
    let mut command = Command::new(client);
    command.arg(format!("-chdir={}", trial.path().display())).args(["providers", "-no-color"]);
    let output =
        command.env("CHECKPOINT_DISABLE", "1").env_remove("TF_DATA_DIR").env_remove("TF_CLI_ARGS").output().ok()?;
    Some(String::from_utf8(output.stdout).ok()?.split_once("provider[")?.1.split_once(']')?.0.to_owned())
}

/// By way of another name, since an earlier copy may be running.
fn copy_to(target: &Path) -> Result<()> {
    let directory = target.parent().context("it has no directory")?;
    fs::create_dir_all(directory)?;
    let new = tempfile::NamedTempFile::new_in(directory)?.into_temp_path();
    fs::copy(env::current_exe()?, &new)?;
    Ok(new.persist(target)?)
}

pub fn run(into: Option<PathBuf>, clients: &[PathBuf]) -> Result<()> {
    let root = into.map_or_else(|| paths::home().map(|home| home.join(".terraform.d/plugins")), Ok)?;
    let sources = Vec::from_iter(clients.iter().filter_map(|client| source_for(client)));
    let tried = Vec::from_iter(clients.iter().map(|client| client.display().to_string())).join(" or ");
    ensure!(
        !sources.is_empty(),
        "cannot run {tried}; install Terraform or OpenTofu first, or give its path with --for"
    );
    // As Go names them.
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
