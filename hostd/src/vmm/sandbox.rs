//! A VMM's sandbox: the only files that the VMM may open.
//!
//! The sandbox has the layout of the data directory, so that a disk finds its base image. It holds `images/DIGEST`, and
//! `vms/vm/` with the root disk, the handover disk, `volumes/`, and `run/` for the VMM's sockets.
//!
//! If the VMM has a user of its own, the sandbox is a small tmpfs with those files mounted into it. Otherwise the VMM
//! runs in the VM's real directory.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use gpucloud_common::files::{self, if_present};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::net::{UnixListener, UnixStream};

use super::{HANDOVER_DISK, INCOMING_SOCKET, VmConfig, VmmKind};
use crate::command::blocking;
use crate::data_dir::{DISK, VOLUMES_DIR, image_part_path};

pub const HOME: &str = "vms/vm";
const SOCKETS: &str = "run";
/// The keeper's socket for the memory that a VMM saves. It is in the VMM's working directory, where the VMM cannot
/// replace it.
pub const OUTGOING_SOCKET: &str = "outgoing.sock";
/// libvirt starts its VMMs itself, so their sandboxes must be visible outside the keeper's mount namespace.
const LIBVIRT_SANDBOXES: &str = "/run/gpucloud/stages";
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Sandbox {
    /// The root of the tmpfs. It is `None` if the VMM has no user of its own.
    pub root: Option<PathBuf>,
    /// The VMM's working directory.
    pub home: PathBuf,
}

impl Sandbox {
    /// Builds the sandbox. The keeper must not have started a thread yet, because this changes its mount namespace.
    pub fn build(config: &VmConfig) -> Result<Self> {
        create_volumes_dir()?;
        let Some(user) = config.user else {
            if_present(fs::remove_dir_all(SOCKETS))?;
            files::create_private_dir(Path::new(SOCKETS))?;
            return Ok(Self { root: None, home: ".".into() });
        };
        let root = match config.kind {
            VmmKind::Libvirt => Path::new(LIBVIRT_SANDBOXES).join(&config.id),
            _ => unshare_mounts().map(|()| PathBuf::from("stage"))?,
        };
        fs::create_dir_all(&root)?;
        if config.kind == VmmKind::Libvirt {
            for above in root.ancestors().skip(1).take(2) {
                fs::set_permissions(above, Permissions::from_mode(0o711))?;
            }
        }
        mount_tmpfs(&root)?;
        rustix::process::umask(Mode::from_raw_mode(0o022));
        let home = root.join(HOME);
        fs::create_dir_all(home.join(SOCKETS))?;
        for path in [&root, &home.join(SOCKETS), Path::new(DISK), Path::new(HANDOVER_DISK)] {
            chown(path, Some(user), Some(user))?;
            fs::set_permissions(path, Permissions::from_mode(if path.is_dir() { 0o700 } else { 0o600 }))?;
        }
        for name in [DISK, VOLUMES_DIR] {
            bind(Path::new(name), &home.join(name), true)?;
        }
        for name in config.image.parts().map(image_part_path).chain([HANDOVER_DISK.to_owned()]) {
            bind(Path::new(&name), &home.join(&name), false)?;
        }
        Ok(Self { root: Some(root), home })
    }

    /// Removes a libvirt VM's sandbox, which does not vanish with the keeper's mount namespace.
    pub fn remove_shared(vm_id: &str) -> io::Result<()> {
        let root = Path::new(LIBVIRT_SANDBOXES).join(vm_id);
        while mount::unmount(&root, UnmountFlags::DETACH).is_ok() {}
        if_present(fs::remove_dir(root)).map(drop)
    }

    /// Returns the path by which the VMM knows one of its sockets.
    pub fn socket(name: &str) -> String {
        format!("{SOCKETS}/{name}")
    }

    /// Connects to one of the VMM's sockets.
    ///
    /// The VMM owns the sockets' directory, so a symbolic link there is refused: it could lead the keeper to any socket
    /// of the host.
    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let open = |directory: &File, name: &str| {
            rustix::fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
                .map(File::from)
        };
        let socket = Path::new(SOCKETS)
            .join(name)
            .iter()
            .try_fold(File::open(&self.home)?, |directory, part| open(&directory, &part.to_string_lossy()))?;
        if !socket.metadata()?.file_type().is_socket() {
            return Err(io::Error::other(format!("{name} is not a socket")));
        }
        UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
    }

    /// Listens on [`OUTGOING_SOCKET`], which only the VMM's user may connect to.
    pub fn listen_for_memory(&self, user: Option<u32>) -> io::Result<UnixListener> {
        let path = self.home.join(OUTGOING_SOCKET);
        if_present(fs::remove_file(&path))?;
        let listener = UnixListener::bind(&path)?;
        chown(path, user, user)?;
        Ok(listener)
    }

    /// Connects to the VMM's socket for saved memory, and runs `send` on a thread of its own.
    pub async fn send_saved_memory(
        &self,
        send: impl FnOnce(std::os::unix::net::UnixStream) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let stream = into_blocking(self.wait_for_socket(INCOMING_SOCKET).await)?;
        let sink = stream.try_clone()?;
        let sent = blocking(move || send(sink)).await;
        if sent.is_err() {
            // The stream stays open until the keeper exits. The VMM would otherwise complain of its end, and hide the
            // cause.
            std::mem::forget(stream);
        }
        sent
    }

    pub async fn wait_for_socket(&self, name: &str) -> UnixStream {
        loop {
            match self.connect(name).await {
                Ok(stream) => return stream,
                Err(_) => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }
}

/// Turns a stream into one that a thread of its own can read and write.
pub fn into_blocking(stream: UnixStream) -> io::Result<std::os::unix::net::UnixStream> {
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    Ok(stream)
}

/// Creates the VM's directory of volumes. The VMM may open the files in it, but cannot add any.
fn create_volumes_dir() -> io::Result<()> {
    fs::create_dir_all(VOLUMES_DIR)?;
    fs::set_permissions(VOLUMES_DIR, Permissions::from_mode(0o755))
}

/// Gives the calling thread a mount namespace of its own, which still receives the host's new mounts.
pub fn unshare_mounts() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and this flag does not.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    Ok(mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

pub fn mount_tmpfs(place: &Path) -> io::Result<()> {
    Ok(mount::mount(c"tmpfs", place, c"tmpfs", MountFlags::NOSUID, c"size=1m,nr_inodes=1024")?)
}

/// Mounts a file or a directory at `target`, which it creates.
pub fn bind(source: &Path, target: &Path, writable: bool) -> Result<()> {
    let attempt = || -> io::Result<()> {
        fs::create_dir_all(if source.is_dir() { target } else { target.parent().unwrap_or(target) })?;
        if !target.exists() {
            File::create(target)?;
        }
        mount::mount_bind(source, target)?;
        if writable { Ok(()) } else { restrict(target, true) }
    };
    attempt().with_context(|| format!("cannot mount {}", source.display()))
}

/// Remounts a bind mount without setuid files and devices. A restriction that the mount already has is never lifted.
pub fn restrict(place: impl rustix::path::Arg + Copy, read_only: bool) -> io::Result<()> {
    let mut flags = MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
    let old = rustix::fs::statvfs(place)?.f_flag;
    flags.set(MountFlags::RDONLY, read_only || old.contains(StatVfsMountFlags::RDONLY));
    flags.set(MountFlags::NOEXEC, old.contains(StatVfsMountFlags::NOEXEC));
    Ok(mount::mount_remount(place, flags, c"")?)
}
