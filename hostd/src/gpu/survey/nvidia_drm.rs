//! Handles the module `nvidia_drm`, which can keep a card from ever leaving NVIDIA's driver.
//!
//! With `modeset=1`, the module opens every card of the driver when it loads. An unbind waits until the card is closed,
//! and older drivers never tell the module to close it. No program shows as a holder, and a write to `unbind` that
//! hangs cannot be taken back. So the host unloads the module first, or refuses the card if the module is in use.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use gpucloud_common::files;
use gpucloud_images::require_program;

use super::facts::major_and_minor;
use super::holders::will_be_unbound;
use super::{Card, Finding, finding};
use crate::command::run_command;
use crate::sysfs::{link_name, read_value};

/// From this release on, the driver tells `nvidia_drm` that a card is being removed. 580.95 does not yet.
const FIRST_SAFE_DRIVER: (u32, u32) = (580, 105);
/// The directory of the lock that lets one unit, of any daemon on the machine, unload the module at a time.
const LOCK_DIRECTORY: &str = "/run/gpucloud";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Hold {
    /// An unbind does not wait for the module.
    None,
    /// The module holds the card, and can be unloaded.
    Idle,
    /// The module holds the card, and a desktop or the console uses the module.
    InUse,
}

fn hold_on(card: &Card, sysfs: &Path) -> Hold {
    let module = |name| read_value(&sysfs.join("module"), name);
    let is_on_nvidia = link_name(&card.dir, "driver").as_deref() == Some("nvidia");
    let sets_modes = module("nvidia_drm/parameters/modeset").as_deref() == Some("Y");
    let version = module("nvidia/version").and_then(|version| major_and_minor(&version));
    let is_safe = version.is_some_and(|version| version >= FIRST_SAFE_DRIVER);
    if !will_be_unbound(card) || !is_on_nvidia || !sets_modes || is_safe {
        return Hold::None;
    }
    // The count is -1 while the module is being unloaded.
    match module("nvidia_drm/refcnt").as_deref() {
        Some("0" | "-1") => Hold::Idle,
        _ => Hold::InUse,
    }
}

fn in_use_finding() -> Finding {
    finding(
        "nvidia_drm holds it with modeset=1 and is in use, so taking it from the nvidia driver would hang for good",
        "Stop the display manager and run `sudo rmmod nvidia_drm`. If the console keeps the module in use, boot with \
         nvidia_drm.modeset=0. Or upgrade the host's driver to 580.105 or later",
    )
}

pub fn check(cards: &mut [Card], sysfs: &Path) {
    for card in cards {
        match hold_on(card, sysfs) {
            Hold::None => {}
            Hold::Idle => card.warnings.push(finding(
                "nvidia_drm holds it with modeset=1, so gpucloudd unloads that module before it takes the card",
                "Nothing is needed, unless a desktop starts first. To rule that out, boot with nvidia_drm.modeset=0",
            )),
            Hold::InUse => card.problems.push(in_use_finding()),
        }
    }
}

/// Unloads the module if it holds the card. Fails if the module still holds the card afterwards.
pub fn release(card: &Card, sysfs: &Path) -> Result<()> {
    // `modprobe -r` would also unload `nvidia`, to which the card must be able to return.
    let rmmod = || run_command(Command::new(require_program("rmmod", "kmod")?).arg("nvidia_drm"), "").map(drop);
    release_with(card, sysfs, Path::new(LOCK_DIRECTORY), rmmod)
}

fn release_with(card: &Card, sysfs: &Path, lock_directory: &Path, unload: impl FnOnce() -> Result<()>) -> Result<()> {
    if hold_on(card, sysfs) == Hold::None {
        return Ok(());
    }
    files::create_private_dir(lock_directory)?;
    let lock = File::create(lock_directory.join("nvidia_drm.lock"))?;
    lock.lock()?;

    // Another unit may have unloaded the module while this one waited for the lock.
    if hold_on(card, sysfs) == Hold::Idle {
        unload().context("cannot unload nvidia_drm, which holds the card")?;
        tracing::info!(gpu = card.address, "unloaded nvidia_drm, which held the card");
    }
    if hold_on(card, sysfs) != Hold::None {
        bail!("{}", in_use_finding());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::sync::atomic::{AtomicU32, Ordering};

    use tempfile::TempDir;

    use super::*;
    use crate::gpu::survey::CardType;

    fn held_card(users: &str) -> (TempDir, Card) {
        let sysfs = tempfile::tempdir().unwrap();
        let module = sysfs.path().join("module/nvidia_drm");
        fs::create_dir_all(module.join("parameters")).unwrap();
        fs::write(module.join("parameters/modeset"), "Y\n").unwrap();
        fs::write(module.join("refcnt"), users).unwrap();
        symlink("../nvidia", sysfs.path().join("driver")).unwrap();
        let card = Card { card_type: CardType::Whole, dir: sysfs.path().to_owned(), ..Card::default() };
        (sysfs, card)
    }

    #[test]
    fn units_that_start_together_unload_the_module_once() {
        let (sysfs, card) = held_card("0");
        let root = sysfs.path();
        let unloads = AtomicU32::new(0);
        let unload = || {
            unloads.fetch_add(1, Ordering::SeqCst);
            Ok(fs::remove_dir_all(root.join("module/nvidia_drm"))?)
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| release_with(&card, root, root, unload).unwrap());
            }
        });
        assert_eq!(unloads.into_inner(), 1);
    }

    #[test]
    fn a_card_is_refused_while_the_module_stays() {
        let error = |users, unload: fn() -> Result<()>| {
            let (sysfs, card) = held_card(users);
            format!("{:#}", release_with(&card, sysfs.path(), sysfs.path(), unload).unwrap_err())
        };
        assert!(error("2", || panic!("a module that is in use is left alone")).contains("rmmod nvidia_drm"));
        assert!(error("0", || bail!("not permitted")).contains("cannot unload nvidia_drm"));
        assert!(error("0", || Ok(())).contains("would hang"));
    }
}
