//! The default locations of files, which follow the XDG base directory rules.

use std::env;
use std::path::PathBuf;

use crate::{Invalid, invalid};

/// The gcloudctl config that the first controller writes into its data directory.
pub const ADMIN_CONFIG: &str = "admin.toml";
/// The data directory of the package's systemd unit.
pub const SERVICE_DATA_DIR: &str = "/var/lib/gpucloud";

pub fn home() -> Result<PathBuf, Invalid> {
    env::home_dir().ok_or_else(|| invalid!("cannot tell where your home directory is; set HOME"))
}

fn xdg_dir(variable: &str, under_home: &str) -> Result<PathBuf, Invalid> {
    match env::var_os(variable).map(PathBuf::from) {
        Some(path) if path.is_absolute() => Ok(path),
        _ => Ok(home()?.join(under_home)),
    }
}

pub fn client_dir() -> Result<PathBuf, Invalid> {
    Ok(xdg_dir("XDG_CONFIG_HOME", ".config")?.join("gcloudctl"))
}

pub fn client_cache() -> Result<PathBuf, Invalid> {
    Ok(xdg_dir("XDG_CACHE_HOME", ".cache")?.join("gcloudctl"))
}

pub fn data_dir() -> Result<PathBuf, Invalid> {
    Ok(xdg_dir("XDG_DATA_HOME", ".local/share")?.join("gpucloud"))
}

pub fn image_cache() -> Result<PathBuf, Invalid> {
    match env::var_os("GPUCLOUD_IMAGE_CACHE").filter(|path| !path.is_empty()) {
        Some(path) => Ok(path.into()),
        None => Ok(xdg_dir("XDG_CACHE_HOME", ".cache")?.join("gpucloud/images")),
    }
}
