//! Serves the host's read-only directories and the tenant's shares to the guest, with a virtiofsd for each.

use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::chown;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use gpucloud_images::find_program;
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::io::AsyncReadExt;

use super::stage::{self, Stage};
use super::{VMM_LOG, log};
use crate::share::Errand;
use crate::vmm::{Machine, Share};

/// Debian 13 has it as a package, and Debian 12 as a part of QEMU.
const PLACES: [&str; 2] = ["/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd"];
/// Where it finds the directory, among mounts of its own. Its options could not carry a path with a comma.
pub const SOURCE: &CStr = c"/run";
const RESTART_PAUSE: Duration = Duration::from_millis(500);

pub fn find_virtiofsd() -> Result<PathBuf> {
    let found = find_program("virtiofsd").or_else(|| PLACES.map(PathBuf::from).into_iter().find(|path| path.is_file()));
    found.context("virtiofsd is missing; install it: sudo apt-get install virtiofsd")
}

pub fn serve(machine: &Machine, stage: &Stage) -> Result<()> {
    let tenants = machine.tenant_shares.iter().map(|share| Ok(Errand::Serve.command_with(&share.order)));
    for (index, server) in
        machine.shares.iter().map(|share| read_only_server(&share.directory)).chain(tenants).enumerate()
    {
        let socket = stage.home.join(Share::socket(index));
        let listener = OwnedFd::from(UnixListener::bind(&socket)?);
        chown(socket, machine.user, machine.user)?;
        let mut command = tokio::process::Command::from(server?);
        command.stdin(listener).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut running = command.spawn().context("cannot serve a share")?;
        let mut log = log::Writer::open(VMM_LOG)?;
        // It exits when the VMM disconnects, as cloud-hypervisor does when its guest reboots.
        tokio::spawn(async move {
            loop {
                let mut buffer = [0; 4096];
                while let Some(messages) = &mut running.stderr
                    && let Ok(read @ 1..) = messages.read(&mut buffer).await
                {
                    log.write(&buffer[..read]);
                }
                // After a failure the socket closes, and the VMM fails instead of waiting.
                if !running.wait().await.is_ok_and(|status| status.success()) {
                    return;
                }
                tokio::time::sleep(RESTART_PAUSE).await;
                let Ok(next) = command.spawn() else { return };
                running = next;
            }
        });
    }
    Ok(())
}

/// It serves [`SOURCE`] on the socket that is its stdin, and sandboxes itself.
pub fn virtiofsd() -> Result<Command> {
    let program = find_virtiofsd()?;
    let mut command = Command::new(&program);
    // QEMU's own would fill the VMM's log, and the other refuses the option.
    if program == Path::new(PLACES[1]) {
        command.args(["-o", "log_level=warn"]);
    }
    command.args(["--fd=0", "-o", &format!("source={}", SOURCE.to_string_lossy())]);
    Ok(command)
}

/// Older ones have no read-only option, so the kernel sees to that.
fn read_only_server(directory: &Path) -> Result<Command> {
    let mut command = virtiofsd()?;
    let directory = CString::new(directory.as_os_str().as_bytes())?;
    let prepare = move || {
        stage::enter_own_mounts()?;
        rustix::mount::mount_bind(&directory, SOURCE)?;
        stage::restrict(SOURCE, true)?;
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}
