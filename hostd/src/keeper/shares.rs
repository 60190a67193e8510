//! Serves the host's read-only directories and the tenant's shares to the guest, with a virtiofsd for each.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::chown;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::io::AsyncReadExt;

use crate::bounded_log;
use crate::data_dir::VMM_LOG;
use crate::share::ShareCommand;
use crate::share::virtiofsd::{self, SOURCE};
use crate::vmm::sandbox::{self, Sandbox};
use crate::vmm::{HostShare, VmConfig};

const RESTART_PAUSE: Duration = Duration::from_millis(500);

/// Starts a virtiofsd for each share: the host's shares first, and then the tenant's, in the order of their sockets.
pub fn serve(config: &VmConfig, sandbox: &Sandbox) -> Result<()> {
    let host_servers = config.shares.iter().map(|share| read_only_server(&share.directory));
    let tenant_servers = config.tenant_shares.iter().map(|share| Ok(ShareCommand::Serve.command_with(&share.order)));
    for (index, server) in host_servers.chain(tenant_servers).enumerate() {
        let socket = sandbox.home.join(HostShare::socket(index));
        let listener = OwnedFd::from(UnixListener::bind(&socket)?);
        chown(socket, config.user, config.user)?;
        let mut command = tokio::process::Command::from(server?);
        command.stdin(listener).stdout(Stdio::null()).stderr(Stdio::piped());
        let child = command.spawn().context("cannot serve a share")?;
        tokio::spawn(log_and_restart(command, child, bounded_log::Writer::open(VMM_LOG)?));
    }
    Ok(())
}

/// Copies a virtiofsd's messages to the log, and restarts it whenever it exits cleanly.
///
/// virtiofsd exits when the VMM disconnects, which cloud-hypervisor does each time that its guest reboots.
async fn log_and_restart(
    mut command: tokio::process::Command,
    mut child: tokio::process::Child,
    mut log: bounded_log::Writer,
) {
    loop {
        let mut buffer = [0; 4096];
        while let Some(messages) = &mut child.stderr
            && let Ok(read @ 1..) = messages.read(&mut buffer).await
        {
            log.write(&buffer[..read]);
        }
        // After a failure, returning closes the socket, so that the VMM fails instead of waiting.
        if !child.wait().await.is_ok_and(|status| status.success()) {
            return;
        }
        tokio::time::sleep(RESTART_PAUSE).await;
        let Ok(restarted) = command.spawn() else { return };
        child = restarted;
    }
}

/// Serves one of the host's directories. Older virtiofsds have no read-only option, so a read-only mount enforces that.
fn read_only_server(directory: &Path) -> Result<Command> {
    let mut command = virtiofsd::command()?;
    let directory = CString::new(directory.as_os_str().as_bytes())?;
    let prepare = move || {
        sandbox::unshare_mounts()?;
        rustix::mount::mount_bind(&directory, SOURCE)?;
        sandbox::restrict(SOURCE, true)?;
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}
