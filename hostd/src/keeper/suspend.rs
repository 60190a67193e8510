//! The keeper's part in suspending and resuming a VM: it takes the cards away, and saves and loads the memory.
//!
//! The saved memory begins with one line of JSON, the [`Header`]. The VMM's own stream follows.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, chown};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpucloud_common::files::if_present;
use gpucloud_common::guest::max_saved_mib;
use gpucloud_common::units::format_mib;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio::time::sleep;

use super::requests;
use super::volumes::VolumeSlots;
use crate::command::blocking;
use crate::data_dir::{DISK, PARTIAL_MEMORY_FILE, SAVED_MEMORY_FILE};
use crate::saved_memory::{Reader, Writer};
use crate::vmm::{UNPLUG_POLL, VmConfig, Vmm};

/// The socket in the VM's directory.
pub const SOCKET: &str = "suspend.sock";
/// A keeper that is to resume a VM finds the VM's keys here, in hex with commas between them. They are never on disk.
pub const KEYS_VARIABLE: &str = "GPUCLOUD_MEMORY_KEYS";
/// cloud-hypervisor exits at the end of a save, so an exit counts as a failure only if the save does not end soon
/// after.
const EXIT_GRACE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Sets disk space aside, checks that the VMM can save, and keeps the key for the save.
    Prepare { key: Vec<u8> },
    /// Unplugs the cards. The reply comes once the VMM can no longer reach them.
    UnplugCards,
    /// Begins the save. The keeper exits when the save has ended, and the file says whether it has worked.
    Save,
}

/// What a keeper must know to build the same VM again.
#[derive(Serialize, Deserialize)]
pub struct Header {
    pub machine_type: Option<String>,
    pub volumes: VolumeSlots,
}

/// Handles the daemon's requests until the daemon asks for the save. Returns the key for that save.
pub(super) async fn serve(listener: &UnixListener, config: &VmConfig, vmm: &dyn Vmm) -> Vec<u8> {
    let mut prepared_key = None;
    let mut is_unplugged = false;
    loop {
        let (request, daemon) = requests::receive(listener).await;
        let outcome = match request {
            Request::Prepare { key } => {
                prepared_key = Some(key);
                prepare(config, vmm).await
            }
            Request::UnplugCards => unplug_cards(config, vmm).await.inspect(|()| is_unplugged = true),
            Request::Save => match prepared_key.take().filter(|_| is_unplugged) {
                Some(key) => {
                    requests::reply(daemon, Ok(())).await;
                    return key;
                }
                None => Err(anyhow::anyhow!("the VM is not ready to be saved")),
            },
        };
        requests::reply(daemon, outcome).await;
    }
}

/// Answers the requests of a new daemon, which repeats `Save`, while the save goes on. Never returns.
pub(super) async fn confirm_save(listener: &UnixListener) {
    loop {
        let (_, daemon) = requests::receive::<Request>(listener).await;
        requests::reply(daemon, Ok(())).await;
    }
}

fn open_partial_file() -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(PARTIAL_MEMORY_FILE)
}

async fn prepare(config: &VmConfig, vmm: &dyn Vmm) -> Result<()> {
    vmm.check_can_save().await.context("its VMM cannot save it")?;
    let needed_mib = max_saved_mib(config.layout.memory_mib());
    let reserve = move || {
        if_present(fs::remove_file(PARTIAL_MEMORY_FILE))?;
        let bytes = u64::from(needed_mib) << 20;
        let space = rustix::fs::statvfs(".")?;
        // The keeper is root, and could otherwise take the space that the file system keeps for emergencies. Where the
        // file system cannot allocate ahead, this check is all there is.
        let has_room = space.f_bavail * space.f_frsize >= bytes
            && fallocate(open_partial_file()?, FallocateFlags::empty(), 0, bytes) != Err(Errno::NOSPC);
        ensure!(
            has_room,
            "its host's disk has no room for {} of memory; an operator must free some space there",
            format_mib(needed_mib)
        );
        Ok(())
    };
    blocking(reserve).await
}

