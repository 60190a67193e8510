//! Shares that are directories of the host, or of a network file system that it has mounted.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use gpucloud_api::link::{Directory, Filesystem};
use gpucloud_common::hash::sha256;
use gpucloud_common::ids;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use super::confine::run_as_user;
use crate::command::run_command;

const MARKER: &str = ".gpucloud-filesystem";
/// As statfs gives them.
const NETWORK_TYPES: [i64; 2] = [libc::NFS_SUPER_MAGIC, 0x00c3_6400];
const PLACE: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// All else goes through this descriptor, so that an unmount in between cannot lead it to the bare mount point.
fn open_root(filesystem: &Filesystem) -> Result<OwnedFd> {
    let path = &filesystem.path;
    let root = rustix::fs::open(path, PLACE, Mode::empty()).with_context(|| format!("cannot open {path}"))?;
    let attributes = rustix::fs::statx(&root, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?.stx_attributes;
    // Unlike most calls, statfs always asks the server.
    let is_remote = NETWORK_TYPES.contains(&rustix::fs::fstatfs(&root)?.f_type);
    ensure!(is_remote || attributes.contains(StatxAttributes::MOUNT_ROOT), "nothing is mounted at {path}");
    Ok(root)
}

/// With the marker's inode number, which a copy of the files does not keep.
fn read_marker(root: &OwnedFd, filesystem: &Filesystem) -> Result<String> {
    let Filesystem { path, uid, .. } = filesystem;
    let open = |flags| rustix::fs::openat(root, MARKER, flags | OFlags::NOFOLLOW | OFlags::NONBLOCK, Mode::from(0o444));
    if filesystem.fingerprint.is_empty() && open(OFlags::RDONLY).err() == Some(Errno::NOENT) {
        match open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL).map(File::from) {
            Err(Errno::EXIST) => {}
            created => {
                let advice = || {
                    format!("the user {uid} cannot write {path}/{MARKER}; give a --uid that can, or put a UUID there")
                };
                let mut marker = created.with_context(advice)?;
                marker.write_all(hex::encode(ids::random::<16>()).as_bytes()).and_then(|()| marker.sync_all())?;
            }
        }
    }
    let marker = File::from(open(OFlags::RDONLY).map_err(|error| match error {
        Errno::NOENT => anyhow!("what is mounted at {path} is not the one that was added: it has no {MARKER}"),
        _ => anyhow!("the user {uid} cannot read {path}/{MARKER}: {error}"),
    })?);
    let mut content = marker.metadata()?.ino().to_be_bytes().to_vec();
    ensure!(marker.take(4096).read_to_end(&mut content)? > 0, "{path}/{MARKER} is empty; put a UUID there");
    Ok(hex::encode(sha256(&content)))
}

pub fn fingerprint(filesystem: &Filesystem) -> Result<String> {
    run_as_user(filesystem.uid, filesystem.gid, || read_marker(&open_root(filesystem)?, filesystem))
}

fn open_verified(filesystem: &Filesystem) -> Result<OwnedFd> {
    run_as_user(filesystem.uid, filesystem.gid, || {
        let root = open_root(filesystem)?;
        let is_same = read_marker(&root, filesystem)? == filesystem.fingerprint;
        ensure!(is_same, "what is mounted at {} is not the one that was added", filesystem.path);
        Ok(root)
    })
}

/// Through no symbolic link, which a guest that has a directory above it could have made.
pub fn open(directory: &Directory) -> Result<OwnedFd> {
    let Directory { path, uid, gid, .. } = directory;
    let root = directory.filesystem.as_ref().map(open_verified).transpose()?;
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let opened = run_as_user(*uid, *gid, || {
        Ok(match &root {
            Some(root) => {
                let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
                rustix::fs::openat2(root, format!("./{path}"), flags, Mode::empty(), resolve)
            }
            None => rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS),
        })
    })?;
    opened.map_err(|error| match error {
        Errno::LOOP => anyhow!("its directory is behind a symbolic link; grant the real path"),
        _ => anyhow!("the user {uid} cannot open its directory: {error}"),
    })
}

pub fn make(directory: &Directory) -> Result<()> {
    if !directory.granted {
        let (above, name) = open_parent(directory)?;
        run_as_user(directory.uid, directory.gid, || make_below(&above, name, 0o755))?;
    }
    open(directory).map(drop)
}

fn make_below(above: &OwnedFd, name: &str, mode: u32) -> Result<()> {
    match rustix::fs::mkdirat(above, name, Mode::from(mode)) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        failed => failed.context("the filesystem's user cannot make a directory there"),
    }
}

/// The directory that holds all created shares, and this one's name in it.
fn open_parent(directory: &Directory) -> Result<(OwnedFd, &str)> {
    let parts = directory.path.split_once('/').zip(directory.filesystem.as_ref());
    let ((above, name), filesystem) = parts.filter(|_| !directory.granted).context("it is not ours to change")?;
    let root = open_verified(filesystem)?;
    run_as_user(directory.uid, directory.gid, || make_below(&root, above, 0o700))?;
    Ok((open(&Directory { path: above.to_owned(), ..directory.clone() })?, name))
}

pub fn remove(directory: &Directory) -> Result<()> {
    let (above, name) = open_parent(directory)?;
    run_as_user(directory.uid, directory.gid, || Ok(rustix::process::fchdir(&above)?))?;
    let tool = |program: &str, options: &[&str]| {
        run_command(Command::new(program).args(options).arg("--").arg(name).uid(directory.uid).gid(directory.gid), "")
    };
    // A guest may have closed directories to their owner. If this fails, rm says why.
    tool("chmod", &["-R", "u+rwx"]).ok();
    tool("rm", &["-rf", "--one-file-system"]).map(drop)
}
