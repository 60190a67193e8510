//! The host's directory: `images/DIGEST` for the parts that disks pin, `vms/ID/` for each VM, `stores/ID/` for each volume
//! and share, `incoming/ID/` for what is arriving, and `scrubs/ID/` for each scrub VM.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use gpucloud_api::images::whole_mib;
use gpucloud_common::files;
use gpucloud_common::hash::is_sha256_hex;
use gpucloud_common::ids::{VmId, is_store_id};
use gpucloud_common::units::format_mib;
use gpucloud_images::require_program;
use tokio::net::UnixStream;

use crate::command::run_command_async;
use crate::records::PinnedImage;

// The files in a VM's directory. A keeper of an earlier release may still be running, so these names cannot change.
/// The VM's root disk.
pub const DISK: &str = "disk.qcow2";
/// The VM's configuration, which the daemon writes and the keeper reads when it starts.
pub const VM_CONFIG_FILE: &str = "machine.json";
/// The keeper relays this socket to the guest's agent.
pub const AGENT_SOCKET: &str = "agent.sock";
/// The keeper relays this socket to the guest's serial console.
pub const CONSOLE_SOCKET: &str = "console.sock";
pub const CONSOLE_LOG: &str = "console.log";
pub const VMM_LOG: &str = "vmm.log";
/// The keeper creates this file when the VMM exits cleanly by itself, for a daemon that was not running at the time.
pub const POWERED_OFF_FILE: &str = "powered-off";
/// With user networking, this file holds the loopback port that leads to the guest's SSH server.
pub const SSH_PORT: &str = "ssh.port";
/// This directory has a hard link to the disk of each attached volume. It has the same name in the VMM's sandbox.
pub const VOLUMES_DIR: &str = "volumes";
/// Among a qcow2 header's incompatible features.
pub const EXTERNAL_DATA_FILE: u64 = 1 << 2;
/// For images, logs and the controller's store.
const HEADROOM_MIB: u64 = 2048;

#[derive(Clone)]
pub struct DataDir {
    root: PathBuf,
}

/// A VM's directory. Its keeper runs in it, and names the files there by relative paths.
#[derive(Clone)]
pub struct VmDir(PathBuf);

impl DataDir {
    pub fn open(root: &Path) -> Result<Self> {
        ["images", "incoming", "scrubs", "stores", "vms"]
            .iter()
            .try_for_each(|name| files::create_private_dir(&root.join(name)))?;
        Ok(Self { root: root.to_owned() })
    }

    pub fn vm_dir(&self, id: &VmId) -> VmDir {
        VmDir(self.root.join("vms").join(id.as_str()))
    }

    pub fn scrub_dir(&self, id: &str) -> VmDir {
        VmDir(self.root.join("scrubs").join(id))
    }

    /// Beyond the headroom.
    pub fn free_bytes(&self) -> std::io::Result<u64> {
        let stats = rustix::fs::statvfs(&self.root)?;
        Ok((stats.f_bavail * stats.f_frsize).saturating_sub(HEADROOM_MIB << 20))
    }

    /// Of a VM or a store.
    pub fn dir_of(&self, id: &str) -> PathBuf {
        self.root.join(if is_store_id(id) { "stores" } else { "vms" }).join(id)
    }

    pub fn incoming(&self, id: &str) -> PathBuf {
        self.root.join("incoming").join(id)
    }

    pub fn vm_ids(&self) -> Result<Vec<VmId>> {
        Ok(list_names(&self.root.join("vms"))?.iter().map(VmId::from).filter(VmId::is_well_formed).collect())
    }

    pub fn store_ids(&self) -> Result<Vec<String>> {
        Ok(list_names(&self.root.join("stores"))?.into_iter().filter(|id| is_store_id(id)).collect())
    }

