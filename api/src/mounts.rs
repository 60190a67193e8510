//! Parses and checks the paths at which a guest mounts its volumes and shares.

use std::str::FromStr;

use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};

use crate::v1::{ShareMount, VolumeMount};

/// A VM can have this many volumes, and this many shares.
pub const MAX_MOUNTS: usize = 8;
/// Given as a volume's path, this word tells the guest not to mount the volume.
pub const UNMOUNTED: &str = "none";
const MAX_PATH_BYTES: usize = 255;
/// Nothing may be mounted at or below these top-level directories.
const KERNEL_DIRS: [&str; 4] = ["dev", "proc", "run", "sys"];
/// Nothing may be mounted at these top-level directories, but mounts below them are allowed.
const SYSTEM_DIRS: [&str; 10] = ["", "bin", "boot", "etc", "lib", "lib64", "mnt", "sbin", "usr", "var"];

/// Normalises a path to a relative one: without `.`, repeated slashes, or slashes at its ends.
pub fn relative_path(text: &str) -> Result<String, Invalid> {
    let parts: Vec<_> = text.trim().split('/').filter(|part| !["", "."].contains(part)).collect();
    if text.len() > MAX_PATH_BYTES || text.contains(char::is_control) || parts.contains(&"..") {
        return Err(invalid!(
            "the path {} must have at most {MAX_PATH_BYTES} bytes, no control character and no \"..\"",
            quoted(text)
        ));
    }
    Ok(parts.join("/"))
}

pub fn absolute_path(text: &str) -> Result<String, Invalid> {
    match relative_path(text)? {
        below if text.trim().starts_with('/') && !below.is_empty() => Ok(format!("/{below}")),
        _ => Err(invalid!("{} must be an absolute path below /, such as /data", quoted(text))),
    }
}

/// Returns the checked mount point of the volume or share `name`. An empty `given` means `/mnt/NAME`.
pub fn mount_path(given: &str, name: &str) -> Result<String, Invalid> {
    let path = if given.trim().is_empty() { format!("/mnt/{name}") } else { absolute_path(given)? };
    if SYSTEM_DIRS.contains(&&path[1..]) || KERNEL_DIRS.contains(&path.split('/').nth(1).unwrap_or_default()) {
        return Err(invalid!("the guest needs {path} for itself; choose another path, such as /data"));
    }
    Ok(path)
}

/// Checks that no mount is below another. Nested mounts would depend on their order, and the inner mount would keep the
/// outer from being detached.
pub fn check_no_overlap<'a>(paths: impl Iterator<Item = &'a str>) -> Result<(), Invalid> {
    let mut seen: Vec<&std::path::Path> = Vec::new();
    for path in paths.filter(|path| !path.is_empty()).map(std::path::Path::new) {
        if let Some(other) = seen.iter().find(|other| other.starts_with(path) || path.starts_with(other)) {
            return Err(invalid!(
                "the mounts at {} and {} overlap; give another path",
                other.display(),
                path.display()
            ));
        }
        seen.push(path);
    }
    Ok(())
}

/// Parses `NAME[:PATH]`.
impl FromStr for VolumeMount {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (volume, path) = text.split_once(':').unwrap_or((text, ""));
        Ok(Self { volume: volume.to_owned(), path: path.to_owned() })
    }
}

/// Parses `NAME[:PATH][:ro]`.
impl FromStr for ShareMount {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (share, path, mode) = match text.trim().split(':').collect::<Vec<_>>()[..] {
            [share, mode @ ("ro" | "rw")] => (share, "", mode),
            [share] => (share, "", ""),
            [share, path] => (share, path, ""),
            [share, path, mode @ ("ro" | "rw")] => (share, path, mode),
            _ => return Err(invalid!("{} is not NAME:PATH or NAME:PATH:ro", quoted(text))),
        };
        Ok(Self { share: share.to_owned(), path: path.to_owned(), read_only: mode == "ro" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_tidied_and_stays_clear_of_the_system() {
        assert_eq!(mount_path(" //my data/./x/ ", "n").unwrap(), "/my data/x");
        assert_eq!(mount_path("", "n").unwrap(), "/mnt/n");
        assert_eq!(mount_path("/var/lib/docker", "n").unwrap(), "/var/lib/docker");
        for path in ["/", "data", "/etc/", "/proc/x", "/data/../etc", "/a\nb"] {
            assert!(mount_path(path, "n").is_err(), "{path}");
        }
        assert!(check_no_overlap(["/data", "", "", "/data2"].into_iter()).is_ok());
        assert!(check_no_overlap(["/data/x", "/data"].into_iter()).is_err());
    }
}
