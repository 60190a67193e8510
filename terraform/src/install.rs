//! Puts the provider into the local plugin directory.

use std::env::{self, consts};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gpucloud_api::paths;

/// No registry can answer for this host, so `init` takes the local copy or nothing.
const SOURCE: &str = "gpucloud.internal/gpucloud/gpucloud";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(into: Option<PathBuf>) -> Result<()> {
    let root = into.map_or_else(|| paths::home().map(|home| home.join(".terraform.d/plugins")), Ok)?;
    // As Go names them.
    let platform = format!("{}_{}", consts::OS, consts::ARCH);
    let platform = platform.replace("macos", "darwin").replace("x86_64", "amd64").replace("aarch64", "arm64");
    let directory = root.join(SOURCE).join(VERSION).join(platform);
    let target = directory.join(format!("{}_v{VERSION}", env!("CARGO_PKG_NAME")));
    // By way of another name, since an earlier copy may be running.
    let copy = || {
        fs::create_dir_all(&directory)?;
        let new = tempfile::NamedTempFile::new_in(&directory)?.into_temp_path();
        fs::copy(env::current_exe()?, &new)?;
        anyhow::Ok(new.persist(&target)?)
    };
    copy().with_context(|| format!("cannot write {}", target.display()))?;
    eprintln!(
        "Installed {}.\nPut this in your configuration, and run `terraform init` or `tofu init`:\n",
        target.display()
    );
    print!("{}", include_str!("../examples/provider.tf"));
    Ok(())
}