    /// What is free, plus what the disks take up now.
    pub fn room_for_disks_mib(&self) -> Result<u32> {
        let stats = rustix::fs::statvfs(&self.root)?;
        let inside = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path());
        let others = ["stores", "incoming"].into_iter().flat_map(|name| inside(self.root.join(name))).flat_map(inside);
        let disks = self.vm_ids()?.into_iter().map(|id| self.vm_dir(&id).file(DISK)).chain(others);
        let taken = disks.filter_map(|disk| disk.metadata().ok()).map(|disk| disk.blocks() * 512);
        let bytes = stats.f_bavail * stats.f_frsize + taken.sum::<u64>();
        // In whole GiB, so that a restart seldom changes the inventory.
        Ok(u32::try_from((bytes >> 20).saturating_sub(HEADROOM_MIB)).unwrap_or(u32::MAX) & !1023)
    }

    pub fn image(&self, digest: &str) -> PathBuf {
        self.root.join("images").join(digest)
    }

    pub fn image_digests(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(self.root.join("images")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| is_sha256_hex(name)).collect()
    }

    /// By a link where that works, and else by a copy.
    pub fn add_image_part(&self, source: &Path, digest: &str) -> Result<()> {
        let target = self.image(digest);
        if fs::hard_link(source, &target).is_err() && !target.exists() {
            let staged = tempfile::Builder::new().suffix(".part").tempfile_in(self.root.join("images"))?;
            fs::copy(source, &staged).with_context(|| format!("cannot copy {}", source.display()))?;
            staged.as_file().sync_all()?;
            staged.persist(target)?;
        }
        Ok(self.sync_images()?)
    }

    pub fn sync_images(&self) -> std::io::Result<()> {
        File::open(self.root.join("images"))?.sync_all()
    }
}

/// Sorted.
pub fn list_names(directory: &Path) -> std::io::Result<Vec<String>> {
    let name = |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(directory)?.map(name).collect::<std::io::Result<BTreeSet<_>>>().map(Vec::from_iter)
}

/// An image part as seen from a VM's directory. Being relative, it lets the data directory move.
pub fn image_part_path(digest: &str) -> String {
    format!("../../images/{digest}")
}

impl VmDir {
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// What its files really take, which for a sparse disk is less than its size.
    pub fn written_mib(&self) -> std::io::Result<u32> {
        use std::os::unix::fs::MetadataExt;
        let mut bytes = 0;
        for entry in fs::read_dir(self.path())? {
            bytes += entry?.metadata()?.blocks() * 512;
        }
        Ok(bytes.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX))
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Goes through a descriptor, since a socket's path may have only 107 bytes and a data directory's any number.
    pub async fn connect(&self, socket: &str) -> std::io::Result<UnixStream> {
        let directory = File::open(&self.0)?;
        UnixStream::connect(format!("/proc/self/fd/{}/{socket}", directory.as_raw_fd())).await
    }

    /// Makes the copy-on-write disk, or grows it.
    pub async fn ensure_disk(&self, image: &PinnedImage, size_mib: u32) -> Result<()> {
        let qemu_img = async |arguments: &[&str]| {
            let mut command = Command::new(require_program("qemu-img", "qemu-utils")?);
            command.current_dir(&self.0).args(arguments).arg(format!("{size_mib}M"));
            run_command_async(command, "").await.map(drop)
        };
        let base = image_part_path(&image.root);
        if self.file(DISK).exists() {
            return if checked_size(&self.file(DISK), &base)? == u64::from(size_mib) << 20 {
                Ok(())
            } else {
                qemu_img(&["resize", "-q", "-f", "qcow2", DISK]).await
            };
        }
        let base_mib = image.qcow2_mib.max(whole_mib(self.file(&base).metadata()?.len()));
        ensure!(size_mib >= base_mib, "the image needs a disk of {}; raise --disk", format_mib(base_mib));
        // Named only when whole: half a disk would fail every later start. The staged name is new each time, since
        // a qemu-img of a killed daemon may still be writing to the last.
        let staged = format!("disk-{}.new", std::process::id());
        qemu_img(&["create", "-q", "-f", "qcow2", "-F", image.root_format(), "-b", &base, &staged]).await?;
        File::open(self.file(&staged))?.sync_all()?;
        Ok(fs::rename(self.file(&staged), self.file(DISK))?)
    }
}

/// The size in a qcow2 header. The last VMM could write that header, and qemu-img runs unconfined, so a header that
/// names any file but `base` is refused.
pub fn checked_size(disk: &Path, base: &str) -> Result<u64> {
    let file = File::open(disk)?;
    let number = |offset| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, offset).map(|()| u64::from_be_bytes(bytes))
    };
    let is_ours = || -> std::io::Result<bool> {
        let name_offset = number(8)?;
        let name_length = number(16)? >> 32;
        let features = number(72)?;
        let mut name = vec![0; base.len()];
        file.read_exact_at(&mut name, name_offset)?;
        Ok(name_length == base.len() as u64 && name == base.as_bytes() && features & EXTERNAL_DATA_FILE == 0)
    };
    ensure!(
        is_ours().unwrap_or(false),
        "the header of {} is damaged, or names another file than its image",
        disk.display()
    );
    Ok(number(24)?)
}