/// The VMM runs on while the cards go to another tenant, and its word that it has let go of them is not enough.
async fn unplug_cards(config: &VmConfig, vmm: &dyn Vmm) -> Result<()> {
    vmm.unplug_cards().await?;
    let pid = vmm.pid().context("the VMM has not started")?;
    for group in config.layout.vfio_groups() {
        // libvirt removes the VMM's node by itself.
        let vmms_node = Path::new(&format!("/proc/{pid}/root")).join(group.strip_prefix("/")?);
        if_present(chown(&vmms_node, Some(0), Some(0)))?;
        if_present(fs::set_permissions(&vmms_node, Permissions::from_mode(0o600)))?;
        // The kernel refuses to open a group while anybody still has it, one of its devices, or a mapping of a device.
        while let Err(error) = File::open(&group) {
            ensure!(Errno::from_io_error(&error) == Some(Errno::BUSY), "cannot open {}: {error}", group.display());
            sleep(UNPLUG_POLL).await;
        }
    }
    Ok(())
}

/// Saves the VM and ends its VMM. The saved memory gets its name last, when it and the VM's disks are safe.
pub(super) async fn save(config: &VmConfig, vmm: &dyn Vmm, volumes: VolumeSlots, key: &[u8]) -> Result<()> {
    let mut disks: Vec<_> = volumes.attached().iter().map(|volume| volume.path()).collect();
    disks.push(DISK.to_owned());
    let mut file = Writer::new(open_partial_file()?, key, u64::from(max_saved_mib(config.layout.memory_mib())) << 20)?;
    let write = async {
        let header = Header { machine_type: vmm.machine_type().await?, volumes };
        file.append(format!("{}\n", serde_json::to_string(&header)?).as_bytes())?;
        vmm.save(file).await
    };
    let early_exit = async {
        vmm.wait_for_exit().await.ok();
        sleep(EXIT_GRACE).await;
    };
    let file = tokio::select! {
        file = write => file?,
        () = early_exit => bail!("the VMM has exited"),
    };
    vmm.kill();
    let finish = blocking(move || Ok(file.finish()?));
    let (finished, _) = tokio::join!(finish, vmm.wait_for_exit());
    finished?;
    let commit = move || {
        for disk in disks {
            File::open(disk)?.sync_all()?;
        }
        fs::rename(PARTIAL_MEMORY_FILE, SAVED_MEMORY_FILE)?;
        Ok(File::open(".")?.sync_all()?)
    };
    blocking(commit).await
}

/// Saved memory that has been opened, and is yet to be loaded.
pub(super) struct SavedVm {
    pub header: Header,
    file: Reader,
}

impl SavedVm {
    /// Returns `None` if the VM is to boot from its disk. The keeper must not have started a thread yet.
    pub fn open() -> Result<Option<Self>> {
        let Ok(keys) = std::env::var(KEYS_VARIABLE) else { return Ok(None) };
        // SAFETY: there is no other thread that could read the environment.
        unsafe { std::env::remove_var(KEYS_VARIABLE) };
        let keys: Vec<_> = keys.split(',').map(hex::decode).collect::<Result<_, _>>()?;
        let mut file = Reader::open(Path::new(SAVED_MEMORY_FILE), &keys)?;
        let mut line = String::new();
        file.read_line(&mut line)?;
        Ok(Some(Self { header: serde_json::from_str(&line)?, file }))
    }

    /// Makes the VM from its saved memory, with its new cards, and leaves it paused.
    pub async fn load(self, vmm: &dyn Vmm) -> Result<VolumeSlots> {
        vmm.load(&self.header.volumes.attached(), self.file).await?;
        vmm.plug_cards().await.context("cannot plug the VM's GPUs in")?;
        Ok(self.header.volumes)
    }
}

/// Deletes the saved memory in a VM's directory for good. Once the guest has run, that memory no longer fits its disks.
pub fn discard(directory: &Path) -> io::Result<()> {
    if if_present(fs::remove_file(directory.join(SAVED_MEMORY_FILE)))?.is_some() {
        File::open(directory)?.sync_all()?;
    }
    Ok(())
}
