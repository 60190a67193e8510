//! Mounts shares, and mounts, grows and lets go of volumes. All of it can be done again.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use gpucloud_agent::{Mount, Outcome, USER_ID, Volume};

use crate::tools::{brief, run_tool, sync};
use crate::warn_if_failed;

const POLL: Duration = Duration::from_millis(100);
const DEVICE_POLLS: u32 = 1200;
const RELEASE_POLLS: u32 = 20;
/// Every file system and partition table has a signature within this.
const HEAD_BYTES: usize = 1 << 20;
const EXT_MAGIC: (usize, [u8; 2]) = (1080, [0x53, 0xef]);

/// Returns the first error, if any.
pub fn mount_shares(shares: &[Mount]) -> String {
    let mount = |Mount { tag, path, read_only, .. }: &Mount| {
        if fs::read_to_string("/proc/mounts")?.lines().any(|line| line.starts_with(&format!("{tag} "))) {
            return Ok(());
        }
        fs::create_dir_all(path)?;
        run_tool("mount", &["-t", "virtiofs", "-o", if *read_only { "ro" } else { "rw" }, tag, path])
    };
    let failure =
        |share: &Mount| mount(share).err().map(|error| brief(&format!("cannot mount {}: {error}", share.path)));
    shares.iter().filter_map(failure).collect::<Vec<_>>().into_iter().next().unwrap_or_default()
}

/// Acts on each volume once for as long as the host wishes the same for it.
pub fn tend_volumes(wishes: &Receiver<Vec<Volume>>, report: impl Fn(Vec<Outcome>)) {
    let mut done: Vec<(Volume, Outcome)> = Vec::new();
    while let Ok(first) = wishes.recv() {
        let wanted = wishes.try_iter().last().unwrap_or(first);
        done.retain(|(volume, _)| wanted.contains(volume));
        for volume in wanted {
            if done.iter().any(|(known, _)| *known == volume) {
                continue;
            }
            let (verb, result) =
                if volume.detach { ("let go of", release(&volume)) } else { ("mount", mount(&volume)) };
            let error = result.err().map(|error| brief(&format!("the guest cannot {verb} {}: {error}", volume.id)));
            let Volume { id, serial, detach, .. } = volume.clone();
            done.push((volume, Outcome { id, serial, detach, error: error.unwrap_or_default() }));
            report(done.iter().map(|(_, outcome)| outcome.clone()).collect());
        }
    }
}

/// Writes out all cached data, and leaves each volume's file system clean. The VM is killed next.
///
/// A file system that is in use cannot be unmounted, so it is frozen, which leaves the same on its disk.
pub fn flush(volumes: &[Volume]) {
    sync();
    for Volume { id, path, .. } in volumes.iter().filter(|volume| !volume.path.is_empty()) {
        if find(id).is_some_and(|(device, _)| is_mounted(&device, path).unwrap_or(false)) {
            warn_if_failed(&format!("freeze {path}"), run_tool("fsfreeze", &["--freeze", path]));
        }
    }
}

/// Its path and its size in MiB, through sysfs, since udev may not have made its link yet.
fn find(id: &str) -> Option<(String, u64)> {
    let value = |disk: &fs::DirEntry, name| fs::read_to_string(disk.path().join(name)).ok();
    let disk = fs::read_dir("/sys/block")
        .ok()?
        .flatten()
        .find(|disk| value(disk, "serial").is_some_and(|it| it.trim() == id))?;
    let sectors: u64 = value(&disk, "size")?.trim().parse().ok()?;
    Some((format!("/dev/{}", disk.file_name().display()), sectors >> 11))
}

fn poll<T>(times: u32, attempt: impl Fn() -> Option<T>) -> Option<T> {
    (0..times).find_map(|_| {
        let found = attempt();
        if found.is_none() {
            thread::sleep(POLL);
        }
        found
    })
}

fn is_mounted(device: &str, path: &str) -> io::Result<bool> {
    let number = fs::metadata(device)?.rdev();
    // Btrfs gives its files a device number of its own.
    let is_listed =
        fs::read_to_string("/proc/mounts")?.lines().any(|line| line.starts_with(&format!("{device} {path} ")));
    Ok(is_listed || fs::metadata(path).is_ok_and(|place| place.dev() == number))
}

fn mount(Volume { id, path, size_mib, .. }: &Volume) -> io::Result<()> {
    let is_there = |(device, mib): &(String, u64)| *mib >= u64::from(*size_mib) && fs::metadata(device).is_ok();
    let (device, _) =
        poll(DEVICE_POLLS, || find(id).filter(is_there)).ok_or_else(|| io::Error::other("it has not appeared"))?;
    if path.is_empty() {
        return Ok(());
    }
    let mut head = vec![0; HEAD_BYTES];
    File::open(&device)?.read_exact_at(&mut head, 0)?;
    let (is_blank, is_ext) = (head.iter().all(|byte| *byte == 0), head[EXT_MAGIC.0..].starts_with(&EXT_MAGIC.1));
    if is_blank {
        let options = format!("root_owner={USER_ID}:{USER_ID},lazy_itable_init=1,lazy_journal_init=1,nodiscard");
        run_tool("mkfs.ext4", &["-q", "-m", "0", "-b", "4096", "-E", &options, &device])?;
    }
    if !is_mounted(&device, path)? {
        fs::create_dir_all(path)?;
        let (kind, options) = if is_blank || is_ext { ("ext4", "discard,noinit_itable") } else { ("auto", "defaults") };
        run_tool("mount", &["-t", kind, "-o", options, &device, path])?;
    }
    if is_ext { run_tool("resize2fs", &[&device]) } else { Ok(()) }
}

fn release(Volume { id, path, .. }: &Volume) -> io::Result<()> {
    let Some((device, _)) = find(id) else { return Ok(()) };
    if !path.is_empty() && is_mounted(&device, path)? {
        run_tool("umount", &[path])?;
    }
    // It fails while the disk or a partition of it is mounted anywhere, in a container too, or is swap or part of an array.
    let claim = || File::options().read(true).custom_flags(libc::O_EXCL).open(&device).ok();
    poll(RELEASE_POLLS, claim).ok_or_else(|| io::Error::other(format!("{device} is still in use")))?.sync_all()
}
