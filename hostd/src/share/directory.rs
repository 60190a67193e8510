//! Opens, creates and removes the shares that are directories: of the host, or of a network file system that the host
//! has mounted. This code runs only in the share helper.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpucloud_api::link::{Directory, Filesystem};
use gpucloud_common::hash::sha256;
use gpucloud_common::ids;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use super::confine::run_as_user;
use crate::command::run_command;

/// A file at the root of a filesystem, by which hosts recognise that filesystem.
const MARKER: &str = ".gpucloud-filesystem";
/// The types that statfs reports for NFS and CephFS.
const NETWORK_TYPES: [i64; 2] = [libc::NFS_SUPER_MAGIC, 0x00c3_6400];
const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Opens a filesystem's root, and checks that something is mounted there.
///
/// All later calls go through this descriptor, so that an unmount in between cannot lead them to the bare mount point.
fn open_root(filesystem: &Filesystem) -> Result<OwnedFd> {
    let path = &filesystem.path;
    let root = rustix::fs::open(path, PATH_ONLY, Mode::empty()).with_context(|| format!("cannot open {path}"))?;
    let attributes = rustix::fs::statx(&root, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?.stx_attributes;
    // Unlike most calls, statfs always asks the server.
    let is_remote = NETWORK_TYPES.contains(&rustix::fs::fstatfs(&root)?.f_type);
    ensure!(is_remote || attributes.contains(StatxAttributes::MOUNT_ROOT), "nothing is mounted at {path}");
    Ok(root)
}

/// Returns the filesystem's fingerprint, and creates the marker for a filesystem that is being added.
///
/// The fingerprint covers the marker's inode number too, which a copy of the files does not keep.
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

/// Opens a share's directory. No symbolic link is followed, because a guest that has a directory above this one could
/// have made the link.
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

/// Creates the share's directory unless an operator has granted an existing one, and checks that it can be opened.
pub fn make(directory: &Directory) -> Result<()> {
    if !directory.granted {
        let (parent, name) = open_parent(directory)?;
        run_as_user(directory.uid, directory.gid, || make_subdirectory(&parent, name, 0o755))?;
    }
    open(directory).map(drop)
}

fn make_subdirectory(parent: &OwnedFd, name: &str, mode: u32) -> Result<()> {
    match rustix::fs::mkdirat(parent, name, Mode::from(mode)) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        failed => failed.context("the filesystem's user cannot make a directory there"),
    }
}

/// Opens the directory that holds all created shares. Returns it with this share's name in it.
fn open_parent(directory: &Directory) -> Result<(OwnedFd, &str)> {
    let parts = directory.path.split_once('/').zip(directory.filesystem.as_ref());
    let ((parent, name), filesystem) = match parts {
        Some(parts) if !directory.granted => parts,
        _ => bail!("gpucloud did not create this directory, so it does not change it"),
    };
    let root = open_verified(filesystem)?;
    run_as_user(directory.uid, directory.gid, || make_subdirectory(&root, parent, 0o700))?;
    Ok((open(&Directory { path: parent.to_owned(), ..directory.clone() })?, name))
}

pub fn remove(directory: &Directory) -> Result<()> {
    let (parent, name) = open_parent(directory)?;
    run_as_user(directory.uid, directory.gid, || Ok(rustix::process::fchdir(&parent)?))?;
    let tool = |program: &str, options: &[&str]| {
        run_command(Command::new(program).args(options).arg("--").arg(name).uid(directory.uid).gid(directory.gid), "")
    };
    // A guest may have closed directories to their owner. If this fails, rm says why.
    tool("chmod", &["-R", "u+rwx"]).ok();
    tool("rm", &["-rf", "--one-file-system"]).map(drop)
}
