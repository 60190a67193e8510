//! A store's directory: its raw, sparse disk, and a copy of that for each snapshot, named by its id. A VM that uses a
//! volume holds a second link to the disk.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use gpucloud_api::blocks::STORE_DISK;
use gpucloud_api::link::storage_order::Kind;
use gpucloud_api::link::{StorageOrder, StoreHolding};
use gpucloud_common::files::{self, if_present};
use gpucloud_common::ids::{ShareId, SnapshotId};
use gpucloud_images::require_program;
use rustix::thread::{CapabilitySet, capabilities};

use super::{STEP, has_applied_step, sparse};
use crate::command::run_command;
use crate::data_dir::{DataDir, list_names};
use crate::share::{ShareCommand, loop_device_of};

const STAGED: &str = "staged";
/// The kernel unmounts a share a moment after its last VM has gone, once it has written all of it out.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(120);

pub fn holdings(data_dir: &DataDir) -> Result<Vec<StoreHolding>> {
    let holding = |id: String| {
        let directory = data_dir.dir_of(&id);
        let mib_of = |name: &str| Some((directory.join(name).metadata().ok()?.len() >> 20) as u32);
        let names = list_names(&directory).ok()?.into_iter().filter(|name| SnapshotId::from(name).is_well_formed());
        let snapshots = names.filter_map(|name| Some((name.clone(), mib_of(&name)?))).collect();
        Some(StoreHolding { size_mib: mib_of(STORE_DISK)?, id, snapshots })
    };
    Ok(data_dir.store_ids()?.into_iter().filter_map(holding).collect())
}

fn is_share(directory: &Path) -> bool {
    ShareId::from(&directory.file_name().unwrap_or_default().to_string_lossy()).is_well_formed()
}

/// The controller orders nothing for a disk that is in use, but after a restore it may not know.
pub fn wait_until_unused(directory: &Path, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
    let disk = directory.join(STORE_DISK);
    let deadline = Instant::now() + UNMOUNT_TIMEOUT;
    ensure!(disk.metadata().context("its host does not have it")?.nlink() == 1, "a VM still uses it");
    while is_share(directory) && loop_device_of(&disk)?.is_some() {
        ensure!(Instant::now() < deadline, "it is still mounted on its host");
        meanwhile()?;
        std::thread::sleep(Duration::from_millis(250));
    }
    Ok(())
}

/// The file gets its name only once it is whole and durable.
fn write_atomically(directory: &Path, name: &str, fill: impl FnOnce(&File, &Path) -> Result<()>) -> Result<()> {
    let staged = directory.join(STAGED);
    let write = || {
        // A new file, since a tool of a killed daemon may still be writing to the last.
        if_present(fs::remove_file(&staged))?;
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&staged)?;
        fill(&file, &staged)?;
        file.sync_all()?;
        fs::rename(&staged, directory.join(name))?;
        directory.ancestors().take(2).try_for_each(|above| File::open(above)?.sync_all()).map_err(Into::into)
    };
    write().inspect_err(|_| drop(fs::remove_file(&staged)))
}

fn extend(disk: &File, mib: u32) -> Result<()> {
    let length = disk.metadata()?.len().max(u64::from(mib) << 20);
    disk.set_len(length).and_then(|()| disk.sync_all()).context("its host cannot hold a file of that size")
}

/// Each can be done again after a crash.
pub(super) fn apply_order(directory: &Path, order: &StorageOrder) -> Result<()> {
    let disk = directory.join(STORE_DISK);
    let snapshot = order.snapshot_ids.first().context("the order names no snapshot");
    match order.kind() {
        Kind::Make if !disk.exists() => {
            files::create_private_dir(directory)?;
            write_atomically(directory, STORE_DISK, |file, path| {
                extend(file, order.size_mib)?;
                if is_share(directory) { format(path) } else { Ok(()) }
            })
        }
        Kind::Make | Kind::Grow => {
            let file = File::options().read(true).write(true).open(&disk).context("its host does not have it")?;
            if is_share(directory) {
                grow_share(directory, &file, order.size_mib)
            } else {
                extend(&file, order.size_mib)
            }
        }
        Kind::Snapshot => {
            let snapshot = snapshot?;
            if directory.join(snapshot).exists() {
                return Ok(());
            }
            wait_until_unused(directory, || Ok(()))?;
            write_atomically(directory, snapshot, |file, _| sparse::copy(&File::open(&disk)?, file))
        }
        Kind::Restore if has_applied_step(directory, order.step) => Ok(()),
        Kind::Restore => {
            wait_until_unused(directory, || Ok(()))?;
            let source = File::open(directory.join(snapshot?)).context("its host does not have the snapshot")?;
            write_atomically(directory, STORE_DISK, |file, _| {
                sparse::copy(&source, file).and(extend(file, order.size_mib))
            })?;
            Ok(files::write_private(&directory.join(STEP), order.step.to_string())?)
        }
        Kind::DropSnapshot => Ok(if_present(fs::remove_file(directory.join(snapshot?))).map(drop)?),
        _ => bail!("this host does not know that kind of work"),
    }
}

/// Only a mounted file system grows safely from a crash. Where a container forbids that, a copy of it is grown.
fn grow_share(directory: &Path, disk: &File, mib: u32) -> Result<()> {
    wait_until_unused(directory, || Ok(()))?;
    if capabilities(None)?.effective.contains(CapabilitySet::SYS_RESOURCE) {
        extend(disk, mib)?;
        return run_command(ShareCommand::Grow.command(&()).current_dir(directory), "").map(drop);
    }
    write_atomically(directory, STORE_DISK, |copy, path| {
        sparse::copy(disk, copy).and_then(|()| extend(copy, mib))?;
        let tool = |name, options: &[&str]| {
            run_command(Command::new(require_program(name, "e2fsprogs")?).args(options).arg(path), "")
        };
        // It also fails when it has mended something. resize2fs refuses what is still damaged.
        tool("e2fsck", &["-fp"]).ok();
        tool("resize2fs", &[]).map(drop)
    })
}

/// Its tables stay holes, which read as zeros.
fn format(disk: &Path) -> Result<()> {
    let options = "-q -F -t ext4 -m 0 -b 4096 -i 16384 -E lazy_itable_init=1,lazy_journal_init=1,nodiscard";
    run_command(Command::new(require_program("mke2fs", "e2fsprogs")?).args(options.split(' ')).arg(disk), "").map(drop)
}
